"""An asynchronous accelerator on CPU tensors, which finds stream races whatever the timing. See docs/testing.md."""

from .session import RaceError, simulate

__all__ = ["RaceError", "simulate"]
