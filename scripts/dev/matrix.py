"""Checks the overlay on releases of DeepSpeed, and writes their rows in docs/compatibility.md.

A release that is new gets recorded for its run, and stays so only if it passes. Read what it has changed.
"""

import argparse
import itertools
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

from packaging.version import Version

from deepspeed_overlay.compat import source_check

from .patches.tree import ROOT
from .release_digests import changes_in, record

PAGE = ROOT / "docs/compatibility.md"
FAILED = "**Fail**"

_STOCK = "tests/releases/test_against_stock.py"
_VARIANTS = """
    plain-1 plain-2 plain-3 overlap_unset-1 overlap_unset-2 fp16_overflow-2 fp16_overflow-3 side_streams-2
    side_streams-3 reentrant-3 optimizer_offload-2 parameter_offload-3 leaf_modules-3 fp32_accumulation-2
"""
_OFFLOAD = "tests/unit/runtime/zero/test_offloaded_update.py::TestOffloadedUpdate"
_BUDGET = "tests/unit/runtime/zero/test_kept_activations.py::TestSameBits"
_STATE = "tests/unit/runtime/zero/test_state_on_the_device.py::TestSameBits"
_OFFLOAD_TESTS = ("parity[", "resume[", "jobs[unused-", "scripts[sets_a_gradient-")
TESTS = [
    _STOCK,
    "tests/unit/runtime/zero/test_repairs.py",
    "tests/simulated/test_fences.py",
    "tests/unit/runtime/zero/test_changed_weights.py::TestChangedWeights::test_stocks_bits[stage2]",
    *(f"{_BUDGET}::test_each_kind_of_checkpointing[{stage}-non_reentrant]" for stage in (2, 3)),
    *(f"{_STATE}::test_state_stays_on_the_device[zero{stage}-clipped]" for stage in (2, 3)),
    f"{_STATE}::test_resume[zero2]",
    *(f"{_OFFLOAD}::test_offloaded_{name}zero{stage}]" for name in _OFFLOAD_TESTS for stage in (2, 3)),
    *(f"tests/simulated/test_races.py::TestVariants::test_no_race[{name}]" for name in _VARIANTS.split()),
    "tests/simulated/test_memory.py::TestZero3::test_ten_times_the_layers_gather_no_more[plain]",
    "tests/simulated/test_memory.py::TestZero3::test_a_secondary_shard_holds_no_graph",
    "tests/simulated/test_memory.py::TestZero12::test_peak_is_at_most_the_budget_above_stock",
    "tests/ownership/test_ownership.py::TestFreed::test_a_model_that_stores_its_loss",
    "tests/ownership/test_ownership.py::TestKept::test_a_model_with_quantized_weights_can_be_moved",
    "tests/unit/runtime/zero/test_teardown.py::TestTeardown::test_after_taking_state_in_every_way",
]
# Column -> a pattern for the module and name of its tests
COLUMNS = {
    **{f"ZeRO-{stage}": rf"(test_parity|test_changed_weights).*stage{stage}" for stage in (1, 2, 3)},
    "Offload": r"test_(offloaded_update|state_on_the_device)\.",
    "Repairs": r"test_repairs\.|without_the_repair",
    "Checkpoints": "test_checkpoint",
    "Races": r"test_(fences|races)\.",
    "Memory": r"test_(memory|kept_activations)\.",
    "Teardown": r"test_(ownership|teardown)\.",
}


def install(release: str) -> Path:
    subprocess.run(["bash", "-ec", f"source {ROOT}/scripts/dev/environment.sh; use_release $0", release], check=True)
    return ROOT / "build/releases" / release / "deepspeed"


def check(release: str) -> list[str]:
    """The release's cells."""
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder) / "results.xml"
        options = ["-q", "-rfE", "-W", "ignore", f"--junitxml={results}", "-o", "junit_family=xunit1"]
        command = [str(ROOT / "scripts/test.sh"), "--release", release, *options, *TESTS]
        run = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        cells = verdicts(results.read_text() if results.exists() else "<none/>")
    counts = re.findall(r"^\d+ \w+.* in \d.*", run.stdout, re.MULTILINE) or ["no test ran"]
    print(f"{run.stdout if FAILED in cells else ''}{release}: {counts[-1]}", flush=True)
    return cells


