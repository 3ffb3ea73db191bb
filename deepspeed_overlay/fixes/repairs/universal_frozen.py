# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Restores the frozen weights of a universal checkpoint.

DeepSpeed loads from such a checkpoint only the weights that the optimizer holds. The others are in the files of model
states, which the converter copies. ZeRO-1/2 writes each weight whole, and ZeRO-3 writes a shard of it to each file.
"""

import functools
import re
from pathlib import Path
from typing import Any

import torch
from deepspeed.runtime.zero.partition_parameters import GatheredParameters

_FILE_NAME = re.compile(r"(?:zero_pp_rank_(?P<shard>\d+)_)?mp_rank_(?P<slice>\d+)_model_states\.pt")
_load = functools.partial(torch.load, map_location="cpu", mmap=True, weights_only=False)


def restore_frozen_weights(engine: Any, loaded_file: str) -> bool:
    frozen = {name: param for name, param in engine.module.named_parameters() if not param.requires_grad}
    return restore(engine, Path(loaded_file).parent, frozen)


def restore(engine: Any, folder: Path, targets: dict[str, Any]) -> bool:
    """Every rank calls this with the same weights or buffers, by name. Returns whether any of them has changed."""
    states = _model_states(engine, folder) if targets else []
    has_changed = False
    for name, target in targets.items() if states else ():
        if (value := _saved_value(name, states, folder)) is None:  # it was saved with exclude_frozen_parameters
            continue
        shape = getattr(target, "ds_shape", target.shape)
        if value.shape != shape:
            raise RuntimeError(
                f"{name} has the shape {tuple(shape)}, and {tuple(value.shape)} in the universal checkpoint {folder}. "
                "What the optimizer doesn't hold can be loaded only with the model parallelism that saved it."
            )
        with GatheredParameters([target], modifier_rank=0, enabled=hasattr(target, "ds_id")):
            value = value.to(target.device, target.dtype)
            has_changed |= not torch.equal(target.data, value)
            target.data.copy_(value)
    return has_changed


def _model_states(engine: Any, folder: Path) -> list[dict[str, Any]]:
    """Those of this rank's slice of the model, in the order of ZeRO-3's shards."""
    matches = [match for path in folder.iterdir() if (match := _FILE_NAME.fullmatch(path.name))]
    slices = len({match["slice"] for match in matches})
    own = engine.mpu.get_model_parallel_rank() % slices if slices > 1 and engine.mpu is not None else 0
    files = sorted((int(match["shard"] or 0), match[0]) for match in matches if int(match["slice"]) == own)
    return [_load(folder / name) for _, name in files]


def _saved_value(name: str, states: list[dict[str, Any]], folder: Path) -> Any:
    shape = (states[0].get("frozen_param_shapes") or {}).get(name)
    if shape is not None:
        shards = [state["frozen_param_fragments"][name].flatten() for state in states]
        return torch.cat(shards)[: shape.numel()].view(shape)
    value = (states[0].get("module") or {}).get(name)
    if value is None or value.numel():
        return value
    # ZeRO-3 trained this weight, so its model states hold a placeholder.
    shapes = {name: shape for group in states[0].get("param_shapes") or () for name, shape in group.items()}
    if name not in shapes:
        return None
    master = _load(folder / "zero" / name / "fp32.pt")
    return (master["param"] if isinstance(master, dict) else master).view(shapes[name])
