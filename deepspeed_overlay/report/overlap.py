"""How much of one rank's collective time hides under compute, and where the rest falls."""

from collections.abc import Sequence

import numpy as np

from .intervals import Intervals
from .passes import Pass
from .trace_events import Work
from .trace_reader import Trace


def exposed_parts(trace: Trace, passes: Sequence[Pass]) -> dict[str, Intervals]:
    """The moments at which a collective runs and no compute does."""
    exposed = trace.busy(trace.is_collective) - trace.busy(trace.work == Work.COMPUTE)
    backward = Intervals.union([trace.start[p.first] for p in passes], [trace.end[p.last] for p in passes])
    reducing = trace.busy(np.concatenate([np.empty(0, dtype=int), *(p.reductions for p in passes)]))
    after = exposed - backward
    return {"backward_stalls": exposed & backward, "final_flush": after & reducing, "other_exposed": after - reducing}


def overlap_table(trace: Trace, passes: Sequence[Pass]) -> dict[str, float]:
    """Milliseconds in the whole trace."""
    compute, collective = trace.busy(trace.work == Work.COMPUTE), trace.busy(trace.is_collective)
    parts = {name: part.length for name, part in exposed_parts(trace, passes).items()}
    return {
        "elapsed": trace.span,
        "compute": compute.length,
        "collective": collective.length,
        "overlap": (compute & collective).length,
        "exposed": sum(parts.values()),
        **parts,
    }
