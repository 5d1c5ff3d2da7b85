"""Opens an engine folder."""

import logging
from contextlib import ExitStack
from dataclasses import replace
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from ..plugins import OPS
from .analysis.merging.proof import with_proof
from .backends.machine import require_fp8, require_kernels
from .backends.registry import BACKENDS
from .config_fit import refuse_misfit
from .errors import BuildError, EngineError
from .format import folder
from .format.cases import read_cases, read_long_case
from .format.config import EngineConfig
from .graph.files import read_graph
from .runtime.assemble import device_name, engine_from_graph
from .runtime.engine import Engine
from .runtime.parts import main_part
from .runtime.verify import verify_engine

logger = logging.getLogger("serrate")


def load_engine(
    path: str | PathLike[str],
    device: str | torch.device | None = None,
    *,
    kv_cache_size: int | None = None,
) -> Engine:
    """Load an engine, by default on the current GPU if its backend uses one.

    An engine that was not checked on this kind of device, or had to be recompiled, is checked now.
    One that generates takes at most `kv_cache_size` bytes for its cache, by default a share of the
    free memory. Raises `EngineError`. The folder is never written to.
    """
    if kv_cache_size is not None and not isinstance(kv_cache_size, int):
        raise EngineError(f"kv_cache_size is {kv_cache_size!r} but must be a whole number of bytes")
    path = Path(path)
    config = folder.read_config(path)
    refuse_unknown(path, config)
    backend = BACKENDS[config.backend]
    chosen = backend.choose_device(device)
    folder.verify_files(path, config)
    for_gpu = "cuda" in backend.devices and config.check.device != device_name(torch.device("cpu"))
    if for_gpu and device is None and chosen.type == "cpu":
        logger.warning(
            "%r %s a GPU but PyTorch finds none, so it runs on the CPU; check the driver and "
            "CUDA_VISIBLE_DEVICES, or ask for the device cpu",
            str(path),
            "was built for" if config.check.device else "could use",
        )
    try:
        with ExitStack() as stack:
            stack.enter_context(torch.cuda.device(chosen.index if chosen.type == "cuda" else -1))
            if chosen.type == "cuda" and (backend.generates_kernels or config.plugins):
                require_kernels(chosen)
            if chosen.type == "cuda" and config.quantization == "fp8":
                require_fp8(chosen)
            backend.require_available()
            graph, compiled, here = read_graph(path / folder.GRAPH), path, backend.platform()
            refuse_misfit(path, config, graph)
            if here != config.tensorrt:
                logger.warning(
                    "%r was compiled by %s but this is %s, so it is being compiled again; build it "
                    "here to load faster",
                    str(path),
                    config.tensorrt,
                    here,
                )
                compiled = Path(stack.enter_context(TemporaryDirectory(prefix="serrate-")))
                backend.compile(*main_part(graph, config), compiled, config)
            engine = engine_from_graph(
                graph, replace(config, tensorrt=here), chosen, path, compiled, kv_cache_size
            )
        stale = compiled != path or config.check.device != device_name(chosen)
        if config.check.status != "off" and stale:
            logger.info("checking %r on %s", str(path), device_name(chosen))
            stored = path / folder.CASES
            cases, long = read_cases(config, stored), read_long_case(config, stored)
            engine.config.check = verify_engine(engine, cases, long)
        # Each load proves it anew, as an earlier release merged on the strength of the trial alone.
        record = engine.config.check
        if record.batchable or record.cuttable or config.check.status == "pending":
            engine.config = with_proof(graph, engine.config)
    except BuildError as error:
        raise EngineError(f"cannot load {str(path)!r}: {error}") from error
    return engine


def refuse_unknown(path: Path, config: EngineConfig) -> None:
    unknown = [f"plugin {name!r}" for name in config.plugins if name not in OPS]
    if config.backend not in BACKENDS:
        unknown.append(f"backend {config.backend!r}")
    if unknown:
        raise EngineError(
            f"{str(path)!r} needs the {unknown[0]}, which this release does not have; "
            "upgrade Serrate or build the engine again"
        )
