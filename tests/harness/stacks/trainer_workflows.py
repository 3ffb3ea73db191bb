"""Workflows on transformers' Trainer, written as a user would."""

import time

from transformers import Trainer, TrainerCallback, TrainingArguments

from ..older_releases import is_at_most
from .inputs import CUDA, auto_config, byte_tokenizer, examples, load_model, preferences
from .plan import SYSTEMS, end_mark
from .records import fixes_of, state_of, weights_of

STEPS = 4
HALFWAY = STEPS // 2


def arguments(job, kind=TrainingArguments, **changes):
    defaults = {
        "deepspeed": auto_config(job.stage),
        "bf16": CUDA,
        "max_steps": HALFWAY,
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 1e-4,
        "weight_decay": 0.01,
        "warmup_steps": 2,
        "logging_steps": 1,
        "eval_strategy": "steps",
        "eval_steps": HALFWAY,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    return kind(output_dir=str(job.folder), **{**defaults, **changes})


def _record(trainer):
    def logged(key):
        return [entry[key] for entry in trainer.state.log_history if key in entry]

    return {
        "fixes": fixes_of(trainer.model_wrapped),
        "losses": logged("loss"),
        "gradient_norms": logged("grad_norm"),
        "evaluations": logged("eval_loss"),
        **state_of(trainer.model_wrapped),
    }


def _language_trainer(model, args):
    return Trainer(model, args, train_dataset=examples(32), eval_dataset=examples(4, seed=1))


def trainer(job):
    args = arguments(job, max_steps=STEPS, save_strategy="steps", save_steps=HALFWAY)
    run = _language_trainer(load_model(job.model), args)
    run.train()
    return _record(run)


class _Steps(TrainerCallback):
    def __init__(self):
        self.taken = []

    def on_step_end(self, args, state, control, **_):
        self.taken.append(state.global_step)


def resume(job):
    """Goes on from halfway through the other system's run of `trainer`."""
    (other,) = set(SYSTEMS) - {job.system}
    source = job._replace(system=other, workflow="trainer")
    while not (source.record(0).exists() or end_mark(source.log).exists()):
        time.sleep(0.1)
    args = arguments(job, max_steps=STEPS)
    run = _language_trainer(load_model(job.model), args)
    run.add_callback(steps := _Steps())
    run.train(resume_from_checkpoint=str(source.folder / f"checkpoint-{HALFWAY}"))
    return {**_record(run), "steps_taken": steps.taken}


class _ThreeBudgets(TrainerCallback):
    """Gives the micro-batches in turn room for everything, for one of the two blocks' activations, and for nothing.

    A size in bytes would have to know this machine's peak, so the room is given.
    """

    def __init__(self, run):
        self.blocks_kept = []  # in each micro-batch after the two steps that the budget measures
        self._run = run

    def on_substep_end(self, *_, **__):
        spending = self._run.model_wrapped._spending
        if self.blocks_kept or spending.activations.blocks_kept:
            self.blocks_kept.append(spending.activations.blocks_kept)
            room = (10**12, 3 * spending.activations.bytes_kept // 4, 0)[len(self.blocks_kept) % 3]
            spending.budget.room = lambda: room

    on_step_end = on_substep_end


def _with_a_budget(job):
    config = auto_config(job.stage) | {"zero_overlay": {"memory_budget": "1000GB"}}
    return {"deepspeed": config, "max_steps": STEPS, "gradient_checkpointing": True}


def _train_at_three_budgets(job, run):
    budgets = _ThreeBudgets(run)
    if job.system != "stock":
        run.add_callback(budgets)
    run.train()
    assert job.system == "stock" or budgets.blocks_kept[:3] == [2, 1, 0], budgets.blocks_kept


def budgeted_trainer(job):
    run = _language_trainer(load_model(job.model), arguments(job, **_with_a_budget(job)))
    _train_at_three_budgets(job, run)
    return _record(run)


def lora(job):
    from peft import LoraConfig, get_peft_model

    # On that release stock ZeRO-3 fails with frozen weights under the default kind of checkpointing.
    kind = {"gradient_checkpointing_kwargs": {"use_reentrant": True}} if is_at_most("0.18.7") else {}
    args = arguments(job, **_with_a_budget(job), **kind)
    adapters = LoraConfig(task_type="CAUSAL_LM", target_modules=["c_attn"], fan_in_fan_out=True, lora_dropout=0.1)
    run = _language_trainer(get_peft_model(load_model(job.model), adapters), args)
    _train_at_three_budgets(job, run)
    blocks = run.model.get_base_model().transformer.h
    return {**_record(run), "checkpointing": [_checkpoints(block) for block in blocks]}


def _checkpoints(block):
    return any(getattr(block, f"{name}_checkpointing", False) for name in ("gradient", "activation"))


def dpo(job, has_budget=True, **changes):
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    args = arguments(job, DPOConfig, **(_with_a_budget(job) if has_budget else {}))
    pairs = Dataset.from_list(preferences(16))
    run = DPOTrainer(
        model=load_model(job.model, **changes),
        ref_model=load_model(job.model, **changes),
        args=args,
        train_dataset=pairs,
        eval_dataset=pairs.select(range(4)),
        processing_class=byte_tokenizer(),
    )
    if has_budget:
        _train_at_three_budgets(job, run)
    else:
        run.train()
    reference = {"reference_fixes": fixes_of(run.ref_model), "reference": weights_of(run.ref_model.module)}
    return {**_record(run), **reference}


def untied_dpo(job):
    """TRL multiplies by the head's weight without calling the head, so that no module's hook ever gathers it."""
    return dpo(job, has_budget=False, tie_word_embeddings=False)
