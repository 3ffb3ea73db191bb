"""Counts what a job sends, where DeepSpeed and the fixes hand it to torch.distributed."""

import contextlib
import dataclasses
from unittest import mock

import deepspeed.comm
import torch
from simulator.collectives import COALESCED, COALESCED_REDUCTION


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
