"""Memory bounds, in the simulated allocator's active bytes, with a device that is always behind the host."""

from contextlib import nullcontext
from unittest import mock

import deepspeed
import pytest
import torch
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from harness import DistributedTest
from harness.models import WIDTH, Stack
from harness.scenarios import change_the_order, fused, lora
from harness.subject import mechanism
from harness.training import assert_same, batches, engine_for, forward_backward, make_config, on_stock, train
from simulator import simulate

HIDDEN = 512
WEIGHT_BYTES = 4 * WIDTH * HIDDEN
ZERO3 = make_config(3, {"reduce_bucket_size": WIDTH * HIDDEN}, gradient_accumulation_steps=1)


def worst_peak(config, model, micro_step=forward_backward, count=3, prepare=lambda batch: batch):
    """Above resident, over the first steps: without a trace, and then with one."""
    peaks = []
    with simulate() as device, engine_for(config, model) as engine:
        for batch in batches(count):
            device.synchronize()
            device.reset_peak_memory_stats()
            resident = device.memory_allocated()
            micro_step(engine, prepare(batch))
            peaks.append(device.memory.peak_bytes - resident)
            engine.step()
    return max(peaks)


def wide(blocks, **arguments):
    return {"hidden": (HIDDEN,) * blocks, "bias": False, **arguments}


def activations(blocks):
    return blocks * 4 * 4 * (HIDDEN + 2 * WIDTH)


