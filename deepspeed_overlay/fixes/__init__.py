# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Exactly what the patch series adds to DeepSpeed. It imports nothing else of the overlay."""
