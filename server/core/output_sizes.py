"""How large a request's outputs will be, as far as its inputs' shapes tell."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from ...engine_builder.format.config import EngineConfig
from ...engine_builder.format.dims import parse_dim, shape_at
from ...engine_builder.format.layout import BatchLayout

_MAX_CACHED_SHAPES = 4096
# The shortest JSON for a value of each kind, with its comma: "0," and "true,". A float's is "0.0,".
_SHORTEST_JSON, _SHORTEST_FLOAT = {"i": 2, "u": 2, "b": 5}, 4


class OutputSizes(NamedTuple):
    # Each output whose shape is known, with its count of values and their type.
    values: dict[str, tuple[int, np.dtype]]
    total_bytes: int

    @classmethod
    def of(cls, values: dict[str, tuple[int, np.dtype]]) -> "OutputSizes":
        return cls(values, sum(count * dtype.itemsize for count, dtype in values.values()))

    def least_reply(self, wanted: Mapping[str, bool]) -> int:
        """`wanted` has the outputs to return, each with whether it goes as binary."""
        return sum(
            [
                count
                * (
                    dtype.itemsize
                    if wanted[name]
                    else _SHORTEST_JSON.get(dtype.kind, _SHORTEST_FLOAT)
                )
                for name, (count, dtype) in self.values.items()
                if name in wanted
            ]
        )


class OutputSizer:
    def __init__(self, config: EngineConfig) -> None:
        self._layout = BatchLayout.of(config)
        self._known: list[tuple[str, Iterable[object], np.dtype]] = [
            (info.name, [parse_dim(dim) for dim in info.shape], np.dtype(info.dtype))
            for info in config.outputs
            if info.shape is not None and None not in info.shape
        ]
        # Whether no output's shape depends on values.
        self.is_exact = len(self._known) == len(config.outputs)
        self._by_shapes: dict[tuple, OutputSizes] = {}

    def expected(self, inputs: Mapping[str, np.ndarray]) -> OutputSizes:
        """For inputs whose shapes are valid."""
        key = (*inputs, *[array.shape for array in inputs.values()])
        if key not in self._by_shapes:
            if len(self._by_shapes) >= _MAX_CACHED_SHAPES:
                self._by_shapes.clear()
            sizes = self._layout.sizes(inputs)
            self._by_shapes[key] = OutputSizes.of(
                {
                    name: (max(math.prod(shape_at(shape, sizes)), 0), dtype)
                    for name, shape, dtype in self._known
                }
            )
        return self._by_shapes[key]
