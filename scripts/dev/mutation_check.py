"""Takes out each wait and fence in turn, and exits 0 only if a CPU test fails for every one."""

import argparse
import os
import re
import sys
import tempfile
from pathlib import Path

import pytest
from _pytest.runner import runtestprotocol

from .fences import Fence, find_fences
from .patches.tree import BASE_TAG, ROOT, SeriesError, changed_files, checkout

TESTS = ROOT / "tests/simulated/test_fences.py"
# File -> parts of the names of the tests to try first, in order. This only saves time: all the others follow.
LIKELY_CATCHERS = {
    "c10d": "coalesces",
    "accumulation": "training[2]",
    "all_gather": "nobody_claims read_on_another_stream training[3]",
    "bucket_sender": "training[2] several_streams without_overlap earlier_micro_batch",
    "gradient_partition": "comes_and_goes",
    "host_copies": "test_offload",
    "inflight_queue": "in_flight training[3]",
    "param": "shard_written training[3]",
    "rank_sync": "test_metadata",
    "reduce_scatter": "training[3]",
    "reducer": "zero3_backward offloaded",
    "shard_fence": "stock_gather",
    "visible_gradients": "several_streams hook_reads",
    "weight_sync": "test_weights",
}


class Mutations:
    """A pytest plugin that runs the tests once as they are, then once per fence until one fails."""

    def __init__(self, fences: list[Fence]) -> None:
        self.fences = fences
        self.caught = 0

    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        os.environ.pop("WITHOUT_FENCE", None)
        for item in session.items:
            if failure := _failure(item):
                print(f"{item.name} fails with every fence in place:\n{failure}")
                return True
        for fence in self.fences:
            os.environ["WITHOUT_FENCE"] = f"{fence.module}:{fence.line}"
            tests = _likeliest_first(session.items, fence)
            # A crash or a timeout would say nothing about the fence.
            catchers = (item for item in tests if re.search("RaceError|AssertionError", _failure(item)))
            catcher = next(catchers, None)
            self.caught += catcher is not None
            print(f"{fence}\n    {f'caught by {catcher.name}' if catcher else 'SURVIVED'}", flush=True)
        return True


def _likeliest_first(items: list[pytest.Item], fence: Fence) -> list[pytest.Item]:
    hints = LIKELY_CATCHERS.get(fence.module.rpartition(".")[2], "").split()
    return list(dict.fromkeys([item for hint in hints for item in items if hint in item.name] + items))


def _failure(item: pytest.Item) -> str:
    return "".join(report.longreprtext for report in runtestprotocol(item, log=False) if report.failed)


def _overlay_fences(backports: bool) -> list[Fence]:
    package = ROOT / "deepspeed_overlay"
    files = [file for folder in ("fixes", "runtime", "compat") for file in (package / folder).rglob("*.py")]
    for_older_releases = {package / "compat/adapters", package / "compat/repairs"}
    return find_fences(ROOT, (file for file in files if (file.parent in for_older_releases) == backports))


def _patched_fences(tree: Path) -> list[Fence]:
    """Makes the patched DeepSpeed in ``tree``, and puts it first on the path of this process and of the ranks."""
    checkout(tree, installed=True)
    files = [tree / file for file in changed_files(tree, BASE_TAG, "A") if re.fullmatch(r"deepspeed/.*\.py", file)]
    sys.path.insert(0, str(tree))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(tree), os.environ.get("PYTHONPATH")]))
    return find_fences(tree, files)


def main(scratch: Path) -> int:
    parser = argparse.ArgumentParser(prog="python -m scripts.dev.mutation_check", description=__doc__)
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--route", choices=["overlay", "patches"], help="patches: check a patched copy of DeepSpeed")
    which.add_argument("--backports", action="store_true", help="check the fences for older releases, on one of those")
    args = parser.parse_args()
    try:
        mutations = Mutations(_patched_fences(scratch) if args.route == "patches" else _overlay_fences(args.backports))
    except (ValueError, SeriesError) as error:
        sys.exit(f"mutation_check: {error}")
    os.environ.pop("DS_OVERLAY", None)
    pytest.main([str(TESTS), "-qq", "--capture=no", "--no-summary"], plugins=[mutations])
    print(f"{mutations.caught} of {len(mutations.fences)} mutants caught")
    return 0 if 0 < mutations.caught == len(mutations.fences) else 1


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(main(Path(folder)))
