"""`deepspeed tests/unit [pytest options]`: every launched process hosts its rank, and rank 0 also runs pytest."""

import multiprocessing
import os
import sys
from pathlib import Path

UNIT = Path(__file__).resolve().parent
sys.path[:1] = [str(UNIT.parent), str(UNIT.parents[1])]


def main():
    if "RANK" not in os.environ:
        sys.exit("Start this with the deepspeed launcher, or run pytest instead.")
    import pytest
    from harness.host import host, start_method

    rank = int(os.environ["RANK"])
    if rank != 0:
        return host(rank)
    own_host = multiprocessing.get_context(start_method()).Process(target=host, args=(rank,))
    own_host.start()
    try:
        options = [option for option in sys.argv[1:] if not option.startswith("--local_rank")]
        return pytest.main([str(UNIT), "--launched", *options])
    finally:
        own_host.terminate()


sys.exit(main())
