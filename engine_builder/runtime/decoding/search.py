"""The host's side of a request: it reads each step's report, ends sequences and makes outputs."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...batching.detokenizer import Detokenizer, TextStream
from ...batching.outputs import CompletionOutput
from ...batching.resolved_params import ResolvedParams
from ...errors import EngineError, InputError, SerrateError
from . import report as columns


def start_search(
    params: ResolvedParams, prompt: Sequence[int], detokenizer: Detokenizer | None = None
) -> "Search":
    """`prompt` is the decoder's. With no detokenizer, outputs have no text. Raises `InputError`."""
    if params.stop and detokenizer is None:
        raise InputError("stop needs a tokenizer, and this engine has none; use stop_token_ids")
    return (_Beams if params.use_beam_search else _Samples)(params, prompt, detokenizer)


class Search(ABC):
    """One request's `params.width` sequences."""

    def __init__(
        self, params: ResolvedParams, prompt: Sequence[int], detokenizer: Detokenizer | None
    ) -> None:
        self.params, self.prompt, self._detokenizer = params, prompt, detokenizer
        # The sequences that need another step. The request is over when there are none.
        self.running = list(range(params.width))
        # Why the request failed, if it did.
        self.error: SerrateError | None = None
        # In the order of the outputs, from when that is known.
        self._results: list[_Completion] = []

    def update(self, indices: Sequence[int], report: np.ndarray) -> None:
        """Takes the rows of a step's report that belong to the sequences `indices`.

        A row of a sequence that has ended is ignored, so the device may run ahead.
        """
        if self.running:
            try:
                self._update(indices, report)
            except SerrateError as error:
                self.running, self.error, self._results = [], error, []

    def outputs(self) -> list[CompletionOutput]:
        """Once nothing is running, the request's results. Where they are ranked, best first."""
        return [each.whole(index) for index, each in enumerate(self._results)]

    def deltas(self) -> list[CompletionOutput]:
        """What each output has gained since the last call. Ranked ones come whole, at the end."""
        parts = (each.delta(index) for index, each in enumerate(self._results))
        return [part for part in parts if part.token_ids]

    @abstractmethod
    def _update(self, indices: Sequence[int], report: np.ndarray) -> None: ...

    def _completion(self) -> "_Completion":
        detokenizer, params = self._detokenizer, self.params
        return _Completion(
            params, detokenizer and TextStream(detokenizer, self.prompt, params.stop)
        )


class _Completion:
    """A sequence as it grows."""

    def __init__(self, params: ResolvedParams, text: TextStream | None) -> None:
        self._params, self._text = params, text
        self.output = CompletionOutput(0, logprobs=None if params.logprobs is None else [])
        # The text that each token released, and how many tokens have been streamed.
        self._pieces: list[str] = []
        self._streamed = 0

    def add(self, token: int, logprob: float, ends_item: bool, row: np.ndarray) -> None:
        """`row` is the report's row whose logits gave the token."""
        params, output, text = self._params, self.output, self._text
        output.token_ids.append(token)
        if params.needs_logprobs:
            output.cumulative_logprob = (output.cumulative_logprob or 0.0) + logprob
        if output.logprobs is not None:
            tokens = row[columns.TOP_TOKENS][: params.logprobs].astype(int).tolist()
            top = dict(zip(tokens, row[columns.TOP_LOGPROBS].tolist(), strict=False))
            output.logprobs.append({**top, token: logprob})
        is_end, is_last = token in params.end_tokens, len(output.token_ids) == params.max_tokens
        piece = text.add(token) if text and not is_end else ""
        if text and (is_end or ends_item or is_last):
            piece += text.finish()
        self._pieces.append(piece)
        # An end token that the limit forced does not mean that the model had finished.
        was_forced = is_last and params.forced_last is not None
        if (is_end and not was_forced) or ends_item or (text and text.stopped):
            output.finish_reason = "stop"
        elif is_last:
            output.finish_reason = "length"

    def whole(self, index: int) -> CompletionOutput:
        return self._since(0, index)

    def delta(self, index: int) -> CompletionOutput:
        start, self._streamed = self._streamed, len(self._pieces)
        return self._since(start, index)

    def _since(self, start: int, index: int) -> CompletionOutput:
        output = self.output
        return CompletionOutput(
            index,
            "".join(self._pieces[start:]),
            output.token_ids[start:],
            output.finish_reason,
            None if output.logprobs is None else output.logprobs[start:],
            output.cumulative_logprob,
        )


