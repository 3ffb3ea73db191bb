"""Job T: what stays on the GPU after an engine is trained, asked for its state dict and deleted, with no destroy()."""

import argparse
import gc
import os

os.environ.pop("DS_OVERLAY", None)

import deepspeed
import torch

import deepspeed_overlay

from .peers import join_emulated_world

WIDTH = 4096
STOCK = {"reduce_ring": False, "event_release": False, "free_on_delete": False}


def cycle(stage: int, overlay_block: dict[str, bool]) -> None:
    model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH, device="cuda") for _ in range(8)))
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "bf16": {"enabled": True},
        "optimizer": {"type": "AdamW", "params": {"torch_adam": True}},
        "zero_optimization": {"stage": stage, "overlap_comm": True},
        "zero_overlay": overlay_block,
    }
    engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
    for _ in range(3):
        engine.backward(engine(torch.randn(4, WIDTH, device="cuda", dtype=torch.bfloat16)).mean())
        engine.step()
    engine.state_dict()


def megabytes_left(stage: int, overlay_block: dict[str, bool]) -> float:
    before = torch.cuda.memory_allocated()
    cycle(stage, overlay_block)
    gc.collect()
    return (torch.cuda.memory_allocated() - before) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")
    deepspeed_overlay.enable()
    join_emulated_world()
    gc.freeze()
    megabytes_left(0, {})  # allocates cuBLAS's workspaces, which stay
    fixed, stock = ([megabytes_left(stage, block) for stage in range(4)] for block in ({}, STOCK))
    print(f"\n{torch.cuda.get_device_name()}, torch {torch.__version__}, rank 0 of 8 with emulated peers")
    for stage in range(4):
        print(f"stage {stage}: {stock[stage]:7.1f} MB left with the fixes off, {fixed[stage]:5.1f} MB with them on")


if __name__ == "__main__":
    main()
