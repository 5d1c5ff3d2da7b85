"""The few lines that end a build."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from .format.config import AT_LIMIT, CheckRecord, EngineConfig, LongCheck, TensorInfo


def report_from_config(path: Path, config: EngineConfig) -> str:
    backend = f"{config.backend} ({config.tensorrt})" if config.tensorrt else config.backend
    lines = [f"Built {path}: {backend}, {config.number_formats}", *report_lines(config)]
    return "\n  ".join(map(printable, lines))


def report_lines(config: EngineConfig) -> list[str]:
    return [
        *(f"input: {_tensor(info)}" for info in config.inputs),
        *(f"output: {_tensor(info)}" for info in config.outputs),
        *config.notes,
        *_limits(config),
        *_check(config.check, config.generation is not None),
    ]


def printable(text: str) -> str:
    """Names come from the model's file, and must not steer a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _tensor(info: TensorInfo) -> str:
    dims = ["..."] if info.shape is None else ["?" if d is None else str(d) for d in info.shape]
    return f"{info.name} {info.dtype} [{', '.join(dims)}]"


def _limits(config: EngineConfig) -> Iterator[str]:
    limits = config.limits
    parts = [
        f"{name} {span.min} to {span.max}" + (f" ({span.capped_by})" if span.capped_by else "")
        for name, span in limits.dims.items()
    ]
    if limits.max_num_tokens:
        counted = "without" if limits.counts_packed_tokens else "with"
        parts.append(f"{limits.max_num_tokens} tokens a run, {counted} padding")
    yield f"limits: {'; '.join(parts) or 'fixed shapes'}"


def _check(record: CheckRecord, generates: bool) -> Iterator[str]:
    if record.status == "off":
        yield "check: skipped (--no-check)"
    elif record.status == "pending":
        yield "check: skipped, because there is no GPU; it runs when the engine loads"
    else:
        merging = "batchable" if record.batchable else "not batchable"
        sizes = f"{len(record.sizes)} size" + "s" * (len(record.sizes) > 1)
        merging = "step by step" if generates else merging
        yield f"check: passed at {sizes} on {record.device}; {merging}"
        for name, error in record.errors.items():
            own = "not finite" if error.own is None else f"{error.own:.1e}"
            yield (
                f"error of {name}: {error.engine:.1e} "
                f"(PyTorch's own {own}, allowed {error.allowed:.1e})"
            )
        if record.positive_floats:
            yield "check: drew positive floats, as the source model is not finite on others"
        if record.long is not None:
            yield _long_check(record.long)


def _long_check(long: LongCheck) -> str:
    sizes = ", ".join(f"{name} {size}" for name, size in long.sizes.items())
    why = long.reason if long.reason == AT_LIMIT else f"as {long.reason}"
    line = f"longest sequence compared: {sizes}, {why}"
    if not long.errors:
        return line
    worst = max(long.errors.values(), key=lambda error: (error.engine or 0) / error.allowed)
    return f"{line}; error {worst.engine:.1e} (allowed {worst.allowed:.1e})"


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(map(repr, names[:3])) + more
