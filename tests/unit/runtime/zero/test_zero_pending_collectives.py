# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""ZeRO-3's ranks launch the same collectives, with zeros for a missing gradient, and notice if they haven't."""

import deepspeed
import deepspeed.comm as dist
import pytest
import torch
from deepspeed.accelerator import get_accelerator

from deepspeed_overlay.fixes.common.rank_sync import RankSync
from deepspeed_overlay.fixes.common.released_gradients import set_gradient
from deepspeed_overlay.fixes.guards.backward_hooks import HookWatch
from deepspeed_overlay.fixes.zero3.all_gather import AllGatherer
from deepspeed_overlay.fixes.zero3.deadlocks import DeadlockCheck
from deepspeed_overlay.fixes.zero3.gradients import UnreducedGradients
from deepspeed_overlay.fixes.zero3.metadata import MetadataExchange, Status
from deepspeed_overlay.fixes.zero3.param import ParamStates
from deepspeed_overlay.fixes.zero3.pending import PendingCollectives
from deepspeed_overlay.fixes.zero3.plan.buckets import Bucket
from deepspeed_overlay.fixes.zero3.reduce_scatter import ReduceScatterer
from deepspeed_overlay.fixes.zero3.registry import ParamRegistry
from unit.common import DistributedTest


class TestPendingCollectives(DistributedTest):
    world_size = 2

    def test_a_rank_without_a_gradient_sends_zeros(self):
        model = torch.nn.Linear(4, 4, bias=False)
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
            "zero_overlay": {"event_release": False},
            "zero_allow_untested_optimizer": True,
        }
        engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters()), config=config)
        gradients = UnreducedGradients(engine.optimizer, HookWatch(engine, engine.optimizer))
        scatterer = ReduceScatterer(engine.optimizer, gradients, budget_bytes=0)
        metadata = MetadataExchange(model, RankSync(None), DeadlockCheck(None))
        pending = PendingCollectives(ParamRegistry(model), ParamStates(AllGatherer(0)), scatterer, metadata)
        if dist.get_rank() == 1:
            set_gradient(model.weight, torch.full((4, 4), 6.0, device=engine.device))
            gradients.add(model.weight)
            gradients.make_all_ready()

        pending.add_reduction(Bucket([model.weight.ds_id], is_copied=False, due=0))
        pending.launch(get_accelerator().current_stream())
        scatterer.in_flight.drain()

        assert deepspeed.utils.safe_get_full_grad(model.weight).unique().tolist() == [3]
        engine.destroy()

    def test_the_metadata_shows_each_ranks_status_and_whether_all_have_sent_the_same(self):
        metadata = MetadataExchange(torch.nn.Identity(), RankSync(None), DeadlockCheck(None))
        least, most = metadata.exchange(Status(skipped=dist.get_rank()))
        assert (least.skipped, most.skipped) == (0, 1)
        metadata.note_sent(dist.get_rank())
        with pytest.raises(RuntimeError, match="different weights together"):
            metadata.exchange(Status())
