# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The order in which the ranks expect ZeRO-1/2 gradients. It changes only by what all of them have been told."""

from collections.abc import Sequence

from .buckets import Bucket, Weight, cut_into_buckets

_PATIENCE = 8  # backwards for which a weight that no rank uses is still sent
_PATIENCE_GROWTH = 4  # each time that it comes back after all


class SendOrder:
    """The agreed order of one optimizer's gradients, cut into buckets."""

    def __init__(self, weights: Sequence[Weight], bucket_bytes: int) -> None:
        self.buckets: list[Bucket] = []
        self.bucket_of: dict[int, int] = {}
        self.arrivals = [0] * len(weights)
        """By weight: 0, or a number that sorts it behind every gradient that came before it in this backward."""
        self._weights = weights
        self._bucket_bytes = bucket_bytes
        self._places: dict[int, int] = {}  # on the scale of the arrivals
        self._furthest = self._count = 0
        self._idle = [0] * len(weights)
        self._patience = [_PATIENCE] * len(weights)

    def note_arrival(self, number: int) -> None:
        self._furthest = max(self._furthest, self._places.get(number, 0))
        self._count += 1
        self.arrivals[number] = self._furthest + self._count

    def end_backward(self, latest: Sequence[int], missed: bool) -> None:
        """``latest`` are the greatest arrivals of any rank. They mend an order that ``missed`` a gradient."""
        self._idle = [0 if arrival else idle + 1 for arrival, idle in zip(latest, self._idle, strict=True)]
        unused = [number for number in self._places if self._idle[number] >= self._patience[number]]
        for number in unused:
            self._patience[number] *= _PATIENCE_GROWTH
            del self._places[number]
        if missed or unused:
            places = self._places | {number: arrival for number, arrival in enumerate(latest) if arrival}
            order = sorted(places, key=lambda number: (places[number], number))
            self._places = {number: place * (len(latest) + 1) for place, number in enumerate(order)}
            self.buckets = cut_into_buckets((self._weights[number] for number in order), self._bucket_bytes)
            self.bucket_of = {w.number: index for index, bucket in enumerate(self.buckets) for w in bucket.weights}
        self.arrivals = [0] * len(latest)
        self._furthest = self._count = 0
