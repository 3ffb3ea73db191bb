"""Gives older releases what the mirrors and the fixes expect of the newest. A module for each generation.

A module holds the seams that its generation is the last to need, and each names the releases that need it. They are
declared from the oldest on, before the mirrors', so each layer sees the one below as a later release. Every module
must import on every release. An adapter changes no result: ``compat/repairs`` does that.
"""

from . import v0_15, v0_16, v0_17, v0_18, v0_19

__all__ = ["v0_15", "v0_16", "v0_17", "v0_18", "v0_19"]
