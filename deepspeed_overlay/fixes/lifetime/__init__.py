# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""An engine is freed with its last reference."""
