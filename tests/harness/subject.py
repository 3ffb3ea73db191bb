"""Finds the code under test, which lives in the overlay or in the patched DeepSpeed."""

import importlib

import deepspeed_overlay
from deepspeed_overlay.activation import Route, current_route

deepspeed_overlay.enable()

PATCHED = current_route() is Route.PATCHES


def mechanism(name):
    return importlib.import_module(f"{'deepspeed.runtime.zero' if PATCHED else 'deepspeed_overlay'}.fixes.{name}")
