"""What must hold of any run."""

import math


def expected_fixes(system, stage):
    if system == "stock":
        return []
    if stage == 3:
        return ["reducer", "module_hooks"]
    return ["reducer"]


def training_records(runs, system, workflow, stage):
    """The records of a run that had the right fixes and kept moments, less the list of those fixes."""
    records = runs.records(system, workflow, stage)
    for record in records:
        assert record.pop("fixes") == expected_fixes(system, stage)
        assert all(map(math.isfinite, record["losses"])) and len(set(record["losses"])) > 1
        assert record["evaluations"] and record["weights"]
        assert any("exp_avg_sq" in state for state in record["optimizer"])
    return records
