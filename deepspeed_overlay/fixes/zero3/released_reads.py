# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Serves or explains a read of a released ZeRO-3 weight that stock would have released too.

Such a weight is an empty tensor, which many operations accept. It can't refuse to be read, since libraries initialize,
cast and list weights in that state. So unless a forward looks it up, only the text of torch's error tells of a read.
"""

import re
from typing import Any

from torch.compiler import is_compiling

from ..common.sharded_params import NOT_AVAILABLE
from ..guards.reads_and_edits import Released
from .saved_views import hooks_of


def needs_no_gather(parameters: Any, param: Any) -> bool:
    """Call when a module's table of ``parameters`` is asked for a weight. Returns False to leave it to DeepSpeed.

    DeepSpeed gathers a released weight that is looked up in forward, which hangs if only one rank does that.
    """
    if is_compiling():
        return False
    is_gathered = getattr(param, "ds_status", None) is not NOT_AVAILABLE
    if (is_gathered and getattr(param, "ds_active_sub_modules", None)) or isinstance(param, Released):
        return True
    hooks = hooks_of(param) if getattr(parameters, "_in_forward", False) else None
    return (hooks is not None and hooks.fetch_looked_up(param)) or (is_gathered and hasattr(param, "ds_gathered"))


_EMPTY_OPERAND = re.compile(
    r"(vec|tensor [ab]|size) \(0\)|(shape|src|tensor) \[0\]|size 0\b|\b\d+x0\b"
    r"|must be (2-D|a matrix|a 3D tensor)|at least three dimensions"
    r"|tensor of dimension 1\b|number of dimensions \(1\)|in range of \[-1, 0\]"
)
_ADVICE = (
    "\nIs one of these tensors a weight? ZeRO-3 releases a weight outside its own module's forward, and it is then "
    "empty. Read it inside `with deepspeed.zero.GatheredParameters(weight):`. To train it from another module's "
    "forward, call `deepspeed.zero.register_external_parameter(that_module, weight)` first."
)


def explain(error: BaseException | None) -> None:
    """Adds the likely cause to an error of torch's about an empty operand."""
    match error:
        case RuntimeError(args=[str(text)]) | IndexError(args=[str(text)]):
            if _ADVICE not in text and _EMPTY_OPERAND.search(text):
                error.args = (text + _ADVICE,)
