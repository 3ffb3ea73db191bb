"""Scripts that do something between or inside passes get stock's result, or a message that names the cure."""

import time
from unittest import mock

import deepspeed.comm as dist
import pytest
import torch
from deepspeed.runtime.zero import GatheredParameters
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from deepspeed.utils import safe_get_full_grad, safe_set_full_fp32_param, safe_set_full_grad
from harness import DistributedTest
from harness.faults import race_prone
from harness.lifetimes import initialize, step
from harness.models import WIDTH
from harness.parity import as_on_stock
from harness.subject import mechanism
from harness.training import (
    LAYER,
    SMALL_MODEL,
    batches,
    engine_for,
    forward_backward,
    make_config,
    on_any_rank,
    on_stock,
)
from harness.twists import TWISTS, twisted
from harness.variants import cases

ONE_BUCKET = {"reduce_bucket_size": 10**5}
PERSISTENCE = {"none": 0, "biases": WIDTH, "all": LAYER}
ALWAYS = list(range(12))


def zero3(persistent="none", **zero):
    zero = {"stage3_param_persistence_threshold": PERSISTENCE[persistent], **ONE_BUCKET, **zero}
    return make_config(3, zero, gradient_accumulation_steps=1)


def score(model):
    with torch.no_grad():
        return model(batches(1)[0])


class TestTwists(DistributedTest):
    @pytest.mark.parametrize("when", [ALWAYS, [5]], ids=["always", "late"])
    @pytest.mark.parametrize(("name", "stage"), cases(TWISTS))
    def test_stocks_result(self, name, stage, when):
        as_on_stock(
            make_config(stage, {**ONE_BUCKET, **SMALL_MODEL}), {"hidden": (WIDTH,) * 3}, twisted({name: when}), 3
        )


