"""The matrix reports what the tests found, and the page lists every release that the overlay calls tested."""

import re

import pytest

from deepspeed_overlay.activation import SUPPORTED_VERSIONS
from deepspeed_overlay.compat.repairs import REPAIRS
from scripts.dev.matrix import COLUMNS, FAILED, PAGE, rows_of, verdicts, with_rows

JUNIT = """<testsuite>
<testcase classname="test_against_stock" name="test_parity[a-stage1]"/>
<testcase classname="test_against_stock" name="test_parity[a-stage2]">
    <properties><property name="reference" value="Plain torch"/></properties>
</testcase>
<testcase classname="test_against_stock" name="test_parity[a-stage3]"/>
<testcase classname="test_against_stock" name="test_parity[b-stage3]"><failure/></testcase>
<testcase classname="test_repairs.TestRepairs" name="test_as_plain_torch[a]"/>
<testcase classname="test_against_stock" name="test_checkpoint[stage1]"><error/></testcase>
<testcase classname="test_fences.TestFences" name="test_a"><skipped/></testcase>
<testcase classname="test_memory.TestRing" name="test_a"/>
<testcase classname="test_memory.TestRing" name="test_b"><skipped/></testcase>
</testsuite>"""


def test_a_column_passes_only_if_its_tests_ran_and_passed():
    assert verdicts(JUNIT) == ["Pass", "Plain torch", FAILED, FAILED, "Pass", FAILED, FAILED, "Pass", FAILED]


def test_a_run_changes_only_its_own_rows():
    page, cells = PAGE.read_text(), ["new"] * len(COLUMNS)
    changed = dict.fromkeys(["0.16.4", "0.16.5", "0.100.0"], cells)
    after = with_rows(page, changed)
    assert rows_of(after) == rows_of(page) | changed and "| 0.16.5, 0.16.4 | new |" in after
    assert with_rows(page, {}) == page
    with pytest.raises(ValueError, match="no table"):
        with_rows("# Compatibility\n", {})


def test_every_tested_release_has_passed():
    rows = rows_of(PAGE.read_text())
    assert [release for release in reversed(rows) if FAILED not in rows[release]] == list(SUPPORTED_VERSIONS)


def test_the_table_of_faults_has_every_repair():
    rows = [line.split("|") for line in PAGE.read_text().splitlines() if re.search(r"\| (Mend|Stop)", line)]
    actions = {name: row[3].split()[0] for row in rows for name in re.findall(r"`(\w+)`", row[4])}
    assert {name: action.startswith("Stop") for name, action in actions.items()} == {
        name: repair.stops_the_job for name, repair in REPAIRS.items()
    }
