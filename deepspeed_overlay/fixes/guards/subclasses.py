# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Gives a weight a subclass of its own class for a while, through which a guard sees what the script does to it."""

import functools
from typing import Any


class Watched:
    """The base of the classes that guards mix into a weight's class. A weight may have several of them at once."""

    own_class: type
    mixins: tuple[type, ...]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls.own_class(*args, **kwargs)  # a copy of the weight is an ordinary one


def add_mixin(param: Any, mixin: type) -> None:
    param.__class__ = _changed(param.__class__, mixin, True)


def remove_mixin(param: Any, mixin: type) -> None:
    param.__class__ = _changed(param.__class__, mixin, False)


@functools.cache
def _changed(present_class: type, mixin: type, is_added: bool) -> type:
    own_class, others = present_class, tuple[type, ...]()
    if issubclass(present_class, Watched):
        own_class, others = present_class.own_class, tuple(each for each in present_class.mixins if each is not mixin)
    return _subclass(own_class, (mixin, *others) if is_added else others)


@functools.cache
def _subclass(own_class: type, mixins: tuple[type, ...]) -> type:
    members = {"own_class": own_class, "mixins": mixins}
    return type(own_class.__name__, (*mixins, own_class), members) if mixins else own_class