class TestGradientHooks(DistributedTest):
    @pytest.mark.parametrize("bucket", [3 * LAYER, LAYER // 2])
    def test_zero3_gradients_leave_with_stocks_buckets(self, bucket):
        twists = twisted({"module_hook_clips": ALWAYS, "weight_hook_logs": ALWAYS})
        as_on_stock(zero3(reduce_bucket_size=bucket), None, twists)

    @pytest.mark.parametrize("stage", [1, 2])
    def test_the_users_bucket_replaces_the_smaller_one(self, stage):
        with mock.patch.object(mechanism("zero12.setup"), "_BUCKET_BYTES", 4 * LAYER):
            as_on_stock(make_config(stage, ONE_BUCKET), None, twisted({"module_hook_clips": [2, 3]}))

    @pytest.mark.parametrize("name", ["module_hook_clips", "activation_hook_clips"])
    @pytest.mark.parametrize("stage", [2, 3])
    def test_on_one_rank(self, stage, name):
        as_on_stock(make_config(stage, ONE_BUCKET), None, twisted({name: ALWAYS}, only_on_rank=1), 2)

    @pytest.mark.parametrize("persistent", ["none", "all"])
    def test_on_one_zero3_rank_from_a_later_step(self, persistent):
        as_on_stock(zero3(persistent), None, twisted({"module_hook_clips": [3]}, only_on_rank=1))

    @pytest.mark.parametrize("ranks", [None, 1], ids=["all_ranks", "one_rank"])
    @pytest.mark.parametrize("overlap", [None, False, True])
    def test_from_a_later_zero2_micro_batch(self, overlap, ranks):
        config = make_config(2, {**ONE_BUCKET, "overlap_comm": overlap}, gradient_accumulation_steps=3)
        with mock.patch.multiple(mechanism("zero12.setup"), _BUCKET_BYTES=8 * LAYER):
            as_on_stock(config, None, twisted({"module_hook_clips": [4, 7, 8]}, only_on_rank=ranks), 3)

    def test_one_that_all_ranks_begin_finds_the_reduced_gradients_of_stocks_buckets(self):
        """The plan's buckets would end elsewhere."""
        config = make_config(2, {"reduce_bucket_size": 3 * LAYER // 2, "overlap_comm": False})
        as_on_stock(config, None, twisted({"module_hook_clips": [4]}), 3)

    def test_on_one_rank_in_a_backward_with_collectives_of_its_own(self):
        def micro_step(engine, batch):
            block, communicate = engine.module.blocks[2], lambda: engine.micro_steps >= 4 and on_any_rank(True)
            with mock.patch.object(block, "forward", lambda x: mark(type(block).forward(block, x), communicate)):
                return twisted({"module_hook_clips": [5]}, only_on_rank=1)(engine, batch)

        mark = mechanism("common.backward_marks").mark
        with mock.patch.multiple(mechanism("zero12.setup"), _BUCKET_BYTES=8 * LAYER):
            as_on_stock(make_config(2, {**ONE_BUCKET, "overlap_comm": None}), None, micro_step)

    @pytest.mark.parametrize("register", ["register_hook", "register_prehook"])
    @pytest.mark.parametrize("stage", [2, 3])
    def test_on_accumulate_grad_nodes(self, stage, register):
        def micro_step(engine, batch):
            if engine.micro_steps == 2:
                weight, later = engine.module.blocks[1].up.weight, engine.module.blocks[3].up.weight
                with GatheredParameters(weight, enabled=stage == 3):
                    engine.node = torch.autograd.graph.get_gradient_edge(weight).node
                getattr(engine.node, register)(
                    lambda *_: later.grad is None or later.grad.clamp_(-1e-3, 1e-3) is None or None
                )
            return forward_backward(engine, batch)

        as_on_stock(make_config(stage, ONE_BUCKET), None, micro_step, 3)

    @pytest.mark.parametrize("stage", [2, 3])
    def test_one_that_one_rank_makes_in_mid_backward(self, stage):
        def micro_step(engine, batch):
            def hooking_in_backward(x):
                output = type(block).forward(block, x)
                return mechanism("common.backward_marks").mark(
                    output, lambda: hooks and x.register_hook(lambda _: None)
                )

            block, hooks = engine.module.blocks[2], dist.get_rank() and engine.micro_steps in (2, 4)
            with mock.patch.object(block, "forward", hooking_in_backward):
                return forward_backward(engine, batch)

        as_on_stock(make_config(stage), None, micro_step, 3)

    @pytest.mark.parametrize("stage", [2, 3])
    @pytest.mark.parametrize("use", ["get", "set"])
    @pytest.mark.parametrize(("block", "advice"), [(0, "Do it after backward, or in a hook"), (4, "already taken")])
    def test_an_autograd_function_that_asks_for_a_gradient_is_refused(self, stage, use, block, advice):
        def ask():
            weight = engine.module.blocks[block].up.weight
            safe_get_full_grad(weight) if use == "get" else safe_set_full_grad(weight, torch.ones(WIDTH, WIDTH))

        with engine_for(make_config(stage, ONE_BUCKET)) as engine:
            for _ in range(4):
                step(engine, 1)
            mark = mechanism("common.backward_marks").mark
            engine.module.blocks[0].register_forward_hook(lambda _, __, output: mark(output, ask))
            with pytest.raises(RuntimeError, match=advice):
                step(engine, 1)

    def test_an_engine_without_the_fixes_is_not_refused_for_anothers_sake(self):
        offload = {"offload_optimizer": {"device": "cpu"}}
        with engine_for(make_config(2)) as fixed, engine_for(on_stock(make_config(2, offload))) as stock:
            seen, weight = [], stock.module.blocks[0].up.weight
            weight.register_hook(lambda _: seen.append(safe_get_full_grad(weight)))
            step(fixed, 1), step(stock, 1)
        assert len(seen) == 1

    @pytest.mark.parametrize("when", [ALWAYS, [5]], ids=["always", "late"])
    @pytest.mark.parametrize("on", ["input", "encoders_output", "encoders_weight"])
    @pytest.mark.parametrize("stage", [2, 3])
    def test_one_from_before_the_forward_on_what_feeds_the_model(self, stage, on, when):
        def micro_step(engine, batch):
            def clip(_):
                for param in engine.module.parameters():
                    if param.grad is not None:
                        param.grad.clamp_(-1e-3, 1e-3)

            if not engine.micro_steps:
                encoder[:] = [torch.ones(WIDTH, device=batch.device, requires_grad=True)]
            if on == "encoders_weight" and engine.micro_steps == when[0]:
                encoder[0].register_hook(clip)
            batch = batch.clone().requires_grad_() if on == "input" else batch * encoder[0]
            if on != "encoders_weight" and engine.micro_steps in when:
                batch.register_hook(clip)
            return forward_backward(engine, batch)

        encoder = []
        as_on_stock(make_config(stage, ONE_BUCKET), None, micro_step)

    @pytest.mark.parametrize("stage", [2, 3])
    def test_inputs_that_need_a_gradient_are_no_hook(self, stage):
        with race_prone(), engine_for(make_config(stage)) as engine:
            for number, batch in enumerate(batches(8)):
                forward_backward(engine, batch.requires_grad_() if number < 4 else 2 * batch.requires_grad_())
                assert not engine.optimizer.reducer.hooks.may_look
                engine.step()

    def test_a_hook_that_first_comes_in_a_recomputation_finds_the_offloaded_gradients(self):
        """The earlier gradients have gone to the thread. ``safe_get_full_grad`` tries ``.grad``, and is refused."""

        def micro_step(engine, batch):
            def plant(_, __, output):
                if output.requires_grad and engine.micro_steps == 2:
                    output.register_hook(lambda _: weight.set_full_hp_grad(weight.get_full_hp_grad() / 2))

            weight = engine.module.blocks[4].up.weight
            with engine.module.blocks[1].register_forward_hook(plant):
                return forward_backward(engine, batch)

        zero = {"offload_optimizer": {"device": "cpu", "pin_memory": False}, "overlap_comm": None}
        config = make_config(2, zero, {"reduce_budget": "1GB"}, gradient_accumulation_steps=1)
        as_on_stock(config, {"checkpointing": "reentrant"}, micro_step)

    def test_one_on_an_activation_while_the_flops_profiler_runs(self):
        profiler = {"enabled": True, "profile_step": 1, "detailed": False}
        config = make_config(2, ONE_BUCKET, flops_profiler=profiler)
        as_on_stock(config, None, twisted({"activation_hook_clips": [3]}))

    def test_the_flops_profilers_hooks_dont_count(self):
        config = make_config(2, flops_profiler={"enabled": True, "profile_step": 1, "detailed": False})
        with race_prone(), engine_for(config) as engine:
            for _ in range(6):
                step(engine, 1)
                assert not engine.optimizer.reducer.hooks.may_look


class TestEvaluation(DistributedTest):
    def test_of_uneven_length_before_training_with_the_hooks_taken_off(self):
        """As TRL generates."""

        def micro_step(engine, batch):
            offload = engine.optimizer.parameter_offload
            with GatheredParameters(list(engine.module.parameters())):
                for hook in (*offload.forward_hooks, *offload.backward_hooks):
                    hook.remove()
                offload.forward_hooks, offload.backward_hooks = [], []
                scores = [score(engine.module) for _ in range(3 + dist.get_rank())]
            offload._register_deepspeed_module(offload.module)
            return forward_backward(engine, batch) + sum(scores)

        as_on_stock(zero3(), None, micro_step, 2)

    @pytest.mark.parametrize("mode", ["no_grad", "inference_mode", "enable_grad"])
    @pytest.mark.parametrize(
        "zero",
        [SMALL_MODEL, {"stage3_max_reuse_distance": 0, "stage3_prefetch_bucket_size": 10**6}],
        ids=["reuse", "prefetch"],
    )
    def test_of_uneven_length(self, mode, zero):
        def micro_step(engine, batch):
            engine.eval()
            fixed = engine.optimizer.reducer is not None  # stock can't train after inference_mode
            with getattr(torch, mode if fixed else mode.replace("inference_mode", "no_grad"))():
                scores = [engine(batch).item() for _ in range((1 + 2 * dist.get_rank()) * (engine.micro_steps == 3))]
            engine.train()
            return forward_backward(engine, batch) + sum(scores)

        as_on_stock(zero3("biases", **zero), None, micro_step, 5)

    def test_on_one_rank_alone(self):
        def micro_step(engine, batch):
            alone = score(engine) if engine.micro_steps == 3 and dist.get_rank() == 0 else 0
            return forward_backward(engine, batch) + alone

        as_on_stock(zero3("all"), None, micro_step, 5)

    @pytest.mark.parametrize("distance", [0, 5 * LAYER, 10**9])
    def test_keeps_what_stock_keeps(self, distance):
        def kept(config):
            with engine_for(config, {"bias": False}) as engine:
                step(engine, 3)
                score(engine)
                return [param.ds_status is ZeroParamStatus.AVAILABLE for param in engine.module.parameters()]

        config = zero3(stage3_max_reuse_distance=distance, stage3_prefetch_bucket_size=0)
        assert kept(config) == kept(on_stock(config, overlap_comm=False))


WRITES = {
    "in_place": lambda param: param.ds_tensor.add_(0.25),
    "through_data": lambda param: param.ds_tensor.data.add_(0.25),
    "mask_that_spares_a_rank": lambda param: param.ds_tensor.mul_(dist.get_rank()),
    "master_weight": lambda param: safe_set_full_fp32_param(param, torch.ones(param.ds_shape, device=param.device)),
}


class TestWrittenShards(DistributedTest):
    """The reference is an engine that has released its copies. Stock's can be stale."""

    @staticmethod
    def scores(persistent, write, trains=True, call=score):
        def run(released):
            engine = initialize(zero3(persistent), trains=trains)
            for _ in range(2):
                step(engine, 1) if trains else score(engine)
            results = []
            for evaluated in (False, True):  # just after a step, and with the copies that an evaluation keeps
                for param in engine.module.blocks[int(evaluated)].up.parameters():
                    write(param)
                if released:
                    engine.optimizer.empty_partition_cache()
                results.append(call(engine))
            engine.destroy()
            return torch.stack(results)

        with race_prone():
            return run(released=False), run(released=True)

    @pytest.mark.parametrize("write", WRITES)
    @pytest.mark.parametrize("persistent", PERSISTENCE)
    def test_the_next_pass_sees_it(self, persistent, write):
        assert torch.equal(*self.scores(persistent, WRITES[write]))

    @pytest.mark.parametrize("persistent", ["biases", "all"])
    def test_in_an_ema_model(self, persistent):
        assert torch.equal(*self.scores(persistent, WRITES["through_data"], trains=False))

    def test_a_part_of_the_model_sees_it(self):
        assert torch.equal(*self.scores("all", WRITES["through_data"], call=lambda e: score(e.module.blocks[0])))

    def test_on_one_rank_before_a_pass_that_gathers(self):
        def write(param):
            return param.ds_tensor.data.add_(0.25) if dist.get_rank() else None

        assert torch.equal(*self.scores("biases", write, call=lambda engine: forward_backward(engine, batches(1)[0])))

    def test_on_one_rank_before_a_pass_that_doesnt_and_a_collective_of_the_scripts(self):
        """The other rank can't gather, so the pass is stock's. The next one that all ranks meet for sees the write."""
        with engine_for(zero3("all")) as engine:
            step(engine, 2)
            before = score(engine)
            if dist.get_rank():
                engine.module.blocks[2].up.weight.ds_tensor.data.add_(0.25)
            assert not on_any_rank(score(engine) != before)
            engine.empty_partition_cache()
            assert score(engine) != before

    def test_a_late_rank_after_such_a_pass_is_no_deadlock(self):
        with engine_for(zero3("all")) as engine:
            step(engine, 2)
            WRITES["through_data"](engine.module.blocks[2].up.weight)
            if dist.get_rank() == 0:
                score(engine)
            on_any_rank(True)
            time.sleep(2.5 * dist.get_rank())
            assert step(engine, 2).isfinite()

    @pytest.mark.parametrize("write", WRITES)
    def test_a_small_model_sees_it_between_two_forwards(self, write):
        with engine_for(zero3(**SMALL_MODEL)) as engine:
            step(engine, 3)
            before = engine(batches(1)[0])
            WRITES[write](engine.module.blocks[2].up.weight)
            assert engine(batches(1)[0]) != before

    def test_an_edit_of_a_persistent_copy_lasts_as_on_stock(self):
        def micro_step(engine, batch):
            engine.module.blocks[0].up.bias.data.clamp_(min=0)
            return forward_backward(engine, batch)

        as_on_stock(zero3("biases"), None, micro_step)


ODD_CONFIGS = {
    "zero_true": {"zero_optimization": True},
    "zero_false": {"zero_optimization": False},
    "zero_empty": {"zero_optimization": {}},
    "numbers_as_text": {
        "zero_optimization": {"stage": 3, "stage3_max_live_parameters": "1000", "overlap_comm": "true"}
    },
    "numbers_as_floats": {"zero_optimization": {"stage": 2, "reduce_bucket_size": 2e3, "overlap_comm": 1}},
    "least_bucket_2": {"zero_optimization": {"stage": 2, "reduce_bucket_size": 1, "overlap_comm": True}},
    "least_bucket_3": {"zero_optimization": {"stage": 3, "reduce_bucket_size": 1}},
    "nothing_live": {"zero_optimization": {"stage": 3, "stage3_max_live_parameters": 0}},
    "auto_sizes": {
        "zero_optimization": {"stage": 3, "reduce_bucket_size": "auto", "stage3_max_reuse_distance": "auto"}
    },
    "offload_to_none": {"zero_optimization": {"stage": 3, "offload_param": {"device": "none"}}},
    "old_offload_key": {"zero_optimization": {"stage": 2, "cpu_offload": True, "overlap_comm": True}},
    "timed": {"zero_optimization": {"stage": 3}, "wall_clock_breakdown": True},
}


class TestConfigs(DistributedTest):
    device = "cpu"

    @pytest.mark.parametrize("name", ODD_CONFIGS)
    def test_what_stock_accepts(self, name):
        def losses(config):
            with engine_for(config, {"hidden": (WIDTH,) * 2}) as engine:
                return torch.stack([step(engine) for _ in range(2)])

        config = {**make_config(0), **ODD_CONFIGS[name]}
        expected = losses({**config, "zero_overlay": on_stock(make_config(0))["zero_overlay"]})
        with race_prone():
            assert torch.equal(losses(config), expected)


@pytest.mark.parametrize(
    ("backends", "blocking_wait", "blocks"),
    [
        ("cuda:nccl", "0", False),
        ("cpu:gloo,cuda:nccl", "0", False),
        ("cuda:nccl", "1", True),
        ("cpu:gloo,cuda:gloo", "0", True),
        ("cpu:mpi,cuda:mpi", "0", True),
    ],
)
def test_which_backends_make_the_host_wait(monkeypatch, backends, blocking_wait, blocks):
    monkeypatch.setenv("TORCH_NCCL_BLOCKING_WAIT", blocking_wait)
    monkeypatch.setattr(torch.distributed, "get_backend_config", lambda _: backends)
    assert mechanism("common.rank_sync").blocks_the_host(None, torch.device("cuda")) == blocks


@pytest.mark.parametrize(
    ("variable", "value", "losing", "not_losing"),
    [
        ("TORCH_NCCL_BLOCKING_WAIT", "1", ["2.6.0", "2.7.1+cu128", "2.16.0"], ["2.8.0", "2.14.1"]),
        ("TORCH_NCCL_ENABLE_TIMING", "true", ["2.16.0a0+git1"], ["2.15.0"]),
        ("TORCH_DIST_USE_NCCL2", None, ["2.15.0"], ["2.14.1"]),
        ("TORCH_DIST_USE_NCCL2", "0", [], ["2.15.0"]),
    ],
)
def test_a_setting_that_costs_a_gain_is_named(monkeypatch, variable, value, losing, not_losing):
    monkeypatch.delenv(variable, raising=False) if value is None else monkeypatch.setenv(variable, value)
    lost_gains = mechanism("common.engine_log").lost_gains
    assert [version for version in losing + not_losing if variable in str(lost_gains(version, True))] == losing
