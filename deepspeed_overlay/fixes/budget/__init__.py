# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Spends the spare part of ``memory_budget`` on whatever saves the most time."""
