"""Seams in DeepSpeed's ``runtime/pipe``. The logic is in ``reused_groups``."""

from typing import Any

from deepspeed import comm
from deepspeed.runtime.pipe import module, topology

from ..seams import replace_global
from .zero.reused_groups import reused_group


class _Comm:
    new_group = staticmethod(reused_group)

    def __getattr__(self, name: str) -> Any:
        return getattr(comm, name)


replace_global(module, "dist", _Comm())
replace_global(topology, "dist", _Comm())
