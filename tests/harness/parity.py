"""Trains a job with the fixes and on stock, and asserts the same outcome."""

from .faults import race_prone
from .training import assert_same, forward_backward, on_stock, train


def as_on_stock(config, model=None, micro_step=forward_backward, steps=4):
    expected = train(on_stock(config, overlap_comm=False), model, steps, micro_step)
    with race_prone():
        run = train(config, model, steps, micro_step, expect_fix=True)
    assert_same(run, expected)
