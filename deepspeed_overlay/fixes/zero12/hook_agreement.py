# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Decides how a ZeRO-1/2 backward leaves its gradients in place for the script's hooks, which one rank alone may have.

Note [Hooks on some ranks]
    Each backward begins with an all-reduce of which ranks have hooks. A rank with hooks waits for the result, and
    usually no other rank does.

    - If all ranks have waited, and any has hooks, they all reduce stock's buckets, on demand.
      See Note [Gradients that hooks can see].
    - Otherwise a rank with hooks sends the planned buckets like the others, only later. That changes no collective.

    Ranks without hooks wait too if the previous backward had hooks, or if any backward has had collectives of its own.
    A bucket that one rank sent later could fall on the other side of such a collective.
"""

from ..common.rank_sync import PendingMax
from .bucket_sender import BucketSender


class HookAgreement:
    """This rank's part in the all-reduce of Note [Hooks on some ranks]."""

    def __init__(self, sender: BucketSender) -> None:
        self._sender = sender
        self._latest: PendingMax | None = None

    def reduces_on_demand(self, has_hooks: bool, backward_communicates: bool) -> bool:
        """Every rank asks this once in a backward, before it sends a gradient, and all get the same answer."""
        found_hooks_last_time = self._latest is not None and self._latest.result()[0]
        all_wait = found_hooks_last_time or backward_communicates
        self._latest = self._sender.start_max([has_hooks, not has_hooks])
        if not (all_wait or has_hooks):
            return False
        some_have_hooks, some_have_none = self._latest.result()
        return bool(some_have_hooks and (all_wait or not some_have_none))
