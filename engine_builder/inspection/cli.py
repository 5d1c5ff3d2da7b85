"""`inspect-engine`"""

import argparse
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..errors import SerrateError
from ..options import respelled
from ..report import printable
from ..telemetry import turn_off_telemetry


def _at_least_one(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="inspect-engine",
        description="Show an engine's inputs, limits, segments, plugins and versions.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("engine", type=Path, help="a folder that build-engine wrote")
    add("--bench", action="store_true", help="load it, and time each step and the whole run")
    inputs = parser.add_mutually_exclusive_group().add_argument
    inputs("--shapes", help="sizes to time, as in ids:8x128 (default: those it is tuned for)")
    inputs("--samples", metavar="FILE.npz", help="inputs to time, in place of drawn ones")
    add("--runs", type=_at_least_one, metavar="N", help="timed runs (default 10)")
    add("--device", type=str.lower, help="as for load_engine: cpu, cuda or cuda:1")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    turn_off_telemetry()
    parser = _parser()
    words = respelled(sys.argv[1:] if argv is None else argv, parser._option_string_actions)
    options = parser.parse_args(words)
    for name in ("shapes", "samples", "runs", "device"):
        if getattr(options, name) is not None and not options.bench:
            parser.error(f"--{name} needs --bench")
    try:
        for line in _lines(options):
            print(printable(line), flush=True)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # As under `| head`. Python would otherwise try the pipe again as it exits.
        sys.stdout = None
    except SerrateError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        return 1
    return 0


def _lines(options: argparse.Namespace) -> Iterator[str]:
    from ..load import load_engine
    from .summary import summary_of
    from .timing import timing_inputs, timing_lines

    yield from summary_of(options.engine)
    if options.bench:
        with load_engine(options.engine, options.device) as engine:
            inputs = timing_inputs(engine, options.shapes, options.samples)
            yield from timing_lines(engine, inputs, options.runs or 10)


if __name__ == "__main__":
    sys.exit(main())
