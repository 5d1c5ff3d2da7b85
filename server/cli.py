"""The `serve-engine` command. Heavy imports wait until the arguments are known to be good."""

import argparse
import math
import os
import re
import sys
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import fields
from pathlib import Path

from ..engine_builder.errors import EngineError, SerrateError
from ..engine_builder.telemetry import turn_off_telemetry
from .core.errors import ServeError
from .core.process_setup import default_workers, set_up_logging, wants_gpu
from .core.settings import Settings
from .core.tracing import require_exporter

_KEY_VARIABLE = "SERRATE_API_KEY"
_MAX_THREADS, _MAX_WORKERS = 1024, 256


def main(argv: Sequence[str] | None = None) -> int:
    turn_off_telemetry()
    options = _parser().parse_args(_with_hyphens(sys.argv[1:] if argv is None else argv))
    settings = _settings(options)
    set_up_logging(settings)
    try:
        _serve(options, settings)
    except SerrateError as error:
        print(f"serve-engine: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _serve(options: argparse.Namespace, settings: Settings) -> None:
    from .hub import CachedEngine, needs_building

    if settings.otlp_endpoint is not None:
        require_exporter()
    models = filter(needs_building, options.engines)
    cached = {model: CachedEngine(model, settings.device) for model in models}
    folders = _folders_by_name(options.engines, {m: e.folder for m, e in cached.items()})
    on_gpu = any(engine.gpu for engine in cached.values())
    for folder in folders.values():
        # The load names the model whose config cannot be read. One from the hub may have none yet.
        with suppress(EngineError):
            on_gpu = on_gpu or wants_gpu([folder], settings)
    workers = options.workers or default_workers(on_gpu)

    from .core.sockets import listen_together
    from .grpc.port import reserve_port
    from .process import serve

    listeners = listen_together(options.host, options.port, workers)
    port = options.grpc_port
    with nullcontext() if port is None else reserve_port(options.host, port) as held:
        builds = [engine.build_if_missing for engine in cached.values()]
        serve(folders, settings, listeners, held and held.getsockname()[:2], builds)


def setup_from_flags(argv: Sequence[str]) -> tuple[dict[str, Path], Settings]:
    """Parses the engines and the settings for a process that another program starts."""
    parser = _parser()
    parser.exit_on_error = False
    try:
        options = parser.parse_args(_with_hyphens(argv))
    except argparse.ArgumentError as error:
        raise ServeError(str(error)) from None
    return _folders_by_name(options.engines, {}), _settings(options)


def _with_hyphens(argv: Sequence[str]) -> list[str]:
    """Reads `--max_body_size` as `--max-body-size`. Values and engines stay as they are."""
    end = argv.index("--") if "--" in argv else len(argv)
    flags = [re.sub(r"^--[\w-]+", lambda flag: flag[0].replace("_", "-"), a) for a in argv[:end]]
    return [*flags, *argv[end:]]


def _settings(options: argparse.Namespace) -> Settings:
    return Settings(**{field.name: getattr(options, field.name) for field in fields(Settings)})


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="serve-engine",
        description="Serve engines over HTTP with the Open Inference Protocol (KServe v2).",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add(
        "engines",
        nargs="+",
        metavar="ENGINE",
        help="a folder written by build-engine, or a text model's hub name or folder, which is "
        "built into the cache; NAME.engine and OWNER/NAME are served as the model NAME",
    )
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=_port, default=8000, help="0 takes a free port (default: %(default)s)")
    add(
        "--grpc-port",
        type=_port,
        metavar="PORT",
        help="also serve gRPC on this port; 0 takes a free port (default: no gRPC)",
    )
    add(
        "--device",
        type=str.lower,
        help="cpu, cuda or cuda:N (default: a GPU, if there is one the engine can use)",
    )
    add(
        "--max-body-size",
        type=_byte_count,
        default="64M",
        metavar="SIZE",
        help="the largest request after decompression, in bytes or with K, M or G for KiB, MiB "
        "or GiB; a larger one gets 413 (default: %(default)s)",
    )
    add(
        "--max-queue-size",
        type=_count,
        default=512,
        metavar="N",
        help="how many requests may wait for each model; the next gets 429 (default: %(default)s)",
    )
    add(
        "--timeout",
        type=_seconds,
        default=120,
        metavar="SECONDS",
        help="how long a request may take, its upload included; past that it gets 408 or 504 "
        "(default: %(default)s)",
    )
    add(
        "--api-key",
        type=_key,
        default=os.environ.get(_KEY_VARIABLE),
        metavar="KEY",
        help="require the header 'Authorization: Bearer KEY' on all but the health routes "
        f"(default: ${_KEY_VARIABLE}, or no key)",
    )
    add(
        "--allow-token-arrays",
        action="store_true",
        help="let /v1/embeddings take token ids, which must come from the model's own tokenizer",
    )
    add(
        "--no-merging",
        action="store_true",
        help="run every request alone; one that is too large for a run is still cut",
    )
    add(
        "--auto-truncate",
        action="store_true",
        help='cut a text that is too long, unless its request has "truncate": false',
    )
    add(
        "--default-prompt-name",
        metavar="NAME",
        help="the prompt for requests that name none, in each model that has it "
        "(default: the model's own default)",
    )
    add(
        "--sigmoid-scores",
        action="store_true",
        help="give every reranker's scores from 0 to 1, as Cohere and TEI do, unless a request "
        'has "raw_scores": true',
    )
    add(
        "--kv-cache-size",
        type=_byte_count,
        metavar="SIZE",
        help="the cache of each model that generates, in bytes or with K, M or G (default: 40%% "
        "of the GPU's free memory, or 4G on the CPU)",
    )
    add(
        "--threads",
        type=_threads,
        metavar="N",
        help="CPU threads for an engine's run, and for the tokenizer (default: $OMP_NUM_THREADS, "
        "or the cores that this process may use)",
    )
    add(
        "--workers",
        type=_workers,
        metavar="N",
        help="front-end processes, which parse, tokenize and encode for the one that runs the "
        "engines; with 1, that one does it all (default: from the cores and the device)",
    )
    add(
        "--otlp-endpoint",
        type=_url,
        metavar="URL",
        help="send OpenTelemetry traces to this collector over HTTP, as in http://localhost:4318",
    )
    add(
        "--log-level",
        type=str.lower,
        choices=("debug", "info", "warning", "error"),
        default="warning",
        help="the least severe messages to write to standard error (default: %(default)s)",
    )
    add(
        "--access-log",
        action="store_true",
        help="write a line for each request to standard error, with none of its text",
    )
    return parser


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= 86400:
        raise argparse.ArgumentTypeError(f"{text!r} is not a time; give seconds, above 0 to 86400")
    return seconds


