"""read -> rewrite -> reference answers -> quantization -> precision -> compile -> check -> write

Each stage returns what it found. None changes a config that it was given.
"""

import logging
from contextlib import ExitStack
from dataclasses import fields, replace
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from .backends.base import Backend
from .backends.machine import require_kernels
from .backends.registry import BACKENDS, backends_to_try
from .backends.tensorrt.whole import WHOLE_PLAN
from .check.answers import reference_answers
from .check.text import check_text
from .compiling import Draft, compile_fastest
from .errors import BuildError
from .format import folder
from .format.cases import write_cases
from .format.config import EngineConfig
from .format.layout import BatchLayout
from .format.markers import IDS
from .generation import write_generator
from .graph.edit import copy_graph
from .graph.files import write_graph
from .graph.garbage import collect_weights, weight_bytes
from .graph.watch import watched
from .options import BuildOptions
from .passes.precision import own_precision, widen_inside
from .passes.rewrite import rewrite_source, set_precision
from .passes.sparsity import pack_sparse_weights, prune_weights
from .passes.tables import quantize_tables
from .plan_file import StagedPlan, compile_plan, refuse_plugins, staged_plan
from .quantization.layers import store_layers
from .quantization.stage import quantize, refuse_quantization, timed_rows
from .quantization.verify import verify_halves
from .sources.names import default_target, refuse_wrong_path
from .sources.source import Source, read_model

if TYPE_CHECKING:
    from .sources.text.model import TextModel

logger = logging.getLogger("serrate")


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
    refuse_wrong_path(model)
    backends = backends_to_try(chosen.backend)
    refuse_quantization(chosen, backends)
    target = default_target(model) if output is None else Path(output)
    folder.refuse_foreign_files(target)
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(TemporaryDirectory(prefix="serrate-")))
        plan = stack.enter_context(staged_plan(Path(chosen.plan), target)) if chosen.plan else None
        stack.enter_context(watched())
        source = read_model(model, chosen, scratch)
        # `auto` has no timing of steps to choose TensorRT by.
        backends = backends if source.generation is None else backends[-1:]
        plan_notes = _build_plan(source, plan) if plan else []
        with folder.staged_folder(target) as staging:
            size = weight_bytes(source.graph)
            draft, text = _write_graph(source, backends[0], staging), source.text
            # Its weights make room for the engine's.
            del source
            collect_weights(size)
            config = compile_fastest(backends, draft)
            if text is not None:
                config = _add_tokenizer(text, config, staging, chosen)
            logger.info("writing %r", str(target))
            folder.write_config(staging, replace(config, notes=[*config.notes, *plan_notes]))
        if plan:
            plan.publish()
    return target


def _build_plan(source: Source, plan: StagedPlan) -> list[str]:
    """The same stages, on a graph that needs no runtime around it."""
    logger.info("building the plan %r", str(plan.target))
    no_check = source.options.no_check or WHOLE_PLAN.why_not_here() is not None
    options = replace(source.options, no_check=no_check)
    source = replace(source, graph=copy_graph(source.graph), options=options)
    return compile_plan(_write_graph(source, WHOLE_PLAN, plan.folder), plan.target)


def _write_graph(source: Source, backend: Backend, staging: Path) -> Draft:
    """Rewrite the source, take its answers, set the precision, and write the graph and cases."""
    options, unpruned, pruning = source.options, None, []
    device = BACKENDS["torch"].choose_device(None if "cuda" in backend.devices else "cpu")
    if source.generation is not None:
        precision, widened = _choose_precision(source, backend)
        draft = write_generator(
            source.graph, source.generation, options, precision, device, staging
        )
        draft.config.notes[:0] = [*source.notes, *widened]
        return draft
    if options.sparsity == "prune":
        logger.info("pruning weights to 2:4")
        unpruned, pruning = copy_graph(source.graph), prune_weights(source.graph)
    if options.table_quantization != "none":
        logger.info("quantizing tables to %s", options.table_quantization)
        unpruned = copy_graph(source.graph) if unpruned is None else unpruned
        pruning += quantize_tables(source.graph, options.table_quantization)
    alone = backend is WHOLE_PLAN
    rewritten = rewrite_source(source.graph, options, alone, source.text is not None)
    if alone:
        refuse_plugins(rewritten.graph, source)
    rewritten.config.value_rules += source.rules
    for rule in rewritten.config.value_rules:
        rule.spare_rows = rule.kind == "offsets" and rule.tensor in source.may_end_early
    precision, widened = _choose_precision(source, backend)
    if device.type == "cuda" and rewritten.config.plugins:
        require_kernels(device)
    answers = reference_answers(source, unpruned, rewritten, precision, device)
    rows_of = timed_rows(rewritten.config.limits, options)
    quantized = quantize(
        rewritten.graph, answers, options, rows_of, precision, device, rewritten.repeats
    )
    answers = quantized.answers
    scaled = set_precision(rewritten, precision, answers.peaks)
    if quantized.kind == "int8":
        # An fp32 model may have some fp16 layers, which cannot hold what their codes stand for.
        widen_inside(rewritten.graph)
    store_layers(rewritten.graph, quantized.layers)
    packed = [] if options.sparsity == "off" else pack_sparse_weights(rewritten.graph)
    write_graph(rewritten.graph, staging / folder.GRAPH, folder.WEIGHTS)
    notes = [*source.notes, *rewritten.config.notes, *widened]
    notes += [*pruning, *answers.notes, *scaled, *packed]
    config = replace(rewritten.config, precision=precision, check=answers.record, notes=notes)
    config = replace(config, quantization=quantized.kind)
    if not alone:
        config.notes += verify_halves(staging, config, quantized.unrounded, device)
    if not options.no_check:
        write_cases(answers.cases, config, staging / folder.CASES, answers.long)
    at_limits = source.onnx_file if options.samples is None else None
    return Draft(staging, config, answers.cases, answers.long, at_limits)


def _choose_precision(source: Source, backend: Backend) -> tuple[str, list[str]]:
    """The precision, and a note if it is not the one that was wanted."""
    wanted = source.options.precision or own_precision(source.graph)
    if source.options.quantization == "fp8" and wanted == "fp32" and not source.options.precision:
        return "bf16", ["precision: bf16 around the FP8 layers, as no --precision was given"]
    if wanted in backend.precisions:
        return wanted, []
    if source.options.precision:
        logger.warning("the %s backend computes in fp32, not %s", backend.name, wanted)
    return "fp32", [f"precision: fp32, not {wanted}, as ONNX Runtime runs on the CPU"]


def _add_tokenizer(
    text: "TextModel", config: EngineConfig, staging: Path, options: BuildOptions
) -> EngineConfig:
    """Store the tokenizer, and check the whole engine from text to answer."""
    from .sources.text.quiet import libraries_quiet

    tokenizer = text.tokenizer.backend_tokenizer.to_str()
    (staging / folder.TOKENIZER).write_text(tokenizer, encoding="utf-8")
    # An ONNX file may have a shorter position table than its tokenizer knows of.
    length = config.limits.dims[str(BatchLayout.of(config).shapes[IDS][1])].max
    text.config = replace(text.config, max_length=min(text.config.max_length, length))
    config = replace(config, text=text.config)
    folder.write_config(staging, config)
    # Pruning changes the answers on purpose.
    answers = config.check.status == "passed" and options.sparsity != "prune"
    logger.info("checking it against %s", text.library)
    with libraries_quiet():
        result = check_text(text, staging, config, answers)
    return replace(config, notes=[*config.notes, text.summary(), result])
