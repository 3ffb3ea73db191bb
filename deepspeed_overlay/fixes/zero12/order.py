# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The order in which the ranks expect ZeRO-1/2 gradients. It changes only by what all of them have been told."""

from collections.abc import Sequence

from .buckets import Bucket, Weight, cut_into_buckets

_PATIENCE = 8  # the backwards for which a weight that no rank uses is still reduced
_PATIENCE_GROWTH = 4  # each time that such a weight is used again after all


class GradientOrder:
    """The agreed order of one optimizer's gradients, cut into the planned buckets."""

    def __init__(self, weights: Sequence[Weight], bucket_bytes: int) -> None:
        self.buckets: list[Bucket] = []
        self.bucket_of: dict[int, int] = {}  # from a weight's number to its bucket's index
        self.arrivals = [0] * len(weights)
        """For each weight, 0 or a number that sorts its gradient behind those that came earlier in this backward."""
        self._weights = weights
        self._bucket_bytes = bucket_bytes
        self._positions: dict[int, int] = {}  # of the planned weights, on the scale of the arrivals
        self._furthest_position = self._arrived = 0
        self._unused_for = [0] * len(weights)  # in backwards
        self._patience = [_PATIENCE] * len(weights)

    def note_arrival(self, number: int) -> None:
        self._furthest_position = max(self._furthest_position, self._positions.get(number, 0))
        self._arrived += 1
        self.arrivals[number] = self._furthest_position + self._arrived

    def end_backward(self, latest: Sequence[int], missed: bool) -> None:
        """``latest`` has each weight's greatest arrival on any rank. It mends an order that ``missed`` a gradient."""
        self._unused_for = [0 if used else count + 1 for used, count in zip(latest, self._unused_for, strict=True)]
        unused = [number for number in self._positions if self._unused_for[number] >= self._patience[number]]
        for number in unused:
            self._patience[number] *= _PATIENCE_GROWTH
            del self._positions[number]
        if missed or unused:
            positions = self._positions | {number: arrival for number, arrival in enumerate(latest) if arrival}
            order = sorted(positions, key=lambda number: (positions[number], number))
            self._positions = {number: index * (len(latest) + 1) for index, number in enumerate(order)}
            self.buckets = cut_into_buckets((self._weights[number] for number in order), self._bucket_bytes)
            self.bucket_of = {w.number: index for index, bucket in enumerate(self.buckets) for w in bucket.weights}
        self.arrivals = [0] * len(latest)
        self._furthest_position = self._arrived = 0
