"""Builds a job's model, and wraps it in DeepSpeed."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from transformers import Qwen2Config, Qwen2ForCausalLM, Qwen2Model, Qwen3MoeConfig, Qwen3MoeForCausalLM

from .jobs import CLIPPING, Job
from .peers import tell_the_fixes_of_the_nodes
from .vision import WithTower

LEARNING_RATE = 1e-5  # it sets how many weights a step changes


class Trainer(NamedTuple):
    forward: Callable[..., Any]
    backward: Callable[[torch.Tensor], Any]
    step: Callable[[], Any]
    close: Callable[[], Any] = lambda: None
    set_accumulation: Callable[[int], Any] = lambda _: None  # between steps
    set_budget: Callable[[int], Any] = lambda _: None  # of an engine that has one
    check: Callable[[], Any] = lambda: None  # raises if training has gone wrong
    facts: Callable[[int], dict[str, int]] = lambda _: {}  # for a trace, given the peak in bytes


def build_model(job: Job, shape: dict[str, Any], device: str) -> Any:
    config = (Qwen3MoeConfig if job.sparse else Qwen2Config)(
        **{"tie_word_embeddings": False} | shape, use_cache=False, attn_implementation="sdpa"
    )
    torch.manual_seed(0)
    torch.set_default_dtype(job.dtype)
    with torch.device(device):
        if job.no_image:
            model: Any = WithTower(config, feeds_dummies=job.no_image == "dummy")
        elif job.sparse:
            model = Qwen3MoeForCausalLM(config)
        else:
            model = Qwen2Model(config) if job.trainable_layers else Qwen2ForCausalLM(config)
    torch.set_default_dtype(torch.float32)
    if job.trainable_layers:
        model.requires_grad_(False)
        _trainable_layers(job, model).requires_grad_(True)
    if job.lora_rank:
        import peft

        peft.inject_adapter_in_model(peft.LoraConfig(r=job.lora_rank, target_modules="all-linear"), model)
    if job.checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": job.reentrant})
    for layer in model.model.layers[-job.unchecked_layers :] if job.unchecked_layers else ():
        layer.gradient_checkpointing = False
    return model.train()


def build_optimizer(job: Job, params: list[Any]) -> torch.optim.Optimizer:
    if job.whole_step:
        return torch.optim.AdamW(params, lr=LEARNING_RATE, fused=True)
    return torch.optim.SGD(params, lr=LEARNING_RATE)


def _with_experts(job: Job, model: Any) -> Any:
    """Returns the optimizer's groups."""
    from deepspeed.moe.layer import MoE
    from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer as split_groups

    for layer in _trainable_layers(job, model):
        layer.mlp = MoE(model.config.hidden_size, layer.mlp, job.experts, ep_size=job.experts, use_rts=False)
        layer.mlp.register_forward_hook(lambda _module, _inputs, outputs: outputs[0])
    return split_groups({"params": [param for param in model.parameters() if param.requires_grad], "name": "all"})


def _trainable_layers(job: Job, model: Any) -> Any:
    return model.layers[-(job.trainable_layers or 0) :]


def with_deepspeed(job: Job, model: Any, overlay_block: dict[str, Any]) -> Trainer:
    import deepspeed  # late: the caller chooses which DeepSpeed, and whether the fixes are on

    import deepspeed_overlay
    from deepspeed_overlay.observe.recorder import facts_of

    deepspeed_overlay.enable()
    tell_the_fixes_of_the_nodes()
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    config = {
        "train_micro_batch_size_per_gpu": job.batch[0],
        "gradient_accumulation_steps": job.accumulation,
        "bf16": {"enabled": job.dtype is torch.bfloat16},
        "zero_optimization": dict(job.zero),
        "zero_overlay": overlay_block,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        **({"gradient_clipping": CLIPPING} if job.whole_step else {}),
        **job.config,
    }
    params = _with_experts(job, model) if job.experts else [p for p in model.parameters() if p.requires_grad]
    if job.whole_step and job.zero["stage"] < 3 and not job.is_real:
        # The emulated peers send as many changed weights as this rank. So it must not own the embedding, of which a
        # step changes only a few rows.
        params.insert(len(params) // 4, params.pop(0))
    for layer in _trainable_layers(job, model) if job.compiled else ():
        layer.compile(backend="aot_eager")
    torch.compiler.reset()
    torch.compiler.set_stance("default" if job.compiled else "force_eager")  # Muon would compile its kernels
    if job.cpu_adam:
        optimizer = deepspeed.ops.adam.DeepSpeedCPUAdam(params, lr=LEARNING_RATE)
    else:
        optimizer = None if "optimizer" in config else build_optimizer(job, params)
    engine, *_ = deepspeed.initialize(model=model, model_parameters=params, optimizer=optimizer, config=config)

    def set_accumulation(micro_batches: int) -> None:
        engine.set_train_batch_size(micro_batches * job.batch[0] * engine.dp_world_size)
        engine.optimizer.gradient_accumulation_steps = micro_batches
        engine.micro_steps = 0  # the engine finds a step's end from this count

    def set_budget(nbytes: int) -> None:
        engine._spending.budget.nbytes = nbytes

    def check() -> None:
        """In bf16 ZeRO-1/2 skip nothing, and give a norm of -1 for one that isn't finite."""
        norm = float(0 if (last := engine.get_global_grad_norm()) is None else last)
        if engine.skipped_steps or not 0 <= norm < math.inf:
            raise FloatingPointError(f"{engine.skipped_steps} steps were skipped, and the gradients' norm is {norm}")

    facts = functools.partial(facts_of, engine)
    return Trainer(engine, engine.backward, engine.step, engine.destroy, set_accumulation, set_budget, check, facts)
