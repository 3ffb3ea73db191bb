"""The model, text and DeepSpeed config that the workflows train with."""

import random

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, GPT2Config, PreTrainedTokenizerFast

CUDA = torch.cuda.device_count() > 0
DTYPE = torch.bfloat16 if CUDA else torch.float32
END = 256  # GPT-2's tokens before this one are the single bytes
SHAPE = {"n_layer": 2, "vocab_size": END + 1, "n_positions": 64, "bos_token_id": END, "eos_token_id": END}
NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
WORDS = ["the", "a", "cat", "dog", "sat", "ran", "on", "under", "mat", "tree", "and", "slept"]


def write_model(folder):
    """The first layers and tokens of distilgpt2. Random weights on a GPU, whose machine may have no network."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(GPT2Config(**SHAPE, **NO_DROPOUT, n_embd=192 if CUDA else 768))
    if not CUDA:
        whole = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").state_dict()
        model.load_state_dict({name: whole[name][: len(part)] for name, part in model.state_dict().items()})
    model.save_pretrained(folder)


def load_model(folder, **changes):
    """Born sharded, if a ZeRO-3 config has been given to transformers or accelerate."""
    return AutoModelForCausalLM.from_pretrained(folder, dtype=DTYPE, attn_implementation="eager", **changes)


def byte_tokenizer():
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<end>"]
    tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>", pad_token="<end>")


def sentences(count, words, seed):
    draw = random.Random(seed)
    return [" ".join(draw.choices(WORDS, k=words)) for _ in range(count)]


def examples(count, seed=0):
    rows = byte_tokenizer()(sentences(count, 12, seed), truncation=True, max_length=16, return_tensors="pt")
    return [{"input_ids": row, "labels": row} for row in rows.input_ids]


def preferences(count):
    return [
        {"prompt": prompt, "chosen": f" {chosen}", "rejected": f" {rejected}"}
        for prompt, chosen, rejected in zip(*(sentences(count, 2, seed) for seed in range(3)), strict=True)
    ]


def auto_config(stage):
    """Leaves all that it can to the library. The optimizer is torch's, since DeepSpeed's own must be compiled."""
    return {
        "bf16": {"enabled": "auto"},
        "optimizer": {"type": "AdamW", "params": {"lr": "auto", "weight_decay": "auto", "torch_adam": True}},
        "scheduler": {
            "type": "WarmupLR",  # whose first two steps run at the minimum, where "auto" is 0
            "params": {"warmup_min_lr": 5e-5, "warmup_max_lr": "auto", "warmup_num_steps": "auto"},
        },
        "zero_optimization": {
            "stage": stage,
            "overlap_comm": True,
            "reduce_bucket_size": "auto",
            "stage3_prefetch_bucket_size": "auto",
            "stage3_param_persistence_threshold": "auto",
            "stage3_gather_16bit_weights_on_model_save": True,
        },
        "zero_overlay": {"reduce_budget": "512MB"},  # which stock must put up with
        "gradient_accumulation_steps": 2,
        "gradient_clipping": "auto",
        "train_batch_size": "auto",
        "train_micro_batch_size_per_gpu": "auto",
    }
