"""Keeps the functions that DeepSpeed stores on a ZeRO-3 weight from holding that weight.

They are closures inside one long method. The patch series edits them where they are written. The overlay can't, so it
empties their cell, and fills it for the length of each call.
"""

import contextlib
import functools
import types
import weakref
from collections.abc import Callable
from typing import Any

from ..fixes.lifetime.weak_links import weakly_bound


def untie_closures(item: Any) -> None:
    """Break the cycles that DeepSpeed's functions among the attributes of ``item`` make by referring to it.

    A cycle needs a collection of its own if C++ holds ``item`` until the end of the first.
    """
    reference, functions = weakref.ref(item), {}
    for name, value in list(vars(item).items()):
        if isinstance(value, types.MethodType) and value.__self__ is item:
            setattr(item, name, weakly_bound(value))
        elif isinstance(value, types.FunctionType) and value.__globals__["__name__"].startswith("deepspeed."):
            functions[name] = value
    cells = {id(cell): cell for function in functions.values() for cell in function.__closure__ or ()}.values()
    own = [cell for cell in cells if _contents(cell) is item]
    if not own:
        return
    for cell in own:
        cell.cell_contents = None
    for cell in cells:
        if isinstance(method := _contents(cell), types.BuiltinMethodType) and method.__self__ is item:
            cell.cell_contents = functools.partial(_call_on, reference, getattr(type(item), method.__name__))
    for name, function in functions.items():
        setattr(item, name, functools.partial(_call_with_cells, reference, own, function))


def _contents(cell: types.CellType) -> Any:
    with contextlib.suppress(ValueError):  # it is empty
        return cell.cell_contents


def _call_on(reference: weakref.ref[Any], function: Callable[..., Any], *args: Any) -> Any:
    return function(reference(), *args)


def _call_with_cells(
    reference: weakref.ref[Any],
    cells: list[types.CellType],
    function: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    before = cells[0].cell_contents  # they call each other
    for cell in cells:
        cell.cell_contents = reference()
    try:
        return function(*args, **kwargs)
    finally:
        for cell in cells:
            cell.cell_contents = before
