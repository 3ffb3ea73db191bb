# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""How far a rank's memory is under the peak of its training.

Note [Slack]
    The plan prefetches nothing beside an outlier, such as an embedding or an LM head, which with its gradient may set
    the peak. So the link idles there, and compute then waits for it. With a long batch the loss sets the peak instead,
    and a leg opens far under it. Each rank says how far, and if all have enough, the leg's first step prefetches.
"""

from ..common.memory import allocated_bytes


class Slack:
    def __init__(self) -> None:
        self._first_peak: int | None = None  # that of building the model, whose room the script may have spent since

    def nbytes(self) -> int:
        allocated, peak = allocated_bytes()
        if self._first_peak is None:
            self._first_peak = peak
        return 0 if peak == self._first_peak else peak - allocated
