# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""A block's modules form one group, whose hooks can be taken off, and whose saved views don't pin its weights."""

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator

from deepspeed_overlay.fixes.common.rank_sync import RankSync
from deepspeed_overlay.fixes.zero3.inner_hooks import InnerHooks
from deepspeed_overlay.fixes.zero3.param_group import GroupFinder
from deepspeed_overlay.fixes.zero3.registry import ParamRegistry
from deepspeed_overlay.fixes.zero3.saved_views import unpin_saved_views
from unit.common import DistributedTest


def sharded_block():
    block = torch.nn.Sequential(torch.nn.Linear(4, 4, False), torch.nn.LayerNorm(4), torch.nn.Linear(4, 400, False))
    model = torch.nn.Sequential(block).to(get_accelerator().current_device_name())
    deepspeed.zero.Init(module=model, dtype=torch.float32)
    for module in model.modules():
        module._external_params = {}
    return model, block


def group_of(model, block, most_bytes):
    finder = GroupFinder(model, ParamRegistry(model), most_bytes)
    for module in block:
        finder.note_call(module, list(module.parameters()), {model: True, block: True}, inputs_get_gradients=True)
    finder.note_call(block, [], {model: True}, inputs_get_gradients=True)
    finder.regroup(RankSync(None), read_by_script=())
    return finder.groups.get(block)


class TestParamGroups(DistributedTest):
    world_size = 2

    def test_a_module_that_is_too_large_stays_out_of_its_blocks_group(self):
        model, block = sharded_block()
        assert len(group_of(model, block, most_bytes=10**6).params) == 4
        assert set(group_of(model, block, most_bytes=1000).members) == {id(block[0]), id(block[1])}
        assert group_of(model, block, most_bytes=10) is None

    def test_only_the_norm_keeps_its_hooks_while_they_are_suspended(self):
        (model, block), hooks = sharded_block(), InnerHooks(keeps_stock_bits=False)
        for module in block:
            hooks.add(module, module.register_forward_pre_hook(print), module.register_forward_hook(print))
        hooks.suspend(group_of(model, block, 10**6), call_id=-1, backward_may_bypass_root=True)
        assert [len(module._forward_hooks) for module in block] == [0, 1, 0]
        hooks.resume(call_id=-1)
        assert [len(module._forward_hooks) for module in block] == [1, 1, 1]

    def test_backward_makes_a_saved_view_again_from_a_new_gather(self):
        weight = sharded_block()[1][0].weight
        x = torch.ones(1, 4, device=get_accelerator().current_device_name(), requires_grad=True)
        with deepspeed.zero.GatheredParameters(weight):
            output, expected = x @ weight.t(), weight.detach().sum(0, keepdim=True)
            unpin_saved_views([weight], [output], first_node=0)
            weight.data.zero_()  # a view that had been kept would now give a gradient of zeros
        torch.testing.assert_close(torch.autograd.grad(output.sum(), x)[0], expected)
