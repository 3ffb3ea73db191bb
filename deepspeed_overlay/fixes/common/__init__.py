# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""What the fixes share. It imports none of them."""
