"""Trains a model for a few steps, and compares the outcomes of two such runs."""

import contextlib
import copy
from typing import NamedTuple

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator

from . import subject  # noqa: F401 (puts the fixes in force where no .pth file did)
from .models import WIDTH, Stack

LAYER = WIDTH * WIDTH
SMALL_MODEL = {"stage3_max_reuse_distance": 10**9}
"""With DeepSpeed's default, ZeRO-3 leaves any of the tests' models gathered from forward until backward."""
STOCK = {"reduce_ring": False, "event_release": False, "free_on_delete": False}


class Run(NamedTuple):
    """What this rank holds: its losses, its partition of each step's gradients, and its final weights."""

    losses: torch.Tensor
    gradients: torch.Tensor
    weights: torch.Tensor


def make_config(stage, zero=None, overlay=None, **top_level):
    """Sizes are scaled to `Stack`: a bucket holds two weights, and prefetch and reuse cover part of the model."""
    return {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": 2,
        "steps_per_print": 1000,  # older releases' pipelines need it
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "timers": {"throughput": {"enabled": False}},  # its device-wide syncs would hide races
        "zero_optimization": {
            "stage": stage,
            "overlap_comm": True,
            "reduce_bucket_size": 2 * LAYER + 4 * WIDTH,
            "stage3_prefetch_bucket_size": LAYER,
            "stage3_param_persistence_threshold": 0,
            "stage3_max_reuse_distance": 3 * LAYER,
            **(zero or {}),
        },
        "zero_overlay": overlay or {},
        **top_level,
    }


def on_stock(config, **zero):
    return {**config, "zero_overlay": STOCK, "zero_optimization": {**config["zero_optimization"], **zero}}


@contextlib.contextmanager
def engine_for(config, model=None):
    """`model` is a function that builds one, or the arguments of a `Stack`."""
    torch.manual_seed(0)
    module = model() if callable(model) else Stack(**(model or {}))
    trainable = [param for param in module.parameters() if param.requires_grad]
    groups = module.parameter_groups() if hasattr(module, "parameter_groups") else trainable
    optimizer = None if "optimizer" in config else torch.optim.SGD(groups, lr=0.1, momentum=0.5)
    engine, *_ = deepspeed.initialize(
        model=module, model_parameters=trainable, optimizer=optimizer, config=copy.deepcopy(config)
    )
    try:
        yield engine
    finally:
        engine.destroy()


def batches(count, dtype=torch.float32, rank=None):
    """All on the device beforehand: a copy from the host would wait for the stream."""
    generator = torch.Generator().manual_seed(deepspeed.comm.get_rank() if rank is None else rank)
    return torch.randn(count, 4, WIDTH, generator=generator).to(get_accelerator().current_device_name(), dtype)


def fixes_of(engine):
    optimizer = engine.optimizer
    coordinator = getattr(getattr(optimizer, "parameter_offload", optimizer), "param_coordinator", None)
    holders = {"reducer": optimizer, "module_hooks": coordinator}
    return {name for name, holder in holders.items() if getattr(holder, name, None)}


def forward_backward(engine, batch):
    loss = engine(batch)
    engine.backward(loss)
    return loss


def train(config, model=None, steps=2, micro_step=forward_backward, expect_fix=None):
    """Four micro-batches by default: ZeRO-3 has its trace, and so a plan, from the third."""
    with engine_for(config, model) as engine:
        if expect_fix is not None:
            assert bool(fixes_of(engine)) == expect_fix, f"fixes in force: {fixes_of(engine)}"
        losses, gradients = [], []
        for batch in batches(steps * engine.gradient_accumulation_steps(), engine.get_data_types()[0]):
            losses.append(micro_step(engine, batch).detach())
            if engine.is_gradient_accumulation_boundary():
                gradients.append(_flat(_gradient_partition(engine.optimizer)))
            engine.step()
        return Run(_flat(losses).cpu(), _flat(gradients).cpu(), local_weights(engine))


def local_weights(engine):
    device = get_accelerator().current_device_name()
    return _flat(_own_part(param).to(device) for param in engine.module.parameters()).cpu()


def _own_part(param):
    """Without the padding, which older releases leave uninitialised."""
    if not hasattr(param, "ds_tensor"):
        return param
    return param.ds_tensor[
        : max(0, param.ds_numel - deepspeed.comm.get_rank(param.ds_process_group) * len(param.ds_tensor))
    ]


def _gradient_partition(optimizer):
    if getattr(optimizer, "cpu_offload", False):
        get_accelerator().synchronize()
        return [group.grad for group in optimizer.single_partition_of_fp32_groups]
    if getattr(optimizer, "offload_optimizer", False):
        return [group.grad for group in optimizer.fp32_partitioned_groups_flat]
    return [gradient for group in optimizer.averaged_gradients.values() for gradient in group]


def _flat(tensors):
    return torch.cat([tensor.detach().reshape(-1).float() for tensor in tensors])


def assert_same(actual, expected):
    """Bit for bit on two ranks. On more, the order of a sum depends on an element's place in its collective."""
    rtol, atol = (0, 0) if deepspeed.comm.get_world_size() <= 2 else (1e-4, 1e-6)
    assert expected.gradients.nan_to_num().any() or deepspeed.comm.get_rank() > 0, "the reference learned nothing"
    assert expected.weights.isfinite().all()
    torch.testing.assert_close(actual._asdict(), expected._asdict(), rtol=rtol, atol=atol, equal_nan=True)


def on_any_rank(condition):
    votes = torch.tensor([int(condition)], device=get_accelerator().current_device_name())
    deepspeed.comm.all_reduce(votes)
    return bool(votes.item())
