"""What a collective costs: on a flat link, or on a model of a real machine.

A flat link prices every collective as one ring. NCCL has only a ring for most of them, but its all-reduce also has
NVLS and trees, which a machine's model includes. docs/benchmarks.md has that model's error.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

RANKS_OF_A_NODE = 8

# On n ranks, the bytes on the link for each byte of the whole buffer, as in nccl-tests.
FACTORS = {
    "all_reduce": lambda n: 2 * (n - 1) / n,
    "all_gather": lambda n: (n - 1) / n,
    "reduce_scatter": lambda n: (n - 1) / n,
    "reduce": lambda n: 1.0,
    "broadcast": lambda n: 1.0,
}

_FLAT_HOP_MS = 0.02 / 7
_RING_START_MS = 0.04
_TREE_START_MS, _LEAST_LEVEL_MS, _MOST_LEVEL_MS = 0.07, 0.008, 0.1
_BYTES_OF_A_FULL_LEVEL = 16 * 2**20  # from which a tree's level takes its longest


class Group(NamedTuple):
    """The size of a process group, and the number of nodes that it spans."""

    ranks: int
    nodes: int


@dataclass(frozen=True)
class Link:
    """One ring through all the ranks, wherever they are."""

    gigabytes_per_second: float  # bus bandwidth
    late_ms: float = 0  # added to the first reductions of each backward
    late_reductions: int = 1

    def milliseconds(self, link_bytes: float, group: Group, is_all_reduce: bool) -> float:
        if math.isinf(self.gigabytes_per_second):
            return 0
        return (group.ranks - 1) * _FLAT_HOP_MS + link_bytes / self.gigabytes_per_second / 1e6

    def multiprocessors(self, group: Group, is_all_reduce: bool) -> int:
        """How many SMs a collective holds while it lasts."""
        return 0


@dataclass(frozen=True, kw_only=True)
class Machine(Link):
    """Nodes of eight GPUs. Its bandwidths are a whole node's, which the groups that cross nodes share."""

    ranks: int
    all_reduce_gigabytes_per_second: float | None  # of the whole buffer, by NVLS or a tree
    node: "Machine | None" = None  # that serves a group within one node
    hop_ms: float = 0.01  # the model's weakest constant
    ring_multiprocessors: int = 4
    all_reduce_multiprocessors: int = 4

    def multiprocessors(self, group: Group, is_all_reduce: bool) -> int:
        machine = self.node if group.nodes == 1 and self.node is not None else self
        return machine.all_reduce_multiprocessors if is_all_reduce else machine.ring_multiprocessors

    def milliseconds(self, link_bytes: float, group: Group, is_all_reduce: bool) -> float:
        if group.nodes == 1 and self.node is not None:
            return self.node.milliseconds(link_bytes, group, is_all_reduce)
        share = 1 if group.nodes == 1 else group.ranks / group.nodes / RANKS_OF_A_NODE
        hops = (group.nodes > 1) * (group.ranks - 1) * (2 if is_all_reduce else 1)
        ring = _RING_START_MS + hops * self.hop_ms + link_bytes / (share * self.gigabytes_per_second) / 1e6
        if not is_all_reduce or self.all_reduce_gigabytes_per_second is None:
            return ring
        nbytes = link_bytes / FACTORS["all_reduce"](group.ranks)
        level = _LEAST_LEVEL_MS + (_MOST_LEVEL_MS - _LEAST_LEVEL_MS) * min(1, nbytes / _BYTES_OF_A_FULL_LEVEL)
        transfer = nbytes / (share * self.all_reduce_gigabytes_per_second) / 1e6
        return min(ring, _TREE_START_MS + 2 * math.log2(group.nodes) * level + transfer)


FREE = Link(math.inf)
_NVLINK = Machine(
    360, all_reduce_gigabytes_per_second=275, ranks=8, ring_multiprocessors=24, all_reduce_multiprocessors=16
)
MACHINES = {
    "nvlink": _NVLINK,
    "pcie": Machine(23.5, all_reduce_gigabytes_per_second=None, ranks=8),
    "eth2": Machine(12, all_reduce_gigabytes_per_second=12, ranks=16, node=_NVLINK),
    "eth4": Machine(12, all_reduce_gigabytes_per_second=6, ranks=32, node=_NVLINK),
    "ib8": Machine(
        345,
        all_reduce_gigabytes_per_second=195,
        ranks=64,
        node=_NVLINK,
        ring_multiprocessors=16,
        all_reduce_multiprocessors=16,
    ),
}
