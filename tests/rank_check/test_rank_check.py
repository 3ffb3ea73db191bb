"""The rank check's load on the store, and what it makes of the keys of earlier attempts. Threads play the ranks."""

import json
import threading
import time
from collections import Counter
from datetime import timedelta

import pytest
import torch
from harness.processes import python
from harness.subject import mechanism

from scripts.bench.rank_check import CountingStore, check, play

GRACE = 1.5
ABSENT, NO_TERMS = "absent", None

agreement = mechanism("common.rank_check")


@pytest.fixture
def store(monkeypatch):
    monkeypatch.setattr(agreement, "GRACE_SECONDS", GRACE)
    store = torch.distributed.HashStore()
    store.set_timeout(timedelta(seconds=20))
    return store


def attempt(store, sizes, *, late=None, slow=None, then=None, stores=None):
    """New processes, with a bucket size each. `late` delays ranks before they sign in, and `slow` after."""
    late, slow = late or {}, slow or {}
    broadcast = threading.Barrier(len(sizes) - len(late))

    def act(rank):
        time.sleep(late.get(rank, 0))
        if sizes[rank] != ABSENT:
            agreement.sign_in()
        if rank not in late:
            broadcast.wait(20)
        time.sleep(slow.get(rank, 0))
        if sizes[rank] != ABSENT:
            return then(rank) if then else check(agreement, sizes[rank])

    return play(stores or [store] * len(sizes), act)


def all_have_the_fixes(rank):
    return agreement.every_rank_has_the_fixes()


def die(rank):
    """After signing in."""


def loads(store, sizes, **options):
    stores = [CountingStore(torch.distributed.PrefixStore(str(len(sizes)), store)) for _ in sizes]
    return attempt(store, sizes, stores=stores, **options), [store.load for store in stores]


class TestLoad:
    @pytest.mark.parametrize(
        ("size", "options", "outcome"),
        [
            pytest.param(lambda rank: 1, {}, "None", id="agree"),
            pytest.param(lambda rank: 1 + (rank == 1), {}, "rank 1: reduce_ring (bucket_size=2)", id="one differs"),
            pytest.param(lambda rank: rank, {}, "rank 1: reduce_ring (bucket_size=1)", id="all differ"),
            pytest.param(lambda rank: ABSENT if rank == 1 else 1, {}, "on rank 1,", id="one absent"),
            pytest.param(lambda rank: ABSENT if rank % 2 else 1, {}, "on ranks 1, 3, 5,", id="half absent"),
            pytest.param(lambda rank: 1, {"slow": {1: GRACE + 1}}, "None", id="one slow"),
            pytest.param(lambda rank: 1, {"late": {1: 0.5}}, "None", id="one late"),
            pytest.param(lambda rank: 1, {"then": all_have_the_fixes}, "True", id="all have the fixes"),
            pytest.param(lambda rank: ABSENT if rank == 1 else 1, {"then": all_have_the_fixes}, "False", id="not all"),
        ],
    )
    def test_it_is_linear_in_the_ranks(self, store, size, options, outcome):
        totals = []
        for ranks in (40, 320):
            results, by_rank = loads(store, [size(rank) for rank in range(ranks)], **options)
            assert outcome in str(results[0])
            totals.append(sum(by_rank, Counter()))
        for unit in ("calls", "keys", "bytes"):
            assert totals[1][unit] < 1.25 * 8 * totals[0][unit], unit

    def test_one_rank_polls(self, store):
        _, by_rank = loads(store, [1] * 300, slow={0: 0.5})
        *others, chair = sorted(load["keys"] for load in by_rank)
        assert max(others) <= 10 and chair < 300

    def test_ranks_that_sign_in_one_by_one_do_not_begin_a_comparison_each(self, store):
        results, by_rank = loads(store, [1] * 100, late={rank: rank / 100 for rank in range(50, 100)})
        assert results == [None] * 100
        assert sorted(load["calls"] for load in by_rank)[40] < 30

    def test_a_long_list_of_ranks_is_cut_short(self, store):
        assert ", 29, 31, and others: reduce_ring" in attempt(store, [1, 2] * 20)[0]


