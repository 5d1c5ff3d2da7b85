"""What a step tells the host. It is one fp32 matrix, so one copy brings it back."""

import numpy as np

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
# Plain greedy decoding reports only the peak and the token.
PLAIN_COLUMNS = TOKEN + 1

# In place of a row's token.
NOT_FINITE, NOTHING_ALLOWED = -1, -2


class Report:
    """On the host. What every sequence needs is read for all rows at once."""

    def __init__(self, rows: np.ndarray) -> None:
        self.rows, tokens = rows, rows[:, TOKEN].astype(int)
        if rows.shape[1] == PLAIN_COLUMNS:
            self.ends: list[bool] = [False] * len(rows)
        else:
            self.ends = (rows[:, ENDS] != 0).tolist()
            tokens[~np.isfinite(rows[:, SCORE])] = NOTHING_ALLOWED
        tokens[~np.isfinite(rows[:, PEAK])] = NOT_FINITE
        self.tokens: list[int] = tokens.tolist()
