"""Counts what a job sends, where DeepSpeed and the fixes hand it to torch.distributed."""

import contextlib
import dataclasses
from unittest import mock

import deepspeed.comm
import torch
from simulator.collectives import COALESCED, COALESCED_REDUCTION

from .subject import mechanism


@dataclasses.dataclass
class Traffic:
    """For each launch, the elements of each whole tensor in it."""

    gathers: list = dataclasses.field(default_factory=list)
    reductions: list = dataclasses.field(default_factory=list)
    metadata: int = 0  # all-reduces of integers
    waited_for_later: int = 0  # those of them that were asynchronous, as ZeRO-3's at the boundaries of phases are

    @property
    def gathered(self):
        return sum(map(sum, self.gathers))

    @property
    def reduced(self):
        return sum(map(sum, self.reductions))


@contextlib.contextmanager
def traffic():
    """Yields a function that returns the `Traffic` since its last call. Enter it inside `simulate()`."""
    backend, group, latest = deepspeed.comm.comm.cdb, torch.distributed.ProcessGroup, [Traffic()]

    def gather(*outputs):
        latest[0].gathers.append([output.numel() for output in outputs])

    def reduce(*sources):
        latest[0].reductions.append([source.numel() for source in sources])

    def all_reduce(tensor, op=None, group=None, async_op=False):
        if not tensor.is_floating_point():
            latest[0].metadata += 1
            latest[0].waited_for_later += async_op
        elif tensor.numel() > 1:  # else it is a norm, or a verdict on overflow
            reduce(tensor)

    spies = {
        (backend, "all_gather_function"): lambda output_tensor, *_, **__: gather(output_tensor),
        (backend, "reduce_scatter_function"): lambda output, input, *_, **__: reduce(input),
        (backend, "reduce"): lambda tensor, **_: reduce(tensor),
        (backend, "all_reduce"): all_reduce,
        (group, COALESCED): lambda _, outputs, *__: gather(*outputs),
        (group, COALESCED_REDUCTION): lambda _, __, sources, *___: reduce(*sources),
    }

    def watched(real, spy):
        def call(*args, **kwargs):
            spy(*args, **kwargs)
            return real(*args, **kwargs)

        return call

    def since_last_call():
        result, latest[0] = latest[0], Traffic()
        return result

    with contextlib.ExitStack() as stack:
        for (owner, name), spy in spies.items():
            stack.enter_context(mock.patch.object(owner, name, watched(getattr(owner, name), spy)))
        yield since_last_call


@contextlib.contextmanager
def coalesced(kind, before=lambda: None):
    """Yields a list of the number of tensors in each "all_gather" or "reduce_scatter" that was given several."""
    flat, counts = mechanism("common.collectives").FLAT, []
    real = getattr(flat, kind)

    def call(outputs, sources, group):
        if len(outputs) > 1:
            before()
            counts.append(len(outputs))
        real(outputs, sources, group)

    with mock.patch.object(flat, kind, call):
        yield counts


@contextlib.contextmanager
def bytes_leaving_a_node(ranks_in_a_node):
    """Yields a function that returns the bytes of weights and gradients that NCCL would send out of the mean node."""
    backend, total = deepspeed.comm.comm.cdb, [0.0]

    def watched(name, bytes_of):
        real = getattr(backend, name)

        def call(*args, **kwargs):
            ranks = torch.distributed.get_process_group_ranks(kwargs.get("group") or torch.distributed.group.WORLD)
            tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)]
            if (nodes := len({rank // ranks_in_a_node for rank in ranks})) > 1:
                total[0] += (
                    bytes_of(tensors, len(ranks)) * nodes / len(ranks)
                )  # one rank of a node sends for its group
            return real(*args, **kwargs)

        return mock.patch.object(backend, name, call)

    def ring(tensors, ranks):
        return max(tensor.nbytes for tensor in tensors) * (ranks - 1) / ranks

    def mean_over_nodes():
        summed = torch.tensor(total, device=deepspeed.get_accelerator().current_device_name())
        deepspeed.comm.all_reduce(summed)
        return summed.item() * ranks_in_a_node / deepspeed.comm.get_world_size()

    with (
        watched("all_gather_function", ring),
        watched("reduce_scatter_function", ring),
        watched("reduce", lambda tensors, _: tensors[0].nbytes),
        watched(
            "all_to_all_single",
            lambda tensors, ranks: tensors[1].nbytes if tensors[1].dim() == 1 else ring(tensors, ranks),
        ),
    ):
        yield mean_over_nodes
