"""The streams of a backward pass, after "Stream semantics of backward passes" in torch's CUDA notes.

Each node runs on the stream of its forward operation, after the nodes that feed it. A gradient that crosses streams is
recorded on its consumer's. The roots wait for the caller's stream, and the caller's waits for every leaf's.
"""

import bisect
import functools
from collections import defaultdict

import torch
from harness.subject import mechanism

from .kernels import tensors_in


class BackwardPass:
    def __init__(self, timeline, memory, roots):
        self._timeline = timeline
        self._memory = memory
        self._caller = timeline.current
        self._streams = self._find_streams(roots)
        self._feeds = defaultdict(list)  # node -> [(clock of a node that fed it, the blocks that it fed)]
        self._running = None
        self._outputs = []
        for root in roots:
            self._feeds[root].append((self._caller.clock, []))

    def run(self, engine_call):
        if set(self._streams.values()) <= {self._caller}:
            return self._with_catch_up(lambda: None, engine_call)
        hooks = [node.register_prehook(lambda _: self._catch_up()) for node in self._streams]
        hooks += [node.register_hook(functools.partial(self._ran, node)) for node in self._streams]
        mechanism("guards.backward_hooks").discount_hooks(len(hooks))
        try:
            return self._with_catch_up(self._catch_up, engine_call)
        finally:
            self._finish()
            for hook in hooks:
                hook.remove()

    def _with_catch_up(self, catch_up, engine_call):
        outer, self._timeline.catch_up = self._timeline.catch_up, catch_up
        try:
            return engine_call()
        finally:
            self._timeline.catch_up = outer

    def _find_streams(self, roots):
        created, todo = {root: root._sequence_nr() for root in roots}, list(roots)
        while todo:
            node = todo.pop()
            for child, _ in node.next_functions:
                if child is None:
                    continue
                if child not in created:
                    todo.append(child)
                # A leaf's node carries no sequence number of its own: it is made by the leaf's first use.
                own = node._sequence_nr() if hasattr(child, "variable") else child._sequence_nr()
                created[child] = min(own, created.get(child, own))
        switches = self._timeline.switches
        return {
            node: switches[bisect.bisect_right(switches, number, key=lambda switch: switch[0]) - 1][1]
            for node, number in created.items()
        }

    def _catch_up(self):
        node = torch._C._current_autograd_node()
        if node is self._running:
            return
        if node not in self._streams:
            self._finish()  # the final callbacks run on the caller's stream
            return
        self._leave()
        self._running = node
        self._timeline.current = self._streams[node]
        for clock, _ in self._feeds.pop(node, []):
            self._streams[node].follow(clock)

    def _ran(self, node, gradients, _):
        stream = self._streams[node]
        for (child, _), gradient in zip(node.next_functions, gradients, strict=False):
            if child is None:
                continue
            blocks = [self._memory.block(tensor) for tensor in tensors_in(gradient)]
            if self._streams[child] is not stream:
                for block in blocks:
                    block.recorded.add(self._streams[child])
            # torch sums the gradients of one input on the consumer's stream. Here the sum runs on the last producer's.
            for clock, earlier in self._feeds[child]:
                stream.follow(clock)
                for block in earlier:
                    block.recorded.add(stream)
            self._outputs.append((child, blocks))

    def _leave(self):
        for child, blocks in self._outputs:
            self._feeds[child].append((self._streams[self._running].clock, blocks))
        self._outputs = []

    def _finish(self):
        if self._running is not None:
            self._leave()
            self._running = None
            self._timeline.current = self._caller
            for node, stream in self._streams.items():
                if not node.next_functions:
                    self._caller.follow(stream.clock)
