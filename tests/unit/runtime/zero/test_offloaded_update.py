"""The offloaded update gives DeepSpeedCPUAdam's bits, however the CPU and the device share it."""

import copy
import gc
import warnings
import weakref
from unittest import mock

import deepspeed
import pytest
import torch
from deepspeed import utils
from deepspeed.accelerator import get_accelerator
from deepspeed.ops.adam import DeepSpeedCPUAdam
from harness import DistributedTest
from harness.cpu_adam import REGISTERED, small_pieces
from harness.offload import (
    CLIPPED,
    JOBS,
    PATHS,
    as_on_stock,
    build,
    config_for,
    halves_the_state,
    run,
    unseen_gradients,
    weight_of,
    with_a_device,
)
from harness.subject import mechanism
from harness.training import batches, fixes_of, local_weights
from harness.variants import UNEVEN


def reads_a_gradient(engine):
    with torch.inference_mode():
        return utils.safe_get_full_grad(weight_of(engine)) if engine.global_steps >= 2 else None


def sets_a_gradient(engine):
    """No 16-bit number has this value."""
    if engine.global_steps >= 1:
        shape = getattr(weight_of(engine), "ds_shape", weight_of(engine).shape)
        utils.safe_set_full_grad(weight_of(engine), torch.full(shape, 0.0123456, device=engine.device))


def hooks_adam(engine):
    def clamp(optimizer, *_):
        for group in optimizer.param_groups:
            for master in group["params"]:
                master.data.clamp_(-0.1, 0.1).sub_(master.grad)

    if engine.global_steps == 2:
        engine.basic_optimizer.register_step_post_hook(clamp)
        if engine.optimizer.offloaded_update is None:  # on a GPU, stock ZeRO-3 would copy the weights before the hook
            engine.optimizer._can_copy_back_from_cpu_adam = lambda _: False


def steps_adam_itself(engine):
    if engine.global_steps == 2:
        engine.basic_optimizer.step()


def copies_the_state(engine):
    if engine.zero_optimization_stage() == 3:
        return [len(master) for master in copy.deepcopy(engine.optimizer.state_dict())["fp32_flat_groups"]]
    return None


def clips_the_masters_gradients(engine):
    masters = [master for group in engine.optimizer.param_groups for master in group["params"]]
    norms = [master.grad.view(-1).norm() for master in masters]
    return norms, torch.nn.utils.clip_grad_norm_(masters, 0.05) if masters else None


def edits_slices_of_the_masters_gradients(engine):
    """In 16 bits the edit would round to nothing."""
    for master in engine.basic_optimizer.state:
        master.grad[:50].mul_(1.001), master.grad.view(-1).narrow(0, 50, 50).mul_(1.001)


def reads_slices_of_them(engine):
    slices = [master.grad[:100] for master in engine.basic_optimizer.state]
    for param in engine.module.parameters():  # the newest ZeRO-3 clips a gradient only once it is asked for it
        utils.safe_get_full_grad(param)
    return [each.clone() for each in slices]


def copies_adams_state(engine):
    return [moments["exp_avg"] for moments in copy.deepcopy(engine.basic_optimizer.state).values()]


def replaces_adam(engine):
    if engine.global_steps == 2:
        groups = [{"params": group["params"] or [torch.ones(1)]} for group in engine.optimizer.param_groups]
        engine.optimizer.optimizer = DeepSpeedCPUAdam(groups, lr=0.5)


def offloads_and_reloads(engine):
    if not hasattr(engine.optimizer, "offload_states"):
        pytest.skip("stock lacks this feature")
    states = [deepspeed.runtime.zero.offload_config.OffloadStateTypeEnum.contiguous_grad_buffer]
    engine.optimizer.offload_states(include=states)
    engine.optimizer.reload_states()


SCRIPTS = {
    "reads_a_gradient": {"before_step": reads_a_gradient},
    "reads_it_after_the_step": {"after_step": reads_a_gradient},
    "sets_a_gradient": {"before_step": sets_a_gradient},
    "halves_the_state": {"after_step": halves_the_state},
    "copies_the_state": {"after_step": copies_the_state},
    "clips_the_masters_gradients": {"before_step": clips_the_masters_gradients},
    "edits_slices_of_the_masters_gradients": {"before_step": edits_slices_of_the_masters_gradients},
    "reads_slices_of_them_after_the_step": {"after_step": reads_slices_of_them},
    "copies_adams_state": {"after_step": copies_adams_state},
    "replaces_adam": {"after_step": replaces_adam},
    "hooks_adam": {"after_step": hooks_adam},
    "steps_adam_itself": {"before_step": steps_adam_itself},
    "offloads_and_reloads": {"after_step": offloads_and_reloads},
}


