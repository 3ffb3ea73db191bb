"""`ds_overlay compare -- COMMAND` leaves the user's files as they were."""

import json
import re
import shlex
import shutil
import signal
import subprocess

import pytest
from harness.environments import ROOT, output_of, variables

from .test_own_job import User

OLD = {"latest": "step-1", "step-1/weights": "one", "step-2/weights": "two", "log": "first\n"}


def contents(folder):
    """A file's inode and times show that it was never touched."""
    found = {}
    for path in [folder, *folder.rglob("*")]:
        status = path.lstat()
        found[path] = [status.st_ino, status.st_mode]
        if path.is_file():
            found[path] += [status.st_mtime_ns, status.st_ctime_ns, path.read_bytes()]
    return found


@pytest.fixture
def user(installed, tmp_path):
    user = User(installed, tmp_path)
    shutil.copy(ROOT / "tests/harness/probes/resuming_job.py", tmp_path / "train.py")
    user.python, user.out = installed.folder / "bin/python", tmp_path / "out"
    return user


@pytest.fixture
def before(user):
    """Gives the user some files, for the tests that need no real checkpoint."""
    for name, text in OLD.items():
        (user.out / name).parent.mkdir(parents=True, exist_ok=True)
        (user.out / name).write_text(text)
    (user.out / "best").symlink_to("step-1")
    return contents(user.out)


def launch(user, style, *options):
    """One rank is enough for the frameworks, which take long to import."""
    ranks = 2 if style == "plain" else 1
    return [word.replace("per_node=2", f"per_node={ranks}") for word in user.launch(style, *options)]


@pytest.mark.parametrize("style", ["plain", "trainer"])
def test_every_run_resumes_from_the_same_checkpoint(user, style):
    output_of(user.run(*launch(user, style, "--steps=2")))
    before = contents(user.out)
    # A run that began anywhere but at step 2 would end early, or have other losses.
    command = f"{shlex.join(launch(user, style, '--steps=6'))} > printed"
    finished = user.compare("--steps=4", "--json", "--", "sh", "-c", command)
    assert contents(user.out) == before
    result = json.loads(output_of(finished))
    assert result["losses"]["match"] is True and result["weights"]["match"] is True
    if style == "trainer":  # which accumulates, and is ended before it logs its last step
        logged = re.findall(r"'loss': '?([\d.e-]+)", (user.folder / "printed").read_text())
        assert result["runs"]["fixes"]["step_losses"][:3] == pytest.approx(list(map(float, logged)), rel=1e-3)
    assert "couldn't remove" not in finished.stderr


def test_ctrl_c_after_accelerate_would_have_rotated_its_checkpoints(user):
    output_of(user.run(*launch(user, "accelerate", "--steps=1")))
    before = contents(user.out)
    with subprocess.Popen(
        [user.program, "compare", "--timeout=120", "--", *launch(user, "accelerate", "--hang-at=3")],
        cwd=user.folder,
        env=variables(**user.variables),
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
    ) as process:
        assert any("step 3 of" in line for line in process.stderr)
        has_written = (user.out / "loss-2").exists()
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
    assert has_written and contents(user.out) == before


CHANGES = {
    "overwrite": "Path('latest').write_text('new'); file = open('log', 'a'); file.write('more'); os.fsync(file)",
    "through_a_link": "os.symlink('step-1', 'new'); Path('new/weights').write_text('new')",
    "rename_its_own": "os.makedirs('draft/a'); open('draft/a/b', 'x'); os.rename('draft', 'step-3')",
    "remove_its_own": "os.mkdir('new'); os.system('touch new/a'); shutil.rmtree('new')",
    "temporary": "tempfile.TemporaryFile(dir='.'); tempfile.NamedTemporaryFile(dir='.'); tempfile.mkstemp(dir='.')",
    "folder_becomes_link": "os.mkdir('a'); open('a/weights', 'w'); shutil.rmtree('a'); os.symlink('step-1', 'a')",
    "safetensors": "import safetensors.numpy as s; s.save_file({}, 'log'); s.save_file({}, filename='new')",
}


def script(change):
    return f"import os, shutil, tempfile; from pathlib import Path; os.chdir('out'); {change}; exit(7)"


@pytest.mark.parametrize("change", CHANGES)
def test_a_failing_script_leaves_no_change(user, before, change):
    finished = user.compare("--", user.python, "-c", script(CHANGES[change]))
    assert contents(user.out) == before
    assert "failed with exit code 7" in finished.stderr, finished.stderr


@pytest.mark.parametrize(
    ("change", "action", "file"),
    [
        ("shutil.rmtree('step-1', ignore_errors=True)", "remove", "step-1"),
        ("os.remove('weights', dir_fd=os.open('step-1', os.O_RDONLY))", "remove", "step-1/weights"),
        ("os.rename('step-2', 'older')", "rename", "step-2"),
        ("open('draft', 'w'); os.replace('draft', 'latest')", "replace", "latest"),
        ("os.link('latest', 'twin')", "make a hard link to", "latest"),
        ("open('best/weights', 'r+')", "write to", "step-1/weights"),
        ("os.truncate('log', 0)", "write to", "log"),
    ],
)
def test_a_run_is_stopped_before_it_changes_a_users_file(user, before, change, action, file):
    finished = user.compare("--", user.python, "-c", script(change))
    assert contents(user.out) == before and finished.returncode == 2
    assert f"run, the command was stopped before it could {action} {user.out / file}. Pass fewer" in finished.stderr


def test_caches_and_unlisted_files_stay(user, before):
    change = "os.makedirs('models--a--b/blobs'); os.mkdir('new'); open('new/a', 'w'); os.system('touch new/b')"
    finished = user.compare("--", user.python, "-c", script(change))
    added = {str(path.relative_to(user.out)) for path in contents(user.out).keys() - before.keys()}
    assert added == {"models--a--b", "models--a--b/blobs", "new", "new/b"}
    assert f"couldn't remove {user.out / 'new'}," in finished.stderr


def test_the_ranks_on_another_node_remove_their_own_files(user, before):
    """Such a node gets the variables, but has neither the folder that they name nor a `compare` process."""
    (user.out / "latest").unlink()
    before = contents(user.out)
    trial = {"DS_OVERLAY_TRIAL": str(user.folder / "absent/stock"), "DS_OVERLAY_TRIAL_STEPS": "3"}
    output_of(user.run(*launch(user, "plain"), **trial))
    assert contents(user.out) == before
