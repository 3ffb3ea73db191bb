"""Takes out each wait and fence in turn, and exits 0 only if a CPU test fails for every one."""

import argparse
import os
import re
import sys

import pytest
from _pytest.runner import runtestprotocol

from .fences import PACKAGE, Fence, find_fences

TESTS = PACKAGE.parent / "tests/simulated/test_fences.py"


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
            # A crash or a timeout would say nothing about the fence.
            catchers = (item for item in session.items if re.search("RaceError|AssertionError", _failure(item)))
            catcher = next(catchers, None)
            self.caught += catcher is not None
            print(f"{fence}\n    {f'caught by {catcher.name}' if catcher else 'SURVIVED'}", flush=True)
        return True


def _failure(item: pytest.Item) -> str:
    return "".join(report.longreprtext for report in runtestprotocol(item, log=False) if report.failed)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--backports", action="store_true", help="check their fences instead: needs the oldest release"
    )
    backports = parser.parse_args().backports
    try:
        mutations = Mutations([fence for fence in find_fences() if fence.module.endswith(".backports") == backports])
    except ValueError as error:
        sys.exit(f"mutation_check.py: {error}")
    os.environ.pop("DS_OVERLAY", None)
    pytest.main([str(TESTS), "-qq", "--capture=no", "--no-summary"], plugins=[mutations])
    print(f"{mutations.caught} of {len(mutations.fences)} mutants caught")
    return 0 if mutations.caught == len(mutations.fences) else 1


if __name__ == "__main__":
    sys.exit(main())
