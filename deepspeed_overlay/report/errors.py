"""What the report says when it can't use a file."""

HOW_TO_TRACE = (
    "To record a trace, train on a GPU with DS_OVERLAY_RECORD=FOLDER. Or run a few steps inside "
    "`with torch.profiler.profile() as profile:`, then call "
    '`profile.export_chrome_trace(f"rank{rank}.json.gz")`.'
)
HOW_TO_SNAPSHOT = (
    'To record a snapshot, call `torch.cuda.memory._record_memory_history(context="alloc")` before you build the '
    'model, run a few steps, then call `torch.cuda.memory._dump_snapshot("memory.pickle")`.'
)


class ReportError(Exception):
    """Its message is for the user."""
