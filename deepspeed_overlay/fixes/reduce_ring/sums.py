# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Adds reduced ZeRO-1/2 gradients to this rank's sums, wherever the config keeps them."""

from typing import Any, NamedTuple

import torch
from deepspeed import comm as dist

from .buckets import Bucket, Weight
from .host_copies import HostCopies, Job


class Receipt(NamedTuple):
    """What has become of a reduced bucket's memory."""

    kept: bool  # the bucket's memory has become a sum
    job: Job | None  # that still reads it


class Sums:
    """Ordinary sums stay here until DeepSpeed needs them. It keeps those in fp32 and those on the host itself."""

    def __init__(self, optimizer: Any, host: HostCopies | None) -> None:
        self.apart: dict[Weight, torch.Tensor] | None = None
        """While this is set, it gets the ordinary gradients, each in the size of its weight."""
        self._optimizer = optimizer
        self._host = host
        self._dtype = optimizer._gradient_reduction_buffer_dtype()
        groups = range(len(optimizer.bit16_groups))
        self._in_fp32 = [optimizer._use_compact_grad_partition_buffer(group) for group in groups]
        self._sums: dict[Weight, torch.Tensor] = {}

    def add(self, bucket: Bucket, totals: torch.Tensor) -> Receipt:
        kept, for_host = False, []
        for weight, offset in bucket.own:
            total = totals if len(bucket.weights) == 1 else totals[offset : offset + weight.numel]
            if self._in_fp32[weight.group]:
                self._add_in_fp32(weight, total[weight.own])
            elif self._host is None:
                sums = self._sums if self.apart is None else self.apart
                kept = _add(sums, weight, total.to(self._dtype), may_keep=total is totals) is totals
            for_host.append((weight, total))
        return Receipt(kept, self._host.start(for_host) if self._host is not None and for_host else None)

    def join(self) -> None:
        """Ends ``apart``."""
        for weight, total in (self.apart or {}).items():
            _add(self._sums, weight, total, may_keep=True)
        self.apart = None

    def hand_over(self) -> None:
        """Leaves them where DeepSpeed's epilogue looks for a backward's reduced gradients."""
        attribute = "grad_accum" if self._optimizer.use_grad_accum_attribute else "grad"
        while self._sums:
            weight, total = self._sums.popitem()
            setattr(weight.param, attribute, total.view(weight.param.shape))

    def discard(self) -> None:
        self._sums.clear()

    def _add_in_fp32(self, weight: Weight, part: torch.Tensor) -> None:
        rank, param_id = dist.get_rank(weight.process_group), self._optimizer.get_param_id(weight.param)
        self._optimizer._get_compact_grad_partition_slice(weight.group, rank, param_id, len(part)).add_(part)


def _add(sums: dict[Weight, torch.Tensor], weight: Weight, total: torch.Tensor, may_keep: bool) -> torch.Tensor:
    """Returns the sum. Outside this rank's part it holds nothing of use."""
    if weight in sums:
        sums[weight][weight.own].add_(total[weight.own])
    else:
        sums[weight] = total if may_keep else total.clone()
    return sums[weight]
