"""The program of each rank of ``scripts.bench.two_nodes``. It runs all the rows, since importing torch is slow."""

import copy
import gc
import hashlib
import importlib
import os
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

os.environ.update(CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu")

import torch
import torch.distributed as dist

from . import systems
from .cpu import DEFAULT_SIZES, FULL_SIZE
from .jobs import Job
from .narrow import _BYTE_CONSTANTS, names_in_the_fixes
from .rivals import RIVALS
from .two_nodes import INTERFACE, limit_link

_SHAPE = {  # 33 MiB in bf16, which is just enough for ZeRO-2 to look for the weights that changed
    "hidden_size": 384,
    "intermediate_size": 1536,
    "num_hidden_layers": 8,
    "num_attention_heads": 6,
    "num_key_value_heads": 1,
    "vocab_size": 512,  # few rows of the embedding are left with no gradient
}
_BATCH = (1, 3)
_UNLIMITED_MEGABITS = 10_000
_WARM_UP_STEPS = 2  # ZeRO-2 times a plain gather in the second
_LOW_RATE, _HIGH_RATE = 1e-5, 1e-3
_ROUNDING = 2**-8  # of bf16, as a share of the first loss
_STOCK = {"reduce_ring": False, "event_release": False, "free_on_delete": False}
_ZERO: dict[str, dict[str, Any]] = {
    "ZeRO-2": {"stage": 2, "overlap_comm": True},
    "ZeRO-3": {"stage": 3, "stage3_max_reuse_distance": 0},
}


class Row(NamedTuple):
    """One way of training the model."""

    system: str
    variant: str
    learning_rate: float = _LOW_RATE


class Result(NamedTuple):
    """What was measured for one row, over all ranks."""

    models_sent: float  # by a node in a step
    seconds: float
    losses: list[float]  # of each step
    changed: float | None  # the share of ZeRO-2's weights that the last step changed
    has_equal_weights: bool


_VARIANTS = ("stock", "flat", "by_node")
_ROWS = [
    Row("ZeRO-3", "auto"),  # first, so that its choice includes making the process groups
    *(Row("ZeRO-3", variant) for variant in _VARIANTS),
    Row("FSDP2", "fsdp2"),
    Row("FSDP2", "fsdp2-kept"),
    *(Row("ZeRO-2", variant, rate) for rate in (_LOW_RATE, _HIGH_RATE) for variant in _VARIANTS),
]


def _scale_the_fixes(scale: float) -> None:
    for file, _, constant in (name.rpartition(".") for name in _BYTE_CONSTANTS):
        constants = names_in_the_fixes(file)
        constants[constant] = int(constants[constant] * scale)


def _record_choices() -> list[str]:
    """The list gets a sentence each time that an engine chooses its collectives."""
    nodes = names_in_the_fixes("common.nodes")
    choose, choices = nodes["_choose"], []

    def timed(setting: str, *arguments: Any) -> Any:
        start = time.perf_counter()
        by_node, reason = choose(setting, *arguments)
        choice, seconds = "by_node" if by_node else "flat", time.perf_counter() - start
        choices.append(f'"{setting}" chose "{choice}" in {seconds:.2f} s, because {reason}.')
        return by_node, reason

    nodes["_choose"] = timed
    return choices


def _job(zero: dict[str, Any]) -> Job:
    return Job(zero, torch.bfloat16, _BATCH, whole_step=True)


def _trainer(row: Row, model: Any, scale: float) -> systems.Trainer:
    systems.LEARNING_RATE = row.learning_rate
    if row.variant in RIVALS:
        return RIVALS[row.variant](_job({}), model, "cpu")
    sizes = {key: int(size * scale) for key, size in DEFAULT_SIZES.items()}
    sizes["stage3_param_persistence_threshold"] = _SHAPE["hidden_size"]  # the norms and biases, as at full size
    block = _STOCK if row.variant == "stock" else {"collectives": row.variant}
    return systems.with_deepspeed(_job(sizes | _ZERO[row.system]), model, block)


def _set_rate(megabits: int) -> None:
    if os.environ["LOCAL_RANK"] == "0":
        limit_link(megabits)
    dist.barrier()


def _bytes_sent() -> int:
    """By this node so far, with the packets' headers. No rank sends anything while the counter is read."""
    dist.barrier()
    counters = dict(line.strip().split(":") for line in Path("/proc/net/dev").read_text().splitlines()[2:])
    dist.barrier()
    return int(counters[INTERFACE].split()[8])


def _mean_of_ranks(values: list[float]) -> list[float]:
    dist.all_reduce(total := torch.tensor(values, dtype=torch.float64))
    return (total / dist.get_world_size()).tolist()


def _weights(model: Any) -> torch.Tensor:
    return torch.cat([param.detach().view(-1) for param in model.parameters()]).view(torch.int16)


def _is_equal_on_all_ranks(weights: torch.Tensor) -> bool:
    digests: list[str | None] = [None] * dist.get_world_size()
    dist.all_gather_object(digests, hashlib.sha256(weights.numpy().tobytes()).hexdigest())
    return len(set(digests)) == 1


def _measure(row: Row, model: Any, scale: float, megabits: int, steps: int) -> Result:
    """A rank repeats its own batch, so that the loss falls and a wrong gradient would show."""
    model_bytes = sum(param.nbytes for param in model.parameters())
    _set_rate(megabits if row.variant == "auto" else _UNLIMITED_MEGABITS)
    trainer = _trainer(row, model, scale)
    tokens = torch.randint(_SHAPE["vocab_size"], _BATCH, generator=torch.Generator().manual_seed(dist.get_rank()))
    sent, seconds, losses, old = [], [], [], None
    for step in range(1, _WARM_UP_STEPS + steps + 1):
        if step <= _WARM_UP_STEPS:
            _set_rate(megabits if step == _WARM_UP_STEPS else _UNLIMITED_MEGABITS)
        if row.system == "ZeRO-2" and step == _WARM_UP_STEPS + steps:
            old = _weights(model)
        before, start = _bytes_sent(), time.perf_counter()
        loss = trainer.forward(input_ids=tokens, labels=tokens).loss
        trainer.backward(loss)
        trainer.step()
        dist.barrier()
        seconds.append(time.perf_counter() - start)
        sent.append((_bytes_sent() - before) / model_bytes)
        losses.append(loss.item())
    trainer.check()
    changed, is_equal = None, True
    if old is not None:
        new = _weights(model)
        changed, is_equal = int((old != new).count_nonzero()) / len(new), _is_equal_on_all_ranks(new)
    trainer.close()
    models_sent, median = (statistics.median(_mean_of_ranks(each[_WARM_UP_STEPS:])) for each in (sent, seconds))
    return Result(models_sent, median, _mean_of_ranks(losses), changed, is_equal)


def _line(row: Row, result: Result) -> str:
    changed = "" if result.changed is None else f"{result.changed:.0%}"
    figures = f"{result.models_sent:13.2f}{result.seconds:9.2f}{changed:>9}{result.losses[-1]:11.4f}"
    return f"{row.system:<8}{row.variant:<12}{row.learning_rate:7.0e}{figures}"


def _checks(results: dict[Row, Result]) -> Iterator[tuple[str, bool]]:
    are_equal = all(result.has_equal_weights for result in results.values())
    yield f"All {dist.get_world_size()} ranks end with equal weights in every ZeRO-2 row", are_equal
    for stock in (row for row in results if row.variant == "stock"):
        expected = results[stock].losses
        gap = max(
            abs(loss - stock_loss)
            for row, result in results.items()
            if row._replace(variant="stock") == stock
            for loss, stock_loss in zip(result.losses, expected, strict=True)
        )
        figures = f"they differ by up to {gap:.1e}, while stock's go from {expected[0]:.3f} to {expected[-1]:.3f}"
        claim = f"{stock.system}'s losses at {stock.learning_rate:.0e} match stock's within rounding ({figures})"
        yield claim, gap <= _ROUNDING * expected[0]


def main() -> None:
    path, megabits, steps = sys.argv[1:]
    dist.init_process_group("gloo")
    importlib.import_module("deepspeed")  # before the fixes, which it imports

    def say(line: str) -> None:
        if dist.get_rank() == 0:
            with Path(path).open("a") as file:
                print(line, file=file)

    model = systems.build_model(_job({}), _SHAPE, "cpu")
    numel = sum(param.numel() for param in model.parameters())
    _scale_the_fixes(scale := numel / FULL_SIZE)
    choices = _record_choices()
    say(f"The model has {2 * numel / 2**20:.1f} MiB. Each figure is the median of {steps} steps.\n")
    say(f"{'system':<20}{'rate':>7}{'models sent':>13}{'step, s':>9}{'changed':>9}{'last loss':>11}")
    results = {}
    gc.freeze()
    for row in _ROWS:
        results[row] = _measure(row, copy.deepcopy(model), scale, int(megabits), int(steps))
        say(_line(row, results[row]))
        gc.collect()
    say(f"\n{choices[0]}")
    checks = dict(_checks(results))
    for claim, holds in checks.items():
        say(f"{claim}: {'yes' if holds else 'NO'}")
    dist.barrier()
    dist.destroy_process_group()
    sys.exit(0 if all(checks.values()) else 1)


if __name__ == "__main__":
    main()
