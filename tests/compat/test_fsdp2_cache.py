"""The state-dict leak of torch 2.4 to 2.7. On later releases the test puts the cache back as it is imported."""

import pytest
from harness.processes import HOOK, ROOT, python

PUT_THE_CACHE_BACK = """
import functools, importlib.machinery, sys
execute = importlib.machinery.SourceFileLoader.exec_module
def exec_module(self, module):
    execute(self, module)
    if module.__name__ == "torch.distributed.checkpoint.state_dict" and not hasattr(module._get_fqns, "cache_clear"):
        module._get_fqns = functools.cache(module._get_fqns)
importlib.machinery.SourceFileLoader.exec_module = exec_module
"""
RUN = f"""
import runpy
try:
    runpy.run_path({str(ROOT / "scripts/bench/fsdp2_leak.py")!r}, run_name="__main__")
finally:
    assert "deepspeed" not in sys.modules
"""


@pytest.mark.parametrize(("switch", "alive"), [("1", 0), ("0", 3)])
def test_deleted_models(switch, alive):
    run = python("-c", PUT_THE_CACHE_BACK + HOOK + RUN, DS_OVERLAY=switch)
    assert f"{alive} of 3" in run.stdout and "Traceback" not in run.stderr, run.stderr
