# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""An execution order is a pure function of traces, and each of them can follow it."""

import random

import pytest

from deepspeed_overlay.fixes.zero3.plan.exec_order import ExecutionOrder, Kind, TraceEntry


def forward(*ids):
    return [TraceEntry(Kind.FORWARD, (ds_id,)) for ds_id in ids]


def backward(*ids):
    return [TraceEntry(kind, (ds_id,)) for ds_id in ids for kind in (Kind.BACKWARD, Kind.GRADIENT)]


def order_of(learned):
    return [entry.traced.ids[0] for entry in learned.fetches]


def learned_from(*traces):
    learned = ExecutionOrder()
    learned.learn(traces, of_all_ranks=False)
    return learned


def run(learned, needed):
    skipped = {entry.number for entry in learned.fetches if entry.traced.ids[0] not in needed}
    if (numbers := learned.note_run(skipped)) is not None:
        learned.review(numbers)


@pytest.mark.parametrize("seed", range(30))
def test_every_trace_can_follow_it_with_each_gradient_ready_in_time(seed):
    rng, learned = random.Random(seed), ExecutionOrder()
    traces = [backward(*rng.choices(range(6), k=rng.randrange(8))) for _ in range(6)]
    for trace in traces:
        learned.learn([trace], of_all_ranks=False)
    for trace in traces:
        cursor, slots = 0, [(due, entry.traced) for due, entries in enumerate(learned.gradients) for entry in entries]
        for traced in trace:
            if traced.kind == Kind.GRADIENT:
                slots.remove(next(slot for slot in slots if slot[1] == traced and slot[0] >= cursor))
            else:
                cursor = learned.find(traced.kind, traced.ids, cursor) + 1


def test_modules_that_no_rank_has_run_together_are_in_the_models_order_and_there_once():
    assert order_of(learned_from(forward(0, 3, 9), forward(0, 2, 9), forward(0, 1, 4, 9))) == [0, 1, 2, 3, 4, 9]
    assert order_of(learned_from(backward(9, 1, 0), backward(9, 3, 0), backward(9, 2, 0))) == [9, 3, 2, 1, 0]


def test_a_wrong_guess_is_put_right_without_a_second_entry():
    assert order_of(learned_from(forward(0, 1), forward(0, 2), forward(0, 2, 1))) == [0, 2, 1]


def test_orders_that_conflict_take_a_second_entry():
    assert order_of(learned_from(forward(0, 1), forward(1, 0))) == [0, 1, 0]


def test_what_all_ranks_have_dropped_goes_at_once_unless_it_has_come_back_before():
    learned = learned_from(forward(0, 1, 2))
    orders = []
    for trace in (forward(0, 3), forward(0, 1, 2), forward(0, 4)):
        learned.learn([trace], of_all_ranks=True)
        orders.append(order_of(learned))
    assert orders == [[0, 3], [0, 1, 2], [0, 1, 2, 4]]


@pytest.mark.parametrize("ranks", [1, 2])
def test_orders_that_keep_changing_dont_make_it_grow_and_a_steady_one_is_planned_again(ranks):
    rng, learned, planned = random.Random(0), ExecutionOrder(), []
    for _ in range(300):
        learned.learn([forward(*rng.sample(range(64), 8)) for _ in range(ranks)], of_all_ranks=ranks == 1)
        assert len(learned.fetches) <= 2 * 64
        planned.append(not learned.is_erratic)
    assert sum(planned[100:]) < 20
    for _ in range(5):
        learned.learn([forward(*range(8))], of_all_ranks=True)
    assert not learned.is_erratic and set(range(8)) <= set(order_of(learned))


def test_an_entry_is_given_longer_each_time_that_it_comes_back():
    learned, lifetimes = ExecutionOrder(), []
    for _ in range(5):
        learned.learn([forward(0, 1)], of_all_ranks=False)
        lifetimes.append(0)
        while order_of(learned) != [0]:
            run(learned, needed=[0])
            lifetimes[-1] += 1
    assert lifetimes == [8, 8, 32, 128, 128]
