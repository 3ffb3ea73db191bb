"""The short walks over a ZeRO-3 model find what torch's own would."""

from unittest import mock

import pytest
import torch
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from harness import DistributedTest
from harness.models import Stack
from harness.subject import mechanism
from harness.training import assert_same, batches, engine_for, forward_backward, make_config, on_stock, train
from torch import nn

walks = mechanism("zero3.walks")


@pytest.fixture(autouse=True)
def _nothing_compiled():
    with mock.patch.object(walks, "compiler_in_use", lambda: False):
        yield


class Secretive(nn.Sequential):
    def named_modules(self, *args, **kwargs):
        yield "", self


@pytest.mark.parametrize("kind", [nn.Sequential, Secretive])
def test_the_modules_and_their_order_are_torchs(kind):
    shared = nn.Sequential(nn.Tanh())
    model = nn.Sequential(nn.Sequential(nn.ReLU(), shared), kind(nn.GELU(), nn.SiLU()), shared, nn.Identity())
    model.register_module("absent", None)
    model[0].register_module("owner", model)
    assert list(walks.modules_of(model)) == list(model.modules())


class WithHiddenCopy(Stack):
    def __init__(self):
        super().__init__()
        self.average = nn.Sequential(nn.Linear(4, 4))

    def named_parameters(self, *args, **kwargs):
        return (pair for pair in super().named_parameters(*args, **kwargs) if not pair[0].startswith("average."))


class TestWalks(DistributedTest):
    world_size = 2

    def test_weights_that_the_model_hides_from_deepspeed(self):
        config = make_config(3)
        expected = train(on_stock(config, overlap_comm=False), WithHiddenCopy)
        assert_same(train(config, WithHiddenCopy, expect_fix=True), expected)

    def test_a_forward_leaves_the_model_as_it_was(self):
        with engine_for(make_config(3)) as engine:
            late = engine.module.late = nn.Identity()
            late._parameters = type(engine.module._parameters)(late)
            seen = []
            with engine.module.blocks[0].register_forward_hook(lambda *_: seen.append(late._parameters._in_forward)):
                forward_backward(engine, batches(1)[0])
            assert seen == [True] and not late._parameters._in_forward
            assert "modules" not in vars(engine.module)

    def test_a_walk_that_the_script_has_put_on_its_model_is_used_and_stays(self):
        with engine_for(make_config(3)) as engine:
            own = engine.module.modules = mock.Mock(wraps=engine.module.modules)
            engine(batches(1)[0])
            assert own.call_count >= 2 and engine.module.modules is own

    def test_a_weight_that_the_script_has_gathered_is_released(self):
        with engine_for(make_config(3), {"skipped": [3]}) as engine:
            forward_backward(engine, batches(1)[0])
            engine.empty_partition_cache()
            assert walks.has_nothing_to_release(engine.module)
            weight = engine.module.blocks[3].up.weight
            weight.all_gather()
            assert not walks.has_nothing_to_release(engine.module)
            engine.empty_partition_cache()
            assert weight.ds_status is ZeroParamStatus.NOT_AVAILABLE and weight.shape == torch.Size([0])