def _key(text: str) -> str:
    # An empty key is most likely a secret that failed to arrive, so it must not mean "no key".
    if not re.fullmatch(r"[!-~]+", text):
        raise argparse.ArgumentTypeError(
            f"the key, given here or in {_KEY_VARIABLE}, is empty or not valid in a header; "
            "use ASCII letters, digits and punctuation"
        )
    return text


def _port(text: str) -> int:
    if not (text.isdecimal() and int(text) <= 65535):
        raise argparse.ArgumentTypeError(f"{text!r} is not a port; give 0 to 65535")
    return int(text)


def _count(text: str) -> int:
    if not (text.isdecimal() and int(text) >= 1):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def _threads(text: str) -> int:
    if _count(text) > _MAX_THREADS:
        raise argparse.ArgumentTypeError(f"{text!r} is too many; give 1 to {_MAX_THREADS}")
    return int(text)


def _workers(text: str) -> int:
    most = _MAX_WORKERS if sys.platform == "linux" else 1
    if _count(text) > most:
        raise argparse.ArgumentTypeError(f"{text!r} is too many; this system takes at most {most}")
    return int(text)


def _url(text: str) -> str:
    if not re.fullmatch(r"https?://[!-~]+", text, re.IGNORECASE):
        raise argparse.ArgumentTypeError(f"{text!r} is not a URL; write http://HOST:4318")
    return text


def _byte_count(text: str) -> int:
    match = re.fullmatch(r"([1-9]\d{0,17})(?:([KMG])(?:iB)?)?", text, re.IGNORECASE)
    if match is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size; write 1000000, 512K, 64M or 1G")
    # zlib takes the limit as a C integer.
    return min(int(match[1]) * 1024 ** "BKMG".index((match[2] or "B").upper()), sys.maxsize - 1)


def _folders_by_name(paths: Sequence[str], cached: Mapping[str, Path]) -> dict[str, Path]:
    """`cached` has the folder for each path that names a model, which may not be built yet."""
    folders: dict[str, Path] = {}
    for path in paths:
        # Links are not resolved, because a symbolic link gives its own name to the model.
        folder = Path(os.path.abspath(path))
        name = folder.name.removesuffix(".engine")
        if path in cached:
            folder = cached[path]
        elif not os.path.isfile(folder / "config.json"):
            problem = "is not an engine folder" if os.path.exists(folder) else "does not exist"
            raise ServeError(f"{path!r} {problem}; give a folder that build-engine wrote")
        if name in ("", ".", "..") or not name.isprintable():
            raise ServeError(f"{path!r} gives the name {name!r}, not valid in a URL; rename it")
        if name in folders:
            raise ServeError(
                f"{str(folders[name])!r} and {str(folder)!r} would both be the model {name!r}; "
                "rename one, or link to it under another name"
            )
        folders[name] = folder
    return folders
