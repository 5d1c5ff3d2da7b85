"""The whole `generate` call against transformers, and one step beside its floor.

python -m benchmarks.generation --results FOLDER [--tiny] [MODEL ...]
"""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from serrate import engine_builder  # pyright: ignore[reportMissingImports]

from .harness.ceilings import ceilings
from .harness.job import Bench, Job, Row
from .harness.measure import quantiles, seconds_of
from .harness.preload import has_gpu, preload
from .harness.results import Recorder, is_wrong
from .harness.runner import Runner

_T5 = {"feed_forward_proj": "gated-gelu", "decoder_start_token_id": 0, "d_kv": 64}
_QWEN = {"head_dim": 128, "num_key_value_heads": 8, "tie_word_embeddings": True}
_T5_SIZES = ("vocab_size", "d_model", "d_ff", "num_heads", "num_layers")
_QWEN_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_attention_heads")
_QWEN_SIZES += ("num_hidden_layers",)
# The class, its settings, and the names of its sizes with their real and their tiny values.
MODELS = {
    "flan-t5-base": (
        "T5ForConditionalGeneration",
        _T5,
        (_T5_SIZES, (32128, 768, 2048, 12, 12), (96, 32, 48, 2, 1)),
    ),
    "qwen3-0.6b": (
        "Qwen3ForCausalLM",
        _QWEN,
        (_QWEN_SIZES, (151936, 1024, 3072, 16, 28), (96, 32, 48, 8, 1)),
    ),
}
PRETRAINED = "google/flan-t5-small"
_RUNS = 5


class Work(NamedTuple):
    name: str
    tiny: bool

    @property
    def sizes(self) -> tuple[int, int]:
        """The tokens of a prompt, and the new ones."""
        return (9, 4) if self.tiny else (512, 64)

    @property
    def batches(self) -> tuple[int, ...]:
        return (1, 2) if self.tiny else (1, 64)

    def prompts(self, batch: int) -> torch.Tensor:
        draw = torch.Generator().manual_seed(batch)
        return torch.randint(3, 96 if self.tiny else 32000, (batch, self.sizes[0]), generator=draw)

    def model(self, device: str, attention: str | None = None) -> Any:
        """Seeded, in fp32, and with no end token, so that every sequence has all its tokens."""
        import transformers

        name, fields, (keys, *sizes) = MODELS[self.name]
        model_class = getattr(transformers, name)
        fields = fields | dict(zip(keys, sizes[self.tiny], strict=True), pad_token_id=0)
        config = model_class.config_class(**fields, attn_implementation=attention)
        torch.manual_seed(0)
        with torch.device(device):
            model = model_class(config).eval().requires_grad_(False)
        model.generation_config.eos_token_id = None
        return model


class _Logits(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: torch.Tensor, target: torch.Tensor | None = None) -> torch.Tensor:
        more = {} if target is None else {"decoder_input_ids": target}
        return self.model(input_ids=ids, use_cache=False, **more).logits


def build_seeded(bench: Bench, work: Work, **options: Any) -> Path:
    """`options` replace the usual ones of the build."""
    model, folder = work.model(bench.device, "eager").cpu(), bench.folder / work.name
    names = ["input_ids", "decoder_input_ids"][: 1 + model.config.is_encoder_decoder]
    model.generation_config.save_pretrained(folder)
    # The older exporter is many times quicker.
    torch.onnx.export(
        _Logits(model).eval(),
        (work.prompts(2)[:, :9], work.prompts(2)[:, :5])[: len(names)],
        str(folder / "model.onnx"),
        input_names=names,
        output_names=["logits"],
        dynamic_axes={name: {0: "batch", 1: f"{name}_length"} for name in names},
        dynamo=False,
    )
    prompt, new = work.sizes
    limits = {"max_input_len": prompt, "max_seq_len": new + (1 if len(names) > 1 else prompt)}
    usual = {"task": "generate", "backend": "torch", "precision": "bf16", **limits}
    return engine_builder.build_engine(folder / "model.onnx", **usual | options)


def _timed(call: Callable[[], Any], device: str) -> Row:
    def whole() -> None:
        call()
        if device == "cuda":
            torch.cuda.synchronize()

    return quantiles([seconds_of(whole) for _ in range(_RUNS)])


def _step_bytes(work: Work, batch: int) -> int:
    """What a step in the middle must read once: the decoder's matrices, and the cache."""
    model, (prompt, new) = work.model("meta"), work.sizes
    layers = model.get_decoder().named_modules()
    linears = {name: m.weight for name, m in layers if isinstance(m, torch.nn.Linear)}
    keys = {
        name: w for name, w in linears.items() if name.endswith((".k", ".v", "k_proj", "v_proj"))
    }
    cross = {name for name in keys if "EncDec" in name}
    own = new // 2 + (0 if cross else prompt)
    cache = sum(len(w) * (prompt if name in cross else own) for name, w in keys.items())
    weights = sum(w.numel() for name, w in linears.items() if name not in cross)
    return 2 * (weights + model.lm_head.weight.numel() + batch * cache)


