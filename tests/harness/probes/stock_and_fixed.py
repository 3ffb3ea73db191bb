"""Run as a script, under DS_OVERLAY=0, with a folder: trains on untouched DeepSpeed and with the fixes, on two ranks.

DeepSpeed is imported once, and each rank of each phase is a fork of that process. It leaves its results in the folder.
"""

import multiprocessing
import os
import sys
from pathlib import Path

import pytest

from ..imports import quick_imports

with quick_imports():
    import setuptools  # noqa: F401 (in place of its .pth file: older releases need distutils)
    import torch
    from deepspeed.runtime.zero import GatheredParameters

    import deepspeed_overlay

    from .. import rank as rank_process
    from .. import repair_cases
    from ..training import batches, engine_for, fixes_of, forward_backward, local_weights, make_config, train
    from ..variants import ALL, BF16, UNEVEN

CASES = {
    "no_overlap": {"zero": {"overlap_comm": False, "round_robin_gradients": True}, "gradient_clipping": 0},
    "bf16_clipped": {**BF16, "gradient_clipping": 0.1},
    "no_accumulation": {**BF16, "gradient_accumulation_steps": 1},
}


def steps(engine, data):
    for batch in data:
        forward_backward(engine, batch)
        engine.step()


def full_weights(stage):
    with engine_for(make_config(stage, **CASES["no_overlap"]), UNEVEN) as engine:
        steps(engine, batches(4))
        with GatheredParameters(params := list(engine.module.parameters())):
            return [param.detach().clone() for param in params]


def around_a_checkpoint(stage, folder, resumes):
    with engine_for(make_config(stage, **CASES["no_accumulation"]), UNEVEN) as engine:
        data = batches(4, torch.bfloat16)
        if resumes:
            assert engine.load_checkpoint(folder)[0]
        else:
            steps(engine, data[:2])
            engine.save_checkpoint(folder)
        steps(engine, data[2:])
        return bool(fixes_of(engine)), local_weights(engine)


def outcomes_of_repair_cases(folder):
    """Of those that stock should get wrong: what each raises, or None."""
    for name, case in repair_cases.CASES.items():
        if case.is_wrong_on_stock:
            try:
                case.run(folder / name)
                yield ("fault", name), None
            except (Exception, pytest.fail.Exception) as error:
                yield ("fault", name), repr(error)


def run(folder, system, trains, resumes_from, rank):
    if system == "fixed":
        del os.environ["DS_OVERLAY"]
        deepspeed_overlay.enable()
    phase = f"{system}-{trains}"
    rank_process.join(torch.distributed.FileStore(str(folder / phase), 2), rank, rank, 2)
    results = {}
    for stage in ALL:
        if trains:
            for case, changes in CASES.items():
                config = make_config(stage, **changes)
                results[system, case, stage] = train(config, UNEVEN, expect_fix=system == "fixed")._asdict()
            results[system, "full_weights", stage] = full_weights(stage)
            results[system, "saved", stage] = around_a_checkpoint(stage, folder / f"{system}{stage}", False)
        if resumes_from:
            results[system, "resumed", stage] = around_a_checkpoint(stage, folder / f"{resumes_from}{stage}", True)
    if system == "stock" and trains:
        results.update(outcomes_of_repair_cases(folder))
    torch.save(results, folder / f"{phase}.rank{rank}")
    torch.distributed.barrier()


if __name__ == "__main__":
    rank_process.import_ahead()
    for phase in (("stock", True, None), ("fixed", True, "stock"), ("stock", False, "fixed")):
        context = multiprocessing.get_context("fork")
        ranks = [context.Process(target=run, args=(Path(sys.argv[1]), *phase, rank), daemon=True) for rank in (0, 1)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join(120)
            if process.exitcode != 0:
                sys.exit(f"{phase} failed")
