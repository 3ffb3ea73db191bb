"""Holds a stream for a time, and as many SMs as a collective would. ``torch.cuda._sleep`` counts cycles instead."""

from collections.abc import Callable

import torch

_SOURCE = """
extern "C" __global__ void emulated_collective(int microseconds) {
    unsigned long long start, now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
    do {
        asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    } while (now - start < 1000ull * microseconds);
}
"""
_THREADS, _SHARED_BYTES = 640, 47 * 1024  # of one of NCCL's blocks


def make_spin() -> Callable[[float, int], None]:
    """Returns a function of the milliseconds and the SMs. For no SMs it runs one warp, which gets in nobody's way."""
    kernel = torch.cuda._compile_kernel(_SOURCE, "emulated_collective")

    def spin(milliseconds: float, multiprocessors: int) -> None:
        blocks, threads, shared_bytes = (multiprocessors, _THREADS, _SHARED_BYTES) if multiprocessors else (1, 32, 0)
        kernel(grid=(blocks, 1, 1), block=(threads, 1, 1), args=[round(1000 * milliseconds)], shared_mem=shared_bytes)

    return spin
