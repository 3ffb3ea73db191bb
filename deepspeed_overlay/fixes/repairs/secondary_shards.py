# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Drops hpZ's secondary shards where DeepSpeed itself would leave them different from the primary ones.

A weight with no secondary shard is gathered from the primary shards, and gets a new secondary one when it is released.
"""

from collections.abc import Iterable
from typing import Any


def drop_secondary_shards(params: Iterable[Any]) -> bool:
    """Every rank calls this with the same weights. Returns whether any had a secondary shard."""
    stale = [param for param in params if getattr(param, "ds_secondary_tensor", None) is not None]
    for param in stale:
        param.ds_secondary_tensor = None
    return bool(stale)


def lacking_secondary_shards(params: Iterable[Any]) -> list[Any]:
    """Releasing these weights cuts secondary shards from the gathered copies, with any edits that those hold."""
    return [param for param in params if param.ds_secondary_tensor is None]
