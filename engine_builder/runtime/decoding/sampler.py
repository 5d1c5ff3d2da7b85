"""Chooses the next token of every row on the device, whatever each row's request asked for."""

import hashlib
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from ...batching.resolved_params import DecodingLimits
from ...batching.sampling_params import MAX_LOGPROBS, MAX_STOPS
from ...format.catalog import Catalog
from ...format.generation_defaults import GenerationDefaults
from ..transfers import array_to_device
from . import report as columns
from .candidates import Choice, Trie, best_tokens, choose_alone, choose_beams
from .processors import BadWords, ban_repeated_ngrams, constrain, penalise_repeats
from .rows import GREEDY, NODE, PLAIN, SCORE, Row, Variant, unpack
from .search import Search


class Step(NamedTuple):
    # [rows] int64: each row's next token. It is in the vocabulary even if the row failed.
    tokens: torch.Tensor
    # [rows] int64: the row whose sequence that token extends. None if the variant has no beams.
    parents: torch.Tensor | None
    # [rows, columns] fp32, for `Report`.
    report: torch.Tensor


class Sampler:
    """Keeps each sequence's parameters and tokens on the device, in a slot that the caller picks.

    A step needs nothing from the host's reading of the one before, so it may be launched first.
    Call `add` and `step` on one stream.
    """

    # Its state is then writable both in inference mode and outside it.
    @torch.inference_mode(False)
    def __init__(
        self,
        defaults: GenerationDefaults,
        limits: DecodingLimits,
        slots: int,
        device: torch.device,
        catalog: Catalog | None = None,
    ) -> None:
        # Rows that only fill a bucket, or warm up a CUDA graph, all take this slot.
        self.spare_slot = slots
        self._limits, self._device, self._catalog = limits, device, catalog
        self._renormalises = defaults.renormalize_logits
        self._trie = Trie(catalog, device) if catalog else None
        # As in transformers, an end token alone is no bad word.
        ends = [[token] for token in defaults.eos_token_id]
        words = [word for word in defaults.bad_words_ids if word not in ends]
        words += [[token] for token in defaults.suppress_tokens]
        self._bad_words = BadWords(words, device) if words and not catalog else None
        self._no_end_tokens = [-1] * (len(ends) + MAX_STOPS)
        self._greedy = [*GREEDY, *self._no_end_tokens]
        greedy = torch.tensor(self._greedy, dtype=torch.float64, device=device)
        self._table = greedy.repeat(slots + 1, 1)
        # The other slots hold a greedy row already, so a greedy request need not write one.
        self._changed_slots: set[int] = set()
        self._history = torch.zeros(slots + 1, limits.max_seq_len, dtype=torch.int32, device=device)

    def variant(self, search: Search) -> Variant:
        """What a request needs at every step. `Variant.covering` joins those of a batch."""
        params, vocab_size = search.params, self._limits.vocab_size
        penalises, forced = (
            params.repetition_penalty != 1,
            (params.forced_first, params.forced_last),
        )
        looks_back = penalises or params.no_repeat_ngram_size > 0
        looks_back |= self._bad_words is not None and self._bad_words.needs_history
        length = len(search.prompt) + params.max_tokens
        # Twice top_k leaves room for the tokens that tie with the last one.
        top_k = min(_round_up(2 * params.top_k, 128), vocab_size)
        variant = Variant(
            constrains=bool(params.min_tokens and params.end_tokens) or forced != (None, None),
            penalises=penalises,
            ngram_size=_round_up(params.no_repeat_ngram_size, 4),
            history=min(_round_up(length, 1024), self._limits.max_seq_len) if looks_back else 0,
            samples=params.temperature > 0,
            top_k=top_k,
            top_p=(top_k or vocab_size) if params.top_p < 1 else 0,
            logprobs=params.needs_logprobs,
            beam_width=_round_up(params.width, 4) if params.use_beam_search else 0,
        )
        return PLAIN if variant == PLAIN else variant

    def add(self, requests: Iterable[tuple[Search, Sequence[int]]]) -> None:
        """Gives a slot to each sequence of a new search.

        One call takes all that join at a step, and does not wait for the device. A slot needs no
        freeing.
        """
        table, slots, restored = [], [], []
        for search, its_slots in requests:
            variant = self.variant(search)
            if variant == PLAIN and not self._trie:
                restored += self._changed_slots.intersection(its_slots)
                continue
            self._changed_slots.update(its_slots)
            ends = [*search.params.end_tokens, *self._no_end_tokens][: len(self._no_end_tokens)]
            table += [[*self._row(search, index), *ends] for index in search.running]
            slots += its_slots
            if variant.history:
                history = np.tile(np.array(search.prompt, np.int32), (len(its_slots), 1))
                self._write(self._history[:, : history.shape[1]], its_slots, history)
        # Later greedy requests share such a row, so it holds no length or end token of this one.
        table += [self._greedy] * len(restored)
        if table:
            self._write(self._table, slots + restored, np.array(table, np.float64))
        self._changed_slots.difference_update(restored)

    def step(
        self, logits: torch.Tensor, slots: torch.Tensor, lengths: torch.Tensor, variant: Variant
    ) -> Step:
        """Chooses a token for each row, and moves its slot on. A CUDA graph can capture this.

        `logits` is [rows, vocabulary], and stays as it is. `slots` and `lengths` are [rows]
        integers; a length counts the prompt and the tokens so far. A beam request has all its rows
        in each step, adjacent and in order. At first they all hold the logits of its prompt.
        """
        if variant == PLAIN and self._trie is None and self._bad_words is None:
            shape = len(logits), columns.PLAIN_COLUMNS
            report = torch.empty(shape, dtype=torch.float32, device=self._device)
            report[:, columns.PEAK], tokens = logits.max(1)
            report[:, columns.TOKEN] = tokens
            return Step(tokens, None, report)

        report = torch.zeros(len(logits), columns.COLUMNS, dtype=torch.float32, device=self._device)
        slots, lengths = slots.long(), lengths.long()[:, None]
        row, end_tokens = unpack(self._table.index_select(0, slots))
        history = self._history[slots, : variant.history].long() if variant.history else None
        report[:, columns.PEAK] = logits.amax(1)
        scores, logprobs = _scores(logits, row, variant)
        self._process(scores, row, end_tokens, history, lengths, variant)

        children = self._trie.children(scores, row.node) if self._trie else None
        choice = choose_alone(scores, children, row, lengths, variant)
        if variant.beam_width:
            candidates = children or best_tokens(scores, end_tokens, variant.beam_width)
            if self._renormalises:
                total = (children.scores if children else scores).logsumexp(1, keepdim=True)
                candidates.scores.sub_(total)
            running, best = choose_beams(candidates, row, variant.beam_width)
            is_beam = row.beam[:, 0] >= 0
            pairs = zip(running, choice, strict=True)
            choice = Choice._make(torch.where(is_beam, *pair) for pair in pairs)
            report[:, columns.CANDIDATE] = _describe(best, row, logprobs)
        report[:, columns.CHOICE] = _describe(choice, row, logprobs)
        if logprobs is not None and variant.logprobs:
            top = logprobs.topk(count := min(MAX_LOGPROBS, logprobs.shape[1]))
            report[:, columns.TOP_TOKENS][:, :count] = top.indices
            report[:, columns.TOP_LOGPROBS][:, :count] = top.values
        self._advance(slots, choice, history, lengths, variant)
        return Step(choice.tokens, choice.parents if variant.beam_width else None, report)

    def _advance(
        self,
        slots: torch.Tensor,
        choice: Choice,
        history: torch.Tensor | None,
        lengths: torch.Tensor,
        variant: Variant,
    ) -> None:
        if variant.beam_width:
            self._table[:, SCORE].index_copy_(0, slots, choice.scores.double())
        if self._trie:
            self._table[:, NODE].index_copy_(0, slots, choice.nodes.double())
        if history is not None:
            # A row that needs no history may be longer than what the variant sees.
            places = lengths.clamp(0, variant.history - 1)
            history = history[choice.parents].scatter_(1, places, choice.tokens[:, None])
            self._history[:, : variant.history].index_copy_(0, slots, history.int())

    def _process(
        self,
        scores: torch.Tensor,
        row: Row[torch.Tensor],
        end_tokens: torch.Tensor,
        history: torch.Tensor | None,
        lengths: torch.Tensor,
        variant: Variant,
    ) -> None:
        if history is not None and variant.penalises:
            penalise_repeats(scores, history, lengths, row.repetition_penalty)
        if history is not None and variant.ngram_size:
            ban_repeated_ngrams(scores, history, lengths, row.ngram_size, variant.ngram_size)
        if self._bad_words:
            self._bad_words.ban(scores, history, lengths)
        if variant.constrains:
            constrain(scores, row, end_tokens, lengths)

    def _row(self, search: Search, index: int) -> Row[float]:
        params, start = search.params, len(search.prompt)
        first, last = params.forced_first, params.forced_last
        # Forcing a token that some items lack would hide them.
        if self._catalog is not None and [first] != self._catalog.next_tokens(0)[:2].tolist():
            first = None
        key = hashlib.blake2b(b"%d %d" % (params.seed, index), digest_size=8).digest()
        return Row(
            temperature=params.temperature,
            top_p=params.top_p,
            repetition_penalty=params.repetition_penalty,
            # Beams all start alike, so only the first may branch.
            score=-math.inf if params.use_beam_search and index else 0.0,
            node=0,
            beam=index if params.use_beam_search else -1,
            top_k=params.top_k,
            # Float64 holds 53 bits.
            random_key=int.from_bytes(key) >> 11,
            ngram_size=params.no_repeat_ngram_size,
            min_length=start + params.min_tokens,
            last_length=0 if last is None else start + params.max_tokens - 1,
            forced_first=-1 if first is None else first,
            forced_last=-1 if last is None else last,
        )

    def _write(self, state: torch.Tensor, slots: Sequence[int], values: np.ndarray) -> None:
        places = array_to_device(np.array(slots, np.int64), self._device)
        state.index_copy_(0, places, array_to_device(values, self._device))


def _round_up(size: int, least: int) -> int:
    """0, or `least` times a power of 4."""
    while least < size:
        least *= 4
    return least if size else 0


def _scores(
    logits: torch.Tensor, row: Row[torch.Tensor], variant: Variant
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """An fp32 copy to penalise, and the log-probabilities if any row needs them."""
    if not variant.logprobs and not variant.beam_width:
        return logits.to(torch.float32, copy=True), None
    logprobs = logits.log_softmax(1, dtype=torch.float32)
    # transformers penalises a beam's log-probabilities, but any other row's logits.
    return torch.where(row.beam >= 0, logprobs, logits), logprobs


def _describe(
    choice: Choice, row: Row[torch.Tensor], logprobs: torch.Tensor | None
) -> torch.Tensor:
    """The report's five columns. What the variant does not compute is never read."""
    logprob = choice.scores if logprobs is None else logprobs[choice.parents, choice.tokens]
    fields = choice.tokens, row.beam[choice.parents, 0], choice.scores, logprob, choice.ends
    return torch.stack([field.float() for field in fields], 1)
