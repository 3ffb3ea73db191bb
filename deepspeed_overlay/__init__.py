"""Event-ordered fixes for DeepSpeed's ZeRO. ``enable`` and its error are the whole Python interface."""

# Every interpreter start imports this module through the .pth hook, so it imports nothing at the top.

__all__ = ["UnsupportedDeepSpeedError", "enable"]


class UnsupportedDeepSpeedError(RuntimeError):
    """The installed DeepSpeed is not one that the overlay can fix. Nothing was changed."""


def enable() -> None:
    """Put the fixes in force for every engine created from now on.

    Needed only where Python doesn't read ``.pth`` files. It may be called any number of times, and does nothing
    under ``DS_OVERLAY=0`` or on a DeepSpeed that carries the patch series.

    Raises:
        UnsupportedDeepSpeedError: DeepSpeed is missing, or is not a supported release.
    """
    from . import activation, import_hook
    from .observe.steps import observe_if_asked

    try:
        activation.activate()
    finally:
        import_hook.install()  # for the fix to torch, which needs no DeepSpeed
    observe_if_asked()
