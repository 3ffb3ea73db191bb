"""Explains a read of a released ZeRO-3 weight that no module's hook sees, as one between steps.

Only the overlay does this. DeepSpeed itself has no business with ``sys.excepthook``.
"""

import functools
import sys
from types import TracebackType

from ..fixes.zero3.released_reads import explain


@functools.cache
def explain_uncaught_errors() -> None:
    print_error = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        explain(error)
        print_error(kind, error, trace)

    sys.excepthook = hook
