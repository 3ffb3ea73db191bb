"""How much the emulated collective slows the kernels beside it, and how much a real NCCL all-gather does.

Two NCCL ranks share one GPU. The second joins each all-gather only after the first has timed its kernels, so the
first rank's all-gather holds its SMs for all that time.
"""

import functools
import itertools
import os
import statistics
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from deepspeed_overlay.compare.shared_card import card_environment

from .jobs import JOBS, SHAPES
from .spin import make_spin

BLOCKS = 24  # of a ring on NVLink
SPIN_MS = 8  # longer than the timed kernels take
ROUNDS = 5
TOKENS = JOBS["W1"].batch[1]
HIDDEN, INTERMEDIATE = SHAPES["7b"]["hidden_size"], SHAPES["7b"]["intermediate_size"]

Kernels = list[tuple[str, Callable[[], object]]]


def random(*shape: int) -> torch.Tensor:
    return torch.randn(*shape, device="cuda", dtype=torch.bfloat16)


def kernels_of_a_block() -> Kernels:
    x, scale = random(TOKENS, HIDDEN), random(HIDDEN)
    wide, weight = random(TOKENS, INTERMEDIATE), random(INTERMEDIATE, HIDDEN)
    elementwise: Kernels = [("silu", lambda: torch.nn.functional.silu(wide)), ("scale", lambda: x * scale)]
    return [*elementwise, ("cast", x.float), ("product", lambda: x @ weight.t())]


def time_beside(launch: Callable[[], object], side: Any, kernels: Kernels, starts_amid_compute: bool) -> list[float]:
    """The microseconds of each kernel. ``launch`` puts a collective on the current stream."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(len(kernels) + 1)]
    if starts_amid_compute:
        keep_the_gpu_waiting()
        kernels[-1][1]()
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        launch()
    if not starts_amid_compute:
        keep_the_gpu_waiting()
    events[0].record()
    for (_, kernel), event in zip(kernels, events[1:], strict=True):
        kernel()
        event.record()
    events[-1].synchronize()
    return [1000 * start.elapsed_time(end) for start, end in itertools.pairwise(events)]


def keep_the_gpu_waiting() -> None:
    """For about 2 ms, on one thread, until the host has queued what follows."""
    torch.cuda._sleep(4_000_000)


def run_rank(rank: int, port: int) -> None:
    os.environ.update(
        card_environment(rank, rank, 2, 1), NCCL_MIN_NCHANNELS=str(BLOCKS), NCCL_MAX_NCHANNELS=str(BLOCKS)
    )
    store = dist.TCPStore("127.0.0.1", port)
    dist.init_process_group("nccl", store=store, rank=rank, world_size=2)
    all_gather = functools.partial(dist.all_gather_into_tensor, random(2**26), random(2**25))
    all_gather()  # connects the ranks
    kernels, side, numbers = kernels_of_a_block(), torch.cuda.Stream(priority=-1), itertools.count()
    spin = functools.partial(make_spin(), SPIN_MS, BLOCKS)
    launches: Kernels = [("nothing", lambda: None), ("spin", spin), ("NCCL", all_gather)]
    lines = [f"{'starts':<14}{'beside':<9}" + "".join(f"{name + ', us':>13}" for name, _ in kernels)]
    for is_amid, (name, launch) in itertools.product((False, True), launches):
        rounds = []
        for number in itertools.islice(numbers, ROUNDS):
            torch.cuda.synchronize()
            if rank == 0:
                rounds.append(time_beside(launch, side, kernels, is_amid))
                store.set(f"timed/{number}", "")
            elif launch is all_gather:
                store.wait([f"timed/{number}"])
                all_gather()
        medians = "".join(f"{statistics.median(times):13.0f}" for times in zip(*rounds, strict=True))
        lines.append(f"{'amid compute' if is_amid else 'when idle':<14}{name:<9}{medians}")
    torch.cuda.synchronize()
    if rank == 0:
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}. Medians of {ROUNDS}.", *lines, sep="\n")
    dist.destroy_process_group()


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a GPU.")
    server = dist.TCPStore("127.0.0.1", 0, is_master=True)
    torch.multiprocessing.spawn(run_rank, (server.port,), nprocs=2)


if __name__ == "__main__":
    main()
