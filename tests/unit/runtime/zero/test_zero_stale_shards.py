# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""A ZeRO-3 gather must be ordered after the writes to its shards. Fake streams count the writes that they follow."""

import contextlib
from unittest import mock

import deepspeed
import pytest
import torch
from deepspeed.accelerator import get_accelerator

from unit.common import DistributedTest

CONFIG = {
    "train_micro_batch_size_per_gpu": 1,
    "zero_allow_untested_optimizer": True,
    "timers": {"throughput": {"enabled": False}},  # its device-wide sync would hide the race
    "zero_optimization": {
        "stage": 3,
        "overlap_comm": True,
        "reduce_scatter": False,  # with which the coordinator always launches the gathers
        "reduce_bucket_size": 100,
        "stage3_param_persistence_threshold": 0,
    },
}


class Marker:
    """A stream or an event, which comes after the first `writes` writes to the shards."""

    def __init__(self, device):
        self.device, self.writes = device, 0

    def wait_event(self, other):
        self.writes = max(self.writes, other.writes)

    wait_stream = wait_event

    def record(self, stream=None):
        self.writes = (stream or self.device.current).writes

    def synchronize(self):
        self.device.host.wait_event(self)

    def query(self):
        return self.writes <= self.device.host.writes


class FakeDevice:
    def __init__(self):
        self.host, self.compute = Marker(self), Marker(self)
        self.current = self.compute
        self.missed_writes = []  # by each gather

    def after_writing(self, write):
        def counted(*args):
            write(*args)
            self.compute.writes += 1

        return counted

    @contextlib.contextmanager
    def stream(self, stream):
        previous, self.current = self.current, stream
        yield
        self.current = previous

    @contextlib.contextmanager
    def installed(self):
        real_gather = deepspeed.comm.allgather_fn

        def gather(*args, **kwargs):
            self.missed_writes.append(self.compute.writes - max(self.current.writes, self.host.writes))
            return real_gather(*args, **kwargs)

        accelerator = mock.patch.multiple(
            type(get_accelerator()),
            is_synchronized_device=lambda _: False,
            Stream=lambda *_, **__: Marker(self),
            Event=lambda *_, **__: Marker(self),
            current_stream=lambda *_: self.current,
            default_stream=lambda *_: self.compute,
            stream=lambda _, stream: self.stream(stream),
            synchronize=lambda *_: self.compute.synchronize(),
        )
        gathers = mock.patch.object(deepspeed.comm, "allgather_fn", gather)
        with accelerator, gathers, mock.patch.object(torch.Tensor, "record_stream"):
            yield self


class TestStaleShards(DistributedTest):
    world_size = 2

    @pytest.mark.parametrize("writer", ["optimizer", "user"])
    def test_gathers_follow_writes(self, writer):
        with FakeDevice().installed() as device:
            model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            engine, zero, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=CONFIG)
            batch = torch.ones(1, 4, device=engine.device)
            if writer == "optimizer":
                write = zero._reassign_or_swap_out_partitioned_parameters
                zero._reassign_or_swap_out_partitioned_parameters = device.after_writing(write)
            for _ in range(3):
                engine.backward(engine(batch).sum())
                engine.step()

            if writer == "optimizer":
                model[0](batch)  # not the whole model, so no pass begins
            else:
                device.after_writing(clear)(model[0].weight)
                engine(batch)
            engine.destroy()

        assert device.compute.writes and device.missed_writes
        assert not any(device.missed_writes)


def clear(weight):
    with deepspeed.zero.GatheredParameters(weight, modifier_rank=0):
        weight.data.zero_()
