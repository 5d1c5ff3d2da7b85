"""FP8 against bf16 on a GPU, INT8 against ONNX Runtime's, and what both do to real embeddings."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch

from serrate import engine_builder  # pyright: ignore[reportMissingImports]

from ..harness.job import Bench, Job
from ..harness.measure import agreement, cpu_turn, in_turns, quantiles, relative_error, timed
from ..server.sentences import MINILM_VARIABLE
from .encoders import OUTPUT, SIZES, Workload, export, with_weights_in
from .engines import export_stock, stock_file
from .reference import model_for, unmasked_output
from .texts import varied_texts

BF16, BY_TOKEN, FIXED = "bf16", "fp8, scales by token", "fp8, fixed scales"
OURS, OURS_FORCED, OURS_WIDE = "serrate int8", "serrate int8, all layers", "serrate fp32"
PEERS = ("onnxruntime, published int8 file", "onnxruntime, quantize_dynamic")
_MINILM, _MINILM_ONNX = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
_FP8, _LARGEST = torch.float8_e4m3fn, 448
_SAMPLES, _ROUNDS = Workload(2, 64), 3
_TEXTS, _TEXTS_A_RUN, _LONGEST = 300, 20, 256


def _limits(workloads: Sequence[Workload]) -> dict[str, int]:
    return {
        "max_batch_size": max(workload.batch for workload in workloads),
        "max_seq_len": max(workload.length for workload in workloads),
        "max_num_tokens": max(workload.batch * workload.length for workload in workloads),
    }


def _layer_count(engine: Any) -> str | None:
    notes = (note for note in engine.config.notes if "linear layer" in note)
    return next((" ".join(note.split()[3:6]) for note in notes), None)


def _in_fp8(x: torch.Tensor) -> torch.Tensor:
    scales = x.abs().amax(-1, keepdim=True).float().clamp(min=1e-20) / _LARGEST
    return ((x / scales).to(_FP8).float() * scales).to(x.dtype)


def fp8_reference(bench: Bench, name: str, workloads: Sequence[Workload]) -> None:
    """Hugging Face's answers in fp32, and its errors in bf16 and with its layers rounded to FP8."""
    model = model_for(bench, name, torch.float32)
    inputs = [workload.inputs(SIZES[name], bench.device) for workload in workloads]
    exact = [unmasked_output(model, given) for given in inputs]
    with_weights_in(model, torch.bfloat16)
    narrow = [unmasked_output(model, given) for given in inputs]
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.copy_(_in_fp8(layer.weight))
            layer.register_forward_pre_hook(lambda _, x: _in_fp8(x[0]))
    rounded = [unmasked_output(model, given) for given in inputs]
    answers = [
        (wanted.cpu(), relative_error(in_bf16, wanted), relative_error(in_fp8, wanted))
        for wanted, in_bf16, in_fp8 in zip(exact, narrow, rounded, strict=True)
    ]
    torch.save(answers, bench.folder / f"{name} fp8.pt")


def build_for_fp8(
    bench: Bench, name: str, workloads: Sequence[Workload], kind: str, stored: str
) -> None:
    """Every layer is forced, as a build that times them would need the GPU to itself."""
    options: dict[str, Any] = {"backend": "torch", "no_check": True, **_limits(workloads)}
    if kind != BF16:
        options |= {"quantization": "fp8", "quantized_layers": "all"}
    if kind == FIXED:
        length = min(_SAMPLES.length, options["max_seq_len"])
        options["samples"] = Workload(_SAMPLES.batch, length).inputs(SIZES[name])
    source, target = stock_file(bench, name, stored), bench.folder / f"{name} {kind}.engine"
    engine_builder.build_engine(source, target, precision="bf16", **options)


