"""Workflows with a training loop of their own, on accelerate."""

import torch
from accelerate import Accelerator, DeepSpeedPlugin
from accelerate.utils import DummyOptim, DummyScheduler
from torch.utils.data import DataLoader

from .inputs import CUDA, END, auto_config, examples, load_model
from .records import fixes_of, state_of

NEW_TOKENS = 3


def _train(job, steps, after_step):
    # The config that `accelerate launch` was given is for ZeRO-3.
    plugin = None if job.stage == 3 else DeepSpeedPlugin(hf_ds_config=auto_config(job.stage))
    accelerator = Accelerator(deepspeed_plugin=plugin, mixed_precision="bf16" if CUDA else "no")
    model = load_model(job.model).train()
    optimizer = DummyOptim(model.parameters(), lr=1e-4, weight_decay=0.01)
    scheduler = DummyScheduler(optimizer, warmup_num_steps=2)
    loader = DataLoader(examples(8 * steps), batch_size=2)
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
    losses, evaluations = [], []
    for batch in loader:
        with accelerator.accumulate(model):
            loss = model(**batch).loss
            accelerator.backward(loss)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        losses.append(loss.detach())
        if accelerator.sync_gradients:
            evaluations.append(after_step(accelerator, model, batch))
    losses = torch.stack(losses).tolist()
    return {"fixes": fixes_of(model), "losses": losses, "evaluations": evaluations, **state_of(model)}


def own_loop(job):
    def evaluate(accelerator, model, batch):
        model.eval()
        with torch.no_grad():
            loss = model(**batch).loss
        model.train()
        return accelerator.gather(loss[None]).tolist()

    return _train(job, 2, evaluate)


def generation(job):
    """TRL gathers the model and takes its hooks off. After the second step it leaves them on, and shards generate."""
    from trl.models import unwrap_model_for_generation

    def generate(accelerator, model, batch):
        prompts = batch["input_ids"]
        gather = model.global_steps != 2
        with unwrap_model_for_generation(model, accelerator, gather_deepspeed3_params=gather) as unwrapped:
            hooked = any(module._forward_pre_hooks for module in unwrapped.transformer.modules())
            lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
            tokens = unwrapped.generate(prompts, do_sample=True, pad_token_id=END, **lengths)
        return {"hooked": hooked, "tokens": tokens[:, prompts.shape[1] :].tolist()}

    return _train(job, 3, generate)
