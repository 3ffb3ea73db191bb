"""From a universal checkpoint, ZeRO-3 gives every parameter group the first one's settings.

Its sub-groups also come to share one tensor for the step count, which torch's Adam then raises once for each.
"""

import copy
from typing import Any

from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3 as Stage3

from ...seams import Stock
from .repair import Repair

REPAIR = Repair(
    "universal_groups",
    "ZeRO-3 resumes a universal checkpoint with one group's learning rate and weight decay, and miscounts steps",
    {"runtime/zero/stage3.py": "load_hp_checkpoint_state_from_checkpoint_dir_stage3 _load_global_state_stage3()"},
    first="0.18.0",
    last="0.20.3",
)


@REPAIR.seams.around(Stage3, "_load_global_state_stage3")
def noting_the_saved_groups(stock: Stock, self: Any, saved: dict[str, Any]) -> None:
    self._saved_groups = saved["optimizer_state_dict"]["param_groups"]
    if len(self._saved_groups) not in (1, len(self.optimizer.param_groups)):
        raise ValueError(
            f"The universal checkpoint has {len(self._saved_groups)} parameter groups, and the optimizer has "
            f"{len(self.optimizer.param_groups)}. Build the same groups, or move to DeepSpeed 0.20.4."
        )
    stock(self, saved)


@REPAIR.seams.around(Stage3, "load_hp_checkpoint_state_from_checkpoint_dir_stage3")
def keeping_the_groups_apart(stock: Stock, self: Any, *args: Any) -> None:
    stock(self, *args)
    for group, saved in zip(self.optimizer.param_groups, vars(self).pop("_saved_groups"), strict=False):
        group.update(saved, params=[])
    for state in self.optimizer.state.values():
        state["step"] = copy.deepcopy(state["step"])
    if len(self.optimizer.state) > 1:
        REPAIR.log_effect()
