import json

import pytest
from harness.constructed import stalled

from deepspeed_overlay.cli import main


@pytest.fixture
def report(capsys):
    """Runs the command, which must succeed, and returns what it printed."""

    def run(*arguments):
        code, (out, err) = main(["report", *map(str, arguments)]), capsys.readouterr()
        assert (code, err) == (0, "")
        return json.loads(out)["run"] if "--json" in arguments else " ".join(out.split())

    return run


@pytest.fixture
def refusal(capsys):
    """Runs the command, which must fail with one line, and returns that line."""

    def run(*arguments):
        code, (_, err) = main(["report", *map(str, arguments)]), capsys.readouterr()
        assert (code, err.count("\n")) == (1, 1)
        return err

    return run


@pytest.fixture
def trace(tmp_path):
    return stalled().write(tmp_path / "trace.json")
