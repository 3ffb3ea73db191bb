"""Scripts that do something between or inside passes get stock's result, or a message that names the cure."""

import contextlib
import copy
from unittest import mock

import deepspeed
import deepspeed.comm as dist
import pytest
import torch
from deepspeed.runtime.zero import GatheredParameters
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from deepspeed.utils import safe_set_full_fp32_param
from harness import DistributedTest
from harness.faults import race_prone
from harness.lifetimes import initialize, step
from harness.models import WIDTH, Stack
from harness.scenarios import with_block
from harness.subject import mechanism
from harness.training import LAYER, assert_same, batches, engine_for, forward_backward, make_config, on_stock, train
from harness.twists import TWISTS, twisted
from harness.variants import cases

ONE_BUCKET = {"reduce_bucket_size": 10**5}
PERSISTENCE = {"none": 0, "biases": WIDTH, "all": LAYER}
ALWAYS = list(range(12))


def zero3(persistent="none", **zero):
    zero = {"stage3_param_persistence_threshold": PERSISTENCE[persistent], **ONE_BUCKET, **zero}
    return make_config(3, zero, gradient_accumulation_steps=1)


def as_on_stock(config, model=None, micro_step=forward_backward, steps=4):
    expected = train(on_stock(config, overlap_comm=False), model, steps, micro_step)
    with race_prone():
        run = train(config, model, steps, micro_step, expect_fix=True)
    assert_same(run, expected)


@contextlib.contextmanager
def warnings_given(muster_seconds=1):
    said = []
    with (
        mock.patch.object(
            deepspeed.utils.logger, "warning", lambda text: said.append(text) if "weight" in text else None
        ),
        mock.patch.object(mechanism("common.consensus"), "MUSTER_SECONDS", muster_seconds),
    ):
        yield said


def score(model):
    with torch.no_grad():
        return model(batches(1)[0])


class TestTwists(DistributedTest):
    @pytest.mark.parametrize("when", [ALWAYS, [5]], ids=["always", "late"])
    @pytest.mark.parametrize(("name", "stage"), cases(TWISTS))
    def test_stocks_result(self, name, stage, when):
        as_on_stock(make_config(stage, ONE_BUCKET), {"hidden": (WIDTH,) * 3}, twisted({name: when}), 3)


