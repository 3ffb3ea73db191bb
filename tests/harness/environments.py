"""Virtual environments outside the checkout, with the project installed as a user would."""

import os
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).parents[2]


def variables(path=None, **more):
    env = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "DS_", "GIT_"))}
    env.update(DS_ACCELERATOR="cpu", CUDA_VISIBLE_DEVICES="", **({"PYTHONPATH": str(path)} if path else {}))
    return env | more


def run(*command, cwd, path=None, **more):
    return subprocess.run(command, cwd=cwd, env=variables(path, **more), capture_output=True, text=True, timeout=300)


def output_of(finished):
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


def link_libraries(folder, *left_out):
    """The packages installed here, for PYTHONPATH, where no .pth file is read."""
    folder.mkdir()
    for packages in site.getsitepackages():
        for entry in Path(packages).glob("*"):
            if not entry.name.startswith(("deepspeed_overlay", *left_out)) and not (folder / entry.name).exists():
                (folder / entry.name).symlink_to(entry)
    return folder


def copy_project(folder):
    shutil.copytree(ROOT / "deepspeed_overlay", folder / "deepspeed_overlay", ignore=lambda *_: ["__pycache__"])
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    return folder


class Environment:
    """An empty virtual environment, which borrows `libraries` when asked to."""

    def __init__(self, folder, libraries):
        venv.create(folder, symlinks=True)
        self.folder, self.libraries = folder, libraries

    def run(self, program, *arguments, path=None, **more):
        return run(self.folder / "bin" / program, *arguments, cwd=self.folder, path=path, **more)

    def pip(self, *arguments):
        output_of(self.run("python", "-m", "pip", "--isolated", "--no-cache-dir", *arguments, path=self.libraries))

    def install(self, *target):
        self.pip("install", "--no-deps", "--no-index", "--no-build-isolation", *target)

    def files(self):
        return set(self.folder.rglob("*"))


def build(kind, project):
    script = f"from setuptools import build_meta; build_meta.build_{kind}('dist')"
    output_of(run(sys.executable, "-c", script, cwd=project))
    (archive,) = (project / "dist").iterdir()
    return archive


def git_url(project):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Add the project"]):
        output_of(run("git", *command, cwd=project))
    return f"git+{project.as_uri()}"


TARGETS = {
    "wheel": lambda project: [build("wheel", project)],
    "source_archive": lambda project: [build("sdist", project)],
    "editable": lambda project: ["--editable", project],
    "git_url": lambda project: [git_url(project)],
}
