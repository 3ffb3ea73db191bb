"""Run as a script: reports what each way of activating the overlay changes in DeepSpeed.

DeepSpeed is imported once, untouched, and each trial runs in a fork of that process.
"""

import contextlib
import io
import itertools
import json
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import deepspeed_overlay
from deepspeed_overlay import activation, seams
from deepspeed_overlay.activation import activate_or_warn
from deepspeed_overlay.compat.footing import FOOTING

from ..imports import quick_imports

with quick_imports():
    import deepspeed
    import torch._dynamo  # noqa: F401 (or every trial would import it, for seconds)


def deepspeed_classes():
    modules = [module for name, module in sys.modules.items() if name.partition(".")[0] == "deepspeed"]
    return {
        f"{value.__module__}.{value.__qualname__}": value
        for module in modules
        for value in vars(module).values()
        if issubclass(type(value), type) and value.__module__.partition(".")[0] == "deepspeed"
    }


CLASSES = deepspeed_classes()


def changes(action):
    def members():
        return {(name, key): value for name, cls in CLASSES.items() for key, value in vars(cls).items()}

    before, error, absent = members(), None, object()
    with contextlib.redirect_stderr(io.StringIO()) as stderr:
        try:
            action()
        except deepspeed_overlay.UnsupportedDeepSpeedError as caught:
            error = str(caught)
    after = members()
    changed = sorted(key for key in {*before, *after} if before.get(key, absent) is not after.get(key, absent))
    return {"changed": changed, "error": error, "stderr": stderr.getvalue()}


def by_both_ways():
    return {"hook": changes(activate_or_warn), "enable": changes(deepspeed_overlay.enable)}


def twice():
    return [changes(deepspeed_overlay.enable), changes(deepspeed_overlay.enable)]


def switched_off():
    os.environ["DS_OVERLAY"] = "0"
    return by_both_ways()


def with_version(version):
    deepspeed.__version__ = version
    return by_both_ways()


def without_method(owner, name):
    """None if the overlay adds this name, or if a base class has it too."""
    if name not in vars(CLASSES[owner]):
        return None
    delattr(CLASSES[owner], name)
    if hasattr(CLASSES[owner], name):
        return None
    return {"changed": with_only(FOOTING), "left_out": dict(seams.left_out())}


def with_only(fixes):
    """And with no repair."""
    declare = activation._declare_seams
    footing = {fix: FOOTING[fix] for fix in fixes}
    with mock.patch.multiple(activation, FOOTING=footing, _declare_seams=lambda: declare() and {}):
        return changes(activate_or_warn)["changed"]


def forked(trial, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(trial, *arguments).result()


if __name__ == "__main__":
    first, second = forked(twice)
    of_the_fixes = forked(with_only, FOOTING)
    lacking = {f"{owner}.{name}": forked(without_method, owner, name) for owner, name in of_the_fixes}
    subsets = [fixes for count in range(len(FOOTING)) for fixes in itertools.combinations(FOOTING, count)]
    report = {
        "first": first,
        "second": second,
        "switched_off": forked(switched_off),
        "other_version": forked(with_version, "0.1.2"),
        "local_build": forked(with_version, deepspeed.__version__.partition("+")[0] + "+abc123"),
        "newer": forked(with_version, "9.0.0"),
        "only": {" ".join(fixes): forked(with_only, fixes) for fixes in subsets},
        "lacking": {method: outcome for method, outcome in lacking.items() if outcome},
    }
    print(json.dumps(report))
