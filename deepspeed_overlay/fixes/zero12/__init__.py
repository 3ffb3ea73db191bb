# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""ZeRO-1/2, under the switch ``reduce_ring``: each gradient is reduced to its owner, and backward doesn't wait."""
