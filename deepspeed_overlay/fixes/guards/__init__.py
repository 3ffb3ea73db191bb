# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Guards notice what a script does to weights and gradients. They report it, and the stages decide what follows."""
