"""`hstu_mha` and the jagged bmm as plain loops, and what their tests share."""

from itertools import accumulate, pairwise
from unittest.mock import patch

import torch
from support.kernels import op_worker

# For 20 rows and 3 sequences.
INVALID_OFFSETS = [
    [1, 5, 9, 20],
    [0, 9, 5, 20],
    [0, 5, 9, 21],
    [0, -(2**31), 2**31 - 1, 20],
    [0, 2**32 + 5, 2**32 + 9, 2**32 + 20],
]


def offsets_from(lengths, dtype=torch.int32):
    return torch.tensor([0, *accumulate(lengths)], dtype=dtype)


def hstu_mask(n, targets, window, context, full=0):
    """The contract's four steps, one pair at a time."""
    ids = [max(i - context + 1, 0) if context else i for i in range(n)]
    top = n - context + 1 if context else n
    if targets is not None:
        top -= targets
        ids = [min(value, top) for value in ids]

    def allowed(i, j):
        near = not window or ids[i] - ids[j] <= window or (full > 0 and ids[i] >= top - full)
        from_context = context > 0 and ids[i] == 0 and ids[j] < top
        return ((i == j or ids[i] > ids[j]) and near) or from_context

    return torch.tensor([[allowed(i, j) for j in range(n)] for i in range(n)]).reshape(n, n)


def hstu_by_sequence(max_seq_len, alpha, q, k, v, offsets, num_targets=None, window=0, context=0):
    out = torch.zeros(v.shape, dtype=v.dtype)
    for b, (start, end) in enumerate(pairwise(offsets.tolist())):
        targets = None if num_targets is None else int(num_targets[b])
        mask = hstu_mask(end - start, targets, window, context).to(v.dtype)
        for head in range(q.shape[1]):
            scores = alpha * (q[start:end, head] @ k[start:end, head].T)
            weights = torch.nn.functional.silu(scores) * mask
            out[start:end, head] = weights @ v[start:end, head] / max_seq_len
    return out


def bmm_by_sequence(max_seq_len, offsets, jagged, dense, bias=None):
    parts = []
    for b, (start, end) in enumerate(pairwise(offsets.tolist())):
        rows = jagged[start:end]
        parts.append(rows @ dense[b] if bias is None else torch.addmm(bias[b], rows, dense[b]))
    return torch.cat([*parts, jagged.new_zeros(len(jagged) - offsets[-1], dense.shape[2])])


def bmm_gradients(function, offsets, operands, grad):
    """Autograd's gradients of jagged, dense and bias through `function`."""
    leaves = [operand.detach().requires_grad_() for operand in operands]
    return torch.autograd.grad(function(0, offsets, *leaves), leaves, grad)


def with_grad_op(function, chunk, *arguments):
    """Call one of `op_worker`'s functions for the bmm's hidden op, with chunks of `chunk` rows."""
    from serrate.plugins import OPS
    from serrate.plugins.jagged import bmm

    with patch.dict(OPS, grad=bmm.BMM_GRAD), patch.object(bmm, "_CHUNK", chunk):
        return getattr(op_worker, function)("grad", *arguments)
