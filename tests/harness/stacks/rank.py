"""One rank of a launch: runs its jobs, and writes a record of each."""

import faulthandler
import gc
import json
import os
import signal
import sys
import time
from pathlib import Path

import torch
import transformers
from accelerate.state import AcceleratorState, GradientState
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

import deepspeed_overlay
from deepspeed_overlay.activation import current_route
from deepspeed_overlay.import_hook import OverlayFinder

from . import machine
from .loop_workflows import generation, own_loop
from .plan import JOBS, Job
from .settings_workflow import settings
from .trainer_workflows import budgeted_trainer, dpo, lora, resume, trainer, untied_dpo

WORKFLOWS = {
    run.__name__: run
    for run in (trainer, budgeted_trainer, resume, lora, dpo, untied_dpo, own_loop, generation, settings)
}


def main(root, launcher, system):
    faulthandler.register(signal.SIGUSR1)  # sent if the launch times out
    if not any(isinstance(finder, OverlayFinder) for finder in sys.meta_path):
        deepspeed_overlay.enable()  # a checkout that isn't installed has no .pth file
    machine.prepare(system)
    for workflow, stage in JOBS[system, launcher]:
        job = Job(Path(root), system, workflow, stage)
        job.folder.mkdir(exist_ok=True)
        transformers.set_seed(0)
        start = time.monotonic()
        record = WORKFLOWS[workflow](job)
        record.update(route=current_route().value, ranks=torch.distributed.get_world_size())
        job.record(os.environ["RANK"]).write_text(json.dumps(record))
        print(f"{job.folder.name} took {time.monotonic() - start:.1f} s", flush=True)
        _forget_the_job()
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


def _forget_the_job():
    """These libraries keep their settings in globals, for one job per process."""
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    unset_hf_deepspeed_config()
    gc.collect()
