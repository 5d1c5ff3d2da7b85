"""Decides which dynamic axes of a model's inputs are one dimension, and names each."""

import keyword
import logging
import re
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence

import numpy as np

from ..format.dims import Dim, symbol, symbols_in
from ..graph.ir import Graph, Tensor
from ..graph.walk import names
from ..options import SHAPE_OPTIONS, BuildOptions, matching_inputs, parse_shapes
from .samples import load_samples

# These say that a size is unknown, so two axes with one of them need not be equal.
_PLACEHOLDER = re.compile(
    r"[\W_]*(|-\d+|none|null|nil|nan|n/a|any|unk|unknown|undefined|unspecified|unnamed"
    r"|(dyn|dynamic|var|variable)([\W_]?(dim|dimension|axis|axes|size))?)[\W_]*",
    re.IGNORECASE,
)
# What exporters call a dimension that the user did not name.
_GENERATED = re.compile(r".*_dynamic_axes_\d+|[su]\d+|unk__\d+")
_SHAPED_LIKE_IDS = ("attention_mask", "token_type_ids", "position_ids")

# An input and one of its axes.
_Place = tuple[Tensor, int]

logger = logging.getLogger("serrate")


def name_dimensions(graph: Graph) -> None:
    """Give each dynamic input dimension a symbol that is an identifier."""
    symbols: dict[object, str] = {}
    ids = next((tensor for tensor in graph.inputs if tensor.name == "input_ids"), None)
    for tensor in sorted(graph.inputs, key=lambda tensor: tensor is not ids):
        shape = []
        for axis, dim in enumerate(tensor.shape):
            if isinstance(dim, int) and dim >= 0:
                shape.append(dim)
                continue
            text = dim if isinstance(dim, str) and not _PLACEHOLDER.fullmatch(dim) else ""
            if (
                ids is not None
                and tensor.name in _SHAPED_LIKE_IDS
                and len(tensor.shape) == len(ids.shape)
                and (not text or _GENERATED.fullmatch(text))
            ):
                shape.append(ids.shape[axis])
                continue
            key = text or (tensor.name, axis)
            if key not in symbols:
                symbols[key] = _identifier(text or f"{tensor.name}_{axis}", symbols.values())
            shape.append(symbol(symbols[key]))
        tensor.shape = shape


def _identifier(text: str, taken: Container[str]) -> str:
    name = re.sub(r"\W+", "_", text, flags=re.ASCII)
    name = name if name[0].isalpha() and not keyword.iskeyword(name) else f"d_{name}"
    while name in taken:
        name += "_"
    return name


def split_dimensions(graph: Graph, options: BuildOptions) -> list[str]:
    """Parts the axes of one name to which a flag or the samples give different sizes.

    Returns notes for the report.
    """
    given, notes = _given_shapes(graph, options), []
    places: dict[Dim, list[_Place]] = defaultdict(list)
    for tensor in graph.inputs:
        for axis, dim in enumerate(tensor.shape):
            places[dim] += [] if isinstance(dim, int) else [(tensor, axis)]
    taken = symbols_in(places)
    for dim, shared in places.items():
        for group in _groups(shared, given)[1:]:
            first, axis = group[0]
            taken.add(name := _identifier(f"{first.name}_{axis}", taken))
            for tensor, at in group:
                tensor.shape[at] = symbol(name)
            notes.append(
                f"dimensions: axis {axis} of {first.name!r} is {name}, not {dim} as in the file, "
                "since it was given another size"
            )
            logger.warning("%s", notes[-1])
    return notes


def _given_shapes(graph: Graph, options: BuildOptions) -> dict[str, dict[str, Sequence[int]]]:
    """For each input, its shape by the option that gives one."""
    given: dict[str, dict[str, Sequence[int]]] = {name: {} for name in names(graph.inputs)}
    for option in SHAPE_OPTIONS:
        for pattern, shape in parse_shapes(getattr(options, option)).items():
            for name in matching_inputs(pattern, given):
                given[name][option] = shape
    if options.samples is not None and not options.no_check:
        samples = load_samples(options.samples, given)
        for name in given.keys() & samples.keys():
            given[name]["samples"] = np.shape(samples[name])
    return given


def _groups(
    places: Sequence[_Place], given: Mapping[str, Mapping[str, Sequence[int]]]
) -> list[list[_Place]]:
    """Places whose sizes agree. One that fits several groups joins one that has its axis."""

    def sizes(place: _Place) -> dict[str, int]:
        tensor, axis = place
        shapes = given[tensor.name].items()
        return {key: shape[axis] for key, shape in shapes if len(shape) == len(tensor.shape)}

    def agree(one: _Place, other: _Place) -> bool:
        return all(sizes(other).get(key, size) == size for key, size in sizes(one).items())

    groups: list[list[_Place]] = []
    for place in sorted(places, key=lambda place: -len(sizes(place))):
        fitting = [group for group in groups if all(agree(place, other) for other in group)]
        if fitting:
            max(fitting, key=lambda group: any(at == place[1] for _, at in group)).append(place)
        else:
            groups.append([place])
    return groups