def serrate(bench: Bench, work: Work) -> None:
    """A step is the difference between a call and one that stops after its first token."""
    with engine_builder.load_engine(build_seeded(bench, work), kv_cache_size=2**33) as engine:
        (error,), new = engine.config.check.errors.values(), work.sizes[1]
        checked = {"error": error.engine, "allowed": error.allowed}
        with bench.alone():
            for batch in work.batches:
                prompts, times = work.prompts(batch).tolist(), []
                for count in (new, 1):
                    params = engine_builder.SamplingParams(max_tokens=count)
                    call = partial(engine.generate, prompts, params)
                    assert all(len(result.outputs[0].token_ids) == count for result in call())
                    times.append(_timed(call, bench.device))
                step = (times[0]["median_us"] - times[1]["median_us"]) / (new - 1)
                row = {"model": work.name, "batch": batch, "contender": "serrate", **times[0]}
                row |= {"first_token_us": times[1]["median_us"], "step_us": round(step, 1)}
                bench.record(**row, step_bytes=_step_bytes(work, batch), **checked)


def compiled(bench: Bench, work: Work, batch: int) -> None:
    """On a GPU, `generate` compiles its steps when the cache is static."""
    model, ids = work.model(bench.device).bfloat16(), work.prompts(batch).to(bench.device)
    options = {"max_new_tokens": work.sizes[1], "do_sample": False}
    options |= {"attention_mask": torch.ones_like(ids), "cache_implementation": "static"}
    call = partial(model.generate, ids, **options)
    for _ in range(3):
        call()
    with bench.alone():
        row = {"model": work.name, "batch": batch, "contender": "transformers, compiled"}
        bench.record(**row, **_timed(call, bench.device))


def on_cpu(bench: Bench) -> None:
    """Real weights at batch 1, in CPU time, which other load on the machine changes least."""
    from transformers import AutoModelForSeq2SeqLM

    model = AutoModelForSeq2SeqLM.from_pretrained(PRETRAINED)
    path = engine_builder.build_engine(PRETRAINED, bench.folder / "cpu", backend="onnxruntime")
    engine = engine_builder.load_engine(path)
    params = engine_builder.SamplingParams(max_tokens=64, ignore_eos=True)
    contenders = {
        "transformers": lambda ids: model.generate(ids, max_new_tokens=64, eos_token_id=None)[
            0, 1:
        ],
        "serrate": lambda ids: torch.tensor(engine.generate(ids, params)[0].outputs[0].token_ids),
    }
    with bench.alone():
        for length in (32, 512):
            ids = Work(PRETRAINED, False).prompts(1)[:, :length]
            agrees = torch.equal(*(call(ids) for call in contenders.values()))
            seconds: dict[str, list[float]] = {name: [] for name in contenders}
            for name, call in [*contenders.items()] * _RUNS:
                start = time.process_time()
                call(ids)
                seconds[name].append(time.process_time() - start)
            for name, each in seconds.items():
                row = {"model": PRETRAINED, "source_tokens": length, "contender": name}
                bench.record(**row, agrees=agrees, **quantiles(each))


def generation_jobs(names: list[str], tiny: bool) -> list[Job]:
    jobs = [Job("generation on the cpu", on_cpu)] if "cpu" in names else []
    for work in (Work(name, tiny) for name in names if name in MODELS):
        jobs.append(Job(f"{work.name} generate", serrate, (work,)))
        jobs += [Job(f"{work.name} static {n}", compiled, (work, n)) for n in work.batches]
    if set(names) & MODELS.keys():
        jobs.append(Job("ceilings", ceilings, (64, 4096) if tiny else (8192, 2**30)))
    return jobs


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.generation", description=__doc__)
    parser.add_argument("models", nargs="*", help=f"of {', '.join(MODELS)} and cpu")
    parser.add_argument("--results", type=Path, required=True, help="gets generation.json")
    parser.add_argument("--tiny", action="store_true", help="a dry run at toy sizes")
    parser.add_argument("--seconds", type=float, default=3600, help="end unfinished jobs then")
    options = parser.parse_args()
    if unknown := set(options.models) - {*MODELS, "cpu"}:
        parser.error(f"there is no model {min(unknown)!r}; choose from {', '.join(MODELS)} and cpu")
    usual = [*MODELS] if has_gpu() or options.tiny else ["cpu"]
    jobs = generation_jobs(options.models or usual, options.tiny)
    recorder = Recorder(options.results, {"generation": [job.name for job in jobs]})
    preload()
    with tempfile.TemporaryDirectory(prefix="serrate-benchmarks-") as folder:
        device, cores = "cuda" if has_gpu() else "cpu", len(os.sched_getaffinity(0))
        finished = Runner(jobs, Path(folder), device, cores, recorder.add).run(options.seconds, 180)
    return int(not finished or any(map(is_wrong, recorder.results["generation"].rows)))


if __name__ == "__main__":
    sys.exit(main())
