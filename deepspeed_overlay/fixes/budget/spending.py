# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Follows one engine's steps, and shares its spare memory among activations, gathered weights and optimizer state.

Note [Memory between steps]
    Optimizer state and frozen weights stay on the device between steps. A script evaluates or generates then, often by
    calling the model and not the engine. Hooks tell of such a pass. The weights then get the room that a pass of its
    size leaves, and the state is handed back. In the other intervals between steps the state stays, and their peak is
    measured as part of the job's.
"""

from typing import Any

import torch

from ..common import torch_private
from ..common.blocks import first_blocks_of
from ..common.engine_log import report
from ..common.memory_budget import MemoryBudget, size_of_batch
from .activations import Activations
from .call_watch import CallWatch
from .policy import Use, share_out
from .savings import OptimizerState, Savings, WeightCache

_STEP_TO_TIME = 5  # by then the blocks have had their trials, and ZeRO-3 has its groups
_STEP_TO_LOG = 7


class Spending:
    """The uses of one engine's budget. An engine that has no use of some kind gives None for it."""

    def __init__(
        self,
        model: torch.nn.Module,
        budget: MemoryBudget,
        activations: Activations,
        cache: WeightCache | None,
        state: OptimizerState | None,
    ) -> None:
        self.budget, self.activations, self._cache, self._state = budget, activations, cache, state
        self._model, self._params = model, list(model.parameters())
        self._savings = Savings(cache, state)
        self._steps = 0
        self._is_in_a_step = self._has_logged = self._engine_calls_the_model = False
        # See Note [Memory between steps]. The blocks are watched for as long as the state may be on the device.
        self._model_watch = None if cache is None else CallWatch([model], self._before_model)
        self._block_watch: CallWatch | None = None
        if state is not None:
            budget.spenders.add(state)
            budget.drop_optimizer_state = self._release_state

    @torch.compiler.disable
    def begin_forward(self, args: Any, kwargs: Any) -> None:
        if torch_private.in_backward():
            return
        self._engine_calls_the_model = True
        self._expect(args, kwargs)
        if torch.is_grad_enabled() and not self._is_in_a_step:
            self._is_in_a_step = True
            if self._steps + 1 == _STEP_TO_TIME and (self._cache or self._state):
                self._savings.start()
        self.activations.begin_forward()

    def begin_backward(self) -> None:
        self.budget.begin_backward()
        self.activations.begin_backward()

    @torch.compiler.disable
    def end_step(self, engine: Any) -> None:
        self._steps += not engine.optimizer.overflow  # such a step has no update to time
        self._is_in_a_step = False
        self._savings.stop()
        if self._cache is None:
            self.budget.end_step()
        self.activations.release()
        if self._state is not None:
            self._keep_state(self._state)
        if not self._has_logged and (self._steps >= _STEP_TO_LOG or (self._steps > 1 and self.budget.shortfall())):
            self._has_logged = True
            report(engine, self.describe())

    def release(self) -> None:
        """Call where the script asks for memory back. What it then takes until the next step doesn't count."""
        self.activations.release()
        self._release_state()
        self._block_watch = None

    def gigabytes_held(self) -> dict[str, float]:
        """In the latest micro-batch."""
        held = {"activations": self.activations.bytes_kept, "weights": self.budget.bytes_for_weights}
        held |= {"optimizer_state": self._state.held_bytes()} if self._state else {}
        return {f"budget_{use}_gb": nbytes / 1e9 for use, nbytes in held.items()}

    def describe(self) -> str:
        budget, activations = self.budget, self.activations
        start = f"memory_budget is {budget.nbytes / 1e9:.3g} GB"
        if shortfall := budget.shortfall():
            return f"{start}, and keeps nothing, since this job needs {shortfall / 1e9:.3g} GB more without it"
        uses = {
            f"the activations of {activations.blocks_kept} of {activations.blocks_run} checkpointed blocks": (
                activations.bytes_kept
            ),
            "gathered weights": budget.bytes_for_weights,
            "optimizer state": budget.bytes_for_optimizer_state,
        }
        spent = " and ".join(f"{nbytes / 1e9:.3g} GB on {use}" for use, nbytes in uses.items() if nbytes)
        return f"{start}, and spends {spent or 'nothing, since it has found nothing to keep that fits'}"

    def _expect(self, args: Any, kwargs: Any) -> None:
        if self._is_in_a_step or self._block_watch is not None:  # Note [Memory between steps]
            self.budget.measure()
        if self._cache is None:
            self.budget.begin_pass()
        trainable = sum([param.requires_grad for param in self._params]) if torch.is_grad_enabled() else 0
        self.budget.expect(size_of_batch((args, kwargs)) | {"weights that need gradients": trainable})
        self._share_out()

    def _share_out(self) -> int:
        """Gives back the optimizer state that is over its share, and returns that share."""
        budget, savings, state = self.budget, self._savings, self._state
        savings.read()
        weight_bytes = budget.bytes_for_weights + self._cache.missing_bytes() if self._cache else 0
        uses = {
            "activations": Use(self.activations.wanted_bytes, savings.activations),
            "weights": Use(weight_bytes, savings.weights_per_byte * weight_bytes),
            "state": Use(state.wanted_bytes() if state and savings.optimizer_state else 0, savings.optimizer_state),
        }
        shares = share_out(budget.room(), uses)
        budget.reserved_for_activations = shares["activations"]
        self._shrink_state(shares["state"])
        return shares["state"]

    def _release_state(self) -> None:
        if self._state is not None:
            self._state.release()
            self._shrink_state(0)

    def _shrink_state(self, nbytes: int) -> None:
        """The budget subtracts the most that was kept from the peak. So both start anew once less is kept."""
        if (state := self._state) is not None:
            state.shrink(nbytes)
            self.budget.bytes_for_optimizer_state = state.held_bytes()
            if state.read_and_reset_peak() > state.held_bytes():
                self.budget.forget_peak()

    def _keep_state(self, state: OptimizerState) -> None:
        """Compiled code would not run the hook. See Note [Memory between steps]."""
        if not state.wanted_bytes() or torch_private.compiler_in_use():
            self.release()
            return
        state.grow(self._share_out())
        self.budget.bytes_for_optimizer_state = state.held_bytes()
        if self._block_watch is None:
            self._block_watch = CallWatch(first_blocks_of(self._model) or [self._model], self._before_block)

    def _before_model(self, _: Any, args: Any, kwargs: Any) -> None:
        if not self._engine_calls_the_model:
            self._expect(args, kwargs)
        self._engine_calls_the_model = False

    def _before_block(self, block: Any, args: Any, _: Any) -> None:
        if self._is_in_a_step:  # the engine's arguments may not have shown the batch's size
            self.budget.expect_also(size_of_batch(args[:1], (id(block),)))
            self._share_out()
        else:
            self.release()
