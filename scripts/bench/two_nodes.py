"""Counts the bytes that leave a node, and times a step, on two nodes of four CPU ranks with nothing emulated.

The nodes are network namespaces with host names of their own. A veth pair joins them, and tbf limits its rate in each
direction. One torchrun in each node starts the ranks, which use gloo. It needs root. To save time, the limit is
lifted for an engine's first step, and while it is built unless it times the links.

The model is about 440 times smaller than the 7B one. DeepSpeed's size settings and the fixes' bucket sizes are scaled
down with it, so that as large a part of ZeRO-2's gradients can wait to be exchanged in both directions at once.
"""

import argparse
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

_ROOT = Path(__file__).parents[2]
INTERFACE = "two-nodes"
_NETWORK = "192.0.2.0/24"
_ADDRESSES = ("192.0.2.1", "192.0.2.2")  # they exist only inside the namespaces
_RANKS_IN_A_NODE = 4
_LOG_LINES = 400  # of each node, which are shown if the job fails. The tracebacks come before a long summary.


def _run(command: str) -> str:
    done = subprocess.run(command.split(), capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"`{command}` failed: {done.stderr.strip()}")
    return done.stdout


def limit_link(megabits: int) -> None:
    """Call inside a node. The queue is long enough to drop nothing, since a packet sent again would count twice."""
    _run(f"tc qdisc replace dev {INTERFACE} root tbf rate {megabits}mbit burst 128kb limit 64mb")


def _remove(node: str) -> None:
    """torchrun gives each rank its own process group, so the ranks are found by their namespace."""
    while pids := _run(f"ip netns pids {node}").split():
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)
        time.sleep(0.1)
    _run(f"ip netns delete {node}")


@contextlib.contextmanager
def _two_nodes() -> Iterator[list[str]]:
    """Yields the names of the namespaces. The link exists only inside them, and goes when they do."""
    job = uuid.uuid4().hex[:8]
    nodes = [f"two-nodes-{job}-{number}" for number in range(2)]
    with contextlib.ExitStack() as cleanup:
        for node in nodes:
            _run(f"ip netns add {node}")
            cleanup.callback(_remove, node)
        _run(f"ip -n {nodes[0]} link add name {INTERFACE} type veth peer name {INTERFACE} netns {nodes[1]}")
        for node, address in zip(nodes, _ADDRESSES, strict=True):
            _run(f"ip -n {node} address add {address}/24 dev {INTERFACE}")
            for interface in ("lo", INTERFACE):
                _run(f"ip -n {node} link set dev {interface} up")
            # Every kernel has Reno. With the host's default, which may pace its packets, hosts would differ.
            _run(f"ip -n {node} route replace {_NETWORK} dev {INTERFACE} congctl reno")
        yield nodes


def _launch(node: str, number: int, arguments: list[str], log: Path) -> subprocess.Popen[bytes]:
    enter = ["ip", "netns", "exec", node, "unshare", "--uts", "sh", "-c", 'hostname "$0" && exec "$@"', node]
    torchrun = f"--nnodes 2 --nproc-per-node {_RANKS_IN_A_NODE} --node-rank {number} --master-addr {_ADDRESSES[0]}"
    program = [sys.executable, "-m", "torch.distributed.run", *torchrun.split(), "-m", "scripts.bench.two_nodes_rank"]
    variables = {"GLOO_SOCKET_IFNAME": INTERFACE, "OMP_NUM_THREADS": "1", "DS_OVERLAY": "1", "PYTHONUNBUFFERED": "1"}
    with log.open("wb") as output:
        return subprocess.Popen(
            [*enter, *program, *arguments], cwd=_ROOT, env=os.environ | variables, stdout=output, stderr=output
        )


def _follow(launchers: list[subprocess.Popen[bytes]], results: Path, seconds: float) -> str | None:
    """Prints the results as rank 0 writes them, until the job ends. Returns what went wrong, if anything did."""
    deadline = time.monotonic() + seconds
    with results.open() as lines:
        while time.monotonic() < deadline:
            statuses = [launcher.poll() for launcher in launchers]
            print(lines.read(), end="", flush=True)
            if any(statuses):
                return "The job failed."
            if None not in statuses:
                return None
            time.sleep(0.5)
    return f"The job didn't end within {seconds:g} seconds."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabits", type=int, default=160, help="the link's rate in each direction, per second")
    parser.add_argument("--steps", type=int, default=3, help="to take the median of, after two that warm up")
    parser.add_argument("--timeout", type=float, default=900, help="in seconds")
    options = parser.parse_args()
    if min(options.megabits, options.steps) < 1:
        parser.error("--megabits and --steps must be at least 1")
    if os.geteuid() != 0:
        sys.exit("This benchmark needs root, to make network namespaces and to limit the link between them.")
    if missing := [program for program in ("ip", "tc", "unshare", "hostname") if not shutil.which(program)]:
        sys.exit(f"This benchmark needs programs that aren't installed: {', '.join(missing)}.")
    for ending in (signal.SIGTERM, signal.SIGHUP):  # they would otherwise skip the cleanup
        signal.signal(ending, lambda number, _: sys.exit(128 + number))

    with tempfile.TemporaryDirectory() as folder, _two_nodes() as nodes:
        print(f"Two nodes of {_RANKS_IN_A_NODE} ranks, joined at {options.megabits} Mbit/s each way", flush=True)
        results, logs = Path(folder, "results"), [Path(folder, node) for node in nodes]
        results.touch()
        arguments = [str(results), str(options.megabits), str(options.steps)]
        launchers = [_launch(node, number, arguments, logs[number]) for number, node in enumerate(nodes)]
        if failure := _follow(launchers, results, options.timeout):
            for log in logs:
                last_lines = log.read_text(errors="replace").splitlines()[-_LOG_LINES:]
                print(f"\nThe log of {log.name} ends:", *last_lines, sep="\n", file=sys.stderr)
            sys.exit(failure)


if __name__ == "__main__":
    main()
