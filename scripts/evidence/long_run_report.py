"""Compares the records of the two long runs, and draws them."""

import json
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .launch import SYSTEMS

Rows = list[dict[str, Any]]

_PARTS = ("killed", "resumed")
_RESULTS = {"loss": "training losses", "grad_norm": "gradient norms", "eval_loss": "evaluation losses"}
_RESOURCES = {
    "memory": ("Resident memory, MB", 1e6),
    "device_memory": ("Reserved GPU memory, MB", 1e6),
    "threads": ("Threads", 1),
    "descriptors": ("File descriptors", 1),
}
_STYLES: dict[str, dict[str, Any]] = {
    "stock": {"color": "#e69f00", "linewidth": 3},
    "fixed": {"color": "#0072b2", "linewidth": 1.1},
}


@dataclass
class Run:
    """What one system's ranks recorded, before the kill and after the resume."""

    parts: dict[str, list[Rows]]  # with the rows of each rank
    weights: dict[str, str]  # with the digest of each

    @classmethod
    def read(cls, folder: Path, ranks: int) -> "Run":
        parts = {part: [_rows(folder / f"{part}-{rank}.jsonl") for rank in range(ranks)] for part in _PARTS}
        return cls(parts, json.loads((folder / "weights-0.json").read_text()))

    def values(self, name: str, parts: tuple[str, ...] = _PARTS) -> dict[int, float]:
        """Gives a logged result by step. A step that ran twice has its later value."""
        return {row["step"]: row[name] for part in parts for row in self.parts[part][0] if name in row}

    def usage(self, name: str, part: str) -> dict[int, float]:
        """Gives the most of a resource that any rank held, by step."""
        most: dict[int, float] = {}
        for rows in self.parts[part]:
            for row in rows:
                most[row["step"]] = max(most.get(row["step"], 0), row[name] / _RESOURCES[name][1])
        return most


def report(folder: Path) -> bool:
    """Returns whether the runs are equal bit for bit, and each repeated its own losses after the resume."""
    job = json.loads((folder / "job.json").read_text())
    runs = {system: Run.read(folder / system, job["ranks"]) for system in SYSTEMS}
    stock, fixed = runs.values()
    print(f"{job['model']} ran {job['steps']} steps of ZeRO-{job['stage']} on {job['ranks']} ranks: {job['sizes']}")
    checks = [_compare(label, stock.values(name), fixed.values(name)) for name, label in _RESULTS.items()]
    checks.append(_compare("final weight tensors", stock.weights, fixed.weights))
    resources = [name for name in _RESOURCES if any(stock.usage(name, "killed").values())]
    for system, run in runs.items():
        before, after = (run.values("loss", (part,)) for part in _PARTS)
        first, *_, last = run.values("eval_loss").items()
        print(f"\nThe {system} run was killed after step {max(before)}, and resumed from step {min(after) - 1}.")
        print(f"Its evaluation loss was {first[1]:.4f} at step {first[0]}, and {last[1]:.4f} at step {last[0]}.")
        twice = [{step: losses[step] for step in before if step in after} for losses in (before, after)]
        checks.append(_compare("losses of the steps that it ran twice", *twice))
        for name in resources:
            for part in _PARTS:
                print(f"{_RESOURCES[name][0]}, when {part}: {_describe(run.usage(name, part))}")
    _draw(job, runs, resources).savefig(folder / "long-run.png")
    print(f"\nThe picture is {folder / 'long-run.png'}.")
    return all(checks)


def _rows(path: Path) -> Rows:
    *lines, _ = path.read_text().split("\n")  # The kill may have cut the last line short.
    return [json.loads(line) for line in lines]


def _compare(label: str, one: dict[Any, Any], other: dict[Any, Any]) -> bool:
    keys = list(one | other)
    different = [key for key in keys if one.get(key) != other.get(key)]
    first = f" The first that differs is at {different[0]}." if different else ""
    print(f"{len(keys) - len(different)} of {len(keys)} {label} are equal bit for bit.{first}")
    return bool(keys) and not different


def _describe(usage: dict[int, float]) -> str:
    values = list(usage.values())
    quarter = max(1, len(values) // 4)
    second, last = fmean(values[quarter : 2 * quarter]), fmean(values[-quarter:])
    means = f"a mean of {second:.0f} in the second quarter and {last:.0f} in the last"
    return f"from {min(values):.0f} to {max(values):.0f}, with {means}"


def _draw(job: dict[str, Any], runs: dict[str, Run], resources: list[str]) -> Figure:
    figure = Figure(figsize=(9, 5.6), dpi=110, layout="constrained")
    figure.suptitle(f"{job['model']}, ZeRO-{job['stage']}, {job['ranks']} ranks. The dotted line marks the kill.")
    grid = figure.add_gridspec(2)
    upper, lower = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])
    training, evaluation = upper.subplots(1, 2)
    panels = dict(zip(resources, lower.subplots(1, len(resources)), strict=True))
    window = max(1, job["steps"] // 80)
    training.set_title(f"Training loss, mean of {window} steps")
    evaluation.set_title("Evaluation loss")
    for system, run in runs.items():
        losses = run.values("loss")
        means = {step: fmean(losses[step - back] for back in range(window)) for step in losses if step >= window}
        _plot(training, means, system)
        _plot(evaluation, run.values("eval_loss"), system)
        for name, axes in panels.items():
            for part in _PARTS:
                _plot(axes, run.usage(name, part), system)
    for name, axes in panels.items():
        axes.set(title=_RESOURCES[name][0], ylim=(0, 1.15 * axes.get_ylim()[1]))
    training.legend()
    for axes in (training, evaluation, *panels.values()):
        axes.axvline(max(runs["stock"].values("loss", ("killed",))), color="gray", linestyle=":")
        axes.set_xlabel("step")
    return figure


def _plot(axes: Axes, points: dict[int, float], system: str) -> None:
    axes.plot(list(points), list(points.values()), label=system, **_STYLES[system])
