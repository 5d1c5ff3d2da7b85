"""Token classification: a text becomes windows of tokens, and their logits become entities.

The entities are those of transformers' pipeline, with its strategies and its idea of a word.
"""

from collections.abc import Container, Iterator, Sequence
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np

from ..errors import InputError
from .scores import activated
from .tokenizer import Cut, Row, TextTokenizer

Strategy = Literal["none", "simple", "first", "average", "max"]
Entity = dict[str, Any]

# A stride near the limit would make a window for almost every token.
_MAX_WINDOWS = 256
# A text with more than this for each token of all those windows is refused unread.
_CHARACTERS_PER_TOKEN = 8


class Window(NamedTuple):
    row: Row
    # For each token that is not an added one: its first character in the text, and its end.
    spans: np.ndarray


class _Piece(NamedTuple):
    """A token, or a word."""

    text: str
    start: int
    end: int
    # One for each label.
    scores: np.ndarray


class Tagger:
    def __init__(self, tokenizer: TextTokenizer) -> None:
        self._tokenizer, self._backend = tokenizer, tokenizer.backend
        self._frame, self._labels = tokenizer.frames[1], tokenizer.text.labels
        self._decoder = self._backend.decoder
        self._marks_subwords = bool(getattr(self._backend.model, "continuing_subword_prefix", ""))
        self.max_strided = _MAX_WINDOWS * tokenizer.text.max_length * _CHARACTERS_PER_TOKEN

    def windows(
        self, text: str, index: int, truncate: bool, cut: Cut, stride: int | None = None
    ) -> list[Window]:
        """One, unless `stride` asks for as many as cover the text. Raises `InputError`."""
        tokenizer = self._tokenizer
        side, room = cut.side or tokenizer.text.cut_side, tokenizer.room(self._frame, cut)
        if stride is not None and len(text) > self.max_strided:
            raise InputError(
                f"text {index} has {len(text)} characters but 'stride' reads at most "
                f"{self.max_strided}; send it in parts"
            )
        read = tokenizer.readable(text, index, truncate, side) if stride is None else text
        (found,) = self._backend.encode_batch([read], add_special_tokens=False)
        ids, spans = found.ids, np.array(found.offsets, np.int32).reshape(-1, 2)
        spans += len(text) - len(read) if side == "left" else 0
        if len(ids) > room and stride is None and not truncate:
            what = f"text {index} has {len(ids) + self._frame.special} tokens"
            raise tokenizer.too_long(what, ", or 'stride' in 'parameters' to read all of it")
        windows = []
        for start in _starts(len(ids), room, stride, index):
            part = slice(start, start + room)
            if side == "left":
                part = slice(max(len(ids) - part.stop, 0), len(ids) - start)
            windows.append(Window(tokenizer.row(self._frame, [ids[part]], index), spans[part]))
        return windows

    def entities(
        self, text: str, window: Window, logits: np.ndarray, strategy: Strategy, ignored: Container
    ) -> list[Entity]:
        """`logits` has a row for each token of the window's row."""
        first = self._frame.start
        own = slice(first, first + len(window.spans))
        ids, scores = window.row.ids[own].tolist(), activated(logits[own], "softmax")
        unknown, spell = self._tokenizer.text.unknown_id, self._backend.id_to_token
        pieces = [
            _Piece(text[start:end] if token == unknown else spell(token) or "", start, end, each)
            for token, (start, end), each in zip(ids, window.spans.tolist(), scores, strict=True)
        ]
        if strategy not in ("none", "simple"):
            pieces = list(self._words(text, ids, pieces, strategy))
        labels = [self._labels[piece.scores.argmax()] for piece in pieces]
        if strategy == "none":
            return [
                {"entity": label, "index": index} | _entity([piece], piece.text)
                for index, (label, piece) in enumerate(zip(labels, pieces, strict=True), first)
                if label not in ignored
            ]
        kinds = [label[2:] if label.startswith(("B-", "I-")) else label for label in labels]
        begins = [
            not at or label.startswith("B-") or kinds[at] != kinds[at - 1]
            for at, label in enumerate(labels)
        ]
        return [
            {"entity_group": name} | _entity(pieces[group], self._joined(pieces[group]))
            for group in _groups(begins)
            if (name := labels[group.start].split("-", 1)[-1]) not in ignored
        ]

    def _words(
        self, text: str, ids: list[int], pieces: list[_Piece], strategy: Strategy
    ) -> Iterator[_Piece]:
        def begins_word(token: int, piece: _Piece) -> bool:
            if token == self._tokenizer.text.unknown_id:
                return True
            if self._marks_subwords:
                # A mark such as ## makes a token longer than its span.
                return len(piece.text) == piece.end - piece.start
            return piece.start == 0 or " " in text[piece.start - 1 : piece.start + 1]

        for group in _groups(list(map(begins_word, ids, pieces))):
            word = pieces[group]
            scores = word[0].scores
            if strategy == "average":
                scores = np.mean([piece.scores for piece in word], 0)
            elif strategy == "max":
                scores = max((piece.scores for piece in word), key=np.max)
            yield _Piece(self._joined(word), word[0].start, word[-1].end, scores)

    def _joined(self, pieces: Sequence[_Piece]) -> str:
        texts = [piece.text for piece in pieces]
        return " ".join(texts) if self._decoder is None else self._decoder.decode(texts)


def without_overlaps(entities: list[Entity]) -> list[Entity]:
    """Of those that overlapping windows found in one place, the longest stays, then the surest."""

    def merit(entity: Entity) -> tuple[int, float]:
        return entity["end"] - entity["start"], entity["score"]

    kept: list[Entity] = []
    for entity in sorted(entities, key=lambda entity: entity["start"]):
        if kept and entity["start"] < kept[-1]["end"]:
            kept[-1] = max(kept[-1], entity, key=merit)
        else:
            kept.append(entity)
    return kept


def _starts(count: int, room: int, stride: int | None, index: int) -> range:
    if stride is None:
        return range(1)
    if stride >= room:
        raise InputError(
            f"'stride' is {stride} but a window has {room} tokens of the text; give at most "
            f"{room - 1}"
        )
    starts = range(0, max(count - stride, 1), room - stride)
    if len(starts) > _MAX_WINDOWS:
        raise InputError(
            f"text {index} would take {len(starts)} windows but the limit is {_MAX_WINDOWS}; give "
            "a smaller 'stride', or send the text in parts"
        )
    return starts


def _groups(begins: list[bool]) -> list[slice]:
    starts = [at for at, begin in enumerate(begins) if begin or not at]
    return [slice(*ends) for ends in pairwise([*starts, len(begins)])]


def _entity(pieces: Sequence[_Piece], word: str) -> Entity:
    score = sum(float(piece.scores.max()) for piece in pieces) / len(pieces)
    return {"score": score, "word": word, "start": pieces[0].start, "end": pieces[-1].end}
