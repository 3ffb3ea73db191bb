"""Holds a stream for a time. ``torch.cuda._sleep`` counts cycles, which last longer while the GPU is under load."""

import triton
from triton.language.extra.cuda import globaltimer


@triton.jit(do_not_specialize=["microseconds"])
def emulated_collective(microseconds):  # type: ignore[no-untyped-def]
    now = globaltimer()
    end = now + microseconds.to(triton.language.int64) * 1000
    while now < end:
        now = globaltimer()


def spin(milliseconds: float) -> None:
    emulated_collective[(1,)](round(milliseconds * 1000), num_warps=1)
