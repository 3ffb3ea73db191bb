"""The profiler's view of a late peer: does backward go on under the collective that waits for it?"""

import json
import time

import deepspeed.comm as dist
import pytest
import torch
from harness import DistributedTest
from harness.models import Stack
from harness.race_cases import DEEP, ONE_BLOCK
from harness.training import batches, engine_for, forward_backward, make_config, on_stock


def kernels_run_past_the_next_launch(config, model, trace_file):
    """Compute kernels queued after the second bucket's collective that end while the first is resident.

    On rank 1, which owns the first buckets. A small one can leave a rank before its owner is there.
    """
    with engine_for(config, model) as engine:
        *warm_ups, batch = batches(5)  # the compiler makes hooks, after which the ranks wait for two more steps
        for warm_up in warm_ups:  # loading a kernel for the first time can wait for the device
            forward_backward(engine, warm_up)
            engine.step()
        if dist.get_rank() == 0:
            dist.barrier()
            time.sleep(1)
            forward_backward(engine, batch)
            return None
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            dist.barrier()
            forward_backward(engine, batch)
    profile.export_chrome_trace(str(trace_file))
    kernels = [event for event in json.loads(trace_file.read_text())["traceEvents"] if event.get("cat") == "kernel"]
    kernels.sort(key=lambda kernel: kernel["args"]["correlation"])  # the order of launch
    collectives = [kernel for kernel in kernels if "nccl" in kernel["name"].lower()]
    late = max(collectives, key=lambda kernel: kernel["dur"])
    following = collectives[collectives.index(late) + 1]
    return [
        kernel
        for kernel in kernels[kernels.index(following) :]
        if "tanh" in kernel["name"].lower() and late["ts"] < kernel["ts"] < late["ts"] + late["dur"]
    ]


def compiled():
    model = Stack(**DEEP)
    for block in model.blocks:
        block.compile(backend="aot_eager")
    return model


class TestOverlap(DistributedTest):
    world_size = 2
    device = "cuda"

    @pytest.mark.parametrize(("stage", "compiles"), [(1, False), (2, False), (2, True)])
    def test_compute_runs_under_a_late_collective(self, stage, compiles, tmp_path):
        roomy = {"reduce_budget": "1GB"}  # this model has no room under its peak
        config = make_config(stage, ONE_BLOCK, roomy, gradient_accumulation_steps=1)
        model = compiled if compiles else DEEP
        with torch.compiler.set_stance("default"):
            fixed = kernels_run_past_the_next_launch(config, model, tmp_path / "fixed.json")
            stock = kernels_run_past_the_next_launch(on_stock(config), model, tmp_path / "stock.json")
        torch.compiler.reset()
        if dist.get_rank() == 1:
            assert len(fixed) >= 5, f"only {len(fixed)} of the blocks ran backward under the late collective"
            assert not stock, "stock overlaps too, so this test no longer shows anything"
