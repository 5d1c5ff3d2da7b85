"""Refuses a folder whose config does not describe its graph, as after an edit or a mixed copy.

Every config is compared with what the graph declares. One that its build did not seal, or that has
changed since, is also compared with what can be inferred from the graph's nodes.
"""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from .analysis.jagged import jagged_input_rules
from .analysis.value_rules import input_rules, lookups
from .backends.registry import BACKENDS
from .batching.template import DOCUMENT, QUERY
from .errors import EngineError, first_line
from .format import folder
from .format.config import EngineConfig, TensorInfo, ValueRule
from .format.dims import dim_text, is_known, parse_dim, shape_at, size_of
from .format.dtypes import NARROW, PRECISIONS
from .format.generation import GenerationConfig
from .format.layout import BatchLayout
from .format.markers import IDS, MASK, POOLED, RUNTIME_DOMAIN, TYPES
from .format.tasks import TASKS
from .graph.evaluate import EvaluationError, Probe
from .graph.ir import Graph, Node, Tensor
from .graph.plugin_nodes import op_of
from .graph.walk import (
    RESHAPES,
    input_dims,
    is_constant,
    names,
    origin,
    value_sources,
    values_by_type,
)

# Each check gives its misfits in words. Only the first is read, so a check may rely on all before.
_Misfits = Iterator[str]


def refuse_misfit(path: Path, config: EngineConfig, graph: Graph) -> None:
    try:
        misfit = next(_misfits(path, config, graph), None)
    except (ArithmeticError, LookupError, RecursionError, TypeError, ValueError) as error:
        misfit = f"it holds a value that cannot be used ({first_line(error)})"
    if misfit is not None:
        raise EngineError(
            f"{str(path / folder.CONFIG)!r} does not fit its engine: {misfit[:600]}; undo any "
            "edit to it, or build the engine again"
        )


def _misfits(path: Path, config: EngineConfig, graph: Graph) -> _Misfits:
    if config.generation is not None:
        yield from _generation(config.generation, graph)
        yield from _programs(config, graph)
        yield from _check_record(config, path)
        yield from (f"{f!r} is not what the build wrote" for f in folder.changed_fields(path) or ())
        return
    yield from _tensors("input", config.inputs, graph.inputs)
    yield from _tensors("output", config.outputs, _public_outputs(config, graph))
    for check in (_limits, _shapes, _rules, _padding, _programs):
        yield from check(config, graph)
    yield from _text(config)
    yield from _check_record(config, path)
    if (changed := folder.changed_fields(path)) != []:
        for check in (_missing_rules, _padding_value, _precision):
            yield from check(config, graph)
        yield from _raised_limits(config)
        yield from (f"{field!r} is not what the build wrote" for field in changed or ())


def _generation(config: GenerationConfig, graph: Graph) -> _Misfits:
    """The graph's tables of positions end at the limits, and its lookups trust the token ids."""
    inputs = {tensor.name: tensor for tensor in graph.inputs}
    own = {"max_seq_len": inputs["page_table"].shape[1], "vocab_size": graph.outputs[0].shape[1]}
    own["has_encoder"] = "encoder_tokens" in inputs
    if own["has_encoder"]:
        rules = (rule for rule in input_rules(graph) if rule.tensor == "encoder_tokens")
        own["source_vocab_size"] = min(rule.sizes[0] for rule in rules)
        own["max_input_len"] = inputs["cross_page_table"].shape[1]
    for name, value in own.items():
        if getattr(config, name) != value:
            yield f"its {name} is {getattr(config, name)} but the graph's is {value}"
    if min(config.max_num_tokens, config.max_beam_width) < 1:
        yield "max_num_tokens and max_beam_width must be at least 1"
    if config.max_beam_width > config.max_batch_size:
        yield f"max_beam_width is more than max_batch_size, {config.max_batch_size}"


