"""A model whose ranks run different modules, and what plain torch makes of all their batches."""

import functools
import random

import deepspeed
import deepspeed.comm as dist
import torch
from deepspeed.accelerator import get_accelerator
from torch import nn
from torch.utils.checkpoint import checkpoint

from .models import WIDTH, Block, Stack
from .training import batches, engine_for, fixes_of


class Borrower(nn.Module):
    """Uses a weight of a module that it never calls."""

    def __init__(self):
        super().__init__()
        self.lender = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x):
        return x + torch.tanh(x @ self.lender.weight)


class Mixture(nn.Module):
    chosen = (0, 1, 2)

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(Block(WIDTH, True) for _ in range(3))

    def forward(self, x):
        return sum((self.experts[index](x) for index in self.chosen), x) / 2


class Routed(Stack):
    """Runs the blocks that `route` lists. The last but one borrows a weight, and the last is a mixture."""

    def __init__(self, hidden=(WIDTH, WIDTH, 7, 3 * WIDTH), **options):
        super().__init__(hidden, **options)
        self.blocks.extend([Borrower(), Mixture()])
        self.route = range(len(self.blocks))

    def follow(self, route, coin):
        self.route, self.blocks[-1].chosen = route, [index for index in range(3) if coin.random() < 0.6]

    def forward(self, x):
        x = x.clone().requires_grad_()  # so that there is a backward even with no block
        for index in self.route:
            block = self.blocks[index]
            if self.checkpointing and torch.is_grad_enabled():
                block = functools.partial(checkpoint, block, use_reentrant=self.checkpointing == "reentrant")
            with self._stream_of(index, x):
                x = block(x)
        with self._stream_of(None, x):
            return x.float().square().mean()


EVERY_BLOCK = list(range(6))


def coin_of(rank, micro_batch):
    return random.Random(100 * micro_batch + rank)


def some_blocks(rank, micro_batch):
    coin = coin_of(rank, micro_batch)
    return [index for index in EVERY_BLOCK if coin.random() < 0.6]


def whole_weights(model):
    params = list(model.parameters())
    with deepspeed.zero.GatheredParameters(params):
        return torch.cat([param.detach().reshape(-1).float() for param in params]).cpu()


def plain_step(engine, batch):
    engine.backward(engine(batch))


def trained(config, build, route, micro_batches, micro_step=plain_step):
    with engine_for({**config, "gradient_clipping": 0}, build) as engine:
        assert fixes_of(engine)
        for micro_batch, batch in enumerate(batches(micro_batches)):
            engine.module.follow(route(dist.get_rank(), micro_batch), coin_of(dist.get_rank(), micro_batch))
            micro_step(engine, batch)
            engine.step()
        return whole_weights(engine.module)


def in_plain_torch(config, build, route, micro_batches):
    """As under ZeRO, a weight that nobody used has a gradient of zeros."""
    torch.manual_seed(0)
    model, ranks = build().to(get_accelerator().current_device_name()), dist.get_world_size()
    params, accumulation = [p for p in model.parameters() if p.requires_grad], config["gradient_accumulation_steps"]
    optimizer = torch.optim.SGD(params, lr=0.1, momentum=0.5)
    data = [batches(micro_batches, rank=rank) for rank in range(ranks)]
    for micro_batch in range(micro_batches):
        for param in params if micro_batch % accumulation == 0 else ():
            param.grad = torch.zeros_like(param)
        for rank in range(ranks):
            model.follow(route(rank, micro_batch), coin_of(rank, micro_batch))
            (model(data[rank][micro_batch]) / ranks / accumulation).backward()
        if (micro_batch + 1) % accumulation == 0:
            optimizer.step()
    return whole_weights(model)
