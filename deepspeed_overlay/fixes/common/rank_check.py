# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Stops a job at its start if the ranks would not make the same collectives.

A rank that runs stock DeepSpeed takes no part, so a collective can't ask it. Ranks use the rendezvous store instead.

Note [Check at the start]
    A rank signs in before DeepSpeed broadcasts the model, and compares its settings with the others' after that. Once
    the broadcast has finished, every rank that will ever sign in has done so, unless the model is small enough to fit
    in NCCL's buffers. Only that case needs the grace period.

    One server answers all ranks. So the first rank that waits for a comparison coordinates it: it alone polls, reads
    the others' keys if something is wrong, and writes the verdict. The others block on that one key.

Note [Stale keys]
    A store can outlive a process group, and under torchrun the processes too. Nothing in the environment tells the
    attempts apart: each node has its own TORCHELASTIC_RESTART_COUNT, which a change of members doesn't raise.

    So the store keeps a clock, which each sign-in advances, and a comparison is named for the time on it. A rank reads
    the clock after its own sign-in, so no earlier attempt has used that name. If a late rank moves the clock, the
    others compare again.
"""

import hashlib
import itertools
import math
import time
import weakref
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from deepspeed.accelerator import get_accelerator

from .c10d import group_or_world, has_real_peers, own_rank, ranks_of
from .settings import BLOCK, switched_off
from .torch_private import default_store

# Raise this when a change alters the number, order, sizes or contents of a fix's collectives under the same terms.
PROTOCOL = 15

GRACE_SECONDS = 60.0

_ROOT = f"{BLOCK}/rank_check"  # rename it if the keys change, so that ranks with the earlier ones count as absent
_SETTLE_SECONDS = 0.5  # for which the clock must stand still before the ranks compare again
_MOST_NAMED = 16  # sides in a verdict, and runs of ranks on a side: every rank reads it, so it can't grow with them
_STOCK = "stock collectives (the log there says why)"
_AGREED, _AGAIN = "agreed", "again"


@dataclass
class _Member:
    """This rank, in one default process group."""

    store: Any
    rank: int
    engines: Counter[str] = field(default_factory=Counter)  # by data-parallel group
    all_have_the_fixes: bool | None = None


_members: weakref.WeakKeyDictionary[Any, _Member] = weakref.WeakKeyDictionary()


def sign_in() -> None:
    """See Note [Check at the start]."""
    _member()


def every_rank_has_the_fixes() -> bool:
    """All ranks that have them must ask, and get the same answer: a yes takes all of them in one comparison."""
    if (member := _member()) is None:
        return False
    if member.all_have_the_fixes is None:
        member.all_have_the_fixes = _compare(member, "fixes", ranks_of(None), "the fixes") == _AGREED
    return member.all_have_the_fixes


def state_terms(engine: Any, fix: str, **terms: object) -> None:
    """Note that ``fix`` shapes this engine's collectives, and all that their sizes and order depend on."""
    stated = ", ".join(f"{name}={value}" for name, value in terms.items())
    vars(engine).setdefault("_collective_terms", []).append(f"{fix} ({stated})")


def check_ranks_agree(engine: Any) -> None:
    """Raises on every rank that has a fix in force, unless all ranks of its data-parallel group have the same.

    Only an engine's first call checks. A fix makes it before a collective of its own, if the engine is not yet built.
    """
    if (member := _member()) is None or not engine.zero_optimization() or vars(engine).get("_ranks_were_checked"):
        return
    engine._ranks_were_checked = True
    ranks = ranks_of(engine.seq_data_parallel_group)
    group = _digest(str(ranks))
    member.engines[group] += 1
    topic = f"{group}/{member.engines[group]}"
    if not (terms := vars(engine).get("_collective_terms")):
        _join(member, topic, _STOCK)
    elif (verdict := _compare(member, topic, ranks, f"{' and '.join(terms)} of protocol {PROTOCOL}")) != _AGREED:
        raise RuntimeError(f"{BLOCK}: {verdict}")


def _member() -> _Member | None:
    """Signs in, once for each default process group. None if this rank takes no part."""
    if switched_off() or (default := _default_group()) is None:
        return None
    world, store, rank = default
    if world not in _members:
        stale_until = store.add(f"{_ROOT}/last_joined/{rank}", 0)  # of whoever was this rank before
        store.set(f"{_ROOT}/signed_in/{rank}", f"{store.add(f'{_ROOT}/clock', 1)} {stale_until}")
        _members[world] = _Member(store, rank)
    return _members[world]


def _default_group() -> tuple[Any, Any, int] | None:
    """The default process group, its store and this rank."""
    return (group_or_world(), default_store(), own_rank()) if has_real_peers() else None


def _join(member: _Member, topic: str, terms: str) -> int:
    """Leaves this rank's terms with the current comparison, and returns its time. See Note [Stale keys]."""
    store = member.store
    now: int = store.add(f"{_ROOT}/clock", 0)
    store.set(f"{_ROOT}/last_joined/{member.rank}", str(now))
    store.set(f"{_ROOT}/{topic}/terms/{member.rank}", f"{now} {terms}")
    store.add(f"{_ROOT}/{topic}/{now}/votes/{_digest(terms)}", 1)
    store.add(f"{_ROOT}/{topic}/{now}/joined", 1)
    return now