def verdicts(junit: str) -> list[str]:
    """A column in which no test ran has failed."""
    cases = [case for case in ElementTree.fromstring(junit).iter("testcase") if case.find("skipped") is None]
    cells = []
    for pattern in COLUMNS.values():
        own = [case for case in cases if re.search(pattern, f"{case.get('classname')}.{case.get('name')}")]
        details = [detail for case in own for detail in case.iter()]
        failed = not own or any(detail.tag in ("failure", "error") for detail in details)
        references = (detail.attrib["value"] for detail in details if detail.get("name") == "reference")
        cells.append(FAILED if failed else next(references, "Pass"))
    return cells


def rows_of(page: str) -> dict[str, list[str]]:
    """The cells of each release in the page's table."""
    rows = [line.strip("| ").split(" | ") for line in _split_at_the_rows(page)[1].splitlines()]
    return {release: cells for releases, *cells in rows for release in releases.split(", ")}


def with_rows(page: str, rows: dict[str, list[str]]) -> str:
    """The page, with these releases' cells in its table. Neighbours that have the same cells share a row."""
    rows = rows_of(page) | rows
    runs = itertools.groupby(sorted(rows, key=Version, reverse=True), key=rows.__getitem__)
    before, _, after = _split_at_the_rows(page)
    return before + "".join(_row([", ".join(releases), *cells]) for cells, releases in runs) + after


def _split_at_the_rows(page: str) -> tuple[str, str, str]:
    head = f"{_row(['Release', *COLUMNS])}|{'---|' * (len(COLUMNS) + 1)}\n"
    before, found, rest = page.partition(head)
    if not found:
        raise ValueError(f"{PAGE} has no table that begins\n{head}")
    rows = re.findall(r"\A(?:\|.*\n)*", rest)[0]
    return before + head, rows, rest.removeprefix(rows)


def _row(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |\n"


def _release(text: str) -> str:
    if not re.fullmatch(r"\d+\.\d+\.\d+", text):
        raise argparse.ArgumentTypeError(f"{text} is not a version such as 0.16.4")
    return text


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m scripts.dev.matrix", description=__doc__)
    parser.add_argument("releases", nargs="*", type=_release, metavar="VERSION", help="default: every tested release")
    parser.add_argument("--check", action="store_true", help="change no file")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="releases at once")
    args = parser.parse_args()
    new = set(args.releases) - set(source_check.RELEASES)
    if len(new) > 1 or (new and args.check):
        parser.error("name one new release at a time, and without --check")
    try:
        packages = {release: install(release) for release in args.releases or source_check.RELEASES}
    except subprocess.CalledProcessError as error:
        sys.exit(f"matrix: DeepSpeed {error.cmd[-1]} could not be installed")
    for release in new:
        for fix, changed in changes_in(packages[release], release).items():
            print(f"{release} has changed, for {fix}: {', '.join(map(str, changed)) or 'nothing'}")
    recorded, rows = source_check.TESTED_FILE.read_text(), {}
    try:
        if not args.check:
            record(packages)
        with ThreadPoolExecutor(args.jobs) as pool:
            rows = dict(zip(packages, pool.map(check, packages), strict=True))
    except ValueError as error:
        sys.exit(f"matrix: {error}")
    finally:
        if any(FAILED in rows.get(release, [FAILED]) for release in new):
            source_check.TESTED_FILE.write_text(recorded)
            print(f"{min(new)} is not recorded. Adapt the overlay to it, and run this again.")
            rows.pop(min(new), None)
    if not args.check:
        PAGE.write_text(with_rows(PAGE.read_text(), rows))
    return int(len(rows) < len(packages) or any(FAILED in cells for cells in rows.values()))


if __name__ == "__main__":
    sys.exit(main())