def run_fp8(bench: Bench, name: str, workloads: Sequence[Workload], kind: str) -> None:
    """The engine in turns with the bf16 one."""
    from serrate.engine_builder.backends.program import choice_notes

    for job in (f"{name} {BF16} build", f"{name} {kind} build", f"{name} reference for fp8"):
        bench.need(job)
    answers = torch.load(bench.folder / f"{name} fp8.pt", mmap=True)
    load = partial(engine_builder.load_engine, device=bench.device)
    engines = {BF16: load(bench.folder / f"{name} {BF16}.engine")}
    # The load times its matmuls, so it too needs the GPU to itself.
    with bench.alone():
        engines[kind] = load(bench.folder / f"{name} {kind}.engine")
        notes = choice_notes(engines[kind].programs)
        bench.record(stage="choices", model=name, layers=_layer_count(engines[kind]), notes=notes)
        for workload, (exact, *errors) in zip(workloads, answers, strict=True):
            inputs = workload.inputs(SIZES[name], bench.device)
            calls = {key: partial(engine.run, inputs) for key, engine in engines.items()}
            outputs = {key: call()[OUTPUT] for key, call in calls.items()}
            takes = {key: partial(timed, call, bench.device, 1) for key, call in calls.items()}
            times = in_turns(takes, _ROUNDS, "median_us")
            for (key, output), own in zip(outputs.items(), errors, strict=True):
                result = output if output.dim() == 2 else output[inputs["attention_mask"].bool()]
                row = {"model": name, "workload": workload.name, "contender": key, "beside": kind}
                bench.record(**row, **agreement(result, exact, own), **times[key])


def _int8_files(bench: Bench, tiny: bool) -> tuple[Path, dict[str, Path]]:
    """The stock file, and the peers' files."""
    from huggingface_hub import hf_hub_download
    from onnxruntime.quantization import quantize_dynamic

    files = {PEERS[1]: bench.folder / "dynamic.onnx"}
    if tiny:
        stock = export(model_for(bench, "mpnet-tiny", torch.float32), bench.folder / "int8.onnx")
    else:
        stock = Path(hf_hub_download(_MINILM_ONNX, "onnx/model.onnx"))
        files[PEERS[0]] = Path(hf_hub_download(_MINILM_ONNX, "onnx/model_quantized.onnx"))
    quantize_dynamic(stock, files[PEERS[1]])
    return stock, files


def int8(bench: Bench, tiny: bool, workloads: Sequence[Workload], turns: int) -> None:
    stock, files = _int8_files(bench, tiny)
    exact, runs, layers = onnxruntime.InferenceSession(stock), {}, {}
    for key, path in files.items():
        runs[key] = partial(onnxruntime.InferenceSession(path).run, [OUTPUT])
    forced = {"quantization": "int8", "quantized_layers": "all"}
    for key, options in ((OURS_WIDE, {}), (OURS, {"quantization": "int8"}), (OURS_FORCED, forced)):
        options |= {"backend": "onnxruntime", "no_check": True, **_limits(workloads)}
        engine = engine_builder.load_engine(
            engine_builder.build_engine(stock, bench.folder / f"{key}.engine", **options)
        )
        runs[key] = partial(lambda each, inputs: [each.run(inputs)[OUTPUT]], engine)
        layers[key] = _layer_count(engine)
    with bench.alone():
        for workload in workloads:
            drawn = workload.inputs(SIZES["mpnet-tiny" if tiny else "bert-base"])
            drawn["token_type_ids"] = torch.zeros_like(drawn["input_ids"])
            inputs = {each.name: drawn[each.name].numpy() for each in exact.get_inputs()}
            kept = inputs["attention_mask"] == 1
            wanted = torch.tensor(exact.run([OUTPUT], inputs)[0][kept])  # pyright: ignore
            results = {key: torch.tensor(run(inputs)[0][kept]) for key, run in runs.items()}
            own_error = max(relative_error(results[key], wanted) for key in files)
            taken: dict[str, list[tuple[float, float]]] = {key: [] for key in runs}
            for _ in range(turns):
                for key, run in runs.items():
                    taken[key] += cpu_turn(partial(run, inputs))
            for key, result in results.items():
                seconds, busy = zip(*taken[key], strict=True)
                row = {"workload": workload.name, "contender": key, "layers": layers.get(key)}
                row |= {"cpu_us": quantiles(busy)["median_us"], **quantiles(seconds)}
                bench.record(**row, **agreement(result, wanted, own_error))


