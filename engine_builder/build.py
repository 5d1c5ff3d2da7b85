"""read -> rewrite -> reference answers -> precision -> compile -> check -> write"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from importlib.util import find_spec
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from .analysis.request_mixing import mixing_node
from .backends.pytorch.linear.sparse import choices_noted
from .batching.draw import sizes_of
from .batching.merge_trial import find_merging
from .check.conversion import verify_conversion
from .check.drift import drift_notes
from .check.largest import verify_largest
from .check.prepare import cases_from_source
from .check.reference import Reference
from .check.saved_module import take_module_answers
from .check.tolerance import allowed_errors
from .errors import BackendError, BuildError, CheckError, EngineError
from .format import folder
from .format.cases import Case, write_cases
from .format.config import EngineConfig
from .graph.edit import copy_graph
from .graph.files import read_graph, write_graph
from .graph.shape_inference import annotate_shapes
from .graph.walk import Graph, describe
from .load import choose_device
from .options import BuildOptions
from .passes.precision import own_precision
from .passes.rewrite import Rewritten, rewrite_source, set_precision
from .passes.sparsity import pack_sparse_weights, prune_weights
from .runtime.assemble import engine_from_graph, main_part
from .runtime.verify import verify_engine
from .sources.names import is_text_model, refuse_wrong_path
from .sources.onnx_file import read_source
from .torchscript import SavedModule, is_torch_file, source_from_module

logger = logging.getLogger("serrate")
_MERGED_FP32_ERROR = 1e-4


def build_engine(
    model: str | PathLike[str], output: str | PathLike[str] | None = None, **options: Any
) -> Path:
    """Build the ONNX or TorchScript file `model` into `output`, by default `<model>.engine`.

    `model` may also be a text model's folder, or a `str` that is its hub name.
    The options are `build-engine`'s flags, as in `max_seq_len=512`. Returns the engine's path.
    A build that fails raises `BuildError` and leaves an earlier engine as it was.
    """
    known = [field.name for field in fields(BuildOptions)]
    if unknown := sorted(options.keys() - set(known)):
        raise BuildError(f"{unknown[0]!r} is not an option; the options are {', '.join(known)}")
    chosen = BuildOptions(**options)
    if not isinstance(model, str | PathLike):
        raise BuildError(
            f"the model is a {type(model).__name__} but must be a path or a hub name; "
            "write it to a file with torch.onnx.export or onnx.save"
        )
    refuse_wrong_path(model)
    if is_text_model(model):
        from .text.build import build_text_engine

        return build_text_engine(model, output, chosen)
    if chosen.pooling is not None:
        raise BuildError(
            f"--pooling is for a text model's folder or hub name, not {str(model)!r}; leave it out"
        )
    return build_file(Path(model), output, chosen)


def build_file(
    model: Path,
    output: str | PathLike[str] | None,
    chosen: BuildOptions,
    finish: Callable[[Path, EngineConfig], None] | None = None,
) -> Path:
    """`finish` may add to the folder and to its config, before they replace an earlier engine."""
    backends = _backends(chosen.backend)
    logger.info("reading %r", str(model))
    module = SavedModule(model, chosen) if is_torch_file(model) else None
    source = read_source(model) if module is None else source_from_module(module, chosen)
    target = model.with_suffix(".engine") if output is None else Path(output)
    with folder.staged_folder(target) as staging:
        config, cases = _write_graph(model, source, chosen, backends, staging, module)
        del source, module
        for backend, following in zip(backends, [*backends[1:], None], strict=True):
            try:
                config = _compile(replace(config, backend=backend), cases, chosen, staging)
                break
            except (BackendError, CheckError) as error:
                if following is None:
                    raise
                logger.warning("TensorRT failed, so the %s backend is used: %s", following, error)
                config.notes.append(f"tensorrt: not used, because {error}")
                for path in staging.iterdir():
                    if path.name not in (folder.GRAPH, folder.WEIGHTS, folder.CASES):
                        path.unlink()
        if finish is not None:
            finish(staging, config)
        logger.info("writing %r", str(target))
        folder.write_config(staging, config)
    return target


def _backends(asked: str) -> list[str]:
    """The backends to try, in order."""
    if asked == "auto" and not torch.cuda.is_available():
        return ["onnxruntime"]
    if asked == "auto" and not any(map(find_spec, ("tensorrt", "tensorrt_rtx"))):
        return ["torch"]
    if asked not in ("auto", "tensorrt"):
        return [asked]
    from .backends import tensorrt

    try:
        tensorrt.current_platform()
        if torch.cuda.is_available():
            tensorrt.require_usable()
    except BackendError as error:
        if asked == "tensorrt":
            raise
        logger.warning("TensorRT cannot be used, so the torch backend is: %s", error)
        return ["torch"]
    return ["tensorrt", "torch"] if asked == "auto" else ["tensorrt"]


def _write_graph(
    model: Path,
    source: Graph,
    options: BuildOptions,
    backends: Sequence[str],
    staging: Path,
    module: SavedModule | None,
) -> tuple[EngineConfig, list[Case]]:
    """Write the rewritten graph and its check cases."""
    unpruned, pruning = None, []
    if options.sparsity == "prune":
        logger.info("pruning weights to 2:4")
        unpruned, pruning = copy_graph(source), prune_weights(source)
    rewritten = rewrite_source(source, options)
    config, precision = rewritten.config, options.precision or own_precision(source)
    if backends == ["onnxruntime"] and precision != "fp32":
        config.notes.append(f"precision: fp32, not {precision}, as ONNX Runtime runs on the CPU")
        if options.precision:
            logger.warning("the onnxruntime backend computes in fp32, not %s", precision)
        precision = "fp32"
    annotate_shapes(source)
    cases, peaks = _run_source(source, rewritten, options, precision, module)
    if module is None:
        checked = [] if options.no_check else cases
        config.notes += verify_conversion(model, source if unpruned is None else unpruned, checked)
    if not options.no_check:
        logger.info("measuring PyTorch's own error in %s", precision)
        device = choose_device("onnxruntime" if backends == ["onnxruntime"] else "torch")
        errors = allowed_errors(source, cases, precision, device)
        sizes = [sizes_of(case.inputs, config) for case in cases]
        config.check = replace(config.check, status="pending", sizes=sizes, errors=errors)
        if module is not None and unpruned is None:
            take_module_answers(cases, module, config)
        write_cases(cases, config, staging / folder.CASES)
    if unpruned is not None:
        config.notes += [*pruning, *drift_notes(unpruned, [] if options.no_check else cases)]
    set_precision(rewritten, precision, peaks)
    if options.sparsity != "off":
        config.notes += pack_sparse_weights(rewritten.graph)
    write_graph(rewritten.graph, staging / folder.GRAPH, folder.WEIGHTS)
    return config, cases


def _run_source(
    source: Graph,
    rewritten: Rewritten,
    options: BuildOptions,
    precision: str,
    module: SavedModule | None,
) -> tuple[list[Case], dict[str, float]]:
    """The check cases, and the peaks that an fp16 engine is scaled by."""
    config = rewritten.config
    needs_peaks = precision == "fp16" != config.precision
    if options.no_check and not needs_peaks:
        return [], {}
    logger.info("running the source model")
    reference = Reference(source, needs_peaks)
    cases = cases_from_source(reference, rewritten.graph, rewritten.keeps, config, options, module)
    if not options.no_check:
        allowed = {info.name: _MERGED_FP32_ERROR for info in config.outputs}
        merging = find_merging(reference, config, cases, allowed)
        if merging != "never" and (node := mixing_node(rewritten.graph, config)) is not None:
            config.notes.append(f"merging: off, because {describe(node)} spans all the requests")
        else:
            config.check.source_merging = merging
    return cases, reference.peaks


def _compile(
    config: EngineConfig, cases: Sequence[Case], options: BuildOptions, staging: Path
) -> EngineConfig:
    """Compile and check what was written, so that the check sees what a load will."""
    graph, config.notes = read_graph(staging / folder.GRAPH), list(config.notes)
    if config.backend == "tensorrt":
        from .backends import tensorrt

        logger.info("compiling TensorRT plans")
        part, ranges = main_part(graph, config.limits)
        config.notes += tensorrt.compile_plans(part, ranges, staging, config.workspace_bytes)
        config.tensorrt = tensorrt.current_platform()
        if not torch.cuda.is_available():
            return config
    logger.info("loading the %s engine", config.backend)
    try:
        with choices_noted(config.notes):
            device = choose_device(config.backend)
            engine = engine_from_graph(graph, config, device, staging, staging)
    except EngineError as error:
        raise BackendError(str(error)) from error
    with engine:
        if config.backend != "onnxruntime":
            config.notes += _slow_notes(engine.slow_steps(), engine.device)
        if not options.no_check:
            logger.info("checking it against the source model")
            config.check = verify_engine(engine, cases)
            if options.samples is None:
                logger.info("running it at its limits")
                config.check.largest = verify_largest(engine, cases)
    return config


def _slow_notes(steps: Sequence[str], device: torch.device) -> list[str]:
    if device.type == "cuda":
        return [f"no CUDA graph: {step}" for step in steps]
    return [f"fallback: {step}, in ONNX Runtime" for step in steps if step.endswith("the CPU")]
