"""ZeRO-3's last reductions under the next forward: what waits, what it costs, and what a script sees meanwhile."""

import contextlib
from unittest import mock

import deepspeed.comm as dist
import pytest
import torch
from harness import DistributedTest, held_back
from harness.held_back import CONFIG, LATE, assert_as_when_lean, holding_back, roomy, then
from harness.models import WIDTH
from harness.older_releases import holds_reductions_back
from harness.subject import mechanism
from harness.training import assert_same, batches, engine_for, forward_backward, make_config, train
from harness.uneven import Routed, in_plain_torch, some_blocks, trained
from harness.variants import FIXED, FP32_SUMS, variant
from simulator import simulate
from transformers import Qwen2Config, Qwen2ForCausalLM

pytestmark = holds_reductions_back

DEEP = {"hidden": (4 * WIDTH,) * 12, "bias": False, "checkpointing": "non_reentrant"}
REDUCTION = "reduce_scatter_tensor"
BLOCK_BYTES = 4 * 8 * WIDTH * WIDTH

ACTIONS = {
    action.__name__: action
    for action in (
        *(held_back.read_whole, held_back.read_own_part, held_back.write),
        *(held_back.read_the_optimizers_list, held_back.read_a_copy_of_the_list),
        *(held_back.evaluate, held_back.call_a_part_on_one_rank, held_back.second_backward, held_back.step_early),
    )
} | {
    "zero_grad": lambda engine, _: engine.optimizer.zero_grad(),
    "barrier": lambda *_: dist.barrier(),
    "empty_partition_cache": lambda engine, _: engine.empty_partition_cache(),
}


@contextlib.contextmanager
def after_a_steps_first_backward(budget):
    config = make_config(3, overlay={"memory_budget": budget}, gradient_accumulation_steps=3)
    with simulate() as device, holding_back() as held, engine_for(config, DEEP) as engine:
        for _ in range(7):
            forward_backward(engine, torch.ones(64, WIDTH))
            engine.step()
        yield engine, device, held


@contextlib.contextmanager
def warnings(muster_seconds):
    with (
        mock.patch.object(mechanism("common.consensus"), "MUSTER_SECONDS", muster_seconds),
        mock.patch.object(mechanism("event_release.tail"), "logger") as logger,
    ):
        yield logger.warning


@contextlib.contextmanager
def running_out_in(function, when=lambda: True):
    """Once."""

    def call(*args):
        if not failures and when():
            failures.append(function)
            raise torch.OutOfMemoryError
        return real(*args)

    gradients, failures = mechanism("event_release.gradients"), []
    real = getattr(gradients, function)
    with mock.patch.object(gradients, function, call), contextlib.suppress(torch.OutOfMemoryError):
        yield


class TestOverlap(DistributedTest):
    device = "cpu"

    def test_the_tail_of_zero3_runs_until_the_forwards_last_module(self):
        with after_a_steps_first_backward("1GB") as (engine, device, held):
            first = len(device.timeline.operations)
            engine(batches(1)[0])
            operations = device.timeline.operations[first:]
            tail = [operation for operation in operations if operation.name == REDUCTION]
            blocks = [operation for operation in operations if operation.name == "tanh"]
            assert sum(launch.nbytes for launch in held) == 4 * BLOCK_BYTES and len(tail) >= len(held)
            assert not blocks[-2].waits_for(tail[0])
            assert [operation for operation in operations if operation.name == "pow"][0].waits_for(tail[-1])

    def test_the_tail_of_zero3_runs_past_an_embedding_and_until_the_head(self):
        shape = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
        model = Qwen2Config(**shape, num_hidden_layers=8, vocab_size=256, use_cache=False, attn_implementation="eager")
        config, tokens = roomy({**CONFIG, "timers": {}}), torch.arange(8).view(1, 8)
        with simulate() as device, holding_back(), engine_for(config, lambda: Qwen2ForCausalLM(model)) as engine:
            for _ in range(7):
                engine.backward(engine(tokens, labels=tokens).loss)
                engine.step()
            first = len(device.timeline.operations)
            engine(tokens, labels=tokens)
            operations = device.timeline.operations[first:]
            tail = [operation for operation in operations if operation.name == REDUCTION]
            *_, last_layer, head = [operation for operation in operations if operation.name == "mm"]
            assert not last_layer.waits_for(tail[0]) and head.waits_for(tail[-1])

    @pytest.mark.parametrize(("blocks", "held_blocks"), [(11.5, 0), (14.5, 2)])
    def test_the_tail_of_zero3_gets_only_the_room_that_the_weights_leave(self, blocks, held_blocks):
        with after_a_steps_first_backward("auto") as (_, device, _):
            budget = device.memory.peak_bytes + int(blocks * BLOCK_BYTES)
        del _
        with after_a_steps_first_backward(budget) as (engine, device, held):
            assert sum(launch.nbytes for launch in held) == held_blocks * BLOCK_BYTES
            for _ in range(5):
                assert device.memory.peak_bytes <= budget
                forward_backward(engine, torch.ones(64, WIDTH))
                engine.step()

    def test_the_tail_of_zero3_is_handed_back_with_the_weights(self):
        def left(budget):
            with after_a_steps_first_backward(budget) as (engine, device, _):
                engine.empty_partition_cache()
                return device.memory_allocated()

        assert left("1GB") <= left("auto")


