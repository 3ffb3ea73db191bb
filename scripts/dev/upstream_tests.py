"""Runs DeepSpeed's own ZeRO and checkpoint tests with the fixes and on stock, and lists those that only we fail.

The tests come from CHECKOUT, and run against the installed DeepSpeed on CPU ranks. Other options go to pytest, and
paths start at the checkout's tests folder. The same command goes on where an interrupted run stopped.

The exit code is 1 if a test fails only with the fixes. Otherwise it is 2 if the run is incomplete, and 0 if not.
"""

import argparse
import hashlib
import importlib.metadata
import importlib.util
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
FOLDERS = ("unit/runtime/zero", "unit/v1/zero", "unit/checkpoint")
PASSED, FAILED, SKIPPED = OUTCOMES = "passed", "failed", "skipped"

_ENVIRONMENT = {
    "DS_ACCELERATOR": "cpu",
    "CUDA_VISIBLE_DEVICES": "",  # a process that has used CUDA can't be forked
    "OMP_NUM_THREADS": "1",  # nor can one that has OpenMP's threads
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
}


class Result(NamedTuple):
    """How one test ended on one side."""

    outcome: str
    reason: str = ""
    detail: str = ""


class Results:
    """A folder with the names of the selected tests, and a line for each test that has ended on each side."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def select(self, tests: list[str]) -> None:
        (self.folder / "selected.json").write_text(json.dumps(tests))

    def selected(self) -> list[str]:
        return json.loads((self.folder / "selected.json").read_text())

    def add(self, side: str, test: str, result: Result) -> None:
        with (self.folder / f"{side}.jsonl").open("a") as file:
            file.write("\n" + json.dumps({"test": test, **result._asdict()}))

    def of(self, side: str) -> dict[str, Result]:
        path, found = self.folder / f"{side}.jsonl", {}
        for line in path.read_text().splitlines() if path.exists() else ():
            try:
                fields = json.loads(line)
            except json.JSONDecodeError:
                continue  # The line is empty, or an interruption cut it short.
            test = fields.pop("test")
            found[test] = Result(**fields)
        return {test: found[test] for test in self.selected() if test in found}

    def due(self, side: str, all_on_stock: bool) -> list[str]:
        """The tests that this side has yet to run."""
        tests, done = self.selected(), self.of(side)
        if side == "stock":
            tests = [test for test, result in self.of("fixes").items() if all_on_stock or result.outcome == FAILED]
        return [test for test in tests if test not in done]


def digest(tests: Path) -> str:
    """A name that changes with the tests, the fixes, DeepSpeed or torch, so that old results are never reused."""
    total = hashlib.sha256(importlib.metadata.version("torch").encode())
    spec = importlib.util.find_spec("deepspeed")
    assert spec and spec.origin, "DeepSpeed isn't installed."
    for folder in (tests, ROOT / "deepspeed_overlay", Path(spec.origin).parent):
        for path in sorted(folder.rglob("*.py")):
            total.update(path.read_bytes())
    total.update(repr(sorted(item for item in os.environ.items() if item[0].startswith("DS_OVERLAY_"))).encode())
    return total.hexdigest()[:12]


def run(side: str, results: Results, arguments: argparse.Namespace, options: list[str]) -> bool:
    """Runs what is due on one side, and tells whether pytest itself ended well."""
    settings = {name: getattr(arguments, name) for name in ("all_on_stock", "minutes", "timeout")}
    settings |= {"side": side, "folder": str(results.folder)}
    environment = os.environ | _ENVIRONMENT | {"DS_OVERLAY": "0" if side == "stock" else "1"}
    for name, first in (("PYTHONPATH", ROOT), ("PATH", Path(sys.executable).parent)):  # the plugin, and ninja
        environment[name] = os.pathsep.join(filter(None, [str(first), os.environ.get(name)]))
    with tempfile.TemporaryDirectory() as scratch:
        # The tests put the folder above them on the path. In the checkout, that would hide the installed DeepSpeed.
        tests = shutil.copytree(arguments.checkout / "tests", Path(scratch) / "tests")
        command = [sys.executable, "-m", "pytest", "-p", "scripts.dev.upstream_plugin", "--disable-warnings"]
        command += [f"--comparison={json.dumps(settings)}", f"--basetemp={scratch}/temporary", "--tb=short"]
        command += ["-o", f"testpaths={' '.join(FOLDERS)}", "-m", "not nightly", *options]
        return subprocess.run(command, cwd=tests, env=environment).returncode == 0


def report(results: Results, all_on_stock: bool) -> int:
    """Prints the counts and the tests on which the sides differ, and returns the exit code."""
    fixes, stock = results.of("fixes"), results.of("stock")
    print(f"\n{len(results.selected())} tests were selected. Their output is in {results.folder}.")
    for title, side, ended in (("With the fixes", "fixes", fixes), ("On stock", "stock", stock)):
        counts = Counter(result.outcome for result in ended.values())
        listed = ", ".join(f"{counts[outcome]} {outcome}" for outcome in OUTCOMES)
        print(f"{title}: {listed}, {len(results.due(side, all_on_stock))} not reached.")
    pairs = [(test, fixes[test], stock[test]) for test in fixes if test in stock]
    only_ours = [(test, ours, theirs) for test, ours, theirs in pairs if ours.outcome == FAILED != theirs.outcome]
    for title, listing in (
        ("Tests that differ in another way", [pair for pair in pairs if _differ(*pair[1:]) and pair not in only_ours]),
        ("Tests that fail only with the fixes", only_ours),
    ):
        print(f"\n{title}: {len(listing)}")
        for test, ours, theirs in listing:
            print(f"  {test}")
            for side, result in (("fixes", ours), ("stock", theirs)):
                print(f"    {side}: {result.outcome}. {result.reason:.200}".rstrip())
    if only_ours:
        return 1
    return 2 if any(results.due(side, all_on_stock) for side in ("fixes", "stock")) else 0


def _differ(ours: Result, theirs: Result) -> bool:
    """A test that both sides fail may hide a fault of ours, so different reasons count too."""
    return (ours.outcome, ours.reason) != (theirs.outcome, theirs.reason)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("checkout", type=Path, metavar="CHECKOUT", help="a checkout of DeepSpeed's repository")
    parser.add_argument("--all-on-stock", action="store_true", help="run every test on stock, not only the failed")
    parser.add_argument("--minutes", type=float, default=math.inf, help="go on to stock after this long")
    parser.add_argument("--timeout", type=float, default=300, help="the seconds after which a test fails (300)")
    parser.add_argument("--results", type=Path, default=ROOT / "build/upstream-tests", help="where results are kept")
    arguments, options = parser.parse_known_args()
    if not (arguments.checkout / "tests/unit/common.py").exists():
        parser.error(f"{arguments.checkout} isn't a checkout of DeepSpeed: it has no tests/unit/common.py")
    results = Results(arguments.results.resolve() / digest(arguments.checkout / "tests"))
    results.folder.mkdir(parents=True, exist_ok=True)
    try:
        ended_well = run("fixes", results, arguments, options)
        if ended_well and results.due("stock", arguments.all_on_stock):
            ended_well = run("stock", results, arguments, options)
    except KeyboardInterrupt:
        ended_well = False
    if not ended_well:
        print("The run stopped early. The same command goes on from here.", file=sys.stderr)
        return 2
    return report(results, arguments.all_on_stock)


if __name__ == "__main__":
    sys.exit(main())