class TestZero3(DistributedTest):
    device = "cpu"

    @pytest.mark.parametrize(
        "arguments",
        [{}, {"saves_view": True}, {"checkpointing": "reentrant"}, {"checkpointing": "non_reentrant", "frozen": [1]}],
        ids=["plain", "saved_views", "reentrant", "non_reentrant"],
    )
    def test_ten_times_the_layers_gather_no_more(self, arguments):
        shallow, deep = (worst_peak(ZERO3, wide(blocks, **arguments), count=2) for blocks in (4, 40))
        assert deep - activations(36) <= shallow + 2 * WEIGHT_BYTES, (shallow, deep)  # of 72 more weights

    def test_the_update_makes_no_16_bit_copy_of_the_gradients(self):
        def bytes_per_weight(config):
            with simulate() as device, engine_for(config, wide(8)) as engine:
                forward_backward(engine, batches(1, torch.bfloat16)[0])
                device.synchronize()
                device.reset_peak_memory_stats()
                before, masters = device.memory_allocated(), engine.optimizer.fp32_partitioned_groups_flat
                with mock.patch.object(engine.optimizer, "_optimizer_step"):  # which has temporaries of its own
                    engine.step()
                return round((device.memory.peak_bytes - before) / sum(map(len, masters)))

        config = ZERO3 | {"bf16": {"enabled": True}}
        assert [bytes_per_weight(each) for each in (config, on_stock(config))] == [4, 6]

    def test_saved_views_hold_under_a_quarter_of_the_model(self):
        model = wide(32, saves_view=True)
        whole = 64 * WEIGHT_BYTES
        assert worst_peak(ZERO3, model, count=2) <= whole / 4
        assert worst_peak(on_stock(ZERO3, overlap_comm=False), model, count=1) >= whole

    def test_saved_views_where_torch_shows_them_only_to_a_hook(self):
        with mock.patch.object(mechanism("common.torch_private"), "SHOWS_SAVED_TENSORS", False):
            assert worst_peak(ZERO3, wide(32, saves_view=True), count=2) <= 64 * WEIGHT_BYTES / 4
            for checkpointing in (None, "reentrant", "non_reentrant"):
                model = {"saves_view": True, "frozen": [1], "checkpointing": checkpointing}
                assert_same(train(make_config(3), model), train(on_stock(make_config(3)), model))
            with engine_for(ZERO3, wide(2, saves_view=True)) as engine:
                loss = engine(batch := batches(1)[0])
                batch.add_(1)
                with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                    engine.backward(loss)

    def test_a_secondary_shard_holds_no_graph(self):
        config = make_config(3, {"zero_hpz_partition_size": 2}, gradient_accumulation_steps=1)
        with simulate(), engine_for(config) as engine:
            forward_backward(engine, batches(1)[0])
            engine.step()  # drops those that DeepSpeed cut at the start
            engine(batches(1)[0])
            shards = [param.ds_secondary_tensor for param in engine.module.parameters()]
            assert {shard.requires_grad for shard in shards if shard is not None} == {False}

    def test_leaving_the_trace_keeps_the_bound(self):
        assert worst_peak(ZERO3, wide(8), change_the_order, 5) <= worst_peak(ZERO3, wide(8))

    def test_borrowed_weights_are_released_in_the_first_backward(self):
        assert worst_peak(ZERO3, lambda: fused(HIDDEN, 16), count=1) <= 16 * WEIGHT_BYTES  # of 32

    def test_evaluation_with_no_reuse_distance_leaves_nothing_gathered(self):
        with engine_for(make_config(3, {"stage3_max_reuse_distance": 0}), wide(4)) as engine:
            for batch in batches(2):
                forward_backward(engine, batch)
                engine.step()
            with torch.no_grad():
                engine(batch)
            assert {param.ds_status for param in engine.module.parameters()} == {ZeroParamStatus.NOT_AVAILABLE}

    @pytest.mark.parametrize("between", ["steps", "forward_and_backward"])
    def test_training_releases_what_an_evaluation_kept(self, between):
        def gathered():
            return sum(param.ds_status is ZeroParamStatus.AVAILABLE for param in engine.module.parameters())

        zero = {**ZERO3["zero_optimization"], "stage3_max_reuse_distance": 15 * WIDTH * HIDDEN}  # of 16 such weights
        with engine_for({**ZERO3, "zero_optimization": zero}, wide(8)) as engine:
            for batch in batches(3):
                loss, counts = engine(batch) if between != "steps" else None, []
                with torch.no_grad():
                    engine(batch)
                kept = gathered()
                with engine.module.blocks[-2].register_full_backward_hook(lambda *_, c=counts: c.append(gathered())):
                    loss = engine(batch) if between == "steps" else loss
                    counts.append(gathered() if between == "steps" else 0)
                    with engine.module.blocks[-2].up.weight.register_hook(lambda _, c=counts: c.append(gathered())):
                        engine.backward(loss)
                engine.step()
        assert kept == 8 and len(counts) > 1 and max(counts) <= 4, (kept, counts)

    @pytest.mark.parametrize("stage", [2, 3])
    def test_only_hooks_that_run_in_backward_keep_gradients_longer(self, stage):
        def peak(register):
            def micro_step(engine, batch):
                with register(engine.module.blocks[3])(lambda *_: None) if engine.micro_steps < 2 else nullcontext():
                    forward_backward(engine, batch)
                    held.append(engine.optimizer.reducer.hooks.may_look)

            held = []
            config = make_config(stage, {"reduce_bucket_size": 10**8}, gradient_accumulation_steps=1)
            return worst_peak(config, wide(8), micro_step, 4), held

        plain, _ = peak(lambda block: lambda hook: nullcontext())
        assert peak(lambda block: block.register_forward_hook) == (plain, [False] * 4)
        assert peak(lambda block: block.register_full_backward_hook)[1] == [
            True,
            True,
            stage == 2,
            False,
        ]  # ZeRO-2 hears a backward late

    @pytest.mark.parametrize("hand_back", ["empty_partition_cache", "offload_states"])
    def test_everything_is_handed_back(self, hand_back):
        config = {
            **ZERO3,
            "gradient_accumulation_steps": 2,
            "optimizer": {"type": "Adam", "params": {"torch_adam": True}},
        }
        with simulate() as device, engine_for(config, wide(4)) as engine:
            for batch in batches(2):
                forward_backward(engine, batch)
                engine.step()
            resident = device.memory_allocated()
            engine(batch)
            assert device.memory_allocated() >= resident + WEIGHT_BYTES, "nothing was kept for backward"
            if hand_back == "offload_states":
                engine.optimizer.offload_states(include=[], pin_memory=False)
            else:
                engine.empty_partition_cache()
            assert device.memory_allocated() <= resident

    def test_a_view_that_the_user_keeps_stays_valid(self):
        kept = []
        with simulate(), engine_for(ZERO3, wide(4, saves_view=True)) as engine:
            layer = engine.module.blocks[1].up
            with deepspeed.zero.GatheredParameters(layer.weight):
                expected = layer.weight.detach().t().clone()
            with layer.register_forward_pre_hook(lambda module, _: kept.append(module.weight.t())):
                forward_backward(engine, batches(1)[0])
            engine.step()
            forward_backward(engine, batches(1)[0])
            assert torch.equal(kept[0], expected)


