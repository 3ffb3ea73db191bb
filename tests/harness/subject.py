"""Finds the code under test, which lives in the overlay or in the patched DeepSpeed."""

import importlib

import deepspeed_overlay
from deepspeed_overlay.activation import Route, current_route

deepspeed_overlay.enable()


def mechanism(name):
    package = "deepspeed" if current_route() is Route.PATCHES else "deepspeed_overlay"
    return importlib.import_module(f"{package}.runtime.zero.{name}")