def _compare(member: _Member, topic: str, ranks: Sequence[int], terms: str) -> str:
    """Returns _AGREED, or what is wrong."""
    store, verdict = member.store, _AGAIN
    while verdict == _AGAIN:
        now = _join(member, topic, terms)
        if store.add(f"{_ROOT}/{topic}/{now}/waiting", 1) == 1:
            store.set(f"{_ROOT}/{topic}/{now}/verdict", _coordinate(store, topic, now, ranks, terms))
        verdict = store.get(f"{_ROOT}/{topic}/{now}/verdict").decode()
    return verdict


def _coordinate(store: Any, topic: str, now: int, ranks: Sequence[int], terms: str) -> str:
    opened = time.monotonic()
    patience = 0.9 * store.timeout.total_seconds() or math.inf  # the verdict must come before the others time out
    clock, still_since, looked_for_absent = now, None, False
    while store.add(f"{_ROOT}/{topic}/{now}/joined", 0) < len(ranks):
        if still_since is None:
            _finish_the_broadcast()
            still_since = time.monotonic()
        if (latest := store.add(f"{_ROOT}/clock", 0)) != clock:
            clock, still_since = latest, time.monotonic()
        elapsed, still = time.monotonic() - opened, time.monotonic() - still_since
        overdue = elapsed > patience
        if clock != now:
            if overdue or still > _SETTLE_SECONDS:
                return _AGAIN
        elif overdue or (still > GRACE_SECONDS and not looked_for_absent):
            looked_for_absent = True
            if fault := _find_absent_ranks(store, topic, now, ranks, overdue):
                return fault
        time.sleep(min(0.002 + elapsed / 10, 0.5))
    if store.add(f"{_ROOT}/{topic}/{now}/votes/{_digest(terms)}", 0) == len(ranks):
        return _AGREED
    stated = store.multi_get([f"{_ROOT}/{topic}/terms/{rank}" for rank in ranks])
    return _disagreement({rank: _timed(value)[1] for rank, value in zip(ranks, stated, strict=True)})


def _find_absent_ranks(store: Any, topic: str, now: int, ranks: Sequence[int], overdue: bool) -> str | None:
    """Why the comparison is incomplete, or None if the ranks that it lacks have signed in and may still come."""

    def read(key: str) -> tuple[int, str]:
        return _timed(store.compare_set(f"{_ROOT}/{key}", "", "0 0"))  # get() would block on a missing key

    sign_ins = {rank: read(f"signed_in/{rank}") for rank in ranks}
    stale_until = max(int(until) for _, until in sign_ins.values())
    stated, slow, absent = {}, [], []
    for rank, (signed_in, _) in sign_ins.items():
        joined, terms = read(f"{topic}/terms/{rank}")
        if joined >= now or (stale_until < signed_in <= joined and terms == _STOCK):  # such a rank joins only once
            stated[rank] = terms
        elif signed_in > max(stale_until, joined):
            slow.append(rank)
        else:
            absent.append(rank)
    if absent:
        return (
            f"the fixes are missing, switched off or out of date on {named(absent)}, and in force here. "
            "Ranks that differ would hang or mix up their gradients. Run `ds_overlay status` on each node, and list "
            "DS_OVERLAY in .deepspeed_env if you set it."
        )
    if len(set(stated.values())) > 1:
        return _disagreement(stated)
    if slow and overdue:
        return (
            f"{named(slow)} did not set up this ZeRO engine within the process group's timeout. "
            "Give every rank the same config, and run `ds_overlay status` on each node."
        )
    return None


def _disagreement(stated: dict[int, str]) -> str:
    ranks_by_terms = defaultdict(list)
    for rank, terms in stated.items():
        ranks_by_terms[terms].append(rank)
    sides = listed([f"{named(side)}: {terms}" for terms, side in ranks_by_terms.items()], "\n  ")
    return (
        f"the ranks would make different collectives, and hang or mix up their gradients.\n  {sides}\n"
        "Give every rank the same config and the same releases."
    )


def _finish_the_broadcast() -> None:
    torch.zeros((), device=get_accelerator().current_device_name()).item()


def _timed(value: bytes) -> tuple[int, str]:
    clock, _, rest = value.decode().partition(" ")
    return int(clock), rest


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def named(ranks: list[int]) -> str:
    """As in "ranks 0, 8-15"."""
    runs = [[rank for _, rank in run] for _, run in itertools.groupby(enumerate(ranks), lambda p: p[1] - p[0])]
    numbers = listed([str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs], ", ")
    return f"rank {numbers}" if len(ranks) == 1 else f"ranks {numbers}"


def listed(items: list[str], separator: str) -> str:
    return separator.join(items if len(items) <= _MOST_NAMED else [*items[:_MOST_NAMED], "and others"])


def rendezvous_store() -> Any:
    """None where there are no real peers."""
    return None if (default := _default_group()) is None else default[1]
