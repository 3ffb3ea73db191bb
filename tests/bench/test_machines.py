"""The model of a machine is near what nccl-tests has measured on one."""

import csv
import statistics

from harness.processes import ROOT

from scripts.bench.links import FACTORS, MACHINES, Group, Link


def errors_of(link):
    lines = (ROOT / "tests/data/nccl_tests.csv").read_text().splitlines()
    for row in csv.DictReader(line for line in lines if not line.startswith("#")):
        group = Group(int(row["ranks"]), int(row["nodes"]))
        link_bytes = FACTORS[row["collective"]](group.ranks) * int(row["bytes"])
        ms = link.milliseconds(link_bytes, group, row["collective"] == "all_reduce")
        yield abs(1000 * ms / float(row["microseconds"]) - 1)


def test_the_error_of_the_model():
    errors = list(errors_of(MACHINES["ib8"]))
    assert len(errors) == 54 and statistics.median(errors) < 0.10 and statistics.quantiles(errors, n=10)[-1] < 0.18


def test_a_flat_link_is_much_further_off():
    assert statistics.median(errors_of(Link(345))) > 0.35
