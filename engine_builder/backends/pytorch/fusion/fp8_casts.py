"""Has the kernel that makes an FP8 layer's input cast it too, which saves a pass over memory.

    Rows -> x -> Linear    becomes    Rows -> codes, scales -> Linear

A matmul's epilogue casts in the same way. Any other input, such as attention's result, gets a row
kernel of its own.
"""

from collections import defaultdict
from dataclasses import replace

from ....format.dtypes import FP32
from ....graph.edit import Editor, tidy
from ....graph.ir import Graph, Node, Tensor
from ....graph.quantized_weights import FP8_BITS
from ....graph.walk import producer
from .formulas import Formula
from .nodes import Fp8Cast, Linear, add_fused, plan_of


def cast_fp8_inputs(graph: Graph) -> None:
    editor, groups = Editor(graph), defaultdict(list)
    for node in graph.nodes:
        if isinstance(plan := plan_of(node), Linear) and (quantization := plan.parts[0].fp8):
            groups[node.inputs[0].name, quantization.input_scale].append(node)
            plan.takes_fp8 = True
    for (_, scale), nodes in groups.items():
        x = nodes[0].inputs[0]
        made = [editor.variable(FP8_BITS, x.shape), editor.variable(FP32, [*x.shape[:-1], 1])]
        for node in nodes:
            node.inputs = list(made)
        needed = bool(x.outputs) or any(tensor is x for tensor in graph.outputs)
        maker = producer(x)
        if maker is None or not _joins(maker, x, scale, made, needed):
            copy = Formula(int(x.shape[-1]), False, operands=[(x, "full")], results=[("x0", x)])
            add_fused(graph, nodes[0].name, _casting(copy, x, scale, made, False), [x], made)
    tidy(graph)


def _joins(maker: Node, x: Tensor, scale: float | None, made: list[Tensor], needed: bool) -> bool:
    """Makes the cast a part of `maker`, if that can be. `needed` is whether others read `x`."""
    plan = plan_of(maker)
    if isinstance(plan, Formula):
        formula = maker.attrs["plan"] = _casting(plan, x, scale, made, needed)
    elif isinstance(plan, Linear) and plan.takes_fp8 and plan.epilogue and not needed:
        formula = _casting(plan.epilogue, x, scale, made, needed)
        plan.cast = Fp8Cast(scale, formula)
    else:
        return False
    maker.outputs = [tensor for _, tensor in formula.results]
    return True


def _casting(
    formula: Formula, x: Tensor, scale: float | None, made: list[Tensor], keep: bool
) -> Formula:
    """The formula that gives its result `x` as codes and scales, and with `keep` as it is too."""
    value = next(variable for variable, tensor in formula.results if tensor is x)
    codes, scales = f"codes{len(formula.lines)}", f"scales{len(formula.lines)}"
    fixed = f"tl.zeros(row.shape, tl.float32) + s{len(formula.scalars)}"
    lines = [
        f"{scales} = {f'fp8_scales({value}, WIDTH)' if scale is None else fixed}",
        f"{codes} = fp8_codes({value}, {scales}).to(tl.uint8, bitcast=True)",
    ]
    others = [result for result in formula.results if keep or result[1] is not x]
    return replace(
        formula,
        across_row=formula.across_row or scale is None,
        lines=[*formula.lines, *lines],
        scalars=[*formula.scalars, *([] if scale is None else [scale])],
        results=[*others, (codes, made[0]), (scales, made[1])],
    )
