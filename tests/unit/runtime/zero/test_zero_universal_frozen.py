# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""A universal checkpoint restores frozen weights."""

import argparse

import deepspeed
import torch
from deepspeed.checkpoint import ds_to_universal

from unit.common import DistributedTest


def engine_with_frozen_weights(value, **config):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
    torch.nn.init.constant_(model[0].weight, value).requires_grad_(False)
    config.update(train_micro_batch_size_per_gpu=1, zero_optimization={"stage": 2, "reduce_bucket_size": 40})
    return deepspeed.initialize(model=model, optimizer=torch.optim.Adam(model[1].parameters()), config=config)[0]


class TestUniversalFrozen(DistributedTest):
    world_size = 1

    def test_restored(self, tmp_path):
        engine = engine_with_frozen_weights(1.0)
        engine.backward(engine(torch.ones(1, 4, device=engine.device)).sum())
        engine.step()
        info = {"universal_checkpoint_info": {"universal_checkpoint_version": 0.2}}
        engine.save_checkpoint(tmp_path, "plain", client_state=info)
        engine.destroy()
        folders = {"input_folder": f"{tmp_path}/plain", "output_folder": f"{tmp_path}/universal"}
        options = {"keep_temp_folder": False, "strict": True, "inject_missing_state": False}
        ds_to_universal.main(argparse.Namespace(**folders, **options, num_extract_workers=1, num_merge_workers=1))

        engine = engine_with_frozen_weights(2.0, checkpoint={"load_universal": True})
        engine.load_checkpoint(tmp_path, "universal")

        engine.destroy()
        assert engine.module[0].weight.eq(1).all()
