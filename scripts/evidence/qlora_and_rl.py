"""Runs QLoRA and a reinforcement learning loop on stock DeepSpeed, with the fixes, and with a memory budget too.

QLoRA needs bitsandbytes. The exit code is 1 if any job fails, or differs from stock's in any bit.
"""

import argparse
import gc
import hashlib
import json
import os
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from .launch import CARDS, DTYPE, prepare_rank, run_ranks, yield_to_gloo

_RANKS = 2
_STEPS = 8
_ACCUMULATION = 2
_BASELINE = 0.8  # of the reward
_RUNS = {"stock": None, "fixed": None, "budget": "80%"}  # with the memory budget of each
_DEVICE = "cuda" if CARDS else "cpu"


def _config(stage: int) -> dict[str, Any]:
    return {
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-4, "torch_adam": True}},
        "zero_optimization": {
            "stage": stage,
            "stage3_max_reuse_distance": 0,
            "stage3_param_persistence_threshold": 1000,
            "stage3_prefetch_bucket_size": 250_000,
            "reduce_bucket_size": 1_000_000,
        },
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": _ACCUMULATION,
        "gradient_clipping": 1.0,
    }


def _hand_over(model: torch.nn.Module, receive: Callable[[str, torch.Tensor], object]) -> None:
    """Gathers the weights one by one."""
    import deepspeed

    for name, weight in model.named_parameters():
        with deepspeed.zero.GatheredParameters([weight]):
            receive(name, weight.data)


def _digest(model: torch.nn.Module) -> str:
    digest = hashlib.sha256()
    _hand_over(model, lambda _, weight: digest.update(weight.cpu().flatten().view(torch.uint8).numpy().tobytes()))
    return digest.hexdigest()


def _qlora(folder: Path, stage: int, storage: torch.dtype) -> dict[str, Any]:
    """Trains adapters on 4-bit weights, which are packed into tensors of the type ``storage``."""
    from datasets import Dataset  # type: ignore[import-untyped]
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig
    from trl import SFTConfig, SFTTrainer

    config = SFTConfig(
        output_dir=str(folder / "trainer"),
        deepspeed=_config(stage) | {"bf16": {"enabled": True}},
        bf16=True,
        use_cpu=not CARDS,
        max_steps=_STEPS,
        learning_rate=1e-4,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=_ACCUMULATION,
        gradient_checkpointing=True,
        logging_steps=1,
        logging_nan_inf_filter=False,
        save_strategy="no",
        dataset_kwargs={"skip_prepare_dataset": True},
        report_to="none",
        disable_tqdm=True,
    )
    four_bits = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.bfloat16,
        bnb_4bit_quant_storage=storage,
    )
    rows = json.loads((folder / "text.json").read_text())["train"]
    trainer = SFTTrainer(
        AutoModelForCausalLM.from_pretrained(folder / "model", dtype=torch.bfloat16, quantization_config=four_bits),
        config,
        train_dataset=Dataset.from_dict({"input_ids": rows, "labels": rows}),
        processing_class=AutoTokenizer.from_pretrained(folder / "model"),
        peft_config=LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"),
    )
    trainer.train()
    losses = [row["loss"] for row in trainer.state.log_history if "loss" in row]
    return {"losses": losses, "weights": _digest(trainer.model)}


def _reinforce(folder: Path, stage: int, offloaded: tuple[str, ...] | None) -> dict[str, Any]:
    """Samples from a separate generator while the engine's states are offloaded, and rewards varied tokens."""
    import deepspeed
    from deepspeed.runtime.zero.offload_config import OffloadStateTypeEnum
    from transformers import AutoModelForCausalLM

    policy, generator = (AutoModelForCausalLM.from_pretrained(folder / "model", dtype=DTYPE) for _ in range(2))
    generator.to(_DEVICE)
    policy.gradient_checkpointing_enable({"use_reentrant": False})
    engine, *_ = deepspeed.initialize(model=policy, config=_config(stage) | {"bf16": {"enabled": bool(CARDS)}})
    # ZeRO-3 offloads only for FusedAdam, which must be compiled. torch's AdamW has the same state, and stands in.
    deepspeed.ops.adam.fused_adam.FusedAdam = torch.optim.AdamW
    include = offloaded and [OffloadStateTypeEnum[name] for name in offloaded]
    torch.manual_seed(engine.global_rank)
    rows = json.loads((folder / "text.json").read_text())["train"]
    losses, samples, scores = [], [], []
    for step in range(_STEPS):
        _hand_over(policy, lambda name, weight: generator.get_parameter(name).data.copy_(weight))
        if step:
            engine.offload_states(include=include, pin_memory=bool(CARDS))
            engine.empty_partition_cache()
        prompts = torch.tensor([rows[_RANKS * step + engine.global_rank][:4]] * 2 * _ACCUMULATION, device=_DEVICE)
        length = 6 + 5 * step % 11
        tokens = generator.generate(prompts, do_sample=True, min_new_tokens=length, max_new_tokens=length)
        samples.append(tokens.tolist())
        if step:
            engine.reload_states()
        engine.eval()
        with torch.no_grad():
            scores.append(_log_probabilities(engine, tokens).sum().item())
        engine.train()
        for batch in tokens.chunk(_ACCUMULATION):
            rewards = torch.tensor([len(set(row)) / len(row) for row in batch.tolist()], device=_DEVICE)
            loss = -(_log_probabilities(engine, batch) * (rewards[:, None] - _BASELINE)).mean()
            engine.backward(loss)
            engine.step()
            losses.append(loss.item())
    return {"losses": losses, "samples": samples, "scores": scores, "weights": _digest(policy)}


