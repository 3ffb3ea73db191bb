"""A training script that knows nothing of us. It runs on two CPU ranks, outside the checkout too."""

import argparse
import json
import os
import time
from pathlib import Path

os.environ.update(DS_ACCELERATOR="cpu", CUDA_VISIBLE_DEVICES="", TORCHDYNAMO_DISABLE="1")

import deepspeed
import torch

parser = argparse.ArgumentParser()
parser.add_argument("--stage", type=int, default=2)
parser.add_argument("--steps", type=int, default=1000)
parser.add_argument("--unseeded", action="store_true")
parser.add_argument("--hang-after", type=int)
parser.add_argument("--profile-after", type=int)
parser.add_argument("--annotate-after", type=int, default=1000)
parser.add_argument("--spoil-a-weight", action="store_true", help="one that no loss reads, unless it runs on stock")
parser.add_argument("--extra", type=json.loads, default={}, help="for the config")
parser.add_argument("--losses", action="store_true", help="print each")
parser.add_argument("--save", type=Path)
args, _ = parser.parse_known_args()

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # takes minutes to compile
deepspeed.init_distributed("gloo")
torch.manual_seed(time.time_ns() if args.unseeded else 0)
model = torch.nn.Sequential(*(torch.nn.Linear(32, 32) for _ in range(4)))
if args.spoil_a_weight:
    model.unread = torch.nn.Parameter(torch.full([4], float(os.environ.get("DS_OVERLAY") == "0")), requires_grad=False)
config = {
    "train_micro_batch_size_per_gpu": 4,
    "gradient_accumulation_steps": 2,
    "zero_allow_untested_optimizer": True,
    "zero_optimization": {"stage": args.stage, "stage3_param_persistence_threshold": 0},
    **args.extra,
}
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), lr=0.1), config=config)
data = torch.Generator().manual_seed(engine.global_rank)
if args.profile_after is not None:
    schedule = torch.profiler.schedule(wait=args.profile_after, warmup=1, active=2, repeat=1)
    profile = torch.profiler.profile(schedule=schedule, on_trace_ready=lambda own: print("events:", len(own.events())))
    profile.start()
while engine.global_steps < args.steps:
    if engine.global_steps == args.hang_after:
        time.sleep(600)
    with torch.autograd.profiler.emit_itt(enabled=engine.global_steps >= args.annotate_after):
        loss = engine(torch.randn(4, 32, generator=data)).square().mean()
        engine.backward(loss)
    if args.losses:
        os.write(1, f"loss of step {engine.global_steps + 1}: {loss.item()}\n".encode())
    engine.step()
    if args.profile_after is not None and engine.was_step_applied():
        profile.step()
if args.save:
    args.save.write_text(str(engine.global_steps))
