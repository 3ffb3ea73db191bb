"""The script that a launcher starts."""

import sys

from ..imports import quick_imports

if __name__ == "__main__":
    with quick_imports():
        from .rank import main
    main(*sys.argv[-3:])  # `deepspeed` puts --local_rank first
