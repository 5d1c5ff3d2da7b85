"""`build-engine`"""

import argparse
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from typing import Any

from .errors import BuildError, SerrateError, first_line
from .graph.watch import any_left_behind
from .options import (
    ACTIVATION_SCALES,
    BACKENDS,
    NO_POOLING,
    PADDING_SIDES,
    POOLINGS,
    PRECISION_NAMES,
    QUANTIZATIONS,
    QUANTIZED_LAYERS,
    SPARSITIES,
    TABLE_QUANTIZATIONS,
    TASK_NAMES,
    parse_memory_pools,
    respelled,
)
from .report import printable, report_from_config
from .sources.names import refuse_wrong_path
from .telemetry import turn_off_telemetry


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="build-engine",
        usage="%(prog)s MODEL [-o DIR] [options]",
        description="Build a model into an engine folder, and check the engine against it.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("model", nargs="?", help="an ONNX or TorchScript file, a model's folder, or a hub name")
    add("-o", "--output", "--saveEngine", metavar="DIR", help="default: MODEL.engine beside it")
    add("--plan", metavar="FILE", help="also write one TensorRT plan for the whole model")
    add(
        "--backend",
        type=str.lower,
        choices=BACKENDS,
        default="auto",
        help="auto: on a GPU the faster of tensorrt and torch, else onnxruntime",
    )
    precision = parser.add_mutually_exclusive_group().add_argument
    precision(
        "--precision", type=str.lower, choices=PRECISION_NAMES, help="default: the model's own"
    )
    for name in PRECISION_NAMES[1:]:
        same = f"the same as --precision {name}"
        precision(f"--{name}", dest="precision", action="store_const", const=name, help=same)
    add("--max-batch-size", type=int, metavar="N", help="sequences in a run (default 64)")
    add("--max-seq-len", type=int, metavar="N", help="tokens in a sequence (default 4096)")
    add("--max-num-tokens", type=int, metavar="N", help="tokens in a run (default 16384)")
    for end in ("min", "opt", "max"):
        example = "per input, as in ids:1x128,mask:1x128"
        add(f"--{end}-shapes", f"--{end}Shapes", metavar="SHAPES", help=example)
    add(
        "--jagged",
        action="append",
        default=[],
        metavar="OFFSETS:VALUES[,VALUES]",
        help="a jagged input that the graph does not show; may be repeated",
    )
    add(
        "--sparsity",
        type=str.lower,
        choices=SPARSITIES,
        default="auto",
        help="auto: use weights that already are 2:4; prune: make them so, which changes outputs",
    )
    add(
        "--quantization",
        type=str.lower,
        choices=QUANTIZATIONS,
        default="none",
        help="of linear layers: fp8 for an Ada or Hopper GPU, int8 for the CPU; changes outputs",
    )
    add(
        "--quantized-layers",
        type=str.lower,
        choices=QUANTIZED_LAYERS,
        default="auto",
        help="auto: those that lose little and run faster; all: every one that can be",
    )
    add(
        "--activation-scales",
        type=str.lower,
        choices=ACTIVATION_SCALES,
        help="token: one for each token; fixed: from --samples, and then the default for fp8",
    )
    add(
        "--table-quantization",
        type=str.lower,
        choices=TABLE_QUANTIZATIONS,
        default="none",
        help="how the rows of embedding-bag tables are stored; int8 and int4 change outputs",
    )
    add(
        "--task",
        type=str.lower,
        choices=TASK_NAMES,
        default="auto",
        help="what a text model is for; auto reads it from the model's files",
    )
    add("--tokenizer", metavar="NAME_OR_FOLDER", help="gives an ONNX file the text routes")
    add(
        "--pooling",
        type=str.lower,
        choices=(*POOLINGS, NO_POOLING),
        help="for a text model that does not name its own; none keeps a vector for each token",
    )
    add(
        "--template",
        # A shell passes on the two characters.
        type=lambda text: text.replace("\\n", "\n"),
        metavar="TEXT",
        help="what a reranker reads, with {query} and {document}; \\n is a new line",
    )
    add(
        "--score-tokens",
        default=(),
        metavar="YES[,NO]",
        help="a reranker's score is the first token's logit, less the second's",
    )
    add("--max-input-len", type=int, metavar="N", help="to generate: the longest prompt or source")
    add(
        "--max-beam-width", type=int, metavar="N", help="to generate: default the model's num_beams"
    )
    add("--catalog", metavar="FILE.json", help="token-id lists, the only ones that it may generate")
    add(
        "--samples",
        metavar="FILE.npz",
        help="inputs for the check, in place of drawn ones; TorchScript needs them",
    )
    add("--ignore-auto-map", action="store_true", help="build the native form of a model with code")
    add("--no-fusion", action="store_true", help="leave attention as it is written")
    add("--keep-padding", action="store_true", help="compute padded positions too")
    add(
        "--padding-side",
        type=str.lower,
        choices=PADDING_SIDES,
        help="right: promise that no row has padding before a token, so that more can be fused",
    )
    add("--no-check", action="store_true", help="do not compare the engine with the model")
    add("--memPoolSize", metavar="workspace:MiB", help="TensorRT's workspace limit")
    add("--onnx", metavar="MODEL", help="the model, as trtexec takes it")
    add("--quiet", action="store_true", help="show no progress")
    add("--verbose", action="store_true", help="show details, and a traceback on failure")
    return parser