def _log_probabilities(engine: torch.nn.Module, tokens: torch.Tensor) -> torch.Tensor:
    logits = engine(input_ids=tokens, use_cache=False).logits[:, :-1]
    return logits.float().log_softmax(-1).gather(-1, tokens[:, 1:, None])[..., 0]


_WORKFLOWS = {
    "RL, offloading all but the weights": partial(
        _reinforce, offloaded=("optim_states", "contiguous_grad_buffer", "hp_params", "lp_grads")
    ),
    "RL, offloading everything": partial(_reinforce, offloaded=None),
    "QLoRA stored as bf16": partial(_qlora, storage=torch.bfloat16),
    "QLoRA stored as uint8": partial(_qlora, storage=torch.uint8),
}
# ZeRO-2 goes first, since a ZeRO-3 engine changes how the later jobs of its process round.
_JOBS = {f"{name}, ZeRO-{stage}": partial(run, stage=stage) for stage in (2, 3) for name, run in _WORKFLOWS.items()}


def _run_jobs(folder: Path, run: str) -> None:
    """Runs every job on this rank, and records its results or its error."""
    from accelerate.state import AcceleratorState, GradientState  # type: ignore[import-untyped]
    from transformers import set_seed
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

    prepare_rank()
    records = {}
    for name, job in _JOBS.items():
        print(f"Starting {name}.")
        set_seed(0)
        try:
            records[name] = job(folder)
        except Exception as error:
            traceback.print_exc()
            records[name] = {"error": f"{type(error).__name__}: {error}"}
        # These libraries keep their settings in globals, for one job in each process.
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
        unset_hf_deepspeed_config()
        gc.collect()
    (folder / f"{run}-{os.environ['RANK']}.json").write_text(json.dumps(records))
    torch.distributed.destroy_process_group()


def _report(folder: Path) -> bool:
    ranks = {run: [json.loads((folder / f"{run}-{r}.json").read_text()) for r in range(_RANKS)] for run in _RUNS}
    all_equal = True
    for name in _JOBS:
        print(name)
        for run in _RUNS:
            records, stock = ([jobs[name] for jobs in ranks[each]] for each in (run, "stock"))
            errors = [record["error"] for record in records if "error" in record]
            all_equal &= records == stock and not errors
            verdict = "" if run == "stock" else f", and {'equals' if records == stock else 'differs from'} stock"
            outcome = f"fails with {errors[0]}" if errors else f"ends at a loss of {records[0]['losses'][-1]}{verdict}"
            print(f"  {run}: {outcome}")
    return all_equal


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="EleutherAI/pythia-14m", help="a causal language model's name or folder")
    parser.add_argument("--folder", type=Path, default=Path("build/qlora-and-rl"), help="for the logs and records")
    parser.add_argument("--run", help=argparse.SUPPRESS)  # Only the ranks get it.
    args = parser.parse_args()
    if args.run:
        return _run_jobs(args.folder, args.run)
    from .inputs import write_inputs

    yield_to_gloo()
    write_inputs(args.folder, args.model, text=None, length=24, trim=True)
    for run, budget in _RUNS.items():
        log = args.folder / f"{run}.log"
        command = [f"{__package__}.qlora_and_rl", "--folder", args.folder, "--run", run]
        if any(codes := run_ranks(command, _RANKS, "stock" if run == "stock" else "fixed", log, budget)):
            raise SystemExit(f"The ranks ended with {codes}. See {log}.")
    raise SystemExit(0 if _report(args.folder) else 1)


if __name__ == "__main__":
    main()
