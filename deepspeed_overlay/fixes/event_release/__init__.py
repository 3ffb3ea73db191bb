# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""ZeRO-3: bounded prefetch, with weights and gradients released at events."""
