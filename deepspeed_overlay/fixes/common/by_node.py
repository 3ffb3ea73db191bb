# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""All-gathers and reduce-scatters in two steps, so that each byte crosses the link between nodes once.

A ring through all ranks carries nearly the whole tensor into and out of every node. Here a node receives only the
other nodes' shards, and sends only the other nodes' parts of its own sum. On two nodes that is half as much.

Note [One stream for all communicators]
    NCCL can deadlock if ranks start the calls of two communicators in different orders. So an engine that sends by
    node makes its all-gathers, its reductions and its metadata all-reduces on one stream, or after that stream's work.
"""

from collections.abc import Callable
from typing import Any

import torch
from deepspeed import comm as dist
from deepspeed.accelerator import get_accelerator

from .c10d import size_of
from .collectives import FLAT, Collectives, can_coalesce, has_reduce_scatter


class ByNode(Collectives):
    """This rank's two process groups, in a world whose nodes each have the same number of consecutive ranks."""

    def __init__(self, ranks_in_a_node: int) -> None:
        """Every rank makes every group, as torch requires."""
        world = range(dist.get_world_size())
        self.ranks_in_a_node, self.nodes = ranks_in_a_node, len(world) // ranks_in_a_node
        self.node, self.local_rank = divmod(int(dist.get_rank()), ranks_in_a_node)
        within = [dist.new_group(list(world[first : first + ranks_in_a_node])) for first in world[::ranks_in_a_node]]
        across = [dist.new_group(list(world[first::ranks_in_a_node])) for first in range(ranks_in_a_node)]
        self.within = within[self.node]
        self.across = across[self.local_rank]  # one rank of each node
        for group in (self.within, self.across):
            _connect(group)

    def serves(self, group: Any) -> bool:
        """A smaller group, such as hpZ's or that of an expert's copies, keeps its one ring."""
        return size_of(group) == self.nodes * self.ranks_in_a_node

    def all_gather(self, outputs: list[torch.Tensor], shards: list[torch.Tensor], group: Any) -> None:
        """It needs no memory but the outputs. A shard may lie in its output."""
        if not self.serves(group):
            FLAT.all_gather(outputs, shards, group)
            return
        ranks = size_of(group)
        tables = [output.data.view(ranks, len(output) // ranks) for output in outputs]  # with a row for each rank
        # The shards from the other nodes arrive in the first rows, and then move to the rows of their ranks.
        own_rows = [table[self.node].copy_(shard.data) for table, shard in zip(tables, shards, strict=True)]
        FLAT.all_gather([table[: self.nodes].view(-1) for table in tables], own_rows, self.across)
        node_rows, sources = [], []
        for table in tables:
            for node in reversed(range(self.nodes)):
                rows = table[node * self.ranks_in_a_node :][: self.ranks_in_a_node]
                node_rows.append(rows.view(-1))
                sources.append(rows[self.local_rank].copy_(table[node]))
        self._within_the_node(FLAT.all_gather, node_rows, sources)

    def reduce_scatter(self, outputs: list[torch.Tensor], sources: list[torch.Tensor], group: Any) -> None:
        if not self.serves(group):
            FLAT.reduce_scatter(outputs, sources, group)
            return
        node_sums = [output.new_empty(self.nodes, len(output)) for output in outputs]
        received = None if has_reduce_scatter(self.across) else list(map(torch.empty_like, node_sums))
        parts = [part for source in sources for part in source.view(self.nodes, len(source) // self.nodes)]
        self._within_the_node(FLAT.reduce_scatter, [row for table in node_sums for row in table], parts)
        if received is None:
            FLAT.reduce_scatter(outputs, [table.view(-1) for table in node_sums], self.across)
            return
        for output, own, of_each_node in zip(outputs, node_sums, received, strict=True):
            dist.all_to_all_single(of_each_node, own, group=self.across)
            torch.sum(of_each_node, 0, out=output)

    def _within_the_node(
        self, collective: Callable[..., None], outputs: list[torch.Tensor], sources: list[torch.Tensor]
    ) -> None:
        if can_coalesce(outputs[0].device):
            collective(outputs, sources, self.within)
        else:
            for output, source in zip(outputs, sources, strict=True):
                collective([output], [source], self.within)


def _connect(group: Any) -> None:
    """NCCL allocates at a group's first calls. In the middle of a pass it might find all memory in torch's cache."""
    device = torch.device(get_accelerator().current_device_name())
    count = 2 if can_coalesce(device) else 1
    wholes, parts = (list(torch.zeros(count, 4 * ranks, device=device)) for ranks in (size_of(group), 1))
    FLAT.all_gather(wholes, parts, group)
    FLAT.reduce_scatter(parts, wholes, group)
    if size_of(group) == 2:  # ZeRO-1/2 exchanges its gradients so
        dist.all_to_all_single(torch.empty_like(wholes[0]), wholes[0], group=group)
