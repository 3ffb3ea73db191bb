"""What a user does with the installed package and a launch command of their own."""

import gzip
import json
import os
import re
import shlex
import signal
import socket
import subprocess

import psutil
import pytest
from harness.environments import ROOT, output_of, run, variables

SCRIPT = (ROOT / "tests/harness/probes/users_job.py").read_text()


class User:
    def __init__(self, environment, folder):
        self.environment, self.folder = environment, folder
        self.variables = {"path": environment.libraries, "TMPDIR": str(folder), "OMP_NUM_THREADS": "1"}
        self.program = environment.folder / "bin/ds_overlay"
        (folder / "train.py").write_text(SCRIPT)

    def launch(self, *options, launcher="torchrun"):
        with socket.create_server(("127.0.0.1", 0)) as server:
            port = server.getsockname()[1]
        address = ["--master_addr=127.0.0.1", f"--master_port={port}"]
        (self.folder / "hostfile").write_text("localhost slots=2\n")
        (self.folder / "accelerate.yaml").write_text(
            f"distributed_type: DEEPSPEED\nnum_processes: 2\nmain_process_port: {port}\n"
            "deepspeed_config:\n  zero_stage: 2\n"
        )
        start = {
            "torchrun": ["torch.distributed.run", "--nproc_per_node=2", *address],
            "deepspeed": ["deepspeed.launcher.runner", "--hostfile=hostfile", "--no_ssh_check", *address],
            "accelerate": ["accelerate.commands.launch", "--config_file=accelerate.yaml"],
        }
        return [str(self.environment.folder / "bin/python"), "-m", *start[launcher], "train.py", *options]

    def run(self, *command, **more):
        return run(*command, cwd=self.folder, **self.variables, **more)

    def compare(self, *arguments, **more):
        return self.run(self.program, "compare", *arguments, **more)

    def processes(self):
        found = psutil.process_iter(["cwd", "cmdline"])
        return [each.info["cmdline"] for each in found if each.info["cwd"] == str(self.folder)]


@pytest.fixture
def user(installed, tmp_path):
    user = User(installed, tmp_path)
    yield user
    assert user.processes() == []


class TestCompare:
    @pytest.mark.parametrize(
        ("way", "launcher", "stage", "overlay", "code", "fix"),
        [
            ("installed", "deepspeed", 3, {}, 0, "event_release is on"),
            ("from_git", "torchrun", 2, {}, 0, "reduce_ring sends"),
            ("installed", "accelerate", 1, {"reduce_ring": False}, 4, "ran without its fix"),
        ],
    )
    def test_under_each_launcher(self, request, tmp_path, way, launcher, stage, overlay, code, fix):
        user = User(request.getfixturevalue(way), tmp_path)
        options = [f"--stage={stage}", "--steps=5", "--save=saved", f"--extra={json.dumps({'zero_overlay': overlay})}"]
        launch = user.launch(*options, launcher=launcher)
        finished = user.compare("--steps=5", "--", "sh", "-c", f"{shlex.join(launch)}; touch went_on")
        table = finished.stdout
        assert finished.returncode == code, table + finished.stderr
        assert "equal bit for bit (all 20, on 2 ranks)" in table and f"ZeRO-{stage} {fix}" in table
        assert re.search(r"^Weights +equal bit for bit", table, re.MULTILINE)
        assert re.search(r"^Step time( +[\d.,]+ ms){3}.*\n  spread( +[\d.,]+-[\d.,]+ ms){3}", table, re.MULTILINE)
        assert not [*tmp_path.glob("saved"), *tmp_path.glob("went_on")]
        assert len(list(tmp_path.glob("compare-*"))) == (code != 0)
        assert user.processes() == []

    def test_equal_losses_dont_excuse_different_weights(self, user):
        command = f"{shlex.join(user.launch('--spoil-a-weight', '--losses'))} > printed"
        finished = user.compare("--steps=2", "--json", "--", "sh", "-c", command)
        result = json.loads(finished.stdout)
        assert (finished.returncode, result["losses"]["match"], result["fix_was_on"]) == (1, True, True)
        assert (result["weights"]["match"], result["weights"]["repeatable"]) == (False, True)
        printed = re.findall(r"loss of step 2: (.*)", (user.folder / "printed").read_text())
        assert len(printed) == 4 and result["runs"]["fixes"]["step_losses"][1] == pytest.approx(
            sum(map(float, printed)) / 4
        )

    def test_a_job_that_doesnt_repeat_itself(self, user):
        finished = user.compare("--steps=1", "--json", "--", *user.launch("--unseeded"))
        result = json.loads(finished.stdout)
        assert (finished.returncode, result["losses"]["match"], result["losses"]["repeatable"]) == (3, None, False)
        assert (result["weights"]["match"], result["weights"]["repeatable"]) == (None, False)
        assert list(result["runs"]) == ["stock", "fixes", "stock_again"] and result["runs"]["fixes"]["step_ms"] is None

    @pytest.mark.parametrize(
        ("script", "problem"),
        [
            ("echo last words; exit 7", "failed with exit code 7, before it started a DeepSpeed engine"),
            ("echo last words; setsid sleep 600 &", "ended before it started a DeepSpeed engine"),
            (r"printf '\377last words'; sleep 600", "was stopped, with no progress for 1 s"),
        ],
    )
    def test_a_command_that_starts_no_engine(self, user, script, problem):
        finished = user.compare("--timeout=1", "--", "sh", "-c", script)
        assert finished.returncode == 2 and problem in finished.stderr and finished.stderr.endswith("last words\n")

    def test_a_program_that_doesnt_exist(self, user):
        finished = user.compare("--", "no-such-launcher", "train.py")
        assert finished.returncode == 2 and "can't run no-such-launcher" in finished.stderr

    def test_a_job_that_is_too_short(self, user):
        finished = user.compare("--", *user.launch("--steps=2"))
        assert finished.returncode == 2 and "after 2 of 10 optimizer steps" in finished.stderr

    def test_a_command_that_sets_the_switch_itself(self, user):
        finished = user.compare("--steps=1", "--", "env", "DS_OVERLAY=1", *user.launch())
        assert finished.returncode == 2 and "DS_OVERLAY=0 didn't reach every rank" in finished.stderr

    @pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["ctrl_c", "kill"])
    def test_an_interruption(self, user, number):
        command = [user.program, "compare", "--timeout=120", "--", *user.launch("--hang-after=1")]
        with subprocess.Popen(
            command,
            cwd=user.folder,
            env=variables(**user.variables),
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
        ) as process:
            assert any("step 1 of" in line for line in process.stderr)
            assert len(user.processes()) >= 4
            process.send_signal(number)
            assert process.wait(60) == 130


