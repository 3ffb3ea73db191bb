"""Each way of installing puts the fixes in force outside the checkout, and uninstalling takes everything away."""

import os
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
LIST_MODULES = "import sys; print(*sys.modules)"


def run(*command, cwd, path=None):
    env = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "DS_", "GIT_"))}
    env.update(DS_ACCELERATOR="cpu", CUDA_VISIBLE_DEVICES="", **({"PYTHONPATH": str(path)} if path else {}))
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=300)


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

    def run(self, program, *arguments, path=None):
        return run(self.folder / "bin" / program, *arguments, cwd=self.folder, path=path)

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


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    return link_libraries(tmp_path_factory.mktemp("install") / "libraries")


@pytest.fixture(scope="module")
def installed(tmp_path_factory, libraries):
    folder = tmp_path_factory.mktemp("installed")
    environment = Environment(folder / "venv", libraries)
    environment.install(copy_project(folder / "project"))
    return environment


@pytest.mark.parametrize("way", TARGETS)
def test_install_works_and_uninstall_leaves_nothing(tmp_path, libraries, way):
    environment = Environment(tmp_path / "venv", libraries)
    before = environment.files()
    project = copy_project(tmp_path / "project")
    environment.install(*TARGETS[way](project))
    if way != "editable":
        shutil.rmtree(project)

    status = output_of(environment.run("ds_overlay", "status", path=libraries))
    assert ["route", "overlay"] in map(str.split, status.splitlines())

    environment.pip("uninstall", "--yes", "deepspeed-overlay")
    assert environment.files() - before == set()


def test_a_start_imports_only_the_hook(tmp_path, installed, libraries):
    """torch is there to be imported, and isn't. So nothing can have initialised CUDA."""
    bare = Environment(tmp_path / "venv", libraries)
    without, hooked = (output_of(each.run("python", "-c", LIST_MODULES, path=libraries)) for each in (bare, installed))
    assert set(hooked.split()) - set(without.split()) == {"deepspeed_overlay", "deepspeed_overlay.import_hook"}


@pytest.mark.parametrize("absent", [("deepspeed",), ("torch",), ("deepspeed", "torch")], ids="-".join)
def test_python_works_without(tmp_path, installed, absent):
    path = link_libraries(tmp_path / "libraries", *absent)
    start = installed.run("python", "-c", LIST_MODULES, path=path)
    assert "deepspeed_overlay.import_hook" in output_of(start).split() and start.stderr == ""

    error = f"No module named '{absent[0]}'"
    assert installed.run("python", "-c", "import deepspeed", path=path).stderr.endswith(f"{error}\n")
    status = installed.run("ds_overlay", "status", path=path)
    assert status.returncode == 1 and error in status.stdout and "Traceback" not in status.stderr
