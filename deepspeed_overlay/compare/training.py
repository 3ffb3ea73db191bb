"""One rank's share of the job."""

import gc
import os
from pathlib import Path

import deepspeed
import torch

import deepspeed_overlay

from ..observe.meter import Meter
from .job import PROGRESS, Job, RankResult
from .model import build_model


def train(job: Job, rank: int, rendezvous: Path) -> RankResult:
    deepspeed_overlay.enable()  # does nothing under DS_OVERLAY=0
    device = _join(job, rank, rendezvous)
    _say("building the model")
    torch.manual_seed(0)
    module = build_model(job.model, getattr(torch, job.dtype))
    trainable = [param for param in module.parameters() if param.requires_grad]
    engine, *_ = deepspeed.initialize(model=module, model_parameters=trainable, config=job.config)

    # Every step sees the same random tokens, so that the loss shows what the steps before it learned.
    torch.manual_seed(1 + rank)
    shape = (engine.gradient_accumulation_steps(), engine.train_micro_batch_size_per_gpu(), job.model.sequence_length)
    batches = torch.randint(job.model.vocabulary, shape).to(device)
    gc.collect()
    gc.freeze()  # a full collection in the middle of a step would be timed
    meter = Meter(device, job.warm_up)
    meter.begin_update(engine)
    for number in range(job.steps):
        _say(f"step {number + 1} of {job.steps}")
        for tokens in batches:
            loss = engine(input_ids=tokens, labels=tokens, use_cache=False).loss
            meter.add_loss(loss)
            engine.backward(loss)
            engine.step()
        meter.end_step()
    return RankResult.measured(**meter.results(engine), skipped_steps=engine.skipped_steps)


def _join(job: Job, rank: int, rendezvous: Path) -> torch.device:
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # takes minutes to compile
    device, backend = torch.device("cpu"), "gloo"
    if job.machine.cards:
        device, backend = torch.device("cuda", int(os.environ["LOCAL_RANK"])), "nccl"
        torch.cuda.set_device(device)
        torch.use_deterministic_algorithms(True, warn_only=True)
        # Filling each new tensor would add kernels that a real run doesn't have.
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    else:
        type(deepspeed.get_accelerator()).is_fp16_supported = lambda _: True  # torch has fp16 on any CPU, if slowly
    torch.distributed.init_process_group(backend, f"file://{rendezvous}", rank=rank, world_size=job.ranks)
    deepspeed.init_distributed(backend)
    return device


def _say(progress: str) -> None:
    print(f"\n{PROGRESS}{progress}", flush=True)
