"""Text becomes an engine's inputs. It needs only the tokenizers library and the engine's folder."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..errors import EngineError, InputError, first_line
from ..format.config import EngineConfig
from ..format.folder import TOKENIZER
from ..format.layout import BatchLayout
from ..format.markers import IDS, MASK, POOLED, TYPES

if TYPE_CHECKING:
    from tokenizers import Encoding

# A text is read up to this many characters for each token of the limit, which bounds the work.
CHARACTERS_PER_TOKEN = 64


class Row(NamedTuple):
    ids: np.ndarray
    types: np.ndarray | int = 0
    # How many of the first tokens are a prompt that the pooling leaves out.
    unpooled: int = 0


class TextTokenizer:
    """Threads may share one."""

    def __init__(self, folder: Path, config: EngineConfig) -> None:
        assert config.text is not None
        self.text, self._layout = config.text, BatchLayout.of(config)
        try:
            from tokenizers import Tokenizer
        except ImportError:
            raise EngineError(
                f"{str(folder)!r} takes text, which needs a tokenizer; run: pip install tokenizers"
            ) from None
        try:
            self._tokenizer = Tokenizer.from_buffer((folder / TOKENIZER).read_bytes())
        except (OSError, ValueError) as error:
            raise EngineError(
                f"cannot read {str(folder / TOKENIZER)!r}: {first_line(error)}; upgrade the "
                "tokenizers library, or build the engine again"
            ) from None
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self.vocabulary_size: int = self._tokenizer.get_vocab_size()

    def rows(
        self,
        texts: Sequence[str],
        query: str | None = None,
        prompt_name: str | None = None,
        truncate: bool = False,
        first_index: int = 0,
    ) -> list[Row]:
        """A row for each text, paired with `query` if there is one. Raises `InputError`."""
        name = self.text.default_prompt if prompt_name is None else prompt_name
        if name is not None and name not in self.text.prompts:
            known = ", ".join(map(repr, self.text.prompts)) or "none"
            raise InputError(f"there is no prompt {name[:100]!r}; the model's prompts are {known}")
        prompt, unpooled = self.text.prompts.get(name or "", ""), self.text.unpooled_tokens
        labels = [f"text {first_index + index}" for index in range(len(texts))]
        if query is None:
            texts = [prompt + text for text in texts]
        else:
            query = self._readable(prompt + query, "the query", truncate)
        texts = [self._readable(*each, truncate) for each in zip(texts, labels, strict=True)]
        encodings = self._encode(texts)
        # Cutting changes an encoding, so each pair has its own copy of the query.
        groups = [encodings] if query is None else [self._encode([query] * len(texts)), encodings]
        return [
            self._row(parts, label, truncate)._replace(unpooled=unpooled.get(name or "", 0))
            for label, *parts in zip(labels, *groups, strict=True)
        ]

    def runs(self, rows: Sequence[Row]) -> Iterator[tuple[list[int], dict[str, np.ndarray]]]:
        """The rows by length, in groups that fit in a run: their indices, and the inputs."""
        layout, group, tokens = self._layout, [], 0
        most_rows = min(layout.limits.dims[dim].max for dim in layout.sequences)
        for index in sorted(range(len(rows)), key=lambda index: len(rows[index].ids)):
            length = len(rows[index].ids)
            fits = layout.tokens_fit(tokens + length, (len(group) + 1) * length)
            if group and (len(group) == most_rows or not fits):
                yield group, self._inputs([rows[each] for each in group])
                group, tokens = [], 0
            group.append(index)
            tokens += length
        if group:
            yield group, self._inputs([rows[each] for each in group])

    def _encode(self, texts: list[str]) -> list["Encoding"]:
        return self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)

    def _readable(self, text: str, label: str, truncate: bool) -> str:
        most = CHARACTERS_PER_TOKEN * self.text.max_length
        if len(text) > most and not truncate:
            raise self._too_long(f"{label} has {len(text)} characters, where {most} are read,")
        return text[:most] if self.text.cut_side == "right" else text[-most:]

    def _row(self, parts: list["Encoding"], label: str, truncate: bool) -> Row:
        special = self._tokenizer.num_special_tokens_to_add(len(parts) == 2)
        room, lengths = max(self.text.max_length - special, 0), [len(part) for part in parts]
        if sum(lengths) > room and not truncate:
            paired = " with the query" * (len(parts) == 2)
            raise self._too_long(f"{label} has {sum(lengths) + special} tokens{paired}")
        # As in transformers, the longer of a pair gives way until each has half.
        *shorter, longer = sorted(parts, key=len)
        for part in shorter:
            self._cut(part, room // 2 if sum(lengths) > room else room)
        self._cut(longer, room - sum(map(len, shorter)))
        whole = self._tokenizer.post_process(parts[0], parts[1] if shorter else None)
        if not len(whole):
            raise InputError(f"{label} has no tokens but this model needs at least 1; leave it out")
        return Row(np.array(whole.ids, np.int32), np.array(whole.type_ids, np.int8))

    def _cut(self, part: "Encoding", length: int) -> None:
        # A cut keeps what it removed, and a pair then makes every combination of those remains.
        # The second cut replaces them with one token.
        part.truncate(length + 1, direction=self.text.cut_side)
        part.truncate(length, direction=self.text.cut_side)

    def _too_long(self, what: str) -> InputError:
        return InputError(
            f"{what} but this model takes at most {self.text.max_length} tokens; shorten it, or "
            'send "truncate": true'
        )

    def _inputs(self, rows: list[Row]) -> dict[str, np.ndarray]:
        shape = len(rows), max(len(row.ids) for row in rows)
        inputs = {name: np.zeros(shape, np.int64) for name in (IDS, MASK, TYPES, POOLED)}
        inputs[IDS][:] = self.text.pad_id
        for index, row in enumerate(rows):
            end = len(row.ids)
            inputs[IDS][index, :end], inputs[TYPES][index, :end] = row.ids, row.types
            inputs[MASK][index, :end] = inputs[POOLED][index, row.unpooled : end] = 1
        return {name: inputs[name] for name in self._layout.shapes}