def _hint(parser: argparse.ArgumentParser, unknown: str) -> str:
    if not unknown.startswith("-"):
        return f"{unknown!r} is a second model; give one, and put -o before the engine's path"
    flag = unknown.partition("=")[0]
    close = get_close_matches(flag.replace("_", "-"), parser._option_string_actions, 1, 0.7)
    return f"{flag!r} is not a flag; " + (f"is it {close[0]}?" if close else "--help lists them")


class _Stopped(KeyboardInterrupt):
    """Its argument is the signal."""


@contextmanager
def _signals_unwind() -> Iterator[None]:
    """Dying at once would leave a hidden, half-written folder as large as the weights."""

    def stop(number: int, _: object) -> None:
        raise _Stopped(number)

    # Only the main thread may set a handler, and `nohup` must keep ignoring its signal.
    is_main = threading.current_thread() is threading.main_thread()
    fatal = (signal.SIGTERM, signal.SIGHUP) if is_main else ()
    taken = [number for number in fatal if signal.getsignal(number) is signal.SIG_DFL]
    for number in taken:
        signal.signal(number, stop)
    try:
        yield
    finally:
        for number in taken:
            signal.signal(number, signal.SIG_DFL)


class _Progress(logging.Formatter):
    def __init__(self) -> None:
        super().__init__()
        self._start = time.time()

    def format(self, record: logging.LogRecord) -> str:
        elapsed = f"[{record.created - self._start:5.1f} s]"
        label = elapsed if record.levelno < logging.WARNING else "warning:"
        return f"{label} {printable(record.getMessage())}"


def main(argv: Sequence[str] | None = None) -> int:
    turn_off_telemetry()
    parser = _parser()
    words = respelled(sys.argv[1:] if argv is None else argv, parser._option_string_actions)
    parsed, unknown = parser.parse_known_args(words)
    if unknown:
        # After an unknown flag, its value is taken for the model, and the model is left over.
        parser.error(_hint(parser, max(unknown, key=lambda word: word.startswith("-"))))
    options = vars(parsed)
    models = [path for path in (options.pop("model"), options.pop("onnx")) if path is not None]
    if len(models) != 1:
        parser.error("give one model: an ONNX or TorchScript file, a folder or a hub name")
    quiet, verbose = options.pop("quiet"), options.pop("verbose")
    logger, handler = logging.getLogger("serrate"), logging.StreamHandler()
    handler.setFormatter(_Progress())
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG if verbose else logging.WARNING if quiet else logging.INFO)
    try:
        with _signals_unwind():
            print(_build(models[0], options))
    except KeyboardInterrupt as stop:
        print("interrupted; nothing was changed", file=sys.stderr, flush=True)
        status = 128 + (stop.args[0] if isinstance(stop, _Stopped) else signal.SIGINT)
        if any_left_behind():
            # A usual exit would take ONNX Runtime apart under a kernel that still runs.
            os._exit(status)
        return status
    except Exception as error:
        if verbose:
            raise
        if not isinstance(error, SerrateError):
            cause = f"{type(error).__name__}: {first_line(error)}"
            error = BuildError(f"the build failed ({cause}); --verbose shows where")
        print(f"error: {printable(str(error))}", file=sys.stderr)
        return 1
    finally:
        logger.removeHandler(handler)
    return 0


def _build(model: str, options: dict[str, Any]) -> str:
    if (pools := options.pop("memPoolSize")) is not None:
        options["workspace_bytes"] = parse_memory_pools(pools)
    # Before the imports, which take seconds.
    refuse_wrong_path(model)
    from .build import build_engine
    from .format.folder import read_config

    path = build_engine(model, **options)
    return report_from_config(path, read_config(path))


if __name__ == "__main__":
    sys.exit(main())
