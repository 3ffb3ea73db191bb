# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Lets each pipeline engine take over the process groups of the one before.

A group has threads, sockets and device buffers. Destroying it is a collective act, which ranks that collect their
garbage at different times can't do, so groups are kept and used again.
"""

import weakref
from collections.abc import Hashable, Iterable
from typing import Any

from deepspeed import comm as dist

from ..common.c10d import group_or_world
from ..common.rank_check import every_rank_has_the_fixes, sign_in
from ..common.settings import switched_off

_groups_by_world: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


def reused_group(purpose: Hashable, ranks: Iterable[int]) -> Any:
    """As ``new_group``. Groups for different purposes stay apart."""
    if switched_off():
        return dist.new_group(ranks=ranks)
    key = (purpose, tuple(ranks))
    groups = _groups_by_world.setdefault(group_or_world(), {})
    sign_in()
    if key not in groups or not every_rank_has_the_fixes():  # a rank without them makes a new group each time
        groups[key] = dist.new_group(ranks=list(key[1]))
    return groups[key]
