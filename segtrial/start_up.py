"""Python's garbage collector, set for the processes that segtrial itself starts."""

import atexit
import gc

_NEW_OBJECTS = 20_000


def collect_less_garbage() -> None:
    """Importing TensorFlow, Prefect and MLflow makes a million objects that last as long as the process.

    By default Python searches them for garbage many times during the imports and again on exit, which takes seconds.
    """
    gc.set_threshold(_NEW_OBJECTS)
    atexit.register(gc.freeze)
