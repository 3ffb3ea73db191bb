"""Lets ranks of one machine play several nodes, and tiny models send only their changed weights."""

import contextlib
from unittest import mock

import deepspeed.comm as dist

from .subject import mechanism
from .training import LAYER


@contextlib.contextmanager
def on_hosts(names):
    """`names` has a letter for each rank. A process keeps what it has found, so each layout has its own record."""
    findings = _FINDINGS.setdefault(names, {})
    with (
        mock.patch("socket.gethostname", lambda: names[dist.get_rank()]),
        mock.patch.object(mechanism("common.nodes"), "_findings", findings),
    ):
        yield


_FINDINGS = {}


@contextlib.contextmanager
def on_nodes(count):
    """Buckets are small enough that shares wait for one that goes the other way."""
    with (
        on_hosts("".join(letter * (dist.get_world_size() // count) for letter in "abcd"[:count])),
        mock.patch.object(mechanism("zero12.setup"), "_BUCKET_BYTES", 4 * LAYER),
        mock.patch.object(mechanism("zero12.by_node_sender"), "_LATENCY_BYTES_PER_NODE", 0),
    ):
        yield


@contextlib.contextmanager
def slow_link(seconds_for_changes=0, spare_bytes=2**40):
    """By the fix's clock, a plain gather of the weights takes a second. Yields a list of what each gather sent."""
    module, sent, now = mechanism("zero12.weight_gather"), [], [0]

    def watched(method, what, seconds):
        real = getattr(module._GroupGather, method)

        def call(*args):
            sent.append(what)
            now[0] += seconds
            return real(*args)

        return mock.patch.object(module._GroupGather, method, call)

    with (
        mock.patch.multiple(module, _LEAST_BYTES=0, _NUMEL_OF_A_PIECE=3 * LAYER + 8, _spare_bytes=lambda: spare_bytes),
        mock.patch.object(module, "time", mock.Mock(perf_counter=lambda: now[0])),
        watched("_gather_all", "all", 1),
        watched("_gather_changes", "changes", seconds_for_changes),
    ):
        yield sent
