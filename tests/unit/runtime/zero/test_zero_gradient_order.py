# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""A ZeRO-1/2 bucket takes one call for each owner, and the agreed order follows the ranks' gradients."""

import torch

from deepspeed_overlay.fixes.zero12.buckets import Bucket, Span, Weight
from deepspeed_overlay.fixes.zero12.order import GradientOrder
from unit.common import DistributedTest


def weight(number, *spans):
    return Weight(number, None, 0, None, torch.float32, numel=10, nbytes=40, spans=list(spans), own=None)


def planned(order):
    return [[weight.number for weight in bucket.weights] for bucket in order.buckets]


class TestGradientOrder(DistributedTest):
    world_size = 1

    def test_the_parts_of_one_owner_are_reduced_in_one_call(self):
        weights = [weight(2, Span(1, 0, 10)), weight(1, Span(0, 0, 4), Span(1, 4, 10)), weight(0, Span(0, 0, 10))]
        assert Bucket(weights).calls == [Span(0, 0, 14), Span(1, 14, 30)]

    def test_the_order_is_that_of_arrival_and_an_unused_weight_leaves_it(self):
        order = GradientOrder([weight(number, Span(0, 0, 10)) for number in range(4)], bucket_bytes=80)
        plans = []
        for arrivals in [(3, 1, 2, 0), *[(3, 1, 0)] * 8]:
            for number in arrivals:
                order.note_arrival(number)
            order.end_backward(order.arrivals, missed=not plans)
            plans.append(planned(order))
        assert plans[0] == plans[-2] == [[1, 3], [0, 2]] and plans[-1] == [[1, 3], [0]]
