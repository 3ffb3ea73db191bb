"""What keeps a fix from an engine on this build of DeepSpeed, though it wouldn't on the newest release."""

from collections.abc import Callable, Iterator
from typing import Any

import deepspeed
from packaging.version import Version

from ..fixes.common.coverage import fall_back
from ..fixes.common.settings import switched_off
from ..seams import RING, Seams, installed, left_out

LAST_TO_SHOW_ITS_RUNNING_SUM = "0.17.5"

# Settings in which a release computes something else than the newest does, which the fix would change. Each is given
# the engine and its ZeRO optimizer, which is None where only a config is being checked.
SETTINGS: list[tuple[Seams, str, Callable[[Any, Any], object]]] = [
    (
        RING.up_to("0.19.2"),
        "Muon, before DeepSpeed 0.19.3",
        lambda engine, _: "muon" in type(engine.basic_optimizer).__name__.lower(),
    ),
    (
        RING.up_to("0.19.7"),
        "ZeRO-1 with sums in another dtype, before DeepSpeed 0.19.8",
        lambda engine, optimizer: (
            optimizer.use_grad_accum_attribute
            if optimizer
            else engine.zero_optimization_stage() == 1 and len(set(engine.get_data_types())) > 1
        ),
    ),
]


def obstacles(engine: Any, optimizer: Any, fix: str) -> Iterator[str]:
    for releases, setting, holds in SETTINGS:
        if fix in releases.users(installed()) and holds(engine, optimizer):
            yield setting


def carries_no_reduction_over(engine: Any) -> bool:
    """Whether the ZeRO-1/2 fix would wait for them as each backward ends. It answers on stock too."""
    release = Version(Version(deepspeed.__version__).base_version)
    sums_apart = getattr(engine.optimizer, "use_separate_grad_accum", False)
    return bool(engine.zero_cpu_offload() or sums_apart) or release <= Version(LAST_TO_SHOW_ITS_RUNNING_SUM)


def stands(engine: Any, fix: str) -> bool:
    """Whether the seams of ``fix`` are set. If not, the log says why."""
    reason = left_out().get(fix)
    if reason and not switched_off():
        fall_back(engine, fix, reason)
    return reason is None
