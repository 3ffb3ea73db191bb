"""Things that training scripts do around forward and backward: name -> (stages, micro-step, model)."""

import contextlib

import deepspeed
import torch
from torch import nn

from .models import WIDTH, Block, Stack
from .training import forward_backward, make_config

ALL = (1, 2, 3)


def evaluate_first(engine, batch):
    engine.eval()
    with torch.no_grad():
        score = engine(batch)
    engine.train()
    return forward_backward(engine, batch) + score


def generate_first(engine, batch):
    """As `generate()` does: the bare module, several times, on the third micro-batch when a plan exists."""
    with torch.no_grad():
        scores = [engine.module(batch * token) for token in range(3 * (engine.micro_steps == 2))]
    return forward_backward(engine, batch) + sum(scores)


def two_forwards(engine, batch):
    loss = engine(batch) + engine(batch * 2)
    engine.backward(loss)
    return loss


def two_backwards(engine, batch):
    return forward_backward(engine, batch) + forward_backward(engine, batch * 2)


def torch_style_backward(engine, batch):
    loss = engine(batch)
    loss.backward()
    return loss


def coalesced(engine, batch):
    if not engine.is_gradient_accumulation_boundary():
        return forward_backward(engine, batch)
    with engine.coalesce_grad_reduction():
        return two_backwards(engine, batch)


def change_the_order(engine, batch):
    """The third micro-batch leaves its trace while weights that it will never use are on their way."""
    engine.module.skipped = {1, 2} if engine.micro_steps == 2 else set()
    return forward_backward(engine, batch)


def edit_a_prefetched_weight(engine, batch):
    blocks = engine.module.blocks
    weight = blocks[1].up.weight

    def edit(*_):
        with deepspeed.zero.GatheredParameters(weight, modifier_rank=0):
            weight.data.mul_(0.5)

    with blocks[0].down.register_forward_pre_hook(edit):
        return forward_backward(engine, batch)


def read_every_weight(engine, batch):
    loss = forward_backward(engine, batch)
    with deepspeed.zero.GatheredParameters(list(engine.module.parameters())):
        return loss + sum(param.sum() for param in engine.module.parameters())


def empty_the_cache(engine, batch):
    if engine.micro_steps == 3:
        engine(batch)  # ends with backward's first weights prefetched
    engine.empty_partition_cache()
    return forward_backward(engine, batch)


def fail_in_forward(engine, batch):
    def fail(*_):
        raise torch.OutOfMemoryError

    if engine.micro_steps == 2:
        with engine.module.blocks[2].register_forward_pre_hook(fail), contextlib.suppress(torch.OutOfMemoryError):
            engine(batch)
    return forward_backward(engine, batch)


class Borrower(Stack):
    """Uses a child's weight outside that child, as a tied output head does."""

    def forward(self, x):
        return super().forward(x) + (x @ self.blocks[1].up.weight).square().mean()


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base.requires_grad_(False)
        self.a, self.b = nn.Linear(WIDTH, 3, bias=False), nn.Linear(3, WIDTH, bias=False)

    def forward(self, x):
        return self.base(x) + self.b(self.a(x))


def lora():
    model = Stack(checkpointing="non_reentrant")
    for block in model.blocks:
        block.up, block.down = Adapted(block.up), Adapted(block.down)
    return model


class Shift(nn.Module):
    """The gradient of its weight shares memory with a gradient that backward has yet to read."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4 * WIDTH))

    def forward(self, x):
        return x + self.weight.view_as(x)


def aliased_gradients():
    model = Stack(hidden=(1, 1, 1), bias=False)
    model.blocks.insert(2, Shift())
    return model


def hook_the_gradients(engine, batch):
    """Hooks registered after DeepSpeed's own."""

    def halve(param):
        param.grad.mul_(0.5)

    with contextlib.ExitStack() as hooks:
        for param in engine.module.parameters():
            hooks.enter_context(param.register_post_accumulate_grad_hook(halve))
        return forward_backward(engine, batch)


