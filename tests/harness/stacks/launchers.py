"""Starts the ranks with each launcher, on stock and with the fixes."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from .inputs import CUDA, auto_config
from .plan import JOBS, RANKS, end_mark, log_of

TIMEOUT = 600  # seconds
SCRIPT = f"{__package__}.start"


def _deepspeed(folder, port):
    (folder / "hostfile").write_text(f"localhost slots={RANKS}\n")
    hosts = ["--hostfile", folder / "hostfile", "--no_ssh_check"]
    return ["deepspeed.launcher.runner", *hosts, "--master_addr=127.0.0.1", f"--master_port={port}"]


def _torchrun(_, port):
    return ["torch.distributed.run", f"--nproc_per_node={RANKS}", "--master_addr=127.0.0.1", f"--master_port={port}"]


def _accelerate(folder, port):
    (folder / "zero3.json").write_text(json.dumps(auto_config(3)))
    config = {
        "compute_environment": "LOCAL_MACHINE",
        "distributed_type": "DEEPSPEED",
        "deepspeed_config": {"deepspeed_config_file": str(folder / "zero3.json"), "zero3_init_flag": True},
        "num_processes": RANKS,
        "main_process_port": port,
    }
    (folder / "accelerate.json").write_text(json.dumps(config))
    return ["accelerate.commands.launch", "--config_file", folder / "accelerate.json"]


COMMANDS = {"deepspeed": _deepspeed, "torchrun": _torchrun, "accelerate": _accelerate}


def launch_all(root):
    """Returns the exit code of each launch, by its log. As many run at once as there are cores for."""
    with ThreadPoolExecutor(max(_cores() // RANKS, 1)) as pool:
        try:
            launches = {
                log_of(root, launcher, system): pool.submit(_launch, root, launcher, system)
                for system, launcher in JOBS
            }
            return {log: launch.result() for log, launch in launches.items()}
        finally:
            pool.shutdown(cancel_futures=True)  # after Ctrl-C, start no more


def _launch(root, launcher, system):
    log = log_of(root, launcher, system)
    folder = log.with_suffix("")
    folder.mkdir()
    command = [sys.executable, "-m", *COMMANDS[launcher](folder, _free_port()), "--module", SCRIPT]
    with log.open("w") as output:
        process = subprocess.Popen(
            [*command, root, launcher, system], cwd=folder, env=_environment(system), stdout=output, stderr=output
        )
    try:
        return process.wait(TIMEOUT)
    except subprocess.TimeoutExpired:
        _end(process)
        return f"none within {TIMEOUT} s"
    finally:
        end_mark(log).touch()


def _environment(system):
    inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))  # a patched DeepSpeed is first there
    tests, root = Path(__file__).parents[2:4]
    return {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, [*inherited, tests, root])),
        "DS_OVERLAY": "1" if system == "fixed" else "0",
        "DS_ACCELERATOR": "cuda" if CUDA else "cpu",
        "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
        "OMP_NUM_THREADS": "1",
        "HF_HUB_OFFLINE": "1",
        "TORCHDYNAMO_DISABLE": "1",  # no job compiles, yet DeepSpeed would spend seconds on importing the compiler
        # glibc then keeps freed memory, and doesn't fault in new pages for every large tensor.
        "MALLOC_MMAP_MAX_": "0",
        "MALLOC_TRIM_THRESHOLD_": str(2**32),
    }


def _cores():
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def _end(launcher):
    """Has the ranks log where they are stuck. torchrun starts each in a process group of its own."""
    family = [*psutil.Process(launcher.pid).children(recursive=True), launcher]
    for number in (signal.SIGUSR1, signal.SIGKILL):
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        time.sleep(1)
    launcher.wait()
