"""One rank: joins the process group, then runs the tests that the driver posts."""

import contextlib
import faulthandler
import gc
import importlib
import io
import itertools
import json
import os
import traceback
import warnings
from datetime import timedelta
from pathlib import Path

import deepspeed
import pytest
import torch
from deepspeed.accelerator import get_accelerator

from deepspeed_overlay.compare.shared_card import card_environment

from .cpu_adam import share_the_build
from .disagreement import without_agreement
from .mutants import without_statement
from .older_releases import adapt_to_the_cpu, is_at_most

FOREVER = timedelta(days=1)


def connect():
    return torch.distributed.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=FOREVER)


def import_ahead():
    """What the first engine would import, for seconds. The host does it once for all its ranks."""
    importlib.import_module("torch._dynamo")
    # It loads the compiler, after which CUDA might not survive a fork.
    if get_accelerator().device_name() == "cpu" and not is_at_most("0.17.5"):
        importlib.import_module("deepspeed.runtime.zero.muon.muon_optimizer")


def serve(generation, rank, local_rank, world_size):
    store = torch.distributed.PrefixStore(str(generation), connect())
    join(store, rank, local_rank, world_size)
    gc.freeze()  # keeps the collections between tests quick
    for number in itertools.count(1):
        job = json.loads(store.get(f"{number}/job"))
        if not job["without_agreement"]:  # which is expected to hang
            faulthandler.dump_traceback_later(job["timeout"] * 0.9)
        outcome = _run(job)
        faulthandler.cancel_dump_traceback_later()
        store.set(f"{number}/outcome/{rank}", json.dumps(outcome))
        deepspeed.utils.groups._ZERO_PARAM_INTRA_PARALLEL_GROUP = None  # or older releases keep hpZ on
        deepspeed.utils.groups.mpu = None  # a pipeline engine sets it for good
        gc.collect()


def join(store, rank, local_rank, world_size):
    torch.set_num_threads(1)
    torch.compiler.set_stance("force_eager")  # Muon would compile its kernels, and round differently if it did
    deepspeed.utils.logger.setLevel("ERROR")
    warnings.simplefilter("ignore", FutureWarning)
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # takes minutes to compile
    share_the_build()
    cards = torch.cuda.device_count() if get_accelerator().device_name() == "cuda" else 0
    local_ranks = min(world_size, int(os.environ.get("LOCAL_SIZE", world_size)))
    os.environ.update(card_environment(rank, local_rank, local_ranks, cards))
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(world_size))
    if cards:
        if world_size <= 2:  # streams that share a hardware queue can't race, but one card has only so many queues
            os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    else:
        cpu = type(get_accelerator())
        cpu.is_fp16_supported = lambda _: True  # torch has fp16 on any CPU, if slowly
        cpu.supported_dtypes = lambda _: [torch.float, torch.half, torch.bfloat16]
        cpu.device_count = lambda _: int(os.environ.get("LOCAL_SIZE", 1))  # else it starts numactl, which 0.15 needs
    backend = get_accelerator().communication_backend_name()
    torch.distributed.init_process_group(backend, store=store, rank=rank, world_size=world_size)
    if backend == "gloo":
        adapt_to_the_cpu()
    deepspeed.init_distributed(backend)


def _run(job):
    output = io.StringIO()
    try:
        test = getattr(importlib.import_module(job["module"]), job["class"])()
        arguments = {name: Path(value) if name == "tmp_path" else value for name, value in job["arguments"].items()}
        with (
            contextlib.redirect_stdout(output),
            without_statement(job["without_fence"]),
            without_agreement(job["without_agreement"]),
        ):
            getattr(test, job["method"])(**arguments)
    except pytest.skip.Exception as skip:
        return ["skipped", skip.msg]
    except (Exception, pytest.fail.Exception):
        return ["failed", traceback.format_exc() + output.getvalue()[-2000:]]
    return ["passed", ""]
