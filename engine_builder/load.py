"""Opens an engine folder."""

import logging
from contextlib import ExitStack
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from ..plugins import OPS
from .errors import BuildError, EngineError
from .format import folder
from .format.cases import read_cases
from .format.config import EngineConfig
from .graph.files import read_graph
from .graph.walk import Graph
from .options import BACKENDS
from .runtime.assemble import device_name, engine_from_graph, main_part
from .runtime.engine import Engine
from .runtime.verify import verify_engine

logger = logging.getLogger("serrate")


def load_engine(path: str | PathLike[str], device: str | torch.device | None = None) -> Engine:
    """Load an engine, by default on the current GPU if its backend uses one.

    An engine that was not checked on this kind of device, or had to be recompiled, is checked now.
    Raises `EngineError`. The folder is never written to.
    """
    path = Path(path)
    config = folder.read_config(path)
    _refuse_unknown(path, config)
    chosen = choose_device(config.backend, device)
    folder.verify_files(path, config)
    try:
        with ExitStack() as stack:
            graph, plans = read_graph(path / folder.GRAPH), path
            if config.backend == "tensorrt":
                stack.enter_context(torch.cuda.device(chosen))
                plans = _fitting_plans(graph, config, path, stack)
            engine = engine_from_graph(graph, config, chosen, path, plans)
        stale = plans != path or config.check.device != device_name(chosen)
        if config.check.status != "off" and stale:
            logger.info("checking %r on %s", str(path), device_name(chosen))
            config.check = verify_engine(engine, read_cases(config, path / folder.CASES))
    except BuildError as error:
        raise EngineError(f"cannot load {str(path)!r}: {error}") from error
    return engine


def choose_device(backend: str, asked: str | torch.device | None = None) -> torch.device:
    has_gpu = torch.cuda.is_available()
    usual = "cpu" if backend == "onnxruntime" or (backend == "torch" and not has_gpu) else "cuda"
    try:
        device = torch.device(usual if asked is None else asked)
    except RuntimeError:
        raise EngineError(f"{asked!r} is not a device; give cpu, cuda or cuda:N") from None
    kinds = ("cpu", "cuda") if backend == "torch" else (usual,)
    if device.type not in kinds:
        raise EngineError(
            f"the device is {str(device)!r} but the {backend} backend runs on "
            f"{' or '.join(kinds)}; build with --backend torch to run on cpu or cuda"
        )
    if device.type == "cpu":
        return torch.device("cpu")
    count = torch.cuda.device_count() if has_gpu else 0
    if (device.index or 0) >= count:
        raise EngineError(
            f"the {backend} engine needs the GPU {str(device)!r} but PyTorch finds {count}; "
            "load it where there is one, or build with --backend onnxruntime"
        )
    return torch.device(
        "cuda", torch.cuda.current_device() if device.index is None else device.index
    )


def _refuse_unknown(path: Path, config: EngineConfig) -> None:
    unknown = [f"plugin {name!r}" for name in config.plugins if name not in OPS]
    if config.backend not in BACKENDS[1:]:
        unknown.append(f"backend {config.backend!r}")
    if unknown:
        raise EngineError(
            f"{str(path)!r} needs the {unknown[0]}, which this release does not have; "
            "upgrade Serrate or build the engine again"
        )


def _fitting_plans(graph: Graph, config: EngineConfig, path: Path, stack: ExitStack) -> Path:
    """The engine's own folder, or a temporary one with plans for this TensorRT and GPU."""
    from .backends import tensorrt

    tensorrt.require_usable()
    here = tensorrt.current_platform()
    if here == config.tensorrt:
        return path
    logger.warning(
        "%r was compiled by %s but this is %s, so it is being compiled again; build it here to "
        "load faster",
        str(path),
        config.tensorrt,
        here,
    )
    plans = Path(stack.enter_context(TemporaryDirectory(prefix="serrate-")))
    tensorrt.compile_plans(*main_part(graph, config.limits), plans, config.workspace_bytes)
    config.tensorrt = here
    return plans