class TestRecord:
    @pytest.mark.parametrize(("switch", "launcher"), [("0", "deepspeed"), ("require", "accelerate")])
    def test_each_rank_writes_a_trace(self, user, switch, launcher):
        launch = user.launch("--stage=3", "--steps=9", "--save=saved", launcher=launcher)
        log = output_of(user.run(*launch, DS_OVERLAY=switch, DS_OVERLAY_RECORD="my traces/new"))
        assert (user.folder / "saved").read_text() == "9"
        assert ("waiting on communication" in log.rpartition(": recorded ")[2]) == (switch != "0")
        files = sorted((user.folder / "my traces/new").iterdir())
        assert [file.name.startswith("stock-") for file in files] == [switch == "0"] * 2
        traces = [json.loads(gzip.decompress(file.read_bytes())) for file in files]
        assert {trace["distributedInfo"]["rank"] for trace in traces} == {0, 1}
        for trace in traces:
            assert trace["zero_overlay"].items() >= {"stage": 3, "trained_bytes": 4 * 33 * 32 * 4}.items()
            assert sum(event["name"] == "Optimizer.step#SGD.step" for event in trace["traceEvents"]) == 2
        assert "has no GPU activity" in user.run(user.program, "report", "my traces/new").stderr

    @pytest.mark.parametrize("after", [2, 4])
    def test_the_scripts_own_profiler_goes_first(self, user, after):
        finished = user.run(*user.launch("--steps=9", f"--profile-after={after}"), DS_OVERLAY_RECORD="traces")
        assert len(re.findall(r"events: [1-9]", output_of(finished))) == 2
        assert finished.stderr.count("a profiler of its own") == 2 and os.listdir(user.folder / "traces") == []

    def test_the_scripts_own_annotations_go_first(self, user):
        """They start as those for Nsight do, which need a GPU."""
        launch = user.launch("--steps=9", "--annotate-after=4", "--save=saved")
        finished = user.run(*launch, DS_OVERLAY_RECORD="traces")
        assert finished.stderr.count("a profiler of its own") == 2 and (user.folder / "saved").read_text() == "9"

    def test_on_stock_in_a_script_that_calls_enable(self, user):
        script = "import deepspeed_overlay as ours, torch; ours.enable(); print(torch.Tensor.backward.__wrapped__)"
        python = user.environment.folder / "bin/python"
        assert "backward" in output_of(user.run(python, "-c", script, DS_OVERLAY="0", DS_OVERLAY_RECORD="traces"))

    def test_a_folder_that_cant_be_written(self, user):
        finished = user.run(*user.launch("--save=saved"), DS_OVERLAY_RECORD="train.py/traces")
        assert finished.returncode and "train.py/traces can't be written" in finished.stderr
        assert not (user.folder / "saved").exists()

    def test_no_room_for_the_files(self, user):
        launch = shlex.join(user.launch("--steps=8", "--save=saved"))
        command = ["bash", "-c", f"ulimit -f 16; {launch}"]
        finished = user.run(*command, DS_OVERLAY_RECORD="traces", PYTHONDONTWRITEBYTECODE="1")
        assert finished.returncode == 0 and finished.stderr.count("goes without the trace") == 2, finished.stderr
        assert (user.folder / "saved").read_text() == "8" and os.listdir(user.folder / "traces") == []


def test_the_deepspeed_launcher_passes_our_settings_on(user):
    """Stand-ins for ssh and pdsh show what the other nodes would be told to run."""
    (user.folder / "hosts").write_text("one slots=1\ntwo slots=1\n")
    for name in ("ssh", "pdsh"):
        (user.folder / name).write_text('#!/bin/sh\necho "$@"\n')
        (user.folder / name).chmod(0o755)
    options = ["--hostfile=hosts", "--no_ssh_check", "--master_addr=127.0.0.1"]
    entry = ["-c", "from deepspeed.launcher.runner import main; main()", *options, "train.py"]
    settings = {"DS_OVERLAY": "0", "DS_OVERLAY_MEMORY_BUDGET": "85%", "DS_OVERLAY_RECORD": "/my traces"}
    search = f"{user.folder}:{os.environ['PATH']}"
    told = output_of(user.run(user.environment.folder / "bin/python", *entry, PATH=search, **settings))
    exports = dict(shlex.split(export)[0].split("=", 1) for export in re.findall(r"export (DS_OVERLAY.*?);", told))
    assert exports == settings
