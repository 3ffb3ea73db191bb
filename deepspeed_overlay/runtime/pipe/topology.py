"""Seam in DeepSpeed's ``runtime/pipe/topology.py``: reuse process groups."""

import sys
from collections.abc import Iterable
from typing import Any

from deepspeed import comm
from deepspeed.runtime.pipe import topology

from ...fixes.lifetime.reused_groups import reused_group
from ...seams import FREE


class ReusingComm:
    """Stands in for ``deepspeed.comm`` in one module, and reuses the process groups that it makes."""

    def new_group(self, ranks: Iterable[int]) -> Any:
        caller = sys._getframe(1)  # from outside, only the calling line tells what a group is for
        return reused_group((caller.f_code, caller.f_lineno), ranks)

    def __getattr__(self, name: str) -> Any:
        return getattr(comm, name)


FREE.replace(topology, "dist", ReusingComm())
