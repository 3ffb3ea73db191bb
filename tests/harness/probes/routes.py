"""Trains each case on two simulated ranks, and writes all that each device was asked to do into a folder."""

import contextlib
import gc
import json
import os
import sys
from pathlib import Path
from unittest import mock

import deepspeed
import torch
import torch._dynamo  # slow to import, so once for both ranks
from simulator import RaceError, simulate
from simulator.collectives import Work
from simulator.memory import Memory
from simulator.timeline import Event, Stream, Timeline

from harness.models import WIDTH, Stack
from harness.subject import PATCHED, mechanism
from harness.training import batches, engine_for, forward_backward, make_config
from harness.variants import FP32_SUMS, OFFLOAD

RANKS = 2
PLAIN = {"hidden": (WIDTH,) * 2}
OVERSIZED = {"hidden": (7, 5 * WIDTH)}


def hooked():
    model = Stack(**PLAIN)
    model.blocks[1].register_full_backward_hook(lambda *_: None)
    return model


CASES = {
    "zero1": (make_config(1), PLAIN),
    "zero2": (make_config(2), PLAIN),
    "zero2_hooks": (make_config(2), hooked),
    "oversized": (make_config(2), OVERSIZED),
    "not_contiguous": (make_config(2, {"contiguous_gradients": False}), OVERSIZED),
    "to_owner": (make_config(2, {"use_multi_rank_bucket_allreduce": False}), OVERSIZED),
    "offload": (make_config(2, {"offload_optimizer": OFFLOAD}), OVERSIZED),
    "unmanaged_offload": (
        make_config(2, {"offload_optimizer": OFFLOAD}, managed_gradient_accumulation=False, **FP32_SUMS),
        PLAIN,
    ),
    "fp32_sums": (make_config(2, **FP32_SUMS), OVERSIZED),
    "not_contiguous_fp32_sums": (make_config(2, {"contiguous_gradients": False}, **FP32_SUMS), OVERSIZED),
    "overlap_unset": (make_config(2, {"overlap_comm": None}), OVERSIZED),
    "on_trial": (make_config(1, {"overlap_comm": None}), OVERSIZED),
    "unmanaged": (make_config(2, managed_gradient_accumulation=False), PLAIN),
    "no_overlap": (make_config(1, {"overlap_comm": False}), OVERSIZED),
    "ring_switched_off": (make_config(2, overlay={"reduce_ring": False}), OVERSIZED),
    "zero3": (make_config(3, {"stage3_param_persistence_threshold": WIDTH}), PLAIN),
    "zero3_hooks": (make_config(3), hooked),
    "zero3_skipped_block": (make_config(3), {**PLAIN, "skipped": [1]}),
    "zero3_stock_gathers": (make_config(3, {"reduce_scatter": False}), PLAIN),
    "release_switched_off": (make_config(3, overlay={"event_release": False}), PLAIN),
}

WATCHED = {
    Stream: ("issue", "wait_event", "wait_stream", "synchronize"),  # it issues collectives and kernels alike
    Event: ("record", "wait", "synchronize"),
    Timeline: ("synchronize",),
    Work: ("wait",),
    Memory: ("allocate", "access"),
    torch.Tensor: ("record_stream",),
}


def describe(value):
    if isinstance(value, torch.Tensor):
        return f"{value.dtype}{list(value.shape)}"
    if isinstance(value, Event):
        return f"event after {sorted((str(stream), tick) for stream, tick in value.clock.items())}"
    if isinstance(value, Memory):
        return f"{value.allocated_bytes} bytes held"
    return str(value) if isinstance(value, Stream | str) else "_"


def noting(calls, owner, name):
    real = getattr(owner, name)

    def method(*args, **kwargs):
        calls.append(f"{owner.__name__}.{name}({', '.join(map(describe, [*args, *kwargs.values()]))})")
        return real(*args, **kwargs)

    return mock.patch.object(owner, name, method)


def record(config, model):
    calls = []
    with contextlib.suppress(RaceError), simulate(), contextlib.ExitStack() as stack:  # stock's paths do race
        for owner, names in WATCHED.items():
            for name in names:
                stack.enter_context(noting(calls, owner, name))
        with engine_for(config, model) as engine:
            for batch in batches(4, engine.get_data_types()[0]):
                forward_backward(engine, batch)
                engine.step()
    return calls


def run_rank(rank, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS))
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    deepspeed.init_distributed("gloo")
    # Only a rank that gets to the rank check before another makes this wait.
    with mock.patch.object(mechanism("common.rank_check"), "_finish_the_broadcast"):
        calls = {name: record(*case) for name, case in CASES.items()}
    (folder / f"rank{rank}.json").write_text(json.dumps({"patched": PATCHED, "calls": calls}))


if __name__ == "__main__":
    gc.disable()  # or the bytes held would depend on when it runs
    gc.freeze()
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # takes minutes to compile
    torch.multiprocessing.start_processes(run_rank, (Path(sys.argv[1]),), RANKS, start_method="fork")
