"""Takes out each fence, or each agreement among the ranks, in turn. It exits 0 only if a test fails for every one."""

import argparse
import os
import re
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from unittest import mock

import pytest
from _pytest.runner import runtestprotocol

from .agreements import Agreement, find_agreements
from .fences import Fence, find_fences
from .patches.tree import BASE_TAG, ROOT, SeriesError, changed_files, checkout

FENCE_TESTS = ["simulated/test_fences.py"]
AGREEMENT_TESTS = [
    "simulated/test_agreements.py",
    "unit/runtime/zero/test_by_node.py::TestTheChoice",
    "unit/runtime/zero/test_changed_weights.py::TestRanksThatDiffer",
    "unit/runtime/zero/test_caught_errors.py::TestSkippedBatches::test_the_ranks_vote_after_a_forward_has_raised",
    "unit/runtime/zero/test_drop_in.py::TestWrittenShards::test_on_one_rank_before_a_pass_that_gathers",
    "unit/runtime/zero/test_lone_passes.py::TestDeadlock",
    "unit/runtime/zero/test_reads_and_edits.py::TestReadsThatCannotBeServed",
    "unit/runtime/zero/test_uneven_ranks.py::TestRanksThatMakeOtherPasses",
    "unit/runtime/zero/test_uneven_ranks.py::TestRanksThatRunOtherModules::test_corners",
]
# A fence's file, or the start of an agreement's label -> parts of the names of the tests to try first, in order.
# This only saves time: all the others follow.
LIKELY_CATCHERS = {
    "c10d.py": "coalesces",
    "accumulation.py": "training[2]",
    "all_gather.py": "nobody_claims read_on_another_stream training[3]",
    "bucket_sender.py": "training[2] several_streams without_overlap earlier_micro_batch",
    "device_sums.py": "sums_leave",
    "gradient_partition.py": "comes_and_goes",
    "gradients.py": "upcast",
    "host_copies.py": "test_offload",
    "inflight_queue.py": "in_flight training[3]",
    "param.py": "shard_written training[3]",
    "pieces.py": "new_weights",
    "pinned.py": "unpinned",
    "rank_sync.py": "test_metadata",
    "reduce_scatter.py": "training[3]",
    "reducer.py": "zero3_backward request offloaded",
    "shard_fence.py": "stock_gather",
    "visible_gradients.py": "several_streams hook_reads",
    "Status.accumulates": "accumulates_nothing",
    "Status.begins_pass": "between_backwards",
    "Status.frozen": "frozen",
    "Status.has_hooks": "[a_hook]",
    "Status.has_raised": "vote",
    "Status.has_written_shards": "before_a_pass",
    "Status.is_evaluating": "evaluation",
    "Status.is_opening": "only_once",
    "Status.modules": "halves",
    "Status.phase": "further_backward",
    "Status.resident": "lost_weight",
    "Status.sent": "sent_different",
    "Status.skipped": "never_runs",
    "Status.token": "at_a_barrier",
    "Status.wasted_much": "shorter",
    "coordinator: block": "other_rank_waits_in",
    "coordinator: differs": "under_a_budget",
    "hook_agreement": "hook_at_stage_2",
    "param_cache": "one_rank_has_no_room",
    "metadata: block": "at_a_barrier",
    "metadata: of_each": "further_backward",
    "nodes: max([torch": "deterministic",
    "nodes: max([within": "slowest_rank",
    "nodes: of_each": "what_and_why",
    "param_group: union": "without_a_gradient",
    "release_policy": "returned_weight persistent_weight",
    "resident_set": "lost_weight",
    "scheduler": "modules_at_stage_2",
    "stale_copies": "before_a_pass",
    "trace: union": "never_runs",
    "weight_gather: differs": "in_the_other",
    "weight_gather: max": "too_many",
    "weight_gather: min": "clocks",
}