class TestOneAttempt:
    def test_a_rank_with_no_terms_does_not_wait(self, store):
        results, by_rank = loads(store, [NO_TERMS, ABSENT])
        assert results == [None, None] and by_rank[0]["calls"] < 10

    def test_a_rank_with_no_terms_is_named_though_it_left_before_the_others_came(self, store):
        assert "rank 0: stock collectives" in attempt(store, [NO_TERMS, 1], late={1: 0.2})[1]

    def test_a_rank_that_signs_in_and_never_comes_is_named(self, store):
        store.set_timeout(timedelta(seconds=4))
        errors = attempt(store, [1, 1, 1], then=lambda rank: rank == 2 or check(agreement, 1))
        assert all("rank 2 did not set up this ZeRO engine" in error for error in errors[:2])

    def test_groups_and_engines_are_kept_apart(self, store):
        def engines(rank):
            group = [rank % 2, rank % 2 + 2]
            check(agreement, 1 + rank % 2, group)
            check(agreement, 3)
            check(agreement, 4 + (rank == 3), group)

        errors = attempt(store, [1] * 4, then=engines, late={3: 0.2})
        assert errors[0] is errors[2] is None
        assert errors[1] == errors[3] and "rank 3: reduce_ring (bucket_size=5)" in errors[1]

    def test_a_rank_of_the_release_before_protocol_numbers_is_named(self, store):
        store.add("zero_overlay/present/1", 1)
        store.set("zero_overlay/complete", "yes")
        assert "out of date on rank 1," in attempt(store, [1, ABSENT])[0]
        assert not store.check(["zero_overlay/present/0"])  # so that rank stops too
        assert attempt(store, [1, ABSENT], then=all_have_the_fixes)[0] is False


class TestRestart:
    @pytest.mark.parametrize("delay", [{"late": {1: 0.3}}, {"slow": {1: GRACE + 0.5}}], ids=["late", "slow"])
    @pytest.mark.parametrize(
        ("before", "then"),
        [([1, 1], None), ([2, NO_TERMS], None), ([2, ABSENT], None), ([1] * 3, None), ([1], None), ([ABSENT, 1], die)],
        ids=["other terms", "disagreed", "absent", "more ranks", "fewer ranks", "died"],
    )
    def test_ranks_that_agree_now_pass(self, store, before, then, delay):
        attempt(store, before, then=then)
        assert attempt(store, [2, 2], **delay) == [None, None]

    @pytest.mark.parametrize("before", [[1, 1], [ABSENT, 1], [1, 1, 1]], ids=["agreed", "swapped", "more ranks"])
    def test_a_rank_that_has_lost_the_fixes_is_named(self, store, before):
        attempt(store, before)
        assert "out of date on rank 1," in str(attempt(store, [1, ABSENT])[0])

    def test_a_rank_that_differs_now_is_named(self, store):
        attempt(store, [1, 1])
        assert all("rank 1: reduce_ring (bucket_size=2)" in str(e) for e in attempt(store, [1, 2], late={1: 0.3}))

    def test_whether_all_have_the_fixes_is_asked_anew(self, store):
        for sizes, answers in ([1, 1], [True, True]), ([1, ABSENT], [False, None]), ([1, 1], [True, True]):
            assert attempt(store, sizes, then=all_have_the_fixes) == answers

    def test_under_torchrun(self, tmp_path):
        launch = "-m torch.distributed.run --nproc-per-node 2 --max-restarts 1 --local-addr 127.0.0.1"
        meet = "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
        run = python(*launch.split(), *meet.split(), "-m", "harness.probes.restarted_rank", tmp_path)
        assert run.returncode == 0, run.stderr
        outcomes = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
        assert outcomes == [{"keys_survived": True, "error": None}] * 2
