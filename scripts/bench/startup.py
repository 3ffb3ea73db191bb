"""What the .pth hook adds to a Python start that doesn't import DeepSpeed."""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import venv
from pathlib import Path

ROOT = Path(__file__).parents[2]


def environments(scratch: Path) -> dict[str, Path]:
    """The interpreters of two virtual environments: an empty one, and one with only the overlay."""
    for name in ("bare", "hooked"):
        venv.create(scratch / name, symlinks=True)
    project = scratch / "project"  # a build in the checkout would leave files there
    shutil.copytree(ROOT / "deepspeed_overlay", project / "deepspeed_overlay")
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, project)
    options = ["--quiet", "--no-deps", "--no-build-isolation", "--ignore-installed", f"--prefix={scratch / 'hooked'}"]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, project], check=True)
    return {name: scratch / name / "bin/python" for name in ("bare", "hooked")}


def start_milliseconds(python: Path, hooked: bool) -> float:
    script = f"import sys; assert ('deepspeed_overlay.import_hook' in sys.modules) == {hooked}"
    start = time.perf_counter()
    subprocess.run([python, "-I", "-c", script], check=True)
    return (time.perf_counter() - start) * 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--starts", type=int, default=200, help="of each interpreter, in turns (default: %(default)s)")
    starts = parser.parse_args().starts
    if starts < 1:
        parser.error("--starts must be at least 1")
    with tempfile.TemporaryDirectory() as scratch:
        pythons = environments(Path(scratch))
        turns = [[start_milliseconds(path, name == "hooked") for name, path in pythons.items()] for _ in range(starts)]
    bare, hooked = map(statistics.median, zip(*turns, strict=True))
    print(f"Python {sys.version.split()[0]}, {os.cpu_count()} cores, medians of {starts} starts")
    print(f"without the hook {bare:.2f} ms, with it {hooked:.2f} ms: it adds {hooked - bare:.2f} ms")


if __name__ == "__main__":
    main()
