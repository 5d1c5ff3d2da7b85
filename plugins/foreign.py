"""What FBGEMM's jagged ops and Meta's `hstu::hstu_mha` are in ours. Arguments have their names."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from .adapters.foreign_ops import Exporter, Translation
from .attention.hstu_mha import HSTU_MHA
from .jagged.bmm import JAGGED_DENSE_BMM_BROADCAST_ADD
from .jagged.lengths_to_offsets import LENGTHS_TO_OFFSETS
from .jagged.padding import DENSE_TO_JAGGED, JAGGED_TO_PADDED_DENSE

# These arguments of Meta's attention change how it is computed, but not the result.
_HSTU_TUNING = ("sort_by_length", "deterministic", "sm_margin", "max_q_len", "training")
# Any other that ours lacks must be None, or have this value.
_HSTU_ONLY = {"causal": 1, "num_softmax_heads": 0, "num_groups": 1}


def _only(items: Sequence[Any]) -> Any:
    if len(items) != 1:
        raise ValueError(f"it has {len(items)} jagged axes but Serrate's ops have one")
    return items[0]


def _constant(out: Exporter, name: str) -> Any:
    if (value := out.constant(name)) is None:
        raise ValueError(f"{name} is computed, but an export holds one value; pass a constant")
    return value


def _cumsum(out: Exporter, t_in: Any) -> Any:
    return out.call(LENGTHS_TO_OFFSETS, t_in)


def _pad(out: Exporter, values: Any, offsets: Any, max_lengths: Any, padding_value: Any) -> Any:
    fill = _constant(out, "padding_value")
    return out.call(JAGGED_TO_PADDED_DENSE, values, _only(offsets), _only(max_lengths), fill)


def _pad_rows(
    out: Exporter, values: Any, offsets: Any, max_sequence_length: Any, **fill: Any
) -> Any:
    given = [_constant(out, name) for name in fill]
    return out.call(JAGGED_TO_PADDED_DENSE, values, offsets, max_sequence_length, *given)


def _unpad(out: Exporter, dense: Any, x_offsets: Any, total_L: Any) -> Any:
    offsets = _only(x_offsets)
    return out.call(DENSE_TO_JAGGED, dense, offsets, out.total(offsets, total_L))


def _elementwise(operator: str, out: Exporter, x_values: Any, x_offsets: Any, y: Any) -> Any:
    rows = out.call(DENSE_TO_JAGGED, y, _only(x_offsets), out.rows(x_values))
    return out.combine(operator, x_values, rows)


def _bmm(out: Exporter, x_values: Any, x_offsets: Any, y: Any, max_L: Any) -> Any:
    rows = out.call(JAGGED_DENSE_BMM_BROADCAST_ADD, 0, x_offsets, x_values, y)
    # FBGEMM gives zeros for a sequence's rows past max_L.
    padded = out.call(JAGGED_TO_PADDED_DENSE, rows, x_offsets, max_L)
    return out.call(DENSE_TO_JAGGED, padded, x_offsets, out.rows(x_values))


def _with_offsets(translate: Translation, out: Exporter, **arguments: Any) -> tuple[Any, Any]:
    return translate(out, **arguments), out.unchanged("x_offsets")


def _hstu_mha(out: Exporter, **arguments: Any) -> Any:
    for name, value in arguments.items():
        is_known = name in HSTU_MHA.positions or name in _HSTU_TUNING or value is None
        if not is_known and (name not in _HSTU_ONLY or _constant(out, name) != _HSTU_ONLY[name]):
            raise ValueError(f"Serrate's hstu_mha needs {name} to be {_HSTU_ONLY.get(name)}")
    if arguments["seq_offsets"] is None:
        raise ValueError("seq_offsets is None but Serrate's hstu_mha takes only jagged rows")
    given = (
        arguments.get(p.name) if p.is_input else _constant(out, p.name) for p in HSTU_MHA.parameters
    )
    return out.call(HSTU_MHA, *given)


_add, _mul = partial(_elementwise, "Add"), partial(_elementwise, "Mul")
# The default exporter sees only the `_forward` op that another one calls.
FOREIGN_OPS: dict[str, Translation] = {
    "fbgemm::asynchronous_complete_cumsum": _cumsum,
    "fbgemm::jagged_to_padded_dense": _pad,
    "fbgemm::jagged_to_padded_dense_forward": _pad,
    "fbgemm::jagged_1d_to_dense": _pad_rows,
    "fbgemm::jagged_2d_to_dense": _pad_rows,
    "fbgemm::dense_to_jagged": partial(_with_offsets, _unpad),
    "fbgemm::dense_to_jagged_forward": _unpad,
    "fbgemm::jagged_dense_elementwise_add_jagged_output": partial(_with_offsets, _add),
    "fbgemm::jagged_dense_elementwise_mul": partial(_with_offsets, _mul),
    "fbgemm::jagged_dense_elementwise_mul_forward": _mul,
    "fbgemm::jagged_dense_bmm": partial(_with_offsets, _bmm),
    "fbgemm::jagged_dense_bmm_forward": _bmm,
    "hstu::hstu_mha": _hstu_mha,
}
