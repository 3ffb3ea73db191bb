"""A fork loses only the fixes whose footing it has changed, and an old release is told where to go."""

import itertools
import shutil
from pathlib import Path

import deepspeed
import pytest
from harness.processes import HOOK, other_release, overlay_route, python

from deepspeed_overlay import seams
from deepspeed_overlay.compat import obstacles
from deepspeed_overlay.compat.footing import COMMON, FOOTING, Member
from deepspeed_overlay.compat.repairs import REPAIRS
from deepspeed_overlay.compat.source_check import ABSENT, RELEASES, digest
from deepspeed_overlay.compat.source_check import tested_digests as digests_by_release
from scripts.dev.release_digests import FOOTINGS

PACKAGE = Path(deepspeed.__file__).parent

TRAIN = """
import deepspeed, torch
from deepspeed_overlay.cli import main
print("status", main(["status"]))
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
model = torch.nn.Linear(2, 2)
config = {"train_batch_size": 1, "zero_optimization": {"stage": 2}, "zero_allow_untested_optimizer": True}
engine = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters()), config=config)[0]
before = model.weight.clone()
engine.backward(engine(torch.ones(1, 2)).sum())
engine.step()
print("trained", not model.weight.equal(before))
"""


def edit(path, line, addition):
    lines = path.read_text().splitlines(keepends=True)
    (place,) = [number for number, text in enumerate(lines) if text.startswith(line)]
    lines.insert(place + 1, addition)
    path.write_text("".join(lines))


@overlay_route
def test_the_installed_release_is_as_tested():
    members, release = set().union(*FOOTINGS.values()), deepspeed.__version__.partition("+")[0]
    assert {member: digest(member, PACKAGE) for member in members} == {
        member: digests_by_release(member)[release] for member in members
    }
    needed = [name for name, repair in REPAIRS.items() if repair.seams.users({name: release})]
    assert seams.installed() == dict.fromkeys([*FOOTING, *needed], release)


@overlay_route
@pytest.mark.parametrize("name", REPAIRS)
def test_a_repair_stands_on_what_tells_its_releases_from_the_others(name):
    """Or a fork that has the fault could be taken for a release without it, or the reverse."""
    looks = {True: set(), False: set()}
    for release in RELEASES:
        digests = tuple(digests_by_release(member)[release] for member in REPAIRS[name].members)
        looks[bool(REPAIRS[name].seams.users({name: release}))].add(digests)
    assert looks[True] and not looks[True] & looks[False]


def test_every_member_exists_in_some_release():
    members = set().union(*FOOTINGS.values())
    assert [member for member in members if set(digests_by_release(member).values()) <= {ABSENT}] == []


@overlay_route
@pytest.mark.parametrize("fix", [*FOOTING, "several"])
def test_releases_that_look_alike_get_the_same_adapters(fix):
    """Or a fork of one could be taken for the other. Each fix is matched alone, so they must agree on shared ones."""
    declared = {entry[0] for entry in (*seams._changes, *seams._moves, *obstacles.SETTINGS)}
    shared = [own for own in declared if len(set(own.fixes) & set(FOOTING)) > 1]
    ranges = shared if fix == "several" else [own for own in declared if fix in own.fixes]
    looks = {release: [digests_by_release(m)[release] for m in FOOTING.get(fix, COMMON)] for release in RELEASES}
    adapters = {release: {own for own in ranges if own.users({own.fixes[0]: release})} for release in RELEASES}
    assert adapters[RELEASES[0]] != adapters[RELEASES[-1]]
    for one, other in itertools.combinations(RELEASES, 2):
        assert looks[one] != looks[other] or adapters[one] == adapters[other], (one, other)


SOURCE = "def f(self, x, scale=2):\n    assert x, 'no x'\n    return self.g(x) * scale\n"


@pytest.mark.parametrize(
    ("old", "new", "changes"),
    [
        ("\n", "\r\n", ""),
        ("def f", "\ufeff# g\ndef f", ""),
        (":\n", ":\n    '''Prose.'''\n    logger.info(f'{x}')\n\n", ""),
        ("(self, x,", "(\n    self, x: int,", ""),
        ("'no x'", "f'{x} is missing'", ""),
        ("* scale", "/ scale", "f"),
        ("scale=2", "scale=3", "f f()"),
        ("self.g(x) * scale", "self.h(x) * scale  # was g", "f .g"),
        ("def f", "def h", "f f()"),
    ],
)
def test_which_edits_count(tmp_path, old, new, changes):
    def digests(source):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        folder.mkdir()
        (folder / "file.py").write_bytes(source.encode())
        return {entry: digest(Member("file.py", entry), folder) for entry in ("f", "f()", ".g")}

    before, after = digests(SOURCE), digests(SOURCE.replace(old, new))
    assert [entry for entry in before if before[entry] != after[entry]] == changes.split()


