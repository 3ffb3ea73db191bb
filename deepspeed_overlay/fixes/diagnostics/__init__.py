# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""What the log says about a running job. Nothing here changes a result or a collective."""
