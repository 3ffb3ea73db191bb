"""A training script that resumes from `out`, and saves there at every step."""

import argparse
import json
import os
import time
from pathlib import Path

os.environ.update(DS_ACCELERATOR="cpu", CUDA_VISIBLE_DEVICES="", TORCHDYNAMO_DISABLE="1")

import deepspeed
import torch

parser = argparse.ArgumentParser()
parser.add_argument("style", choices=["plain", "trainer", "accelerate"])
parser.add_argument("--steps", type=int, default=1000)
parser.add_argument("--hang-at", type=int)
args, _ = parser.parse_known_args()

OUT = Path("out")
CONFIG = {
    "train_micro_batch_size_per_gpu": 4,
    "zero_allow_untested_optimizer": True,
    "zero_optimization": {"stage": 2},
}


class Model(torch.nn.Linear):
    """A layer that returns its loss, as the Trainer expects."""

    def forward(self, x):
        return {"loss": super().forward(x).square().mean()}


def batch(step):
    return torch.randn(4, 8, generator=torch.Generator().manual_seed(step))


def plain(model, optimizer):
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=CONFIG)
    if (OUT / "latest").exists():
        engine.load_checkpoint(OUT)
    while (step := engine.global_steps) < args.steps:
        engine.backward(engine(batch(step))["loss"])
        engine.step()
        engine.save_checkpoint(OUT)
        engine.save_16bit_model(OUT)
        (own := OUT / f"data-{step}").mkdir(exist_ok=True)
        torch.save(step, own / f"rank-{engine.global_rank}.pt")
        if engine.global_rank == 0:
            torch.save(step, OUT / "last.pt")
            (OUT / "state.json").write_text(json.dumps({"step": step}))


def trainer(model, optimizer):
    from transformers import Trainer, TrainingArguments
    from transformers.trainer_utils import get_last_checkpoint

    options = {"max_steps": args.steps, "per_device_train_batch_size": 4, "save_steps": 1, "save_total_limit": 2}
    options |= {"gradient_accumulation_steps": 2, "logging_steps": 1}
    config = {**CONFIG, "gradient_accumulation_steps": 2}
    arguments = TrainingArguments(str(OUT), deepspeed=config, report_to=[], optim="sgd", learning_rate=0.1, **options)
    data = [{"x": batch(index)[0]} for index in range(64)]
    last = get_last_checkpoint(OUT) if OUT.exists() else None
    Trainer(model, arguments, train_dataset=data).train(resume_from_checkpoint=last)


def accelerate(model, optimizer):
    from accelerate import Accelerator, DeepSpeedPlugin
    from accelerate.utils import ProjectConfiguration

    project = ProjectConfiguration(str(OUT), automatic_checkpoint_naming=True, total_limit=2)
    accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=CONFIG), project_config=project)
    engine, optimizer = accelerator.prepare(model, optimizer)
    OUT.mkdir(exist_ok=True)
    if (OUT / "checkpoints").exists():
        accelerator.load_state()
        project.iteration = engine.global_steps
    while (step := engine.global_steps) < args.steps:
        accelerator.backward(engine(batch(step))["loss"])
        (OUT / f"loss-{step}").touch()
        if step == args.hang_at:
            time.sleep(600)
        accelerator.save_state()


deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # takes minutes to compile
deepspeed.init_distributed("gloo")
if args.style != "plain":
    from accelerate import DistributedType, PartialState

    # accelerate knows no backend for DeepSpeed on CPUs, and would take each rank for a job of its own.
    PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_CPU)
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
torch.manual_seed(0)
model = Model(8, 8)
globals()[args.style](model, torch.optim.SGD(model.parameters(), lr=0.1))
