"""What generation returns."""

from dataclasses import dataclass, field
from typing import Literal

FinishReason = Literal["stop", "length"]


@dataclass
class CompletionOutput:
    """One generated sequence or, in a stream, what it has gained since its last part."""

    index: int
    text: str = ""
    # Only the new tokens, with the one that ended the sequence.
    token_ids: list[int] = field(default_factory=list)
    # None until the sequence has ended.
    finish_reason: FinishReason | None = None
    # For each token, log-probabilities by token id: the likeliest in order, then the chosen token
    # if it is not among them. None unless the request asked for `logprobs`.
    logprobs: list[dict[int, float]] | None = None
    # Of the whole sequence so far. None unless beams, `logprobs` or `best_of` computed it.
    cumulative_logprob: float | None = None


@dataclass
class RequestOutput:
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    finished: bool = True
