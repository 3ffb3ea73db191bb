"""Scripts that do something between two micro-batches, where ZeRO-3 with a budget has held reductions back."""

import contextlib
import gc
from unittest import mock

import deepspeed.comm as dist
import torch
from deepspeed.utils import safe_get_full_grad, safe_get_local_grad, safe_set_local_grad

from .faults import race_prone
from .models import WIDTH, Stack
from .subject import mechanism
from .training import assert_same, forward_backward, make_config, train

CONFIG = make_config(3, {"reduce_bucket_size": WIDTH * WIDTH})
LATE = 4  # the first micro-batch of the first step that has a budget to spend


@contextlib.contextmanager
def holding_back():
    """As if no earlier test had compiled, or had left an engine. Yields a list that grows with each launch held."""

    def hold_back(self, launch):
        if holds := real(self, launch):
            held.append(launch)
        return holds

    gc.collect()
    tail, held = mechanism("event_release.tail").Tail, []
    real = tail.hold_back
    with (
        mock.patch.object(tail, "hold_back", hold_back),
        mock.patch.object(torch._dynamo.convert_frame, "FRAME_COUNTER", 0),
    ):
        yield held


def roomy(config=CONFIG):
    return {**config, "zero_overlay": {**config["zero_overlay"], "memory_budget": "100GB"}}


def assert_as_when_lean(micro_step, config=CONFIG, model=None, steps=3, holds=True):
    with race_prone(), holding_back() as held:
        run = train(roomy(config), model, steps, micro_step, expect_fix=True)
    assert bool(held) == holds
    assert_same(run, train(config, model, steps, micro_step))


def then(action, since=LATE):
    """What `action` returns is added to the loss."""

    def micro_step(engine, batch):
        loss = forward_backward(engine, batch).detach()
        in_a_step = engine.micro_steps >= since and not engine.is_gradient_accumulation_boundary()
        seen = action(engine, batch) if in_a_step else None
        return loss if seen is None else loss + seen

    return micro_step


def last_reduced(engine):
    return engine.module.blocks[0].up.weight


def read_whole(engine, _):
    return safe_get_full_grad(last_reduced(engine)).sum()


def read_own_part(engine, _):
    return safe_get_local_grad(last_reduced(engine)).sum()


def read_on_one_rank(engine, batch):
    return None if dist.get_rank() else read_own_part(engine, batch)


def read_the_optimizers_list(engine, _):
    return torch.cat(engine.optimizer.averaged_gradients[0]).sum()


def read_a_copy_of_the_list(engine, _):
    return torch.cat(engine.optimizer.averaged_gradients.copy()[0]).sum()


def write(engine, _):
    safe_set_local_grad(last_reduced(engine), torch.ones_like(last_reduced(engine).ds_tensor))


def evaluate(engine, batch):
    with torch.inference_mode():
        return engine(batch).item()


def call_a_part_on_one_rank(engine, batch):
    if dist.get_rank():
        with torch.no_grad():
            engine.module.blocks[2](batch)


def second_backward(engine, batch):
    first, second = engine(batch), engine(2 * batch)
    engine.backward(first)
    engine.backward(second)


def step_early(engine, _):
    engine.set_gradient_accumulation_boundary(True)


class Shifted(Stack):
    """The gradient of its shift is a view of its input's."""

    def __init__(self):
        super().__init__()
        self.shift = torch.nn.Parameter(torch.zeros(4 * WIDTH))

    def forward(self, x):
        return super().forward(x + self.shift.view(4, WIDTH))


def changing_the_inputs_gradient(engine, batch):
    gradients, batch = [], batch.clone().requires_grad_()
    shifted = batch * 1
    shifted.register_hook(gradients.append)
    loss = forward_backward(engine, shifted)
    gradients[0].zero_()
    return loss
