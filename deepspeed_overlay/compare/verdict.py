"""What the judgements of the losses and of the weights have in common."""

from typing import NamedTuple

NOISE_VARIES_BY = 3  # from one pair of runs to the next


class Verdict(NamedTuple):
    """Whether two runs agree, and the sentence that tells the user."""

    agree: bool | None  # None if it can't be told
    text: str
