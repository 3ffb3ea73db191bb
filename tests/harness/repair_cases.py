"""Jobs that stock DeepSpeed trains to the wrong weights on some releases. Each checks itself against plain torch."""

import argparse
import contextlib
import functools
import math
import os
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import deepspeed
import deepspeed.comm as dist
import pytest
import torch
from deepspeed import utils
from deepspeed.checkpoint import ds_to_universal
from deepspeed.pipe import PipelineModule
from deepspeed.runtime.zero.offload_config import OffloadStateTypeEnum
from packaging.version import Version
from torch import nn
from torch.utils.checkpoint import checkpoint

from .older_releases import RELEASE
from .plain_torch import (
    OFFLOAD,
    WIDTH,
    Net,
    Reference,
    assert_trains_as_plain_torch,
    batch,
    config_for,
    device,
    engine_of,
    one_backward,
    square_loss,
    weights_of,
)

BF16_WITH_FP32_SUMS = {"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}}
IN_16_BITS = 0.012  # of a weight, after the rounding of three steps


class Case(NamedTuple):
    """A job, the repair that it makes log, the releases on which stock gets it wrong, and those that run it."""

    job: Callable
    repair: str | None
    wrong: tuple[str, str]
    runs_on: tuple[str, str]

    @property
    def can_run(self):
        return Version(self.runs_on[0]) <= RELEASE <= Version(self.runs_on[1])

    @property
    def is_wrong_on_stock(self):
        return self.can_run and Version(self.wrong[0] or "0") <= RELEASE <= Version(self.wrong[1] or "99")

    def run(self, folder):
        torch.manual_seed(0)
        fresh = {"mpu": None, "mesh_device": None, "_ZERO_PARAM_INTRA_PARALLEL_GROUP": None}
        with mock.patch.multiple(utils.groups, **fresh):
            self.job(folder)


CASES = {}


def case(repair, first="", last="", since="0", until="99", **variants):
    """Registers `job(folder, **arguments)` once for each variant."""

    def register(job):
        for suffix, arguments in (variants or {"": {}}).items():
            name = f"{job.__name__}-{suffix}".rstrip("-")
            CASES[name] = Case(functools.partial(job, **arguments), repair, (first, last), (since, until))
        return job

    return register


def stages(*numbers, suffix="", **more):
    return {f"stage{number}{suffix}": {"stage": number, **more} for number in numbers}


# The division by the accumulation


def torch_style(engine, loss, number):
    loss(engine, dist.get_rank(), number).backward()


@case("chained_outputs", since="0.18.3", **stages(2, 3))
def one_engine_feeds_another(_, stage):
    encoder, decoder = Net(), Net()
    reference = Reference(nn.ModuleList([encoder, decoder]))

    def loss(nets, rank, number):
        hidden = nets[0](batch(nets[0], rank, number)).tanh()
        return nets[1](hidden).square().mean() + hidden.mean()

    with engine_of(encoder, config_for(stage, 3)) as first, engine_of(decoder, config_for(stage, 3)) as second:
        for number in range(6):
            loss([first, second], dist.get_rank(), number).backward()
            first.step()
            second.step()
        for step in range(2):
            reference.backward(step, loss, 3)
            reference.update()
        reference.assert_matches(nn.ModuleList([encoder, decoder]))


class WithLoss(Net):
    def forward(self, x):
        logits = super().forward(x)
        return logits.square().mean(), logits, logits


@case("chained_outputs", since="0.18.3", torch_style={"backward": torch_style})
@case("loss_division", "0.18.3", "0.19.5", engine={"backward": one_backward})
def logits_beside_the_loss(_, backward):
    def loss(net, rank, number):
        own, logits, _ = net(batch(net, rank, number))
        return own + logits.mean()

    assert_trains_as_plain_torch(config_for(2, 3), WithLoss(), loss, backward)


@case("loss_division", "0.18.3", "0.19.5")
def penalty_on_a_weight(_):
    def loss(net, rank, number):
        return square_loss(net, rank, number) + next(net.parameters()).square().sum()

    assert_trains_as_plain_torch(config_for(2, 3), loss=loss)


@case("loss_division", "0.18.3", "0.18.3")
def the_script_divides(_):
    def backward(engine, loss, number):
        engine.backward(loss(engine, dist.get_rank(), number) / 3, scale_wrt_gas=False)

    assert_trains_as_plain_torch(config_for(3, 3), backward=backward)


@case("unsynced_division", "0.16.4", "0.18.2", since="0.16.4")
def no_sync(_):
    model = Net()
    reference = Reference(model)
    with engine_of(model, config_for(1, 3)) as engine:
        for number in range(3):
            engine.set_gradient_accumulation_boundary(number == 2)
            with contextlib.nullcontext() if number == 2 else engine.no_sync():
                one_backward(engine, square_loss, number)
        engine.step()
        reference.backward(0, accumulation=3)
        reference.update()
        reference.assert_matches(model)


@case(None, "0.16.4", "0.19.2")
def two_pipeline_stages(_):
    def error(output, target):
        return (output - target).square().mean()

    layers = [nn.Linear(WIDTH, WIDTH) for _ in range(2)]
    reference = Reference(nn.Sequential(*layers))
    data = [(batch(reference.model, 0, number), batch(reference.model, 1, number)) for number in range(3)]
    model = PipelineModule(layers, num_stages=2, loss_fn=error, partition_method="uniform")
    with engine_of(model, config_for(1, 3)) as engine:
        engine.train_batch(iter(data))
        sum(error(reference.model(inputs), target) / 3 for inputs, target in data).backward()
        reference.update()
        own = dist.get_rank()
        torch.testing.assert_close(weights_of(layers[own]), weights_of(reference.model[own]), rtol=0, atol=1e-5)


# The sums of gradients


@case("dropped_micro_batches", "0.17.6", "0.18.2", stage2={"stage": 2, "zero": {}})
@case("offloaded_sums", last="0.18.9", stage2_offload={"stage": 2, "zero": OFFLOAD})
@case(None, last="0", **stages(1, 3, zero={}), **stages(1, 3, suffix="_offload", zero=OFFLOAD))
def four_micro_batches(_, stage, zero):
    assert_trains_as_plain_torch(config_for(stage, 4, zero, gradient_clipping=0.5))


def skipping_a_layer(net, rank, number):
    """With two micro-batches to a step: in the first of one step, the last of another, and both of a third."""
    return square_loss(net, rank, number, skip=2 if number in (2, 5, 6, 7) else None)


@case("offloaded_sums", last="0.19.9", stage2_offload={"stage": 2, "zero": OFFLOAD})
@case("zero3_sums", last="0.19.9", stage3={"stage": 3, "zero": {}}, stage3_offload={"stage": 3, "zero": OFFLOAD})
def a_layer_misses_micro_batches(_, stage, zero):
    """The fixes are off, as they may have to be."""
    config = config_for(stage, 2, zero, zero_overlay={"reduce_ring": False, "event_release": False})
    assert_trains_as_plain_torch(config, loss=skipping_a_layer, steps=5)


@case("offloaded_sums", last="0.19.9", since="0.19.5", stage2_offload={"stage": 2, "zero": OFFLOAD})
@case("zero3_sums", last="0.19.9", since="0.19.5", stage3_offload={"stage": 3, "zero": OFFLOAD})
@case("zero3_sums", last="0.19.9", since="0.19.4", stage3={"stage": 3, "zero": {}})
def a_layer_misses_a_step_that_the_script_ends(_, stage, zero):
    """No backward is known to be the step's last."""
    for switches in ({}, {"reduce_ring": False, "event_release": False}):
        config = config_for(stage, 2, zero, managed_gradient_accumulation=False, zero_overlay=switches)
        assert_trains_as_plain_torch(config, loss=skipping_a_layer, steps=5)


@case("forced_step", **stages(1, zero={}), **stages(1, 2, suffix="_offload", zero=OFFLOAD))
@case("forced_step", "0.17.6", stage2={"stage": 2, "zero": {}})
@case("zero3_sums", last="0.19.9", stage3_offload={"stage": 3, "zero": OFFLOAD})
def a_step_follows_a_skipped_backward(_, stage, zero):
    """The second step has no last backward, and the third no first one."""

    def loss(net, rank, number):
        return square_loss(net, rank, number) * (number not in (5, 6))

    def backward(engine, loss, number):
        if number not in (5, 6):
            one_backward(engine, loss, number)

    for switches in ({}, {"reduce_ring": False, "event_release": False}):
        config = config_for(stage, 3, zero, gradient_clipping=0.5, zero_overlay=switches)
        assert_trains_as_plain_torch(config, loss=loss, backward=backward, steps=4)


@case("second_backward", "0.17.6", "0.19.9", stage2={"stage": 2})
@case(None, last="0.19.9", stage2_offload={"stage": 2, "zero": OFFLOAD})
@case(None, last="0", stage3={"stage": 3})
@case(None, bf16_sums={"stage": 1, "data_types": {"grad_accum_dtype": "bf16"}})
def two_backwards_in_a_step(_, stage, **settings):
    def loss(net, rank, number):
        return square_loss(net, rank, number) + square_loss(net, rank, number + 50)

    def backward(engine, _, number):
        one_backward(engine, square_loss, number)
        one_backward(engine, square_loss, number + 50)

    within = 2e-3 if "data_types" in settings else 1e-5
    assert_trains_as_plain_torch(config_for(stage, **settings), loss=loss, backward=backward, within=within)


@case(None, last="0", since="0.18.3", until="0.19.9", **stages(2), **stages(2, suffix="_offload", zero=OFFLOAD))
@case(None, last="0", since="0.19.8", bf16_sums={"stage": 1, "data_types": {"grad_accum_dtype": "bf16"}})
def zeroed_and_repeated(_, stage, **settings):
    """Stock gets this right, since it doesn't keep the first backward's gradients."""

    def backward(engine, loss, number):
        one_backward(engine, loss, number + 50)
        (engine.optimizer if number else engine).zero_grad()
        one_backward(engine, loss, number)

    assert_trains_as_plain_torch(config_for(stage, **settings), backward=backward, within=2e-3)


@case(None, last="0", since="0.18.3", until="0.19.9", on_the_device={"zero": {}}, offload={"zero": OFFLOAD})
def discriminator_of_a_gan(_, zero):
    """Stock gets this right too. The generator's backward leaves gradients, which the script zeroes on the module."""
    with engine_of(Net(), config_for(2, zero=zero)) as generator:

        def backward(discriminator, loss, number):
            generator.backward(discriminator(generator(batch(generator, 0, number))).mean())
            generator.step()
            discriminator.module.zero_grad()
            one_backward(discriminator, loss, number)

        assert_trains_as_plain_torch(config_for(2, zero=zero), backward=backward)


def reentrant(layer, x):
    return checkpoint(layer, x.requires_grad_() if x.is_leaf else x, use_reentrant=True)


@case(None, **stages(2, zero={}), **stages(2, suffix="_offload", zero=OFFLOAD))
@case(None, **stages(1, zero={"overlap_comm": True}))
def siamese_under_reentrant_checkpoints(_, stage, zero):
    def loss(net, rank, number):
        one, other = (net(batch(net, rank, number + offset), run=reentrant) for offset in (0, 50))
        return (one - other).square().mean()

    assert_trains_as_plain_torch(config_for(stage, 2, zero), loss=loss)


def rank_0_alone_has_a_loss(net, rank, number):
    return square_loss(net, rank, number) * (rank == 0)


@case("bf16_sums", "0.18.3", "0.18.9", on_the_device={"zero": {}})
@case("unreduced_sums", last="0.19.7", offload={"zero": OFFLOAD})
def bf16_with_fp32_sums(_, zero):
    config = config_for(1, 2, zero, **BF16_WITH_FP32_SUMS, gradient_clipping=100.0)
    assert_trains_as_plain_torch(config, loss=rank_0_alone_has_a_loss, within=IN_16_BITS)


@case("bf16_optimizer", "0.17.6", "0.18.4")
def resuming_with_fp32_sums(folder):
    with engine_of(Net(), config_for(1, **BF16_WITH_FP32_SUMS, gradient_clipping=100.0)) as engine:
        engine.save_checkpoint(folder)
        runs = []
        for _ in range(2):
            one_backward(engine, square_loss, 0)
            engine.step()
            runs.append(weights_of(engine))
            engine.load_checkpoint(folder)
        torch.testing.assert_close(*runs, rtol=0, atol=0)


@case("bf16_hooks", "0.18.5", "0.19.7")
def bf16_hooks_and_a_shared_weight(_):
    def loss(net, rank, number):
        return square_loss(net, rank, number, run=lambda layer, x: reentrant(layer, reentrant(layer, x)))

    bf16 = {"enabled": True, "immediate_grad_update": True}
    config = config_for(1, **{**BF16_WITH_FP32_SUMS, "bf16": bf16}, gradient_clipping=100.0)
    assert_trains_as_plain_torch(config, loss=loss, within=IN_16_BITS)


@case("bf16_gradient_index", last="0.19.7")
def reading_fp32_sums(_):
    model = Net()
    reference = Reference(model)
    with engine_of(model, config_for(1, **BF16_WITH_FP32_SUMS)) as engine:
        one_backward(engine, square_loss, 0)
        reference.backward(0)
        found = [param.get_full_hp_grad() for param in model.parameters()]
        torch.testing.assert_close(found, [param.grad for param in reference.model.parameters()], rtol=0, atol=0.02)


@case("zero3_average", last="0.19.9")
def predivided_by_the_number_of_ranks(_):
    assert_trains_as_plain_torch(config_for(3, zero={"reduce_scatter": False}, gradient_predivide_factor=2.0))


class SequenceRanks:
    """The `mpu` of two ranks that share each sequence."""

    get_model_parallel_rank = get_data_parallel_rank = staticmethod(lambda: 0)
    get_model_parallel_world_size = get_data_parallel_world_size = staticmethod(lambda: 1)
    get_sequence_parallel_world_size = get_sequence_data_parallel_world_size = staticmethod(lambda: 2)
    get_sequence_parallel_rank = get_sequence_data_parallel_rank = staticmethod(dist.get_rank)

    def __init__(self):
        both, own = dist.new_group([0, 1]), [dist.new_group([rank]) for rank in (0, 1)][dist.get_rank()]
        self.get_sequence_parallel_group = self.get_sequence_data_parallel_group = lambda: both
        self.get_data_parallel_group = lambda: both
        self.get_model_parallel_group = lambda: own


@case("sequence_group", last="0.19.9", mesh={"stage": 2})
@case("zero3_average", last="0.19.9", mpu={"stage": 3})
def ranks_share_a_sequence(_, stage):
    """Each rank has its share of the loss, so their gradients add up."""
    model = Net()
    reference = Reference(model)
    mesh = {"sequence_parallel_size": 2, "data_parallel_size": 1} if stage == 2 else {}
    arguments = {"mesh_param": (1, 2)} if mesh else {"mpu": SequenceRanks()}
    with engine_of(model, config_for(stage, **mesh), **arguments) as engine:
        for step in range(3):
            engine.backward(square_loss(engine, dist.get_rank(), step) / 2)
            engine.step()
            reference.backward(step)
            reference.update()
        reference.assert_matches(model)


# Clipping and overflow


@case("edited_gradients", **stages(2))
@case("edited_gradients", last="0.19.9", **stages(3))
def clipping_after_an_edit(_, stage):
    model = Net()
    reference = Reference(model)
    with engine_of(model, config_for(stage, zero=OFFLOAD, gradient_clipping=0.1)) as engine:
        for step in range(2):
            one_backward(engine, square_loss, step)
            reference.backward(step)
            for param, plain in zip(model.parameters(), reference.model.parameters(), strict=True):
                utils.safe_set_full_grad(param, utils.safe_get_full_grad(param).clamp(-0.02, 0.02))
                plain.grad.clamp_(-0.02, 0.02)
            engine.step()
            reference.update(0.1)
        reference.assert_matches(model)


@case("infinite_norm", "0.16.6", "0.19.7", **stages(2, 3))
def a_norm_that_is_not_finite(_, stage):
    with engine_of(Net(), config_for(stage, gradient_clipping=1.0)) as engine:
        engine.backward(square_loss(engine, 0, 0) * math.inf)
        engine.step()
        assert engine.optimizer.overflow or not math.isfinite(engine.get_global_grad_norm())


@case("shared_overflow", "0.17.1", "0.17.6")
def overflow_in_one_partition(_):
    model = Net()
    with engine_of(model, config_for(1, fp16={"enabled": True, "initial_scale_power": 2})) as engine:
        model.layers[0].weight.register_hook(lambda gradient: gradient * math.inf)
        one_backward(engine, square_loss, 0)
        engine.optimizer.check_overflow(*[False] * (Version("0.17.1") <= RELEASE))  # as step() does, and no more
        verdicts = torch.tensor([int(engine.optimizer.overflow)], device=device())
        dist.all_reduce(verdicts)
        assert verdicts.item() == 2


# The weights themselves


@case("rotary_frequencies", last="0.19.1")
def rotary_frequencies(_):
    model, frequencies = Net(), 10000 ** -torch.linspace(0, 1, 8)
    model.rotary = type("RotaryEmbedding", (nn.Module,), {"__module__": "transformers.models.any"})()
    for module in (model, model.rotary):
        module.register_buffer("inv_freq", frequencies.clone(), persistent=False)
    with engine_of(model, config_for(2, bf16={"enabled": True})):
        assert model.rotary.inv_freq.device == model.layers[0].weight.device
        assert torch.equal(model.rotary.inv_freq.cpu().float(), frequencies)
        assert (model.inv_freq.dtype is torch.bfloat16) == (Version("0.19.1") >= RELEASE)


def loaded(engine, folder):
    engine.save_checkpoint(folder)
    saved = weights_of(engine)
    written(engine, folder)
    for param in engine.parameters():
        param.ds_secondary_tensor = None  # so that the forward cuts it from the written weight on every release
    square_loss(engine, 0, 0)
    engine.load_checkpoint(folder)
    return saved


def written(engine, _):
    with deepspeed.zero.GatheredParameters(params := list(engine.parameters()), modifier_rank=0):
        return [param.data.mul_(2).clone() for param in params]


def edited_in_vain(engine, _):
    """With no `modifier_rank` the edit is dropped."""
    before = weights_of(engine)
    one_backward(engine, lambda *arguments: 0 * square_loss(*arguments), 0)
    engine.step()
    with deepspeed.zero.GatheredParameters(params := list(engine.parameters())):
        for param in params:
            param.data.mul_(2)
    return before


def shards_written(engine, _):
    expected = [-weight for weight in weights_of(engine)]
    for param in engine.parameters():
        param.ds_tensor.data.neg_()
    return expected


@case("secondary_shards", loaded={"write": loaded})
@case("secondary_shards", last="0.18.2", written={"write": written})
@case(None, edited_in_vain={"write": edited_in_vain}, shards_written={"write": shards_written})
def hpz_after_a_write(folder, write):
    zero = {"zero_hpz_partition_size": 2, "stage3_max_reuse_distance": 0, "stage3_prefetch_bucket_size": 0}
    model = Net(frozen=True)
    plain = Reference(model).model
    with engine_of(model, config_for(3, zero=zero)) as engine:
        one_backward(engine, square_loss, 0)
        engine.step()
        one_backward(engine, lambda *arguments: 0 * square_loss(*arguments), 0)
        if write is not shards_written:
            engine.step()
        for param, value in zip(plain.parameters(), write(engine, folder), strict=True):
            param.data.copy_(value)
        torch.testing.assert_close(square_loss(engine, 0, 1), square_loss(plain, 0, 1))


@case("offload_states", frozen={"frozen": True}, two_groups={"frozen": False})
def shards_offloaded_and_reloaded(_, frozen):
    def two_groups(model):
        params = [param for param in model.parameters() if param.requires_grad]
        return torch.optim.SGD([{"params": params[1::2]}, {"params": params[::2]}], lr=0.1)

    model = Net(frozen)
    before = weights_of(Reference(model).model)
    with engine_of(model, config_for(3), two_groups) as engine:
        with mock.patch.object(deepspeed.ops.adam.fused_adam, "FusedAdam", torch.optim.SGD):  # which needs a compiler
            engine.offload_states(include=[OffloadStateTypeEnum.lp_params], pin_memory=False)
        torch.testing.assert_close(weights_of(model), before)
        engine.reload_states()
        torch.testing.assert_close(weights_of(model), before)


@case(None, **stages(1, 2, 3))
def unfrozen_after_the_start(_, stage):
    model = Net(frozen=True)
    with engine_of(model, config_for(stage), lambda model: torch.optim.SGD(model.parameters(), lr=0.1)) as engine:
        one_backward(engine, square_loss, 0)
        engine.step()
        model.layers[1].requires_grad_(True)
        with pytest.raises(RuntimeError, match=r"layers\.1\.weight has a gradient, but it was frozen"):
            one_backward(engine, square_loss, 1)


@case(None, "0.17.6", "0.18.5")
def bf16_without_zero(_):
    with stopped_from("0.17.6", "0.18.5", "move to DeepSpeed 0.18.6"):
        assert_trains_as_plain_torch(config_for(0, bf16={"enabled": True}), within=IN_16_BITS)


@case(None, last="0.19.9")
def partial_offload(_):
    """Stock itself refuses it here, for want of CPU Adam, which needs a compiler."""
    zero = {"offload_optimizer": {"device": "cpu", "ratio": 0.5}}
    with (
        pytest.raises(Exception, match="move to DeepSpeed 0.20.2" if Version("0.19.9") >= RELEASE else "CPUAdam"),
        engine_of(Net(), config_for(3, zero=zero)),
    ):
        pass


def stopped_from(first, last, advice):
    is_stopped = Version(first) <= RELEASE <= Version(last)
    return pytest.raises(RuntimeError, match=advice) if is_stopped else contextlib.nullcontext()


# Checkpoints


@case("zero3_weights_only", last="0.19.8", tag={"stage": 3, "load_optimizer_states": False})
@case("zero3_weights_only", last="0.19.8", module_only={"stage": 3, "load_module_only": True})
@case("stale_masters", stage0={"stage": 0, "load_optimizer_states": False})
def loading_only_the_weights(folder, stage, **options):
    fp16 = {"enabled": stage == 0, "loss_scale": 1}
    with engine_of(Net(), config_for(stage, fp16=fp16)) as engine:
        saved = weights_of(engine)
        for step, tag in enumerate(("wanted", "latest_of_all")):
            engine.save_checkpoint(folder, tag)
            one_backward(engine, square_loss, step)
            engine.step()
        engine.load_checkpoint(folder, "wanted", **options)
        one_backward(engine, lambda *arguments: 0 * square_loss(*arguments), 0)
        engine.step()
        torch.testing.assert_close(weights_of(engine), saved)


def adam(model, groups=1):
    params = [param for param in model.parameters() if param.requires_grad]
    return torch.optim.AdamW([{"params": params[i::groups], "lr": 0.01 / (1 + i)} for i in range(groups)], eps=1e-3)


def through_a_universal_checkpoint(folder, stage, build=Net, optimizer=adam):
    """Trains for a step, resumes in a model of other numbers, and trains for two more."""
    model = build()
    reference = Reference(model, optimizer)
    for step in range(3):
        reference.backward(step)
        reference.update()
    with engine_of(model, config_for(stage), optimizer) as engine:
        one_backward(engine, square_loss, 0)
        engine.step()
        info = {"universal_checkpoint_info": {"universal_checkpoint_version": 0.2}}
        engine.save_checkpoint(folder, "plain", client_state=info)
    dist.barrier()
    if dist.get_rank() == 0:
        folders = {"input_folder": f"{folder}/plain", "output_folder": f"{folder}/universal"}
        options = {"keep_temp_folder": False, "strict": True, "inject_missing_state": False}
        ds_to_universal.main(argparse.Namespace(**folders, **options, num_extract_workers=1, num_merge_workers=1))
    dist.barrier()
    with engine_of(model := build(), config_for(stage, checkpoint={"load_universal": True}), optimizer) as engine:
        engine.load_checkpoint(folder, "universal")
        for step in (1, 2):
            one_backward(engine, square_loss, step)
            engine.step()
        reference.assert_matches(model)
        torch.testing.assert_close(dict(model.named_buffers()), dict(reference.model.named_buffers()))


@case("universal_frozen", **stages(1, 2, 3))
def universal_with_frozen_weights(folder, stage):
    through_a_universal_checkpoint(folder, stage, functools.partial(Net, frozen=True))


@case("universal_buffers", last="0.19.9")
def universal_with_a_buffer(folder):
    def build():
        model = Net()
        model.register_buffer("statistics", torch.randn(3))
        return model

    through_a_universal_checkpoint(folder, 2, build)


@case("universal_groups", "0.18.0", "0.20.3", since="0.18.0")
def universal_with_two_groups(folder):
    through_a_universal_checkpoint(folder, 3, optimizer=functools.partial(adam, groups=2))


@case("universal_nodes", last="0.17.6")
def universal_on_two_nodes(folder):
    with mock.patch.object(dist, "get_local_rank", lambda: 0), mock.patch.dict(os.environ, LOCAL_SIZE="1"):
        through_a_universal_checkpoint(folder, 3)
