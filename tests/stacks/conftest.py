"""Runs every launch once, for all the tests."""

import json
import shutil

import pytest
from harness import subject  # noqa: F401 (puts the fixes in force, so that the route is known)
from harness.stacks.inputs import write_model
from harness.stacks.launchers import launch_all
from harness.stacks.plan import RANKS, Job, model_in

from deepspeed_overlay.activation import current_route


class Runs:
    def __init__(self, root):
        self._root = root
        self.model = model_in(root)
        write_model(self.model)
        self.exit_codes = launch_all(root)

    def folder(self, system, workflow, stage):
        return Job(self._root, system, workflow, stage).folder

    def records(self, system, workflow, stage):
        """One per rank, each from a process that really was on that system."""
        job = Job(self._root, system, workflow, stage)
        if not all(job.record(rank).exists() for rank in range(RANKS)):
            ending = job.log.read_text(errors="replace")[-8000:]
            pytest.fail(f"{job.folder.name} didn't finish. {job.log} ends:\n{ending}", pytrace=False)
        records = [json.loads(job.record(rank).read_text()) for rank in range(RANKS)]
        for record in records:
            assert record.pop("route") == ("stock" if system == "stock" else current_route().value)
            assert record.pop("ranks") == RANKS
        return records


@pytest.fixture(scope="session")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("stacks")
    yield Runs(root)
    for folder in [model_in(root), *root.glob("*/checkpoint-*")]:  # gigabytes; the logs and records stay
        shutil.rmtree(folder)
