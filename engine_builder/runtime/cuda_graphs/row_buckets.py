"""Pads jagged inputs with spare rows and empty sequences, up to the sizes of a bucket."""

from collections.abc import Iterable, Mapping, Sequence

import torch

from ....plugins.launcher import cdiv
from ...format.config import EngineConfig
from ...format.dims import parse_dim, size_of
from ...graph.walk import Graph, names

Sizes = Mapping[str, int]
Tensors = Sequence[torch.Tensor]

_FEWEST_SEQUENCES, _SMALLEST_STEP = 8, 64
# How many times a bucket's rows, and its sequences, another may have and still stand in for it.
_MORE_ROWS, _MORE_SEQUENCES = 1.25, 2


def row_dims(config: EngineConfig) -> set[str]:
    """The dimensions that an input of offsets or lengths divides into sequences."""
    rules = (r for r in config.value_rules if r.kind in ("offsets", "lengths") and not r.reader)
    return {str(rule.sizes[0]) for rule in rules} & config.limits.dims.keys()


def sequence_dims(config: EngineConfig) -> dict[str, int]:
    """A jagged model's other first axes, each with how many more entries than sequences it has."""
    if not (rows := row_dims(config)):
        return {}
    offsets = {rule.tensor for rule in config.value_rules if rule.kind == "offsets"}
    firsts = {info.name: info.shape[0] for info in config.inputs if info.shape}
    fenceposts = {dim for name, dim in firsts.items() if name in offsets}
    others = (dim for dim in firsts.values() if isinstance(dim, str) and dim not in rows)
    return {dim: int(dim in fenceposts) for dim in others}


def disagreement(config: EngineConfig, sizes: Sizes) -> str | None:
    """Names two inputs that count different numbers of sequences, which some models allow."""
    extra, counts = sequence_dims(config), {}
    for info in config.inputs:
        if info.shape and (dim := str(info.shape[0])) in extra:
            counts.setdefault(sizes[dim] - extra[dim], info.name)
    if len(counts) < 2:
        return None
    (count, name), (other_count, other) = list(counts.items())[:2]
    return f"{name!r} describes {count} sequences but {other!r} describes {other_count}"


class RowPadding:
    """For a graph in which the first rows of every tensor do not depend on those after them."""

    def __init__(self, graph: Graph, config: EngineConfig) -> None:
        self._dims, self._rows = config.limits.dims, row_dims(config)
        offsets = [rule for rule in config.value_rules if rule.kind == "offsets"]
        given = {rule.tensor for rule in offsets}
        self._inputs = [(str(t.shape[0]) if t.shape else "", t.name in given) for t in graph.inputs]
        self._fenceposts = {dim for dim, is_offsets in self._inputs if is_offsets}
        self._output_rows = [tensor.shape[0] if tensor.shape else None for tensor in graph.outputs]
        outputs, self._public = names(graph.outputs), len(config.outputs)
        self._computed = [
            (outputs.index(rule.tensor), parse_dim(rule.sizes[0]))
            for rule in offsets
            if rule.reader
        ]

    def bucket(self, sizes: Sizes, coarse: bool) -> dict[str, int] | None:
        """All the jagged inputs are rounded up by one step, which grows with their total.

        None if the inputs disagree on the number of sequences, which padding would hide.
        """
        others = sizes.keys() - self._rows
        counts = {sizes[dim] - (dim in self._fenceposts) for dim in others}
        if len(counts) > 1:
            return None
        sequences = max(_FEWEST_SEQUENCES, 1 << (max(counts, default=1) - 1).bit_length())
        sequences = min([sequences, *(self._dims[d].max - (d in self._fenceposts) for d in others)])
        octave = 1 << sum(sizes[dim] for dim in self._rows).bit_length() >> 1
        step = max(_SMALLEST_STEP, octave // (4 if coarse else 8))
        return {
            dim: min(cdiv(max(size, 1), step) * step, self._dims[dim].max)
            if dim in self._rows
            else sequences + (dim in self._fenceposts)
            for dim, size in sizes.items()
        }

    def stand_in(self, bucket: Sizes, others: Iterable[Sizes]) -> Sizes | None:
        """The one of `others` with the fewest rows that holds `bucket` and is not much larger."""
        best, fewest = None, _MORE_ROWS * sum(bucket[dim] for dim in self._rows)
        counts = bucket.keys() - self._rows
        for other in others:
            if (
                (rows := sum(other[dim] for dim in self._rows)) <= fewest
                and all(bucket[dim] <= other[dim] for dim in bucket)
                and all(other[dim] <= _MORE_SEQUENCES * bucket[dim] for dim in counts)
            ):
                best, fewest = other, rows
        return best

    def padded(self, tensors: Tensors, sizes: Sizes) -> list[torch.Tensor]:
        fixed = [
            tensor.new_zeros((sizes[dim], *tensor.shape[1:]) if dim in sizes else tensor.shape)
            for (dim, _), tensor in zip(self._inputs, tensors, strict=True)
        ]
        self.fill(fixed, tensors)
        return fixed

    def fill(self, fixed: Tensors, tensors: Tensors) -> None:
        """Spare rows keep what they held, which no result reads."""
        for (dim, is_offsets), target, tensor in zip(self._inputs, fixed, tensors, strict=True):
            if target.shape == tensor.shape:
                target.copy_(tensor)
                continue
            target[: len(tensor)] = tensor
            if dim not in self._rows:
                target[len(tensor) :] = tensor[-1:] if is_offsets else 0

    def cut(self, outputs: Tensors, sizes: Sizes) -> list[torch.Tensor]:
        pairs = zip(outputs, self._output_rows, strict=True)
        return [out if rows is None else out[: size_of(rows, sizes)] for out, rows in pairs]

    def results(self, outputs: Tensors, sizes: Sizes, bucket: Sizes) -> list[torch.Tensor] | None:
        """Copies of the outputs of a padded run on a GPU, or None if the padding spoiled them.

        The outputs that only the value checks read come back on the host.
        """
        watched = [out.to("cpu", non_blocking=True) for out in outputs[self._public :]]
        outputs = [*outputs[: self._public], *watched]
        results = self.cut(outputs, sizes)
        results[: self._public] = [out.clone() for out in results[: self._public]]
        if watched:
            torch.cuda.current_stream().synchronize()
        # A model may count rows for an empty sequence, even a negative number of them.
        for index, rows in self._computed:
            added = outputs[index].numpy()[len(results[index]) - 1 :]
            if (added[1:] < added[:-1]).any() or added[-1] > size_of(rows, bucket):
                return None
            if added[0] != added[-1] and added[0] != size_of(rows, sizes):
                return None
        return results
