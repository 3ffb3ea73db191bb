# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""ZeRO-3, under the switch ``event_release``: bounded prefetch, with weights and gradients released at events."""