class TestOffloadedUpdate(DistributedTest):
    timeout = 400  # the first compiles CPU Adam

    @pytest.mark.parametrize("path", PATHS)
    def test_offloaded_parity(self, path):
        top_level, adam, model = JOBS["clipped"]
        as_on_stock(config_for(path, top_level), lambda make: run(make(), 3), model=model, **adam)

    @pytest.mark.parametrize("path", ["zero2", "zero3"])
    @pytest.mark.parametrize("name", list(JOBS)[1:])
    def test_offloaded_jobs(self, name, path):
        top_level, adam, model = JOBS[name]
        steps = 6 if name in ("one_group", "fp16_overflow") else 2
        as_on_stock(config_for(path, top_level), lambda make: run(make(), steps), model=model, **adam)

    @pytest.mark.parametrize("path", ["zero2", "zero3"])
    @pytest.mark.parametrize("name", SCRIPTS)
    def test_offloaded_scripts(self, name, path):
        config = config_for(path, {**CLIPPED, "gradient_accumulation_steps": 1})
        as_on_stock(config, lambda make: run(make(), 4, **SCRIPTS[name]))

    @pytest.mark.parametrize("path", ["zero2", "zero3"])
    def test_offloaded_resume(self, path, tmp_path):
        def job(make):
            run(first := make(), 2)
            first.save_checkpoint(str(tmp_path))
            (second := make()).load_checkpoint(str(tmp_path))
            outcome = run(second, 2, after_step=halves_the_state)
            second.save_checkpoint(str(tmp_path))
            if second.optimizer.offloaded_update is not None:  # no use by DeepSpeed has counted as the script's
                assert {master.grad.dtype for master in second.basic_optimizer.state} == {torch.bfloat16}
            return outcome

        with mock.patch.dict("os.environ", TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="1"):  # as 0.15.4 needs
            as_on_stock(config_for(path), job)

    @pytest.mark.parametrize("stepped", ["engine", "bare_optimizer"])
    def test_a_step_in_the_middle_of_an_accumulation(self, stepped):
        def job(make):
            run(engine := make(), 1)
            engine.backward(engine(batches(1, torch.bfloat16)[0]))
            engine.set_gradient_accumulation_boundary(True)
            (engine if stepped == "engine" else engine.optimizer).step()
            return local_weights(engine)

        as_on_stock(config_for("zero2"), job)

    @pytest.mark.parametrize("actions", ["last more step", "more read more step", "more zero last step"])
    def test_unfinished_sums_stay_apart_from_the_gradient(self, actions):
        def job(make):
            run(engine := make(), 1)
            for action, batch in zip(actions.split(), batches(4, torch.bfloat16), strict=False):
                engine.set_gradient_accumulation_boundary(action in ("last", "step"))
                if action == "step":
                    engine.optimizer.step()  # the engine's would finish the sums
                elif action == "read":
                    utils.safe_get_full_grad(weight_of(engine))
                elif action == "zero":
                    engine.basic_optimizer.zero_grad(set_to_none=False)
                else:
                    engine.backward(engine(batch))
            return local_weights(engine)

        as_on_stock(config_for("zero2"), job)

    def test_noise_on_the_masters_gradients_reaches_an_unused_weight_too(self):
        def add_noise(engine):
            for group in engine.optimizer.param_groups:
                group["params"][0].grad.add_(0.01)

        as_on_stock(config_for("zero2"), lambda make: run(make(), 2, add_noise), model={"skipped": [0, 3]})

    @pytest.mark.parametrize(
        "reads", ["nothing", "whole", "slice", "old_slice", "hooks_slice", "in_a_hook", "later", "later_slice"]
    )
    def test_a_weight_that_falls_idle_has_no_earlier_steps_gradient(self, reads):
        """It leaves the planned buckets within the first step. Otherwise its bucket would be sent with zeros."""

        def job(make):
            def look(_):
                seen.append(utils.safe_get_full_grad(engine.module.blocks[0].up.weight))

            engine, seen = make(), []
            masters = [group["params"][0] for group in engine.optimizer.param_groups]
            slices = [master.grad[:] for master in masters if reads == "old_slice"]
            if reads == "hooks_slice":
                weight_of(engine).register_hook(lambda _: slices.extend(master.grad[:] for master in masters))
            for number, batch in enumerate(batches(4, torch.bfloat16)):
                engine.backward(engine(batch))
                get_accelerator().synchronize()
                engine.module.skipped = [0, 1]
                if number == 3 and reads == "later_slice":
                    seen += [master.grad[:].float().clone() for master in masters]
                if number == 3 and reads == "later":
                    utils.safe_get_full_grad(weight_of(engine))
                engine.step()
                if number == 1:
                    slices += [master.grad.narrow(0, 0, 100) for master in masters if reads == "slice"]
                    seen += [master.grad.float().clone() for master in masters if reads == "whole"]
                    seen += [gradient.float().clone() for gradient in slices]
                if number == 1 and reads == "in_a_hook":
                    weight_of(engine).register_hook(look)
            return seen, local_weights(engine)

        with mock.patch.object(mechanism("zero12.order"), "_PATIENCE", 1):
            as_on_stock(config_for("zero2", {**CLIPPED, "gradient_accumulation_steps": 2}), job)

    @pytest.mark.parametrize("path", ["zero1", "zero2", "zero3"])
    @pytest.mark.parametrize("micro_batch", [2, 3])
    @pytest.mark.parametrize("by", ["hook", "function"])
    def test_a_slice_taken_in_backward_follows_the_gradient(self, path, micro_batch, by):
        """Some gradients have reached the host by then and some haven't, and one block has fallen idle."""

        def job(make):
            def take_slices(_):
                slices.extend(master.grad[:] for master in engine.basic_optimizer.state)

            class TakesSlices(torch.autograd.Function):
                forward = staticmethod(lambda _, hidden: hidden.clone())
                backward = staticmethod(lambda _, gradient: take_slices(gradient) or gradient)

            def in_backward(_, __, hidden):
                if engine.micro_steps == micro_batch and by == "hook":
                    hidden.register_hook(take_slices)
                return TakesSlices.apply(hidden) if engine.micro_steps == micro_batch and by == "function" else hidden

            def look(engine):
                engine.module.skipped = [3]
                for param in engine.module.parameters() if slices else ():
                    utils.safe_get_full_grad(param)  # the newest ZeRO-3 clips a gradient only once it is asked for it
                return [each.clone() for each in slices]

            engine, slices = make(), []
            engine.module.blocks[0].register_forward_hook(in_backward)
            outcome = run(engine, 3, before_step=look, after_step=look)
            assert slices
            return outcome

        with mock.patch.object(mechanism("zero12.order"), "_PATIENCE", 1):
            as_on_stock(config_for(path, {**CLIPPED, "gradient_accumulation_steps": 2}), job)

    @pytest.mark.parametrize("through", ["safe_set_full_grad", "master"])
    def test_a_hook_edits_the_gradients_that_stocks_buckets_have_brought(self, through):
        """Stock's copies to unpinned memory have ended by the time that the hook runs."""

        def job(make):
            def halve(_):
                if through == "master":
                    for master in engine.basic_optimizer.state:
                        master.grad.mul_(0.5)
                else:
                    weight = engine.module.blocks[3].up.weight
                    utils.safe_set_full_grad(weight, utils.safe_get_full_grad(weight) / 2)

            run(engine := make(), 1)
            engine.module.blocks[1].register_forward_hook(lambda _, __, hidden: hidden.register_hook(halve) and None)
            return run(engine, 3)

        unpinned = {"device": "cpu", "pin_memory": False}
        config = config_for("zero2", {**CLIPPED, "gradient_accumulation_steps": 1}, unpinned)
        del config["zero_optimization"]["overlap_comm"]
        as_on_stock(config, job, device_helps=False)

    @pytest.mark.parametrize("path", ["zero2", "zero3"])
    @pytest.mark.parametrize("accumulation", ["managed", "unmanaged"])
    def test_deepspeeds_own_uses_leave_the_gradients_in_16_bits(self, path, accumulation, tmp_path):
        top_level = {"gradient_accumulation_steps": 2, "managed_gradient_accumulation": accumulation == "managed"}
        with with_a_device(), mock.patch.dict("os.environ", TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="1"):  # as 0.15.4 needs
            engine = build(config_for(path, CLIPPED | top_level))
            for number, batch in enumerate(batches(6, torch.bfloat16), 1):
                engine.module.skipped = [number % 2]
                engine.backward(engine(batch))
                if accumulation == "managed" or number % 2 == 0:
                    engine.step()
                if number == 2:
                    engine.save_checkpoint(tmp_path), deepspeed.comm.barrier(), engine.load_checkpoint(tmp_path)
                    engine.optimizer.offloaded_update.device_state._sums.grow(10**9)
            assert {gradient.dtype for gradient in unseen_gradients(engine)} == {torch.bfloat16}
            engine.destroy()
            del engine

    def test_an_overflow_still_counts_after_the_script_has_zeroed_that_gradient(self):
        def job(make):
            run(engine := make(), 6)
            skipped = engine.skipped_steps
            for factor, batch in zip((1e9, 1), batches(2, torch.float16), strict=True):
                engine.basic_optimizer.zero_grad(set_to_none=False), engine.optimizer.zero_grad()
                engine.backward(engine(batch) * factor)
            engine.step()
            assert engine.skipped_steps == skipped + 1
            return local_weights(engine)

        as_on_stock(config_for("zero2", JOBS["fp16_overflow"][0] | {"gradient_accumulation_steps": 1}), job)

    @pytest.mark.parametrize("accumulation", [1, 2])
    def test_a_zero2_sum_crosses_to_the_host_once_and_is_not_zeroed_there(self, accumulation):
        with small_pieces():
            run(engine := build(config_for("zero2", {**CLIPPED, "gradient_accumulation_steps": accumulation})), 1)
            gradients = [master.grad for master in engine.basic_optimizer.state]
            host, written = [(gradient.data_ptr(), 2 * len(gradient)) for gradient in gradients], []

            def noting(method):
                def call(tensor, *args, **kwargs):
                    written.append(tensor.numel() * (any(0 <= tensor.data_ptr() - at < n for at, n in host)))
                    return method(tensor, *args, **kwargs)

                return call

            with mock.patch.multiple(torch.Tensor, copy_=noting(torch.Tensor.copy_), zero_=noting(torch.Tensor.zero_)):
                for batch in batches(accumulation, torch.bfloat16):
                    engine.backward(engine(batch))
                    engine.step()
            numel = sum(map(len, gradients))
            del engine, gradients
        assert sum(written) == pytest.approx(accumulation * numel, rel=0.02)

    def test_a_zero3_gradient_is_not_fetched_back_from_the_host(self):
        with small_pieces():
            run(engine := build(config_for("zero3", {**CLIPPED, "gradient_accumulation_steps": 1})), 1)
            host = {gradient.untyped_storage().data_ptr() for gradient in unseen_gradients(engine)}
            fetched, to = [], torch.Tensor.to

            def noting(tensor, *args, **kwargs):
                fetched.append(kwargs.get("non_blocking") and tensor.untyped_storage().data_ptr() in host)
                return to(tensor, *args, **kwargs)

            with mock.patch.object(torch.Tensor, "to", noting):
                engine.backward(engine(batches(1, torch.bfloat16)[0]))
            del engine
        assert fetched and not any(fetched)

    def test_without_pinned_memory(self):
        config = config_for("zero2", offload={"device": "cpu", "pin_memory": False})
        as_on_stock(config, lambda make: run(make(), 2), device_helps=False)

    def test_a_device_that_rounds_differently_is_left_out(self):
        pieces = mechanism("offload.pieces")
        step = pieces.step_in_torch

        def one_bit_off(settings, correction, *others):
            step(settings, correction._replace(root_factor=correction.root_factor * (1 + 2**-23)), *others)

        with mock.patch.object(pieces, "step_in_torch", one_bit_off), mock.patch.object(pieces, "announce") as said:
            as_on_stock(config_for("zero2"), lambda make: run(make(), 2), device_helps=False)
        said.assert_called_once()

    @pytest.mark.parametrize("path", ["zero2", "zero3"])
    def test_the_host_holds_14_bytes_a_weight_until_the_engine_is_deleted(self, path, tmp_path):
        any_file = mock.patch.dict("os.environ", TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="1")  # as 0.15.4 needs
        with small_pieces(), warnings.catch_warnings(), any_file:
            warnings.filterwarnings("error", ".*lr_scheduler.step")
            run(engine := build(config_for(path)), 2)
            engine.save_checkpoint(str(tmp_path))
            engine.load_checkpoint(str(tmp_path))
            engine.zero_grad(), engine.optimizer.zero_grad(), run(engine, 1)
            adam, update = engine.basic_optimizer, weakref.ref(engine.optimizer.offloaded_update)
            assert {master.grad.dtype for master in adam.state} == {torch.bfloat16}
            if get_accelerator().device_name() == "cpu":  # ZeRO-2 also pins room for its largest weight
                assert 14 <= sum(REGISTERED.values()) / sum(map(len, adam.state)) < 15
            del engine
            while gc.collect():
                pass
            assert update() is None
            del adam


class TestOffloadOnOneRank(DistributedTest):
    world_size = 1
    timeout = 400

    @pytest.mark.parametrize("path", PATHS)
    def test_offloaded_parity(self, path):
        def job(make):
            engine = make()
            assert bool(fixes_of(engine)) == (engine.optimizer.offloaded_update is not None and path != "zero3")
            return run(engine, 3)

        as_on_stock(config_for(path), job, model={**UNEVEN, "checkpointing": "non_reentrant", "tied": [5]})
