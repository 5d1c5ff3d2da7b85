"""Real encoders on the CPU, against ONNX Runtime on the stock file."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import onnxruntime
import torch

from serrate import engine_builder  # pyright: ignore[reportMissingImports]

from ..harness.job import Bench
from ..harness.measure import agreement, cpu_turn, quantiles, relative_error
from .encoders import OUTPUT, SIZES, Encoder, Workload, export, seeded_model
from .reference import unmasked_output


def _model(name: str, pretrained: str | None) -> Encoder:
    if pretrained is None:
        return seeded_model(name)
    from transformers import AutoModel, logging

    # The bar's lock would be reported as leaked when the job's process is ended.
    logging.disable_progress_bar()
    model = AutoModel.from_pretrained(pretrained, attn_implementation="eager")
    return Encoder(model).eval().requires_grad_(False)


def _contenders(bench: Bench, model: Encoder) -> dict[str, Callable[[dict[str, Any]], Any]]:
    path = export(model, bench.folder / "cpu.onnx")
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    contenders = {"stock onnxruntime": lambda inputs: session.run([OUTPUT], inputs)[0]}
    for backend in ("onnxruntime", "torch"):
        # Every output is compared with Hugging Face below, so the build's own check can go.
        folder = bench.folder / f"cpu-{backend}.engine"
        built = engine_builder.build_engine(path, folder, backend=backend, no_check=True)
        engine = engine_builder.load_engine(built, "cpu")
        contenders[f"serrate {backend}"] = partial(lambda e, inputs: e.run(inputs)[OUTPUT], engine)
    return contenders


def cpu(
    bench: Bench, name: str, pretrained: str | None, workloads: Sequence[Workload], runs: int
) -> None:
    model = _model(name, pretrained)
    contenders = _contenders(bench, model)
    with bench.alone():
        for workload in workloads:
            tensors = workload.inputs(SIZES[name])
            inputs = {key: tensor.numpy() for key, tensor in tensors.items()}
            wanted, kept = unmasked_output(model, tensors), tensors["attention_mask"].bool()
            # These runs are the warm-up too.
            results = {key: torch.tensor(run(inputs))[kept] for key, run in contenders.items()}
            own_error = relative_error(results["stock onnxruntime"], wanted)
            seconds: dict[str, list[float]] = {key: [] for key in contenders}
            # The contenders take turns, so that other load on the machine affects them equally.
            for _ in range(runs):
                for key, run in contenders.items():
                    seconds[key] += [clock for clock, _ in cpu_turn(partial(run, inputs))]
            for key, result in results.items():
                bench.record(
                    workload=workload.name,
                    contender=key,
                    filled=round(float(kept.float().mean()), 3),
                    **agreement(result, wanted, own_error),
                    **quantiles(seconds[key]),
                )
