"""Asks the engine's own rules what a config would get, with no job."""

import types
from typing import Any

from deepspeed.runtime.config import DeepSpeedConfig
from deepspeed.runtime.engine import DeepSpeedEngine

from ..compare import CompareError, one_line
from ..compare.config_file import Launch
from ..compat.obstacles import obstacles
from ..fixes.common.coverage import NO_STAGE, ONE_RANK, offloads_weights, overlap_setting, settings_in_the_way

CAVEAT = "A model can stand in the way too; DS_OVERLAY=require stops a job that loses a fix."

_STAGES = {"reduce_ring": (1, 2), "event_release": (3,)}
_NEED_THE_RANKS = ("train_batch_size", "gradient_accumulation_steps", "elasticity")


class _EngineToBe:
    """Has an engine's methods, and of its state only what a config decides."""

    def __init__(self, config: Any) -> None:
        self._config = config
        self.basic_optimizer = type(str(config.optimizer_name), (), {})()  # the rules go by its name
        self.zenflow = getattr(config.zero_config, "zenflow", None) is not None
        self.sequence_parallel_size = config._param_dict.get("sequence_parallel_size") or 1

    def __getattr__(self, name: str) -> Any:
        return types.MethodType(getattr(DeepSpeedEngine, name), self)


class ConfigCheck:
    """One config, and the fixes that an engine built from it would get."""

    def __init__(self, launch: Launch) -> None:
        zero = launch.config.get("zero_optimization")
        if isinstance(zero, dict) and zero.get("stage") == "auto":
            raise CompareError('the stage is "auto". Give the accelerate file that fills it in, or a number')
        for name in ("fp16", "bf16", "bfloat16", "optimizer", "scheduler"):
            if not isinstance(block := launch.config.get(name) or {}, dict):
                raise CompareError(
                    f"DeepSpeed refuses the config: {name} must be an object of settings, got {block!r}"
                )
        try:
            self._engine = _EngineToBe(DeepSpeedConfig(_concrete(launch.config)))
            self._engine.get_data_types()
        except Exception as error:  # it asserts, and pydantic raises its own
            raise CompareError(f"DeepSpeed refuses the config: {one_line(error)}") from error
        self._ranks = launch.ranks
        self.stage = int(self._engine.zero_optimization_stage())
        self.fix_of_the_stage = "event_release" if self.stage == 3 else "reduce_ring"

    def why_off(self, fix: str) -> str | None:
        if fix == "offload_update":
            if not (self.stage and self._engine.zero_cpu_offload()):
                return "it is for an optimizer that is offloaded to the CPU"
            name, params = self._engine._config.optimizer_name, self._engine._config.optimizer_params or {}
            if name is not None and (name.lower() not in ("adam", "adamw") or params.get("torch_adam")):
                return "it is for DeepSpeedCPUAdam, and the config names another optimizer"
            return _because_of(self._in_the_way(self.fix_of_the_stage))
        if fix in _STAGES and not self.stage:
            return f"because of {NO_STAGE}"
        if fix in _STAGES and self.stage not in _STAGES[fix]:
            return f"it is for stage {' and '.join(map(str, _STAGES[fix]))}, and this is stage {self.stage}"
        reasons = self._in_the_way(fix)
        if fix == "event_release" and self._ranks == 1 and not offloads_weights(self._engine):
            reasons.append(ONE_RANK)
            return f"{_because_of(reasons)}, so ZeRO-3 keeps stock's gathers"
        return _because_of(reasons)

    def why_no_budget(self) -> str | None:
        """ZeRO-3 on one rank spends a budget on activations, though it keeps stock's gathers."""
        if not self.stage:
            return f"of {NO_STAGE}"
        return f"{self.fix_of_the_stage} is off" if self._in_the_way(self.fix_of_the_stage) else None

    def lesser_effect_of_the_ring(self) -> str | None:
        if self._ranks == 1:
            return "ZeRO-1/2: but one rank sends no gradients, so it saves no bytes and no waiting"
        if overlap_setting(self._engine) is False:
            return "ZeRO-1/2: half the bytes, but backward waits for them because of overlap_comm=false"
        return None

    def _in_the_way(self, fix: str) -> list[str]:
        return [*settings_in_the_way(self._engine, fix), *obstacles(self._engine, None, fix)]


def _because_of(reasons: list[str]) -> str | None:
    return f"because of {'; '.join(reasons)}" if reasons else None


def _concrete(config: dict[str, Any]) -> dict[str, Any]:
    """An "auto" is left to DeepSpeed's default, but for bf16, which is what most stacks choose."""
    concrete = {key: value for key, value in _without_auto(config).items() if key not in _NEED_THE_RANKS}
    for name in ("bf16", "bfloat16"):
        if (config.get(name) or {}).get("enabled") == "auto" and not (concrete.get("fp16") or {}).get("enabled"):
            concrete[name] = {**concrete.get(name, {}), "enabled": True}
    return {**concrete, "train_micro_batch_size_per_gpu": 1}


def _without_auto(value: Any) -> Any:
    """A block that has nothing else goes too, since DeepSpeed would miss its keys."""
    if not isinstance(value, dict):
        return value
    kept = {key: _without_auto(inner) for key, inner in value.items() if inner != "auto"}
    return {key: inner for key, inner in kept.items() if inner != {} or value[key] == {}}
