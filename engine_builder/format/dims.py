"""Dimensions as SymPy expressions in the input dimensions."""

import ast
import operator
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any

import sympy

# An int or a SymPy expression.
Dim = Any
# The size of each named dimension.
Sizes = Mapping[str, int]

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.USub: operator.neg,
}
_FUNCTIONS = {name: getattr(sympy, name) for name in ("floor", "ceiling", "Min", "Max", "Mod")}


def symbol(name: str) -> Dim:
    return sympy.Symbol(name, integer=True, positive=True)


def plain(dim: Dim) -> Dim:
    """An int where the expression is a number."""
    return int(dim) if isinstance(dim, sympy.Integer) else dim


@lru_cache(maxsize=4096)
def parse_dim(text: int | str) -> Dim:
    """Parse what `str(dim)` gives. SymPy's own parser would run the text as code."""

    def walk(node: ast.expr) -> Any:
        match node:
            case ast.Constant(value=int(value)):
                return sympy.Integer(value)
            case ast.Name(id=name):
                return symbol(name)
            case ast.BinOp(base, ast.Pow(), ast.Constant(value=int(power))) if power <= 8:
                return walk(base) ** power
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](walk(left), walk(right))
            case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](walk(operand))
            case ast.Call(ast.Name(id=name), arguments) if name in _FUNCTIONS:
                return _FUNCTIONS[name](*map(walk, arguments))
        raise ValueError(f"{text!r} is not a dimension")

    try:
        return plain(walk(ast.parse(str(text), mode="eval").body))
    except SyntaxError:
        raise ValueError(f"{text!r} is not a dimension") from None


def dim_text(dim: Dim) -> int | str:
    return dim if isinstance(dim, int) else str(dim)


def symbols_in(shape: Iterable[Dim]) -> set[str]:
    return {s.name for dim in shape if not isinstance(dim, int) for s in dim.free_symbols}


def is_known(shape: Iterable[Dim] | None, sizes: Iterable[str]) -> bool:
    """Whether the shape follows from the named dimensions."""
    return shape is not None and symbols_in(shape) <= set(sizes)


def from_values(*dims: Dim) -> bool:
    """Whether any is a size that only a run can tell. Unlike an input's, it may be zero."""
    return any(name.startswith("_d") for name in symbols_in(dims))


def is_static(shape: Iterable[Dim] | None) -> bool:
    return is_known(shape, ())


@lru_cache(maxsize=4096)
def is_polynomial(dim: Dim) -> bool:
    """Whether sums and products of dimensions and whole numbers give it."""
    return isinstance(dim, int) or bool(dim.is_polynomial() and dim.as_poly().domain.is_ZZ)


@lru_cache(maxsize=4096)
def adds_up(size: Dim, dims: frozenset[str]) -> bool:
    """Whether it is a sum of whole multiples of these dimensions."""
    size, symbols = sympy.expand(size), [symbol(name) for name in dims]
    factors = [size.coeff(each) for each in symbols]
    whole = all(f.is_integer and f.free_symbols.isdisjoint(symbols) for f in factors)
    return (
        whole
        and sympy.expand(size - sum(f * s for f, s in zip(factors, symbols, strict=True))) == 0
    )


@lru_cache(maxsize=4096)
def _linear_terms(dim: Dim) -> list[tuple[str, int]] | None:
    """Each name with its factor, and "" with the constant. SymPy is too slow for every run."""
    terms = dim.as_coefficients_dict().items()
    if not all((part.is_Symbol or part == 1) and factor.is_Integer for part, factor in terms):
        return None
    return [(part.name if part.is_Symbol else "", int(factor)) for part, factor in terms]


def size_of(dim: Dim, sizes: Sizes) -> int:
    """It also takes the text that a config holds for a dimension."""
    dim = parse_dim(dim) if isinstance(dim, str) else dim
    if isinstance(dim, int):
        return dim
    if dim.is_Symbol:
        return sizes[dim.name]
    if (terms := _linear_terms(dim)) is not None:
        return sum(factor * (sizes[name] if name else 1) for name, factor in terms)
    return int(dim.xreplace({s: sympy.Integer(sizes[s.name]) for s in dim.free_symbols}))


def shape_at(shape: Iterable[Dim], sizes: Sizes) -> tuple[int, ...]:
    return tuple(size_of(dim, sizes) for dim in shape)
