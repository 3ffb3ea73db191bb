"""What lies between the lean peak and `memory_budget` keeps ZeRO-3 weights gathered, and changes no result."""

import contextlib
import gc
import io
from unittest import mock

import deepspeed
import deepspeed.comm as dist
import pytest
import torch
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_grad, safe_set_full_fp32_param
from harness import DistributedTest
from harness.models import WIDTH
from harness.scenarios import SCENARIOS, lora
from harness.subject import mechanism
from harness.training import assert_same, batches, engine_for, forward_backward, make_config, train
from harness.variants import FIXED, variant
from simulator import simulate

HIDDEN, BLOCKS = 128, 16
WEIGHT_BYTES = 4 * WIDTH * HIDDEN
MODEL_BYTES = 2 * BLOCKS * WEIGHT_BYTES
MODEL = {"hidden": (HIDDEN,) * BLOCKS, "bias": False, "checkpointing": "non_reentrant"}
SMALL = {"hidden": (WIDTH,) * 4}
ROOMY = "1GB"


def budgeted(config, budget):
    gc.collect()  # an earlier engine's lean peak would count
    return {**config, "zero_overlay": {**config["zero_overlay"], "memory_budget": budget}}


@contextlib.contextmanager
def job(budget, model=MODEL):
    """Yields the engine, and a function that runs a step and returns its peak and the bytes that it gathered."""

    def step(rows=64):
        device.synchronize()
        gathered[0], peak = 0, 0
        for _ in range(engine.gradient_accumulation_steps()):
            forward_backward(engine, torch.ones(rows, WIDTH))
            engine.step()
            peak = max(peak, device.memory.peak_bytes)
        return peak, gathered[0]

    def count(collectives, sources, outputs):
        gathered[0] += sum(output.nbytes for output in outputs)
        real(collectives, sources, outputs)

    gather, gathered = mechanism("zero3.all_gather"), [0]
    real, config = gather._all_gather, budgeted(make_config(3, gradient_accumulation_steps=3), budget)
    with (
        simulate() as device,
        mock.patch.object(gather, "_all_gather", count),
        mock.patch.object(mechanism("budget.setup"), "blocks_of", lambda _: []),  # so that all room goes to weights
        engine_for(config, model) as engine,
    ):
        for _ in range(2):
            step()
        device.reset_peak_memory_stats()
        yield engine, step, device


def steady(budget, **model):
    with job(budget, {**MODEL, **model}) as (_, step, _):
        step()
        return step()


def cached(engine):
    states = mechanism("zero3.param")
    owns = {name: getattr(param, "ds_gathered", None) for name, param in engine.module.named_parameters()}
    return [name for name, own in owns.items() if own and own.state is states.State.CACHED]


