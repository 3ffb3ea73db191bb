# SPDX-License-Identifier: Apache-2.0
"""The accelerator's streams and events, whose classes are known only at run time."""

from typing import Any

from deepspeed.accelerator import get_accelerator

Stream = Any
Event = Any

# Below this much per rank a collective is mostly latency, so smaller tensors share one.
BATCH_BYTES_PER_RANK = 4 * 2**20


def record_event(stream: Stream) -> Event:
    """An event that passes once the work queued on ``stream`` so far has run."""
    event = get_accelerator().Event()
    event.record(stream)
    return event
