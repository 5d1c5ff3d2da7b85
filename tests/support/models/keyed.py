"""A small DLRM on a KeyedJaggedTensor's flat tensors, in plain PyTorch."""

import numpy as np
import torch
from torch import nn

import serrate.plugins  # noqa: F401

ROWS, WIDTH, DENSE = (30, 7, 200), 16, 4
MODES = ("sum", "mean", "sum")


class Keyed(nn.Module):
    """With `batched` it calls our op. Otherwise it takes the features apart, as torchrec does."""

    def __init__(self, batched=False):
        super().__init__()
        torch.manual_seed(0)
        self.batched = batched
        self.bags = nn.ModuleList(
            nn.EmbeddingBag(rows, WIDTH, mode=mode, include_last_offset=True)
            for rows, mode in zip(ROWS, MODES, strict=True)
        )
        self.bottom, self.top = nn.Linear(DENSE, WIDTH), nn.Linear(6, 2)
        self.register_buffer("pairs", torch.triu_indices(4, 4, 1))

    def forward(self, dense, values, lengths):
        if self.batched:
            offsets = torch.ops.tensorrt_llm.lengths_to_offsets(lengths)
            tables, modes = [bag.weight for bag in self.bags], ",".join(MODES)
            op = torch.ops.tensorrt_llm.table_batched_embedding_bag
            pooled = [op(tables, values, offsets, modes)]
        else:
            lengths = lengths.view(len(ROWS), -1)
            parts = values.split(lengths.sum(1).tolist())
            offsets = torch.cat([lengths.new_zeros(len(ROWS), 1), lengths.cumsum(1)], 1)
            pooled = [bag(parts[n], offsets[n]) for n, bag in enumerate(self.bags)]
        features = torch.cat([self.bottom(dense), *pooled], 1).view(-1, 4, WIDTH)
        return self.top((features @ features.transpose(1, 2))[:, self.pairs[0], self.pairs[1]])

    def export(self, path):
        example = users(4, seed=1)
        axes = {"dense": {0: "users"}, "values": {0: "ids"}, "lengths": {0: "bags"}}
        shapes = {"dynamic_axes": axes} if self.batched else {"dynamic_shapes": axes}
        names = {"input_names": list(example), "output_names": ["y"], "verbose": False}
        tensors = tuple(map(torch.from_numpy, example.values()))
        torch.onnx.export(self.eval(), tensors, path, dynamo=not self.batched, **names, **shapes)
        return path


def users(count, seed=0, longest=5):
    random = np.random.default_rng([count, seed])
    lengths = random.integers(longest + 1, size=(len(ROWS), count))
    return {
        "dense": random.standard_normal((count, DENSE), np.float32),
        "values": random.integers(np.repeat(ROWS, lengths.sum(1))),
        "lengths": lengths.ravel(),
    }


def answer(inputs, dtype=torch.float64):
    given = {name: torch.from_numpy(values) for name, values in inputs.items()}
    with torch.no_grad():
        return Keyed().to(dtype)(**given | {"dense": given["dense"].to(dtype)}).double()


def assert_like_torch(found, inputs, dtype=torch.float32):
    """Within five times PyTorch's own error at `dtype`, and a few roundings of the result."""
    exact, found = answer(inputs), torch.as_tensor(found).cpu().double()
    allowed = 5 * (answer(inputs, dtype) - exact).norm() + 8 * torch.finfo(dtype).eps * exact.norm()
    assert found.shape == exact.shape and (found - exact).norm() <= allowed