def _real_model(name: str | None, bench: Bench) -> tuple[Any, list[dict[str, torch.Tensor]]]:
    """A mean-pooled model, and batches of the texts. Without a name, toy ones."""
    import transformers

    from .embedders import MeanPooled

    if name is None:
        inputs = Workload(4, 24, True).inputs(SIZES["bert-tiny"])
        return model_for(bench, "bert-tiny", torch.float32).cpu(), [inputs]
    # The bar's lock would be reported as leaked when the job's process is ended.
    transformers.logging.disable_progress_bar()
    name = os.environ.get(MINILM_VARIABLE, name) if name == _MINILM else name
    is_t5 = transformers.AutoConfig.from_pretrained(name).model_type == "t5"
    loader = transformers.T5EncoderModel if is_t5 else transformers.AutoModel
    model = loader.from_pretrained(name, attn_implementation="eager", dtype=torch.float32)
    tokenize = partial(
        transformers.AutoTokenizer.from_pretrained(name),
        padding=True,
        truncation=True,
        max_length=_LONGEST,
        return_token_type_ids=False,
        return_tensors="pt",
    )
    texts = varied_texts(_TEXTS + _TEXTS_A_RUN)
    # The last batch is for the samples, and is not compared.
    parts = [
        *np.array_split(sorted(texts[:_TEXTS], key=len), _TEXTS // _TEXTS_A_RUN),
        texts[_TEXTS:],
    ]
    batches = [dict(tokenize([*map(str, part)])) for part in parts]
    return MeanPooled(model).eval().requires_grad_(False), batches


def cosines(bench: Bench, name: str | None, kinds: Sequence[str], on_gpu: bool) -> None:
    """Between each text's embedding from an engine and from Hugging Face in fp32."""
    model, (*batches, samples) = _real_model(name, bench)
    batches, label = batches or [samples], (name or "toy").rpartition("/")[2]
    device = bench.device if on_gpu else "cpu"
    source = export(model, bench.folder / f"{label} {on_gpu}.onnx")
    wanted = torch.cat([model(**batch) for batch in batches])
    forced = {"quantization": "fp8", "quantized_layers": "all", "backend": "torch"}
    on_cpu = {"quantization": "int8", "backend": "onnxruntime"}
    options = {BY_TOKEN: forced, FIXED: forced | {"samples": samples}, OURS: on_cpu}
    options |= {OURS_FORCED: on_cpu | {"quantized_layers": "all"}}
    for kind in kinds:
        # A CPU's bf16 is slow, and adds little to FP8's error.
        precision = "fp32" if device == "cpu" else "bf16"
        path = engine_builder.build_engine(
            source,
            bench.folder / f"{label} {on_gpu} {kind}.engine",
            precision=precision,
            max_seq_len=_LONGEST,
            no_check=True,
            **options[kind],
        )
        with engine_builder.load_engine(path, device) as engine:
            found = torch.cat([engine.run(batch)[OUTPUT] for batch in batches])
            layers = _layer_count(engine)
        each = torch.cosine_similarity(found.float().cpu(), wanted)
        bench.record(
            model=label,
            contender=kind.removeprefix("serrate "),
            device=device,
            layers=layers,
            texts=len(each),
            mean=round(float(each.mean()), 4),
            least=round(float(each.min()), 4),
            below=int((each < 0.99).sum()),
            finite=bool(each.isfinite().all()),
        )


def _fp8_jobs(name: str, workloads: Sequence[Workload], stored: str = "fp32") -> list[Job]:
    return [
        Job(f"{name} export {stored}", export_stock, (name, stored)),
        Job(f"{name} reference for fp8", fp8_reference, (name, workloads)),
        *(
            Job(f"{name} {kind} build", build_for_fp8, (name, workloads, kind, stored))
            for kind in (FIXED, BY_TOKEN, BF16)
        ),
        *(Job(f"{name} {kind}", run_fp8, (name, workloads, kind)) for kind in (BY_TOKEN, FIXED)),
    ]


def quantized_parts(tiny: bool) -> dict[str, list[Job]]:
    workloads = [Workload(2, 24)] if tiny else [Workload(32, 512), Workload(1, 128)]
    names = ["t5-tiny"] if tiny else ["qwen3-0.6b", "bert-base", "t5-base"]
    on_cpu = [Workload(1, 12), Workload(16, 128), Workload(16, 128, True)]
    minilm, both = None if tiny else _MINILM, (BY_TOKEN, FIXED)
    others = [] if tiny else ["sentence-transformers/all-mpnet-base-v2", "google/flan-t5-base"]
    return {
        "fp8-xxl": _fp8_jobs(names[0], workloads)
        if tiny
        else _fp8_jobs("t5-xxl", workloads[:1], "bf16"),
        "fp8": [job for name in names for job in _fp8_jobs(name, workloads)],
        "fp8-cosines": [Job("cosines on a GPU", cosines, (minilm, both[: 2 - tiny], True))],
        "int8": [Job("int8", int8, (True, workloads, 1) if tiny else (False, on_cpu, 15))],
        "cosines": [
            Job(
                "cosines", cosines, (minilm, [OURS] if tiny else [OURS, OURS_FORCED, *both], False)
            ),
            *(Job(f"cosines of {name}", cosines, (name, both, False)) for name in others),
        ],
    }
