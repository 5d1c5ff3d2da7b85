"""torchrec's DLRM, as its package has it, from export to engine.

python examples/torchrec_dlrm.py
serve-engine build/dlrm/dlrm.engine
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import torch
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.models.dlrm import DLRM

from serrate.engine_builder import build_engine, load_engine

DENSE = 13


class FlatDLRM(torch.nn.Module):
    """A request holds tensors, so this puts the KeyedJaggedTensor together."""

    def __init__(self, table_rows: Sequence[int], width: int) -> None:
        super().__init__()
        self.keys = [f"feature_{number}" for number in range(len(table_rows))]
        self.table_rows = table_rows
        tables = [
            EmbeddingBagConfig(rows, width, name=f"{key}_table", feature_names=[key])
            for key, rows in zip(self.keys, table_rows, strict=True)
        ]
        self.dlrm = DLRM(EmbeddingBagCollection(tables), DENSE, [128, width], [128, 64, 1])

    def forward(
        self, dense: torch.Tensor, values: torch.Tensor, lengths: torch.Tensor
    ) -> torch.Tensor:
        return self.dlrm(dense, KeyedJaggedTensor(self.keys, values, lengths=lengths))


def made_up_users(table_rows: Sequence[int], users: int, longest: int) -> dict[str, torch.Tensor]:
    """Values and lengths go feature by feature, and within a feature user by user."""
    lengths = torch.randint(longest + 1, (len(table_rows), users))
    counts = zip(table_rows, lengths.sum(1).tolist(), strict=True)
    values = torch.cat([torch.randint(rows, (count,)) for rows, count in counts])
    return {"dense": torch.randn(users, DENSE), "values": values, "lengths": lengths.flatten()}


def export(model: FlatDLRM, path: Path) -> Path:
    example = tuple(made_up_users(model.table_rows, users=5, longest=6).values())
    axes = [{0: "users"}, {0: "ids"}, {0: "bags"}]
    torch.onnx.export(
        model, example, path, dynamic_shapes=axes, output_names=["logits"], verbose=False
    )
    return path


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--features", type=int, default=26)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--folder", type=Path, default=Path("build/dlrm"))
    options = parser.parse_args(arguments)
    options.folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    model = FlatDLRM([100 * (n + 1) for n in range(options.features)], options.width).eval()
    path = build_engine(export(model, options.folder / "dlrm.onnx"), max_batch_size=256)
    request = made_up_users(model.table_rows, users=100, longest=20)
    with load_engine(path) as engine, torch.no_grad():
        gap = (engine.run(request)["logits"].cpu() - model(**request)).abs().max()
        print(*engine.config.notes, sep="\n")
    print(f"The largest difference from torchrec's logits is {gap:.1e}.")
    print(f"Serve it with: serve-engine {path}")


if __name__ == "__main__":
    main()
