"""A process group that plays all the peers, so that one GPU can run rank 0 of many at full model size.

A collective occupies its stream and the link, and then fills its output. As in NCCL under torch 2.8 and later, a
blocking call runs on the caller's stream, and an asynchronous one runs on the group's own and holds its tensors until
``wait()``. Calls that are coalesced count as one. NCCL's buffers are not modelled.

The peers are taken to hold what this rank holds, and a reduction leaves the numbers as they are. Where this rank has
nothing to copy, it receives noise the size of fresh weights.
"""

import functools
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from .links import FACTORS, RANKS_OF_A_NODE, Group
from .network import Call, network

Tensors = Sequence[torch.Tensor]

_BOOKKEEPING_NUMEL = 64  # so few numbers are norms, flags or counts


def _is_payload(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and tensor.numel() > _BOOKKEEPING_NUMEL


def _carries_gradients(tensors: Tensors, opts: Any) -> bool:
    operation = getattr(opts, "reduceOp", None)
    seeks_extreme = any(operation == extreme for extreme in (dist.ReduceOp.MAX, dist.ReduceOp.MIN))
    return not seeks_extreme and any(map(_is_payload, tensors))


def _nbytes(tensors: Tensors) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def _is_even(tensors: Tensors) -> bool:
    return len({tensor.numel() for tensor in tensors}) == 1


def _label(name: str, tensors: Tensors, ranks: int) -> dict[str, Any]:
    """What torch's profiler says of an NCCL kernel."""
    label = {"Collective name": name, "Group size": ranks}
    if not tensors:
        return label
    return label | {"In msg nelems": tensors[0].numel(), "dtype": tensors[0].type().split(".")[-1][: -len("Tensor")]}


@functools.cache
def _noise(device: torch.device) -> torch.Tensor:
    noise = torch.randn(2**20 + 8, generator=torch.Generator().manual_seed(0), device="cpu")
    return (0.02 * noise).to(torch.bfloat16).to(device)


def _receive(output: torch.Tensor, like: torch.Tensor | None) -> None:
    """Repeats or cuts ``like`` to fit. Writes go through ``data``, since a real collective bumps no version."""
    if like is not None and like.data_ptr() == output.data_ptr():
        return
    if like is not None and like.shape == output.shape:
        output.data.copy_(like.data)
        return
    flat = output.data.view(-1)
    pattern = like.data.reshape(-1) if like is not None and like.numel() else _noise(output.device)
    repeats, rest = divmod(len(flat), len(pattern))
    if repeats:
        flat[: len(flat) - rest].view(repeats, -1).copy_(pattern)
    if rest:
        flat[-rest:].copy_(pattern[:rest])


class _Work(dist.Work):
    def __init__(self) -> None:
        super().__init__()
        self.done: torch.cuda.Event | None = None
        self.tensors: Tensors = ()

    def is_completed(self) -> bool:
        return self.done is None or self.done.query()

    def wait(self, timeout: Any = None) -> bool:
        if self.done is not None:
            self.done.wait()
        self.tensors = ()
        return True


class EmulatedPeers(dist.ProcessGroup):
    """``opts`` is optional throughout, because torch leaves it out of some coalesced calls."""

    def __init__(self, store: Any, rank: int, size: int, timeout: Any) -> None:
        super().__init__(rank, size)
        self._ranks = size
        self._factors = {kind: factor(size) for kind, factor in FACTORS.items()}
        self._stream = torch.cuda.Stream() if torch.cuda.is_available() else None
        self._coalesced: list[_Work] | None = None

    def getBackendName(self) -> str:
        return "emulated"

    @property
    def group_name(self) -> Any:
        return dist.distributed_c10d._world.pg_names[self]

    @functools.cached_property
    def _nodes(self) -> list[int]:
        """Of each member. torch records a group's ranks only once it has made the group."""
        members = dist.distributed_c10d._world.pg_group_ranks.get(self, range(self._ranks))
        return [rank // RANKS_OF_A_NODE for rank in members]

    @functools.cached_property
    def _group(self) -> Group:
        return Group(self._ranks, len(set(self._nodes)))

    def _run(
        self,
        name: str,
        opts: Any,
        tensors: Tensors,
        link_bytes: float,
        fill: Callable[[], Any] = tuple,
        group: Group | None = None,
    ) -> _Work:
        """The first of ``tensors`` is the message. It is priced as on ``group``, if that is given."""
        late = network.owed > 0 and self._reduces(name) and _carries_gradients(tensors, opts)
        is_payload = any(map(_is_payload, tensors))
        call = Call(link_bytes, group or self._group, name == "allreduce", not self._coalesced, is_payload)
        ms, multiprocessors = network.charge(call, late), network.link.multiprocessors(call.group, call.is_all_reduce)
        if ms and network.labels is not None:
            network.labels.append(_label(name, tensors, self._ranks))
        work = _Work()
        if self._stream is None:
            fill()
        elif getattr(opts, "asyncOp", True):
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                network.occupy(ms, multiprocessors)
                fill()
            work.done, work.tensors = self._stream.record_event(), tensors
        else:
            network.occupy(ms, multiprocessors)
            fill()
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work

    def _start_coalescing(self, device: Any) -> None:
        self._coalesced = []

    def _end_coalescing(self, device: Any) -> _Work:
        whole = _Work()
        for work in self._coalesced or ():
            if work.done is not None:
                whole.done, whole.tensors = work.done, (*whole.tensors, *work.tensors)
        self._coalesced = None
        return whole

    def allreduce(self, tensors: Tensors, opts: Any = None) -> _Work:
        return self._run("allreduce", opts, tuple(tensors), self._factors["all_reduce"] * _nbytes(tensors))

    def reduce(self, tensors: Tensors, opts: Any = None) -> _Work:
        return self._run("reduce", opts, tuple(tensors), self._factors["reduce"] * _nbytes(tensors))

    def broadcast(self, tensors: Tensors, opts: Any = None) -> _Work:
        def fill() -> None:
            if getattr(opts, "rootRank", 0) and _is_payload(tensors[0]) and tensors[0].is_contiguous():
                _receive(tensors[0], None)

        return self._run("broadcast", opts, tuple(tensors), self._factors["broadcast"] * _nbytes(tensors), fill)

    def reduce_scatter_tensor_coalesced(self, outputs: Tensors, sources: Tensors, opts: Any = None) -> _Work:
        def fill() -> None:
            for output, source in zip(outputs, sources, strict=True):
                if output.data_ptr() != source.data_ptr():
                    output.data.view(-1).copy_(source.data.view(self._ranks, -1)[0])

        link_bytes = self._factors["reduce_scatter"] * _nbytes(sources)
        return self._run("reduce_scatter", opts, (*sources, *outputs), link_bytes, fill)

    def _reduce_scatter_base(self, output: torch.Tensor, source: torch.Tensor, opts: Any = None) -> _Work:
        return self.reduce_scatter_tensor_coalesced((output,), (source,), opts)

    def reduce_scatter(self, outputs: Tensors, sources: Sequence[Tensors], opts: Any = None) -> _Work:
        """NCCL reduces uneven parts one by one."""
        parts = sources[0]
        link_bytes = self._factors["reduce_scatter" if _is_even(parts) else "reduce"] * _nbytes(parts)
        return self._run(
            "reduce_scatter", opts, (*parts, *outputs), link_bytes, lambda: _receive(outputs[0], parts[0])
        )

    def allgather_into_tensor_coalesced(self, outputs: Tensors, sources: Tensors, opts: Any = None) -> _Work:
        def fill() -> None:
            for output, source in zip(outputs, sources, strict=True):
                rows = output.data.view(self._ranks, -1)
                (rows[1:] if output.data_ptr() == source.data_ptr() else rows).copy_(source.data.view(-1))

        link_bytes = self._factors["all_gather"] * _nbytes(outputs)
        return self._run("all_gather", opts, (*sources, *outputs), link_bytes, fill)

    def _allgather_base(self, output: torch.Tensor, source: torch.Tensor, opts: Any = None) -> _Work:
        return self.allgather_into_tensor_coalesced((output,), (source,), opts)

    def allgather(self, outputs: Sequence[Tensors], sources: Tensors, opts: Any = None) -> _Work:
        """NCCL broadcasts uneven parts one by one."""
        parts = outputs[0]

        def fill() -> None:
            for part in parts:
                _receive(part, sources[0])

        link_bytes = self._factors["all_gather" if _is_even(parts) else "broadcast"] * _nbytes(parts)
        return self._run("all_gather", opts, (*sources, *parts), link_bytes, fill)

    def alltoall_base(
        self, output: torch.Tensor, source: torch.Tensor, output_sizes: Any, source_sizes: Any, opts: Any = None
    ) -> _Work:
        link_bytes = max(self._bytes_of_peers(output, output_sizes), self._bytes_of_peers(source, source_sizes))
        group = self._as_pairs(output_sizes, source_sizes)
        return self._run("all_to_all", opts, (source, output), link_bytes, lambda: _receive(output, source), group)

    def alltoall(self, outputs: Tensors, sources: Tensors, opts: Any = None) -> _Work:
        def fill() -> None:
            for output, source in zip(outputs, sources, strict=True):
                _receive(output, source)

        link_bytes = max(_nbytes(outputs[1:]), _nbytes(sources[1:]))
        return self._run("all_to_all", opts, (*sources, *outputs), link_bytes, fill, self._as_pairs(None))

    def send(self, tensors: Tensors, peer: int, tag: int) -> _Work:
        group = self._as_pairs([rank == peer for rank in range(self._ranks)])
        return self._run("send", None, tuple(tensors), _nbytes(tensors), group=group)

    def recv(self, tensors: Tensors, peer: int, tag: int) -> _Work:
        """It runs beside a send, in the link's other direction."""
        return _Work()

    def _as_pairs(self, *sizes_by_peer: Sequence[int] | None) -> Group:
        """An all-to-all has no ring. If any of it leaves the node, all of it gets one rank's share of that link."""
        pairs = (zip(self._nodes, sizes or [1] * self._ranks, strict=True) for sizes in sizes_by_peer)
        leaves_the_node = any(node != self._nodes[0] and size for each in pairs for node, size in each)
        return Group(2, 2) if leaves_the_node else Group(self._ranks, 1)

    def _bytes_of_peers(self, tensor: torch.Tensor, sizes: Sequence[int] | None) -> float:
        sizes = sizes or [1] * self._ranks
        return tensor.nbytes * sum(sizes[1:]) / max(1, sum(sizes))

    def _reduces(self, name: str) -> bool:
        """An all-to-all among all the ranks may stand for a reduction. Among fewer it carries experts' tokens."""
        return "reduce" in name or (name == "all_to_all" and self._ranks == dist.get_world_size())

    def barrier(self, opts: Any = None) -> _Work:
        """As NCCL's does, it also blocks the host."""
        work = self._run("barrier", opts, (), 0)
        if self._stream is not None:
            work.wait()
            torch.cuda.current_stream().synchronize()
        return work

    allreduce_coalesced = allreduce
    all_to_all_single = alltoall_base  # their names from torch 2.13
    all_gather_single = _allgather_base
    all_gather_single_coalesced = allgather_into_tensor_coalesced
    reduce_scatter_single = _reduce_scatter_base
    reduce_scatter_single_coalesced = reduce_scatter_tensor_coalesced


def tell_the_fixes_of_the_nodes() -> None:
    """The peers can't give their hosts' names. Call once DeepSpeed is imported, with the fixes by either route."""
    for name, module in list(sys.modules.items()):
        if name.endswith(".fixes.common.nodes") and dist.get_backend() == "emulated":
            vars(module)["host_of_each_rank"] = lambda _: [r // RANKS_OF_A_NODE for r in range(dist.get_world_size())]


def join_emulated_world(ranks: int = 8) -> None:
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(ranks))
    if torch.cuda.is_available():
        network.connect()
    dist.Backend.register_backend("emulated", EmulatedPeers, devices=["cpu", "cuda"])
    dist.init_process_group("emulated", store=dist.HashStore(), rank=0, world_size=ranks)
