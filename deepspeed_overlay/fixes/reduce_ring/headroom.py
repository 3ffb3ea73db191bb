# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""How many bytes of gradients may be in flight without raising the peak above stock's.

Stock holds its buckets all through backward, so that much is always free. Beyond it we may use what lies between
the memory in use and the most that has been, less the largest rise seen from one look to the next.
"""

from ..common.memory import allocated_bytes


class Headroom:
    """A running estimate of the memory that is free under the peak, during backward."""

    def __init__(self, stock_bytes: int) -> None:
        self.stock_bytes = stock_bytes
        self._rise = 0
        self._allocated: int | None = None

    def bytes_free(self, own_bytes: int) -> int:
        """``own_bytes`` are about to be in flight, and count as free."""
        allocated, peak = allocated_bytes()
        if self._allocated is not None:
            self._rise = max(self._rise, allocated - self._allocated)
        self._allocated = allocated - own_bytes
        return max(self.stock_bytes, peak - self._allocated - self._rise)

    def end_backward(self) -> None:
        self._allocated = None
