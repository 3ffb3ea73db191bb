"""Turns the series into a git tree of DeepSpeed with a commit per patch, and back."""

import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

VERSION = "0.20.4"
ARCHIVE_SHA256 = "28e2d1458830c52507d8ffdb4fc315e8eef9d93e9ae981f68269efaeebdf0e75"

ROOT = Path(__file__).resolve().parents[3]
PATCHES = ROOT / "patches"
BASE_TAG = "pristine"


class SeriesError(Exception):
    pass


def git(tree: Path, *args: str | Path) -> str:
    # The user's settings, such as diff.noprefix or commit hooks, must not shape the series.
    env = {**os.environ, "GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_SYSTEM": os.devnull}
    identity = ["-c", "user.name=deepspeed-overlay", "-c", "user.email=deepspeed-overlay@example.invalid"]
    done = subprocess.run(["git", *identity, *args], cwd=tree, env=env, capture_output=True)
    if done.returncode:
        raise SeriesError(f"git {args[0]} failed in {tree}:\n{(done.stdout + done.stderr).decode().strip()}")
    return done.stdout.decode()


def changed_files(tree: Path, since: str, kinds: str = "AM") -> list[str]:
    """Those that were added (A) or modified (M), up to the index."""
    return git(tree, "diff", "--cached", "--name-only", "--no-renames", f"--diff-filter={kinds}", since).splitlines()


def series() -> list[Path]:
    return sorted(PATCHES.glob("*.patch"))


def download_archive() -> Path:
    archive = ROOT / "build" / f"deepspeed-{VERSION}.tar.gz"
    if not archive.exists():
        pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--no-binary", "deepspeed", "--retries", "1"]
        done = subprocess.run(
            [*pip, "--dest", archive.parent, f"deepspeed=={VERSION}"],
            env={**os.environ, "DS_BUILD_OPS": "0"},
            capture_output=True,
            text=True,
        )
        if done.returncode:
            raise SeriesError(f"can't download DeepSpeed {VERSION}: {done.stderr.strip().splitlines()[-1]}")
    if hashlib.sha256(archive.read_bytes()).hexdigest() != ARCHIVE_SHA256:
        raise SeriesError(f"{archive} is not the published archive; delete it and try again")
    return archive


def unpack_archive(tree: Path) -> None:
    with tarfile.open(download_archive()) as archive:
        for member in archive.getmembers():
            if member.isfile():
                target = tree / Path(*Path(member.name).parts[1:])
                target.parent.mkdir(parents=True, exist_ok=True)
                target.write_bytes(archive.extractfile(member).read())  # type: ignore[union-attr]
                target.chmod(member.mode)


def copy_installed(tree: Path) -> None:
    spec = importlib.util.find_spec("deepspeed")
    if spec is None or spec.origin is None:
        raise SeriesError("DeepSpeed is not installed")
    shutil.copytree(Path(spec.origin).parent, tree / "deepspeed")


def make_pristine(tree: Path, installed: bool = False) -> None:
    if tree.exists() and (not tree.is_dir() or any(tree.iterdir())):
        raise SeriesError(f"{tree} is in the way; name a new or empty folder")
    (copy_installed if installed else unpack_archive)(tree)
    git(tree, "init", "--quiet")  # inside another repository, git apply would succeed and do nothing
    (tree / ".git/info").mkdir(exist_ok=True)
    (tree / ".git/info/exclude").write_text("__pycache__/\n")
    git(tree, "add", "--all")
    git(tree, "commit", "--quiet", "--message", f"DeepSpeed {VERSION}")
    git(tree, "tag", BASE_TAG)


def checkout(tree: Path, installed: bool) -> None:
    make_pristine(tree, installed)
    git(tree, "am", "--quiet", *series())


def export(tree: Path) -> None:
    if not (tree / ".git").is_dir():
        raise SeriesError(f"{tree} was not made by `checkout`")
    if git(tree, "status", "--porcelain"):
        raise SeriesError(f"{tree} has changes that are not committed")
    with tempfile.TemporaryDirectory() as folder:
        git(tree, "format-patch", "--zero-commit", "--no-signature", "--no-numbered", "-o", folder, BASE_TAG)
        if not os.listdir(folder):
            raise SeriesError(f"{tree} has no commits after the tag {BASE_TAG}")
        for patch in series():
            patch.unlink()
        shutil.copytree(folder, PATCHES, dirs_exist_ok=True)
        PATCHES.chmod(ROOT.stat().st_mode)
