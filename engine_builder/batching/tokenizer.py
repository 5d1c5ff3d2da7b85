"""Text becomes an engine's inputs. It needs only the tokenizers library and the engine's folder."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeVar

import numpy as np

from ..errors import EngineError, InputError, first_line
from ..format.config import EngineConfig
from ..format.folder import TOKENIZER
from ..format.layout import BatchLayout
from ..format.markers import IDS, MASK, POOLED, TYPES
from .frame import Frame
from .template import Template, fill

if TYPE_CHECKING:
    from tokenizers import Tokenizer

# A text is read up to this many characters for each token of the limit, which bounds the work.
CHARACTERS_PER_TOKEN = 64


class Row(NamedTuple):
    ids: np.ndarray
    # None if all are 0.
    types: np.ndarray | None = None
    # How many of the first tokens are a prompt that the pooling leaves out.
    unpooled: int = 0


class Cut(NamedTuple):
    """How a request wants texts cut. What it leaves out is the model's own."""

    side: Literal["left", "right"] | None = None
    # A limit on a row, with its special tokens. It counts only if it is below the model's.
    tokens: int | None = None
    # A limit on each text before it is paired. It cuts even where a long row would be refused.
    text_tokens: int | None = None


class Tokens(NamedTuple):
    """A text's tokens, and where each comes from."""

    # The text after its prompt, in UTF-8.
    text: bytes
    # For each token: its id, its first byte and its end. An added token has -1 for both.
    table: np.ndarray
    # The spelling of each special token that was added, by id.
    added: dict[int, str]


class TooLongError(InputError):
    """A text is past the model's limit, and may not be cut."""


_MODELS_CUT = Cut()
_Sliced = TypeVar("_Sliced", str, list[int])


def load_tokenizer(folder: Path, saved: bytes | None = None) -> "Tokenizer":
    """The engine's tokenizer, which neither pads nor cuts."""
    try:
        from tokenizers import Tokenizer
    except ImportError:
        raise EngineError(
            f"{str(folder)!r} takes text, which needs a tokenizer; run: pip install tokenizers"
        ) from None
    try:
        tokenizer = Tokenizer.from_buffer(saved or (folder / TOKENIZER).read_bytes())
    except (OSError, ValueError) as error:
        raise EngineError(
            f"cannot read {str(folder / TOKENIZER)!r}: {first_line(error)}; upgrade the "
            "tokenizers library, or build the engine again"
        ) from None
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


