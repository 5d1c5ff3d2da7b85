"""The sources of the fixtures. Each `plain` gives the answers of `forward` with none of our ops."""

import torch
import torch.nn.functional as F
from torch import nn
from transformers.models.t5.modeling_t5 import T5Attention

import serrate.plugins  # noqa: F401

# The bodies read `weight` and `x` from outside.
CONTROL_FLOW = """<ir_version: 10, opset_import: ["" : 18]>
g (float[rows, 4] x) => (float[rows, 4] y) {
    total = ReduceSum<keepdims = 0>(x)
    zero = Constant<value = float {0}>()
    positive = Greater(total, zero)
    chosen = If(positive) <
        then_branch = above () => (float[rows, 4] a) { a = MatMul(x, weight) },
        else_branch = below () => (float[rows, 4] b) { b = Exp(x) }>
    rows = Shape<end = 1>(x)
    turns = Squeeze(rows)
    y = Loop(turns, "", chosen) <
        body = turn (int64 i, bool go, float[rows, 4] state) => (bool on, float[rows, 4] next) {
            on = Identity(go)
            mixed = MatMul(state, weight)
            bounded = Tanh(mixed)
            next = Add(bounded, x)
        }>
}"""


def keep_two_of_four(matrix):
    groups = matrix.reshape(-1, 4)
    return groups.scatter(1, groups.abs().argsort(1)[:, :2], 0).reshape(matrix.shape)


def t5_bias(table, queries, keys):
    distances = torch.arange(keys) - torch.arange(queries)[:, None]
    return table[:, T5Attention._relative_position_bucket(distances, True, table.shape[1], 128)]


def t5_attention(rows, table, scale):
    heads = rows.unflatten(1, (len(table), -1)).transpose(0, 1)
    scores = scale * heads @ heads.mT + t5_bias(table, len(rows), len(rows))
    return (scores.softmax(-1) @ heads).transpose(0, 1)


class Ranker(nn.Module):
    """One jagged input has offsets and the other lengths. Each output splits by one of them."""

    def __init__(self):
        super().__init__()
        self.items, self.table = nn.Embedding(20, 8), nn.Parameter(torch.randn(2, 32))

    def forward(self, history, history_offsets, candidates, candidate_lengths):
        ops = torch.ops.tensorrt_llm
        heads = self.items(history).view(-1, 2, 4)
        attended = ops.jagged_attention(heads, heads, heads, history_offsets, self.table, 0.5)
        users = ops.jagged_embedding_bag(self.items.weight, history, history_offsets)
        offered = ops.lengths_to_offsets(candidate_lengths)
        rows = self.items(candidates)
        return ops.jagged_dense_bmm_broadcast_add(0, offered, rows, users[:, :, None]), attended

    def plain(self, history, history_offsets, candidates, candidate_lengths):
        pasts = self.items(history).split(history_offsets.diff().tolist())
        offers = self.items(candidates).split(candidate_lengths.tolist())
        scores = [offer @ past.sum(0) for offer, past in zip(offers, pasts, strict=True)]
        attended = [t5_attention(past, self.table, 0.5) for past in pasts]
        return {"scores": torch.cat(scores)[:, None], "attended": torch.cat(attended)}


class EveryFamily(nn.Module):
    """Calls ops of each family, with each kind of argument, and one that writes in place."""

    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.randn(2, 32))
        self.register_buffer("gain", torch.randn(8))

    def forward(self, values, lengths):
        offsets = torch.ops.tensorrt_llm.lengths_to_offsets(lengths)
        heads, rows = values.view(-1, 2, 4), values.size(0)
        scaled = torch.ops.tensorrt_llm.broadcast_mul(values, self.gain)
        joined = torch.ops.tensorrt_llm.concat_2D_jagged(values, scaled, 0, 0, offsets, offsets)
        halves = torch.ops.tensorrt_llm.split_2D_jagged(
            0, joined, None, None, offsets, offsets, 0, rows
        )
        padded = torch.ops.tensorrt_llm.jagged_to_padded_dense(values, offsets, 3, -1.0)
        written = values * 2
        torch.ops.tensorrt_llm.broadcast_sub_(written, self.gain)
        ids = lengths % 8
        return (
            torch.ops.tensorrt_llm.jagged_attention(heads, heads, heads, offsets, self.table, 0.5),
            torch.ops.tensorrt_llm.hstu_mha(16, 0.5, heads, heads, heads, offsets),
            torch.ops.tensorrt_llm.relative_position_bias(self.table, lengths.size(0), rows),
            joined,
            halves[1],
            padded,
            torch.ops.tensorrt_llm.dense_to_jagged(padded, offsets, rows),
            written,
            torch.ops.tensorrt_llm.cumsum(values, values > 0),
            torch.ops.tensorrt_llm.load_gather(self.gain, [ids]),
            torch.ops.tensorrt_llm.bitcast(lengths, torch.int32),
            torch.ops.tensorrt_llm.pack(lengths, ids + 1, "interleaved"),
            torch.ops.tensorrt_llm.sparse_prune(values),
        )

    def plain(self, values, lengths):
        def hstu(rows):
            heads = rows.view(-1, 2, 4).transpose(0, 1)
            return ((F.silu(0.5 * heads @ heads.mT) / 16).tril() @ heads).transpose(0, 1)

        values = values.to(self.gain.dtype)
        parts = values.split(lengths.tolist())
        return {
            "attended": torch.cat([t5_attention(part, self.table, 0.5) for part in parts]),
            "hstu": torch.cat(list(map(hstu, parts))),
            "bias": t5_bias(self.table, len(lengths), len(values)),
            "joined": torch.cat([torch.cat([part, part * self.gain]) for part in parts]),
            "right": values * self.gain,
            "padded": torch.stack([F.pad(part, (0, 0, 0, 3), value=-1)[:3] for part in parts]),
            "cut": torch.cat([part * (torch.arange(len(part)) < 3)[:, None] for part in parts]),
            "written": values * 2 - self.gain,
            "totals": values.relu().cumsum(1),
            "gathered": self.gain[lengths % 8],
            "words": lengths.view(torch.int32),
            "packed": torch.stack([lengths, lengths % 8 + 1], 1).flatten().int(),
            "pruned": keep_two_of_four(values),
        }
