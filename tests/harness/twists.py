"""What scripts do between and inside passes, beyond plain training: name -> (stages, twist).

A twist is a context manager around one micro-batch's forward and backward. It gets the engine, the batch, and a list
for the numbers that it reads. Each must give stock's result whenever it begins, and whichever others run beside it.
"""

import contextlib

import deepspeed.comm as dist
import torch
from deepspeed.utils import safe_get_full_fp32_param, safe_set_full_fp32_param

from .training import forward_backward


def _clip(engine):
    for param in engine.module.blocks[1:].parameters():
        if param.grad is not None:
            param.grad.clamp_(-1e-3, 1e-3)


def _log(engine, seen):
    seen.extend(param.grad.norm() for param in engine.module.blocks[1:].parameters() if param.grad is not None)


def _first(engine):
    return engine.module.blocks[0]


@contextlib.contextmanager
def module_hook_clips(engine, batch, seen):
    with _first(engine).down.register_full_backward_hook(lambda *_: _clip(engine)):
        yield


@contextlib.contextmanager
def weight_hook_logs(engine, batch, seen):
    with _first(engine).up.weight.register_hook(lambda _: _log(engine, seen)):
        yield


@contextlib.contextmanager
def activation_hook_clips(engine, batch, seen):
    def plant(module, args, output):
        if output.requires_grad:
            output.register_hook(lambda _: _clip(engine))

    with _first(engine).register_forward_hook(plant):
        yield


@contextlib.contextmanager
def evaluation(engine, batch, seen):
    with torch.no_grad():
        seen.extend(engine(batch * scale) for scale in (1, 2))
    yield


@contextlib.contextmanager
def inference_mode(engine, batch, seen):
    with torch.inference_mode():
        seen.append(engine(batch).item())
    if engine.optimizer.parameter_offload.param_coordinator.module_hooks is None:
        engine.empty_partition_cache()  # stock can't train with what it has kept
    yield


@contextlib.contextmanager
def master_weight_set(engine, batch, seen):
    """After releasing the copies, which stock would go on using."""
    engine.empty_partition_cache()
    weight = _first(engine).down.weight
    safe_set_full_fp32_param(weight, safe_get_full_fp32_param(weight) * 0.9)
    yield


@contextlib.contextmanager
def weight_read_before_backward(engine, batch, seen):
    """It is empty on stock too, until stock has its trace."""

    def read(*_):
        if torch.is_grad_enabled():
            seen.append(weight.data.norm())

    weight = _first(engine).up.weight
    with engine.register_forward_hook(read):
        yield


TWISTS = {
    "module_hook_clips": ((1, 2, 3), module_hook_clips),
    "weight_hook_logs": ((1, 2, 3), weight_hook_logs),
    "activation_hook_clips": ((1, 2, 3), activation_hook_clips),
    "evaluation": ((1, 2, 3), evaluation),
    "inference_mode": ((3,), inference_mode),
    "master_weight_set": ((1, 2, 3), master_weight_set),
    "weight_read_before_backward": ((3,), weight_read_before_backward),
}


def twisted(twists, only_on_rank=None):
    """A micro-step for `train`. `twists` maps names to the micro-batches in which they run."""

    def micro_step(engine, batch):
        seen = []
        with contextlib.ExitStack() as stack:
            for name, when in twists.items():
                if engine.micro_steps in when and only_on_rank in (None, dist.get_rank()):
                    stack.enter_context(TWISTS[name][1](engine, batch, seen))
            loss = forward_backward(engine, batch)
        return loss.detach() + sum(seen)

    return micro_step
