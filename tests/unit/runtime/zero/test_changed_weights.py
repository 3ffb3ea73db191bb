"""A ZeRO-1/2 step that sends only the weights that changed leaves every rank with stock's bits."""

from unittest import mock

import deepspeed.comm as dist
import pytest
import torch
from harness import DistributedTest
from harness.cpu_adam import small_pieces
from harness.faults import race_prone
from harness.models import Experts
from harness.nodes import on_nodes, slow_link
from harness.subject import mechanism
from harness.traffic import traffic
from harness.training import LAYER, batches, engine_for, forward_backward, local_weights, make_config, on_stock
from harness.variants import BF16, OFFLOAD, UNEVEN

FINE_TUNE = {"type": "AdamW", "params": {"lr": 2e-5, "torch_adam": True}}
HEAD = ["all", "all"]  # the first connects the ranks, and the second is timed


def fine_tune(stage=2, zero=None, overlay=None, **top_level):
    top_level = {"optimizer": FINE_TUNE, "gradient_accumulation_steps": 1} | (top_level or BF16)
    return make_config(stage, zero, overlay, **top_level)


def weights_after_each_step(config, steps=4, model=UNEVEN, between=lambda engine: None):
    with engine_for(config, model) as engine:
        weights = []
        for batch in batches(steps, engine.get_data_types()[0]):
            forward_backward(engine, batch)
            between(engine)
            engine.step()
            weights.append(local_weights(engine))
    assert not torch.equal(weights[-1], weights[-2])
    return torch.stack(weights)


def sent_with_stocks_bits(config, seconds=0, spare_bytes=2**40, **others):
    with slow_link(seconds, spare_bytes) as sent, race_prone():
        weights = weights_after_each_step(config, **others)
    assert torch.equal(weights, weights_after_each_step(on_stock(config), **others))
    return sent


EDITS = {
    "one_bit": lambda weight: weight.view(torch.int16)[3, 5].add_(1),
    "signs": lambda weight: weight.neg_(),
    "two_rows_swapped": lambda weight: weight[:2].copy_(weight[:2].flip(0)),
    "transposed": lambda weight: weight.copy_(weight.t().clone()),
}


class TestChangedWeights(DistributedTest):
    @pytest.mark.parametrize(
        "config",
        [
            fine_tune(1),
            fine_tune(2),
            fine_tune(2, {"round_robin_gradients": True, "overlap_comm": False}),
            fine_tune(2, {"offload_optimizer": OFFLOAD}),
            fine_tune(
                2,
                fp16={"enabled": True, "loss_scale": 8},
                optimizer={**FINE_TUNE, "params": {"lr": 2e-6, "torch_adam": True}},
            ),
        ],
        ids=["stage1", "stage2", "round_robin", "offload", "fp16"],
    )
    def test_stocks_bits(self, config):
        assert sent_with_stocks_bits(config) == [*HEAD, "changes", "changes"]

    def test_after_the_offloaded_update(self):
        adam = {"type": "AdamW", "params": {"lr": 2e-5}}
        config = fine_tune(2, {"offload_optimizer": OFFLOAD}, optimizer=adam, **BF16)
        with slow_link() as sent, small_pieces():
            weights = weights_after_each_step(config)
        assert sent == [*HEAD, "changes", "changes"]
        assert torch.equal(weights, weights_after_each_step(on_stock(config)))

    def test_fewer_bytes_are_sent(self):
        with slow_link(), traffic() as sent:
            weights_after_each_step(fine_tune(), 3, {"bias": False})
            _, _, *messages = sent().gathers[-6:]
        assert len(messages) == 4 and sum(map(sum, messages)) < 0.4 * 2 * 12 * LAYER

    def test_a_fast_link_is_tried_again_only_after_the_next_timing(self):
        with mock.patch.object(mechanism("zero12.weight_gather"), "_STEPS_BETWEEN_TIMINGS", 4):
            sent = sent_with_stocks_bits(fine_tune(), seconds=2, steps=8)
        assert sent == [*HEAD, "changes", "all"] * 2

    def test_one_step_with_too_many_changes_does_not_end_the_saving(self):
        def between(engine):
            engine.optimizer.param_groups[0]["lr"] = 1e-2 if engine.global_steps == 3 else 2e-5

        sent = sent_with_stocks_bits(fine_tune(), steps=5, between=between)
        assert sent == [*HEAD, "changes", "changes", "all", "changes"]

    def test_fp32_weights_are_sent_whole(self):
        assert sent_with_stocks_bits(fine_tune(bf16={"enabled": False})) == ["all"] * 4