class TestZero12(DistributedTest):
    device = "cpu"

    def test_lora_gets_no_buffer_larger_than_its_gradients(self):
        assert worst_peak(make_config(2, {"reduce_bucket_size": 5e8}), lora) < 100_000

    @pytest.mark.parametrize("accumulation", [1, 2])
    @pytest.mark.parametrize("overlap", [True, None])
    @pytest.mark.parametrize("checkpointing", [None, "non_reentrant"])
    def test_with_no_budget_given_the_peak_is_no_higher_than_stocks(self, checkpointing, overlap, accumulation):
        def peak(config, query):
            with simulate(query) as device, engine_for(config, wide(12, checkpointing=checkpointing)) as engine:
                for micro_batch in range(3 * accumulation):
                    if micro_batch == accumulation:
                        device.reset_peak_memory_stats()
                    forward_backward(engine, torch.ones(64, WIDTH))
                    engine.step()
                return device.memory.peak_bytes

        zero = {"reduce_bucket_size": 4 * WIDTH * HIDDEN, "overlap_comm": overlap}
        config = make_config(2, zero, gradient_accumulation_steps=accumulation)
        with mock.patch.multiple(mechanism("zero12.setup"), _BUCKET_BYTES=WEIGHT_BYTES):
            ours, stocks = peak(config, "late"), peak(on_stock(config), "early")  # where stock needs least
        assert ours <= stocks + 2000, (ours, stocks)  # the metadata all-reduces keep two small buffers

    @pytest.mark.parametrize("accumulation", [1, 2])
    def test_the_buckets_in_flight_leave_room_for_a_large_last_gradient(self, accumulation):
        """As in a language model, the loss sets the peak, and the embedding's gradient comes last."""

        class LanguageModel(Stack):
            def __init__(self):
                super().__init__(**wide(24))
                self.embedding = torch.nn.Embedding(8 * HIDDEN, WIDTH)

            def forward(self, tokens):
                return super().forward(self.embedding(tokens)).expand(12 * WIDTH * HIDDEN).sin().mean()

        config = make_config(2, {"reduce_bucket_size": WIDTH * HIDDEN}, gradient_accumulation_steps=accumulation)
        with simulate("late") as device, engine_for(config, LanguageModel) as engine:
            for _ in range(3 * accumulation):
                forward_backward(engine, torch.zeros(4, dtype=torch.int64))
                engine.step()
            assert device.memory.peak_bytes <= device.memory.allocated_peak_bytes

    def test_peak_is_at_most_the_budget_above_stock(self):
        budget = 4 * WEIGHT_BYTES
        config = make_config(2, {"reduce_bucket_size": WIDTH * HIDDEN}, {"reduce_budget": budget})
        model = wide(8, checkpointing="non_reentrant")
        with simulate("early") as device, engine_for(on_stock(config), model) as engine:
            resident = device.memory_allocated()
            forward_backward(engine, batches(1)[0])
            least_for_stock = device.memory.peak_bytes - resident
            device.memory.races.clear()  # stock's own, on 0.17.2 to 0.17.4
        assert worst_peak(config, model, count=1) <= least_for_stock + budget
