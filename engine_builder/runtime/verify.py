"""Compares a loaded engine with its check cases."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import get_args

import numpy as np
import torch

from ..batching.trial import find_merging
from ..errors import CheckError, EngineError, InputError, first_line
from ..format.cases import Case, LongCase, error_of, output_scales
from ..format.config import CheckRecord, EngineConfig, LongCheck, Merging, OutputError
from ..format.dtypes import is_float
from ..format.generation import GenerationConfig
from ..format.markers import LOGITS
from ..graph.conversions import TORCH_FROM_NUMPY
from .assemble import device_name
from .engine import Engine
from .generation.verify import forced_logits


def verify_engine(
    engine: Engine, cases: Sequence[Case], long: LongCase | None = None
) -> CheckRecord:
    """The engine's record, passed. Raises `CheckError` on NaN or drift."""
    if engine.config.generation is not None:
        return _verify_generator(engine, engine.config.generation, cases)
    record, scales = engine.config.check, output_scales(cases)
    worst = dict.fromkeys(scales, 0.0)
    for case, sizes in zip(cases, record.sizes, strict=True):
        # A shape gets its CUDA graph when it recurs.
        for _ in range(2 if engine.device.type == "cuda" else 1):
            for name, found in checked_run(engine, case.inputs, sizes).items():
                error = error_of(case, name, found, scales[name])
                if error > record.errors[name].allowed:
                    raise _drift(engine, name, sizes, error, record.errors[name])
                worst[name] = max(worst[name], error)
    if long is not None and record.long is not None:
        record = replace(record, long=_verify_long(engine, long, record.long, scales))
    merging = record.source_merging
    if merging != "never":
        # Each of the two runs has its own error.
        allowed = {name: 2 * error.allowed for name, error in record.errors.items()}
        found = find_merging(engine.run, engine.config, cases, allowed)
        merging = min(merging, found, key=get_args(Merging).index)
    return replace(
        record,
        status="passed",
        errors={name: replace(record.errors[name], engine=worst[name]) for name in worst},
        batchable=merging != "never",
        cuttable=merging != "never",
        batchable_across_lengths=merging == "any_length",
        device=device_name(engine.device),
    )


def _verify_generator(
    engine: Engine, config: GenerationConfig, cases: Sequence[Case]
) -> CheckRecord:
    record, scale = engine.config.check, output_scales(cases)[LOGITS]
    try:
        found = forced_logits(engine.generator.model, config, cases)
    except (EngineError, RuntimeError, ValueError) as error:
        raise CheckError(
            f"the engine fails where the source model runs: {first_line(error)}; try "
            f"{remedies(engine.config)}"
        ) from error
    errors = [error_of(case, LOGITS, logits, scale) for case, logits in found]
    for error, sizes in zip(errors, record.sizes, strict=True):
        if error > record.errors[LOGITS].allowed:
            raise _drift(engine, LOGITS, sizes, error, record.errors[LOGITS])
    worst = {LOGITS: replace(record.errors[LOGITS], engine=max(errors))}
    return replace(record, status="passed", errors=worst, device=device_name(engine.device))


def _verify_long(
    engine: Engine, case: LongCase, record: LongCheck, scales: Mapping[str, float]
) -> LongCheck:
    try:
        outputs, errors = checked_run(engine, case.inputs, record.sizes), {}
    except CheckError as error:
        # A model that needs samples may have rules for its values that drawn ones break.
        if not isinstance(error.__cause__, InputError):
            raise
        reason = f"the engine refuses a longer one that was drawn ({error.__cause__})"
        return LongCheck(engine.config.check.sizes[-1], reason)
    for name, found in outputs.items():
        error = error_of(case, name, case.kept_of(name, found), scales[name])
        if error > record.errors[name].allowed:
            drift = _drift(engine, name, record.sizes, error, record.errors[name])
            raise CheckError(f"{drift}. It agrees on short inputs, so lower limits may do too")
        errors[name] = replace(record.errors[name], engine=error)
    return replace(record, errors=errors)


def describe_sizes(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {size}" for name, size in sizes.items()) or "its fixed shape"


def checked_run(engine: Engine, inputs: Mapping, sizes: Mapping[str, int]) -> dict:
    try:
        outputs = engine.run(inputs)
    except (EngineError, InputError) as error:
        raise CheckError(
            f"the engine fails at {describe_sizes(sizes)}, where the source model runs: {error}; "
            f"try {remedies(engine.config)}"
        ) from error
    for info in engine.config.outputs:
        found, wanted = outputs[info.name].dtype, np.dtype(info.dtype)
        if found != (TORCH_FROM_NUMPY[wanted] if isinstance(found, torch.dtype) else wanted):
            raise CheckError(f"output {info.name!r} is {found} but the model declares {wanted}")
    return outputs


def _drift(
    engine: Engine, name: str, sizes: Mapping[str, int], error: float, limit: OutputError
) -> CheckError:
    config, remedy = engine.config, remedies(engine.config)
    if not math.isfinite(error):
        fault = "is not finite, or has another shape than the source model's"
    elif any(out.name == name and not is_float(np.dtype(out.dtype)) for out in config.outputs):
        fault = (
            f"differs from the source model in {100 * error:.3g}% of its values but may differ in "
            f"{100 * limit.allowed:.3g}%"
        )
        if config.precision != "fp32" or config.quantization != "none":
            fault += ", and rounding may have flipped a near tie"
            remedy = f"a model that outputs the scores instead, --samples with more rows, {remedy}"
    else:
        fault = (
            f"differs from the source model by {error:.2g} but may differ by {limit.allowed:.2g}"
        )
    return CheckError(
        f"at {describe_sizes(sizes)}, output {name!r} of the {config.backend} engine {fault}; "
        f"try {remedy}"
    )


def remedies(config: EngineConfig) -> str:
    """The flags that would change this engine."""
    undoes = {"padding: removed": "--keep-padding", "attention: fused": "--no-fusion"}
    flags = ["a wider --precision"] * (config.precision != "fp32")
    flags += ["--quantization none"] * (config.quantization != "none")
    if config.generation is None:
        flags += [f for done, f in undoes.items() if any(n.startswith(done) for n in config.notes)]
    return ", ".join(flags) + " or " * bool(flags) + "another --backend"
