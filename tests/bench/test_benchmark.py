"""The benchmark still runs, at a size that measures nothing, and its emulated peers charge what a ring would."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from deepspeed_overlay.report.trace_events import Collector, Message, Work
from scripts.bench import peers
from scripts.bench.links import FREE, MACHINES, Group, Link
from scripts.bench.network import Call, Network
from scripts.bench.recording import label_collectives

ROOT = Path(peers.__file__).parents[2]
TINY_MODEL_BYTES = 2 * 6800
NUMEL = 1024


def test_tiny_shape_runs(tmp_path):
    arguments = ["--shape", "tiny", "--jobs", "W1", "W4", "M1", "--systems", "stock", "--links", "25", "--steps", "1"]
    command = [sys.executable, "-m", "scripts.bench.steps", *arguments, "--json", tmp_path / "rows.json"]
    run = subprocess.run(command, capture_output=True, text=True, timeout=600, cwd=ROOT)
    assert run.returncode == 0, run.stderr
    assert "emulated peers" in run.stdout
    rows = json.loads((tmp_path / "rows.json").read_text())
    assert [row["job"] for row in rows] == ["W1", "W4", "M1"]
    assert all(row["ms"] > 0 for row in rows)
    passes = [row["sent"] * 1e9 / (TINY_MODEL_BYTES * 7 / 8) for row in rows[:2]]
    assert passes == pytest.approx([3, 9], rel=0.01)  # two for each all-reduce, and one for the gather


@pytest.fixture
def network(monkeypatch):
    monkeypatch.setattr(peers, "network", Network())
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(dist, "get_world_size", lambda: 8)
    return peers.network


def group(ranks=8):
    return peers.EmulatedPeers(None, 0, ranks, None)


def ones(numel=NUMEL):
    return torch.ones(numel)


def parts(ranks):
    return list(ones().chunk(ranks))


@pytest.mark.parametrize("n", [8, 64, 512])
def test_bytes_on_the_link(network, n):
    world, shard, share = group(n), ones(NUMEL // n), (n - 1) / n
    uneven, even = [NUMEL - n + 1] + [1] * (n - 1), [NUMEL // n] * n
    for factor, call in [
        (2 * share, lambda: world.allreduce([ones()])),
        (4 * share, lambda: world.allreduce_coalesced([ones(), ones()])),
        (1, lambda: world.reduce([ones()])),
        (1, lambda: world.broadcast([ones()])),
        (share, lambda: world.all_gather_single(ones(), shard)),
        (share, lambda: world.allgather([parts(n)], [shard])),
        (1, lambda: world.allgather([ones().split(uneven)], [ones(uneven[0])])),
        (2 * share, lambda: world.all_gather_single_coalesced([ones(), ones()], [shard, shard])),
        (share, lambda: world.reduce_scatter_single(shard, ones())),
        (share, lambda: world.reduce_scatter([shard], [parts(n)])),
        (share, lambda: world.all_to_all_single(ones(), ones(), [], [])),
        (share, lambda: world.all_to_all_single(ones(), ones(), uneven, even)),
        (share, lambda: world.all_to_all_single(ones(), ones(), even, uneven)),
        (share, lambda: world.alltoall(parts(n), parts(n))),
        (0, world.barrier),
    ]:
        network.use(FREE)
        call()
        assert (network.sent, network.collectives) == (pytest.approx(factor * 4 * NUMEL), 1)


@pytest.mark.parametrize(("ranks", "latency"), [(8, 0.02), (64, 0.18), (512, 1.46)])
def test_time_is_latency_plus_bytes_over_bandwidth(network, ranks, latency):
    call = Call(1e9, Group(ranks, ranks // 8))
    assert network.charge(call) == 0
    network.use(Link(25))
    assert network.charge(call) == pytest.approx(40 + latency)
    assert network.charge(call._replace(launch=False)) == pytest.approx(40)


def at_a_gigabyte(network, monkeypatch, members, collective):
    """The milliseconds and SMs on `eth2` of a collective on `NUMEL` floats, if those were a gigabyte."""
    world, network.calls = group(len(members)), []
    monkeypatch.setitem(dist.distributed_c10d._world.pg_group_ranks, world, dict.fromkeys(members))
    collective(world)
    (call,) = network.calls
    ms = call._replace(link_bytes=call.link_bytes * 1e9 / (4 * NUMEL)).milliseconds(MACHINES["eth2"])
    return round(ms, 2), MACHINES["eth2"].multiprocessors(call.group, call.is_all_reduce)


@pytest.mark.parametrize(("members", "cost"), [(range(8), (2.47, 24)), (range(16), (78.31, 4)), ([0, 8], (333.38, 4))])
def test_a_group_within_a_node_or_across_two(network, monkeypatch, members, cost):
    shard = ones(NUMEL // len(members))
    measured = at_a_gigabyte(network, monkeypatch, members, lambda world: world.all_gather_single(ones(), shard))
    assert measured == pytest.approx(cost, abs=0.011)


@pytest.mark.parametrize(("peer", "cost"), [(1, (2.82, 24)), (8, (666.72, 4))])
def test_an_all_to_all_goes_by_its_peers(network, monkeypatch, peer, cost):
    sizes = [NUMEL * (rank == peer) for rank in range(16)]
    assert (
        at_a_gigabyte(network, monkeypatch, range(16), lambda w: w.alltoall_base(ones(), ones(), sizes, sizes)) == cost
    )


def test_only_gradients_are_late(network):
    world, maximum = group(), dist.AllreduceOptions()
    maximum.reduceOp = dist.ReduceOp.MAX
    network.use(Link(300, late_ms=150))
    network.begin_backward()
    world.allreduce([ones(2)])
    world.allreduce([ones().long()])
    world.allreduce([ones()], maximum)
    world.all_gather_single(ones(), ones(NUMEL // 8))
    assert network.owed == 1
    world.allreduce([ones()], dist.AllreduceOptions())
    assert network.owed == 0


def test_what_is_received_is_finite(network):
    world, from_peer = group(), dist.BroadcastOptions()
    from_peer.rootRank = 3
    outputs = torch.full((3, NUMEL), torch.nan)
    world.broadcast([outputs[0]], from_peer)
    world.all_to_all_single(outputs[1], ones(100), [], [100] + [0] * 7)
    world.all_to_all_single(outputs[2], ones(0), [], [0] * 8)
    assert outputs.isfinite().all()


def test_streams_take_turns_on_the_link(network, monkeypatch):
    log = []
    network._idle = SimpleNamespace(record=lambda stream: log.append(f"record {stream.cuda_stream}"))
    network._spin = lambda *_: log.append("sleep")
    for number, ms in [(0, 1), (0, 1), (1, 0), (1, 1)]:
        stream = SimpleNamespace(cuda_stream=number, wait_event=lambda _: log.append("wait"))
        monkeypatch.setattr(torch.cuda, "current_stream", lambda _, stream=stream: stream)
        network.occupy(ms)
    assert log == ["wait", "sleep", "record 0", "sleep", "record 0", "wait", "sleep", "record 1"]


def test_a_trace_names_each_collective_as_nccls(network):
    world, network.labels, network.link = group(), [], Link(25)
    world.all_gather_single(ones().bfloat16(), ones(NUMEL // 8).bfloat16())
    world.allreduce([ones(4 * NUMEL).bfloat16()])
    world.allreduce([ones(2)])
    kernel = {"ph": "X", "cat": "kernel", "name": "emulated_collective", "pid": 0, "tid": 7, "ts": 1, "dur": 1}
    events = [kernel | {"args": {"correlation": launch}} for launch in (3, 1, 2)]  # streams come one after another
    label_collectives(events, network.labels)
    collector = Collector()
    for event in events:
        collector.add(event)
    assert list(collector.operations[5::6]) == [Work.OTHER_COLLECTIVE, Work.GATHER, Work.REDUCTION]
    assert collector.messages == {2: Message(8 * NUMEL, 8, reaches_all=True)}


def test_a_step_has_the_products_of_fsdp2s():
    command = [sys.executable, "-m", "scripts.bench.work", "--systems", "overlay", "fsdp2"]
    printed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    ours, theirs = (float(row.split()[1]) for row in printed.splitlines()[-2:])
    assert ours == theirs > 0


def test_the_fixes_keep_a_slow_link_less_busy_than_stock_and_fsdp2():
    command = [sys.executable, "-m", "scripts.bench.link_time", "--machines", "eth2", "--hops", "20"]
    printed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    stock2, fixed2, stock3, fixed3, fsdp2 = map(float, printed.splitlines()[-1].split()[3:])
    assert 0 < fixed2 < 0.65 * stock2 and 0 < fixed3 < 0.6 * min(stock3, fsdp2)
