"""One rank's share of the job."""

import gc
import os
import statistics
import time
from pathlib import Path

import deepspeed
import torch

import deepspeed_overlay

from .device import peak_bytes, reset_peak, reuse_host_memory
from .job import MEMORY_STEPS, PROGRESS, STEPS, Job, RankResult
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
    losses: list[torch.Tensor] = []

    def step(number: int) -> float:
        _say(f"step {number + 1} of {STEPS}")
        start = time.perf_counter()
        for tokens in batches:
            loss = engine(input_ids=tokens, labels=tokens, use_cache=False).loss
            engine.backward(loss)
            engine.step()
            losses.append(loss.detach())
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter() - start

    measurable = reset_peak(device)
    for number in range(MEMORY_STEPS):
        step(number)
    peak = peak_bytes(device) if measurable else None
    if device.type == "cpu":
        reuse_host_memory()
    seconds = statistics.median(map(step, range(MEMORY_STEPS, STEPS)))
    return RankResult([loss.item() for loss in losses], peak, seconds, engine.skipped_steps)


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
