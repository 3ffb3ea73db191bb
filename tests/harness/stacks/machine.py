"""Makes two ranks work, and repeat their results, on a machine without two GPUs."""

import os

import deepspeed
import torch
from accelerate import DistributedType, PartialState
from transformers import PreTrainedModel

from deepspeed_overlay.compare.shared_card import card_environment

from ..older_releases import adapt_to_the_cpu
from .inputs import CUDA
from .plan import RANKS


def prepare(system):
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # users' runs have no such writes
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # takes minutes to compile
    if not CUDA:
        # accelerate knows no backend for DeepSpeed on CPUs, and would take each rank for a job of its own.
        PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_CPU)
        os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
        adapt_to_the_cpu()
        return
    rank = int(os.environ["RANK"])
    os.environ.update(card_environment(rank, rank, RANKS, torch.cuda.device_count()))
    if system == "stock":
        torch.nn.modules.module.register_module_forward_pre_hook(_wait_for_the_optimizer)


def _wait_for_the_optimizer(module, _):
    """Keeps stock ZeRO-3's gather race out of the reference."""
    if isinstance(module, deepspeed.DeepSpeedEngine | PreTrainedModel):
        torch.cuda.synchronize()