def _public_outputs(config: EngineConfig, graph: Graph) -> list[Tensor]:
    """The graph's other outputs exist only for the value rules to read."""
    watched = {name for rule in config.value_rules for name in (rule.tensor, rule.within)}
    watched -= {info.name for info in config.outputs}
    return [tensor for tensor in graph.outputs if tensor.name not in watched]


def _tensors(role: str, infos: Sequence[TensorInfo], tensors: Sequence[Tensor]) -> _Misfits:
    if (listed := [info.name for info in infos]) != names(tensors):
        yield f"its {role}s are {listed} but the graph's are {names(tensors)}"
    for info, tensor in zip(infos, tensors, strict=True):
        if info.dtype != tensor.dtype.name:
            yield f"{role} {info.name!r} is {info.dtype!r} but is {tensor.dtype} in the graph"


def _limits(config: EngineConfig, graph: Graph) -> _Misfits:
    limits, dims = config.limits, input_dims(graph)
    if limits.dims.keys() != dims:
        yield f"it limits the dimensions {sorted(limits.dims)} but the graph has {sorted(dims)}"
    for name, span in limits.dims.items():
        if not 1 <= span.min <= span.opt <= span.max:
            yield (
                f"dimension {name!r} has min {span.min}, opt {span.opt} and max {span.max}, "
                "which must rise in that order from at least 1"
            )
    pairs = {tuple(map(dim_text, tensor.shape[:2])) for tensor in graph.inputs}
    for pair in set(limits.token_dims) - pairs:
        yield f"it counts tokens along {list(pair)} but no input begins with those dimensions"
    if bool(limits.token_dims) == (limits.max_num_tokens is None):
        yield "it must have both max_num_tokens and token_dims, or neither"
    lows = {name: span.min for name, span in limits.dims.items()}
    least = math.prod(BatchLayout.of(config).padded_shape(lows))
    if limits.max_num_tokens is not None and limits.max_num_tokens < least:
        yield f"max_num_tokens is {limits.max_num_tokens} but the smallest input has {least}"
    spans = _spans(graph)
    if limits.counts_packed_tokens and (spans is None or not spans.inputs):
        yield "it counts tokens without their padding but the graph keeps the padding"


def _shapes(config: EngineConfig, graph: Graph) -> _Misfits:
    for info, tensor in zip(config.inputs, graph.inputs, strict=True):
        if info.shape != (own := list(map(dim_text, tensor.shape))):
            yield f"input {info.name!r} has the shape {info.shape} but has {own} in the graph"
    dims = config.limits.dims
    # A pass may spell a size another way, so sizes are compared by value, at unequal dimensions.
    points = [
        {n: min(s.min + step * (i + 1), s.max) for i, (n, s) in enumerate(dims.items())}
        for step in (0, 1, 7, 2**40)
    ]
    for info, tensor in zip(config.outputs, _public_outputs(config, graph), strict=True):
        listed = [None if dim is None else parse_dim(dim) for dim in info.shape or ()]
        fits = is_known([dim for dim in listed if dim is not None], dims)
        if fits and info.shape is not None and tensor.shape is not None:
            fits = len(listed) == len(tensor.shape) and all(
                size_of(dim, sizes) == size_of(own, sizes)
                for dim, own in zip(listed, tensor.shape, strict=True)
                if dim is not None and is_known([own], dims)
                for sizes in points
            )
        if not fits:
            yield f"output {info.name!r} has the shape {info.shape} but {tensor.shape} in the graph"


def _rules(config: EngineConfig, graph: Graph) -> _Misfits:
    tensors = {tensor.name: tensor for tensor in (*graph.inputs, *graph.outputs)}
    for rule in config.value_rules:
        what = f"the {rule.kind} rule for {rule.tensor!r}"
        for name in {rule.tensor, rule.within or rule.tensor} - tensors.keys():
            yield f"{what} reads {name!r}, which is no input or output of the graph"
        divides_input = rule.kind == "offsets" and rule.tensor in names(graph.inputs)
        if not rule.sizes and (
            rule.kind in ("index", "feature_index", "starts", "lengths") or divides_input
        ):
            yield f"{what} has no size"
        if not is_known(map(parse_dim, rule.sizes), config.limits.dims):
            yield f"{what} has the sizes {rule.sizes}, but the graph has no such dimension"
        if rule.kind != "mask" and (dtype := tensors[rule.tensor].dtype).kind not in "iub":
            yield f"{what} needs whole numbers but the tensor is {dtype}"


