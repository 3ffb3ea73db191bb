"""Sets of moments, as sorted intervals that don't touch."""

from dataclasses import dataclass
from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]


@dataclass(frozen=True)
class Intervals:
    """A set of moments."""

    starts: Array
    ends: Array

    @classmethod
    def union(cls, starts: Any, ends: Any) -> "Intervals":
        starts, ends = np.asarray(starts, dtype=float), np.asarray(ends, dtype=float)
        if not len(starts):
            return cls(starts, ends)
        order = np.argsort(starts, kind="stable")
        starts, reach = starts[order], np.maximum.accumulate(ends[order])
        opens = np.append(True, starts[1:] > reach[:-1])
        return cls(starts[opens], reach[np.append(opens[1:], True)])

    @property
    def length(self) -> float:
        return float((self.ends - self.starts).sum())

    def covered(self, starts: Array, ends: Array) -> Array:
        """How much of each of these spans lies in the set."""
        if not len(self.starts):
            return np.zeros(len(starts))
        edges = np.column_stack([self.starts, self.ends]).ravel()
        through = np.cumsum(self.ends - self.starts)
        so_far = np.column_stack([np.append(0, through[:-1]), through]).ravel()
        return np.asarray(np.interp(ends, edges, so_far) - np.interp(starts, edges, so_far))

    def contains(self, moments: Array) -> Array:
        if not len(self.starts):
            return np.zeros(len(moments), dtype=bool)
        index = np.searchsorted(self.starts, moments, side="right") - 1
        return np.asarray((index >= 0) & (moments <= self.ends[index]))

    def __and__(self, other: "Intervals") -> "Intervals":
        return self._where(other, True)

    def __sub__(self, other: "Intervals") -> "Intervals":
        return self._where(other, False)

    def _where(self, other: "Intervals", in_other: bool) -> "Intervals":
        edges = np.unique(np.concatenate([self.starts, self.ends, other.starts, other.ends]))
        middles = (edges[:-1] + edges[1:]) / 2
        kept = self.contains(middles) & (other.contains(middles) == in_other)
        return Intervals.union(edges[:-1][kept], edges[1:][kept])
