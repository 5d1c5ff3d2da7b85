"""Uses a Serrate plugin from a TensorRT program of your own, with raw CUDA memory and a stream.

    python examples/tensorrt_plugins.py

With TensorRT 10 or 11 the plugin becomes a layer of a plan. With TensorRT-RTX the program calls
`enqueue` itself. `run_plan.py` has the part that needs no Serrate.
"""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from run_plan import LOGGER, new_stream, on_device, run_plan, trt

from serrate.engine_builder.backends.tensorrt import prepare_onnx
from serrate.plugins import register_plugins
from serrate.plugins.adapters.tensorrt import Operand, create_plugin, take_plugin_error

HEADS, BUCKETS, LENGTH = 4, 32, 100


class AddBias(torch.nn.Module):
    def forward(self, scores: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
        queries, keys = scores.size(1), scores.size(2)
        return scores + torch.ops.tensorrt_llm.relative_position_bias(table, queries, keys)


def plan_from_model(scores: np.ndarray, table: np.ndarray, logger: Any) -> Any:
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    with tempfile.TemporaryDirectory() as folder:
        exported = Path(folder, "exported.onnx")
        torch.onnx.export(
            AddBias().eval(),
            (torch.from_numpy(scores), torch.from_numpy(table)),
            exported,
            input_names=["scores", "table"],
            output_names=["biased"],
            dynamic_shapes=({1: "queries", 2: "keys"}, None),
        )
        if not parser.parse_from_file(str(prepare_onnx(exported, Path(folder, "prepared.onnx")))):
            raise take_plugin_error() or RuntimeError(parser.get_error(0))
    config, profile = builder.create_builder_config(), builder.create_optimization_profile()
    profile.set_shape("scores", (HEADS, 1, 1), scores.shape, (HEADS, 512, 512))
    config.add_optimization_profile(profile)
    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise take_plugin_error() or RuntimeError("TensorRT could not build the plan")
    return plan


def as_a_layer(scores: np.ndarray, table: np.ndarray, stream: int) -> np.ndarray:
    plan = plan_from_model(scores, table, LOGGER)
    return run_plan(plan, {"scores": scores, "table": table}, stream)["biased"]


def by_enqueue(scores: np.ndarray, table: np.ndarray, stream: int) -> np.ndarray:
    def described(array: np.ndarray) -> Any:
        desc = trt.PluginTensorDesc()
        desc.dims, desc.type = trt.Dims(array.shape), trt.float32
        return desc

    plugin = create_plugin("relative_position_bias", Operand(torch.float32, 2), *scores.shape[1:])
    bias = np.zeros_like(scores)
    with on_device(table, stream) as source, on_device(bias, stream) as target:
        # This op needs no workspace. `get_workspace_size` tells for the others.
        plugin.enqueue([described(table)], [described(bias)], [source], [target], 0, stream)
    return scores + bias


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("this example needs a CUDA GPU, and PyTorch finds none")
    print("registered:", ", ".join(register_plugins(trt)))
    random = np.random.default_rng(0)
    scores = random.standard_normal((HEADS, LENGTH, LENGTH + 20), np.float32)
    table = random.standard_normal((HEADS, BUCKETS), np.float32)
    run = as_a_layer if trt.__name__ == "tensorrt" else by_enqueue
    with new_stream() as stream:
        found = run(scores, table, stream)
    expected = AddBias()(torch.from_numpy(scores), torch.from_numpy(table)).numpy()
    print(f"{run.__name__}: largest difference from the CPU: {np.abs(found - expected).max()}")


if __name__ == "__main__":
    main()