@overlay_route
@pytest.mark.parametrize(
    ("fix", "file", "function", "version"),
    [
        ("free_on_delete", "stage_1_and_2.py", "destroy", deepspeed.__version__ + "+fork"),
        ("reduce_ring", "stage_1_and_2.py", "average_tensor", "9.0.0"),
    ],
)
def test_a_fork_or_a_later_release(tmp_path, fix, file, function, version):
    fork = Path(shutil.copytree(PACKAGE, tmp_path / "deepspeed"))
    with (fork / "__init__.py").open("a") as source:
        source.write(f"\n__version__ = {version!r}\n")
    edit(fork / "runtime/zero" / file, f"    def {function}(self", "        self.forked = True\n")
    edit(fork / "runtime/zero/stage3.py", "    def _post_step(self", "        # a comment changes nothing\n\n")
    edit(fork / "runtime/zero/stage3.py", "    def _pre_step(self", "        self.is_only_wrapped = True\n")
    run = python("-c", HOOK + TRAIN, first_on_path=tmp_path, LOCAL_RANK="0", RANK="0", WORLD_SIZE="1")
    assert run.returncode == 0, run.stderr
    rows = {line.split()[0]: line for line in run.stdout.splitlines() if line.strip()}
    assert [name for name in FOOTING if " on (" not in rows[name]] == [fix]
    assert rows[fix].endswith(f" in {function} in runtime/zero/{file})")
    assert (rows["status"], rows["trained"]) == ("status 1", "trained True")
    (logged,) = [line for line in run.stdout.splitlines() if "keeps its stock behaviour" in line]
    assert f"{fix} is off" in logged and f"{function} in runtime/zero/{file}" in logged
    run = python("-c", HOOK + TRAIN, first_on_path=tmp_path, LOCAL_RANK="0", RANK="0", DS_OVERLAY="require")
    assert f"DS_OVERLAY=require, but {fix} would be off" in run.stderr and "trained" not in run.stdout


@overlay_route
def test_a_fork_loses_the_repair_whose_footing_it_has_changed(tmp_path):
    fork = Path(shutil.copytree(PACKAGE, tmp_path / "deepspeed"))
    edit(fork / "runtime/zero/stage3.py", "    def reload_states(self", "        self.forked = True\n")
    run = python("-c", HOOK + TRAIN, first_on_path=tmp_path, LOCAL_RANK="0", RANK="0", WORLD_SIZE="1")
    rows = dict(line.split(maxsplit=1) for line in run.stdout.splitlines() if " " in line.strip())
    assert rows["offload_states"].startswith("not repaired (") and rows["edited_gradients"].startswith("repaired: ")
    assert "the repair offload_states is off" in run.stdout and rows["trained"] == "True"
    run = python("-c", HOOK + TRAIN, first_on_path=tmp_path, LOCAL_RANK="0", RANK="0", DS_OVERLAY="require")
    assert "DS_OVERLAY=require, but the repair offload_states is off" in run.stderr


@pytest.mark.parametrize(("version", "upgrade"), [("0.12.6", "0.15.4"), ("0.16.1+abc", "0.16.4"), ("9.0.0", None)])
def test_a_build_that_no_fix_fits_is_told_the_nearest_upgrade(tmp_path, version, upgrade):
    run = python("-c", HOOK + "import deepspeed", first_on_path=other_release(tmp_path, version))
    assert run.returncode == 0 and f"found DeepSpeed {version}" in run.stderr
    assert f"pip install deepspeed=={upgrade}" in run.stderr if upgrade else "upgrade" not in run.stderr


def test_such_a_build_is_an_error_where_the_fixes_are_required(tmp_path):
    run = python(
        "-c", HOOK + "import deepspeed", first_on_path=other_release(tmp_path, "0.12.6"), DS_OVERLAY="require"
    )
    assert run.returncode == 1 and "DS_OVERLAY=require, but" in run.stderr and "deepspeed==0.15.4" in run.stderr
