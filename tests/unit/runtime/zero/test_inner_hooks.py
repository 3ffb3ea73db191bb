"""On more than two ranks, the modules inside a ZeRO-3 group run as plain torch, and give its bits."""

import contextlib

import deepspeed
import deepspeed.comm as dist
import pytest
import torch
from harness import DistributedTest
from harness.faults import coalescing, race_prone
from harness.linear import with_zero3_linear
from harness.mixers import CHECKPOINTING, Adapted, Mixer, Norm, mixers
from harness.models import WIDTH
from harness.training import LAYER, batches, engine_for, forward_backward, make_config
from torch import nn

CONFIG = make_config(
    3,
    {"stage3_prefetch_bucket_size": 4 * LAYER, "reduce_bucket_size": LAYER},
    gradient_accumulation_steps=1,
    gradient_clipping=0,
)
GROUPED_FROM = 3  # the step by which the groups are known, and planned


def plain(model, batch):
    return model(batch)


def edited_in_place():
    model = mixers()()
    model.blocks[2].q = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(inplace=True))
    return model


def rare_way(model, batch):
    model.blocks[2].takes_the_rare_way = True
    return model(batch)


def member_called_alone(model, batch):
    return model(batch) + model.blocks[2].q(batch).square().mean()


def from_inside(name):
    def loss(model, batch):
        """The block's output has no part in it."""
        model(batch)
        return getattr(model.blocks[2], name).square().mean()

    return loss


def from_inside_by_a_hook(model, batch):
    kept = []
    with model.blocks[2].k.register_forward_hook(lambda *call: kept.append(call[2])):
        model(batch)
    return kept[0].square().mean()


def member_raises(error):
    def loss(model, batch):
        def fail(_):
            raise error

        block, nothing = model.blocks[2], model.blocks[2].inside
        block.inside = fail
        with contextlib.suppress(error):
            model(batch)
        block.inside = nothing
        return model(batch)

    return loss


def member_gathered_by_hand(model, batch):
    def read(block):
        with deepspeed.zero.GatheredParameters(block.v.base.weight):
            assert block.v.base.weight.shape == (WIDTH, WIDTH)

    model.blocks[2].inside = read
    return model(batch)


SCRIPTS = {
    "rare_way": rare_way,
    "member_called_alone": member_called_alone,
    "from_a_norm": from_inside("normed"),
    "from_linear_layers": from_inside("mixed"),
    "from_a_hook": from_inside_by_a_hook,
    "out_of_memory": member_raises(torch.OutOfMemoryError),
    "interrupted": member_raises(KeyboardInterrupt),
    "member_gathered_by_hand": member_gathered_by_hand,
}


class Called:
    """Calls go to the engine, and attributes come from its model."""

    def __init__(self, engine):
        self._engine, self.blocks = engine, engine.module.blocks

    def __call__(self, batch):
        return self._engine(batch)


def assert_plain_torchs_gradients(build, script=plain, deepspeeds_linear=True, exact=True):
    """Only rank 0 has a loss. So a reduced gradient is exactly that rank's, divided by a power of two."""
    linear = with_zero3_linear if deepspeeds_linear else lambda: with_zero3_linear(torch._C._nn.linear)
    share, data = (
        (dist.get_rank() == 0) * dist.get_world_size(),
        batches(GROUPED_FROM + 2, rank=0).view(-1, 2, 2, WIDTH),
    )
    with coalescing(), engine_for(CONFIG, build) as engine, linear():
        engine.optimizer.param_groups[0]["lr"] = 0
        for step, batch in enumerate(data):
            engine.backward((script if step >= GROUPED_FROM else plain)(Called(engine), batch) * share)
            actual = {name: deepspeed.utils.safe_get_full_grad(p) for name, p in engine.module.named_parameters()}
            engine.step()
    torch.manual_seed(0)
    model = build().to(batch.device)
    with with_zero3_linear(torch._C._nn.linear):
        script(model, batch).backward()
    expected = {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in model.named_parameters()}
    assert any(gradient.any() for gradient in expected.values())
    torch.testing.assert_close(actual, expected, **({"rtol": 0, "atol": 0} if exact else {}))


def count_hooks(module):
    return len(module._forward_pre_hooks) + len(module._forward_hooks)


