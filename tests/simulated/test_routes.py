"""The overlay and the patches give the same collectives, kernels, fences and allocations, in the same order."""

import difflib
import itertools
import json

import deepspeed
import pytest
from harness.probes import routes
from harness.processes import overlay_route, python

from scripts.dev.patches.tree import VERSION, checkout

pytestmark = [
    overlay_route,  # it makes its own patched tree, so once is enough
    pytest.mark.skipif(deepspeed.__version__.partition("+")[0] != VERSION, reason=f"the patches are for {VERSION}"),
]


def record(folder, tree=None):
    done = python("-m", routes.__name__, folder, first_on_path=tree)
    assert done.returncode == 0, done.stderr[-4000:]
    ranks = [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(routes.RANKS)]
    assert all(rank["patched"] == (tree is not None) for rank in ranks)
    return [rank["calls"] for rank in ranks]


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    tree = tmp_path_factory.mktemp("tree")
    checkout(tree, installed=True)
    return record(tmp_path_factory.mktemp("overlay")), record(tmp_path_factory.mktemp("patches"), tree)


@pytest.mark.parametrize("case", routes.CASES)
def test_routes_do_the_same(recordings, case):
    for rank, (overlay, patches) in enumerate(zip(*recordings, strict=True)):
        assert any("Stream.wait_" in call for call in overlay[case])
        if overlay[case] != patches[case]:
            lines = difflib.unified_diff(overlay[case], patches[case], "overlay", "patches", lineterm="")
            pytest.fail(f"rank {rank}:\n" + "\n".join(itertools.islice(lines, 40)), pytrace=False)
