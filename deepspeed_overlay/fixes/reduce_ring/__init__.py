# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""ZeRO-1/2: half the bytes, and backward runs on past a late reduction."""
