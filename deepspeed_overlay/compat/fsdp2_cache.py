"""torch 2.4 to 2.7 keep every model passed to ``get_model_state_dict``, as a key in the cache of ``_get_fqns``."""

import contextlib
from typing import Any

from ..fixes.common.settings import switched_off


def remove_cache(module: Any) -> None:
    """Does nothing on releases that have no such cache."""
    lookup = getattr(module, "_get_fqns", None)
    with contextlib.suppress(ValueError):  # a misspelt DS_OVERLAY must not break an import of torch
        if lookup is not None and hasattr(lookup, "cache_clear") and not switched_off():
            lookup.cache_clear()
            module._get_fqns = lookup.__wrapped__
