"""Ranks that play several nodes: the choice of collectives, and the results and bytes of sending by node."""

import contextlib
import io
from unittest import mock

import deepspeed.comm as dist
import pytest
import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.utils import safe_get_full_grad
from harness import DistributedTest
from harness.faults import coalescing, race_prone
from harness.lifetimes import initialize
from harness.models import WIDTH, Experts
from harness.nodes import on_hosts, on_nodes
from harness.subject import mechanism
from harness.traffic import bytes_leaving_a_node
from harness.training import LAYER, assert_same, batches, engine_for, forward_backward, make_config, on_stock, train
from harness.twists import twisted
from harness.uneven import Routed, in_plain_torch, some_blocks, trained
from harness.variants import BF16, FIXED, UNEVEN, steps_for, variant

BY_NODE = {"collectives": "by_node"}
ROOM_TO_WAIT = {"reduce_bucket_size": 20 * LAYER}
VARIANTS = {
    1: "plain overlap_unset muon",
    2: "uneven_sizes autocast all_reduce reentrant frozen_tied_unused side_streams optimizer_offload no_overlap",
    3: "uneven_sizes non_reentrant side_streams optimizer_offload parameter_offload hpz no_overlap",
}


def by_node(config, **zero):
    zero = config["zero_optimization"] | zero
    return config | {"zero_overlay": config["zero_overlay"] | BY_NODE, "zero_optimization": zero}


def line_of(config, model=None):
    """Rank 0's line on the choice."""
    with contextlib.redirect_stdout(io.StringIO()) as log, engine_for(config, model):
        pass
    lines = [line for line in log.getvalue().splitlines() if " sends by node" in line or " sends flat" in line]
    assert len(lines) == (dist.get_rank() == 0)
    torch.distributed.broadcast_object_list(lines := lines or [None], src=0)
    return lines[0]


def as_on_stock(config, model, steps=2, micro_step=forward_backward, nodes=2):
    with on_nodes(nodes), race_prone():
        run = train(config, model, steps, micro_step, expect_fix=True)
    plain_model = model | {"streams": 0} if isinstance(model, dict) else model
    expected = train(on_stock(config, overlap_comm=False), plain_model, steps, micro_step)
    if "torch_autocast" in config or "optimizer" in config:  # these round to 16 bits
        torch.testing.assert_close(run._asdict(), expected._asdict(), rtol=0.05, atol=0.01)
    else:
        assert_same(run, expected)


class TestTwoByTwo(DistributedTest):
    world_size = 4

    @pytest.mark.parametrize(("stage", "name"), [(s, name) for s, names in VARIANTS.items() for name in names.split()])
    def test_matches_stock(self, stage, name):
        config, model = variant(FIXED, name, stage)
        as_on_stock(by_node(config, **ROOM_TO_WAIT), model, steps_for(name))

    def test_experts_keep_their_own_groups(self):
        as_on_stock(by_node(make_config(2), **ROOM_TO_WAIT), lambda: Experts(layers=2))

    def test_hooks_see_what_they_would_on_stock(self):
        config = by_node(make_config(2, {"overlap_comm": False}), reduce_bucket_size=100 * LAYER)
        as_on_stock(config, {}, micro_step=twisted({"module_hook_clips": [2, 3]}))

    @pytest.mark.parametrize("stage", [2, 3])
    def test_ranks_that_run_other_modules(self, stage):
        config = by_node(make_config(stage), **ROOM_TO_WAIT)
        with on_nodes(2), race_prone():
            weights = trained(config, Routed, some_blocks, 6)
        torch.testing.assert_close(weights, in_plain_torch(config, Routed, some_blocks, 6), rtol=1e-4, atol=1e-6)

    @pytest.mark.parametrize("widths", [(1, 1, 1, 1), (4, 1, 4, 1), (1, 4, 1, 4)], ids=str)
    def test_two_nodes_send_as_much_in_both_directions_at_once(self, widths):
        config = by_node(make_config(2, gradient_accumulation_steps=1), **ROOM_TO_WAIT)
        with on_nodes(2), engine_for(config, {"hidden": [WIDTH * w for w in widths], "bias": False}) as engine:
            for batch in batches(2):
                with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchange:
                    forward_backward(engine, batch)
                engine.step()
        received, sent = ([len(call.args[side]) for call in exchange.mock_calls] for side in (0, 1))
        assert received == sent and sum(sent) == sum(widths) * LAYER // 2

    @pytest.mark.parametrize("stage", [2, 3])
    def test_a_rank_with_another_setting_is_named(self, stage):
        with on_nodes(2), pytest.raises(RuntimeError, match=r"rank 3: .*collectives=flat"):
            initialize(make_config(stage, overlay={"collectives": "flat" if dist.get_rank() == 3 else "auto"}))

    @pytest.mark.parametrize(("stage", "fix"), [(2, "reduce_ring"), (3, "event_release")])
    def test_a_rank_without_the_fix_is_named_before_the_choice_can_hang(self, stage, fix):
        has_fix = dist.get_rank() != 3
        with pytest.raises(RuntimeError, match="rank 3: stock collectives") if has_fix else contextlib.nullcontext():
            initialize(make_config(stage, overlay={fix: has_fix})).destroy()


