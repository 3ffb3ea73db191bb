# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""What each stage tells the stall report."""

from collections.abc import Sequence
from typing import NamedTuple

import torch


class Activity(NamedTuple):
    """What a rank is doing: its phase, and the module or the weights that it has reached."""

    phase: str
    module: torch.nn.Module | None = None
    params: Sequence[torch.nn.Parameter] = ()  # which tell the module, if that isn't known
