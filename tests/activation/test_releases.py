"""A fork loses only the fixes whose footing it has changed, and an old release is told where to go."""

import shutil
from pathlib import Path

import deepspeed
import pytest
from harness.processes import HOOK, other_release, overlay_route, python

from deepspeed_overlay.compat import source_check
from deepspeed_overlay.compat.tested import DIGESTS

PACKAGE = Path(deepspeed.__file__).parent

TRAIN = """
import deepspeed, torch
from deepspeed_overlay.cli import main
print("status", main(["status"]))
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
model = torch.nn.Linear(2, 2)
config = {"train_batch_size": 1, "zero_optimization": {"stage": 2}, "zero_allow_untested_optimizer": True}
deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters()), config=config)
"""


def edit(path, line, addition):
    lines = path.read_text().splitlines(keepends=True)
    (place,) = [number for number, text in enumerate(lines) if text.startswith(line)]
    lines.insert(place + 1, addition)
    path.write_text("".join(lines))


@overlay_route
@pytest.mark.parametrize("fix", source_check.RELIED_ON)
def test_the_installed_release_is_as_tested(fix):
    assert (
        list(source_check.digests(fix, PACKAGE).values())
        == DIGESTS[deepspeed.__version__.partition("+")[0]][fix].split()
    )


def test_every_listed_function_exists_in_some_release():
    absent = set(source_check.digests("reduce_ring", Path("nowhere")).values())
    for fix in source_check.RELIED_ON:
        for digests in zip(*(release[fix].split() for release in DIGESTS.values()), strict=True):
            assert set(digests) != absent


@overlay_route
def test_a_fork(tmp_path):
    fork = Path(shutil.copytree(PACKAGE, tmp_path / "deepspeed")) / "runtime/zero"
    edit(fork / "stage_1_and_2.py", "    def destroy(self", "        self.forked = True\n")
    edit(fork / "stage3.py", "    def _post_step(self", "        # a comment changes nothing\n\n")
    run = python("-c", HOOK + TRAIN, first_on_path=tmp_path, LOCAL_RANK="0", RANK="0", WORLD_SIZE="1")
    assert run.returncode == 0, run.stderr
    rows = {line.split()[0]: line for line in run.stdout.splitlines() if line}
    assert " on (" in rows["reduce_ring"] and " on (" in rows["event_release"]
    assert "off (this build of DeepSpeed has changed destroy in zero/stage_1_and_2.py)" in rows["free_on_delete"]
    assert rows["status"] == "status 1"
    assert "free_on_delete is off, and DeepSpeed keeps its stock behaviour, because of this build's" in run.stdout


@pytest.mark.parametrize(("version", "upgrade"), [("0.16.4", "0.18.7"), ("0.19.0+abc", "0.19.6"), ("9.0.0", None)])
def test_an_untested_release_is_told_the_nearest_upgrade(tmp_path, version, upgrade):
    run = python("-c", HOOK + "import deepspeed", first_on_path=other_release(tmp_path, version))
    assert f"found DeepSpeed {version}" in run.stderr
    assert f"pip install deepspeed=={upgrade}" in run.stderr if upgrade else "upgrade" not in run.stderr
