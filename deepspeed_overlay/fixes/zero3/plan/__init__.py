# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""What ZeRO-3 sends, and in which order. These modules import no torch, and compute the same on every rank."""
