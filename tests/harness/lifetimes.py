"""Builds engines, uses them in each way that has been seen to leak, and drops them."""

import contextlib
import copy
import gc
import time
import weakref

import deepspeed
import torch
from deepspeed.pipe import PipelineModule

from .models import WIDTH, Block, Stack
from .training import batches, forward_backward, make_config

SGD = {"lr": 0.1}


def initialize(config, module=None, trains=True):
    torch.manual_seed(0)
    module = Stack(hidden=(WIDTH,) * 3) if module is None else module
    optimizer = torch.optim.SGD(module.parameters(), **SGD) if trains else None
    return deepspeed.initialize(model=module, optimizer=optimizer, config=copy.deepcopy(config))[0]


def step(engine, count=2):
    for batch in batches(count, engine.get_data_types()[0]):
        loss = forward_backward(engine, batch)
        engine.step()
    return loss


def pipeline(config):
    layers = [Block(WIDTH, True) for _ in range(4)]
    module = PipelineModule(layers, num_stages=2, loss_fn=torch.nn.functional.mse_loss)
    engine = initialize(config, module)
    engine.train_batch(iter([(batch, batch) for batch in batches(2)]))
    return engine


def watch(engine):
    """Returns a function that collects garbage, and names what is still alive."""
    time.sleep(0.1)  # gloo's threads need the GIL to let go of a finished gather's weights, and collecting holds it
    parts = {"engine": engine, "optimizer": engine.optimizer, "module": engine.module}
    parts["weights"] = list(engine.module.parameters())[-1]
    references = {name: weakref.ref(part) for name, part in parts.items()}

    def survivors():
        gc.collect()
        return {name for name, reference in references.items() if reference() is not None}

    return survivors


def _fail(*_):
    raise ZeroDivisionError


def _plant(module, args, output):
    output.register_hook(_fail)


def _raise_in(hook):
    def use(engine, _):
        with engine.module.blocks[1].up.register_forward_hook(hook), contextlib.suppress(ZeroDivisionError):
            step(engine)

    return use


def _gather(engine, _):
    with deepspeed.zero.GatheredParameters(list(engine.module.parameters())):
        engine.module.state_dict()


def _store_the_loss(engine, _):
    engine.module.last_loss = step(engine)


def _leave_work_in_flight(engine, _):
    step(engine, 1)
    engine(batches(1, engine.get_data_types()[0])[0])


USES = {
    "state_dict": lambda engine, _: engine.state_dict(),
    "save_16bit_model": lambda engine, folder: engine.save_16bit_model(folder),
    "save_checkpoint": lambda engine, folder: engine.save_checkpoint(folder),
    "gathered": _gather,
    "forward_raised": _raise_in(_fail),
    "backward_raised": _raise_in(_plant),
    "stored_loss": _store_the_loss,
    "work_in_flight": _leave_work_in_flight,
}

_BF16 = {"bf16": {"enabled": True}}
_OFFLOAD = {"device": "cpu", "pin_memory": True}
_SAVES = {"stage3_gather_16bit_weights_on_model_save": True}
ENGINES = {
    "stage0": make_config(0),
    "stage0_fp16": make_config(0, fp16={"enabled": True}),
    "stage1": make_config(1),
    "stage1_fp32_sums": make_config(1, **_BF16, data_types={"grad_accum_dtype": "fp32"}),
    "stage2": make_config(2, **_BF16),
    "stage2_offload": make_config(2, {"offload_optimizer": _OFFLOAD}, fp16={"enabled": True}),
    "stage3": make_config(3, _SAVES, **_BF16),
    "stage3_offload": make_config(3, {**_SAVES, "offload_optimizer": _OFFLOAD, "offload_param": _OFFLOAD}),
    "stage3_stock_gathers": make_config(3, {**_SAVES, "reduce_scatter": False}),
}
ZERO3 = ["stage3", "stage3_stock_gathers"]


def survivors_after(config, *uses, folder=None):
    engine = initialize(config)
    step(engine)
    for use in uses:
        USES[use](engine, folder)
    survivors = watch(engine)
    del engine
    return survivors()
