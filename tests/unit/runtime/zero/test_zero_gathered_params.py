# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""A ZeRO-3 weight is gathered privately, is visible once it is claimed, and reports a read after its release."""

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator

from deepspeed_overlay.fixes.guards.reads_and_edits import ReadWatch
from deepspeed_overlay.fixes.guards.shard_writes import differ_from_their_shards
from deepspeed_overlay.fixes.zero3.all_gather import AllGatherer
from deepspeed_overlay.fixes.zero3.param import ParamStates
from unit.common import DistributedTest


class Sharded:
    def __init__(self):
        torch.manual_seed(0)
        self.model = torch.nn.Linear(5, 7).to(get_accelerator().current_device_name())  # its shards need padding
        self.whole = [param.detach().clone() for param in self.model.parameters()]
        deepspeed.zero.Init(module=self.model, dtype=torch.float32)
        self.params, self.states = list(self.model.parameters()), ParamStates(AllGatherer(message_bytes=2**20))

    def prefetch(self, params):
        self.states.prefetch({param.ds_id: param for param in params}, get_accelerator().current_stream())

    def gather(self, param):
        self.prefetch([param])
        self.states.claim([param], get_accelerator().current_stream())


class TestGatheredParams(DistributedTest):
    world_size = 2

    def test_prefetch_claim_and_release(self):
        job = Sharded()
        job.prefetch(job.params)
        assert [param.numel() for param in job.params] == [0, 0] and not job.states.lacking(job.params)
        job.states.claim(job.params, get_accelerator().current_stream())
        assert all(map(torch.equal, job.params, job.whole))
        assert all(map(job.states.release, job.params)) and [param.numel() for param in job.params] == [0, 0]

    def test_a_read_of_a_watched_weight_is_served(self):
        job, watch = Sharded(), ReadWatch()
        watch.report_to(job.gather)
        watch.watch(job.model.weight)
        assert job.model.weight.shape == (7, 5) and job.model.weight.sum() == job.whole[0].sum()

    def test_a_write_to_a_shard_is_found(self):
        job = Sharded()
        job.model.bias.ds_tensor.data[0] += 1
        (written,) = differ_from_their_shards(list(zip(job.params, job.whole, strict=True)), 2**20)
        assert written is job.model.bias
