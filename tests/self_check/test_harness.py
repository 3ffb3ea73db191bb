"""The harness itself: a hung rank fails its test, and the next test gets fresh ranks."""

import time

import torch.distributed
from harness.driver import Ranks


class OnTheRanks:
    def meet(self):
        torch.distributed.barrier()

    def hang_on_rank_1(self):
        if torch.distributed.get_rank() == 1:
            time.sleep(600)


def test_hung_rank_fails_on_its_timeout():
    ranks = Ranks.local(cpu_only=True)

    def run(method, timeout):
        job = {"module": __name__, "class": "OnTheRanks", "method": method, "arguments": {}}
        return ranks.run(2, job | {"without_fence": None, "without_agreement": None}, timeout)

    try:
        assert run("meet", 240) == [["passed", ""]] * 2
        assert run("hang_on_rank_1", 2) == [["passed", ""], ["failed", "timed out after 2 s"]]
        assert run("meet", 240) == [["passed", ""]] * 2
    finally:
        ranks.close()
