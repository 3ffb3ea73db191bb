"""Full fine-tuning of a tiny Llama with LLaMA-Factory. Arguments: a folder to work in, and the ZeRO stage."""

import json
import os
import sys
from pathlib import Path

import torch
from llamafactory.train.tuner import run_exp
from transformers import AutoModelForCausalLM, LlamaConfig, TrainerCallback

from ..stacks import machine
from ..stacks.inputs import CUDA, END, byte_tokenizer, sentences


class Losses(TrainerCallback):
    """The Trainer's log rounds them."""

    def __init__(self):
        self.losses = []

    def on_train_begin(self, *_, model, **__):
        model.register_forward_hook(lambda _, __, output: self.losses.append(output.loss.item()))


def write_inputs(folder):
    torch.manual_seed(0)
    shape = {"hidden_size": 64, "intermediate_size": 160, "num_hidden_layers": 3, "num_attention_heads": 4}
    config = LlamaConfig(**shape, vocab_size=END + 1, bos_token_id=END, eos_token_id=END)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    pairs = zip(sentences(32, 4, 0), sentences(32, 6, 1), strict=True)
    (folder / "data.json").write_text(json.dumps([{"instruction": a, "input": "", "output": b} for a, b in pairs]))
    (folder / "dataset_info.json").write_text(json.dumps({"data": {"file_name": "data.json"}}))


def main(folder, stage):
    machine.prepare("stock" if os.environ.get("DS_OVERLAY") == "0" else "fixed")
    inputs, losses = folder / f"inputs{os.environ['RANK']}", Losses()
    write_inputs(inputs)
    arguments = {
        "deepspeed": f"{os.environ['LLAMA_FACTORY']}/examples/deepspeed/ds_z{stage}_config.json",
        "model_name_or_path": str(inputs),
        "dataset_dir": str(inputs),
        "output_dir": str(folder / "output"),
        "dataset": "data",
        "template": "default",
        "stage": "sft",
        "finetuning_type": "full",
        "do_train": True,
        "bf16": CUDA,
        "max_steps": 4,
        "learning_rate": 1e-2,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "report_to": "none",
    }
    run_exp(arguments, [losses])
    (folder / f"losses{os.environ['RANK']}.json").write_text(json.dumps(losses.losses))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