class TestPlainTorchInsideAGroup(DistributedTest):
    world_size = 4
    device = "cpu"  # four ranks that share a card take long for each collective

    @pytest.mark.parametrize(("inside", "around"), CHECKPOINTING)
    def test_plain_torchs_bits(self, inside, around):
        assert_plain_torchs_gradients(mixers(inside, around))

    def test_a_linear_layers_output_may_be_edited_in_place(self):
        assert_plain_torchs_gradients(edited_in_place)

    def test_weights_that_are_frozen_during_one_of_two_forwards(self):
        """Plain torch refuses this under checkpointing, and stock trains."""

        def gradients(checkpointing):
            with engine_for(CONFIG, {"checkpointing": checkpointing}) as engine, with_zero3_linear():
                for batch in batches(GROUPED_FROM + 1).requires_grad_():
                    engine.module.blocks[2].requires_grad_(False)
                    loss = engine(batch)
                    engine.module.blocks[2].requires_grad_(True)
                    engine.backward(loss + engine(2 * batch))
                    found = list(map(deepspeed.utils.safe_get_full_grad, engine.module.parameters()))
                    engine.step()
            return found

        torch.testing.assert_close(gradients("non_reentrant"), gradients(None))

    def test_one_ranks_backward_from_inside_a_block_under_autocast(self):
        with engine_for(CONFIG, mixers()) as engine, with_zero3_linear():
            block = engine.module.blocks[2]
            for step, batch in enumerate(batches(GROUPED_FROM + 1)):
                with torch.autocast(batch.device.type, torch.bfloat16):
                    loss = engine.module(batch)
                is_from_inside = step == GROUPED_FROM and dist.get_rank() == 1
                engine.backward(block.mixed.float().square().mean() if is_from_inside else loss)
                gradient = deepspeed.utils.safe_get_full_grad(block.k.base.weight)
                engine.step()
            assert gradient.any() and gradient.isfinite().all()

    def test_with_torchs_own_linear_function(self):
        assert_plain_torchs_gradients(mixers(), deepspeeds_linear=False)

    @pytest.mark.parametrize("name", SCRIPTS)
    def test_when_the_script_changes_course(self, name):
        """A module that is served on its own has DeepSpeed's identity nodes, which change the last bits."""
        assert_plain_torchs_gradients(
            mixers(), SCRIPTS[name], exact=name not in ("member_called_alone", "from_a_hook")
        )

    @pytest.mark.parametrize(("inside", "around"), [("non_reentrant", None), (None, "non_reentrant")])
    def test_backward_from_inside_a_checkpoint(self, inside, around):
        assert_plain_torchs_gradients(mixers(inside, around), from_inside("mixed"), exact=False)

    def test_backward_from_inside_with_torchs_own_linear_function(self):
        assert_plain_torchs_gradients(mixers(), from_inside("mixed"), deepspeeds_linear=False)

    def test_only_the_norm_has_hooks_while_the_block_runs_and_all_have_them_afterwards(self):
        def look(block):
            hooked.append({type(module) for module in (*block.q.modules(), block.norm) if count_hooks(module)})

        with engine_for(CONFIG, mixers("non_reentrant")) as engine:
            block, hooked = engine.module.blocks[2], []
            block.inside = look
            for batch in batches(GROUPED_FROM + 1):
                forward_backward(engine, batch)
                engine.step()
            assert hooked[-2:] == [{Norm}, set()]  # in forward, and as it is recomputed
            look(block)
            assert hooked[-1] == hooked[0] == {Adapted, Norm, nn.Linear, nn.Identity}

    def test_a_hook_that_the_script_adds_inside_the_block_comes_after_ours(self):
        def add_hook(block):
            block.q.base.register_forward_pre_hook(lambda module, _: shapes.append(module.weight.data.shape))

        with engine_for(CONFIG, mixers()) as engine:
            block, shapes = engine.module.blocks[2], []
            for step, batch in enumerate(batches(GROUPED_FROM + 1)):
                block.inside = add_hook if step == GROUPED_FROM else block.inside
                forward_backward(engine, batch)
                engine.step()
            with torch.no_grad():
                block.q.base(batch)
            assert shapes == [(WIDTH, WIDTH)] * 2


class TestStreams(DistributedTest):
    world_size = 4

    def test_under_late_collectives(self):
        with race_prone():
            assert_plain_torchs_gradients(mixers(around="non_reentrant"))

    def test_a_module_that_also_runs_on_a_stream_of_its_own_waits_for_its_gather(self):
        """That stream needs nothing from the block's, so only our hook orders it after the gather."""

        class Overlapped(Mixer):
            def __init__(self):
                super().__init__()
                self.side, self.stream = nn.Linear(WIDTH, WIDTH), accelerator.Stream()

            def mix(self, x):
                with accelerator.stream(self.stream):
                    offset = self.side(torch.ones(1, WIDTH, device=x.device))
                accelerator.current_stream().wait_stream(self.stream)
                offset.record_stream(accelerator.current_stream())
                return super().mix(x) + offset + self.side(x)

        def build():
            model = mixers()()
            model.blocks[2] = Overlapped()
            return model

        with race_prone():
            accelerator = deepspeed.accelerator.get_accelerator()
            with engine_for(CONFIG, build) as engine:
                losses = []
                for batch in batches(1).expand(GROUPED_FROM + 2, -1, -1):
                    engine.optimizer.param_groups[0]["lr"] = 0
                    losses.append(forward_backward(engine, batch).detach())
                    engine.step()
                torch.testing.assert_close(losses[-1], losses[0])
