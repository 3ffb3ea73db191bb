"""Each way of installing puts the fixes in force outside the checkout, and uninstalling takes everything away."""

import shutil

import pytest
from harness.environments import TARGETS, Environment, copy_project, link_libraries, output_of

LIST_MODULES = "import sys; print(*sys.modules)"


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
