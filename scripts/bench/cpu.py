"""What needs no GPU, as rank 0 of 8 with emulated peers: ZeRO-3's memory with saved views, and its cost with depth."""

import argparse
import gc
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

os.environ.update(CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu")

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import Qwen2Config, Qwen2ForCausalLM, Qwen3MoeConfig, Qwen3MoeForCausalLM

from .jobs import Job
from .live_bytes import LiveBytes
from .peers import join_emulated_world
from .systems import Trainer, with_deepspeed

Model = tuple[torch.nn.Module, list[torch.nn.Module], torch.Tensor]  # the whole, what FSDP2 shards, and an input

SYSTEMS = ("stock", "overlay", "fsdp2")
DEFAULT_SIZES = {  # DeepSpeed's defaults, which suit a model of FULL_SIZE elements
    "reduce_bucket_size": 5e8,
    "stage3_prefetch_bucket_size": 5e7,
    "stage3_max_live_parameters": 1e9,
    "stage3_max_reuse_distance": 1e9,
    "stage3_param_persistence_threshold": 1e5,
}
FULL_SIZE = 7.6e9


class Transposed(torch.nn.Linear):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.tanh(x @ self.weight.t())


def views(layers: int) -> Model:
    model = torch.nn.Sequential(*(Transposed(512, 512, bias=False) for _ in range(layers)))
    return model, list(model), torch.randn(1, 512)


def dense(layers: int) -> Model:
    sizes = {"hidden_size": 224, "intermediate_size": 1184, "vocab_size": 4752}
    counts = {"num_attention_heads": 7, "num_key_value_heads": 1}
    model = Qwen2ForCausalLM(Qwen2Config(num_hidden_layers=layers, use_cache=False, **sizes, **counts))
    return model, [*model.model.layers, model.model.embed_tokens, model.lm_head], torch.randint(4752, (1, 8))


def experts(layers: int) -> Model:
    sizes = {"hidden_size": 224, "moe_intermediate_size": 160, "vocab_size": 4752, "head_dim": 32}
    counts = {"num_experts": 8, "num_experts_per_tok": 2, "num_attention_heads": 7, "num_key_value_heads": 1}
    model = Qwen3MoeForCausalLM(Qwen3MoeConfig(num_hidden_layers=layers, use_cache=False, **sizes, **counts))
    return model, [*model.model.layers, model.model.embed_tokens, model.lm_head], torch.randint(4752, (1, 32))


# name -> (builder, layers, the layers that the size settings are scaled to)
MODELS: dict[str, tuple[Callable[[int], Model], int, int]] = {
    "V-views": (views, 32, 32),
    "V-dense": (dense, 14, 14),
    "V-experts": (experts, 14, 14),
    "V-views x10": (views, 320, 32),
}


def wrap(system: str, model: torch.nn.Module, units: list[torch.nn.Module], scale: float) -> Trainer:
    if system != "fsdp2":
        zero = {"stage": 3} | {key: int(size * scale) for key, size in DEFAULT_SIZES.items()}
        # With accumulation the gradient partition is resident, as FSDP2's gradients are here.
        return with_deepspeed(Job(zero, torch.float32, (1, 1), accumulation=2), model, {})
    mesh = init_device_mesh("cpu", (torch.distributed.get_world_size(),))
    for unit in (*units, model):
        fully_shard(unit, mesh=mesh)
    return Trainer(model, torch.Tensor.backward, lambda: model.zero_grad(set_to_none=False))


def measure(name: str, system: str) -> str:
    os.environ["DS_OVERLAY"] = "0" if system == "stock" else "1"
    torch.set_num_threads(1)
    torch.manual_seed(0)
    join_emulated_world()
    build, layers, scaled_to = MODELS[name]
    model, units, batch = build(layers)
    numel = sum(param.numel() for param in model.parameters())
    trainer = wrap(system, model, units, numel * scaled_to / layers / FULL_SIZE)

    def micro_batch() -> float:
        start = time.perf_counter()
        output: Any = trainer.forward(batch)
        trainer.backward(getattr(output, "logits", output).mean())
        return time.perf_counter() - start

    gc.collect()
    gc.freeze()
    seconds = []
    for _ in range(8):
        seconds.append(micro_batch())
        trainer.step()
    with LiveBytes() as live:
        micro_batch()
    per_layer = statistics.median(seconds[3:]) * 1e3 / layers
    return f"{name:<13}{system:<9}{4 * numel / 1e6:10.1f}{live.peak / 1e6:10.1f}{per_layer:14.2f}"


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    rows = []
    for name in MODELS:
        for system in SYSTEMS:
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
                rows.append(process.submit(measure, name, system).result())
    print(f"\nCPU, torch {torch.__version__}, rank 0 of 8 with emulated peers")
    print(f"{'job':<13}{'system':<9}{'model MB':>10}{'above MB':>10}{'ms per layer':>14}", *rows, sep="\n")


if __name__ == "__main__":
    main()
