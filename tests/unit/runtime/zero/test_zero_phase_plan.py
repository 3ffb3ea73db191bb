# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The plan of a ZeRO-3 pass gathers each weight ahead of its use, and reduces each gradient once."""

from deepspeed_overlay.fixes.zero3.plan.buckets import BucketPlanner, Gradient
from deepspeed_overlay.fixes.zero3.plan.cursor import PlanCursor, Retention
from deepspeed_overlay.fixes.zero3.plan.exec_order import Kind, TraceEntry
from deepspeed_overlay.fixes.zero3.plan.planner import Phase, PhaseKey, Planner
from deepspeed_overlay.fixes.zero3.plan.prefetch import Limits, Weight

SIZES = [100, 1, 100, 1, 100, 500, 500, 1]  # two outliers, and a persistent weight
BUCKETS = BucketPlanner(lambda i: Gradient(i, SIZES[i], SIZES[i], None), 10, 10, launch_bytes=250)


def cursor_for(trace, resident=frozenset()):
    limits = Limits(prefetch_bytes=100, message_bytes=0, outlier_bytes=100, max_live_numel=999, max_reuse_numel=0)
    planner = Planner(lambda i: Weight(i, SIZES[i], SIZES[i], persistent=i == 7), limits, BUCKETS)
    plan = planner.enter(PhaseKey(Phase.BACKWARD), begins_pass=True)
    plan.order.learn([trace], of_all_ranks=True)
    planner.replan(plan)
    return PlanCursor(planner.enter(plan.key, begins_pass=True), resident, Retention(set(), set(), set(), False))


def test_a_fetch_prefetches_the_next_and_gathers_nothing_that_is_resident():
    cursor = cursor_for([TraceEntry(Kind.BACKWARD, (i,)) for i in (4, 2, 0)], resident={0})
    assert [cursor.next_fetch(is_skipped=False)[1] for _ in range(3)] == [[[4], [2]], [], []]


def buckets_after_each_fetch(ids):
    cursor = cursor_for([TraceEntry(kind, (i,)) for i in ids for kind in (Kind.BACKWARD, Kind.GRADIENT)])
    due = []
    while cursor.fetches_left:
        cursor.next_fetch(is_skipped=False)
        due.append([])
        while bucket := cursor.due_bucket():
            due[-1].append(bucket.ids)
            cursor.next_bucket(is_complete=True)
    assert cursor.has_sent_all()
    return due


def test_a_bucket_is_due_after_the_fetch_of_its_last_gradient():
    assert buckets_after_each_fetch([4, 3, 2, 1]) == [[[4]], [], [[2]], [[1, 3]]]


def test_an_outliers_gradient_waits_for_the_fetch_of_a_persistent_weight():
    assert buckets_after_each_fetch([6, 7, 4, 5]) == [[], [[6], [7]], [[4]], [[5]]]


def test_an_outliers_gradient_is_not_held_while_another_weight_is_used():
    assert buckets_after_each_fetch([6, 5, 4]) == [[[6]], [[5]], [[4]]]


def test_large_gradients_share_a_launch_in_the_order_of_their_arrival():
    assert [bucket.ids for bucket in BUCKETS.plan([[4, 2, 0]])] == [[2, 4], [0]]


def test_no_bucket_has_a_weight_twice():
    assert [bucket.ids for bucket in BUCKETS.plan([[1, 3], [1]])] == [[1, 3], [1]]
