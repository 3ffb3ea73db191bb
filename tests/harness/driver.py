"""pytest's side: starts ranks, posts tests to them and collects the outcomes."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from torch.distributed import TCPStore

GRACE_SECONDS = 3  # for the other ranks to report, once one has failed


class Ranks:
    def __init__(self, store, capacity, host=None):
        self.capacity = capacity
        self._store = store
        self._host = host
        self._generation = 0
        self._world_size = None
        self._jobs = 0

    @classmethod
    def local(cls, cpu_only):
        store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        tests = Path(__file__).parents[1]
        path = os.pathsep.join(filter(None, [str(tests), str(tests.parent), os.environ.get("PYTHONPATH")]))
        env = {**os.environ, "PYTHONPATH": path, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port)}
        if cpu_only:
            env.update(DS_ACCELERATOR="cpu", CUDA_VISIBLE_DEVICES="")
        return cls(store, float("inf"), subprocess.Popen([sys.executable, "-m", "harness.host"], env=env))

    @classmethod
    def launched(cls):
        address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        return cls(TCPStore(address, port, is_master=True, wait_for_workers=False), int(os.environ["WORLD_SIZE"]))

    def run(self, world_size, job, timeout):
        """Returns each rank's [outcome, detail]. A rank that gives none in time has failed."""
        posted = json.dumps({**job, "timeout": timeout})  # first: the ranks would wait for a job that was never posted
        if world_size != self._world_size:
            self._restart(world_size)
        self._jobs += 1
        prefix = f"{self._generation}/{self._jobs}"
        self._store.set(f"{prefix}/job", posted)
        outcomes = {}
        deadline = time.monotonic() + timeout
        silence = f"timed out after {timeout} s"
        while len(outcomes) < world_size and time.monotonic() < deadline:
            if self._host is not None and self._host.poll() is not None:
                silence = f"its host exited with code {self._host.returncode}"
                break
            for rank in set(range(world_size)) - set(outcomes):
                for key in (f"{prefix}/outcome/{rank}", f"{self._generation}/died/{rank}"):
                    if rank not in outcomes and self._store.check([key]):
                        outcomes[rank] = json.loads(self._store.get(key))
                        if outcomes[rank][0] == "failed":
                            deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
                            silence = "still running after another rank failed"
            time.sleep(0.01)
        results = [outcomes.get(rank, ["failed", silence]) for rank in range(world_size)]
        if any(outcome == "failed" for outcome, _ in results):
            self._restart(0)  # the ranks may be stuck in a collective
        return results

    def close(self):
        self._restart(None)
        if self._host is not None:
            self._host.wait()

    def _restart(self, world_size):
        self._generation += 1
        self._world_size = world_size
        self._jobs = 0
        self._store.set(f"{self._generation}/world_size", json.dumps(world_size))