class TestTheChoice(DistributedTest):
    world_size = 4

    @pytest.mark.parametrize(
        ("hosts", "setting", "words"),
        [
            ("aabb", "by_node", 'by node, because zero_overlay.collectives is "by_node"'),
            ("aabb", "flat", 'flat collectives, because zero_overlay.collectives is "flat"'),
            ("aaaa", "auto", "flat collectives, because all of its ranks are on one node"),
            ("aaab", "by_node", "flat collectives, because its nodes have different numbers of ranks"),
            ("abab", "by_node", "flat collectives, because the ranks of a node aren't consecutive"),
            ("abcd", "by_node", "flat collectives, because each node has one rank"),
        ],
    )
    def test_the_log_says_what_and_why(self, hosts, setting, words):
        with on_hosts(hosts):
            assert words in line_of(make_config(2, overlay={"collectives": setting}))

    @pytest.mark.parametrize(("hosts", "slowest", "words"), [("ccdd", 30, "by node"), ("eeff", 2, "flat")])
    def test_auto_goes_by_the_slowest_rank_and_times_once(self, hosts, slowest, words):
        def microseconds(nbytes, peers, group):
            is_across = hosts[peers[0]] != hosts[dist.get_rank()]
            return 30_000 * (slowest if is_across and dist.get_rank() == 2 else 1)

        with on_hosts(hosts), mock.patch.object(mechanism("common.nodes"), "_microseconds_to_pass", microseconds):
            assert f"sends {words}" in (line := line_of(make_config(2))) and f"{slowest:.1f} times as long" in line
        with on_hosts(hosts):
            assert line_of(make_config(3)).replace("ZeRO-3", "ZeRO-2") == line

    def test_the_probe_passes_real_messages(self):
        with on_hosts("gghh"), mock.patch.object(mechanism("common.nodes"), "_PROBE_BYTES", (4096, 8192)):
            assert "times as long between its 2 nodes as within one" in line_of(make_config(2))

    def test_auto_keeps_zero3_flat_beside_the_models_own_collectives(self):
        with on_hosts("aabb"):
            assert "flat collectives, because the model has" in line_of(
                make_config(3), lambda: torch.nn.SyncBatchNorm(4)
            )

    def test_nothing_is_timed_if_any_rank_is_deterministic(self):
        with (
            on_hosts("iijj"),
            mock.patch.object(torch, "are_deterministic_algorithms_enabled", lambda: dist.get_rank() == 1),
            mock.patch.object(mechanism("common.nodes"), "pass_on", side_effect=AssertionError),
        ):
            assert "flat collectives, because torch's deterministic mode" in line_of(make_config(2))


class TestEightRanks(DistributedTest):
    world_size = 8

    @pytest.mark.parametrize("nodes", [2, 4])
    @pytest.mark.parametrize("stage", [2, 3])
    def test_matches_stock(self, stage, nodes):
        with coalescing():
            as_on_stock(by_node(make_config(stage), **ROOM_TO_WAIT), {"hidden": UNEVEN["hidden"][:4]}, nodes=nodes)

    @pytest.mark.parametrize(("stage", "times"), [(2, 1.0), (3, 1.5)])
    def test_each_byte_leaves_a_node_once(self, stage, times):
        zero = {"stage3_max_reuse_distance": 0, **ROOM_TO_WAIT}
        config = make_config(stage, zero, BY_NODE, gradient_accumulation_steps=1)
        with on_nodes(2), engine_for(config, {"hidden": (WIDTH,) * 4, "bias": False}) as engine:
            for batch in batches(4):
                with bytes_leaving_a_node(4) as sent:
                    forward_backward(engine, batch)
                    engine.step()
        assert sent() == pytest.approx(times * 8 * 4 * LAYER, rel=0.01)

    @pytest.mark.parametrize("stage", [2, 3])
    def test_a_gradient_is_no_further_off_than_in_a_flat_ring(self, stage):
        """gloo may add in any order, so the ring's roundings are made here."""
        model, device = {"hidden": (8 * WIDTH,), "bias": False}, get_accelerator().current_device_name()
        config = make_config(stage, overlay=BY_NODE, gradient_accumulation_steps=1, **BF16)
        with on_nodes(2), engine_for(config, model) as engine:
            weight, own = engine.module.blocks[0].up.weight, []
            weight.register_hook(lambda gradient: own.append(gradient.flatten() / 8))
            forward_backward(engine, batches(1, torch.bfloat16)[0])
            reduced = safe_get_full_grad(weight).flatten().double()
        dist.all_gather(terms := list(torch.empty(8, len(own[0]), dtype=torch.bfloat16, device=device)), own[0])
        exact = torch.stack(terms).double().sum(0)
        assert (reduced - exact).norm() <= (sum(terms).double() - exact).norm()
