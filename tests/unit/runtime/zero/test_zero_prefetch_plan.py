# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The gather plan is a pure function of a trace and limits. Seeded traces are played against what it promises."""

import random

import pytest

from deepspeed_overlay.fixes.zero3.plan import prefetch as plan
from deepspeed_overlay.fixes.zero3.plan.prefetch import Reuse


def draw(seed):
    """Forward, then backward with some segments recomputed. Some weights are tied, persistent or very large."""
    rng = random.Random(seed)
    sizes = [rng.choice([0, 1, 10, 10, 40, 400]) for _ in range(rng.randint(1, 30))]
    weights = [
        plan.Weight(index, size, 2 * size, size <= 1 and rng.random() < 0.5) for index, size in enumerate(sizes)
    ]
    modules = [sorted({weight, *rng.sample(weights, rng.random() < 0.2)}) for weight in weights]
    fetches = [plan.Fetch(module) for module in modules]
    while modules:
        segment = [modules.pop() for _ in range(min(len(modules), rng.randint(1, 4)))]
        fetches += [plan.Fetch(module, True) for module in segment[::-1] if seed % 2]
        fetches += map(plan.Fetch, segment)
    ahead = rng.choice([0, 20, 100, 10**6])
    ceilings = rng.choices([0, 30, 500, 10**9], k=2)
    return fetches, plan.Limits(ahead, rng.choice([0, ahead // 2]), max(ahead, 100), *ceilings)


def play(fetches, limits):
    """Before each module runs, yields its fetch, and the weights just prefetched, waiting, kept and in use."""
    schedule = plan.PrefetchPlan(fetches, limits)
    by_id = {weight.id: weight for fetch in fetches for weight in fetch.weights}
    waiting, kept = set(), set()
    for index, fetch in enumerate(fetches):
        used, started = set(fetch.weights), [by_id[weight_id] for weight_id in schedule.prefetch[index]]
        waiting, kept = waiting - used, kept - used
        assert len(set(started)) == len(started) and not set(started) & (waiting | kept | used), "gathered twice"
        waiting |= set(started)
        yield index, started, waiting, kept, used
        kept = kept | {w for w in used if w.persistent or schedule.reuse(w.id, index + 1) is Reuse.PLANNED}
    assert not waiting, "prefetched and never used"
    assert all(weight.persistent for weight in kept), "kept and never used"


def next_use(fetches, weight, after):
    return next(index for index in range(after + 1, len(fetches)) if weight in fetches[index].weights)


@pytest.fixture(params=range(10))
def jobs(request):
    return [draw(seed) for seed in range(30 * request.param, 30 * request.param + 30)]


def test_prefetch_stops_at_the_weight_that_crosses_a_limit(jobs):
    for fetches, limits in jobs:
        for _, started, waiting, kept, used in play(fetches, limits):
            if started:
                assert sum(weight.nbytes for weight in waiting - {started[-1]}) < limits.prefetch_bytes
                assert sum(weight.numel for weight in waiting - {started[-1]} | kept | used) < limits.max_live_numel


def test_nothing_is_prefetched_beside_an_outlier(jobs):
    for fetches, limits in jobs:
        for _, started, _, kept, used in play(fetches, limits):
            assert not started or all(weight.nbytes <= limits.outlier_bytes for weight in kept | used)


def test_weights_are_prefetched_in_the_order_of_their_use(jobs):
    for fetches, limits in jobs:
        needed = [
            next_use(fetches, weight, index) for index, started, *_ in play(fetches, limits) for weight in started
        ]
        assert needed == sorted(needed)


def test_a_weight_is_kept_only_within_the_users_ceilings(jobs):
    for fetches, limits in jobs:
        schedule = plan.PrefetchPlan(fetches, limits)
        for index, fetch in enumerate(fetches):
            for weight in fetch.weights:
                if not weight.persistent and schedule.reuse(weight.id, index + 1) is Reuse.PLANNED:
                    between = fetches[index + 1 : next_use(fetches, weight, index)]
                    distance = sum(w.numel for other in between for w in other.weights if not w.persistent)
                    assert distance < min(limits.max_reuse_numel, limits.max_live_numel)


def test_with_room_for_all_each_weight_is_gathered_once_and_at_the_start(jobs):
    for fetches, _ in jobs:
        played = play(fetches, plan.Limits(10**9, 0, 10**9, 10**9, 10**9))
        first, *later = (set(started) for _, started, *_ in played)
        assert first == {weight for fetch in fetches for weight in fetch.weights} - set(fetches[0].weights)
        assert not any(later)


@pytest.mark.parametrize(("prefetch", "by_prefetch"), [(0, []), (1, [3, 4])])
def test_stock_keeps_what_is_within_the_reuse_distance_and_what_its_prefetch_reaches(prefetch, by_prefetch):
    fetches = [plan.Fetch([plan.Weight(number, 10, 40)]) for number in (*range(8), *reversed(range(8)))]
    schedule = plan.PrefetchPlan(fetches, plan.Limits(0, 0, 1000, 60, 50, prefetch))
    kept = {reuse: [number for number in range(8) if schedule.reuse(number, number + 1) is reuse] for reuse in Reuse}
    assert (kept[Reuse.WITHIN_STOCKS_PREFETCH], kept[Reuse.WITHIN_REUSE_DISTANCE], kept[Reuse.PLANNED]) == (
        by_prefetch,
        [5, 6],
        [7],
    )


def test_the_prefetch_distance_ignores_depth_norms_and_embeddings():
    block = [1, 100, 100, 1, 100]
    assert [plan.auto_prefetch_bytes([900, *block * depth, 900]) for depth in (10, 100)] == [300, 300]
