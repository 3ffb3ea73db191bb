"""Shards a model with FSDP2, takes its state dict and deletes it, and counts the models that are still alive.

Exits with 1 if any is. It needs neither DeepSpeed nor a GPU. torch 2.4 to 2.7 leak them all under DS_OVERLAY=0.
"""

import gc
import sys
import weakref

import torch
import torch.distributed as dist
from torch.distributed._composable.fsdp import fully_shard
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh

CYCLES = 3


def cycle() -> weakref.ref[torch.nn.Module]:
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8))
    mesh = init_device_mesh("cpu", (1,))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
    assert list(state) == ["0.weight", "0.bias", "1.weight", "1.bias"]
    return weakref.ref(model)


def main() -> int:
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    models = [cycle() for _ in range(CYCLES)]
    gc.collect()
    alive = sum(model() is not None for model in models)
    dist.destroy_process_group()
    print(f"torch {torch.__version__}: {alive} of {CYCLES} deleted models are still alive")
    return 1 if alive else 0


if __name__ == "__main__":
    sys.exit(main())
