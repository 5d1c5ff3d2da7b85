"""One pruned encoder, built with sparsity and without."""

from collections.abc import Sequence
from functools import partial

import torch

from serrate import engine_builder  # pyright: ignore[reportMissingImports]

from ..harness.job import Bench
from ..harness.measure import agreement, in_turns, relative_error, timed
from ..ops.calls import plugin_ops
from .encoders import OUTPUT, SIZES, Workload, export_large
from .reference import model_for, unmasked_output

_ROUNDS = 7


def export_pruned(bench: Bench, name: str, workloads: Sequence[Workload]) -> None:
    """Also saves Hugging Face's answers in fp32, and its own error in bf16."""
    model = model_for(bench, name, torch.bfloat16)
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.copy_(plugin_ops().sparse_prune(layer.weight))
    export_large(model, bench.folder / f"{name}-pruned.onnx")
    inputs = [workload.inputs(SIZES[name], bench.device) for workload in workloads]
    own = [unmasked_output(model, given) for given in inputs]
    exact = [unmasked_output(model.float(), given).cpu() for given in inputs]
    answers = [(b, relative_error(a, b)) for a, b in zip(own, exact, strict=True)]
    torch.save(answers, bench.folder / f"{name}-pruned.pt")


def build_pruned(bench: Bench, name: str, workloads: Sequence[Workload], sparsity: str) -> None:
    bench.need(f"{name} pruned export")
    engine_builder.build_engine(
        bench.folder / f"{name}-pruned.onnx",
        bench.folder / f"{name}-{sparsity}.engine",
        backend="torch",
        sparsity=sparsity,
        max_batch_size=max(workload.batch for workload in workloads),
        max_seq_len=max(workload.length for workload in workloads),
        max_num_tokens=max(workload.batch * workload.length for workload in workloads),
        no_check=True,
    )


def run_pruned(bench: Bench, name: str, workloads: Sequence[Workload]) -> None:
    from serrate.engine_builder.backends.program import choice_notes

    for sparsity in ("auto", "off"):
        bench.need(f"{name} build with sparsity {sparsity}")
    answers = torch.load(bench.folder / f"{name}-pruned.pt")
    load = partial(engine_builder.load_engine, device=bench.device)
    engines = {"off": load(bench.folder / f"{name}-off.engine")}
    # The load times its layers, so it too needs the GPU to itself.
    with bench.alone():
        start = bench.clock()
        engines["auto"] = load(bench.folder / f"{name}-auto.engine")
        notes = choice_notes(engines["auto"].programs)
        bench.record(stage="choices", seconds=round(bench.clock() - start, 1), notes=notes)
        for workload, (exact, own) in zip(workloads, answers, strict=True):
            inputs = workload.inputs(SIZES[name], bench.device)
            calls = {sparsity: partial(engine.run, inputs) for sparsity, engine in engines.items()}
            takes = {key: partial(timed, call, bench.device, 1) for key, call in calls.items()}
            times = in_turns(takes, _ROUNDS, "median_us")
            for sparsity, call in calls.items():
                result = call()[OUTPUT][inputs["attention_mask"].bool()]
                row = {"workload": workload.name, "contender": f"sparsity {sparsity}"}
                bench.record(**row, **agreement(result, exact, own), **times[sparsity])
