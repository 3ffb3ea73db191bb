# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""ZeRO-3's coordinator serves ranks that run different modules: on demand at first, and then from one plan."""

from unittest import mock

import deepspeed
import deepspeed.comm as dist
import torch
from deepspeed.accelerator import get_accelerator

from deepspeed_overlay.fixes.common.rank_sync import RankSync
from deepspeed_overlay.fixes.zero3.all_gather import AllGatherer
from deepspeed_overlay.fixes.zero3.coordinator import Coordinator
from deepspeed_overlay.fixes.zero3.deadlocks import DeadlockCheck
from deepspeed_overlay.fixes.zero3.metadata import MetadataExchange, Status
from deepspeed_overlay.fixes.zero3.on_demand import OnDemand
from deepspeed_overlay.fixes.zero3.param import ParamStates
from deepspeed_overlay.fixes.zero3.pending import PendingCollectives
from deepspeed_overlay.fixes.zero3.plan.exec_order import Kind
from deepspeed_overlay.fixes.zero3.plan.planner import Phase, Planner
from deepspeed_overlay.fixes.zero3.plan.prefetch import Limits
from deepspeed_overlay.fixes.zero3.position import Position
from deepspeed_overlay.fixes.zero3.registry import ParamRegistry
from deepspeed_overlay.fixes.zero3.release_policy import ReleasePolicy
from unit.common import DistributedTest


class TestCoordinator(DistributedTest):
    world_size = 2

    def test_ranks_that_run_different_modules(self):
        torch.manual_seed(0)
        model = torch.nn.Sequential(*(torch.nn.Linear(4, 4, False) for _ in range(4)))
        whole = [layer.weight.detach().clone() for layer in model.to(get_accelerator().current_device_name())]
        deepspeed.zero.Init(module=model, dtype=torch.float32)
        limits = Limits(prefetch_bytes=64, message_bytes=0, outlier_bytes=64, max_live_numel=99, max_reuse_numel=0)
        params, gatherer, deadlocks = ParamRegistry(model), AllGatherer(0), DeadlockCheck(None)
        states, ranks, planner = (
            ParamStates(gatherer),
            RankSync(None, gatherer.stream),
            Planner(params.weight_of, limits, None),
        )
        metadata, position = MetadataExchange(model, ranks, deadlocks), Position(planner)
        pending = PendingCollectives(params, states, None, metadata)
        on_demand = OnDemand(params, states, None, planner, pending, metadata, ranks)
        policy = ReleasePolicy(params, states, position, on_demand, None, limits)
        coordinator = Coordinator(
            params, states, None, planner, position, pending, on_demand, policy, metadata, deadlocks, ranks
        )

        exchanges, stream = [], get_accelerator().current_stream()
        for _ in range(2):
            with mock.patch.object(metadata, "exchange", wraps=metadata.exchange) as exchange:
                coordinator.begin_pass()
                coordinator.start(Phase.FORWARD, coordinator.agree_on_phase(Status(Phase.FORWARD)))
                for index in (0, 1 + dist.get_rank(), 3):
                    weights = [model[index].weight]
                    coordinator.fetch(Kind.FORWARD, weights, stream)
                    policy.claim(weights, index, stream)
                    assert torch.equal(weights[0], whole[index])
                    policy.release(weights, index)
                coordinator.close()
            exchanges.append(exchange.call_count)
            assert not params.gathered_ids()
        assert exchanges == [5, 2]  # as the phase opens and closes, and at first for each fetch
