"""Seam in DeepSpeed's ``linear.py``: a shorter way for the weights that our module hooks gather."""

from deepspeed.runtime.zero.linear import LinearFunctionForZeroStage3

from ...fixes.zero3.linear import apply_linear
from ...seams import RELEASE

RELEASE.replace(LinearFunctionForZeroStage3, "apply", classmethod(apply_linear))
