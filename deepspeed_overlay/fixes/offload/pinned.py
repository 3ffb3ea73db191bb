# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Pins large host tensors at their own size. torch would round each up to a power of two, and never give it back."""

import contextlib
import mmap
import os
import weakref
from typing import Any

import torch
from deepspeed.accelerator import get_accelerator

from ..common.settings import switched_off

_LEAST_BYTES = 64 * 2**20  # under this, torch's rounding costs little


def is_worth_pinning(nbytes: int) -> bool:
    """Whether a tensor of this size should come from ``zeros``. DeepSpeed's own allocator doesn't round either."""
    has_own_allocator = os.environ.get("DS_PIN_MEMORY_BACKEND", "").strip().lower() == "native"
    return nbytes >= _LEAST_BYTES and _can_register() and not has_own_allocator and not switched_off()


def pin(tensor: torch.Tensor) -> torch.Tensor:
    """As the accelerator's ``pin_memory``."""
    if is_worth_pinning(tensor.nbytes):
        copy = zeros(tensor.numel(), tensor.dtype).view(tensor.shape).copy_(tensor.detach())
        return copy.data  # a view would hold this memory through its base, even once it is given other data
    pinned: torch.Tensor = get_accelerator().pin_memory(tensor)
    return pinned


def zeros(numel: int, dtype: torch.dtype, is_pinned: bool = True) -> torch.Tensor:
    """If the driver refuses to pin them they are ordinary memory, which copies more slowly."""
    if not (is_pinned and is_worth_pinning(numel * dtype.itemsize)):
        ordinary = torch.zeros(numel, dtype=dtype, device="cpu")
        return get_accelerator().pin_memory(ordinary) if is_pinned else ordinary
    pages = mmap.mmap(-1, numel * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    pages.madvise(mmap.MADV_DONTFORK)  # or a data loader's fork would move the pages from under the device
    with contextlib.suppress(OSError):  # the system may have no huge pages
        pages.madvise(mmap.MADV_HUGEPAGE)
    view = memoryview(pages)  # it dies before the pages are unmapped, whereas their own finalizer would run too late
    tensor = torch.frombuffer(view, dtype=dtype).zero_()  # all threads take the page faults, and not the driver
    if _register(tensor.data_ptr(), tensor.nbytes):
        weakref.finalize(view, _unpin, tensor.data_ptr(), os.getpid(), pages).atexit = False
    return tensor


def _unpin(address: int, process_id: int, pages: mmap.mmap) -> None:
    """Holding ``pages`` keeps them mapped until this returns."""
    if os.getpid() == process_id:
        get_accelerator().synchronize()  # after a backward that raised, a copy may still be on its way
        _unregister(address)


def _can_register() -> bool:
    return get_accelerator().device_name() == "cuda" and hasattr(mmap, "MADV_DONTFORK")


def _register(address: int, nbytes: int) -> bool:
    return _succeeded(torch.cuda.cudart().cudaHostRegister(address, nbytes, 0))  # old releases lack it #ignore-cuda


def _unregister(address: int) -> None:
    _succeeded(torch.cuda.cudart().cudaHostUnregister(address))  # as above #ignore-cuda


def _succeeded(status: Any) -> bool:
    if error := int(status):
        with contextlib.suppress(RuntimeError):  # CUDA reports the error once more, at the next launch
            torch.ones(1, device=get_accelerator().current_device_name())
    return not error
