"""A `memory_budget` keeps an offloaded optimizer's state on the device, and the script can't tell."""

import contextlib
import copy
import gc
import io
import math
from unittest import mock

import deepspeed.comm as dist
import pytest
import torch
from deepspeed import utils
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.zero import GatheredParameters
from harness import DistributedTest
from harness.models import WIDTH
from harness.offload import (
    CLIPPED,
    JOBS,
    PATHS,
    as_on_stock,
    build,
    config_for,
    halves_the_state,
    run,
    weight_of,
    with_a_device,
)
from harness.subject import mechanism
from harness.training import batches, forward_backward
from torch.utils._python_dispatch import _disable_current_modes

FILLED = 5  # steps, after which the state is on the device


def with_a_budget(path, top_level=CLIPPED, budget="1000GB"):
    gc.collect()  # an earlier engine's peak would count
    config = config_for(path, top_level | {"gradient_accumulation_steps": 1})
    return config | {"zero_overlay": {"memory_budget": budget}}


def device_state(engine):
    return engine.optimizer.offloaded_update and engine.optimizer.offloaded_update.device_state


def step(engine, length=4):
    forward_backward(engine, batches(length // 4, engine.get_data_types()[0]).flatten(0, 1))
    engine.step()


def fill(engine):
    """Makes a step, or as many as it takes for the state to be on the device."""
    step(engine)
    while engine.global_steps - engine.skipped_steps <= FILLED:
        step(engine)
    assert not device_state(engine) or device_state(engine).held_bytes() > 0
    return engine


def moments_of(engine):
    return list(engine.basic_optimizer.state.values())[0]


def replaces_a_moment(engine):
    for state, numel in zip(engine.basic_optimizer.state.values(), engine.partition_sizes, strict=True):
        state["exp_avg"] = torch.zeros(numel)


def pickles_the_state(engine):
    torch.save(list(engine.basic_optimizer.state.values()), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def keeps_a_view(engine):
    view = moments_of(engine)["exp_avg"][:64]
    for _ in range(3):
        step(engine)
    return view


def hooks_adam(engine):
    engine.basic_optimizer.register_step_post_hook(lambda *_: None)


SCRIPTS = {
    "halves_the_state": halves_the_state,
    "edits_a_moment": lambda engine: moments_of(engine)["exp_avg_sq"].data.mul_(4).sum(),
    "reads_a_gradient": lambda engine: utils.safe_get_full_grad(weight_of(engine)),
    "copies_the_state": lambda engine: copy.deepcopy(moments_of(engine)),
    "pickles_the_state": pickles_the_state,
    "replaces_a_moment": replaces_a_moment,
    "keeps_a_view": keeps_a_view,
    "hooks_adam": hooks_adam,
}


class TestSameBits(DistributedTest):
    timeout = 400  # the first compiles CPU Adam

    @pytest.mark.parametrize(
        ("path", "name"), [*((path, "clipped") for path in PATHS), ("zero2", "fp16_overflow"), ("zero3", "fp32")]
    )
    def test_state_stays_on_the_device(self, path, name):
        def job(make):
            state, kept = device_state(engine := fill(make())), mechanism("offload.device_state").KeptPartition
            assert not state or state.held_bytes() == state.wanted_bytes()
            with mock.patch.object(kept, "_host_rows", side_effect=AssertionError("it has crossed the link")):
                fill(engine)
            return run(engine, 1)

        top_level, adam, model = JOBS[name]
        as_on_stock(with_a_budget(path, top_level), job, model=model, **adam)

    @pytest.mark.parametrize("path", ["zero2", "zero3"])
    def test_a_script_finds_the_state_as_on_stock(self, path):
        def job(make):
            seen, _, _ = run(engine := make(), 1)
            engine.partition_sizes = [len(master) for master in engine.basic_optimizer.state]
            for script in SCRIPTS.values():
                seen.append(copy.deepcopy(script(fill(fill(engine)))))
            return seen, run(engine, 1)

        as_on_stock(with_a_budget(path), job)

    @pytest.mark.parametrize("path", ["zero2", "zero3"])
    def test_resume(self, path, tmp_path):
        def job(make):
            fill(engine := make()).save_checkpoint(str(tmp_path))
            fill(fill(engine)).load_checkpoint(str(tmp_path))
            return run(fill(fill(engine)), 1)

        with mock.patch.dict("os.environ", TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="1"):  # as 0.15.4 needs
            as_on_stock(with_a_budget(path), job)

    def test_adam_has_its_state_when_it_outlives_the_engine(self):
        with with_a_device():
            expected = copy.deepcopy(moments_of(fill(build(with_a_budget("zero2")))))
            adam = fill(build(with_a_budget("zero2"))).basic_optimizer
            while gc.collect():
                pass
            assert not mechanism("offload.device_state")._partitions
            torch.testing.assert_close(next(iter(adam.state.values())), expected, rtol=0, atol=0)
            del adam

    def test_a_device_that_begins_to_round_differently_gives_the_state_back(self):
        def job(make):
            engine = fill(make())
            with mock.patch.object(
                mechanism("offload.pieces").PiecewiseAdam, "_gives_the_same_bits", lambda *_: False
            ):
                return run(engine, 1)

        as_on_stock(with_a_budget("zero2"), job)

    def test_a_read_that_we_cannot_see_raises(self):
        with with_a_device():
            engine = fill(build(with_a_budget("zero2")))
            # We would see the simulator's look. Without CUDA, all unreadable tensors of a process have one text.
            with _disable_current_modes(), pytest.raises(RuntimeError):
                torch.as_tensor(moments_of(engine)["exp_avg"], dtype=torch.float64)
            assert torch.as_tensor(moments_of(engine)["exp_avg"].detach(), dtype=torch.float64).any()
            del engine


def peaks_and_held(path, budget, lengths, capacity=math.inf):
    """A negative length is for an evaluation that calls the model and not the engine."""
    peaks, held = [], []
    with with_a_device():
        engine, memory = build(with_a_budget(path, budget=budget), groups=1), get_accelerator().memory
        memory.capacity = capacity
        for length in lengths:
            get_accelerator().reset_peak_memory_stats()
            if length > 0:
                step(engine, length)
            else:
                with torch.no_grad():
                    engine.module(torch.ones(1, 1, dtype=torch.bfloat16).expand(-length, WIDTH))
            peaks.append(memory.peak_bytes)
            held.append(device_state(engine).held_bytes())
        del engine
    return peaks, held


class TestMemory(DistributedTest):
    device, timeout = "cpu", 400

    @pytest.mark.parametrize(
        "later", [[72, 160, 64, 160], [-400, 64, -400], [-4, 160, 160, 160]], ids=["training", "evaluation", "both"]
    )
    @pytest.mark.parametrize("path", ["zero2", "zero3"])
    def test_a_larger_batch_finds_room_under_a_cap_on_the_allocator(self, path, later):
        lengths = [64] * 7 + later
        lean, _ = peaks_and_held(path, 0, lengths)
        peaks, held = peaks_and_held(path, budget := max(lean) + 20_000, lengths, capacity=budget)
        assert max(peaks) <= budget and held[6] > 30_000 > held[-1]

    def test_the_state_goes_back_before_any_list_of_blocks_runs_between_steps(self):
        with with_a_device():
            engine = build(with_a_budget("zero2"))
            engine.module.encoder = torch.nn.Sequential(torch.nn.Tanh())
            fill(engine).module.encoder(torch.ones(1))
            assert device_state(engine).held_bytes() == 0
            del engine

    def test_a_gather_of_the_scripts_finds_room(self):
        with with_a_device():
            state = device_state(engine := fill(build(with_a_budget("zero3"))))
            engine._spending.budget.nbytes = get_accelerator().memory_allocated() + 10_000
            with GatheredParameters([weight_of(engine)]):
                assert state.held_bytes() > 0
            with GatheredParameters(list(engine.module.parameters())):
                assert state.held_bytes() == 0
            del engine, state

    def test_a_larger_batch_of_another_engine_finds_room(self):
        with with_a_device():
            actor, critic = (build(with_a_budget("zero2")) for _ in range(2))
            for _ in range(FILLED + 2):
                step(actor), step(critic)
            assert device_state(actor).held_bytes() > 0
            step(critic, 64)
            assert device_state(actor).held_bytes() == 0
            del actor, critic

    def test_a_device_without_the_memory_is_not_filled_again(self):
        kept = mechanism("offload.device_state").KeptPartition
        with with_a_device(), mock.patch.object(kept, "_host_rows", side_effect=torch.OutOfMemoryError) as upload:
            engine = build(with_a_budget("zero2"))
            for _ in range(FILLED + 3):
                step(engine)
            assert upload.call_count == 1 and moments_of(engine)["exp_avg"].any()
            upload.side_effect = None  # which has kept its traceback
            del engine

    def test_the_state_stays_when_nothing_is_spare_under_the_peak(self):
        with with_a_device():
            engine = fill(build(with_a_budget("zero2")))
            with mock.patch.object(mechanism("offload.pieces"), "allocated_bytes", lambda: (0, 0)):
                fill(engine)
            del engine

    @pytest.mark.parametrize("how", ["empty_partition_cache", "offload_states", "destroy"])
    def test_the_state_is_handed_back(self, how):
        with with_a_device():
            state = device_state(engine := fill(build(with_a_budget("zero3"))))
            with contextlib.suppress(AssertionError):  # DeepSpeed refuses offload_states to an offloaded job
                getattr(engine, how)()
            assert state.held_bytes() == 0
            del engine, state

    def test_a_script_that_uses_the_state_after_every_step_keeps_it_on_the_host(self):
        with with_a_device():
            engine, held = fill(build(with_a_budget("zero2"))), []
            for _ in range(5):
                moments_of(engine)["exp_avg"].sum()
                step(engine)
                held.append(device_state(engine).held_bytes() > 0)
            assert held == [True, True, False, False, False]
            del engine

    def test_a_budget_is_among_the_logs_remedies_if_the_device_could_keep_the_state(self):
        """Which remedy the log names depends on how long the step has waited."""
        with with_a_device():
            engine = build(with_a_budget("zero2", budget="auto"))
            (remedy,) = (remedy for remedy in engine._first_steps.remedies if "memory_budget" in remedy.setting)
            assert not remedy.would_help()
            step(engine)
            assert remedy.would_help()
            del engine, remedy

    def test_the_log_says_what_the_budget_was_spent_on(self):
        with with_a_device(), contextlib.redirect_stdout(io.StringIO()) as log:
            fill(fill(build(with_a_budget("zero2"))))
        assert log.getvalue().count("GB on optimizer state\n") == (dist.get_rank() == 0)
