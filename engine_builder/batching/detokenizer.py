"""Tokens become text as they come, in whole characters, up to a stop string."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_REPLACEMENT = "\ufffd"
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
        # `held` is text that is kept back, as it might begin a stop string.
        self._stop, self.held, self.stopped = stop, "", False
        self._start([*filter(self._has_text, prompt[-_MAX_PENDING:])], [])

    def add(self, token: int) -> str:
        """The text that can now be shown. If it met a stop string, `stopped` is then true."""
        return self._up_to_stop(self._decode(token)) if self._has_text(token) else ""

    def finish(self) -> str:
        """The rest: what might have begun a stop string, and U+FFFD for half a character."""
        if self.stopped:
            return ""
        text = self._up_to_stop(self._pending_text())
        return text + self.held

    def _start(self, before: list[int], pending: list[int]) -> None:
        """Starts a stream after `before`. Only the last character of `pending` is yet to show."""
        from tokenizers.decoders import DecodeStream

        # A token's text can depend on the one before, so the stream starts from a whole character.
        decode = self._tokenizer.decode
        ends = (before[-count:] for count in range(1, _CHARACTER_TOKENS + 1))
        whole = (end for end in ends if (text := decode(end)) and _REPLACEMENT not in text)
        self._context, self._pending, self._shown = next(whole, []), pending, decode(pending)[:-1]
        self._stream = DecodeStream(self._context + pending)

    def _decode(self, token: int) -> str:
        self._pending.append(token)
        try:
            text = self._stream.step(self._tokenizer, token)
        except Exception:
            # With byte fallback, a stray byte spoils the bytes before it, whose text is out. The
            # library then raises a bare Exception.
            return self._restart()
        if text is None:
            return self._restart() if len(self._pending) >= _MAX_PENDING else ""
        text = text.removeprefix(self._shown)
        self._context = (self._context + self._pending)[-_CHARACTER_TOKENS:]
        self._pending, self._shown = [], ""
        return text

    def _restart(self) -> str:
        """Gives all the pending text, but for a last character that may yet become whole."""
        text, last = self._pending_text(), self._pending[-_CHARACTER_TOKENS:]
        if not self._tokenizer.decode(last).endswith(_REPLACEMENT):
            self._start(last, [])
            return text
        self._start([], last)
        return text[:-1]

    def _pending_text(self) -> str:
        decode = self._tokenizer.decode
        before, text = decode(self._context), decode(self._context + self._pending)
        text = text[len(before) :] if text.startswith(before) else decode(self._pending)
        return text.removeprefix(self._shown)

    def _up_to_stop(self, text: str) -> str:
        if not self._stop:
            return text
        text = self.held + text
        if found := [at for stop in self._stop if (at := text.find(stop)) >= 0]:
            self.held, self.stopped = "", True
            return text[: min(found)]
        # All that is shown can begin no stop string, so it is never searched again.
        shown = next(
            at for at in range(len(text) + 1) if any(s.startswith(text[at:]) for s in self._stop)
        )
        self.held = text[shown:]
        return text[:shown]
