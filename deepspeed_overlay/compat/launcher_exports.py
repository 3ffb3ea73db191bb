"""The ``deepspeed`` launcher passes a variable on to other nodes only if its name has a listed prefix."""

from typing import Any

PREFIX = "DS_OVERLAY"


def export_our_settings(runner: Any) -> None:
    """Also under ``DS_OVERLAY=0``, which must reach them too."""
    prefixes = getattr(runner, "EXPORT_ENVS", None)
    if isinstance(prefixes, list) and PREFIX not in prefixes:
        prefixes.append(PREFIX)
