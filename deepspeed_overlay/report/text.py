"""The report as the terminal shows it. Each function takes one summary for each column."""

import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

Columns = Mapping[str, Mapping[str, Any]]

TIME_ROWS = {
    "elapsed": "Elapsed",
    "compute": "Compute",
    "collective": "Collectives",
    "transfer": "  transfer",
    "waiting": "  waiting for other ranks",
    "overlap": "Collectives under compute",
    "exposed": "Collectives exposed",
    "backward_stalls": "  stalls during backward",
    "final_flush": "  final flush",
    "other_exposed": "  the rest",
}
MEMORY_ROWS = {
    "gathered_weights": "gathered weights",
    "gradient_buffers": "gradient buffers",
    "freed_not_reusable": "freed, not yet reusable",
    "rest": "the rest",
}
_WORTHWHILE = 0.02


def describe_traces(columns: Columns) -> Iterator[str]:
    yield _row("ms per micro-batch, mean of ranks", list(columns))
    yield _row("Ranks", [len(summary["ms_by_rank"]) for summary in columns.values()])
    yield _row("Micro-batches", [summary["micro_batches"] or None for summary in columns.values()])
    for key, label in TIME_ROWS.items():
        if any(key in summary["ms"] for summary in columns.values()):
            yield _row(label, [summary["ms"].get(key) for summary in columns.values()])
    yield from _remarks({name: [*_findings(summary), *summary["notes"]] for name, summary in columns.items()})


def describe_memory(columns: Columns) -> Iterator[str]:
    summaries = list(columns.values())
    unit, scale = memory_unit(max(summary["peak_bytes"] for summary in summaries))
    yield _row(f"Memory, {unit}", list(columns))
    yield _row("Peak", [summary["peak_bytes"] / scale for summary in summaries], 2)
    for key, label in MEMORY_ROWS.items():
        yield _row(f"  {label}", [summary["bytes_at_peak"][key] / scale for summary in summaries], 2)
    yield _row("Most weights gathered at once", [summary["most_gathered_bytes"] / scale for summary in summaries], 2)
    for key in ("median", "longest"):
        lives = [(summary["gathered_life_ms"] or {}).get(key) for summary in summaries]
        yield _row(f"A gathered weight lives, {key} ms", lives)
    yield from _remarks({name: [f"{s['file']}: {note}" for note in s["notes"]] for name, s in columns.items()})


def memory_unit(peak_bytes: float) -> tuple[str, float]:
    return ("GB", 1e9) if peak_bytes >= 1e9 else ("MB", 1e6)


def _findings(summary: Mapping[str, Any]) -> Iterator[str]:
    late, forecast = summary["late_rank"], summary["forecast"]
    gains = forecast and (forecast["reachable_ms"] or forecast["ms"]) < (1 - _WORTHWHILE) * forecast["ms"]
    if late and late["always"]:
        verdict = "The fixes can't remove that part." if gains else "The fixes won't help with that."
        yield (
            f"The late rank is always the same one: rank {late['rank']} causes {late['share_of_waiting']:.0%} of the "
            f"waiting. {verdict} Balance that rank's work, or check its hardware."
        )
    elif late:
        yield f"The late rank changes: rank {late['rank']} causes the most waiting, {late['share_of_waiting']:.0%}."
    if forecast:
        per, now, then = forecast["per"], forecast["ms"], forecast["reachable_ms"]
        if gains:
            change = f"from {now:,.0f} to {then:,.0f} ms ({now / then:.2f}x)"
            yield f"Forecast: with the fixes and overlap_comm, a {per} could go {change}."
        elif then is None:
            yield f"Forecast: a {per} takes {now:,.0f} ms."
        else:
            yield f"Forecast: a {per} takes {now:,.0f} ms, and the fixes would gain under {_WORTHWHILE:.0%} on that."
        if budget := forecast.get("with_budget"):
            size, ms = budget["bytes"] / 1e9, budget["ms"]
            gain = f"{ms:,.0f} ms ({now / ms:.2f}x)"
            yield f"With a memory_budget of {size:.3g} GB it could take {gain}."


def _remarks(by_column: Mapping[str, list[str]]) -> Iterator[str]:
    for name, remarks in by_column.items():
        for remark in remarks:
            yield "\n" + textwrap.fill(
                f"[{name}] {remark}" if len(by_column) > 1 else remark, 100, break_on_hyphens=False
            )


def _row(label: str, values: list[Any], digits: int = 1) -> str:
    cells = (
        "-" if value is None else f"{value:,.{digits}f}" if isinstance(value, float) else value for value in values
    )
    return f"{label:<36}" + "".join(f"{cell:>14}" for cell in cells)
