# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The log says which fix an engine gets, and what one of its early steps waited for."""

import contextlib
import io

import deepspeed
import pytest
import torch

from unit.common import DistributedTest


class TestFirstStepsLog(DistributedTest):
    world_size = 2

    @pytest.mark.parametrize(("stage", "fix"), [(2, "reduce_ring"), (3, "event_release")])
    def test_rank_0_logs_each_once(self, stage, fix):
        model = torch.nn.Linear(8, 8)
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "zero_optimization": {"stage": stage},
            "zero_allow_untested_optimizer": True,
        }
        with contextlib.redirect_stdout(io.StringIO()) as log:
            engine = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters()), config=config)[0]
            for _ in range(8):
                loss = engine(torch.ones(1, 8, device=engine.device)).sum()
                engine.backward(loss)
                engine.step()
                loss.item()
        engine.destroy()
        counts = [log.getvalue().count(text) for text in (f"ZeRO-{stage} {fix}", "waiting on communication")]
        assert counts == [int(deepspeed.comm.get_rank() == 0)] * 2
