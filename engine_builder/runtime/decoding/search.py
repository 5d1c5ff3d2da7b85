"""The host's side of a request: it reads each step's report, ends sequences and makes outputs."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...batching.detokenizer import Detokenizer, TextStream
from ...batching.outputs import CompletionOutput, FinishReason
from ...batching.resolved_params import ResolvedParams
from ...errors import EngineError, InputError, SerrateError
from . import report as columns
from .report import NOT_FINITE, Report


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
        # The sequences that need another step. The request is over when there are none. A step in
        # flight holds this list, so it is replaced and never changed.
        self.running = list(range(params.width))
        # Why the request failed, if it did.
        self.error: SerrateError | None = None
        # In the order of the outputs, from when that is known.
        self._results: list[_Completion] = []

    @abstractmethod
    def update(self, indices: Sequence[int], report: Report, row: int) -> None:
        """Takes the rows of a step's report, from `row` on, of the sequences `indices`.

        A row of a sequence that has ended is ignored, so the device may run ahead.
        """

    def outputs(self) -> list[CompletionOutput]:
        """Once nothing is running, the request's results. Where they are ranked, best first."""
        return [each.since(0, index) for index, each in enumerate(self._results)]

    def deltas(self) -> list[CompletionOutput]:
        """What each output has gained since the last call. Ranked ones come whole, at the end."""
        deltas = []
        for index, each in enumerate(self._results):
            if each.streamed < len(each.token_ids):
                deltas.append(each.since(each.streamed, index))
                each.streamed = len(each.token_ids)
        return deltas

    def _fail(self, error: SerrateError) -> None:
        self.running, self.error, self._results = [], error, []

    def _completion(self) -> "_Completion":
        detokenizer, params = self._detokenizer, self.params
        return _Completion(
            params, detokenizer and TextStream(detokenizer, self.prompt, params.stop)
        )


class _Completion:
    """A sequence as it grows."""

    def __init__(self, params: ResolvedParams, text: TextStream | None) -> None:
        self._params, self._text = params, text
        self.token_ids: list[int] = []
        self.finish_reason: FinishReason | None = None
        self.cumulative_logprob: float | None = None
        self._logprobs: list[dict[int, float]] = []
        # The text that each token released, and how many tokens have been streamed.
        self._pieces: list[str] = []
        self.streamed = 0

    def add(self, token: int, ends_item: bool) -> None:
        params, text = self._params, self._text
        self.token_ids.append(token)
        is_end, is_last = token in params.end_tokens, len(self.token_ids) == params.max_tokens
        if text:
            piece = "" if is_end else text.add(token)
            self._pieces.append(piece + text.finish() if is_end or ends_item or is_last else piece)
        # An end token that the limit forced does not mean that the model had finished.
        stops = is_end and not (is_last and params.forced_last is not None)
        if stops or ends_item or (text and text.stopped):
            self.finish_reason = "stop"
        elif is_last:
            self.finish_reason = "length"

    def add_logprobs(self, token: int, logprob: float, row: np.ndarray) -> None:
        """`row` is the report's row whose logits gave the token."""
        self.cumulative_logprob = (self.cumulative_logprob or 0.0) + logprob
        if (count := self._params.logprobs) is not None:
            tokens = row[columns.TOP_TOKENS][:count].astype(int).tolist()
            top = dict(zip(tokens, row[columns.TOP_LOGPROBS].tolist(), strict=False))
            self._logprobs.append({**top, token: logprob})

    def since(self, start: int, index: int) -> CompletionOutput:
        return CompletionOutput(
            index,
            "".join(self._pieces[start:]),
            self.token_ids[start:],
            self.finish_reason,
            None if self._params.logprobs is None else self._logprobs[start:],
            self.cumulative_logprob,
        )


class _Samples(Search):
    """Sequences that go their own ways, greedy or sampled."""

    def __init__(
        self, params: ResolvedParams, prompt: Sequence[int], detokenizer: Detokenizer | None
    ) -> None:
        super().__init__(params, prompt, detokenizer)
        self._sequences = [self._completion() for _ in self.running]
        self._needs_logprobs = params.needs_logprobs
        if params.n == params.width:
            self._results = self._sequences

    def update(self, indices: Sequence[int], report: Report, row: int) -> None:
        for index in indices:
            sequence, token = self._sequences[index], report.tokens[row]
            if sequence.finish_reason or self.error:
                pass
            elif token < 0:
                fault = _not_finite if token == NOT_FINITE else _nothing_allowed
                self._fail(fault(len(sequence.token_ids)))
            else:
                if self._needs_logprobs:
                    values = report.rows[row]
                    sequence.add_logprobs(token, float(values[columns.LOGPROB]), values)
                sequence.add(token, report.ends[row])
                if sequence.finish_reason:
                    self._end(index)
            row += 1

    def _end(self, index: int) -> None:
        self.running = [each for each in self.running if each != index]
        if not self.running and not self._results:
            ranked = sorted(self._sequences, key=lambda each: -(each.cumulative_logprob or 0))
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

    def update(self, indices: Sequence[int], report: Report, row: int) -> None:
        params, rows = self.params, report.rows[row : row + len(indices)]
        if not self.running:
            return
        if NOT_FINITE in report.tokens[row : row + len(indices)]:
            self._fail(_not_finite(len(self._reports)))
            return
        kept = columns.CANDIDATE.stop if params.logprobs is None else columns.COLUMNS
        self._reports.append(rows[:, :kept].copy())
        length, candidates = len(self._reports), rows[:, columns.CANDIDATE]
        _, _, scores, _, ends = candidates.T
        ending = (scores > -math.inf) & ((ends > 0) | (length == params.max_tokens))
        for score, last in zip(scores[ending].tolist(), candidates[ending].tolist(), strict=True):
            self._ended.append(_Hypothesis(score / length**params.length_penalty, length, last))
        self._ended = sorted(self._ended, key=lambda each: -each.score)[: params.width]
        if self._is_over():
            self.running, self._results = [], [*map(self._complete, self._ended[: params.n])]
            if not self._ended:
                self._fail(_nothing_allowed(length - 1))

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
        """Each token up to `last`, its log-probability, whether it ends an item, and its row."""
        path = []
        for step in reversed(range(length)):
            token, parent, _, logprob, ends = last
            ends_item = bool(ends) and token not in self.params.end_tokens
            path.append((int(token), logprob, ends_item, self._reports[step][int(parent)]))
            last = self._reports[step - 1][int(parent), columns.CHOICE].tolist()
        return path[::-1]

    def _complete(self, hypothesis: _Hypothesis) -> _Completion:
        completion = self._completion()
        for token, logprob, ends_item, row in self._path(hypothesis.length, hypothesis.last):
            if not completion.finish_reason:
                completion.add_logprobs(token, logprob, row)
                completion.add(token, ends_item)
        _, _, completion.cumulative_logprob, _, _ = hypothesis.last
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