class TextTokenizer:
    """Threads may share one."""

    def __init__(self, folder: Path, config: EngineConfig, saved: bytes | None = None) -> None:
        """`saved` is the folder's tokenizer, if it was read earlier."""
        assert config.text is not None
        self.text, self._layout = config.text, BatchLayout.of(config)
        self.backend = load_tokenizer(folder, saved)
        # By the count of texts in a row.
        self.frames = {n: Frame(self.backend, n, self.text.adds_special_tokens) for n in (1, 2)}
        self._templates = {k: Template(v, self._encode) for k, v in self.text.templates.items()}
        self._dtypes = {info.name: np.dtype(info.dtype) for info in config.inputs}
        self.vocabulary_size: int = self.backend.get_vocab_size()
        self.max_characters = CHARACTERS_PER_TOKEN * self.text.max_length
        limits = self._layout.limits
        self.max_run_rows = min(limits.dims[dim].max for dim in self._layout.sequences)
        self.max_run_tokens = limits.max_num_tokens or self.max_run_rows * self.text.max_length

    def rows(
        self,
        texts: Sequence[str],
        query: str | None = None,
        prompt_name: str | None = None,
        truncate: bool = False,
        first_index: int = 0,
        cut: Cut = _MODELS_CUT,
    ) -> list[Row]:
        """A row for each text, paired with `query` if there is one. Raises `InputError`."""
        name, side = self.prompt_name(prompt_name), cut.side or self.text.cut_side
        prompt, template = self.text.prompts.get(name, ""), self._templates.get(name)
        # A limit on a text that is past the model's cannot make it fit.
        most = cut.text_tokens if (cut.text_tokens or 0) <= self.text.max_length else None
        if query is None:
            texts = [prompt + text for text in texts]
        else:
            query = self.readable(query if template else prompt + query, None, truncate, side)
        may_cut = truncate or most is not None
        texts = [self.readable(t, i, may_cut, side) for i, t in enumerate(texts, first_index)]
        if template is not None:
            texts = texts if most is None else [self._shortened(t, most, side) for t in texts]
            return self._filled_rows(template, texts, query, truncate, first_index, cut)
        first = [] if query is None else list(self._encode([query]))
        frame = self.frames[1 + len(first)]
        room, unpooled, rows = self.room(frame, cut), self.text.unpooled_tokens.get(name, 0), []
        for index, ids in enumerate(self._encode(texts), first_index):
            parts = [*first, ids if most is None else _kept(ids, most, side)]
            if (length := sum(map(len, parts))) > room:
                if not truncate:
                    paired = " with the query" * len(first)
                    raise self.too_long(f"text {index} has {length + frame.special} tokens{paired}")
                parts = _fitted(parts, room, side)
            rows.append(self.row(frame, parts, index, unpooled))
        return rows

    def split(self, text: str, prompt_name: str | None, add_special: bool, index: int) -> Tokens:
        """All of a text's tokens, even past the model's limit. Raises `InputError`."""
        prompt = self.text.prompts.get(self.prompt_name(prompt_name), "")
        if (length := len(prompt) + len(text)) > self.max_characters:
            raise InputError(
                f"text {index} has {length} characters but at most {self.max_characters} are "
                "read; send it in parts"
            )
        # Unlike `encode`, this lets other threads run.
        (found,) = self.backend.encode_batch([prompt + text], add_special_tokens=add_special)
        encoded, ids = (prompt + text).encode(), found.ids
        # The library counts characters. Each begins at a byte that is not 10xxxxxx.
        starts = np.flatnonzero(np.frombuffer(encoded + b"\0", np.uint8) >> 6 != 2)
        table = np.empty((len(ids), 3), np.int32)
        table[:, 0], table[:, 1:] = ids, starts[np.array(found.offsets, np.intp).reshape(-1, 2)]
        added = np.flatnonzero(found.special_tokens_mask).tolist()
        table[added, 1:] = -1
        spellings = {ids[i]: self.backend.id_to_token(ids[i]) or "" for i in added}
        return Tokens(encoded, table, spellings)

    def decode(self, ids: list[int], skip_special: bool) -> str:
        return self.backend.decode_batch([ids], skip_special_tokens=skip_special)[0]

    def runs(self, rows: Sequence[Row]) -> Iterator[tuple[list[int], dict[str, np.ndarray]]]:
        """The rows by length, in groups that fit in a run: their indices, and the inputs."""
        layout, group, tokens = self._layout, [], 0
        lengths = [len(row.ids) for row in rows]
        for index in sorted(range(len(rows)), key=lengths.__getitem__):
            length = lengths[index]
            fits = layout.tokens_fit(tokens + length, (len(group) + 1) * length)
            if group and (len(group) == self.max_run_rows or not fits):
                yield group, self._inputs([rows[each] for each in group])
                group, tokens = [], 0
            group.append(index)
            tokens += length
        if group:
            yield group, self._inputs([rows[each] for each in group])

    def prompt_name(self, asked: str | None) -> str:
        """The one that applies, or "" for none."""
        name = self.text.default_prompt if asked is None else asked
        if name is not None and name not in self.text.prompts:
            known = ", ".join(map(repr, self.text.prompts)) or "none"
            raise InputError(f"there is no prompt {name[:100]!r}; the model's prompts are {known}")
        return name or ""

    def room(self, frame: Frame, cut: Cut, template_tokens: int = 0) -> int:
        """How many tokens a row may have, apart from those that the frame adds."""
        if cut.tokens is not None and cut.tokens <= (own := frame.special + template_tokens):
            raise InputError(
                f"a limit of {cut.tokens} tokens leaves no room beside the {own} that the model "
                f"adds to each text; give at least {own + 1}"
            )
        limit = self.text.max_length
        return max(min(cut.tokens or limit, limit) - frame.special, 0)

    def readable(self, text: str, index: int | None, truncate: bool, side: str) -> str:
        """As much of a text as is read. The query has no index."""
        if len(text) <= (most := self.max_characters):
            return text
        if not truncate:
            label = "the query" if index is None else f"text {index}"
            raise self.too_long(f"{label} has {len(text)} characters, where {most} are read,")
        return _kept(text, most, side)

    def row(self, frame: Frame, parts: list[list[int]], index: int, unpooled: int = 0) -> Row:
        ids, types = frame.around(parts)
        if not len(ids):
            raise InputError(
                f"text {index} has no tokens but this model needs at least 1; leave it out"
            )
        return Row(ids, types, unpooled)

    def too_long(self, what: str, other_remedy: str = "") -> TooLongError:
        return TooLongError(
            f"{what} but this model takes at most {self.text.max_length} tokens; shorten it, or "
            f'send "truncate": true{other_remedy}'
        )

    def _encode(self, texts: list[str]) -> Iterator[list[int]]:
        found = self.backend.encode_batch_fast(texts, add_special_tokens=False)
        return (encoding.ids for encoding in found)

    def _filled_rows(
        self,
        template: Template,
        texts: list[str],
        query: str | None,
        truncate: bool,
        first_index: int,
        cut: Cut,
    ) -> list[Row]:
        """The filled template is tokenized whole, as a token may span the edge of a slot."""
        if query is None:
            raise InputError(
                f"text {first_index} is alone but this model scores a query with a document; "
                "send a pair"
            )
        frame, rows = self.frames[1], []
        room = self.room(frame, cut, template.own_tokens)
        encoded = self._encode([fill(template.text, query, text) for text in texts])
        for index, (text, ids) in enumerate(zip(texts, encoded, strict=True), first_index):
            if len(ids) > room and not truncate:
                count = len(ids) + frame.special
                raise self.too_long(f"text {index} has {count} tokens with the query and template")
            if len(ids) > room and (cut.side or self.text.cut_side) == "left":
                left = max(len(next(self._encode([text]))) - (len(ids) - room), 0)
                filled = fill(template.text, query, self._shortened(text, left, "left"))
                ids = next(self._encode([filled]))
            rows.append(self.row(frame, [template.cut(ids, room)], index))
        return rows

    def _shortened(self, text: str, tokens: int, side: str) -> str:
        spans = self.backend.encode_batch([text], add_special_tokens=False)[0].offsets
        if len(spans) <= tokens:
            return text
        if not tokens:
            return ""
        return text[: spans[tokens - 1][1]] if side == "right" else text[spans[-tokens][0] :]

    def _inputs(self, rows: list[Row]) -> dict[str, np.ndarray]:
        """The last row is the longest."""
        shape = len(rows), len(rows[-1].ids)
        inputs = {name: np.zeros(shape, dtype) for name, dtype in self._dtypes.items()}
        ids, mask, types, pooled = map(inputs.get, (IDS, MASK, TYPES, POOLED))
        assert ids is not None and mask is not None
        ids.fill(self.text.pad_id)
        for index, row in enumerate(rows):
            end = len(row.ids)
            ids[index, :end], mask[index, :end] = row.ids, 1
            if types is not None and row.types is not None:
                types[index, :end] = row.types
            if pooled is not None:
                pooled[index, row.unpooled : end] = 1
        return inputs


def _kept(items: _Sliced, length: int, side: str) -> _Sliced:
    """What is left after a cut on that side."""
    return items[:length] if side == "right" else items[max(len(items) - length, 0) :]


def _fitted(parts: list[list[int]], room: int, side: str) -> list[list[int]]:
    """As in transformers, the longer of a pair gives way until each has half."""
    shorter = min(*map(len, parts), room // 2) if len(parts) == 2 else 0
    longer = int(len(parts) == 2 and len(parts[1]) >= len(parts[0]))
    return [
        _kept(part, room - shorter if index == longer else shorter, side)
        for index, part in enumerate(parts)
    ]
