"""Draws step time against the memory budget, from the rows of ``scripts.bench.steps --budgets ... --json``."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=Path, help="of one job and link, with the fixes and maybe on stock")
    parser.add_argument("picture", type=Path)
    args = parser.parse_args()
    every = json.loads(args.rows.read_bytes())
    rows = [row for row in every if row["system"] != "stock"]
    if len({(row["job"], row["link"]) for row in every}) != 1 or len({row["system"] for row in rows}) != 1:
        parser.error(f"{args.rows} must hold the rows of one job, link and system, apart from stock's")
    budgets = [row["budget"] or row["peak"] for row in rows]  # with none, the lean peak
    seconds = [row["ms"] / 1000 for row in rows]
    figure = Figure(figsize=(6.4, 3.2), dpi=110, layout="constrained")
    axes = figure.subplots()
    axes.plot(budgets, seconds, marker="o", color="#0072b2")
    for row, point in zip(rows, zip(budgets, seconds, strict=True), strict=True):
        label = f"peak {row['peak']:.1f}" if row["budget"] else "no budget"
        axes.annotate(label, point, xytext=(0, 8), textcoords="offset points", ha="center", fontsize=8)
    for row in (row for row in every if row["system"] == "stock"):
        axes.axhline(row["ms"] / 1000, color="#666666", linestyle="--")
        axes.annotate("stock", (budgets[-1], row["ms"] / 1000), xytext=(0, 4), textcoords="offset points", fontsize=8)
    where = "one GPU, with nothing emulated" if rows[0]["ranks"] == 1 else f"{rows[0]['link']}, with emulated peers"
    axes.set(title=f"Job {rows[0]['job']} on {where}", xlabel="memory_budget, GB", ylabel="whole step, s")
    axes.set_ylim(0, 1.15 * max(row["ms"] for row in every) / 1000)
    axes.margins(x=0.08)
    figure.savefig(args.picture)


if __name__ == "__main__":
    main()
