"""The jagged ops as a loop over sequences, in plain PyTorch that autograd can follow."""

from itertools import accumulate, pairwise

import torch
from support.oracles.attention import moved
from torch.utils._pytree import tree_leaves

import serrate.plugins  # noqa: F401


def caller_on(device):
    def call(name, *arguments):
        results = getattr(torch.ops.tensorrt_llm, name)(*moved(arguments, device))
        return [result.cpu() for result in tree_leaves(results)]

    return call


def offsets_of(lengths, dtype=torch.int32):
    return torch.tensor([0, *accumulate(lengths)], dtype=dtype)


def random_bits(*shape, dtype=torch.float32):
    """Any bit pattern of the type, NaN included."""
    generator = torch.Generator().manual_seed(sum(shape))
    size = (torch.Size(shape).numel() * dtype.itemsize,)
    top = 2 if dtype == torch.bool else 256
    return torch.randint(top, size, dtype=torch.uint8, generator=generator).view(dtype).view(shape)


def assert_same_bits(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        assert (result.shape, result.dtype) == (wanted.shape, wanted.dtype)
        if wanted.numel():
            assert torch.equal(
                *(x.flatten().contiguous().view(torch.uint8) for x in (result, wanted))
            )


def sequences_of(values, offsets):
    return [values[start:end] for start, end in pairwise(offsets.tolist())]


def joined(parts, like, rows):
    """The parts end to end, then zeros up to `rows`."""
    spare = like.new_zeros((rows - sum(map(len, parts)), *like.shape[1:]))
    return torch.cat([*parts, spare])


def concat(left, right, offsets_left, offsets_right, prefix):
    pairs = zip(sequences_of(left, offsets_left), sequences_of(right, offsets_right), strict=True)
    parts = [part for a, b in pairs for part in (b[:prefix], a, b[prefix:])]
    return joined(parts, left, len(left) + len(right))


def split(values, offsets_left, offsets_right, prefix, left_rows):
    lefts, rights = [], []
    sequences = sequences_of(values, offsets_left + offsets_right)
    for sequence, length in zip(sequences, offsets_left.diff().tolist(), strict=True):
        first = min(prefix, len(sequence) - length)
        lefts.append(sequence[first : first + length])
        rights += [sequence[:first], sequence[first + length :]]
    return [joined(lefts, values, left_rows), joined(rights, values, len(values) - left_rows)]


def pad(values, offsets, max_len, padding_value=0.0):
    shape = (len(offsets) - 1, max_len, *values.shape[1:])
    out = torch.full(shape, padding_value, dtype=torch.float64).to(values.device, values.dtype)
    for index, sequence in enumerate(sequences_of(values, offsets)):
        out[index, : len(sequence)] = sequence[:max_len]
    return out


def unpad(dense, offsets, total_len):
    out = dense.new_zeros((total_len, *dense.shape[2:]))
    for index, (start, end) in enumerate(pairwise(offsets.tolist())):
        kept = dense[index, : end - start]
        out[start : start + len(kept)] = kept
    return out
