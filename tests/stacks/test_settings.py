"""The `zero_overlay` block reaches the engine from every kind of config."""

import pytest
from harness.stacks.settings_workflow import SOURCES

BUDGETS = {"numbers": [500_000_000, 500_000_000], "strings": [500_000_000, 512_000_000]}


def outcomes(runs, source, block):
    return [record[source][block] for record in runs.records("fixed", "settings", 3)]


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("block", BUDGETS)
def test_sizes(runs, source, block):
    for outcome in outcomes(runs, source, block):
        assert outcome == {"budgets": BUDGETS[block], "hooked": True}


@pytest.mark.parametrize("source", ["dict", "json", "hjson"])
def test_auto(runs, source):
    for outcome in outcomes(runs, source, "auto"):
        assert outcome == {"budgets": [None, None], "hooked": True}


@pytest.mark.parametrize("source", SOURCES)
def test_misspelt_key_gets_a_suggestion(runs, source):
    for outcome in outcomes(runs, source, "misspelt"):
        assert "zero_overlay.prefetch_buget" in outcome["error"]
        assert 'Did you mean "prefetch_budget"?' in outcome["error"]


def test_auto_through_the_trainer(runs):
    """accelerate would refuse an "auto" that it can't fill in itself."""
    for outcome in outcomes(runs, "trainer", "auto"):
        assert outcome == {"budgets": [None, None], "hooked": True}
