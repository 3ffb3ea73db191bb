"""Wraps a job's model in what DeepSpeed is compared with: FSDP2, Megatron-FSDP or DDP."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from .jobs import CLIPPING, Job
from .systems import Trainer, build_optimizer


class _Accumulation:
    """Counts micro-batches, as DeepSpeed's engine does, and updates after each step's last."""

    def __init__(self, job: Job, update: Callable[[], None]) -> None:
        self._update = update
        self.set(job.accumulation)

    def set(self, micro_batches: int) -> None:
        self._lasts = itertools.cycle([False] * (micro_batches - 1) + [True])
        self.last, self._micro_batches = next(self._lasts), micro_batches

    def trainer(self, forward: Callable[..., Any]) -> Trainer:
        return Trainer(forward, self._backward, self._step, set_accumulation=self.set)

    def _backward(self, loss: torch.Tensor) -> None:
        (loss / self._micro_batches if self._micro_batches > 1 else loss).backward()

    def _step(self) -> None:
        if self.last:
            self._update()
        self.last = next(self._lasts)


@torch.no_grad()
def _clip_shards(optimizer: torch.optim.Optimizer) -> None:
    """``clip_grad_norm_`` on the local shards: the same kernels and all-reduce, with no DTensor in between."""
    shards = [param.grad.to_local() for param in optimizer.param_groups[0]["params"] if param.grad is not None]
    square = torch.nn.utils.get_total_norm(shards, foreach=True).square()
    dist.all_reduce(square := square.to("cuda" if torch.cuda.is_available() else "cpu"))
    torch._foreach_mul_(shards, (CLIPPING / (square.sqrt() + 1e-6)).clamp(max=1.0).to(shards[0].device))


def with_fsdp2(job: Job, model: Any, device: str, kept: bool = False) -> Trainer:
    """Shards each layer, the embedding and the head. If ``kept``, it gathers and reduces once a step.

    Where the update isn't timed there are no master weights, and gradients stay allocated, as DeepSpeed's do.
    """
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard

    options: dict[str, Any] = {"mesh": init_device_mesh(device, (dist.get_world_size(),))}
    if job.whole_step:
        options["mp_policy"] = MixedPrecisionPolicy(param_dtype=job.dtype, reduce_dtype=job.dtype)
        for param in model.parameters():
            if param.requires_grad:
                param.data = param.data.float()
    if job.cpu_adam:
        options["offload_policy"] = CPUOffloadPolicy(pin_memory=device == "cuda")
    if kept:
        options["reshard_after_forward"] = False
    for module in (*model.model.layers, model.model.embed_tokens, model.lm_head, model):
        fully_shard(module, **options)
    optimizer = build_optimizer(job, [param for param in model.parameters() if param.requires_grad])

    def update() -> None:
        if job.whole_step:
            _clip_shards(optimizer)
        optimizer.step()
        optimizer.zero_grad(set_to_none=job.whole_step)

    accumulation = _Accumulation(job, update)

    def forward_kept(**inputs: Any) -> Any:
        model.set_requires_gradient_sync(accumulation.last)
        model.set_reshard_after_backward(accumulation.last)
        return model(**inputs)

    return accumulation.trainer(forward_kept if kept else model)


def with_megatron_fsdp(job: Job, model: Any, device: str) -> Trainer:
    """Stage 2, with a layer as the unit. Its default precision is fp32 masters, and gradients in the model's dtype."""
    import megatron_fsdp
    from megatron_fsdp import param_and_grad_buffer

    # These ask the peers for the shapes of their shards, which only checkpoints need.
    param_and_grad_buffer.validate_uneven_dtensor = lambda _: None
    param_and_grad_buffer.update_uneven_dtensor_chunk_metadata = lambda _: None
    wrapped = megatron_fsdp.fully_shard_model(
        model,
        fsdp_unit_modules=[type(model.model.layers[0])],
        zero_dp_strategy=2,
        sync_model_each_microbatch=False,
        preproc_state_dict_for_dcp_ckpt=False,
    )
    optimizer = megatron_fsdp.fully_shard_optimizer(
        build_optimizer(job, list(wrapped.parameters())), preproc_state_dict_for_dcp_ckpt=False
    )

    def update() -> None:
        wrapped.finish_grad_sync()
        _clip_shards(optimizer)
        optimizer.step(sync_grad_before_optimizer_step=False)
        optimizer.zero_grad()

    # Its hooks on backward find a tensor in a tuple, but not in a dict.
    return _Accumulation(job, update).trainer(functools.partial(wrapped, return_dict=False))


def with_ddp(job: Job, model: Any, device: str) -> Trainer:
    """Reduces in every micro-batch, as ZeRO-2 must."""
    wrapped = torch.nn.parallel.DistributedDataParallel(
        model, init_sync=False, broadcast_buffers=False, gradient_as_bucket_view=True
    )
    wrapped.register_comm_hook(None, _all_reduce_on_side_stream(device))
    optimizer = build_optimizer(job, [param for param in model.parameters() if param.requires_grad])

    def update() -> None:
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)

    return _Accumulation(job, update).trainer(wrapped)


def _all_reduce_on_side_stream(device: str) -> Callable[..., Any]:
    """DDP's own reduction needs a future, which the emulated group's work doesn't have."""
    stream = torch.cuda.Stream() if device == "cuda" else None

    def reduce(_: Any, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        future: torch.futures.Future[torch.Tensor] = torch.futures.Future(devices=None if stream is None else [0])
        if stream is not None:
            stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            dist.all_reduce(bucket.buffer().div_(dist.get_world_size()))
            future.set_result(bucket.buffer())
        return future

    return reduce


RIVALS: dict[str, Callable[[Job, Any, str], Trainer]] = {
    "fsdp2": with_fsdp2,
    "fsdp2-kept": functools.partial(with_fsdp2, kept=True),
    "megatron": with_megatron_fsdp,
    "ddp": with_ddp,
}


def can_run(rival: str, name: str, job: Job) -> bool:
    if job.generates or job.is_real:
        return False
    if job.cpu_adam:
        return rival == "fsdp2" and job.whole_step
    if job.whole_step:
        return rival in ("fsdp2", "fsdp2-kept") or (rival == "megatron" and not job.lora_rank)
    return name in {"fsdp2": ("M1", "M3", "M4"), "ddp": ("O",)}.get(rival, ())
