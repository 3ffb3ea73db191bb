"""Runs ``ds_overlay report`` on arguments that ``cli`` has parsed."""

import json
from collections.abc import Sequence
from pathlib import Path

from ..fixes.common.settings import parse_size_or_share
from .errors import ReportError
from .files import Kind, find_recordings
from .forecast import USUAL_BUDGET
from .memory_summary import summarize_snapshots
from .text import describe_memory, describe_traces
from .trace_summary import summarize_traces


def report(
    paths: Sequence[Path], baseline: Sequence[Path], picture: Path | None, as_json: bool, budget: str | None = None
) -> None:
    try:
        allowed = None if budget is None else parse_size_or_share(budget)
    except ValueError as error:
        raise ReportError(f"--memory-budget {error}") from error
    if picture and (picture.suffix.lower() not in (".png", ".svg", ".pdf") or not picture.parent.is_dir()):
        raise ReportError(f"--plot takes a .png, .svg or .pdf file in a folder that exists, not {picture}")
    found = {name: find_recordings(given) for name, given in (("baseline", baseline), ("run", paths)) if given}
    if baseline and not any(all(files[kind] for files in found.values()) for kind in Kind):
        raise ReportError("--baseline needs the same kind of recording as the run: traces, or snapshots")
    timelines = {
        name: summarize_traces(files[Kind.TRACE], USUAL_BUDGET if allowed is None else allowed)
        for name, files in found.items()
        if files[Kind.TRACE]
    }
    memories = {
        name: summarize_snapshots(files[Kind.SNAPSHOT]) for name, files in found.items() if files[Kind.SNAPSHOT]
    }
    times = {name: run.summary for name, run in timelines.items()}
    for summary in times.values() if budget else ():
        if "with_budget" not in (summary["forecast"] or {}):
            summary["notes"].append(
                "--memory-budget needs traces from DS_OVERLAY_RECORD, of a job that has something to keep."
            )
    peaks = {name: run.summary for name, run in memories.items()}
    if as_json:
        print(json.dumps({name: {"time": times.get(name), "memory": peaks.get(name)} for name in found}, indent=1))
    else:
        sections = [
            describe(columns) for describe, columns in ((describe_traces, times), (describe_memory, peaks)) if columns
        ]
        print("\n\n".join("\n".join(lines) for lines in sections))
    if picture:
        from .plot import draw  # matplotlib takes a second to import

        draw(picture, timelines, memories)
