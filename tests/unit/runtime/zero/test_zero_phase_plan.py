# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The plan of a ZeRO-3 pass gathers each weight ahead of its use, and reduces each gradient once."""

from deepspeed_overlay.fixes.zero3.plan.buckets import BucketPlanner, Gradient
from deepspeed_overlay.fixes.zero3.plan.cursor import PlanCursor, Retention
from deepspeed_overlay.fixes.zero3.plan.exec_order import Kind, TraceEntry
from deepspeed_overlay.fixes.zero3.plan.planner import Phase, PhaseKey, Planner
from deepspeed_overlay.fixes.zero3.plan.prefetch import Limits, Weight

SIZES = [100, 1, 100, 1, 100]
BUCKETS = BucketPlanner(lambda i: Gradient(i, SIZES[i], SIZES[i], None), 10, 10, launch_bytes=250)


def cursor_for(trace, resident=frozenset()):
    limits = Limits(prefetch_bytes=100, message_bytes=0, outlier_bytes=100, max_live_numel=999, max_reuse_numel=0)
    planner = Planner(lambda i: Weight(i, SIZES[i], SIZES[i]), limits, BUCKETS)
    plan = planner.enter(PhaseKey(Phase.BACKWARD), begins_pass=True)
    plan.order.learn([trace], of_all_ranks=True)
    planner.replan(plan)
    return PlanCursor(planner.enter(plan.key, begins_pass=True), resident, Retention(set(), set(), set(), False))


def test_a_fetch_prefetches_the_next_and_gathers_nothing_that_is_resident():
    cursor = cursor_for([TraceEntry(Kind.BACKWARD, (i,)) for i in (4, 2, 0)], resident={0})
    assert [cursor.next_fetch(is_skipped=False)[1] for _ in range(3)] == [[[4], [2]], [], []]


def test_a_bucket_is_due_after_the_fetch_of_its_last_gradient():
    cursor = cursor_for([TraceEntry(kind, (i,)) for i in (4, 3, 2, 1) for kind in (Kind.BACKWARD, Kind.GRADIENT)])
    due = []
    while cursor.fetches_left:
        cursor.next_fetch(is_skipped=False)
        due.append((bucket := cursor.due_bucket()) and bucket.ids)
        if due[-1]:
            cursor.next_bucket(is_complete=True)
    assert due == [[4], None, [2], [1, 3]] and cursor.has_sent_all()


def test_large_gradients_share_a_launch_in_the_order_of_their_arrival():
    assert [bucket.ids for bucket in BUCKETS.plan([[4, 2, 0]])] == [[2, 4], [0]]


def test_no_bucket_has_a_weight_twice():
    assert [bucket.ids for bucket in BUCKETS.plan([[1, 3], [1]])] == [[1, 3], [1]]
