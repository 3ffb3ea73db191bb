import pytest
from harness.environments import TARGETS, Environment, copy_project, link_libraries


@pytest.fixture(scope="session")
def libraries(tmp_path_factory):
    return link_libraries(tmp_path_factory.mktemp("install") / "libraries")


def _installed(way, folder, libraries):
    environment = Environment(folder / "venv", libraries)
    environment.install(*TARGETS[way](copy_project(folder / "project")))
    return environment


@pytest.fixture(scope="session")
def installed(tmp_path_factory, libraries):
    return _installed("wheel", tmp_path_factory.mktemp("wheel"), libraries)


@pytest.fixture(scope="session")
def from_git(tmp_path_factory, libraries):
    return _installed("git_url", tmp_path_factory.mktemp("git"), libraries)
