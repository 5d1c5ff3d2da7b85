"""Spells out ONNX's `Attention` and `RotaryEmbedding`, for fusion and for every backend.

    Attention(q, k, v, mask, past_k, past_v)  ->  Softmax(MatMul(q * scale, k) + mask) @ v

A node with lengths for its keys, or with a mask shorter than they are, stays whole.
"""

from contextlib import suppress
from typing import Any

import numpy as np

from ...format.dims import is_static, plain
from ...format.dtypes import BOOL, FLOATS, FP32, INT64
from ...graph.conversions import onnx_from_numpy
from ...graph.edit import Editor, redirect
from ...graph.ir import Node, Tensor
from ...graph.walk import Declined, present
from ...graph.writer import Writer, operands
from ...sources.runtime_operators.rotary import standard_rotary


def spell_out_attention(node: Node, write: Writer) -> list[Node]:
    """The nodes that replace `node`, in running order. Empty if it stays."""
    if node.domain or node.op not in ("Attention", "RotaryEmbedding"):
        return []
    if any(not tensor.shape or tensor.dtype is None for tensor in present(node.inputs)):
        return []
    nodes = write.editor.graph.nodes
    start, results = len(nodes), []
    if node.op == "RotaryEmbedding":
        with suppress(Declined):
            results = standard_rotary(node, write)
    elif _is_plain(node):
        results = _Spelling(node, write.editor).results()
    for old, new in zip(node.outputs, results, strict=False):
        if old.name and new is not None:
            redirect(old, new)
    return list(nodes[start:]) if results else []


def _is_plain(node: Node) -> bool:
    q, k, v, mask, past_k, _, lengths = operands(node, 7)
    if (
        lengths is not None
        or node.attrs.get("softmax_precision") == onnx_from_numpy(np.dtype(np.float64))
        or q.dtype not in FLOATS
        or v.dtype != q.dtype
    ):
        return False
    fixed = [
        size for t in (q, k, v) for size in (t.shape[1::2] if len(t.shape) == 4 else t.shape[2:])
    ]
    keys = plain(k.shape[-2] + (0 if past_k is None else past_k.shape[2]))
    fits = mask is None or (mask.dtype in (BOOL, q.dtype) and mask.shape[-1] == keys)
    return fits and is_static(fixed)


class _Spelling:
    def __init__(self, node: Node, editor: Editor) -> None:
        self._node, self._editor, self._dtype = node, editor, node.inputs[0].dtype

    def results(self) -> list[Tensor]:
        """The node's four outputs. Those that nothing reads are dropped later."""
        q, k, v, mask, past_k, past_v, _ = operands(self._node, 7)
        options, add, flat = self._node.attrs, self._add, len(q.shape) == 3
        heads = options["q_num_heads"] if flat else q.shape[1]
        shared = options["kv_num_heads"] if flat else k.shape[1]
        size, width = q.shape[-1] // heads**flat, v.shape[-1] // shared**flat
        if flat:
            q = self._split(q, heads, size)
            k, v = self._split(k, shared, size), self._split(v, shared, width)
        if past_k is not None:
            k, v = add("Concat", past_k, k, axis=2), add("Concat", past_v, v, axis=2)
        keys, values = (self._repeated(tensor, shared, heads) for tensor in (k, v))
        scaled = add("Mul", q, self._real(options.get("scale", size**-0.5)))
        stages = [scores := add("MatMul", scaled, add("Transpose", keys, perm=[0, 1, 3, 2]))]
        if cap := options.get("softcap"):
            scores = add("Mul", add("Tanh", add("Div", scores, self._real(cap))), self._real(cap))
        stages.append(scores)
        if mask is not None:
            scores = self._hidden(scores, mask) if mask.dtype == BOOL else add("Add", scores, mask)
        left, right = (options.get(f"{side}_window_size", -1) for side in ("left", "right"))
        right = 0 if options.get("is_causal") else right
        for bound, op, sign in ((left, "GreaterOrEqual", -1), (right, "LessOrEqual", 1)):
            if bound >= 0:
                scores = self._hidden(scores, self._compared(op, q, k, past_k, sign * bound))
        stages.append(scores)
        if mask is not None and mask.dtype == FP32:
            # ONNX Runtime, which the check follows, takes the lowest number for an infinity.
            scores = self._hidden(scores, add("Greater", mask, self._real(np.finfo(FP32).min)))
        weights = add("Softmax", scores, axis=-1)
        if mask is not None or left >= 0:
            # A query with no key gives zeros.
            weights = add("Where", add("IsNaN", weights), self._real(0), weights)
        result = add("MatMul", weights, values)
        if flat:
            result = add("Transpose", result, perm=[0, 2, 1, 3])
            result = add("Reshape", result, self._int64([0, 0, heads * width]))
        return [result, k, v, [*stages, weights][options.get("qk_matmul_output_mode", 0)]]

    def _add(self, op: str, *inputs: Tensor, **attributes: Any) -> Tensor:
        return self._editor.add(op, inputs, self._dtype, None, **attributes)

    def _real(self, value: Any) -> Tensor:
        return self._editor.constant(value, self._dtype)

    def _int64(self, values: Any) -> Tensor:
        return self._editor.constant(values, INT64)

    def _split(self, tensor: Tensor, heads: int, size: int) -> Tensor:
        parted = self._add("Reshape", tensor, self._int64([0, 0, heads, size]))
        return self._add("Transpose", parted, perm=[0, 2, 1, 3])

    def _repeated(self, tensor: Tensor, shared: int, heads: int) -> Tensor:
        if shared == heads:
            return tensor
        owners = np.arange(heads) // (heads // shared)
        return self._add("Gather", tensor, self._int64(owners), axis=1)

    def _hidden(self, scores: Tensor, kept: Tensor) -> Tensor:
        return self._add("Where", kept, scores, self._real(-np.inf))

    def _compared(self, op: str, q: Tensor, k: Tensor, past_k: Tensor | None, shift: int) -> Tensor:
        """Each key's position against each query's, plus `shift`."""

        def length(tensor: Tensor) -> Tensor:
            return self._add("Gather", self._add("Shape", tensor), self._int64(2))

        def positions(tensor: Tensor) -> Tensor:
            return self._add("Range", self._int64(0), length(tensor), self._int64(1))

        queries = positions(q) if past_k is None else self._add("Add", positions(q), length(past_k))
        queries = self._add("Add", queries, self._int64(shift)) if shift else queries
        column = self._add("Unsqueeze", queries, self._int64([1]))
        return self._add(op, positions(k), column)
