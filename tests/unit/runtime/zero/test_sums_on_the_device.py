"""A `memory_budget` keeps an offloaded job's gradient sums on the device, and the script can't tell."""

import gc
import random
import weakref
from unittest import mock

import pytest
import torch
from deepspeed import utils
from deepspeed.runtime.zero.offload_config import OffloadStateTypeEnum
from harness import DistributedTest
from harness.offload import (
    CLIPPED,
    JOBS,
    as_on_stock,
    build,
    config_for,
    run,
    unseen_gradients,
    weight_of,
    with_a_device,
)
from harness.training import batches

ACCUMULATION = 3


def with_a_budget(path, top_level=CLIPPED):
    gc.collect()  # an earlier engine's peak would count
    config = config_for(path, top_level | {"gradient_accumulation_steps": ACCUMULATION})
    return config | {"zero_overlay": {"memory_budget": "1000GB"}}


def sums_of(engine):
    return engine.optimizer.offloaded_update and engine.optimizer.offloaded_update.device_state._sums


def fill(engine):
    while engine.global_steps - engine.skipped_steps < 6:
        for batch in batches(ACCUMULATION, engine.get_data_types()[0]):
            engine.backward(engine(batch))
            engine.step()
    assert not sums_of(engine) or sums_of(engine).held_bytes() == sums_of(engine).wanted_bytes() > 0
    return engine


@pytest.mark.parametrize("path", ["zero2", "zero3"])
class TestSumsOnTheDevice(DistributedTest):
    timeout = 400  # the first compiles CPU Adam

    def test_only_the_last_backward_of_a_step_reaches_the_host(self, path):
        def job(make):
            engine, on_host = fill(make()), []
            for number, batch in enumerate(batches(ACCUMULATION, torch.bfloat16) * 2, 1):
                engine.backward(engine(batch))
                if sums_of(engine):
                    on_host.append(torch.cat(unseen_gradients(engine)))
                    assert torch.equal(on_host[-1], on_host[0]) == (
                        number < ACCUMULATION or (path == "zero2" and number % ACCUMULATION > 0)
                    )
                engine.step()
            return run(engine, 1)

        as_on_stock(with_a_budget(path), job)

    @pytest.mark.parametrize("name", ["clipped", "fp16_overflow"])
    def test_idle_weights_overflows_and_sums_that_go_back_in_the_middle_of_a_step(self, path, name):
        # On a GPU, stock ZeRO-3 raises as it looks for an overflow in the buffer that `reload_states` has put there.
        offloads_states = (path, name) != ("zero3", "fp16_overflow")

        def job(make):
            engine, draw = fill(make()), random.Random(0)
            for number, batch in enumerate(batches(8 * ACCUMULATION, engine.get_data_types()[0])):
                engine.module.skipped = draw.sample(range(6), draw.randrange(3))
                engine.backward(engine(batch) * (1e9 if name == "fp16_overflow" and number == 9 else 1))
                if number == 19 and offloads_states:
                    engine.optimizer.offload_states(include=[OffloadStateTypeEnum.lp_grads])
                    engine.optimizer.reload_states()
                elif number in (3, 7, 19):
                    engine.empty_partition_cache()
                if number in (3, 7, 19):
                    assert not sums_of(engine) or not sums_of(engine).held_bytes()
                if number == 23:
                    seen = utils.safe_get_full_grad(weight_of(engine))
                engine.step()
            return seen, engine.skipped_steps, run(engine, 1)

        top_level, adam, _ = JOBS[name]
        as_on_stock(with_a_budget(path, top_level), job, **adam)

    def test_the_sums_go_when_the_script_stops_accumulating(self, path):
        with with_a_device():
            (engine := fill(build(with_a_budget(path)))).set_train_batch_size(
                engine.train_batch_size() // ACCUMULATION
            )
            run(engine, 1)
            assert not sums_of(engine).held_bytes()
            engine.destroy()

    def test_an_engine_that_is_collected_is_destroyed(self, path):
        with with_a_device():
            engine = fill(build(with_a_budget(path)))
            engine.own, kind, sums = [engine], type(engine.optimizer), weakref.ref(sums_of(engine))
            destroyed, destroy = [], kind.destroy
            with mock.patch.object(kind, "destroy", lambda optimizer: destroyed.append(destroy(optimizer))):
                del engine
                while gc.collect():
                    pass
            assert destroyed and sums() is None
