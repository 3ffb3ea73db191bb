"""Maintains the patch series. CONTRIBUTING.md has the workflow."""

import argparse
import hashlib
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

VERSION = "0.20.3"
ARCHIVE_SHA256 = "b6a69c34d728f1dca755a55607147f3a27704bc1016d6fdb377c6ee4dcfb6130"

ROOT = Path(__file__).resolve().parents[2]
PATCHES = ROOT / "patches"
OVERLAY_ZERO = ROOT / "deepspeed_overlay/runtime/zero"
UPSTREAM_ZERO = Path("deepspeed/runtime/zero")
BASE_TAG = "pristine"


class SeriesError(Exception):
    pass


def git(tree: Path, *args: str | Path, stdin: bytes | None = None) -> str:
    # The user's settings, such as diff.noprefix or commit hooks, must not shape the series.
    env = {**os.environ, "GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_SYSTEM": os.devnull}
    identity = ["-c", "user.name=deepspeed-overlay", "-c", "user.email=deepspeed-overlay@example.invalid"]
    done = subprocess.run(["git", *identity, *args], cwd=tree, env=env, input=stdin, capture_output=True)
    if done.returncode:
        raise SeriesError(f"git {args[0]} failed in {tree}:\n{(done.stdout + done.stderr).decode().strip()}")
    return done.stdout.decode()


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


def added_files(tree: Path, since: str) -> list[Path]:
    return [Path(line) for line in git(tree, "diff", "--cached", "--name-only", "--diff-filter=A", since).splitlines()]


def sync() -> None:
    with tempfile.TemporaryDirectory() as folder:
        tree = Path(folder)
        make_pristine(tree)
        for patch in series():
            git(tree, "am", "--quiet", patch)
            for added in added_files(tree, "HEAD~"):
                if (OVERLAY_ZERO / added.name).exists():
                    shutil.copyfile(OVERLAY_ZERO / added.name, tree / added)
                else:
                    (tree / added).unlink()
            git(tree, "commit", "--quiet", "--all", "--amend", "--no-edit")
        export(tree)


def check() -> None:
    with tempfile.TemporaryDirectory() as folder:
        tree = Path(folder)
        make_pristine(tree)
        mirrors = {path.name for path in (tree / UPSTREAM_ZERO).iterdir()}
        git(tree, "apply", "--index", *series())
        mechanisms = {UPSTREAM_ZERO / path.name for path in OVERLAY_ZERO.glob("*.py") if path.name not in mirrors}
        added = set(added_files(tree, BASE_TAG))
        problems = [f"no patch adds {path}" for path in sorted(mechanisms - added)]
        problems += [f"{path} is not in the overlay" for path in sorted(added - mechanisms)]
        edits = git(tree, "diff", "--cached", "--diff-filter=M", BASE_TAG)
        problems += [  # where the mutation check would miss it
            f"a fence belongs in a mechanism, not in upstream's files: {line[1:].strip()}"
            for line in edits.splitlines()
            if re.match(r"\+.*\.(wait|wait_event|wait_stream|synchronize|record_stream)\(", line)
        ]
        problems += [
            f"{path.name} is stale; run `python -m scripts.dev.patches sync`"
            for path in sorted(added & mechanisms)
            if (tree / path).read_bytes() != (OVERLAY_ZERO / path.name).read_bytes()
        ]
    problems += [
        f"{patch.name} refers to the overlay" for patch in series() if "deepspeed_overlay" in patch.read_text()
    ]
    if problems:
        raise SeriesError("\n".join(problems))
    print(f"{len(series())} patches apply to DeepSpeed {VERSION}, and their {len(added)} generated files are current")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    command = commands.add_parser("checkout", help="make a git tree of DeepSpeed with one commit per patch")
    command.add_argument("tree", type=Path)
    command.add_argument("--installed", action="store_true", help="start from the installed package: needs no network")
    command.set_defaults(run=lambda args: checkout(args.tree.resolve(), args.installed))
    command = commands.add_parser("export", help="rewrite patches/ from the commits of such a tree")
    command.add_argument("tree", type=Path)
    command.set_defaults(run=lambda args: export(args.tree.resolve()))
    command = commands.add_parser("sync", help="copy the overlay's mechanisms into the patches that add them")
    command.set_defaults(run=lambda _: sync())
    command = commands.add_parser("check", help="fail unless the series applies and its generated files are current")
    command.set_defaults(run=lambda _: check())
    args = parser.parse_args()
    try:
        args.run(args)
    except SeriesError as error:
        sys.exit(f"patches.py: {error}")


if __name__ == "__main__":
    main()
