"""Hands a `zero_overlay` block to an engine in each way that a user can, and notes what the engine made of it."""

import json

import deepspeed
import torch
from transformers import AutoModelForCausalLM, GPT2Config, Trainer

from .inputs import SHAPE, auto_config, examples
from .records import fixes_of
from .trainer_workflows import arguments

# As text, since json.dumps would spell 5e8 another way.
BLOCKS = {
    "numbers": '{"reduce_budget": 500000000, "prefetch_budget": 5e8}',
    "strings": '{"reduce_budget": "5e8", "prefetch_budget": "512MB"}',
    "auto": '{"reduce_budget": "auto", "prefetch_budget": "auto"}',
    "misspelt": '{"prefetch_buget": 1}',
}
PLAIN = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}}


def _as_json(config, block):
    return json.dumps({**config, "zero_overlay": "BLOCK"}).replace('"BLOCK"', block)


def _as_hjson(config, block):
    """With a comment, and with no quotes or commas in the block."""
    lines = block.strip("{}").replace('"', "").replace(", ", "\n")
    return _as_json(config, f"{{\n# budgets\n{lines}\n}}")


def _file(job, text):
    path = job.folder / f"config{torch.distributed.get_rank()}"
    path.write_text(text)
    return str(path)


def _initialize(config):
    return deepspeed.initialize(model=torch.nn.Linear(4, 4), config=config)[0]


def _through_trainer(job, config):
    args = arguments(job, deepspeed=config, max_steps=1, eval_strategy="no")
    model = AutoModelForCausalLM.from_config(GPT2Config(**SHAPE, n_embd=12), attn_implementation="eager")
    trainer = Trainer(model, args, train_dataset=examples(8))
    trainer.train()
    return trainer.model_wrapped


SOURCES = {
    "dict": lambda job, block: _initialize(json.loads(_as_json(PLAIN, block))),
    "json": lambda job, block: _initialize(_file(job, _as_json(PLAIN, block))),
    "hjson": lambda job, block: _initialize(_file(job, _as_hjson(PLAIN, block))),
    "trainer": lambda job, block: _through_trainer(job, _file(job, _as_json(auto_config(job.stage), block))),
}


def _outcome(job, source, block):
    try:
        engine = SOURCES[source](job, BLOCKS[block])
    except ValueError as error:
        return {"error": str(error)}
    read = engine._config.zero_overlay
    return {"budgets": [read.reduce_budget, read.prefetch_budget], "hooked": "module_hooks" in fixes_of(engine)}


def settings(job):
    return {source: {block: _outcome(job, source, block) for block in BLOCKS} for source in SOURCES}
