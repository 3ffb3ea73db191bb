"""Runs a test method on several ranks.

pytest runs once, in the driver. It posts each test to a store, from which the ranks take it. A host is a process that
has imported everything, and forks fresh ranks when the world size changes or a test has broken the old ones. Under
pytest one local host forks every rank; under the `deepspeed` launcher each launched process hosts its own.
"""


class DistributedTest:
    """Base of test classes whose methods run on every rank. Their arguments must be JSON values or `tmp_path`."""

    world_size = 2  # or a list, to run each test once per size
    device = "any"  # "cuda" skips without a GPU, and "cpu" ignores one
    timeout = 240  # seconds
