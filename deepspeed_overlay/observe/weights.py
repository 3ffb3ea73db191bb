"""Reduces the weights that one rank holds to a digest and a small sample. It gathers nothing and writes nothing."""

import hashlib
import math
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

_SAMPLED_IN_ALL = 2**18  # by all ranks together, of the weights and again of their master copies
_LEAST_OF_A_TENSOR, _MOST_OF_A_TENSOR = 32, 1024
_PIECE_BYTES = 2**26  # which are on the host at one time, for the digest


class _Part(NamedTuple):
    """This rank's part of one weight tensor, or of the optimizer's master copy of it."""

    name: str
    values: torch.Tensor | None  # flat and without padding, or None if they aren't in memory
    share: float  # of the tensor's sample that this rank takes


class WeightWatch:
    """One engine's weights before its first update, to which its last weights are added."""

    def __init__(self, engine: Any) -> None:
        self._start = {name: values for name, _, values in _samples(engine)}

    def results(self, engine: Any) -> dict[str, Any]:
        digest, unread = hashlib.sha256(), 0
        for part in _parts(engine):
            if part.values is None:
                unread += 1
                continue
            digest.update(part.name.encode())
            for piece in part.values.split(_PIECE_BYTES // part.values.element_size()):
                digest.update(piece.cpu().view(torch.uint8).numpy().data)
        samples = {
            name: (spacing, self._start.get(name, values), values) for name, spacing, values in _samples(engine)
        }
        return {"digest": digest.hexdigest(), "samples": samples, "unread": unread}


def _samples(engine: Any) -> Iterator[tuple[str, float, list[float]]]:
    """Each part's name, its dtype's relative spacing, and its values at places that are the same in every run."""
    tensors = max(1, sum(1 for _ in engine.module.parameters()))
    of_a_tensor = min(max(_SAMPLED_IN_ALL // tensors, _LEAST_OF_A_TENSOR), _MOST_OF_A_TENSOR)
    for name, values, share in _parts(engine):
        if values is not None and values.is_floating_point() and values.element_size() > 1:
            count = min(math.ceil(of_a_tensor * share), len(values))
            places = random.Random(f"{name} {engine.global_rank}").sample(range(len(values)), count)
            yield name, torch.finfo(values.dtype).eps, values[places].tolist()


def _parts(engine: Any) -> Iterator[_Part]:
    """A 16-bit weight hides a small update, which its master copy shows."""
    if (device := torch.device(engine.device)).type == "cuda":
        torch.cuda.synchronize(device)
    zero3_masters = dict(_zero3_masters(engine.optimizer))
    for name, param in engine.module.named_parameters():
        if hasattr(param, "ds_tensor"):
            size = param.ds_tensor.ds_numel
            numel = min(size, param.ds_numel - size * torch.distributed.get_rank(param.ds_process_group))
            if numel <= 0:
                continue
            share, master = numel / param.ds_numel, zero3_masters.get(param.ds_id)
            is_swapped_out = param.ds_tensor.dim() == 0
            yield _Part(name, None if is_swapped_out else _flat(param.ds_tensor, numel), share)
            if master is not None:
                yield _Part(f"the master copy of {name}", master[:numel], share)
        elif param.numel():
            yield _Part(name, _flat(param, param.numel()), 1 / torch.distributed.get_world_size())
            if (mapping := getattr(param, "_hp_mapping", None)) is not None:
                master = mapping.get_hp_fragment().detach()
                yield _Part(f"the master copy of {name}", master, len(master) / param.numel())


def _flat(tensor: torch.Tensor, numel: int) -> torch.Tensor | None:
    """A subclass that wraps other tensors, as some quantized weights do, has no values of its own."""
    if tensor.is_meta or type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return None
    return tensor.detach().as_subclass(torch.Tensor).reshape(-1)[:numel]


def _zero3_masters(optimizer: Any) -> Iterator[tuple[int, torch.Tensor]]:
    """By the weight's ``ds_id``. Those that are on NVMe are left out."""
    for index, flat in enumerate(getattr(optimizer, "fp32_partitioned_groups_flat", ())):
        params = optimizer.fp16_groups[index]
        sizes = [param.ds_tensor.ds_numel for param in params]
        if flat is not None and flat.numel() == sum(sizes):
            yield from zip((param.ds_id for param in params), flat.detach().split(sizes), strict=True)
