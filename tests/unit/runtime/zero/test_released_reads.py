"""A ZeRO-3 weight that is read while released has no numbers, and the error says why."""

import contextlib
import io
import sys

import deepspeed
import pytest
import torch
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from harness import DistributedTest
from harness.models import Stack
from harness.subject import PATCHED, mechanism
from harness.training import batches, engine_for, forward_backward, make_config
from torch.nn import functional

CURE = "GatheredParameters"  # not spelt out below, since a traceback quotes its source
READS = [
    lambda x, w: x @ w.t(),
    lambda x, w: w @ x,
    lambda x, w: x[0] @ w,
    lambda x, w: x * w,
    lambda x, w: w[0],
    lambda x, w: w[:, 1],
    lambda x, w: w.size(1),
    lambda x, w: w.view(4, 8),
    lambda x, w: torch.mm(x, w),
    lambda x, w: torch.bmm(x[None], w),
    lambda x, w: torch.einsum("ab,cb->ac", x, w),
    lambda x, w: functional.linear(x, w, w),
    lambda x, w: functional.embedding(x.long(), w),
    lambda x, w: functional.layer_norm(x, (8,), w),
    lambda x, w: functional.conv1d(x[None], w),
]


def as_printed_if_uncaught(action):
    with pytest.raises((RuntimeError, IndexError)) as raised:
        action()
    if PATCHED:  # which leaves sys.excepthook alone
        mechanism("zero3.released_reads").explain(raised.value)
    with contextlib.redirect_stderr(io.StringIO()) as printed:
        sys.excepthook(raised.type, raised.value, raised.tb)
    return printed.getvalue()


class TestReleasedReads(DistributedTest):
    device = "cpu"

    def test_a_read_between_steps(self):
        x = torch.ones(4, 8)
        with engine_for(make_config(3), lambda: Stack(saves_view=True)) as engine:
            forward_backward(engine, batches(1)[0])
            weight = engine.module.blocks[0].up.weight
            assert weight.ds_status is ZeroParamStatus.NOT_AVAILABLE and weight.numel() == 0
            with pytest.raises(RuntimeError, match="size mismatch"):
                batches(1)[0] @ weight
            for read in READS:
                assert CURE in as_printed_if_uncaught(lambda read=read: read(x, weight))
            assert CURE not in as_printed_if_uncaught(lambda: x @ x)

    def test_a_read_in_another_modules_forward_and_the_advised_cure(self):
        with engine_for(make_config(3), Stack) as engine:
            weight, reader = engine.module.blocks[0].up.weight, engine.module.blocks[-1].up
            forward = reader.forward
            reader.forward = lambda x: forward(x) + x @ weight.t()
            with pytest.raises(RuntimeError, match=r"(?s)size mismatch.*register_external_parameter") as raised:
                engine(batches(1)[0])
            assert str(raised.value).count("register_external_parameter") == 1
            deepspeed.zero.register_external_parameter(reader, weight)
            forward_backward(engine, batches(1)[0])


@pytest.mark.parametrize(
    "error", [RuntimeError(), RuntimeError(0), ValueError("size 0"), RuntimeError("GPU (0) is full")]
)
def test_other_errors_are_left_alone(error):
    before = error.args
    mechanism("zero3.released_reads").explain(error)
    assert error.args == before
