# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Runs a micro-batch's last ZeRO-3 reductions under the next forward, where a memory budget has room for them.

Note [Held back]
    On one communicator a meeting waits for the reductions before it, and so would the forward after it. So all ranks
    hold back the same last reductions of the plan, and launch them as the next leg starts. Until then the sums lack
    them. Whatever looks at the sums in that time musters the other ranks to launch them at once, and nothing is held
    back again. A budget keeps nothing in the first two steps, so a script that always looks never finds any held.
"""

from collections.abc import Sequence

import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.utils import logger

from ..common import torch_private, upstream_state
from ..common.consensus import Consensus
from ..common.streams import current_stream
from .gradients import GradientRelease
from .launches import Launch, Parcel
from .outbox import Outbox
from .sums_watch import unwatch_sums, watch_sums

_MOST_SHARE = 1 / 3  # of a backward's gradients: a forward is too short to hide more


def can_have_tail(gradients: GradientRelease) -> bool:
    """Offload, and a release that keeps no record of its sums, go by the micro-batch that a gradient arrives in."""
    optimizer = gradients.optimizer
    return gradients.overlaps and not optimizer.offload_optimizer and upstream_state.sums_begun(optimizer) is not None


class Tail:
    def __init__(self, gradients: GradientRelease, outbox: Outbox, consensus: Consensus) -> None:
        self.room = 0  # in bytes, and the same on every rank
        self._gradients = gradients
        self._optimizer = gradients.optimizer
        self._outbox = outbox
        self._consensus = consensus
        self._is_safe = True
        self._in_flight = False
        # Of the latest leg, if it is a backward that may hold some back.
        self._begun: set[int] | None = None
        self._to_hold: set[int] = set()  # the id() of each such launch
        self._held: list[Parcel] = []

    def suits_this_backward(self) -> bool:
        """A compiled forward may reuse a gradient's memory."""
        return self._is_safe and not (upstream_state.at_boundary(self._optimizer) or torch_private.compiler_in_use())

    def begin_leg(self, launches: Sequence[Launch] | None) -> None:
        """Every rank calls this, with a backward's ``launches`` if it suits them all."""
        try:
            self._launch()
        finally:  # the others go on, even if this rank has run out of memory
            self._begun = None if launches is None else upstream_state.sums_begun(self._optimizer)
            if launches is not None:
                self._choose(launches)
        if self._in_flight and launches is None:
            watch_sums(self._optimizer, self.show)

    def hold_back(self, launch: Launch) -> bool:
        """Returns whether it did."""
        if id(launch) not in self._to_hold:
            return False
        self._held.append(self._gradients.take(launch)._replace(begun=self._begun))
        self._gradients.queue.make_room(launch.nbytes)
        return True

    def end_backward(self) -> None:
        """Call after DeepSpeed's own last look at the sums."""
        self.release()
        if self._begun is not None:
            watch_sums(self._optimizer, self.show)

    def post(self) -> None:
        """Hands them to the outbox. Every rank calls this at the same place among its collectives."""
        held, self._held, self._to_hold, self._gradients.outlasting = self._held, [], set(), set()
        unwatch_sums(self._optimizer)
        self._gradients.queue.extra = sum(parcel.launch.nbytes for parcel in held)
        for parcel in held:
            self._outbox.add_reduction(parcel)
        self._in_flight |= bool(held)

    def release(self) -> None:
        """Takes back the memory of those that it has launched."""
        if self._in_flight:
            self._in_flight = False
            self._gradients.drain()

    def begin_step(self) -> None:
        self._is_safe &= self._begun is None  # else the script doesn't say which backward is a step's last
        self._launch()
        self._wait()

    def show(self) -> None:
        """Completes the sums. This rank may be alone. See Note [Held back]."""
        optimizer = self._optimizer
        if not unwatch_sums(optimizer):
            return
        if self._begun is not upstream_state.sums_begun(optimizer):  # they have left, or zero_grad() was called
            self._held = [parcel._replace(gradients=[None] * len(parcel.gradients)) for parcel in self._held]
        elif not self._held or self._consensus.muster("tail"):
            self._is_safe = False
            self._launch()
        else:
            self._is_safe = False
            logger.warning(
                "This rank has used ZeRO-3's gradients, or released its weights, between two micro-batches of a step, "
                "and the other ranks haven't. With memory_budget, some gradients lacked the latest micro-batch, which "
                "is added as the next begins. That won't happen again in this job. To avoid it, do the same on every "
                "rank."
            )
        self._wait()

    def _choose(self, launches: Sequence[Launch]) -> None:
        """The others may queue in the same room, so that the link stays busy while these are computed."""
        sizes = [launch.nbytes for launch in launches] if self.room else []
        room = self._gradients.queue.extra = min(self.room, int(_MOST_SHARE * sum(sizes)))
        for launch, nbytes in zip(reversed(launches), reversed(sizes), strict=False):
            if (room := room - nbytes) < 0:
                break
            self._to_hold.add(id(launch))
            self._gradients.outlasting.update(launch.ids)

    def _launch(self) -> None:
        self.post()
        if self._in_flight:
            with torch.autocast(get_accelerator().device_name(), enabled=False):
                self._outbox.send(current_stream())

    def _wait(self) -> None:
        self.release()
        self._optimizer.reduce_and_partition_stream.synchronize()
