"""One rank of the long run. It trains through TRL's SFTTrainer, and writes a line for each step and evaluation."""

import hashlib
import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import psutil
import torch
from datasets import Dataset  # type: ignore[import-untyped]
from deepspeed.utils import safe_get_full_fp32_param
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback, set_seed
from trl import SFTConfig, SFTTrainer

from .launch import CARDS, DTYPE, prepare_rank


class Recorder(TrainerCallback):
    """A file with each loss that the Trainer logs, and what this process held at that time."""

    def __init__(self, path: Path) -> None:
        self._path, self._process = path, psutil.Process()

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        row: dict[str, float] = {name: logs[name] for name in ("loss", "grad_norm", "eval_loss") if name in logs}
        row |= {
            "step": state.global_step,
            "time": time.time(),
            "memory": self._process.memory_info().rss,
            "device_memory": torch.cuda.memory_reserved() if CARDS else 0,
            "threads": self._process.num_threads(),
            "descriptors": self._process.num_fds(),
        }
        with self._path.open("a") as file:
            file.write(json.dumps(row) + "\n")


def _deepspeed_config(stage: int, weights: int) -> dict[str, Any]:
    """The optimizer is torch's, since DeepSpeed's own must be compiled."""
    return {
        "bf16": {"enabled": "auto"},
        "optimizer": {"type": "AdamW", "params": {"lr": "auto", "weight_decay": "auto", "torch_adam": True}},
        "zero_optimization": {
            "stage": stage,
            "overlap_comm": True,
            "reduce_bucket_size": weights // 4,
            "stage3_prefetch_bucket_size": weights // 10,
            "stage3_param_persistence_threshold": "auto",
            "stage3_max_reuse_distance": weights // 4,  # Weights are then released between forward and backward.
            "stage3_gather_16bit_weights_on_model_save": True,
        },
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": "auto",
        "train_batch_size": "auto",
        "train_micro_batch_size_per_gpu": "auto",
    }


def main(folder: Path, system: str, part: str) -> None:
    prepare_rank()
    set_seed(0)
    job = json.loads((folder / "job.json").read_text())
    text = json.loads((folder / "text.json").read_text())
    rank = os.environ["RANK"]
    config = SFTConfig(
        output_dir=str(folder / system),
        deepspeed=_deepspeed_config(job["stage"], job["sizes"]["weights"]),
        bf16=bool(CARDS),
        max_steps=job["steps"],
        per_device_train_batch_size=job["batch"],
        gradient_accumulation_steps=job["accumulation"],
        gradient_checkpointing=True,
        learning_rate=job["learning_rate"],
        lr_scheduler_type="cosine",
        warmup_steps=job["steps"] // 20,
        weight_decay=0.01,
        logging_steps=1,
        logging_nan_inf_filter=False,
        eval_strategy="steps",
        eval_steps=job["eval_steps"],
        save_steps=job["save_steps"],
        save_total_limit=2,
        dataset_kwargs={"skip_prepare_dataset": True},
        dataloader_pin_memory=bool(CARDS),
        report_to="none",
        disable_tqdm=True,
    )
    train, held_out = (Dataset.from_dict({"input_ids": text[name], "labels": text[name]}) for name in text)
    trainer = SFTTrainer(
        model=AutoModelForCausalLM.from_pretrained(folder / "model", dtype=DTYPE),
        args=config,
        train_dataset=train,
        eval_dataset=held_out,
        processing_class=AutoTokenizer.from_pretrained(folder / "model"),
        callbacks=[Recorder(folder / system / f"{part}-{rank}.jsonl")],
    )
    trainer.train(resume_from_checkpoint=part == "resumed")
    digests = {
        name: hashlib.sha256(safe_get_full_fp32_param(weight).detach().cpu().numpy().tobytes()).hexdigest()
        for name, weight in trainer.model.named_parameters()
    }
    (folder / system / f"weights-{rank}.json").write_text(json.dumps(digests))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
