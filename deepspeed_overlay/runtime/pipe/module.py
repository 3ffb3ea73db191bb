"""Seam in DeepSpeed's ``runtime/pipe/module.py``: reuse process groups."""

from deepspeed.runtime.pipe import module

from ...seams import FREE
from .topology import ReusingComm

FREE.replace(module, "dist", ReusingComm())
