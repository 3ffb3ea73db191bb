"""A rank's side of ``ds_overlay compare -- COMMAND``: measures some steps, hands in the results, and ends."""

import contextlib
import json
import os
import signal
import socket
import sys
import time
import uuid
from pathlib import Path
from typing import Any, NoReturn

import torch

from ..fixes.common.settings import BLOCK, BUDGET_VARIABLE, switched_off
from . import file_guard
from .meter import Meter
from .steps import Observer, wrap

_PEERS_SECONDS = 1.0  # for them to finish the last collective
_PATIENCE_SECONDS = 60.0


class Trial(Observer):
    """One run of the comparison, as one rank sees it."""

    def __init__(self, folder: Path, steps: int, warm_up: int) -> None:
        self._folder = folder
        self._steps, self._warm_up = steps, warm_up
        self._meter: Meter | None = None
        self._has_begun = False
        self._made = self._skipped = 0

    def engine_is_ready(self, engine: Any) -> None:
        _skip_saves(engine)
        if not self._has_begun:
            self._meter = Meter(torch.device(engine.device), self._warm_up)
            self._hand_in("progress", 0)

    def backward_begins(self, loss: Any, unscaled: Any, is_divided: bool) -> None:
        if self._meter is not None and isinstance(loss, torch.Tensor):
            self._has_begun = True
            self._meter.add_loss(loss, unscaled, is_divided)

    def step_begins(self, engine: Any) -> None:
        assert self._meter is not None
        self._meter.begin_update(engine)

    def step_ends(self, engine: Any, overflowed: bool) -> None:
        assert self._meter is not None
        self._has_begun = True
        self._meter.end_step()
        self._made, self._skipped = self._made + 1, self._skipped + overflowed
        self._hand_in("progress", self._made)
        if self._made == self._steps:
            self._finish(engine, {**self._meter.results(engine), "skipped_steps": self._skipped})

    def _finish(self, engine: Any, results: dict[str, Any]) -> NoReturn:
        """None of the script's code runs after this. It would save a model that has barely begun to train."""
        with contextlib.suppress(ValueError):  # only the main thread may
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        sys.stdout.flush()
        sys.stderr.flush()
        ranks: list[Any] = [None] * torch.distributed.get_world_size()
        own = {"results": results, "card": _card(torch.device(engine.device)), "is_stock": switched_off()}
        torch.distributed.all_gather_object(ranks, {**own, "budget": os.environ.get(BUDGET_VARIABLE)})
        for _ in range(2):  # compare can't reach other nodes, and one rank's folder may hold another's files
            file_guard.remove(set(file_guard.created_here))
            torch.distributed.barrier()
        self._hand_in("results", {"config": _config(engine), "ranks": ranks})
        time.sleep(_PEERS_SECONDS)
        # The results go once the launcher has been stopped. Until then it would go on with its next command.
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while (self._folder / "results").exists() and time.monotonic() < deadline:
            time.sleep(0.1)
        os._exit(0)

    def _hand_in(self, name: str, value: object) -> None:
        """Only the ranks on one node need have the folder."""
        if os.environ.get("LOCAL_RANK", "0") == "0" and self._folder.is_dir():
            draft = self._folder / f"draft-{uuid.uuid4()}"
            draft.write_text(json.dumps(value))
            draft.replace(self._folder / name)


def _skip_saves(engine: Any) -> None:
    """A save that is skipped removes no older checkpoint either."""
    for name in ("save_checkpoint", "save_16bit_model"):
        wrap(type(engine), name, _make_only_the_folder)
    if trainer := sys.modules.get("transformers.trainer"):
        wrap(trainer.Trainer, "_save_checkpoint", lambda *_, **__: None)
    if accelerate := sys.modules.get("accelerate.accelerator"):
        wrap(accelerate.Accelerator, "save_state", lambda *_, **__: None)


def _make_only_the_folder(stock: object, engine: object, save_dir: str, *_: Any, **__: Any) -> bool:
    """The script may go on to write files of its own there."""
    os.makedirs(save_dir, exist_ok=True)
    return True


def _card(device: torch.device) -> tuple[str, str] | None:
    """Its name, and what tells it from the others."""
    if device.type != "cuda":
        return None
    properties = torch.cuda.get_device_properties(device)
    return properties.name, f"{socket.gethostname()} {getattr(properties, 'uuid', device.index)}"


def _config(engine: Any) -> dict[str, Any]:
    """What the comparison goes by, as DeepSpeed has understood it."""
    given = engine._config._param_dict
    return {
        **({BLOCK: given[BLOCK]} if BLOCK in given else {}),
        "zero_optimization": {"stage": int(engine.zero_optimization_stage())},
        "fp16": {"enabled": bool(engine.fp16_enabled())},
        "bf16": {"enabled": bool(engine.bfloat16_enabled())},
        "torch_autocast": {"enabled": bool((given.get("torch_autocast") or {}).get("enabled"))},
        "communication_data_type": given.get("communication_data_type"),
        "gradient_accumulation_steps": engine.gradient_accumulation_steps(),
        "train_micro_batch_size_per_gpu": engine.train_micro_batch_size_per_gpu(),
    }
