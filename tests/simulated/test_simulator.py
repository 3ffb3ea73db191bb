"""The simulator against the rules in torch's CUDA notes, its allocator and its NCCL backend."""

import contextlib

import deepspeed.comm as dist
import pytest
import torch
from harness import DistributedTest
from simulator import RaceError, simulate


def races(expected):
    return pytest.raises(RaceError) if expected else contextlib.nullcontext()


def filled_on_a_side_stream(device):
    tensor, side = torch.zeros(8), device.Stream()
    side.wait_stream(device.current_stream())
    with device.stream(side):
        tensor.add_(1)
    return tensor, side


ORDERINGS = {
    "wait_stream": lambda device, side: device.current_stream().wait_stream(side),
    "wait_event": lambda device, side: device.current_stream().wait_event(side.record_event()),
    "event_wait": lambda device, side: side.record_event().wait(),
    "event_synchronize": lambda device, side: side.record_event().synchronize(),
    "stream_synchronize": lambda device, side: side.synchronize(),
    "device_synchronize": lambda device, side: device.synchronize(),
}
NON_ORDERINGS = {
    "nothing": lambda device, side: None,
    "wrong_direction": lambda device, side: side.wait_stream(device.current_stream()),
    "event_never_recorded": lambda device, side: device.current_stream().wait_event(device.Event()),
    "item_on_this_stream": lambda device, side: torch.ones(1).item(),
}


@pytest.mark.parametrize("name", ORDERINGS | NON_ORDERINGS)
def test_what_orders_a_read_after_a_write(name):
    with races(name in NON_ORDERINGS), simulate() as device:
        tensor, side = filled_on_a_side_stream(device)
        (ORDERINGS | NON_ORDERINGS)[name](device, side)
        tensor.sum()


def test_the_message_names_both_operations_streams_and_lines():
    with pytest.raises(RaceError) as error, simulate() as device:
        filled_on_a_side_stream(device)[0].sum()
    assert error.match(r"read by\s+sum on default stream at .*test_simulator.py:\d+ in test_the_message")
    assert error.match(r"write by\s+add_ on stream 1 at .*test_simulator.py:\d+ in filled_on_a_side_stream")


def test_a_wait_covers_only_what_the_event_held_then():
    with races(True), simulate() as device:
        tensor, side = filled_on_a_side_stream(device)
        event = side.record_event()
        device.current_stream().wait_event(event)
        with device.stream(side):
            tensor.add_(1)
        event.record(side)
        tensor.sum()


@pytest.mark.parametrize(("query", "done"), [("late", False), ("early", True)])
def test_query_orders_only_when_it_says_done(query, done):
    with races(not done), simulate(query) as device:
        tensor, side = filled_on_a_side_stream(device)
        assert side.record_event().query() is done
        tensor.sum()


@pytest.mark.parametrize(
    ("first", "second", "overlap"),
    [
        (slice(0, 2), slice(2, 4), False),
        (slice(0, 3), slice(2, 4), True),
        ((..., 0), (..., 1), False),
        ((..., 0), 3, True),
    ],
)
def test_accesses_conflict_by_byte_range(first, second, overlap):
    tensor = torch.zeros(4, 4)
    with races(overlap), simulate() as device:
        tensor[first].add_(1)
        with device.stream(device.Stream()):
            tensor[second].add_(1)


def test_reads_do_not_conflict():
    tensor = torch.ones(4)
    with simulate() as device:
        here = tensor.sum()
        with device.stream(device.Stream()):
            there = tensor.sum()
    assert here == there == 4


@pytest.mark.parametrize("guard", ["none", "record_stream", "wait", "allocated_elsewhere"])
def test_freed_memory_is_reused_at_once_on_its_own_stream(guard):
    with races(guard == "none"), simulate() as device:
        tensor, side = filled_on_a_side_stream(device)
        if guard == "record_stream":
            tensor.record_stream(side)
        elif guard == "wait":
            device.current_stream().wait_stream(side)
        del tensor
        with device.stream(device.Stream() if guard == "allocated_elsewhere" else None):
            torch.ones(8)


@pytest.mark.parametrize("waits", [True, False])
def test_new_memory_may_still_be_in_use_on_its_own_stream(waits):
    with races(not waits), simulate() as device:
        torch.ones(8)
        fresh, side = torch.empty(8), device.Stream()
        if waits:
            side.wait_stream(device.current_stream())
        with device.stream(side):
            fresh.zero_()
        device.synchronize()


def test_a_full_device_waits_for_recorded_streams_before_it_fails():
    with simulate() as device:
        tensor, side = filled_on_a_side_stream(device)
        tensor.record_stream(side)
        device.memory.capacity = tensor.nbytes
        del tensor
        kept = torch.ones(8)
        assert device.memory.retries == 1 and side.query()
        with pytest.raises(torch.OutOfMemoryError):
            kept + 1


def test_backward_runs_on_the_streams_of_forward_and_joins_the_caller():
    weight, seen = torch.ones(4, requires_grad=True), []
    with simulate() as device:
        main, side = device.current_stream(), device.Stream()
        with device.stream(side):
            hidden = weight.tanh()
        weight.register_post_accumulate_grad_hook(lambda _: seen.append(device.current_stream()))
        main.wait_stream(side)
        hidden.exp().sum().backward()
        weight.grad.sum()
        streams = {operation.name: operation.stream for operation in device.timeline.operations}
    assert (streams["mul"], streams["tanh_backward"], seen) == (main, side, [side])


class TestCollectives(DistributedTest):
    device = "cpu"

    @pytest.mark.parametrize("reader", ["same_stream", "other_stream"])
    def test_blocking_call_holds_up_its_stream_only(self, reader):
        with races(reader == "other_stream"), simulate() as device:
            tensor, side = torch.ones(4), device.Stream()
            side.wait_stream(device.current_stream())
            dist.all_reduce(tensor)
            with device.stream(side if reader == "other_stream" else None):
                tensor.sum()

    @pytest.mark.parametrize("waiter", ["nobody", "reader", "another_stream"])
    def test_async_call_orders_the_stream_that_waits(self, waiter):
        with races(waiter != "reader"), simulate() as device:
            tensor = torch.ones(4)
            work = dist.all_reduce(tensor, async_op=True)
            if waiter != "nobody":
                with device.stream(device.Stream() if waiter == "another_stream" else None):
                    work.wait()
            assert tensor.sum() == 8
