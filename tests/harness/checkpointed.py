"""A model with checkpointed blocks, for the tests of a `memory_budget`."""

import functools
import gc
from collections import Counter

import deepspeed
import deepspeed.comm as dist
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from .models import WIDTH
from .subject import mechanism
from .training import LAYER, make_config

BLOCKS, STEPS, ROOMY = 4, 6, "1000GB"
CHECKPOINTS = {
    "non_reentrant": functools.partial(checkpoint, use_reentrant=False),
    "reentrant": functools.partial(checkpoint, use_reentrant=True),
    "deepspeed": lambda *args: deepspeed.checkpointing.checkpoint(*args),
    "deepspeed_non_reentrant": lambda *args: deepspeed.checkpointing.non_reentrant_checkpoint(*args),
    "other_dropout": functools.partial(checkpoint, use_reentrant=False, preserve_rng_state=False),
    "selective": functools.partial(
        checkpoint,
        use_reentrant=False,
        context_fn=lambda: torch.utils.checkpoint.create_selective_checkpoint_contexts([torch.ops.aten.addmm.default]),
    ),
    "with_a_collective": lambda block, x: checkpoint(lambda x: block(Communicating()(x)), x, use_reentrant=False),
}
RUNS, USES = Counter(), ("activations", "weights")


class Block(nn.Module):
    """Its input has three uses, so the order of a sum shows."""

    def __init__(self, extra):
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.extra = extra()

    def forward(self, x):
        RUNS["recomputed"] += mechanism("common.torch_private").in_backward()
        hidden = nn.functional.dropout(self.extra(self.gate(x).sigmoid() * self.up(x)), 0.2)
        return (x + self.down(hidden)).tanh()


class Model(nn.Module):
    def __init__(self, kind="non_reentrant", extra=nn.Identity, vocabulary=WIDTH, after=lambda x: x):
        super().__init__()
        self.entry, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, vocabulary)
        self.blocks = nn.ModuleList(Block(extra) for _ in range(BLOCKS))
        self.checkpoint, self.after = CHECKPOINTS[kind], after

    def forward(self, x):
        x = self.entry(x)
        for block in self.blocks:
            x = self.checkpoint(block, x)
        return self.head(self.after(x)).float().log_softmax(-1)[..., 0].mean()


class Communicating(nn.Module):
    def forward(self, x):
        dist.all_reduce(total := x.detach().mean().view(1))
        return x - total


def config_for(stage, budget=None, zero=None, **top_level):
    gc.collect()  # an earlier engine's peak would count
    zero = {"stage3_prefetch_bucket_size": 4 * LAYER, **(zero or {})}
    overlay = {} if budget is None else {"memory_budget": budget}
    return make_config(stage, zero, overlay, **{"gradient_accumulation_steps": 1} | top_level)
