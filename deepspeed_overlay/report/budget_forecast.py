"""Forecasts what a ``memory_budget`` would save, with the room shared out by the policy that the engine uses."""

from collections.abc import Callable, Sequence

from ..fixes.budget.policy import SPARED_SHARE_OF_UPDATE, Use, share_out
from .trace_reader import Facts, Trace
from .zero3_forecast import share_of_gathers_saved

Model = Callable[[float, float], float]
"""Gives the traces' elapsed time for a share of the gathers saved, and a share of the recomputation."""


def has_a_use(facts: Facts) -> bool:
    return facts.stage == 3 or bool(facts.recomputed_bytes or facts.offloaded_state_bytes)


def saved_by_a_budget(traces: Sequence[Trace], facts: Facts, nbytes: int, model: Model) -> float:
    """In ms, over all of the traces' steps. ``facts`` are those of the fullest rank."""
    lean = model(0, 0)
    weight_bytes = facts.frozen_bytes + facts.trained_bytes if facts.stage == 3 else 0
    update = SPARED_SHARE_OF_UPDATE * min(trace.update_ms for trace in traces)
    uses = {
        "activations": Use(facts.recomputed_bytes, lean - model(0, 1)),
        "weights": Use(weight_bytes, lean - model(share_of_gathers_saved(facts, weight_bytes), 0)),
        "state": Use(facts.offloaded_state_bytes, update),
    }
    shares = share_out(nbytes - facts.peak_bytes, uses)
    kept = {name: shares[name] / max(1, use.nbytes) for name, use in uses.items()}
    return lean - model(share_of_gathers_saved(facts, shares["weights"]), kept["activations"]) + kept["state"] * update


def without_gathers(traces: Sequence[Trace], elapsed: float) -> Model:
    """For ZeRO-1/2, or one rank. The recomputation's time comes off ``elapsed``, until the link sets the time."""
    recomputing = min(trace.busy(trace.is_recomputation & ~trace.is_collective).length for trace in traces)
    link = min(elapsed, *(trace.busy(trace.is_collective).length for trace in traces))
    return lambda _, recomputation_saved: max(link, elapsed - recomputation_saved * recomputing)