class TestRanksThatDiffer(DistributedTest):
    @pytest.mark.parametrize("block", [0, 5], ids=["in_its_own_partition", "in_the_other"])
    @pytest.mark.parametrize("edit", EDITS)
    def test_a_copy_that_one_rank_has_edited_is_mended(self, edit, block):
        def between(engine):
            if engine.global_steps == 2 and dist.get_rank() == 0:
                EDITS[edit](engine.module.blocks[block].up.weight.data)

        sent = sent_with_stocks_bits(fine_tune(), model={}, between=between)
        assert sent == [*HEAD, "changes", *(["all", "all"] if block else ["changes"])]  # an owner sends what it undid

    def test_too_many_changes(self):
        def between(engine):
            engine.optimizer.param_groups[0]["lr"] = 1e-2 if dist.get_rank() else 1e-6

        assert sent_with_stocks_bits(fine_tune(), between=between) == [*HEAD, "changes", "all", "all"]

    @pytest.mark.parametrize("zero", [{}, {"offload_optimizer": OFFLOAD}], ids=["to_apply", "for_the_copy"])
    def test_one_rank_has_no_room(self, zero):
        sent = sent_with_stocks_bits(fine_tune(2, zero), spare_bytes=2**40 * dist.get_rank())
        assert sent == [*HEAD, "changes", "all", "all"]

    def test_ranks_whose_clocks_differ_choose_alike(self):
        assert sent_with_stocks_bits(fine_tune(), seconds=2 * dist.get_rank()) == [*HEAD, "changes", "changes"]


class TestChangedWeightsOfFourRanks(DistributedTest):
    world_size = 4

    @pytest.mark.parametrize("model", ["dense", "experts"])
    def test_by_node_as_with_a_plain_gather(self, model):
        model = Experts if model == "experts" else UNEVEN
        config = fine_tune(overlay={"collectives": "by_node"})
        with on_nodes(2):
            expected = weights_after_each_step(config, model=model)
            with slow_link() as sent:
                assert torch.equal(weights_after_each_step(config, model=model), expected)
        assert sent[-2:] == ["changes", "changes"]


@pytest.mark.parametrize("share", [0, 0.001, 0.1, 1])
@pytest.mark.parametrize("numel", [1, 255, 256, 3000])
def test_a_message_turns_the_old_elements_into_the_new(numel, share):
    changes, generator = mechanism("zero12.changes"), torch.Generator().manual_seed(0)
    old = torch.randint(-(2**15), 2**15, (3, numel + 7), dtype=torch.int16, generator=generator)
    new, columns = old.clone(), slice(5, 5 + numel)
    new[:, columns] += torch.rand(3, numel, generator=generator) < share
    pairs = list(zip(old[:, columns], new[:, columns], strict=True))
    entries = 2 * max(int(changes.count(*pair)) for pair in pairs)
    changes.apply(torch.stack([changes.encode(*pair, entries) for pair in pairs]), old, columns)
    assert torch.equal(old, new)


def test_the_checksum_notices_edits_that_a_sum_would_miss():
    checksum = mechanism("zero12.changes").checksum
    elements = torch.randn(4 * 1021 * 6 + 3, generator=torch.Generator().manual_seed(0)).bfloat16()
    words = elements[:-3].view(6, 1021, 4)
    edits = [
        lambda: words[:2].copy_(words[:2].flip(0)),
        lambda: words[:, :2].copy_(words[:, :2].flip(1)),
        lambda: words[0, :2, 3].neg_(),
        lambda: words[:2, 0, 3].neg_(),
        lambda: elements[-2:].copy_(elements[-2:].flip(0)),
        elements.neg_,
    ]
    sums = [checksum(elements.view(torch.int16))]
    for edit in edits:
        edit()
        sums.append(checksum(elements.view(torch.int16)))
    assert len(set(sums)) == len(sums) and checksum(elements.clone().view(torch.int16)) == sums[-1]
