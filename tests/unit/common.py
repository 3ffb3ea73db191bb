"""Stands in for DeepSpeed's `tests/unit/common.py`, so that the tests which the patches carry also run here."""

from harness import DistributedTest, subject  # noqa: F401 (puts the fixes in force where no .pth file did)
