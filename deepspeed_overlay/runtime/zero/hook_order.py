# SPDX-License-Identifier: Apache-2.0
"""Lets the user's gradient hooks see, and change, a gradient that is reduced the moment it arrives."""

from collections.abc import Iterable

from torch.utils.hooks import RemovableHandle


def run_last(handles: Iterable[RemovableHandle]) -> None:
    """Move these hooks behind any that were registered after them."""
    for handle in handles:
        hooks = handle.hooks_dict_ref()
        if hooks is not None and len(hooks) > 1 and handle.id in hooks:
            hooks[handle.id] = hooks.pop(handle.id)  # autograd doesn't see move_to_end()
