"""Seam in DeepSpeed's ``runtime/pipe/module.py``: reuse process groups."""

from deepspeed.runtime.pipe import module

from ...seams import replace_global
from .topology import ReusingComm

replace_global(module, "dist", ReusingComm())
