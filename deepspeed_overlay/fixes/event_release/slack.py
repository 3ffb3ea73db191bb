# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""How far a rank's memory is under the peak of its training.

Note [Slack]
    The plan prefetches nothing beside an outlier, such as an embedding or an LM head, which with its gradient may set
    the peak. So the link idles there, and compute then waits for it. With a long batch the loss sets the peak instead,
    and a leg opens far under it. Each rank says how far, and if all have enough, the leg's first step prefetches.
    That step must be a plain layer's, whose needs are known. Any other module may have the loss inside it.
"""

from ..common.memory import allocated_bytes
from .gradient_partition import GradientPartition


class Slack:
    """The measure of how much memory this rank has free under its peak, as a phase opens."""

    def __init__(self, partition: GradientPartition) -> None:
        self._partition = partition
        self._first_peak: int | None = None  # that of building the model, whose room the script may have spent since
        self._begins_plainly: bool | None = False  # the latest forward, or None until its first step

    def of_forward(self) -> int:
        """It opens before its first step, so this goes by the last one's."""
        nbytes, begins_plainly, self._begins_plainly = self.nbytes(), self._begins_plainly, None
        return nbytes if begins_plainly else 0

    def note_step(self, is_plain: bool) -> None:
        if self._begins_plainly is None:
            self._begins_plainly = is_plain

    def nbytes(self) -> int:
        allocated, peak = allocated_bytes()
        if self._first_peak is None:
            self._first_peak = peak
        return 0 if peak == self._first_peak else peak - allocated - self._partition.absent_bytes
