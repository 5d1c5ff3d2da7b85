"""Operators that ONNX tried before opset 10 and withdrew. ONNX Runtime still runs them in fp32.

onnx's converter knows none, so they are spelled out before it raises the opset.
"""

from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, helper, numpy_helper

from ...format.dtypes import FP32
from ...graph.control_flow import attributes_of
from ...graph.walk import OPEN_END


def spell_out_withdrawn(graph: GraphProto) -> None:
    for index, node in reversed(list(enumerate(graph.node))):
        if not node.domain and (steps := _steps(node)):
            steps[-1].output[0] = node.output[0]
            del graph.node[index]
            for step in reversed(steps):
                graph.node.insert(index, step)


def _steps(node: NodeProto) -> list[NodeProto]:
    given = attributes_of(node)
    steps, x = [], next(iter(node.input), "")

    def add(op: str, *inputs: Any, **attributes: Any) -> str:
        read = [
            each
            if isinstance(each, str)
            else add("Constant", value=numpy_helper.from_array(np.array(each, FP32)))
            for each in inputs
        ]
        steps.append(helper.make_node(op, read, [f"{node.output[0]}/{len(steps)}"], **attributes))
        return steps[-1].output[0]

    match node.op_type:
        case "ImageScaler":
            bias = np.reshape(given.get("bias", 0), (-1, 1, 1))
            add("Add", add("Mul", x, given.get("scale", 1)), bias)
        case "Affine":
            add("Add", add("Mul", x, given.get("alpha", 1)), given.get("beta", 0))
        case "Scale":
            add("Mul", x, given.get("scale", 1))
        case "ScaledTanh" | "ParametricSoftplus":
            op = "Tanh" if node.op_type == "ScaledTanh" else "Softplus"
            add("Mul", add(op, add("Mul", x, given["beta"])), given["alpha"])
        case "ThresholdedRelu":
            above = add("Greater", x, given.get("alpha", 1))
            add("Mul", x, add("Cast", above, to=helper.np_dtype_to_tensor_dtype(FP32)))
        case "Crop":
            left, top, right, bottom = given["border"]
            ends = [-bottom or OPEN_END, -right or OPEN_END]
            if size := given.get("scale"):
                ends = [top + size[0], left + size[1]]
            add("Slice", x, starts=[top, left], ends=ends, axes=[2, 3])
    return steps
