"""The embedding bags of many features in one call, side by side in the result.

`tables` has an entry for each feature, so features share a table by naming it twice and nothing is
ever copied into a joint buffer. Bag b of feature f is sequence f * B + b of `offsets`.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn.functional import embedding_bag

from ..checks import FLOATS, INDICES, check_dtype, check_offsets, check_rank
from ..op import Dim, Op, Spec, Tensors
from .quantized_rows import BYTES, check_bits, dequantize_rows, quantized_width, trailer_bytes
from .sequences import starts_scratch, surely

# The kernel reads this many int64 fields about each feature.
FEATURE_FIELDS = 8


class _Call(NamedTuple):
    """The op's arguments. For a shape rule the tensors are `Spec`s."""

    tables: Sequence[Any]
    indices: Any
    offsets: Any
    mode: str
    weights: Any
    bits: int
    dtype: torch.dtype | None

    @property
    def batch(self) -> Dim:
        return (self.offsets.shape[0] - 1) // len(self.tables)

    @property
    def widths(self) -> list[Dim]:
        return [
            quantized_width(table.shape[1], self.bits) if table.dtype in BYTES else table.shape[1]
            for table in self.tables
        ]

    @property
    def modes(self) -> list[str]:
        modes = [mode.strip() for mode in self.mode.split(",")]
        return modes * len(self.tables) if len(modes) == 1 else modes

    @property
    def result_type(self) -> torch.dtype:
        given = [x.dtype for x in (*self.tables, self.weights) if x is not None]
        return self.dtype or next((t for t in given if t not in BYTES), torch.float32)

    def features(self) -> Iterator[tuple[torch.Tensor, slice, torch.Tensor]]:
        """Each feature's table, its part of `indices`, and its offsets within that part."""
        for feature, table in enumerate(self.tables):
            offsets = self.offsets[feature * self.batch :][: self.batch + 1].long()
            yield table, slice(int(offsets[0]), int(offsets[-1])), offsets - offsets[0]


def _check_tables(tables: Tensors, bits: int) -> None:
    if not tables:
        raise ValueError("tables is empty but needs a table for each feature")
    floats = next((table.dtype for table in tables if table.dtype in FLOATS), None)
    allowed = (*(FLOATS if floats is None else [floats]), *BYTES)
    for feature, table in enumerate(tables):
        check_rank(f"tables[{feature}]", table, ["entries", "width"])
        check_dtype(f"tables[{feature}]", table, allowed)
        if table.dtype in BYTES and surely(table.shape[1] <= trailer_bytes(bits)):
            raise ValueError(
                f"tables[{feature}] has rows of {table.shape[1]} bytes but {bits}-bit rows need "
                f"more than the {trailer_bytes(bits)} of their scale and bias; make it with "
                "quantize_table"
            )


def _check(*arguments: Any) -> None:
    call = _Call(*arguments)
    check_bits(call.bits)
    _check_tables(call.tables, call.bits)
    check_rank("indices", call.indices, ["rows"])
    check_dtype("indices", call.indices, INDICES)
    check_offsets("offsets", call.offsets)
    features, entries = len(call.tables), call.offsets.shape[0]
    if surely((entries - 1) % features != 0):
        raise ValueError(
            f"offsets has {entries} entries but must have {features} * B + 1: a bag for each of "
            f"the {features} features and B samples, and the end"
        )
    if len(call.modes) != features or not {"sum", "mean"}.issuperset(call.modes):
        raise ValueError(
            f"mode is {call.mode!r} but must be 'sum' or 'mean', or one of those for each of the "
            f"{features} features with commas between"
        )
    if call.dtype not in (None, *FLOATS):
        raise ValueError(f"dtype is {call.dtype} but must be {' or '.join(map(str, FLOATS))}")
    if call.weights is not None:
        check_dtype("per_sample_weights", call.weights, FLOATS)
        if call.weights.shape != call.indices.shape:
            raise ValueError(
                f"per_sample_weights has shape {list(call.weights.shape)} but must be "
                f"{list(call.indices.shape)}, one for each index"
            )


def _check_values(*arguments: Any) -> None:
    call = _Call(*arguments)
    for feature, (table, part, _) in enumerate(call.features()):
        ids = call.indices[part].long()
        if len(outside := ((ids < 0) | (ids >= len(table))).nonzero()):
            at = int(outside[0])
            raise ValueError(
                f"indices has {int(ids[at])} at index {part.start + at} but the table of feature "
                f"{feature} has {len(table)} rows; check that the ids were made for this table, "
                "and are ordered by feature"
            )


def _outputs(*arguments: Any) -> list[Spec]:
    call = _Call(*arguments)
    return [Spec((call.batch, sum(call.widths)), call.result_type)]


def _pool(call: _Call, fused: bool) -> list[torch.Tensor]:
    out = call.indices.new_zeros((call.batch, sum(call.widths)), dtype=call.result_type)
    wide = torch.promote_types(out.dtype, torch.float32)
    for (table, part, offsets), mode, columns in zip(
        call.features(), call.modes, out.split(call.widths, 1), strict=True
    ):
        ids, lengths = call.indices[part].long(), offsets.diff()
        if len(ids) * columns.shape[1] == 0:
            continue
        weights = None if call.weights is None else call.weights[part].to(wide)
        # PyTorch's fused op rounds narrow types more than once.
        if fused and table.dtype == wide:
            sums = embedding_bag(ids, table, offsets[:-1], mode="sum", per_sample_weights=weights)
        else:
            rows = table.index_select(0, ids)
            rows = (dequantize_rows(rows, call.bits) if table.dtype in BYTES else rows).to(wide)
            rows = rows if weights is None else rows * weights[:, None]
            sums = torch.segment_reduce(rows, "sum", lengths=lengths)
        columns.copy_(sums / lengths.clamp(min=1)[:, None] if mode == "mean" else sums)
    return [out]


def _scratch(tables: Sequence[Spec], indices: Spec, offsets: Spec, *_: Any) -> list[Spec]:
    return [starts_scratch(offsets.shape[0]), Spec((FEATURE_FIELDS, len(tables)), torch.int64)]


def _launch(outputs: Tensors, scratch: Tensors, *arguments: Any) -> None:
    from .table_batched_kernel import launch_table_batched

    call = _Call(*arguments)
    if outputs[0].numel():
        features = list(zip(call.tables, call.widths, call.modes, strict=True))
        bags = call.indices, call.offsets, call.weights
        launch_table_batched(outputs[0], scratch[0], scratch[1], features, *bags, call.bits)


TABLE_BATCHED_EMBEDDING_BAG = Op(
    name="table_batched_embedding_bag",
    signature='(Tensor[] tables, Tensor indices, Tensor offsets, str mode="sum", '
    "Tensor? per_sample_weights=None, int bits=8, ScalarType? dtype=None) -> Tensor",
    check=_check,
    outputs=_outputs,
    reference=lambda *arguments: _pool(_Call(*arguments), fused=False),
    launch=_launch,
    cpu=lambda *arguments: _pool(_Call(*arguments), fused=True),
    scratch=_scratch,
    offsets={"offsets": "indices"},
    check_values=_check_values,
)
