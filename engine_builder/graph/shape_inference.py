"""Types, symbolic shapes and the values of shape tensors, one node at a time."""

import logging
import re
from functools import lru_cache
from typing import Any

import onnx
import onnx_ir as ir
from onnx_shape_inference import ShapeInferenceContext, registry

from ...plugins.adapters.onnx_node import arguments_from_node
from ...plugins.op import Op, Spec
from ..errors import BuildError
from ..format.dims import Dim, dim_text, parse_dim, plain, symbol
from ..format.dtypes import BOOL, FP32, INT32, INT64, NARROW, is_float
from .control_flow import is_control
from .conversions import NUMPY_FROM_TORCH, TORCH_FROM_NUMPY, numpy_from_onnx, onnx_from_numpy
from .evaluate import EvaluationError, Session
from .ir import Graph, Node, OnnxExporter, Tensor
from .plugin_nodes import op_of, size_positions
from .shape_rules import corrected_shapes, derived_elements
from .subgraphs import Bodies
from .walk import describe, is_constant, present

_LARGEST_READ = 1024

logger = logging.getLogger(__name__)


class Inference:
    """Drives onnx-shape-inference. A dimension that it cannot derive is a symbol `_d<n>`."""

    def __init__(self, graph: Graph) -> None:
        registry.collect()
        opsets = {entry.domain: entry.version for entry in graph.import_domains or ()}
        self._context = ShapeInferenceContext({**opsets, "": graph.opset}, policy="override")
        self._values: dict[str, ir.Value] = {}
        self._graph = graph

    def annotate(self, node: Node) -> None:
        """Set the type and shape of the node's outputs from those of its inputs."""
        if (op := op_of(node)) is not None:
            self._annotate_plugin(node, op)
            return
        if is_control(node):
            Bodies(node, self._graph).annotate(self)
            return
        domain = node.domain or ""
        version = self._context.get_opset_version(domain)
        if node.op == "LayerNormalization" and not domain:
            # ONNX Runtime had it, with the same meaning, before ONNX did.
            version = max(version, 17)
        rule = registry.get(domain, node.op, version=version)
        inputs = [self._value(tensor) if tensor.name else None for tensor in node.inputs]
        attributes = map(ir.serde.deserialize_attribute, OnnxExporter.export_attributes(node.attrs))
        twin = ir.Node(domain, node.op, inputs, list(attributes), num_outputs=len(node.outputs))
        try:
            if rule is not None:
                rule(self._context, twin)
        except Exception as error:
            # The node then has unknown shapes; if it is invalid, its backend says so.
            logger.debug("no shape for %s: %s", describe(node), error)
        for tensor, value in zip(node.outputs, twin.outputs, strict=True):
            if value.dtype is not None:
                tensor.dtype = value.dtype.numpy()
            tensor.shape = None if value.shape is None else [self._dim(d) for d in value.shape]
        for tensor, shape in zip(node.outputs, corrected_shapes(node, self.elements), strict=True):
            tensor.shape = shape and [self.unknown() if dim is None else dim for dim in shape]
        if domain or not onnx.defs.has(node.op, version, ""):
            self._ask_runtime(node)
        if (derived := derived_elements(node, self.elements)) is not None:
            self.set_elements(node.outputs[0], derived)
            return
        for tensor, value in zip(node.outputs, twin.outputs, strict=True):
            known = self._context.get_symbolic_value(value)
            if known and tensor.dtype in (INT32, INT64):
                self.set_elements(tensor, [self._dim(element) for element in known])

    def elements(self, tensor: Tensor) -> list[Dim] | None:
        """The elements of a scalar or vector that follows from shapes alone."""
        if tensor.shape is None or len(tensor.shape) > 1:
            return None
        if is_constant(tensor):
            small = tensor.dtype in (INT32, INT64, BOOL) and tensor.values.size <= _LARGEST_READ
            return [int(element) for element in tensor.values.flat] if small else None
        known = self._context.get_symbolic_value(self._value(tensor))
        return None if known is None else [self._dim(element) for element in known]

    def set_elements(self, tensor: Tensor, elements: list[Dim]) -> None:
        if tensor.shape is not None and list(tensor.shape) in ([len(elements)], []):
            self._context.set_symbolic_value(self._value(tensor), [*map(_ir_dim, elements)])

    def forget(self, tensor: Tensor) -> None:
        """Call after changing a tensor's shape or making it a constant."""
        self._values.pop(tensor.name, None)

    def unknown(self) -> Dim:
        """A new dimension that only a run can tell."""
        return self._dim(None)

    def _ask_runtime(self, node: Node) -> None:
        """ONNX Runtime has rules for its own operators, which it applies as it loads one."""
        inputs, outputs = present(node.inputs), present(node.outputs)
        if all(t.dtype is not None and t.shape is not None for t in outputs if t.outputs):
            return
        try:
            inferred = Session([node], outputs, self._graph, shaped=True).inferred()
        except EvaluationError as error:
            logger.debug("no shape for %s: %s", describe(node), error)
            return
        dims = {dim_text(dim): dim for tensor in inputs for dim in tensor.shape or ()}
        # It is given narrow floats as fp32.
        real = next((tensor.dtype for tensor in inputs if is_float(tensor.dtype)), FP32)
        for tensor, (kind, shape) in zip(outputs, inferred, strict=True):
            if (name := re.fullmatch(r"tensor\((\w+)\)", kind)) is None:
                continue
            if tensor.dtype is None:
                dtype = numpy_from_onnx(onnx.TensorProto.DataType.Value(name[1].upper()))
                tensor.dtype = real if dtype == FP32 and real in NARROW else dtype
            if tensor.shape is None and shape:
                found = (dim if isinstance(dim, int) else dims.get(dim or "") for dim in shape)
                tensor.shape = [self.unknown() if dim is None else dim for dim in found]

    def _annotate_plugin(self, node: Node, op: Op) -> None:
        sizes = size_positions(node)
        described: list[Any] = []
        for index, tensor in enumerate(node.inputs):
            if not tensor.name:
                described.append(None)
            elif index in sizes:
                described.append((self.elements(tensor) or [self._dim(None)])[0])
            elif tensor.shape is None or tensor.dtype not in TORCH_FROM_NUMPY:
                raise BuildError(
                    f"the type or rank of {tensor.name!r}, an input of {describe(node)}, cannot be "
                    "inferred; reshape it to a fixed rank before the op"
                )
            else:
                described.append(Spec(tensor.shape, TORCH_FROM_NUMPY[tensor.dtype]))
        try:
            specs = op.outputs(*arguments_from_node(op, described, node.attrs))
            for tensor, spec in zip(present(node.outputs), specs, strict=True):
                tensor.dtype = NUMPY_FROM_TORCH[spec.dtype]
                tensor.shape = [plain(dim) for dim in spec.shape]
        except (ValueError, IndexError) as error:
            raise BuildError(f"{describe(node)} is malformed: {error}") from None

    def _dim(self, dim: Any) -> Dim:
        if isinstance(dim, int):
            return dim
        try:
            return parse_dim(dim.value or "")
        except (ValueError, AttributeError):
            return symbol(str(self._context.new_symbolic_dim().value))

    def _value(self, tensor: Tensor) -> ir.Value:
        if tensor.name not in self._values:
            value = ir.Value(name=tensor.name)
            if tensor.dtype is not None:
                value.dtype = ir.DataType(onnx_from_numpy(tensor.dtype))
            if tensor.shape is not None:
                value.shape = ir.Shape([_ir_dim(dim) for dim in tensor.shape])
            if is_constant(tensor) and tensor.values.size <= _LARGEST_READ:
                value.const_value = ir.tensor(tensor.values)
            self._values[tensor.name] = value
        return self._values[tensor.name]


@lru_cache(maxsize=4096)
def _ir_dim(dim: Dim) -> Any:
    return dim if isinstance(dim, int) else ir.SymbolicDim(dim)


def annotate_shapes(graph: Graph) -> None:
    """Give every tensor its type and shape, and change nothing else."""
    inference = Inference(graph)
    for node in graph.nodes:
        inference.annotate(node)