class TestDial(DistributedTest):
    device = "cpu"

    def test_half_the_room_saves_about_half_the_gathers(self):
        lean_peak, lean = steady("auto")
        half_peak, half = steady(lean_peak + MODEL_BYTES // 2)
        whole_peak, whole = steady(lean_peak + 2 * MODEL_BYTES)
        assert whole == MODEL_BYTES and lean > 5 * MODEL_BYTES
        assert 0.4 < (lean - half) / (lean - whole) < 0.6
        assert half_peak <= lean_peak + MODEL_BYTES // 2
        assert (
            whole_peak <= lean_peak + MODEL_BYTES + MODEL_BYTES // 3
        )  # the weights, and gradients that are held back

    def test_frozen_weights_stay_across_steps(self):
        assert steady(ROOMY, frozen=range(1, BLOCKS))[1] == 2 * WEIGHT_BYTES

    def test_a_budget_under_the_lean_peak_says_so_once_and_stays_lean(self):
        with contextlib.redirect_stdout(io.StringIO()) as log:
            assert steady(1000)[1] == steady("auto")[1]
        assert log.getvalue().count("and keeps nothing") == (dist.get_rank() == 0)

    def test_the_rank_with_least_room_decides(self):
        """And a longer batch makes all ranks give memory back before it runs."""
        budget = steady("auto")[0] + MODEL_BYTES
        with job(budget) as (_, step, _):
            _, before = step()
            first, _ = step(rows=64 + 32 * dist.get_rank())
            second, after = step(rows=64 + 32 * dist.get_rank())
            _, later = step()
        assert first <= budget and second <= budget
        assert before < after == later

    def test_two_engines_share_the_room(self):
        with simulate() as device, contextlib.ExitStack() as stack:
            budget = 5 * MODEL_BYTES
            engines = [stack.enter_context(engine_for(budgeted(make_config(3), budget), MODEL)) for _ in range(2)]
            for batch in batches(8):
                for engine in engines:
                    forward_backward(engine, batch)
                    assert device.memory.peak_bytes <= budget or engine.global_steps == 0
                    engine.step()
            for engine in engines:
                forward_backward(engine, batch)
            assert 0 < sum(len(cached(engine)) for engine in engines) < 4 * BLOCKS

    @pytest.mark.parametrize("hand_back", ["empty_partition_cache", "offload_states"])
    def test_everything_is_handed_back(self, hand_back):
        with job(ROOMY, {**MODEL, "frozen": range(1, BLOCKS)}) as (engine, step, device):
            lean = device.memory_allocated()
            step()
            assert device.memory_allocated() >= lean + MODEL_BYTES - 2 * WEIGHT_BYTES
            if hand_back == "offload_states":
                engine.optimizer.offload_states(include=[], pin_memory=False)
            else:
                engine.empty_partition_cache()
            assert device.memory_allocated() <= lean

    def test_a_weight_that_the_script_gathers_is_not_held_twice(self):
        with job(ROOMY, {**MODEL, "frozen": range(1, BLOCKS)}) as (engine, step, device):
            lean = device.memory_allocated()
            step()
            with deepspeed.zero.GatheredParameters(list(engine.module.parameters())):
                assert device.memory_allocated() <= lean + MODEL_BYTES


def weight_of(engine):
    return engine.module.blocks[1].up.weight


def modified(engine, _):
    with deepspeed.zero.GatheredParameters(weight_of(engine), modifier_rank=0):
        weight_of(engine).data.mul_(0.5)


def merged_and_forgotten(engine, _):
    """As a LoRA merge for generation is. With no modifier, the edit ends with the block."""
    with deepspeed.zero.GatheredParameters(weight_of(engine)):
        weight_of(engine).data.add_(1)


def shard_written_on_one_rank(engine, _):
    if dist.get_rank() == 1:
        weight_of(engine).ds_tensor.data.mul_(0.5)


def released_on_one_rank(engine, _):
    if dist.get_rank() == 1:
        weight_of(engine).partition()
        engine.empty_partition_cache()


def master_set(engine, _):
    weight = engine.module.blocks[0].up.weight
    safe_set_full_fp32_param(weight, safe_get_full_fp32_param(weight) * 0.5)


def reloaded(engine, folder):
    if engine.is_gradient_accumulation_boundary():
        return
    engine.save_checkpoint(folder)
    modified(engine, None)
    with torch.no_grad():
        engine(batches(1)[0])
    engine.load_checkpoint(folder)


def written_then_called_directly(engine, _):
    shard_written_on_one_rank(engine, None)
    with torch.no_grad():
        return engine.module.blocks[1](batches(1)[0]).sum()


def masked_in_forward(engine, _):
    def mask(module, args):
        with torch.no_grad():
            module.weight[::2] = 0

    if engine.micro_steps == 6:
        engine.module.blocks[1].up.register_forward_pre_hook(mask)


WRITES = {
    write.__name__: write
    for write in (
        modified,
        merged_and_forgotten,
        shard_written_on_one_rank,
        released_on_one_rank,
        master_set,
        reloaded,
        written_then_called_directly,
        masked_in_forward,
    )
}


def as_when_lean(config, model, micro_step=forward_backward, steps=4):
    def counted(engine, batch):
        loss = micro_step(engine, batch)
        counts.append(len(cached(engine)))
        return loss

    counts = []
    with simulate():
        run = train(budgeted(config, ROOMY), model, steps, counted, expect_fix=True)
    assert any(counts), "nothing was kept"
    assert_same(run, train(config, model, steps, micro_step))


class TestSameResults(DistributedTest):
    device = "cpu"

    @pytest.mark.parametrize("name", WRITES)
    def test_a_kept_weight_is_never_stale(self, name, tmp_path):
        def micro_step(engine, batch):
            read = WRITES[name](engine, tmp_path) if engine.micro_steps >= 6 else None
            return forward_backward(engine, batch) + (read or 0)

        config = make_config(3, {"stage3_max_reuse_distance": 0})
        as_when_lean(config, {**SMALL, "frozen": [1]}, micro_step)

    @pytest.mark.parametrize("most_bytes", [0, 3 * WIDTH * WIDTH * 2, 10**9])
    def test_of_weights_that_are_compared_together_only_the_written_ones_go(self, most_bytes):
        differ = mechanism("guards.shard_writes").differ_from_their_shards
        with engine_for(make_config(3), {"hidden": (WIDTH, 7, 1, WIDTH)}) as engine:
            params = list(engine.module.parameters())
            with deepspeed.zero.GatheredParameters(params):
                copies = [(param, param.detach().clone()) for param in params]
            assert differ(copies, most_bytes) == []
            written = [params[2], params[5], params[-1]]
            for param in written:
                param.ds_tensor.data[0] += 1
            assert [param.ds_id for param in differ(copies, most_bytes)] == [param.ds_id for param in written]

    @pytest.mark.parametrize(
        "name",
        [
            "autocast",
            "side_streams",
            "saved_views",
            "hpz",
            "parameter_offload",
            "reentrant",
            "leaf_modules",
            "frozen_tied_unused",
            "uneven_sizes",
        ],
    )
    def test_variant(self, name):
        as_when_lean(*variant(FIXED, name, 3), steps=3)

    @pytest.mark.parametrize("name", ["evaluate_first", "two_forwards", "external_weight", "edit_a_prefetched_weight"])
    def test_scenario(self, name):
        as_when_lean(make_config(3), SCENARIOS[name][2], SCENARIOS[name][1], steps=3)

    def test_a_master_set_between_forward_and_backward(self):
        def micro_step(engine, batch):
            loss = engine(batch)
            safe_set_full_fp32_param(weight_of(engine), safe_get_full_fp32_param(weight_of(engine)) * 0.5)
            engine.backward(loss)
            return loss

        as_when_lean(
            make_config(3, {"stage3_max_reuse_distance": 0, "stage3_prefetch_bucket_size": 0}), SMALL, micro_step, 3
        )

    def test_lora(self):
        as_when_lean(make_config(3), lora)


class TestGradientPartition(DistributedTest):
    device = "cpu"

    def test_it_is_away_from_forward_until_the_first_gradient(self):
        config = make_config(3, gradient_accumulation_steps=1)
        with simulate() as device, engine_for(config, MODEL) as engine:
            for batch in batches(3):
                forward_backward(engine, batch)
                gradient = safe_get_full_grad(weight_of(engine))
                engine.step()
            assert gradient.any() and torch.equal(safe_get_full_grad(weight_of(engine)), gradient)
            between_steps = device.memory_allocated()
            loss = engine(batch)
            assert device.memory_allocated() < between_steps - MODEL_BYTES // 4
            with pytest.raises(RuntimeError, match="has freed the last step's gradients"):
                safe_get_full_grad(weight_of(engine))
            engine.backward(loss)
            assert safe_get_full_grad(weight_of(engine)).any()
