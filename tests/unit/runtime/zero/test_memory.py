"""Memory bounds in the CUDA allocator's active bytes."""

import pytest
import torch
from harness import DistributedTest
from harness.faults import late_collectives
from harness.models import WIDTH
from harness.training import assert_same, batches, engine_for, forward_backward, make_config, on_stock, train

HIDDEN = 2**17
WEIGHT = WIDTH * HIDDEN
WEIGHT_BYTES = 4 * WEIGHT  # 16 MiB


def peak_above_resident(config, blocks):
    """The worst of the first micro-batches, which ZeRO-3 runs without a trace and then with one."""
    peaks = []
    with engine_for(config, {"hidden": (HIDDEN,) * blocks, "bias": False, "checkpointing": "non_reentrant"}) as engine:
        for batch in batches(4):
            torch.cuda.synchronize()
            torch.empty(1, device="cuda")  # the allocator takes back withheld blocks only when it allocates
            torch.cuda.reset_peak_memory_stats()
            resident = torch.cuda.memory_allocated()
            forward_backward(engine, batch)
            peaks.append(torch.cuda.memory_stats()["active_bytes.all.peak"] - resident)
            engine.step()
    return max(peaks[1:])  # the first may also allocate cuBLAS's workspaces


class TestMemory(DistributedTest):
    world_size = 2
    device = "cuda"

    def test_zero3_peak_is_lower_and_flat_in_depth(self):
        config = make_config(3, {"reduce_bucket_size": 2 * WEIGHT}, {"prefetch_budget": WEIGHT_BYTES})
        shallow, deep = (peak_above_resident(config, blocks) for blocks in (3, 6))
        stock = peak_above_resident(on_stock(config), 6)
        assert deep <= shallow + WEIGHT_BYTES / 4, (shallow, deep)
        assert deep <= 0.6 * stock, (deep, stock)

    @pytest.mark.parametrize("bucket", [WEIGHT, WEIGHT // 2], ids=["slots", "oversized"])
    def test_ring_fits_where_stock_fits(self, bucket):
        config = make_config(2, {"reduce_bucket_size": bucket}, gradient_accumulation_steps=1)
        model = {"hidden": (HIDDEN,) * 6, "bias": False}

        def measured_micro_step(engine, batch):
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_reserved()
            if needed:
                total = torch.cuda.get_device_properties(engine.device).total_memory
                torch.cuda.set_per_process_memory_fraction((before + max(needed)) / total)
            try:
                return forward_backward(engine, batch)
            finally:
                torch.cuda.set_per_process_memory_fraction(1.0)
                growth.append(torch.cuda.max_memory_reserved() - before)

        needed, growth = [], []
        expected = train(on_stock(config), model, 1, measured_micro_step)
        needed = [size + 2**21 for size in growth]
        with late_collectives(["all_reduce", "reduce"], 50):
            assert_same(train(config, model, 1, measured_micro_step, expect_fix=True), expected)
