"""Exports a model of transformers to ONNX, unless its output needs a weight that was not loaded.

transformers makes such a weight up, so every later check would compare two equally wrong models.
"""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from ...errors import BuildError, first_line
from .heads import Features
from .quiet import prints_dropped

_NAMES_SHOWN = 20


class Named(torch.nn.Module):
    """An exporter passes tensors by position. `function` takes them by name, and uses `weights`."""

    def __init__(
        self, weights: torch.nn.Module, function: Callable[[Features], Tensor], names: list[str]
    ) -> None:
        super().__init__()
        self.weights, self._function, self._names = weights, function, names
        self.eval()

    def forward(self, *tensors: Tensor) -> Tensor:
        return self._function(dict(zip(self._names, tensors, strict=True)))


def export_named(
    name: str,
    network: Any,
    module: Named,
    example: Features,
    lengths: list[str],
    output: str,
    path: Path,
) -> None:
    """Each input is [batch, its entry of `lengths`]. `network` is the model of transformers."""
    unloaded = unloaded_weights(network)
    try:
        with torch.no_grad(), prints_dropped():
            exported: Any = torch.onnx.export(
                module,
                tuple(example.values()),
                path,
                input_names=list(example),
                output_names=[output],
                dynamic_shapes=(tuple({0: "batch", 1: length} for length in lengths),),
                dynamo=True,
                verbose=False,
            )
    except Exception as error:
        if isinstance(cause := error.__cause__ or error, BuildError):
            raise cause from None
        raise BuildError(
            f"PyTorch cannot export {name!r}: {first_line(cause)}; "
            "export the model to ONNX another way, and build that file"
        ) from error
    _refuse_unloaded_weights(name, unloaded, module, exported.exported_program)


def unloaded_weights(model: Any) -> dict[str, torch.Tensor]:
    """Those of a transformers model that its checkpoint lacks, or holds in another shape."""
    optional = getattr(model, "_keys_to_ignore_on_load_missing", None) or ()

    def is_computed(name: str, weight: torch.Tensor) -> bool:
        declared = any(re.search(pattern, name) for pattern in optional)
        return not weight.is_floating_point() or (declared and not weight.requires_grad)

    return {
        name: weight
        for name, weight in model.state_dict(keep_vars=True).items()
        # transformers marks what it loads. sentence-transformers does not pass on its report.
        if not getattr(weight, "_is_hf_initialized", False) and not is_computed(name, weight)
    }


def _refuse_unloaded_weights(
    name: str, unloaded: dict[str, torch.Tensor], module: torch.nn.Module, program: ExportedProgram
) -> None:
    """`program` is the export of `module`. A weight that no output reads may be absent."""
    reached, pending = set(), [program.graph.output_node()]
    while pending:
        fresh = set(pending.pop().all_input_nodes) - reached
        reached |= fresh
        pending += fresh
    signature, weights = program.graph_signature, module.state_dict(keep_vars=True)
    paths = {**signature.inputs_to_parameters, **signature.inputs_to_buffers}
    read = {id(weights.get(paths[node.name])) for node in reached if node.name in paths}
    needed = [f"{key} {list(each.shape)}" for key, each in unloaded.items() if id(each) in read]
    if needed:
        more = f" and {len(needed) - _NAMES_SHOWN} more" * (len(needed) > _NAMES_SHOWN)
        raise BuildError(
            f"the checkpoint of {name!r} lacks weights that the output depends on, or has them in "
            f"another shape: {', '.join(needed[:_NAMES_SHOWN])}{more}; they would be made up, so "
            "save the whole trained model, with the config.json that belongs to it"
        )
