"""Training through ZeRO-3's linear function."""

from unittest import mock

from deepspeed.runtime.zero.linear import zero3_linear_wrap
from torch import nn

from .faults import race_prone
from .models import WIDTH
from .training import assert_same, make_config, on_stock, train


def on_sequences(engine, batch):
    loss = engine(batch.view(2, 2, WIDTH))
    engine.backward(loss)
    return loss


def with_zero3_linear(function=zero3_linear_wrap):
    """0.18.7 puts its function in torch's place only under `zero.Init`."""
    return mock.patch.object(nn.functional, "linear", function)


def assert_trains_as_stock(model, micro_step=on_sequences):
    config = make_config(3)
    with with_zero3_linear():
        with race_prone():
            run = train(config, model, micro_step=micro_step, expect_fix=True)
        assert_same(run, train(on_stock(config, overlap_comm=False), model, micro_step=micro_step))
