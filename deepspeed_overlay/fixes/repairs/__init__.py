# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Small faults of DeepSpeed itself, a file each."""
