"""Runs each patch's own tests on the tree as that patch leaves it, with none of the patches after it."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from .generate import TESTS
from .tree import ROOT, SeriesError, changed_files, git, make_pristine, series


def run_tests_of_each(first: int | None) -> None:
    """``first`` is the patch to begin with. The harness knows a patched tree only from the config block on."""
    if first is None:
        first = next(number for number, patch in enumerate(series(), 1) if "config-block" in patch.name)
    failed = []
    with tempfile.TemporaryDirectory() as folder:
        tree, path = Path(folder, "tree"), Path(folder, "path")
        make_pristine(tree)
        for number, patch in enumerate(series(), 1):
            git(tree, "am", "--quiet", patch)
            if number >= first:
                tests = [tree / file for file in changed_files(tree, "HEAD~") if file.startswith(TESTS)]
                print(patch.name, flush=True)
                if not _pass(tree, tests, path):
                    failed.append(patch.name)
    if failed:
        raise SeriesError(f"these fail their own tests: {', '.join(failed)}")


def _pass(tree: Path, tests: list[Path], path: Path) -> bool:
    """Only the package and those tests go on the path, since our harness stands in for DeepSpeed's."""
    shutil.rmtree(path, ignore_errors=True)
    path.mkdir()
    (path / "deepspeed").symlink_to(tree / "deepspeed")
    copies = [shutil.copy(test, path) for test in tests]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, [path, ROOT / "tests", ROOT]))}
    return (
        subprocess.run([sys.executable, "-m", "pytest", "-q", "-p", "conftest", *copies], cwd=path, env=env).returncode
        == 0
    )
