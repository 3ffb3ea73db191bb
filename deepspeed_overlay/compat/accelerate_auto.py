"""accelerate, and so the Trainer, refuses an ``"auto"`` in a DeepSpeed config that it can't fill in itself."""

import functools
from typing import Any

from ..fixes.common.settings import BLOCK


def spare_our_block(module: Any) -> None:
    """Also under ``DS_OVERLAY=0``, so that one config serves both."""
    plugin: Any = getattr(module, "DeepSpeedPlugin", None)
    fill = getattr(plugin, "fill_match", None)
    if fill is None or getattr(fill, "spares_zero_overlay", False):
        return

    @functools.wraps(fill)
    def fill_match(self: Any, ds_key_long: str, *args: Any, **kwargs: Any) -> Any:
        return None if ds_key_long.startswith(f"{BLOCK}.") else fill(self, ds_key_long, *args, **kwargs)

    vars(fill_match)["spares_zero_overlay"] = True
    plugin.fill_match = fill_match
