# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Adds reduced ZeRO-1/2 gradients to those of the step's earlier micro-batches, wherever the config keeps them."""

from typing import Any, NamedTuple

import torch
from deepspeed import comm as dist

from .buckets import Bucket, Weight
from .host_copies import HostCopies, HostCopy

_Gradients = dict[Weight, torch.Tensor]


class BufferUse(NamedTuple):
    """What has become of a reduced bucket's buffer."""

    is_kept: bool  # it now holds a weight's accumulated gradient
    host_copy: HostCopy | None  # that still reads it


class AccumulatedGradients:
    """This rank's part of the step's gradients.

    Usually they stay here until DeepSpeed's epilogue needs them. DeepSpeed itself keeps them if they are accumulated
    in fp32 or on the host.
    """

    def __init__(self, optimizer: Any, host_copies: HostCopies | None) -> None:
        self.host_copies = host_copies
        self._optimizer = optimizer
        self._dtype = optimizer._gradient_reduction_buffer_dtype()
        groups = range(len(optimizer.bit16_groups))
        self._in_fp32 = [optimizer._use_compact_grad_partition_buffer(group) for group in groups]
        self._gradients: _Gradients = {}  # each has its weight's size, and is valid in this rank's part only
        self._this_backward: _Gradients | None = None

    def add(self, bucket: Bucket, buffer: torch.Tensor) -> BufferUse:
        """``buffer`` holds the bucket's reduced gradients."""
        is_kept, for_host = False, []
        for weight, offset in bucket.own:
            reduced = buffer if len(bucket.weights) == 1 else buffer[offset : offset + weight.numel]
            if self._in_fp32[weight.group]:
                self._add_in_fp32(weight, reduced[weight.own])
            elif self.host_copies is None:
                gradients = self._gradients if self._this_backward is None else self._this_backward
                is_kept = _add(gradients, weight, reduced.to(self._dtype), may_keep=reduced is buffer) is buffer
            for_host.append((weight, reduced))
        if self.host_copies is None or not for_host:
            return BufferUse(is_kept, None)
        return BufferUse(is_kept, self.host_copies.start(for_host, hooks_may_look=self._this_backward is not None))

    def keep_this_backward_apart(self) -> None:
        """Until ``add_this_backward``, so that hooks can be shown this micro-batch's gradients alone."""
        if self._this_backward is None:
            self._this_backward = {}

    def of_this_backward(self, weight: Weight) -> torch.Tensor | None:
        return (self._this_backward or {}).get(weight)

    def add_this_backward(self) -> None:
        for weight, reduced in (self._this_backward or {}).items():
            _add(self._gradients, weight, reduced, may_keep=True)
        self._this_backward = None

    def hand_to_deepspeed(self) -> None:
        """Leaves the gradients where DeepSpeed's epilogue looks for those of a backward."""
        attribute = "grad_accum" if self._optimizer.use_grad_accum_attribute else "grad"
        while self._gradients:
            weight, gradient = self._gradients.popitem()
            setattr(weight.param, attribute, gradient.view(weight.param.shape))

    def discard(self) -> None:
        self._gradients.clear()

    def _add_in_fp32(self, weight: Weight, part: torch.Tensor) -> None:
        rank, param_id = dist.get_rank(weight.process_group), self._optimizer.get_param_id(weight.param)
        self._optimizer._get_compact_grad_partition_slice(weight.group, rank, param_id, len(part)).add_(part)


def _add(gradients: _Gradients, weight: Weight, reduced: torch.Tensor, may_keep: bool) -> torch.Tensor:
    """Returns the accumulated gradient."""
    if weight in gradients:
        gradients[weight][weight.own].add_(reduced[weight.own])
    else:
        gradients[weight] = reduced if may_keep else reduced.clone()
    return gradients[weight]
