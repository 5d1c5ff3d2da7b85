"""Meta's `DlrmHSTU.main_forward`, with no edit to its source, from export to engine.

It needs Meta's generative-recommenders on the path, and torchrec 1.9 or later, which that imports.

    python examples/meta_dlrm_hstu.py
    serve-engine build/dlrm_hstu/dlrm_hstu.engine
"""

import argparse
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from generative_recommenders.common import HammerKernel
from generative_recommenders.modules import dlrm_hstu, multitask_module
from generative_recommenders.ops import jagged_tensors

import serrate.plugins  # noqa: F401
from serrate.engine_builder import build_engine, load_engine

ops = torch.ops.tensorrt_llm
SIDES = ("left", "right")
ITEMS, VIEWERS, WIDTH = 1000, 100, 32
# The model pads to these, and divides its attention by their sum.
MAX_HISTORY, MAX_CANDIDATES = 100, 20
AXES = {
    "viewer": "users",
    "history": "history_rows",
    "times": "history_rows",
    "actions": "history_rows",
    "history_lengths": "users",
    "candidates": "candidate_rows",
    "query_times": "candidate_rows",
    "candidate_lengths": "users",
}


@contextmanager
def exportable(candidate_rows: int) -> Iterator[None]:
    """For the block, Meta's modules take no size from a tensor's values.

    They join and part sequences with boolean masks, and count the candidates with `int()`. Here
    they get Serrate's ops, and the number of candidates as a size.
    """

    def concat(**given: Any) -> torch.Tensor:
        names = (f"{name}_{side}" for name in ("values", "max_len", "offsets") for side in SIDES)
        return ops.concat_2D_jagged(*(given[name] for name in names))

    def split(values: torch.Tensor, **given: Any) -> tuple[torch.Tensor, torch.Tensor]:
        offsets = (given[f"offsets_{side}"] for side in SIDES)
        return ops.split_2D_jagged(
            0, values, None, None, *offsets, 0, values.shape[0] - candidate_rows
        )

    with ExitStack() as stack:
        stack.enter_context(patch.object(dlrm_hstu, "int", lambda _: candidate_rows, create=True))
        stack.enter_context(patch.object(jagged_tensors, "pytorch_concat_2D_jagged", concat))
        stack.enter_context(patch.object(jagged_tensors, "pytorch_split_2D_jagged", split))
        yield


class FlatHSTU(torch.nn.Module):
    """Does the lookups, and passes constant maxima in place of those of the batch."""

    def __init__(self, layers: int) -> None:
        super().__init__()
        kind = multitask_module.MultitaskTaskType.BINARY_CLASSIFICATION
        config = dlrm_hstu.DlrmHSTUConfig(
            hstu_num_heads=2,
            hstu_attn_linear_dim=16,
            hstu_attn_qk_dim=16,
            hstu_attn_num_layers=layers,
            hstu_embedding_table_dim=WIDTH,
            hstu_transducer_embedding_dim=WIDTH,
            contextual_feature_to_max_length={"viewer": 1},
            multitask_configs=[multitask_module.TaskConfig("click", 1, kind)],
            user_embedding_feature_names=["history", "viewer"],
            item_embedding_feature_names=["candidates"],
            merge_uih_candidate_feature_mapping=[("history", "candidates")],
            uih_post_id_feature_name="history",
            uih_action_time_feature_name="times",
            uih_weight_feature_name="actions",
            candidates_querytime_feature_name="query_times",
            candidates_weight_feature_name="labels",
            candidates_watchtime_feature_name="labels",
            action_weights=[1, 2, 4],
        )
        self.model = dlrm_hstu.DlrmHSTU(config, {}, is_inference=True, is_dense=True)
        self.model.set_hammer_kernel(HammerKernel.PYTORCH)
        self.items = torch.nn.Embedding(ITEMS, WIDTH)
        self.viewers = torch.nn.Embedding(VIEWERS, WIDTH)

    def forward(self, *tensors: torch.Tensor) -> torch.Tensor:
        given = dict(zip(AXES, tensors, strict=True))
        past, offered = given["history_lengths"], given["candidate_lengths"]
        rows = {
            "history": (past, self.items(given["history"])),
            "candidates": (offered, self.items(given["candidates"])),
            "viewer": (torch.ones_like(past), self.viewers(given["viewer"])),
        }
        embeddings = {name: dlrm_hstu.SequenceEmbedding(*pair) for name, pair in rows.items()}
        payload = {name: given[name] for name in ("times", "actions", "query_times")}
        payload["labels"] = torch.zeros_like(given["candidates"])
        payload["uih_offsets"] = ops.lengths_to_offsets(past)
        payload["candidate_offsets"] = ops.lengths_to_offsets(offered)
        exporting = torch.onnx.is_in_onnx_export()
        with exportable(given["candidates"].shape[0]) if exporting else nullcontext():
            results = self.model.main_forward(
                embeddings, payload, MAX_HISTORY, past, MAX_CANDIDATES, offered
            )
        return results[3]


def made_up_users(histories: Sequence[int], candidates: Sequence[int]) -> dict[str, torch.Tensor]:
    past, offered, now = sum(histories), sum(candidates), 1_700_000_000
    return {
        "viewer": torch.randint(VIEWERS, (len(histories),)),
        "history": torch.randint(ITEMS, (past,)),
        "times": now - torch.randint(50_000, (past,)),
        "actions": torch.randint(8, (past,)),
        "history_lengths": torch.tensor(histories),
        "candidates": torch.randint(ITEMS, (offered,)),
        "query_times": torch.full((offered,), now),
        "candidate_lengths": torch.tensor(candidates),
    }


def export(model: FlatHSTU, path: Path) -> Path:
    example = tuple(made_up_users([5, 9, 3], [2, 4, 1]).values())
    shapes = (tuple({0: axis} for axis in AXES.values()),)
    names = {"input_names": list(AXES), "output_names": ["scores"]}
    torch.onnx.export(model, example, path, dynamic_shapes=shapes, verbose=False, **names)
    return path


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=3)
    parser.add_argument("--folder", type=Path, default=Path("build/dlrm_hstu"))
    options = parser.parse_args(arguments)
    options.folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    model = FlatHSTU(options.layers).eval()
    source = export(model, options.folder / "dlrm_hstu.onnx")
    samples = made_up_users([40, 7, MAX_HISTORY], [MAX_CANDIDATES, 3, 1])
    path = build_engine(source, samples=samples, max_batch_size=32, max_num_tokens=4096)
    request = made_up_users([12, 0, 77, 1, 30], [3, 2, 20, 1, 9])
    with load_engine(path) as engine, torch.no_grad():
        gap = (engine.run(request)["scores"].cpu() - model(*request.values())).abs().max()
        print(*engine.config.notes, sep="\n")
    print(f"The largest difference from Meta's scores is {gap:.1e}.")
    print(f"Serve it with: serve-engine {path}")


if __name__ == "__main__":
    main()
