"""Seam in DeepSpeed's ``linear.py``: a shorter way for the weights that the gather schedule serves."""

from deepspeed.runtime.zero.linear import LinearFunctionForZeroStage3

from ...fixes.event_release.lean_linear import apply_linear
from ...seams import RELEASE

RELEASE.replace(LinearFunctionForZeroStage3, "apply", classmethod(apply_linear))