class TestGradientHooks(DistributedTest):
    @pytest.mark.parametrize("bucket", [3 * LAYER, LAYER // 2])
    def test_zero3_gradients_leave_with_stocks_buckets(self, bucket):
        twists = twisted({"module_hook_clips": ALWAYS, "weight_hook_logs": ALWAYS})
        as_on_stock(zero3(reduce_bucket_size=bucket), None, twists)

    @pytest.mark.parametrize("stage", [1, 2])
    def test_the_users_bucket_replaces_the_smaller_one(self, stage):
        with (
            mock.patch.object(mechanism("reduce_ring.attach"), "_BUCKET_BYTES", 4 * LAYER),
            mock.patch.object(mechanism("reduce_ring.attach"), "BATCH_BYTES_PER_RANK", 0),
        ):
            as_on_stock(make_config(stage, ONE_BUCKET), None, twisted({"module_hook_clips": [2, 3]}))

    @pytest.mark.parametrize("name", ["module_hook_clips", "activation_hook_clips"])
    @pytest.mark.parametrize("stage", [2, 3])
    def test_on_one_rank(self, stage, name):
        as_on_stock(make_config(stage, ONE_BUCKET), None, twisted({name: ALWAYS}, only_on_rank=1), 2)

    @pytest.mark.parametrize("persistent", ["none", "all"])
    def test_on_one_zero3_rank_from_a_later_step(self, persistent):
        as_on_stock(zero3(persistent), None, twisted({"module_hook_clips": [3]}, only_on_rank=1))

    @pytest.mark.parametrize("stage", [2, 3])
    def test_one_that_the_other_ranks_cant_learn_of_in_time_is_warned_of(self, stage):
        def micro_step(engine, batch):
            def hooking_in_backward(x):
                output = type(block).forward(block, x)
                return mechanism("common.backward_marks").mark(
                    output, lambda: hooks and x.register_hook(lambda _: None)
                )

            block, hooks = engine.module.blocks[2], dist.get_rank() and engine.micro_steps in (2, 4)
            with mock.patch.object(block, "forward", hooking_in_backward):
                return forward_backward(engine, batch)

        with warnings_given() as said:
            as_on_stock(make_config(stage), None, micro_step, 3)
        assert [".grad" in text for text in said] == [True] * dist.get_rank()

    def test_the_flops_profilers_hooks_dont_count(self):
        config = make_config(2, flops_profiler={"enabled": True, "profile_step": 1, "detailed": False})
        with warnings_given() as said, race_prone(), engine_for(config) as engine:
            step(engine, 6)
            assert not engine.optimizer.ring_reduction.hooks.on and said == []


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
        "zero", [{}, {"stage3_max_reuse_distance": 0, "stage3_prefetch_bucket_size": 10**6}], ids=["reuse", "prefetch"]
    )
    def test_of_uneven_length(self, mode, zero):
        def micro_step(engine, batch):
            engine.eval()
            fixed = engine.optimizer.gradient_release is not None  # stock can't train after inference_mode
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

    def test_on_one_rank_before_a_pass_that_doesnt_and_the_advised_cure(self):
        with engine_for(zero3("all")) as engine, warnings_given() as said:
            step(engine, 2)
            before = score(engine)
            if dist.get_rank():
                engine.module.blocks[2].up.weight.ds_tensor.data.add_(0.25)
            assert score(engine) == before
            assert [" blocks.2.up.weight " in text for text in said] == [True] * dist.get_rank()
            engine.empty_partition_cache()
            assert score(engine) != before

    def test_an_edit_of_a_persistent_copy_lasts_as_on_stock(self):
        def micro_step(engine, batch):
            engine.module.blocks[0].up.bias.data.clamp_(min=0)
            return forward_backward(engine, batch)

        as_on_stock(zero3("biases"), None, micro_step)


class Clamping(torch.nn.Linear):
    calls, through_data = 0, False

    def forward(self, x):
        self.calls += 1
        if self.calls > 3:
            with torch.no_grad():
                (self.weight.data if self.through_data else self.weight).clamp_(-0.02, 0.02)
        return super().forward(x)


class LateBorrower(Stack):
    calls, ranks = 0, (0, 1)

    def forward(self, x):
        self.calls += 1
        loss = super().forward(x)
        return (
            loss + self.blocks[0].up.weight.square().sum()
            if self.calls > 3 and dist.get_rank() in self.ranks
            else loss
        )


class TestReadsAndEdits(DistributedTest):
    def test_a_penalty_on_every_weight_after_warm_up(self):
        def micro_step(engine, batch):
            loss = engine(batch)
            if engine.micro_steps > 2:
                loss = loss + sum(param.pow(2).sum() for param in engine.module.parameters())
            engine.backward(loss)
            return loss

        as_on_stock(zero3(), None, micro_step, 5)

    def test_a_weight_that_a_parent_begins_to_borrow(self):
        as_on_stock(zero3(), LateBorrower, steps=5)

    def test_a_read_on_one_rank_and_the_advised_cure(self):
        def read(*_):
            norms.append(engine.module.blocks[0].up.weight.detach().norm().item())

        norms = []
        with engine_for(zero3()) as engine, warnings_given() as said:
            step(engine, 3)
            with engine.module.blocks[-1].register_forward_hook(read) if dist.get_rank() else contextlib.nullcontext():
                step(engine, 2)
            assert [" blocks.0.up.weight " in text for text in said] == [True] * dist.get_rank()
            with GatheredParameters(engine.module.blocks[0].up.weight):
                read()
        assert all(norms[dist.get_rank() :]) and len(norms) == 1 + 2 * dist.get_rank()

    @pytest.mark.parametrize("first_read", [3, 4])
    def test_a_read_in_a_pass_that_leaves_the_plan(self, first_read):
        def micro_step(engine, batch):
            engine.module.skipped = {4} if engine.micro_steps == 4 else set()
            loss = engine(batch)
            norm = engine.module.blocks[0].up.weight.data.norm() if engine.micro_steps >= first_read else 0
            engine.backward(loss)
            return loss + norm

        as_on_stock(zero3(), None, micro_step, 5)

    def test_a_read_on_one_rank_in_such_a_pass_gathers_nothing(self):
        with engine_for(zero3()) as engine, warnings_given() as said:
            step(engine, 3)
            engine.module.skipped = {4}
            loss = engine(batches(1)[0])
            assert not dist.get_rank() or engine.module.blocks[0].up.weight.data.numel() == 0
            engine.backward(loss)
        assert [" blocks.0.up.weight " in text for text in said] == [True] * dist.get_rank()

    def test_a_copy_taken_before_backward(self):
        with engine_for(zero3()) as engine:
            step(engine, 3)
            engine(batches(1)[0])
            twin = copy.deepcopy(engine.module.blocks[0].up.weight)
        assert type(twin) is torch.nn.Parameter and twin.shape == (WIDTH, WIDTH)

    def test_an_edit_in_a_later_forward(self):
        with warnings_given(60) as said:
            as_on_stock(zero3(), with_block(lambda: Clamping(WIDTH, WIDTH, bias=False)), steps=6)
        assert [" blocks.1.weight " in text for text in said] == [True]

    def test_one_through_data_is_named_and_the_advised_cure(self):
        with (
            warnings_given() as said,
            engine_for(zero3(), with_block(lambda: Clamping(WIDTH, WIDTH, False))) as engine,
        ):
            layer = engine.module.blocks[1]
            layer.through_data = True
            step(engine, 5)
            assert [" blocks.1.weight " in text and "sooner" in text for text in said] == [True]
            with GatheredParameters(layer.weight, modifier_rank=0):
                layer.weight.data.clamp_(-0.02, 0.02)
            with GatheredParameters(layer.weight):
                assert layer.weight.abs().max() == 0.02

    def test_weights_are_plain_parameters_between_steps(self):
        with engine_for(zero3()) as engine:
            step(engine, 3)
            assert {type(param) for param in engine.module.parameters()} == {torch.nn.Parameter}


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
