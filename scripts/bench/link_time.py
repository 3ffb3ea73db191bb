"""How long one step of job W1 keeps the link busy on each model of a machine. It needs no GPU.

A narrow model makes the calls of the full one as rank 0, and each call is priced at its full size. Nothing is timed,
and nothing overlaps. The fixes send every weight, as they do when too many have changed.
"""

import argparse
import dataclasses
import math
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

os.environ.update(CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu", DS_OVERLAY="0")

import deepspeed  # noqa: F401 (once for all the processes, with the fixes not yet in force)
import torch

from .jobs import JOBS
from .links import FACTORS, MACHINES, RANKS_OF_A_NODE, Group, Machine
from .narrow import narrow_trainer
from .network import Call, network

NARROWER = 32  # which also leaves too few weights for ZeRO-2 to look for those that changed
COLUMNS = {
    "ZeRO-2 stock": ("W1", "stock"),
    "ZeRO-2 fixed": ("W1", "overlay"),
    "ZeRO-3 stock": ("W1-stage3", "stock"),
    "ZeRO-3 fixed": ("W1-stage3", "overlay"),
    "FSDP2": ("W1-stage3", "fsdp2"),
}
SIZES = {"nvlink": [2, 8], "pcie": [2, 8], "eth2": [16], "eth4": [32, 128, 1024], "ib8": [16, 64, 256, 1024]}


def calls_of_a_step(job: str, system: str, ranks: int, collectives: str) -> list[Call]:
    trainer = narrow_trainer(JOBS[job], system, NARROWER, ranks, collectives)
    tokens = torch.zeros(1, 4, dtype=torch.int64)
    for _ in range(4):
        calls: list[Call] = []
        network.calls = calls
        trainer.backward(trainer.forward(input_ids=tokens, labels=tokens).loss)
        trainer.step()
    return [call._replace(link_bytes=call.link_bytes * NARROWER**2) if call.is_payload else call for call in calls]


class LinkTimes:
    """The calls of each system that has been run, which serve every machine with that many ranks."""

    def __init__(self) -> None:
        self._calls: dict[tuple[str, str, int, str], list[Call]] = {}

    def milliseconds(self, job: str, system: str, machine: Machine) -> float:
        is_slow = machine.node is not None and machine.node.gigabytes_per_second > 10 * machine.gigabytes_per_second
        collectives = "by_node" if is_slow and system == "overlay" else "flat"  # as "auto" chooses
        # FSDP2 makes the same calls on any number of ranks, but on many it would pad the narrow model's few rows.
        run = job, system, RANKS_OF_A_NODE if system == "fsdp2" else machine.ranks, collectives
        if run not in self._calls:
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
                self._calls[run] = process.submit(calls_of_a_step, *run).result()
        calls = (
            [_on_ranks(call, machine.ranks) for call in self._calls[run]] if system == "fsdp2" else self._calls[run]
        )
        return sum(call.milliseconds(machine) for call in calls)


def _on_ranks(call: Call, ranks: int) -> Call:
    factor = FACTORS["all_gather"]
    link_bytes = call.link_bytes * factor(ranks) / factor(call.group.ranks)
    return call._replace(link_bytes=link_bytes, group=Group(ranks, math.ceil(ranks / RANKS_OF_A_NODE)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--machines", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--ranks", nargs="+", type=int, help="default: a few sizes of each machine")
    parser.add_argument("--hops", nargs="+", type=float, default=[4, 10, 20], metavar="US")
    args, times, rows = parser.parse_args(), LinkTimes(), []
    for name in args.machines:
        for ranks in args.ranks or SIZES[name]:
            for hop in args.hops if MACHINES[name].node else args.hops[:1]:
                machine = dataclasses.replace(MACHINES[name], ranks=ranks, hop_ms=hop / 1000)
                figures = "".join(f"{times.milliseconds(*run, machine):14.0f}" for run in COLUMNS.values())
                rows.append(f"{name:<8}{ranks:6}{f'{hop:g}' if machine.node else '-':>8}{figures}")
    print("\nMilliseconds for which a step keeps the link busy, by the model of each machine")
    print(
        f"{'machine':<8}{'ranks':>6}{'hop, us':>8}" + "".join(f"{column:>14}" for column in COLUMNS), *rows, sep="\n"
    )


if __name__ == "__main__":
    main()