def _padding(config: EngineConfig, graph: Graph) -> _Misfits:
    if (padding := config.padding) is None:
        return
    if len(BatchLayout.of(config).shapes.get(padding.input, ())) != 2:
        yield f"padding is marked by {padding.input!r}, which is no input with two axes"
    if ValueRule(padding.input, "mask") in config.value_rules and padding.value not in (0, 1):
        yield f"padding is marked by {padding.value} but {padding.input!r} holds only 0 and 1"


def _programs(config: EngineConfig, graph: Graph) -> _Misfits:
    if config.precision not in (known := BACKENDS[config.backend].precisions):
        yield f"its precision is {config.precision!r} but its backend has {', '.join(known)}"
    if config.plugins.keys() != (used := {node.op for node in graph.nodes if op_of(node)}):
        yield f"it lists the plugins {sorted(config.plugins)} but the graph has {sorted(used)}"
    if config.rows_are_independent and not BatchLayout.of(config).dividers:
        yield "it says that jagged rows are independent but has no rule for offsets or lengths"


def _text(config: EngineConfig) -> _Misfits:
    if (text := config.text) is None:
        return
    shapes = BatchLayout.of(config).shapes
    takes_text = {IDS, MASK} <= shapes.keys() <= {IDS, MASK, TYPES, POOLED}
    task, shape = TASKS[text.task], config.outputs[0].shape
    gives = task.output == config.outputs[0].name and (
        not shape or len(shape) == 2 + task.per_token
    )
    if not (takes_text and gives):
        yield f"its text task is {text.task!r} but the graph has not that task's inputs and output"
    highs = {name: span.max for name, span in config.limits.dims.items()}
    longest = min(size_of(shapes[IDS][1], highs), config.limits.max_num_tokens or 2**63)
    if not 1 <= text.max_length <= longest:
        yield f"a text may have {text.max_length} tokens but the engine takes 1 to {longest}"
    rules = (rule for rule in config.value_rules if (rule.tensor, rule.kind) == (IDS, "index"))
    rows = min((size_of(rule.sizes[0], highs) for rule in rules), default=2**63)
    if not 0 <= text.pad_id < rows:
        yield f"its pad_id is {text.pad_id} but the ids are from 0 to {rows - 1}"
    for name in {text.default_prompt, *text.unpooled_tokens} - {None, *text.prompts}:
        yield f"it names the prompt {name!r} but its prompts are {list(text.prompts)}"
    if bool(text.unpooled_tokens) != (POOLED in shapes):
        yield f"it must have unpooled_tokens if, and only if, the graph takes {POOLED!r}"
    if min(text.unpooled_tokens.values(), default=0) < 0:
        yield f"its unpooled_tokens are {text.unpooled_tokens}, but a count is never negative"
    width = shape[-1] if shape else None
    if task.output == "logits" and isinstance(width, int) and width != (len(text.labels) or 1):
        yield f"it has {len(text.labels)} labels but the graph gives {width} logits"
    if text.templates and text.templates.keys() != {"", *text.prompts}:
        yield f"it has templates for {list(text.templates)} but the prompts {list(text.prompts)}"
    for name, template in text.templates.items():
        if QUERY not in template or DOCUMENT not in template:
            yield f"its template {name!r} lacks {QUERY} or {DOCUMENT}"


