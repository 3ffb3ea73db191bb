# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Closes a race in DeepSpeed's own ZeRO-3 gathers, for the engines that keep them.

Their stream never waits for the stream that computes, so a gather can read a shard before the optimizer has written
it. Only the throughput timer's device-wide sync hides that, and configs can switch the timer off.
"""

from typing import Any

from deepspeed.accelerator import get_accelerator

from ..common.streams import labelled, record_event


@labelled("wait_for_shard_writes")
def wait_for_shard_writes(coordinator: Any) -> None:
    """Order the coordinator's later gathers after all that the current stream has queued."""
    has_streams = not get_accelerator().resolves_data_dependency() and not get_accelerator().is_synchronized_device()
    if coordinator.fences_shard_writes and has_streams:
        coordinator.wait_for_external_allgather_dependencies([record_event(get_accelerator().current_stream())])
