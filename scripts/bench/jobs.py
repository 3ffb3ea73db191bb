"""The benchmark's jobs. Their weights are random, in the shape of Qwen2.5-7B, -3B (job S) or Qwen3-30B-A3B (E)."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch

from .links import FREE, MACHINES, Link

CLIPPING = 1.0

SHAPES: dict[str, dict[str, Any]] = {
    "7b": {
        "hidden_size": 3584,
        "intermediate_size": 18944,
        "num_hidden_layers": 28,
        "num_attention_heads": 28,
        "num_key_value_heads": 4,
        "vocab_size": 152064,
    },
    "tiny": {  # to try the benchmark itself, even on a CPU
        "hidden_size": 16,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "vocab_size": 64,
    },
}

_EXPERT_SHAPES = {
    "7b": {
        "hidden_size": 2048,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "vocab_size": 151936,
    },
    "tiny": SHAPES["tiny"] | {"moe_intermediate_size": 16, "num_experts": 8, "num_experts_per_tok": 2, "head_dim": 8},
}

_SMALL_SHAPES = {
    "7b": {
        "hidden_size": 2048,
        "intermediate_size": 11008,
        "num_hidden_layers": 36,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "vocab_size": 151936,
        "tie_word_embeddings": True,
    },
    "tiny": SHAPES["tiny"] | {"tie_word_embeddings": True},
}

LINKS = {
    "free": FREE,
    "late": Link(300, late_ms=150),
    "300": Link(300),
    "50": Link(50),
    "25": Link(25),
    "slow": Link(300, late_ms=167, late_reductions=2),  # 334 ms of waiting in each backward
    **MACHINES,
}


@dataclass(frozen=True)
class Job:
    zero: dict[str, Any]
    dtype: torch.dtype
    batch: tuple[int, int]
    checkpointing: bool = False
    accumulation: int = 1
    trainable_layers: int | None = None  # if set, only that many of the last layers train, and there is no LM head
    cpu_adam: bool = False  # in place of SGD or fused AdamW
    config: dict[str, Any] = field(default_factory=dict)  # more of the top level
    reentrant: bool = False
    unchecked_layers: int = 0  # so many of the last layers are left out of checkpointing
    compiled: bool = False  # each trainable layer, without generating kernels
    experts: int = 0  # in each trainable layer, one to a rank
    links: list[str] = field(default_factory=lambda: ["300"])
    steps: int = 5  # to take the median of
    whole_step: bool = False  # times the update too, with the model's own loss, clipping and fused AdamW
    generates: int = 0  # if set, times that many tokens of generation after each step
    lora_rank: int = 0  # if set, only adapters on the layers' linear modules train
    no_image: str = ""  # with a vision tower, what a micro-batch with no image does: "skips" it, or feeds a "dummy"
    sparse: bool = False  # every layer is a mixture of experts, which ZeRO shards like any other weight
    small: bool = False  # the model has 3B weights
    is_real: bool = False  # it runs on one rank, with nothing emulated

    lengths: tuple[int, ...] = ()  # if set, the micro-batches take these lengths in turn

    def shape(self, name: str) -> dict[str, Any]:
        return (_EXPERT_SHAPES if self.sparse else _SMALL_SHAPES if self.small else SHAPES)[name]


def _overlap_job(links: list[str], checkpointing: bool = False, **zero: Any) -> Job:
    zero = {"stage": 2, "overlap_comm": True, "reduce_bucket_size": 500_000_000, **zero}
    return Job(zero, torch.bfloat16, (24, 512), checkpointing, accumulation=2, trainable_layers=10, links=links)


def _path_job(**changes: Any) -> Job:
    return replace(_overlap_job(["late"]), **changes)


def _fine_tune(zero: dict[str, Any], accumulation: int) -> Job:
    links = ["free", "300", "50", "25"]
    return Job(zero, torch.bfloat16, (1, 4096), True, accumulation, links=links, steps=3, whole_step=True)


FINE_TUNES: dict[str, dict[str, Any]] = {
    "": {"stage": 2, "overlap_comm": True},
    "-unset": {"stage": 2},
    "-off": {"stage": 2, "overlap_comm": False},
    "-stage1": {"stage": 1, "overlap_comm": True},
    "-stage3": {"stage": 3},
}
OFFLOAD = {"device": "cpu", "pin_memory": True}
AUTOCAST = {"enabled": True, "dtype": "bfloat16"}  # linear layers reduce in bf16, and norms in fp32


def _offloaded(stage: int, accumulation: int, **zero: Any) -> Job:
    zero = {"stage": stage, "overlap_comm": True, "offload_optimizer": OFFLOAD, **zero}
    return replace(_fine_tune(zero, accumulation), cpu_adam=True, links=["300"])


def _on_one_gpu(job: Job, small: bool = True) -> Job:
    return replace(job, small=small, is_real=True, links=["free"])


_VARIED = replace(_fine_tune(FINE_TUNES[""], 4), batch=(1, 8192), lengths=(2816, 8192, 512, 5376))

JOBS = {
    **{f"W{count}{suffix}": _fine_tune(zero, count) for suffix, zero in FINE_TUNES.items() for count in (1, 4)},
    "W1-unchecked": replace(_fine_tune(FINE_TUNES[""], 1), checkpointing=False),
    "W1-reentrant": replace(_fine_tune(FINE_TUNES[""], 1), reentrant=True),
    "W1-short": replace(_fine_tune({"stage": 3}, 1), batch=(1, 1024)),
    "W4-varied": _VARIED,
    "W4-by-hand": replace(_VARIED, unchecked_layers=13),  # the most with which the longest batch fits in 70 GB
    "W1-offload": _offloaded(2, 1),
    "W1-offload3": _offloaded(3, 1),
    "W1-reflow": _offloaded(3, 1, reflow={}),
    "S1": _on_one_gpu(_offloaded(2, 1)),
    "S4": _on_one_gpu(_offloaded(2, 4)),
    "S1-stage3": _on_one_gpu(_offloaded(3, 1, offload_param=OFFLOAD)),
    "S1-7b": _on_one_gpu(_offloaded(2, 1), small=False),
    "L": replace(_fine_tune({"stage": 3}, 4), lora_rank=16, links=["300", "25"]),
    "L-short": replace(_fine_tune({"stage": 3}, 4), lora_rank=16, batch=(1, 1024), links=["300"]),
    "E": replace(_fine_tune({"stage": 3}, 1), sparse=True, links=["300"]),
    "V": replace(_fine_tune({"stage": 3}, 4), no_image="skips", links=["300", "25"]),
    "V-dummy": replace(_fine_tune({"stage": 3}, 4), no_image="dummy", links=["300", "25"]),
    "G": replace(_fine_tune({"stage": 3}, 1), batch=(1, 512), generates=32, links=["300"]),
    "O": _overlap_job([link for link in LINKS if link not in MACHINES]),
    "O-auto": _overlap_job(["free", "late", "300", "50", "25"], reduce_bucket_size=SHAPES["7b"]["hidden_size"] ** 2),
    "O-scattered": _overlap_job(["late"], contiguous_gradients=False),
    "O-owner": _overlap_job(["late", "25"], use_multi_rank_bucket_allreduce=False),
    "O-allreduce": _overlap_job(["late"], reduce_scatter=False),
    "O-stage1": _overlap_job(["late"], stage=1),
    "O-offload": _overlap_job(["late"], offload_optimizer=OFFLOAD),
    "O-unpinned": _overlap_job(["late"], offload_optimizer={"device": "cpu"}),
    "O-recompute": _overlap_job(["late"], checkpointing=True),
    "O-reentrant": _path_job(checkpointing=True, reentrant=True),
    "O-fp16": _path_job(dtype=torch.float16, config={"fp16": {"enabled": True, "loss_scale": 1}}),
    "O-fp32-wire": _path_job(config={"communication_data_type": "fp32"}),
    "O-fp32-sums": _path_job(config={"data_types": {"grad_accum_dtype": "fp32"}}),
    "O-autocast": _path_job(dtype=torch.float32, batch=(12, 512), config={"torch_autocast": AUTOCAST}),
    "O-muon": _path_job(config={"optimizer": {"type": "Muon", "params": {"lr": 1e-6, "torch_adam": True}}}),
    "O-compiled": _path_job(compiled=True),
    "O-experts": _path_job(experts=4),
    "M1": Job({"stage": 3}, torch.float32, (1, 512), checkpointing=True),
    "M2": Job({"stage": 3, "offload_optimizer": OFFLOAD}, torch.float32, (1, 512), checkpointing=True),
    "M2-adam": Job({"stage": 3, "offload_optimizer": OFFLOAD}, torch.float32, (1, 512), True, cpu_adam=True),
    "M3": Job({"stage": 3}, torch.bfloat16, (1, 4096), checkpointing=True, links=["300", "25"]),
    "M4": Job({"stage": 3}, torch.bfloat16, (1, 512)),
}