class _Samples(Search):
    """Sequences that go their own ways, greedy or sampled."""

    def __init__(
        self, params: ResolvedParams, prompt: Sequence[int], detokenizer: Detokenizer | None
    ) -> None:
        super().__init__(params, prompt, detokenizer)
        self._sequences = [self._completion() for _ in self.running]
        if params.n == params.width:
            self._results = self._sequences

    def _update(self, indices: Sequence[int], report: np.ndarray) -> None:
        for at, index in enumerate(indices):
            sequence = self._sequences[index]
            if sequence.output.finish_reason:
                continue
            row = report[at]
            peak, token, _, score, logprob, ends = row[: columns.CHOICE.stop].tolist()
            if not math.isfinite(peak):
                raise _not_finite(len(sequence.output.token_ids))
            if not math.isfinite(score):
                raise _nothing_allowed(len(sequence.output.token_ids))
            sequence.add(int(token), logprob, bool(ends), row)
        self.running = [i for i in self.running if not self._sequences[i].output.finish_reason]
        if not self.running and not self._results:
            ranked = sorted(
                self._sequences, key=lambda each: -(each.output.cumulative_logprob or 0)
            )
            self._results = ranked[: self.params.n]


class _Hypothesis(NamedTuple):
    # With the length penalty.
    score: float
    length: int
    # Its last token, as the report's five columns.
    last: list[float]


class _Beams(Search):
    """The device keeps the running beams. Those that have ended are kept here."""

    def __init__(
        self, params: ResolvedParams, prompt: Sequence[int], detokenizer: Detokenizer | None
    ) -> None:
        super().__init__(params, prompt, detokenizer)
        self._reports: list[np.ndarray] = []
        self._ended: list[_Hypothesis] = []

    def _update(self, indices: Sequence[int], report: np.ndarray) -> None:
        params = self.params
        if not np.isfinite(report[:, columns.PEAK]).all():
            raise _not_finite(len(self._reports))
        kept = columns.CANDIDATE.stop if params.logprobs is None else columns.COLUMNS
        self._reports.append(report[:, :kept].copy())
        length, candidates = len(self._reports), report[:, columns.CANDIDATE]
        _, _, scores, _, ends = candidates.T
        ending = (scores > -math.inf) & ((ends > 0) | (length == params.max_tokens))
        for score, last in zip(scores[ending].tolist(), candidates[ending].tolist(), strict=True):
            self._ended.append(_Hypothesis(score / length**params.length_penalty, length, last))
        self._ended = sorted(self._ended, key=lambda each: -each.score)[: params.width]
        if self._is_over():
            if not self._ended:
                raise _nothing_allowed(length - 1)
            self.running, self._results = [], [*map(self._complete, self._ended[: params.n])]

    def _is_over(self) -> bool:
        params, length = self.params, len(self._reports)
        best = float(self._reports[-1][0, columns.SCORE])
        if length == params.max_tokens or best == -math.inf:
            return True
        if len(self._ended) < params.width:
            return False
        if params.early_stopping == "never" and params.length_penalty > 0:
            length = params.max_tokens
        can_improve = best / length**params.length_penalty > self._ended[-1].score
        return params.early_stopping is True or not can_improve

    def _path(self, length: int, last: list[float]) -> list[tuple[int, float, bool, np.ndarray]]:
        """The arguments of `_Completion.add` for each token that leads to `last`."""
        path = []
        for step in reversed(range(length)):
            token, parent, _, logprob, ends = last
            ends_item = bool(ends) and token not in self.params.end_tokens
            path.append((int(token), logprob, ends_item, self._reports[step][int(parent)]))
            last = self._reports[step - 1][int(parent), columns.CHOICE].tolist()
        return path[::-1]

    def _complete(self, hypothesis: _Hypothesis) -> _Completion:
        completion = self._completion()
        for step in self._path(hypothesis.length, hypothesis.last):
            if not completion.output.finish_reason:
                completion.add(*step)
        _, _, completion.output.cumulative_logprob, _, _ = hypothesis.last
        return completion


def _not_finite(count: int) -> EngineError:
    return EngineError(
        f"the model's logits are not finite after {count} new tokens; if it runs in fp16, build it "
        "in bf16 or fp32"
    )


def _nothing_allowed(count: int) -> InputError:
    return InputError(
        f"every token is banned after {count} new tokens; raise no_repeat_ngram_size, or lower "
        "min_tokens"
    )
