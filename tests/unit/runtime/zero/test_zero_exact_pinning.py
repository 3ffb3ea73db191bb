# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""A large host tensor is pinned without rounding its size up."""

import pytest
import torch
from deepspeed.accelerator import get_accelerator

from deepspeed_overlay.fixes.offload import pinned
from unit.common import DistributedTest


class TestExactPinning(DistributedTest):
    world_size = 1

    def test_a_large_tensor_is_pinned_at_its_own_size(self):
        if get_accelerator().device_name() != "cuda":
            pytest.skip("only CUDA's memory is pinned that way")
        numbers = torch.arange(2**24 + 5, dtype=torch.int32)
        copy = pinned.pin(numbers)
        assert copy.is_pinned() and not copy.untyped_storage().resizable()  # as torch's own would be
        assert torch.equal(copy.to(get_accelerator().current_device_name(), non_blocking=True).cpu(), numbers)
