"""With room in its budget, ZeRO-3 reduces a micro-batch's last gradients under the next forward, to the same bits."""

from harness import DistributedTest
from harness.held_back import assert_as_when_lean, read_whole, then
from harness.older_releases import holds_reductions_back
from harness.training import forward_backward

pytestmark = holds_reductions_back


class TestTail(DistributedTest):
    world_size = 2

    def test_training(self):
        assert_as_when_lean(forward_backward, model={"streams": 2}, steps=4)

    def test_a_gradient_that_is_read_between_micro_batches_is_whole(self):
        assert_as_when_lean(then(read_whole))
