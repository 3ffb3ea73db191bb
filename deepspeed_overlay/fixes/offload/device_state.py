# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Keeps the start of each offloaded partition's fp32 state on the device, as far as a ``memory_budget`` has room.

The device then updates those weights without fetching their state or sending it back.

Note [Stale state on the host]
    Adam's tensors stay on the host, and are stale where the device has their numbers. So they and DeepSpeed's views of
    them are given a class that sends the numbers back before any use, such as a checkpoint or ``safe_get_*``. For the
    few of torch's calls that ignore the class, they are also given data that raises an error. If the script holds a
    view of its own, the partition stays on the host.
"""

import math
import os
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from deepspeed.accelerator import get_accelerator

from ..common import torch_private
from ..common.engine_log import announce
from ..guards.operations import name_of_operation
from .device_sums import DeviceSums

MOMENTS = ("exp_avg", "exp_avg_sq")
BYTES_PER_WEIGHT = 12  # the master weight and its two moments

_MOST_USES_IN_A_ROW = 3  # a script that uses the state after every step would pay more than the device saves
_UNSEEN_READ = (
    "memory_budget keeps this optimizer state on the device, and it can't be sent back from inside this call. "
    "Pass `tensor.detach()` in its place."
)

_partitions: dict[int, "KeptPartition"] = {}  # by the id of each stale tensor


class _Stale(torch.Tensor):
    """The class of a host tensor whose numbers are on the device. See Note [Stale state on the host]."""

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if name_of_operation(func) not in ("grad", "dtype", "device", "__hash__"):
            for operand in torch_private.leaves_of((args, kwargs)):
                if (partition := _partitions.get(id(operand))) is not None:
                    partition.give_to_the_script()
        with torch_private.without_subclasses():
            return func(*args, **(kwargs or {}))


class KeptPartition:
    """The master weights and moments of one partition, of which the first chunks are on the device."""

    def __init__(self, state: Sequence[torch.Tensor], views: Iterable[torch.Tensor], chunk_numel: int) -> None:
        self.state = state  # Adam's own tensors
        self.on_host = [tensor.data for tensor in state]  # their memory
        self.chunks: list[torch.Tensor] = []  # each has a row for each of those tensors
        self.was_used = False  # by the script
        self._chunk_numel = chunk_numel
        self._hidden = [*zip(state, self.on_host, strict=True), *((view, view.data) for view in views)]
        with torch.inference_mode(False):
            unreadable = torch_private.unreadable_tensor(torch.float32, torch.device("cpu"), _UNSEEN_READ)
        for tensor, _ in self._hidden:
            tensor.data, tensor.__class__, _partitions[id(tensor)] = unreadable, _Stale, self

    def resize(self, count: int) -> None:
        """The host waits for these copies. A count of 0 is final, and makes the host's tensors plain again."""
        while len(self.chunks) > count:
            for on_host, on_device in zip(self._host_rows(len(self.chunks) - 1), self.chunks[-1], strict=True):
                on_host.copy_(on_device)
            self.chunks.pop()
        while len(self.chunks) < count:
            device = get_accelerator().current_device_name()
            chunk = torch.empty(len(self.state), self._chunk_numel, dtype=torch.float32, device=device)
            for on_host, on_device in zip(self._host_rows(len(self.chunks)), chunk, strict=True):
                on_device.copy_(on_host)
            self.chunks.append(chunk)
        if not count:
            for tensor, data in self._hidden:
                tensor.__class__ = torch.Tensor
                tensor.data = data
                del _partitions[id(tensor)]
            self._hidden, self.on_host = [], []

    def give_to_the_script(self) -> None:
        self.was_used = True
        self.resize(0)

    def _host_rows(self, index: int) -> list[torch.Tensor]:
        return [tensor[index * self._chunk_numel : (index + 1) * self._chunk_numel] for tensor in self.on_host]


