"""A worker for torchrun. The first attempt fails, and the second has other terms and a slow rank 1."""

import json
import os
import sys
import time
from pathlib import Path

import torch

from harness.subject import mechanism
from scripts.bench.rank_check import check

agreement = mechanism("common.rank_check")
restarts, rank = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), int(os.environ["RANK"])

# gloo would race to read the addresses of the first attempt, so it gets keys of its own.
store, _, size = next(torch.distributed.rendezvous("env://"))
apart = torch.distributed.PrefixStore(str(restarts), store)
torch.distributed.init_process_group("gloo", store=apart, rank=rank, world_size=size)
torch.distributed.distributed_c10d._get_default_store = lambda: store

outcome = {"keys_survived": store.add(f"attempts/{rank}", 1) == 2, "error": None}
agreement.sign_in()
torch.distributed.barrier()
time.sleep(rank * restarts)
try:
    check(agreement, 1 + restarts)
except RuntimeError as error:
    outcome["error"] = str(error)
Path(sys.argv[1], f"{rank}.json").write_text(json.dumps(outcome))
torch.distributed.barrier()
torch.distributed.destroy_process_group()
sys.exit(restarts == 0)
