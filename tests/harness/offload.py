"""Trains with DeepSpeedCPUAdam, on stock and with the offloaded update, and compares all that the ranks then hold."""

import contextlib
import copy

import deepspeed
import torch
from deepspeed import utils
from deepspeed.accelerator import get_accelerator
from deepspeed.ops.adam import DeepSpeedCPUAdam
from simulator import simulate
from torch.utils._pytree import tree_map_only

from .cpu_adam import small_pieces
from .models import Stack
from .training import batches, local_weights, make_config, on_stock
from .variants import BF16, FP16, FP32_SUMS, OFFLOAD, UNEVEN

PATHS = {
    "zero1": (1, {}),
    "zero2": (2, {}),
    "zero3": (3, {"sub_group_size": 3000}),
    "zero3_weights": (3, {"offload_param": OFFLOAD}),
}
CLIPPED = {**BF16, "gradient_clipping": 0.1}
# Name -> (the config's top level, Adam's arguments, the model's)
JOBS = {
    "clipped": (CLIPPED, {"weight_decay": 0.1}, UNEVEN),
    "one_group": ({**BF16, "gradient_accumulation_steps": 1}, {"groups": 1, "betas": (0.8, 0.95)}, {}),
    "fp16_overflow": ({**FP16, "gradient_clipping": 1.0}, {"adamw_mode": False, "weight_decay": 0.1}, {}),
    "fp32": ({"gradient_clipping": 0.1}, {"bias_correction": False}, UNEVEN),
    "fp32_sums": ({**CLIPPED, **FP32_SUMS}, {}, {}),
    "unused": ({**CLIPPED, "gradient_accumulation_steps": 3}, {}, {"frozen": [1], "skipped": [3]}),
}


def config_for(path, top_level=CLIPPED, offload=OFFLOAD):
    stage, zero = PATHS[path]
    return make_config(stage, {"offload_optimizer": offload, **zero}, **top_level)


def build(config, model=None, groups=2, **adam):
    torch.manual_seed(0)
    module = Stack(**(model or {}))
    params = [param for param in module.parameters() if param.requires_grad]
    split = [{"params": params[::2]}, {"params": params[1::2], "lr": 0.02}]
    optimizer = DeepSpeedCPUAdam(split if groups == 2 else params, lr=0.01, **adam)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    return deepspeed.initialize(
        model=module, optimizer=optimizer, lr_scheduler=schedule, config=copy.deepcopy(config)
    )[0]


def run(engine, steps, before_step=lambda engine: None, after_step=lambda engine: None):
    """Returns the losses, whatever the two functions return, and all that this rank holds at the end."""
    seen = []
    for batch in batches(steps * engine.gradient_accumulation_steps(), engine.get_data_types()[0]):
        seen.append(loss := engine(batch))
        engine.backward(loss)
        if engine.optimizer.offloaded_update is None:  # stock's gradients may still be on their way to the host
            get_accelerator().synchronize()
        if is_last := engine.is_gradient_accumulation_boundary():
            seen.append(before_step(engine))
        engine.step()
        seen.append(after_step(engine) if is_last else None)
    state = [{"master": master, **moments} for master, moments in engine.basic_optimizer.state.items()]
    assert state and all(own["exp_avg"].any() for own in state)
    if engine.zero_optimization_stage() == 3:  # older releases leave the padding uninitialised
        params = [param for param in engine.module.parameters() if param.requires_grad]
        state = [[own["step"] for own in state], [full_state(param) for param in params]]
    return seen, state, local_weights(engine)


def full_state(param):
    moments = [utils.safe_get_full_optimizer_state(param, name) for name in ("exp_avg", "exp_avg_sq")]
    return [utils.safe_get_full_fp32_param(param), *moments]


@contextlib.contextmanager
def with_a_device():
    """A simulated one where there is no GPU, on which some work is done when the host asks and some isn't."""
    is_real = get_accelerator().device_name() == "cuda"
    with contextlib.nullcontext() if is_real else simulate(query=1), small_pieces() as on_the_device:
        yield on_the_device


def as_on_stock(config, job, device_helps=True, **options):
    """`job` is given a function that builds an engine."""

    def outcome(config, has_update):
        def make():
            engines.callback((engine := build(config, **options)).destroy)
            assert (engine.optimizer.offloaded_update is not None) == has_update
            return engine

        with contextlib.ExitStack() as engines:
            return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), job(make))

    expected = outcome(on_stock(config, overlap_comm=False), has_update=False)
    with with_a_device() as on_the_device:
        actual = outcome(config, has_update=True)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert on_the_device.called == device_helps


def unseen_gradients(engine):
    """The master partitions' gradients, in a way that doesn't count as the script's use of them."""
    with torch._C.DisableTorchFunctionSubclass():
        return [master.grad.data for master in engine.basic_optimizer.state]


def weight_of(engine):
    return engine.module.blocks[2].up.weight


def halves_the_state(engine):
    master, exp_avg, _ = state = full_state(weight_of(engine))
    utils.safe_set_full_fp32_param(weight_of(engine), master / 2)
    utils.safe_set_full_optimizer_state(weight_of(engine), exp_avg / 2, "exp_avg")
    return state
