"""Small models that can run on several streams, and stall at the points where races open."""

import contextlib
import functools
import itertools

import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
from deepspeed.utils import set_z3_leaf_modules
from torch import nn
from torch.utils.checkpoint import checkpoint

WIDTH = 32


def stall(milliseconds):
    """Hold up the current stream. The simulator needs no delays to see a race."""
    if milliseconds and get_accelerator().device_name() == "cuda":
        torch.cuda._sleep(int(milliseconds * 1.5e6))


class Projection(nn.Linear):
    """A linear layer whose kernel starts late, and that saves a view of its weight if asked to."""

    stall_ms = 0
    saves_view = False

    def forward(self, x):
        stall(self.stall_ms)
        if self.saves_view:
            return x @ self.weight.t() if self.bias is None else x @ self.weight.t() + self.bias
        return super().forward(x)


class Block(nn.Module):
    def __init__(self, hidden, bias, plain=True):
        super().__init__()
        self.up = (nn.Linear if plain else Projection)(WIDTH, hidden, bias)  # the hooks treat nn.Linear apart
        self.down = Projection(hidden, WIDTH, bias)

    def forward(self, x):
        return x + self.down(torch.tanh(self.up(x)))


class Stack(nn.Module):
    """Residual blocks of the given hidden sizes. Returns the loss.

    With `streams`, the blocks take turns on that many side streams, so their gradients have several producers.
    `frozen`, `skipped`, `leaves` and `tied` list blocks: a tied one shares the weights of the first.
    """

    def __init__(
        self,
        hidden=(WIDTH,) * 6,
        bias=True,
        streams=0,
        checkpointing=None,
        frozen=(),
        skipped=(),
        leaves=(),
        tied=(),
        saves_view=False,
        forward_stall_ms=0,
        hook_stall_ms=0,
    ):
        super().__init__()
        self.blocks = nn.ModuleList(Block(size, bias, not (saves_view or forward_stall_ms)) for size in hidden)
        self.skipped = set(skipped)
        self.checkpointing = checkpointing
        has_streams = not get_accelerator().is_synchronized_device()
        self.streams = [get_accelerator().Stream() for _ in range(streams * has_streams)]
        for index in tied:
            self.blocks[index].up.weight = self.blocks[0].up.weight
        for index in leaves:
            set_z3_leaf_modules(self.blocks[index], [Block])
        for index in frozen:
            self.blocks[index].requires_grad_(False)
        for module in self.modules():
            if isinstance(module, Projection):
                module.stall_ms, module.saves_view = forward_stall_ms, saves_view
        if hook_stall_ms:  # between a gradient's computation and its copy into the bucket
            for block in self.blocks[1::2]:
                block.up.weight.register_post_accumulate_grad_hook(lambda _: stall(hook_stall_ms))
            if self.streams and get_accelerator().device_name() == "cuda":
                self._bind_hooks_to_streams()

    def _bind_hooks_to_streams(self):
        """A weight's hooks run on the stream that made its node. Some releases make them all at the start, on one."""
        self.to(get_accelerator().current_device_name())
        self._nodes = []
        for block, stream in zip(self.blocks, itertools.cycle(self.streams)):
            with get_accelerator().stream(stream):
                self._nodes += [torch.autograd.graph.get_gradient_edge(param).node for param in block.parameters()]

    def forward(self, x):
        if self.checkpointing == "reentrant":
            x = x.detach().requires_grad_()
        for index, block in enumerate(self.blocks):
            if index in self.skipped:
                continue
            if self.checkpointing:
                block = functools.partial(checkpoint, block, use_reentrant=self.checkpointing == "reentrant")
            with self._stream_of(index, x):
                x = block(x)
        with self._stream_of(None, x):
            return x.float().square().mean()

    @contextlib.contextmanager
    def _stream_of(self, index, x):
        if not self.streams:
            yield
            return
        main = get_accelerator().current_stream()
        stream = main if index is None else self.streams[index % len(self.streams)]
        stream.wait_stream(main)
        x.record_stream(stream)
        with get_accelerator().stream(stream):
            yield
        main.wait_stream(stream)


class Experts(Stack):
    def __init__(self, layers=1):
        super().__init__(hidden=(WIDTH,) * 3)
        self.moes = nn.ModuleList(MoE(WIDTH, Block(WIDTH, True), 4, ep_size=2, use_rts=False) for _ in range(layers))
        self.entry = Block(WIDTH, True)

    def forward(self, x):
        x = self.entry(x)
        for moe in self.moes:
            x = moe(x)[0]
        return super().forward(x)

    def parameter_groups(self):
        return split_params_into_different_moe_groups_for_optimizer({"params": list(self.parameters()), "name": "all"})
