# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The ``zero_overlay`` block of the config takes sizes in several notations, and names a key that it doesn't know."""

import pytest
from deepspeed.runtime.config import DeepSpeedConfig

from unit.common import DistributedTest


def read(**block):
    return DeepSpeedConfig({"train_micro_batch_size_per_gpu": 1, "zero_overlay": block}).zero_overlay


class TestOverlayConfig(DistributedTest):
    world_size = 1

    def test_sizes(self):
        sizes = [read(reduce_budget=size).reduce_budget for size in (5e8, "512MB", "1GiB", "auto")]
        assert sizes == [500_000_000, 512_000_000, 2**30, None]

    def test_a_misspelt_key(self):
        with pytest.raises(ValueError, match='Did you mean "reduce_budget"'):
            read(reduce_budgte=1)
