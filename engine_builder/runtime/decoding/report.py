"""The columns of what a step tells the host. It is one fp32 matrix, so one copy brings it back."""

from ...batching.sampling_params import MAX_LOGPROBS

# The row's greatest logit. It is not finite if the model failed.
PEAK = 0
# The token that the row goes on with, the beam that it extends, its score (minus infinity if no
# token was allowed), its log-probability, and whether it ends the sequence.
CHOICE = slice(1, 6)
TOKEN, PARENT, SCORE, LOGPROB, ENDS = range(CHOICE.start, CHOICE.stop)
# The same five for a beam request's best candidates, in order, with those that end.
CANDIDATE = slice(6, 11)
# The likeliest tokens after the sequence that came into this row.
TOP_TOKENS = slice(11, 11 + MAX_LOGPROBS)
TOP_LOGPROBS = slice(TOP_TOKENS.stop, TOP_TOKENS.stop + MAX_LOGPROBS)
COLUMNS = TOP_LOGPROBS.stop