class Mutations:
    """A pytest plugin that runs the tests once as they are, then once for each mutant until one fails."""

    def __init__(self, mutants: Sequence[Fence | Agreement]) -> None:
        self.mutants = mutants
        self.caught = 0
        self._seconds: dict[pytest.Item, float] = {}  # that each test takes with no mutant

    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        for item in session.items:
            start = time.monotonic()
            if failure := _failure(item):
                print(f"{item.name} fails with no mutant:\n{failure}")
                return True
            self._seconds[item] = time.monotonic() - start
        for mutant in self.mutants:
            tests = _likeliest_first(session.items, str(mutant))
            catcher = next((item for item in tests if self._catches(item, mutant)), None)
            self.caught += catcher is not None
            print(f"{mutant}\n    {f'caught by {catcher.name}' if catcher else 'SURVIVED'}", flush=True)
        return True

    def _catches(self, item: pytest.Item, mutant: Fence | Agreement) -> bool:
        """A crash or a hang would say nothing about a fence, but they are what ranks that disagree usually do."""
        if isinstance(mutant, Fence):
            with mock.patch.dict(os.environ, WITHOUT_FENCE=f"{mutant.module}:{mutant.line}"):
                return bool(re.search("RaceError|AssertionError", _failure(item)))
        seconds_of_a_hang = 5 + 5 * self._seconds[item]
        with mock.patch.dict(os.environ, WITHOUT_AGREEMENT=mutant.name, MUTANT_SECONDS=f"{seconds_of_a_hang:.0f}"):
            return bool(_failure(item))


def _likeliest_first(items: list[pytest.Item], label: str) -> list[pytest.Item]:
    hints = [hint for start, hints in LIKELY_CATCHERS.items() if label.startswith(start) for hint in hints.split()]
    return list(dict.fromkeys([item for hint in hints for item in items if hint in item.name] + items))


def _failure(item: pytest.Item) -> str:
    return "".join(report.longreprtext for report in runtestprotocol(item, log=False) if report.failed)


def _overlay_files(backports: bool) -> list[Path]:
    package = ROOT / "deepspeed_overlay"
    files = [file for folder in ("fixes", "runtime", "compat") for file in (package / folder).rglob("*.py")]
    for_older_releases = {package / "compat/adapters", package / "compat/repairs"}
    return [file for file in files if (file.parent in for_older_releases) == backports]


def _patched_files(tree: Path) -> list[Path]:
    """Makes the patched DeepSpeed in ``tree``, and puts it first on the path of this process and of the ranks."""
    checkout(tree, installed=True)
    files = [tree / file for file in changed_files(tree, BASE_TAG, "A") if re.fullmatch(r"deepspeed/.*\.py", file)]
    sys.path.insert(0, str(tree))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(tree), os.environ.get("PYTHONPATH")]))
    return files


def main(scratch: Path) -> int:
    parser = argparse.ArgumentParser(prog="python -m scripts.dev.mutation_check", description=__doc__)
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--route", choices=["overlay", "patches"], help="patches: check a patched copy of DeepSpeed")
    which.add_argument("--backports", action="store_true", help="check the fences for older releases, on one of those")
    parser.add_argument("--agreements", action="store_true", help="check the ranks' agreements in place of the fences")
    parser.add_argument("--only", default="", metavar="PATTERN", help="check the mutants whose labels match")
    args = parser.parse_args()
    find, tests = (find_agreements, AGREEMENT_TESTS) if args.agreements else (find_fences, FENCE_TESTS)
    try:
        is_patched = args.route == "patches"
        found = find(scratch, _patched_files(scratch)) if is_patched else find(ROOT, _overlay_files(args.backports))
    except (ValueError, SeriesError) as error:
        sys.exit(f"mutation_check: {error}")
    mutations = Mutations([mutant for mutant in found if re.search(args.only, str(mutant))])
    os.environ.pop("DS_OVERLAY", None)
    pytest.main(
        [*(f"{ROOT}/tests/{test}" for test in tests), "-qq", "--capture=no", "--no-summary"], plugins=[mutations]
    )
    print(f"{mutations.caught} of {len(mutations.mutants)} mutants caught")
    return 0 if 0 < mutations.caught == len(mutations.mutants) else 1


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(main(Path(folder)))
