"""A worker thread that is as late as it can be: it runs a job only when the host waits for it."""

from collections import deque
from concurrent.futures import Future


class LateWorker:
    def __init__(self, *_):
        self._jobs = deque()

    def submit(self, function, *args):
        future = Future()
        finished = future.result

        def result():
            while not future.done():
                oldest, call, arguments = self._jobs.popleft()
                oldest.set_result(call(*arguments))
            return finished()

        future.result = result
        self._jobs.append((future, function, args))
        return future
