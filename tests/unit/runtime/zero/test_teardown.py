"""A deleted engine gives its device memory back, and its model can be wrapped again."""

import gc

import psutil
import pytest
import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.utils import safe_get_full_fp32_param
from harness import DistributedTest
from harness.faults import race_prone
from harness.lifetimes import ENGINES, ZERO3, initialize, step, survivors_after, watch
from harness.models import Stack
from harness.subject import mechanism
from harness.training import SMALL_MODEL, batches, make_config, on_stock


class TestTeardown(DistributedTest):
    @pytest.mark.parametrize("name", ENGINES)
    def test_after_taking_state_in_every_way(self, name, tmp_path):
        uses = ("state_dict", "save_16bit_model", "save_checkpoint", "gathered", "work_in_flight")
        assert survivors_after(ENGINES[name], *uses, folder=tmp_path) == set()

    def test_fifty_cycles_leave_nothing(self):
        process, stalls = psutil.Process(), mechanism("diagnostics.stall_watch")
        readings = []
        for cycle in range(58):
            engine = initialize(make_config(cycle % 4), Stack(hidden=(2**13,)))  # 2 MB of weights
            step(engine)
            engine.state_dict()
            del engine
            gc.collect()
            on_device = torch.cuda.memory_allocated() if get_accelerator().device_name() == "cuda" else 0
            latest_watch = stalls._watch and stalls._watch.native_id  # it ends only if it wakes between two engines
            threads = sum(thread.id != latest_watch for thread in process.threads())
            readings.append((on_device, threads, process.num_fds(), process.memory_info().rss))
        assert readings[-1][:3] == readings[7][:3], readings
        assert readings[-1][3] - readings[7][3] < 30e6  # a leak would be over 200 MB

    @pytest.mark.parametrize("name", ["stage1", "stage2", *ZERO3])
    @pytest.mark.parametrize("destroys", [False, True], ids=["dropped", "destroyed"])
    def test_wrapping_again(self, name, destroys):
        config = {**ENGINES[name], "bf16": {}}
        if name == "stage3_stock_gathers":  # which can't partition a weight that they have in flight
            config["zero_optimization"] = {**config["zero_optimization"], **SMALL_MODEL}
        reference = initialize(on_stock(config, overlap_comm=False))
        step(reference), step(reference)
        with race_prone():
            old = initialize(config)
            step(old)
            module = old.module
            module(batches(1)[0])  # leaves weights prefetched
            if destroys:
                old.destroy()
            new = initialize(config, module)
            step(new)
            if destroys:
                old.destroy()
            survivors = watch(old)
            del old
            assert survivors() == {"module", "weights"}
            actual = [safe_get_full_fp32_param(param) for param in module.parameters()]
            new.destroy()
        expected = [safe_get_full_fp32_param(param) for param in reference.module.parameters()]
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
        reference.destroy()
