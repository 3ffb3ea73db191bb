"""What a bug report needs to say is installed."""

import platform
import sys
from importlib import metadata


def versions() -> dict[str, str]:
    return {
        "deepspeed-overlay": _installed("deepspeed-overlay"),
        "deepspeed": getattr(sys.modules.get("deepspeed"), "__version__", None) or _installed("deepspeed"),
        "torch": _installed("torch"),
        "python": platform.python_version(),
    }


def _installed(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "not installed"
