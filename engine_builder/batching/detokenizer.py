"""Tokens become text as they come, in whole characters, up to a stop string."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tokenizers import Tokenizer
    from tokenizers.decoders import DecodeStream

# No character takes more tokens than it has bytes.
_CHARACTER_TOKENS = 4
# The library decodes again all the tokens that have given no text yet, so they are kept few.
_MAX_PENDING = 32


class Detokenizer:
    """One for each engine. Threads may share it."""

    def __init__(self, tokenizer: "Tokenizer") -> None:
        self.tokenizer = tokenizer
        added = tokenizer.get_added_tokens_decoder()
        self._special = {token for token, entry in added.items() if entry.special}

    def has_text(self, token: int) -> bool:
        return token not in self._special and self.tokenizer.id_to_token(token) is not None


class TextStream:
    """The text of one sequence. It continues `prompt`, so it may begin with a space."""

    def __init__(
        self, detokenizer: Detokenizer, prompt: Sequence[int] = (), stop: Sequence[str] = ()
    ) -> None:
        self._has_text, self._tokenizer = detokenizer.has_text, detokenizer.tokenizer
        self._stop, self._held, self.stopped = stop, "", False
        # The last tokens whose text is out, and those since.
        self._context = [*filter(self._has_text, prompt[-_MAX_PENDING:])]
        self._pending: list[int] = []
        self._stream = self._new_stream()

    def add(self, token: int) -> str:
        """The text that can now be shown. If it met a stop string, `stopped` is then true."""
        return self._up_to_stop(self._decode(token)) if self._has_text(token) else ""

    def finish(self) -> str:
        """The rest: what might have begun a stop string, and U+FFFD for half a character."""
        if self.stopped:
            return ""
        text = self._up_to_stop(self._take(len(self._pending)))
        return text + self._held

    def _new_stream(self) -> "DecodeStream":
        from tokenizers.decoders import DecodeStream

        # A token's text can depend on the one before, so the stream starts from a whole character.
        ends = (self._context[-count:] for count in range(1, _CHARACTER_TOKENS + 1))
        whole = (end for end in ends if "\ufffd" not in (self._tokenizer.decode(end) or "\ufffd"))
        self._context = next(whole, [])
        return DecodeStream(self._context)

    def _decode(self, token: int) -> str:
        self._pending.append(token)
        try:
            text = self._stream.step(self._tokenizer, token)
        except Exception:
            # With byte fallback, a stray byte spoils the bytes before it, whose text is out. The
            # library then raises a bare Exception.
            self._context = []
            return self._restart(len(self._pending))
        if text is not None:
            self._context = (self._context + self._pending)[-_CHARACTER_TOKENS:]
            self._pending = []
        elif len(self._pending) >= _MAX_PENDING:
            return self._restart(self._character_boundary())
        return text or ""

    def _character_boundary(self) -> int:
        """A count of pending tokens that ends between two characters, and not in the last one."""
        decode, pending = self._tokenizer.decode, self._pending
        counts, whole = range(len(pending) - _CHARACTER_TOKENS, 0, -1), decode(pending)
        clean = (n for n in counts if decode(pending[:n]) + decode(pending[n:]) == whole)
        return next(clean, counts[0])

    def _restart(self, count: int) -> str:
        text = self._take(count)
        rest, self._pending = self._pending, []
        self._stream = self._new_stream()
        return text + "".join(map(self._decode, rest))

    def _take(self, count: int) -> str:
        """The text of the first `count` pending tokens, whole characters or not."""
        decode, taken = self._tokenizer.decode, self._pending[:count]
        before, text = decode(self._context), decode(self._context + taken)
        self._context, self._pending = self._context + taken, self._pending[count:]
        return text[len(before) :] if text.startswith(before) else decode(taken)

    def _up_to_stop(self, text: str) -> str:
        if not self._stop:
            return text
        text = self._held + text
        if found := [at for stop in self._stop if (at := text.find(stop)) >= 0]:
            self._held, self.stopped = "", True
            return text[: min(found)]
        # All that is shown can begin no stop string, so it is never searched again.
        shown = next(
            at for at in range(len(text) + 1) if any(s.startswith(text[at:]) for s in self._stop)
        )
        self._held = text[shown:]
        return text[:shown]
