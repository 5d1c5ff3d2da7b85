"""The only sequences that an engine may generate, as a trie in two arrays."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from ..errors import BuildError, EngineError, first_line

CATALOG = "catalog.npz"
_EXAMPLE = "write a list of token-id lists, such as [[5, 9, 2], [5, 7, 3]]"


@dataclass(frozen=True, eq=False)
class Catalog:
    """Nodes are numbered breadth first from the root, 0. Each leaf ends an item."""

    # The token that leads to each node. Siblings are in the order of their tokens.
    tokens: np.ndarray
    # Node n's children are the nodes from offsets[n] up to offsets[n + 1].
    offsets: np.ndarray

    @property
    def item_count(self) -> int:
        return int((np.diff(self.offsets) == 0).sum())

    @property
    def longest_item(self) -> int:
        depth, first_of_level = 0, 0
        while (first_of_level := self.offsets[first_of_level]) < len(self.tokens):
            depth += 1
        return depth

    def next_tokens(self, node: int) -> np.ndarray:
        return self.tokens[self.offsets[node] : self.offsets[node + 1]]

    def save(self, folder: Path) -> None:
        np.savez(folder / CATALOG, tokens=self.tokens, offsets=self.offsets)

    @classmethod
    def load(cls, folder: Path) -> "Catalog":
        try:
            with np.load(folder / CATALOG) as arrays:
                return cls(arrays["tokens"], arrays["offsets"])
        except (OSError, ValueError, KeyError, EOFError, BadZipFile) as error:
            raise EngineError(
                f"cannot read {str(folder / CATALOG)!r}: {first_line(error)}; "
                "build the engine again"
            ) from None


def read_catalog(path: Path, vocab_size: int, end_tokens: Sequence[int] = ()) -> Catalog:
    """Reads the file of `--catalog`. Raises `BuildError`."""
    try:
        items = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise BuildError(
            f"cannot read the catalog {str(path)!r} as JSON: {first_line(error)}; {_EXAMPLE}"
        ) from None
    return catalog_from_items(items, vocab_size, end_tokens)


def catalog_from_items(items: Any, vocab_size: int, end_tokens: Sequence[int] = ()) -> Catalog:
    """An item that begins another gets the first of `end_tokens`, so the model can choose it."""
    _check(items, vocab_size)
    lengths = np.fromiter(map(len, items), np.int64, len(items))
    tokens = np.fromiter(chain.from_iterable(items), np.int64, lengths.sum())
    catalog, prefixes = _trie(tokens, lengths, vocab_size)
    if prefixes.size and end_tokens:
        tokens = np.insert(tokens, lengths.cumsum()[prefixes], end_tokens[0])
        lengths[prefixes] += 1
        catalog, prefixes = _trie(tokens, lengths, vocab_size)
    if prefixes.size:
        raise BuildError(
            f"item {prefixes[0]} of the catalog, {items[prefixes[0]]!r:.60}, begins another item, "
            "and no end token of the model tells them apart; end each item with a token that "
            "stands nowhere else"
        )
    return catalog


def _check(items: Any, vocab_size: int) -> None:
    if not isinstance(items, list) or not items:
        raise BuildError(f"the catalog holds {items!r:.60}; {_EXAMPLE}")
    for index, item in enumerate(items):
        if not isinstance(item, list) or not item:
            raise BuildError(f"item {index} of the catalog is {item!r:.60}; {_EXAMPLE}")
        for token in item:
            if type(token) is not int or not 0 <= token < vocab_size:
                raise BuildError(
                    f"item {index} of the catalog holds {token!r:.60} but the model's tokens are "
                    f"the integers 0 to {vocab_size - 1}; use this model's tokenizer"
                )


def _trie(tokens: np.ndarray, lengths: np.ndarray, vocab_size: int) -> tuple[Catalog, np.ndarray]:
    """The trie, built a level at a time, and the items that do not end at a leaf."""
    starts, nodes = lengths.cumsum() - lengths, np.zeros_like(lengths)
    unfinished, count, levels = np.arange(len(lengths)), 1, []
    while unfinished.size:
        edges = nodes[unfinished] * vocab_size + tokens[starts[unfinished] + len(levels)]
        level, children = np.unique(edges, return_inverse=True)
        nodes[unfinished] = count + children
        count += len(level)
        levels.append(level)
        unfinished = unfinished[lengths[unfinished] > len(levels)]
    parents, labels = np.divmod(np.concatenate(levels), vocab_size)
    fan_out = np.bincount(parents, minlength=count)
    offsets = np.r_[1, 1 + fan_out.cumsum()].astype(np.int32)
    return Catalog(np.r_[0, labels].astype(np.int32), offsets), np.flatnonzero(fan_out[nodes])
