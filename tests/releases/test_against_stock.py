"""The fixes train to the weights of the installed release, in a process where nothing of it was wrapped."""

import pytest
import torch
from harness.models import Stack
from harness.older_releases import is_at_most, stock_drops_micro_batches
from harness.probes.stock_and_fixed import CASES
from harness.processes import overlay_route, python
from harness.repair_cases import CASES as REPAIR_CASES
from harness.training import batches
from harness.variants import ALL, UNEVEN

each_stage = pytest.mark.parametrize("stage", ALL, ids="stage{}".format)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    loads_its_own = {"TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1"} if is_at_most("0.15.4") else {}
    run = python("-m", "harness.probes.stock_and_fixed", folder, DS_OVERLAY="0", **loads_its_own)
    assert run.returncode == 0, run.stderr
    phases = [[torch.load(path) for path in folder.glob(f"*.rank{rank}")] for rank in (0, 1)]
    return [{key: value for results in own for key, value in results.items()} for own in phases]


def plain_torch():
    torch.manual_seed(0)
    model = Stack(**UNEVEN)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
    for step in torch.cat([batches(4, rank=rank).cpu() for rank in (0, 1)], 1).view(2, 16, -1):
        optimizer.zero_grad()
        model(step).backward()
        optimizer.step()
    return [param.detach() for param in model.parameters()]


@each_stage
@pytest.mark.parametrize("case", CASES)
def test_parity(ranks, case, stage, record_property):
    if stage == 2 and case != "no_accumulation" and stock_drops_micro_batches():
        record_property("reference", "Plain torch")
        with pytest.raises(AssertionError):
            torch.testing.assert_close(ranks[0]["stock", "full_weights", stage], plain_torch())
    else:
        for results in ranks:
            assert results["stock", case, stage]["gradients"].any()
            torch.testing.assert_close(results["fixed", case, stage], results["stock", case, stage], rtol=0, atol=0)


@each_stage
def test_parity_with_plain_torch(ranks, stage):
    torch.testing.assert_close(ranks[0]["fixed", "full_weights", stage], plain_torch())


@each_stage
@pytest.mark.parametrize(("saver", "resumer"), [("stock", "fixed"), ("fixed", "stock")])
def test_checkpoint(ranks, saver, resumer, stage):
    for results in ranks:
        (_, unbroken), (has_fix, resumed) = results[saver, "saved", stage], results[resumer, "resumed", stage]
        assert has_fix == (resumer == "fixed")
        torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)


@overlay_route
@pytest.mark.parametrize("name", [name for name, case in REPAIR_CASES.items() if case.is_wrong_on_stock])
def test_wrong_without_the_repair(ranks, name):
    assert any(results["fault", name] for results in ranks)
