"""Repairs of the faults with which stock DeepSpeed trains to the wrong weights, a module each.

A module says which releases have its fault and which functions it stands on, and holds its seams. Those for the newest
release call a mechanism in ``fixes/repairs``, which a patch adds to DeepSpeed. Every module must import on every
release, and its seams go around those of the modules imported before it.
"""

import importlib

from ...fixes.common.engine_log import announce
from ...fixes.common.settings import required
from ...seams import left_out
from .repair import Repair

_MODULES = """
    chained_outputs loss_division unsynced_division rotary_frequencies
    bf16_optimizer bf16_sums bf16_hooks bf16_gradient_index unreduced_sums shared_overflow
    dropped_micro_batches second_backward offloaded_sums forced_step edited_gradients infinite_norm
    zero3_sums zero3_average sequence_group secondary_shards offload_states
    universal_frozen universal_buffers universal_groups universal_nodes zero3_weights_only stale_masters
    thawed_weights stage0_bf16 partial_offload
"""
REPAIRS: dict[str, Repair] = {name: importlib.import_module(f".{name}", __name__).REPAIR for name in _MODULES.split()}


def check_repairs() -> None:
    """Reports those whose faults this build is likely to have, and whose footing it has changed."""
    for name, repair in REPAIRS.items():
        if reason := left_out().get(name):
            message = f"the repair {name} is off, because {reason}. It may be that {repair.fault}"
            if required():
                raise RuntimeError(f"DS_OVERLAY=require, but {message}")
            announce(message)
