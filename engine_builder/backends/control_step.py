"""An `If` or `Loop` with plugins inside, which ONNX Runtime cannot run by itself."""

import itertools
from collections.abc import Callable

import torch

from ..format.dims import symbol
from ..format.dtypes import NARROW
from ..graph.conversions import TORCH_FROM_NUMPY, tensor_from_array
from ..graph.edit import graph_from_nodes, widen
from ..graph.ir import Graph, Node, Tensor
from ..graph.shape_inference import Inference
from ..graph.subgraphs import Bodies
from ..graph.walk import describe, free_inputs, is_constant, names, present
from .program import Program, Step, Tensors


def control_step(
    node: Node, like: Graph, device: torch.device, compile_body: Callable[[Graph], Program]
) -> Step:
    """Python drives it on the CPU in fp32, and its results move to `device`."""
    graph = graph_from_nodes([node], free_inputs([node]), present(node.outputs), like)
    widen(graph)
    # The outer graph's unknown sizes must not be taken for those that the bodies will have.
    fresh = (symbol(f"_d_outer{number}") for number in itertools.count())
    for tensor in graph.inputs:
        tensor.shape = tensor.shape and [d if type(d) is int else next(fresh) for d in tensor.shape]
    bodies = Bodies(graph.nodes[0], graph, widened=True)
    bodies.annotate(Inference(graph))
    programs = {key: compile_body(body) for key, body in bodies.graphs.items()}
    constants = {t.name: tensor_from_array(t.values) for t in bodies.own if is_constant(t)}
    read = names(graph.inputs)

    def run(*tensors: torch.Tensor) -> Tensors:
        wide = (t.float() if t.is_floating_point() and t.itemsize == 2 else t for t in tensors)
        values = constants | {n: t.cpu().contiguous() for n, t in zip(read, wide, strict=True)}
        own = [values.get(name) for name in names(bodies.own)]
        captured = [values[name] for name in names(bodies.captured)]
        if node.op == "If":
            results = programs["then_branch" if own[0] else "else_branch"](*captured)
        else:
            results = _loop(programs["body"], bodies.graphs["body"], own, captured)
        pairs = zip(results, node.outputs, strict=False)
        return [result.to(device, _narrow_type(tensor)) for result, tensor in pairs if tensor.name]

    return Step(describe(node), read, names(present(node.outputs)), run, "runs on the CPU")


def _narrow_type(tensor: Tensor) -> torch.dtype | None:
    return next((TORCH_FROM_NUMPY[dtype] for dtype in NARROW if dtype == tensor.dtype), None)


def _loop(program: Program, body: Graph, own: list, captured: Tensors) -> Tensors:
    most, going, *state = own
    going = torch.tensor(True) if going is None else going
    count_shape, going_shape = (tensor.shape for tensor in body.inputs[:2])
    stacked = body.outputs[1 + len(state) :]
    rows: list[list[torch.Tensor]] = [[] for _ in stacked]
    for count in itertools.count() if most is None else range(int(most)):
        if not going:
            break
        controls = torch.full(count_shape, count), going.reshape(going_shape)
        going, *results = program(*controls, *state, *captured)
        state = results[: len(state)]
        for kept, row in zip(rows, results[len(state) :], strict=True):
            kept.append(row)
    pairs = zip(rows, stacked, strict=True)
    return [*state, *(torch.stack(kept) if kept else _no_rows(row) for kept, row in pairs)]


def _no_rows(row: Tensor) -> torch.Tensor:
    shape = [dim if isinstance(dim, int) else 0 for dim in row.shape or ()]
    return torch.empty(0, *shape, dtype=TORCH_FROM_NUMPY[row.dtype])