class DeviceState:
    """The part of one offloaded optimizer's state that is on the device. Its gradient sums come first."""

    def __init__(
        self, adam: Any, views: Callable[[], Iterable[torch.Tensor]], chunk_numel: int, sums: DeviceSums
    ) -> None:
        """``views`` lists DeepSpeed's views of the state."""
        self.update_seconds = 0.0  # of all updates so far
        self._adam, self._views, self._chunk_numel, self._sums = adam, views, chunk_numel, sums
        self._chunk_bytes = BYTES_PER_WEIGHT * chunk_numel
        self._most_chunks: dict[Any, int] = {}  # by master partition
        self._kept: dict[Any, KeptPartition] = {}  # by master partition. An emptied one stays until the step ends.
        self._uses_in_a_row = self._most_held_bytes = 0
        self._has_given_up = False
        # The script may keep Adam, and read the state through it.
        weakref.finalize(self, _send_back, self._kept, os.getpid()).atexit = False

    def check_partition(self, master: Any) -> KeptPartition | None:
        """None if all of it is on the host. It is sent there if the script has replaced a moment, as a load does."""
        if (partition := self._kept.get(master)) is None:
            return None
        if list(map(id, partition.state)) != list(map(id, self._state_of(master))):
            partition.resize(0)
        return partition if partition.chunks else None

    def note_update(self, master: Any, chunks_for_the_device: int, seconds: float) -> None:
        self._most_chunks[master] = chunks_for_the_device
        self.update_seconds += seconds

    def wanted_bytes(self) -> int:
        nbytes = self._sums.wanted_bytes() + sum(self._most_chunks.values()) * self._chunk_bytes
        return 0 if self._has_given_up else nbytes

    def could_keep_more(self) -> bool:
        can_keep = (master in self._kept or self._views_of(master) is not None for master in self._most_chunks)
        return self.wanted_bytes() > self.held_bytes() and any(can_keep)

    def held_bytes(self) -> int:
        chunks = sum(len(partition.chunks) for partition in self._kept.values())
        return self._sums.held_bytes() + chunks * self._chunk_bytes

    def read_and_reset_peak(self) -> int:
        most, self._most_held_bytes = self._most_held_bytes, self.held_bytes()
        return most

    def shrink(self, nbytes: int) -> None:
        for partition in reversed(self._kept.values()):
            excess_chunks = max(0, math.ceil((self.held_bytes() - nbytes) / self._chunk_bytes))
            partition.resize(max(0, len(partition.chunks) - excess_chunks))
        self._sums.shrink(nbytes)

    def release(self) -> None:
        """As ``shrink(0)``, for the script's sake. So it counts as one of the script's uses of the state."""
        for partition in self._kept.values():
            partition.give_to_the_script()
        self._sums.shrink(0)

    def grow(self, nbytes: int) -> None:
        """Call once after each step."""
        was_used = any(partition.was_used for partition in self._kept.values())
        self._uses_in_a_row = self._uses_in_a_row + 1 if was_used else 0
        for master in [master for master in self._kept if self.check_partition(master) is None]:
            del self._kept[master]
        if self._uses_in_a_row == _MOST_USES_IN_A_ROW:
            self._give_up("the script has needed it back after every step")
        try:
            self._sums.grow(min(nbytes, self.wanted_bytes()) - self.held_bytes() + self._sums.held_bytes())
            self._add_chunks(min(nbytes, self.wanted_bytes()))
        except torch_private.OutOfMemoryError:
            self._give_up("the device has less memory free than the budget")
        self._most_held_bytes = max(self._most_held_bytes, self.held_bytes())

    def _add_chunks(self, nbytes: int) -> None:
        for master, most in self._most_chunks.items():
            partition = self._kept.get(master)
            held = len(partition.chunks) if partition else 0
            if (count := min(most, held + (nbytes - self.held_bytes()) // self._chunk_bytes)) <= held:
                continue
            if partition is None and (views := self._views_of(master)) is not None:
                partition = self._kept[master] = KeptPartition(self._state_of(master), views, self._chunk_numel)
            if partition is not None:
                get_accelerator().empty_cache()  # or the chunks would split the blocks that activations reuse
                partition.resize(count)

    def _give_up(self, reason: str) -> None:
        announce(f"memory_budget leaves the optimizer's state on the host from now on, because {reason}")
        self._has_given_up = True
        self.shrink(0)

    def _views_of(self, master: Any) -> list[torch.Tensor] | None:
        """None unless they are all that share the state's memory. See Note [Stale state on the host]."""
        state, views = self._state_of(master), []
        if not all(type(tensor) is torch.Tensor for tensor in state):
            return None
        plain = [view for view in self._views() if type(view) is torch.Tensor]
        for tensor in state:
            own = [view for view in plain if view.untyped_storage() is tensor.untyped_storage()]
            if torch_private.count_views(tensor) != len(own):
                return None
            views += own
        return views

    def _state_of(self, master: Any) -> list[Any]:
        return [master, *map(self._adam.state.get(master, {}).get, MOMENTS)]


def _send_back(kept: dict[Any, KeptPartition], process_id: int) -> None:
    """A forked data loader may collect an engine too, and has neither the device nor the pinned memory."""
    for partition in kept.values() if os.getpid() == process_id else ():
        partition.resize(0)
