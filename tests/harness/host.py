"""Forks the ranks that the driver asks for, and kills the ones before them."""

import json
import multiprocessing
import os
import signal
import sys
import time

from .imports import quick_imports

with quick_imports():
    import torch.distributed

    from . import rank as rank_process

    rank_process.import_ahead()


def host(own_rank=None):
    """Serve `own_rank`, or every rank, until the driver closes or goes away."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    store = rank_process.connect()
    generation = 0
    children = {}
    try:
        while True:
            if store.check([f"{generation + 1}/world_size"]):
                generation += 1
                _kill(children)
                world_size = json.loads(store.get(f"{generation}/world_size"))
                if world_size is None:
                    return
                for rank in range(world_size):
                    if own_rank in (None, rank):
                        children[rank] = _fork(generation, rank, world_size, own_rank is not None)
            for rank, child in list(children.items()):
                if child.exitcode is not None:
                    store.set(f"{generation}/died/{rank}", json.dumps(["failed", f"exited with {child.exitcode}"]))
                    del children[rank]
            time.sleep(0.03)
    except torch.distributed.DistError:
        return  # the driver has gone
    finally:
        _kill(children)


def start_method():
    return "spawn" if torch.cuda.is_initialized() else "fork"  # importing an older DeepSpeed initialises CUDA


def _fork(generation, rank, world_size, launched):
    local_rank = int(os.environ["LOCAL_RANK"]) if launched else rank
    child = multiprocessing.get_context(start_method()).Process(
        target=rank_process.serve, args=(generation, rank, local_rank, world_size)
    )
    child.start()
    return child


def _kill(children):
    for child in children.values():
        child.kill()
    for child in children.values():
        child.join()
    children.clear()


if __name__ == "__main__":
    host()
