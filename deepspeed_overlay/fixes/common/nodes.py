# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Finds the nodes of a job, and chooses whether its collectives go by node.

The choice changes the order of sums, and so their last bits. ``"auto"`` therefore goes by a ratio that common clusters
are far from. A node's own links are 1 to 4 times as fast as those that leave it if it has at least two InfiniBand
ports or no NVLink. With NVLink and one port, or with Ethernet, they are 8 to 300 times as fast.
"""

import itertools
import socket
import time
import weakref
import zlib
from dataclasses import dataclass
from typing import Any

import torch
from deepspeed import comm as dist
from deepspeed.accelerator import get_accelerator

from .by_node import ByNode
from .c10d import group_or_world, pass_on, size_of
from .engine_log import report
from .rank_check import check_ranks_agree, state_terms
from .rank_sync import RankSync
from .settings import BLOCK

_FEWEST_RANKS = 4  # two nodes of two
_SLOWER_BY = 5
_PROBE_BYTES = (2 * 2**20, 16 * 2**20, 128 * 2**20)  # tried in turn, until a message takes long enough to time
_LONG_ENOUGH_MICROSECONDS = 20_000
_ROUNDS = 3


@dataclass
class _Findings:
    """What the first engine of a process has found out and made. Later engines use it, and so choose alike."""

    slowdown: float | None = None
    by_node: ByNode | None = None


_findings: weakref.WeakKeyDictionary[Any, _Findings] = weakref.WeakKeyDictionary()  # by default process group


def choose_collectives(engine: Any, group: Any, doubt: str | None = None) -> ByNode | None:
    """None stands for flat collectives. It asks the other ranks, so the engine must have stated all of its terms.

    ``doubt`` is a reason for ``"auto"`` to stay flat, which is the same on every rank.
    """
    setting = engine._config.zero_overlay.collectives
    state_terms(engine, "its collectives", collectives=setting)
    if size_of(group) < _FEWEST_RANKS and setting != "by_node":
        return None
    check_ranks_agree(engine)
    by_node, reason = _choose(setting, group, doubt)
    report(engine, f"sends {'by node' if by_node else 'flat collectives'}, because {reason}")
    return by_node


def _choose(setting: str, group: Any, doubt: str | None) -> tuple[ByNode | None, str]:
    reason = f'{BLOCK}.collectives is "{setting}"'
    if setting == "flat":
        return None, reason
    if size_of(group) < dist.get_world_size():  # all ranks would have to make the groups of the others
        return None, "its data-parallel group has only some of the job's ranks"
    ranks = RankSync(group)
    hosts = host_of_each_rank(ranks)
    runs = [len(list(run)) for _, run in itertools.groupby(hosts)]
    if obstacle := _why_not_by_node(runs, nodes=len(set(hosts))):
        return None, obstacle
    findings = _findings.setdefault(group_or_world(), _Findings())
    if setting == "auto":
        if doubt is not None:
            return None, doubt
        if ranks.max([torch.are_deterministic_algorithms_enabled()])[0]:
            return None, "torch's deterministic mode is on, in which the links aren't timed"
        findings.slowdown = findings.slowdown or _measure_slowdown(ranks, runs[0])
        reason = f"data takes {findings.slowdown:.1f} times as long between its {len(runs)} nodes as within one"
        if findings.slowdown < _SLOWER_BY:
            return None, reason
    findings.by_node = findings.by_node or ByNode(runs[0])
    return findings.by_node, reason


def host_of_each_rank(ranks: RankSync) -> list[int]:
    return ranks.of_each_rank(zlib.crc32(socket.gethostname().encode()))


def _why_not_by_node(runs: list[int], nodes: int) -> str | None:
    """``runs`` has the length of each run of consecutive ranks that share a host."""
    obstacles = {
        "all of its ranks are on one node": nodes == 1,
        "the ranks of a node aren't consecutive": len(runs) > nodes,
        "its nodes have different numbers of ranks": len(set(runs)) > 1,
        "each node has one rank": runs[0] == 1,
    }
    return next(filter(obstacles.__getitem__, obstacles), None)


def _measure_slowdown(ranks: RankSync, ranks_in_a_node: int) -> float:
    """Each rank sends a message to the next rank of its node. Then each node sends as much in all to the next node.

    It uses the group that exists, since new communicators would take seconds and device memory.
    """
    rank, world = int(dist.get_rank()), size_of(ranks.group)
    first = rank - rank % ranks_in_a_node
    neighbours = [first + (rank + step) % ranks_in_a_node for step in (1, -1)]
    counterparts = [(rank + step * ranks_in_a_node) % world for step in (1, -1)]
    for nbytes in _PROBE_BYTES:
        within = _microseconds_to_pass(nbytes, neighbours, ranks.group)
        across = _microseconds_to_pass(nbytes // ranks_in_a_node, counterparts, ranks.group)
        within, across = ranks.max([within, across])
        if max(within, across) > _LONG_ENOUGH_MICROSECONDS:
            break
    return across / within


def _microseconds_to_pass(nbytes: int, peers: list[int], group: Any) -> int:
    """Sends to the first of ``peers`` and receives from the second. The best of a few rounds leaves out connecting."""
    sent, received = torch.zeros(2, nbytes, dtype=torch.uint8, device=get_accelerator().current_device_name())
    seconds = []
    for _ in range(_ROUNDS):
        start = time.perf_counter()
        pass_on(sent, received, peers[0], peers[1], group)
        received[0].item()  # the host waits for the message
        seconds.append(time.perf_counter() - start)
    return 1 + int(min(seconds) * 1e6)
