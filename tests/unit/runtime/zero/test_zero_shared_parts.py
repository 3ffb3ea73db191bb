# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""What every ZeRO stage uses: metadata all-reduces, the bucket packer, the in-flight queue, the hook watch."""

from types import SimpleNamespace
from unittest import mock

import deepspeed.comm as dist
import torch

from deepspeed_overlay.fixes.common.coverage import overlap_setting
from deepspeed_overlay.fixes.common.inflight_queue import FreedBucket, InFlightQueue
from deepspeed_overlay.fixes.common.packing import pack
from deepspeed_overlay.fixes.common.rank_sync import RankSync
from deepspeed_overlay.fixes.guards.backward_hooks import HookWatch
from unit.common import DistributedTest


def test_a_bucket_takes_items_of_one_kind_up_to_its_capacity():
    items = ["a2", "b1", "a2", "a1", "b9", "a9", "a1"]

    def fit(item):
        return item[0], int(item[1]), 4

    assert pack(items, fit) == [["a2", "a2"], ["b1"], ["a1"], ["b9"], ["a9"], ["a1"]]
    assert pack(items, fit, by_last_item=True)[:2] == [["b1"], ["a2", "a2"]]


def test_the_queue_waits_for_the_oldest_buckets_only():
    queue, events = InFlightQueue(), [mock.Mock(query=lambda: False) for _ in range(4)]
    for event in events:
        queue.push(FreedBucket(10, event), older_bytes=15)
    assert [event.synchronize.called for event in events] == [True, True, False, False] and queue.nbytes == 20


def test_a_hook_is_noticed_on_a_weight_and_on_an_activation():
    model = torch.nn.Linear(2, 2)
    watch = HookWatch(SimpleNamespace(module=model), optimizer=None)
    watch.begin_forward()
    assert not watch.has_hooks()
    model(torch.ones(2)).register_hook(print)
    assert watch.has_hooks()
    model.weight.register_hook(print)
    assert HookWatch(SimpleNamespace(module=model), optimizer=None).has_hooks()


def test_a_hook_is_noticed_on_a_sparse_input():
    watch, tensor = HookWatch(SimpleNamespace(module=torch.nn.Identity()), optimizer=None), torch.eye(2).to_sparse()
    watch.note_inputs([tensor.requires_grad_()])
    assert not watch.has_hooks()
    tensor.register_hook(print)
    watch.begin_forward()
    watch.note_inputs([tensor])
    assert watch.has_hooks()


def test_overlap_that_is_left_to_the_default_differs_from_overlap_that_is_off():
    def engine(**zero):
        config = SimpleNamespace(_param_dict={"zero_optimization": zero})
        return SimpleNamespace(_config=config, zero_overlap_comm=lambda: zero["overlap_comm"])

    assert [overlap_setting(engine()), overlap_setting(engine(overlap_comm=False))] == [None, False]


class TestRankSync(DistributedTest):
    world_size = 2

    def test_every_rank_learns_the_same(self):
        ranks, rank = RankSync(None), dist.get_rank()
        assert (ranks.max([rank, -rank]), ranks.min([rank])) == ([1, 0], [0])
        assert (ranks.union({rank, 5}), ranks.intersection({rank, 5})) == ({0, 1, 5}, {5})
        assert ranks.differs(rank) and not ranks.differs(7)
        assert ranks.share([rank]) == ([[0], [1]], False)