class TestSameResults(DistributedTest):
    device = "cpu"

    @pytest.mark.parametrize("name", ACTIONS)
    def test_between_micro_batches(self, name):
        with warnings(15) as warning:
            assert_as_when_lean(then(ACTIONS[name]))
        warning.assert_not_called()

    @pytest.mark.parametrize("name", ["fp16_overflow", "autocast", "reentrant", "frozen_tied_unused", "uneven_sizes"])
    def test_variant_with_a_tail(self, name):
        assert_as_when_lean(forward_backward, *variant(FIXED, name, 3), steps=4)

    def test_a_boundary_that_is_set_before_each_backward(self):
        def as_accelerate_does(engine, batch):
            loss = engine(batch)
            engine.set_gradient_accumulation_boundary(engine.micro_steps % 2 == 1)
            engine.backward(loss)
            return loss

        assert_as_when_lean(as_accelerate_does)

    def test_a_gradient_that_shares_its_memory_with_one_that_the_script_changes(self):
        assert_as_when_lean(held_back.changing_the_inputs_gradient, model=held_back.Shifted)

    def test_ranks_that_run_other_modules_hold_the_same_back(self):
        with simulate(), holding_back() as held:
            weights = trained(roomy(), Routed, some_blocks, 16)
        assert held
        torch.testing.assert_close(weights, in_plain_torch(CONFIG, Routed, some_blocks, 16), rtol=1e-4, atol=1e-6)

    def test_a_gradient_off_the_plan_is_added_after_its_weights_held_one(self):
        def micro_step(engine, batch):
            engine.module.route = [0, 1, 2, 3, 4, 5] if engine.micro_steps < 10 else [0, 0, 1, 2, 3, 4, 5]
            return forward_backward(engine, batch)

        config = {**CONFIG, "gradient_accumulation_steps": 3}
        assert_as_when_lean(micro_step, config, lambda: Routed(checkpointing="reentrant"), steps=4)

    def test_a_rank_that_always_reads_alone_finds_nothing_held(self):
        assert_as_when_lean(then(held_back.read_on_one_rank, since=0), holds=False)

    def test_a_rank_that_begins_to_read_alone_is_warned_once_and_trains_the_same(self):
        micro_step = then(held_back.read_on_one_rank)
        with simulate(), holding_back(), warnings(0.2) as warning:
            run = train(roomy(), None, 4, micro_step)
        assert warning.call_count == (dist.get_rank() == 0)
        expected = train(CONFIG, None, 4, micro_step)
        run.losses[LATE] = expected.losses[LATE]
        assert_same(run, expected)

    def test_an_overflow_of_the_step_before_is_not_found_again(self):
        def micro_step(engine, batch):
            loss = engine(batch)
            engine.backward(loss * float("inf") if engine.micro_steps == LATE + 1 else loss)
            return loss + (engine.micro_steps == LATE + 2 and engine.optimizer.has_overflow())

        assert_as_when_lean(micro_step, {**CONFIG, "fp16": {"enabled": True, "initial_scale_power": 4}}, steps=4)

    def test_a_hook_that_reads_the_sums_in_the_next_forward(self):
        def micro_step(engine, batch):
            def look(*_):
                seen.append(held_back.read_the_optimizers_list(engine, None) if engine.micro_steps % 2 else 0)

            seen = []
            with engine.module.blocks[0].register_forward_hook(look):
                return forward_backward(engine, batch) + seen[0]

        assert_as_when_lean(micro_step)

    def test_an_engine_that_is_destroyed_between_micro_batches_waits_for_nobody(self):
        with after_a_steps_first_backward("1GB") as (engine, device, held), warnings(0.2) as warning:
            first = len(device.timeline.operations)
            if dist.get_rank():
                engine.destroy()
            assert held and all(operation.name != REDUCTION for operation in device.timeline.operations[first:])
        warning.assert_not_called()


class TestOutOfMemory(DistributedTest):
    device = "cpu"

    @pytest.mark.parametrize("discards", [False, True])
    @pytest.mark.parametrize("place", ["_reduce_scatter", "_room_to_cast"])
    def test_a_forward_that_runs_out_as_it_sends_the_tail(self, place, discards):
        def micro_step(engine, batch):
            if engine.micro_steps == LATE + 1:
                with running_out_in(place):
                    engine(batch)
                if discards:
                    engine.optimizer.zero_grad()
            return forward_backward(engine, batch)

        assert_as_when_lean(micro_step, {**CONFIG, **FP32_SUMS})

    def test_a_rank_that_runs_out_as_a_round_sends_the_tail(self):
        def micro_step(engine, batch):
            if engine.micro_steps == LATE:
                engine.module.skipped = set()
                loss, tail = engine(batch) * 0, mechanism("event_release.tail").Tail
                with (
                    mock.patch.object(tail, "post", autospec=True, side_effect=tail.post) as post,
                    running_out_in("_reduce_scatter", lambda: dist.get_rank() and post.call_count > 1),
                ):
                    engine.backward(loss)
            return forward_backward(engine, batch)

        assert_as_when_lean(micro_step, model={"skipped": (3,), "bias": False})
