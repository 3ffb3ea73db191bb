"""Blocks whose tensors have many uses, so that the order in which autograd sums their gradients shows in the bits."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from .models import WIDTH, Stack

BLOCKS = 3
CHECKPOINTING = [
    (None, None),
    *((kind, None) for kind in ("reentrant", "non_reentrant")),
    (None, "reentrant"),
    (None, "non_reentrant"),
]


class Adapted(nn.Module):
    """Uses its input twice, and looks at a child's weight, as PEFT's layers do."""

    def __init__(self):
        super().__init__()
        self.base = nn.Linear(WIDTH, WIDTH, bias=False)
        self.a, self.b = nn.Linear(WIDTH, 2, bias=False), nn.Linear(2, WIDTH)
        self.dropout = nn.Identity()

    def forward(self, x):
        return self.base(x) + self.b(self.a(self.dropout(x.to(self.a.weight.dtype))))


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(WIDTH))

    def forward(self, x):
        return self.weight * (x * x.square().mean(-1, keepdim=True).add(1e-6).rsqrt())


class Mixer(nn.Module):
    """Its tensors have three or more uses, so that the grouping of their sums shows in the bits."""

    def __init__(self, checkpointing=None):
        super().__init__()
        self.norm, self.q, self.k, self.v, self.rare = Norm(), Adapted(), Adapted(), Adapted(), nn.Linear(WIDTH, WIDTH)
        self.checkpointing, self.takes_the_rare_way, self.inside = checkpointing, False, lambda block: None

    def mix(self, x):
        self.normed = normed = self.norm(x)
        self.inside(self)
        self.mixed = mixed = torch.tanh(self.q(normed) * self.k(normed)) + self.v(normed)
        return x + (self.rare(mixed) if self.takes_the_rare_way else mixed)

    def forward(self, x):
        if self.checkpointing is None:
            return self.mix(x)
        return checkpoint(self.mix, x, use_reentrant=self.checkpointing == "reentrant")


def mixers(inside=None, around=None):
    def build():
        model = Stack(hidden=(), checkpointing=around)
        model.blocks.extend([nn.Linear(WIDTH, WIDTH), *(Mixer(inside) for _ in range(BLOCKS))])
        return model

    return build
