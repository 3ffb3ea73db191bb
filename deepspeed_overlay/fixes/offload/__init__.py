# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The update of an optimizer that is offloaded to the host, for every stage. It gives DeepSpeedCPUAdam's bits."""
