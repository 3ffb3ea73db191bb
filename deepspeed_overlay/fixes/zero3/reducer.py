# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Takes ZeRO-3 gradients from backward, in place of DeepSpeed's buckets."""

from typing import Any

from ..common.streams import current_stream
from ..common.upstream_types import Zero3Param
from .coordinator import Coordinator
from .phases import Phases
from .reduce_scatter import ReduceScatterer


class Reducer:
    """The reducer of one ZeRO-3 optimizer, as DeepSpeed's gradient hooks and its epilogue see it."""

    def __init__(
        self, optimizer: Any, scatterer: ReduceScatterer, phases: Phases, coordinator: Coordinator, message_numel: int
    ) -> None:
        """Gradients of ``message_numel`` elements in all are worth reducing before their module's backward ends."""
        self.hooks = scatterer.gradients.hooks
        self.partition = scatterer.partition
        self._optimizer = optimizer
        self._gradients = scatterer.gradients
        self._in_flight = scatterer.in_flight
        self._phases = phases
        self._coordinator = coordinator
        self._message_numel = message_numel

    def add(self, param: Zero3Param) -> None:
        """Takes the gradient that the current stream has just produced."""
        if param.grad is not None and getattr(param, "ds_grad_is_ready", True):
            self._phases.expect_gradients()
            self._reduce(self._gradients.add(param))
            are_many = self._gradients.arrived_numel >= self._message_numel
            if are_many and self._coordinator.may_reduce_anywhere and not self.hooks.may_look:
                self._reduce(self._gradients.make_complete_ready())

    def reduce_arrived(self) -> None:
        """Call where a module's backward begins or ends. See Note [Ready gradients]."""
        if not self.hooks.may_look:
            self._reduce(self._gradients.make_all_ready())

    def needs_hook_count(self) -> bool:
        """DeepSpeed walks every weight to learn when backward will end, even if autograd is going to tell it."""
        return not self._optimizer._backward_hook_state.post_backward_callback_queued

    def reduce_the_rest(self) -> None:
        """Closes the backward's phase. DeepSpeed's epilogue calls this once for each dtype."""
        if self._gradients.are_all_sent:
            return
        self.partition.restore()
        self._phases.expect_gradients()
        self._reduce(self._gradients.make_all_ready())
        self._coordinator.close()
        self.hooks.unforeseen.clear()
        self._gradients.are_all_sent = True
        if (stream := self._optimizer.reduce_and_partition_stream) is not None:
            # On that stream DeepSpeed now zeroes the partitions that got no gradient, and that may be all of them.
            stream.wait_stream(current_stream())

    def end_backward(self) -> None:
        self._in_flight.drain()
        self._gradients.end_backward()

    def _reduce(self, ready: list[int]) -> None:
        if ready:
            self._phases.expect_gradients()
            self._coordinator.reduce(ready)