def _check_record(config: EngineConfig, path: Path) -> _Misfits:
    record, outputs = config.check, [info.name for info in config.outputs]
    for sizes in (*record.sizes, *record.largest):
        if sizes.keys() != config.limits.dims.keys():
            yield f"its check ran at {sizes} but the dimensions are {list(config.limits.dims)}"
    if record.status == "off":
        return
    with np.load(path / folder.CASES, allow_pickle=False) as file:
        stored = [key.split(".") for key in file.files]
    if len(record.sizes) != (count := len({number for number, *_ in stored if number.isdigit()})):
        yield f"its check lists {len(record.sizes)} cases but {folder.CASES!r} has {count}"
    compared = {outputs[int(index)] for _, group, index in stored if group == "expected"}
    if not compared <= record.errors.keys() <= set(outputs):
        yield f"its check has errors for {list(record.errors)} but the outputs are {outputs}"
    for name, error in record.errors.items():
        if not error.allowed >= 0:
            yield f"its check allows {name!r} the error {error.allowed}, which must be at least 0"


def _missing_rules(config: EngineConfig, graph: Graph) -> _Misfits:
    """Without its rule, a bad index or offset would give a wrong answer in place of an error."""
    inputs = names(graph.inputs)
    needed = list(jagged_input_rules(graph))
    for node, sizes in lookups(graph):
        source = origin(node.inputs[1], RESHAPES | {"Cast", "Pack"})
        if node.op == "Gather" and is_constant(node.inputs[0]) and source.name in inputs:
            needed.append(ValueRule(source.name, "index", list(map(dim_text, sizes))))
    if (padding := config.padding) and "mask" in padding.input.lower():
        is_index = any(rule.tensor == padding.input for rule in needed)
        needed += [] if is_index else [ValueRule(padding.input, "mask")]
    for rule in needed:
        # A rule on a computed copy of the input does as well.
        if not any(
            (found.kind, found.sizes, found.features) == (rule.kind, rule.sizes, rule.features)
            and (found.tensor == rule.tensor or found.tensor not in inputs)
            for found in config.value_rules
        ):
            yield f"it has no {rule.kind} rule for {rule.tensor!r} with the sizes {rule.sizes}"


def _padding_value(config: EngineConfig, graph: Graph) -> _Misfits:
    padding, spans = config.padding, _spans(graph)
    if padding is None or spans is None or not spans.inputs:
        return
    keep = spans.inputs[0]
    if (sources := value_sources(graph)[keep.name]) != {padding.input}:
        yield f"padding is marked by {padding.input!r} but the graph reads {sorted(sources)}"
    source = next(tensor for tensor in graph.inputs if tensor.name == padding.input)
    lows = {name: span.min for name, span in config.limits.dims.items()}
    kept = np.full(shape_at(source.shape, lows), padding.value, source.dtype)
    try:
        kept = kept if keep is source else Probe(graph, [keep], [])(lows, {source.name: kept})[0]
    except EvaluationError:
        return
    if kept.any():
        yield f"padding is marked by {padding.value} in {padding.input!r}, which the graph keeps"


def _precision(config: EngineConfig, graph: Graph) -> _Misfits:
    weights = values_by_type(graph)
    # A build narrows matmuls only to the precision, unless the source itself mixes types.
    stated = PRECISIONS[config.precision]
    for node in graph.nodes:
        found = node.outputs[0].dtype if node.op in ("MatMul", "Gemm", "Conv") else None
        if found is not None and found in NARROW and weights[found] > weights[stated]:
            yield f"its precision is {config.precision!r} but the graph's matmuls are {found}"


def _raised_limits(config: EngineConfig) -> _Misfits:
    """A rewrite holds only up to the limits, and the build ran each dimension at its own."""
    record, dims = config.check, config.limits.dims
    for name, span in dims.items():
        # Dimensions that were always equal may have been held below their limits.
        peers = [other for other in dims if all(s[other] == s[name] for s in record.sizes)]
        built = max((sizes[name] for sizes in record.largest), default=span.max)
        if peers == [name] and span.max > built:
            yield f"dimension {name!r} may reach {span.max} but the engine was built for {built}"


def _spans(graph: Graph) -> Node | None:
    return next((n for n in graph.nodes if (n.domain, n.op) == (RUNTIME_DOMAIN, "Spans")), None)
