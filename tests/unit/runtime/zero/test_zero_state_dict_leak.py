# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""A consolidated state dict is freed with its last reference, and doesn't wait for the garbage collector."""

import gc
import weakref

import deepspeed
import pytest
import torch

from unit.common import DistributedTest


class TestStateDictLeak(DistributedTest):
    world_size = 2

    @pytest.mark.parametrize(
        "stage, method",
        [(3, "_zero3_consolidated_16bit_state_dict"), (0, "_replace_module_consolidated_state_dict")],
    )
    def test_freed_at_once(self, stage, method):
        config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": stage}}
        engine, *_ = deepspeed.initialize(model=torch.nn.Linear(4, 4), config=config)

        gc.disable()
        try:
            state_dict = getattr(engine, method)()
            if deepspeed.comm.get_rank() == 0:
                weight = weakref.ref(state_dict["weight"])
                del state_dict
                assert weight() is None
        finally:
            gc.enable()
            engine.destroy()
