"""A small job that DeepSpeed trains on two ranks, and plain torch on both ranks' batches."""

import contextlib
import copy

import deepspeed
import deepspeed.comm as dist
import torch
from deepspeed.accelerator import get_accelerator
from torch import nn

WIDTH = 8
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}


class Net(nn.Module):
    def __init__(self, frozen=False):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.layers[1].requires_grad_(not frozen)

    def forward(self, x, run=lambda layer, x: layer(x), skip=None):
        for number, layer in enumerate(self.layers):
            x = x if number == skip else x + run(layer, x).tanh()
        return x


def device():
    return get_accelerator().current_device_name()


def batch(net, rank, number):
    generator = torch.Generator().manual_seed(100 * number + rank)
    return torch.randn(4, WIDTH, generator=generator).to(device(), next(net.parameters()).dtype)


def square_loss(net, rank, number, **options):
    return net(batch(net, rank, number), **options).float().square().mean()


def sgd(model):
    return torch.optim.SGD([param for param in model.parameters() if param.requires_grad], lr=0.1)


def config_for(stage, accumulation=1, zero=None, **top_level):
    sizes = {"reduce_bucket_size": 2 * WIDTH**2, "stage3_param_persistence_threshold": 0}
    return {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": accumulation,
        "gradient_clipping": 0.0,
        "steps_per_print": 1000,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": {"stage": stage, **sizes, **(zero or {})},
        **top_level,
    }


@contextlib.contextmanager
def engine_of(model, config, optimizer=sgd, **arguments):
    engine = deepspeed.initialize(model=model, optimizer=optimizer(model), config=config, **arguments)[0]
    try:
        yield engine
    finally:
        engine.destroy()


def weights_of(model):
    params = list(model.parameters())
    with deepspeed.zero.GatheredParameters(params):
        return [param.detach().float().clone() for param in params]


class Reference:
    """A copy of a model, trained by plain torch. As in ZeRO, a weight with no gradient is updated with zeros."""

    def __init__(self, model, optimizer=sgd):
        self.model = copy.deepcopy(model).to(device())
        self.optimizer = optimizer(self.model)

    def backward(self, step, loss=square_loss, accumulation=1):
        for number in range(step * accumulation, (step + 1) * accumulation):
            for rank in range(dist.get_world_size()):
                (loss(self.model, rank, number) / accumulation / dist.get_world_size()).backward()

    def update(self, clipping=0.0):
        for param in self.model.parameters():
            if param.requires_grad and param.grad is None:
                param.grad = torch.zeros_like(param)
        nn.utils.clip_grad_norm_(self.model.parameters(), clipping or float("inf"))
        self.optimizer.step()
        self.optimizer.zero_grad()

    def assert_matches(self, model, within=1e-5):
        torch.testing.assert_close(weights_of(model), weights_of(self.model), rtol=0, atol=within)


def one_backward(engine, loss, number):
    engine.backward(loss(engine, dist.get_rank(), number))


def assert_trains_as_plain_torch(config, model=None, loss=square_loss, backward=one_backward, steps=3, within=1e-5):
    model = model or Net()
    reference, accumulation = Reference(model), config["gradient_accumulation_steps"]
    with engine_of(model, config) as engine:
        for step in range(steps):
            for number in range(step * accumulation, (step + 1) * accumulation):
                backward(engine, loss, number)
                if config.get("managed_gradient_accumulation", True) or (number + 1) % accumulation == 0:
                    engine.step()
            reference.backward(step, loss, accumulation)
            reference.update(config["gradient_clipping"])
        reference.assert_matches(model, within)
