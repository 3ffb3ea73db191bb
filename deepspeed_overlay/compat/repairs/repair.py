"""Describes a repair, so that activation, ``ds_overlay status`` and the log can treat them all alike."""

import dataclasses
from collections.abc import Mapping

from deepspeed import comm as dist

from ...fixes.common.settings import BLOCK
from ...seams import Seams
from ..footing import Member, members_of


@dataclasses.dataclass
class Repair:
    """A fault of some releases of DeepSpeed, and the functions that its repair stands on."""

    name: str
    fault: str  # a clause that says what stock does
    footing: Mapping[str, str]  # by file, in the notation of footing.py
    first: str = "0"
    last: str | None = None  # None if the newest release has the fault
    stops_the_job: bool = False  # with an error, in place of a mend
    _is_logged: bool = False

    @property
    def seams(self) -> Seams:
        return Seams((self.name,), self.first, self.last)

    @property
    def members(self) -> list[Member]:
        return members_of(self.footing)

    def log_effect(self, only_here: bool = False) -> None:
        """Prints once, on rank 0. Pass ``only_here`` where the fault may hit this rank and spare rank 0."""
        if not self._is_logged and (only_here or dist.get_rank() == 0):
            self._is_logged = True
            print(f"[Rank {dist.get_rank()}] {BLOCK}: the repair {self.name} has taken effect. On stock, {self.fault}")