def interrupt_forward(engine, batch):
    def interrupt(*_):
        raise KeyboardInterrupt

    layer = engine.module.blocks[2].up
    if engine.micro_steps == 2:
        with layer.register_forward_pre_hook(interrupt), contextlib.suppress(KeyboardInterrupt):
            engine(batch)
    loss = forward_backward(engine, batch)
    with deepspeed.zero.GatheredParameters(layer.weight, modifier_rank=0):
        return loss + layer.weight.sum()


class Recursive(Stack):
    def forward(self, x, again=True):
        return super().forward(x) + (self(2 * x, again=False) if again else 0)


class Routed(nn.Module):
    """Each rank applies its two weights in another order."""

    def __init__(self, between=None):
        super().__init__()
        self.a, self.b = (nn.Parameter(torch.randn(WIDTH, WIDTH) / WIDTH) for _ in range(2))
        self.between = between or nn.Identity()

    def forward(self, x):
        first, second = (self.a, self.b) if getattr(self, "rank", deepspeed.comm.get_rank()) % 2 else (self.b, self.a)
        return x + self.between(torch.tanh(x @ first)) @ second


class Masked(nn.Linear):
    def forward(self, x):
        self.weight.data[::2] = 0
        return x @ self.weight.t()


class Fused(Block):
    """Has no weights of its own, and never calls the layers that do."""

    def forward(self, x):
        return x + nn.functional.linear(torch.tanh(nn.functional.linear(x, self.up.weight)), self.down.weight)


def fused(hidden=WIDTH, blocks=4):
    model = Stack(hidden=())
    model.blocks.extend(Fused(hidden, bias=False) for _ in range(blocks))
    return model


def with_block(block):
    def build():
        model = Stack(hidden=(WIDTH, WIDTH))
        model.blocks.insert(1, block())
        return model

    return build


def tied_into_a_leaf():
    model = Stack(hidden=(WIDTH,) * 3, tied=[2])
    deepspeed.utils.set_z3_leaf_module(model.blocks[2], True)
    return model


def born_sharded():
    with deepspeed.zero.Init(config_dict_or_path=make_config(3), dtype=torch.float32):
        return Stack()


SCENARIOS = {
    "evaluate_first": ((3,), evaluate_first, {}),
    "generate_first": ((3,), generate_first, {}),
    "two_forwards": ((2, 3), two_forwards, {}),
    "two_backwards": ((2, 3), two_backwards, {}),
    "torch_style_backward": (ALL, torch_style_backward, {}),
    "coalesced": (ALL, coalesced, {}),
    "change_the_order": ((2, 3), change_the_order, {}),
    "edit_a_prefetched_weight": ((3,), edit_a_prefetched_weight, {}),
    "read_every_weight": ((3,), read_every_weight, {}),
    "empty_the_cache": ((3,), empty_the_cache, {}),
    "fail_in_forward": ((3,), fail_in_forward, {}),
    "external_weight": ((3,), forward_backward, Borrower),
    "lora": ((2, 3), forward_backward, lora),
    "aliased_gradients": ((2, 3), forward_backward, aliased_gradients),
    "hook_the_gradients": (ALL, hook_the_gradients, {"hidden": (WIDTH, 5 * WIDTH, WIDTH)}),
    "interrupt_forward": ((3,), interrupt_forward, {}),
    "model_calls_itself": ((3,), forward_backward, Recursive),
    "weights_in_another_order": ((3,), forward_backward, with_block(Routed)),
    "weight_masked_in_forward": ((3,), forward_backward, with_block(lambda: Masked(WIDTH, WIDTH, bias=False))),
    "borrowed_weights": ((3,), forward_backward, fused),
    "tied_into_a_leaf": ((3,), forward_backward, tied_into_a_leaf),
    "born_sharded": ((3,), forward_backward, born_sharded),
}
