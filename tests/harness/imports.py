import contextlib
import gc


@contextlib.contextmanager
def quick_imports():
    """Keeps the collector off what is imported here, for good. It takes a third of the time of importing DeepSpeed."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
