"""A faster start for the processes that segtrial itself starts. A user's script or notebook is left as it is."""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_NEW_OBJECTS = 20_000
_KERAS_EXTRAS = ("matplotlib.pyplot", "scipy.signal", "sklearn")
"""Keras imports these for its galleries, audio files and scikit-learn wrappers, and works without them."""
_own_process = False


def claim_process() -> None:
    """Call this first in a process that runs nothing but segtrial."""
    global _own_process
    _own_process = True
    collect_less_garbage()


def collect_less_garbage() -> None:
    """Make Python's garbage collector run less often, which saves seconds at start-up and on exit.

    Importing TensorFlow, Prefect and MLflow makes a million objects that last as long as the process. By default Python
    searches them for garbage many times.
    """
    gc.set_threshold(_NEW_OBJECTS)
    atexit.register(gc.freeze)


@contextmanager
def without_keras_extras() -> Iterator[None]:
    """Make `_KERAS_EXTRAS` fail to import inside the block. Afterwards they import as usual.

    This saves each process about a second and over 100 MB of memory.
    """
    hidden = [name for name in _KERAS_EXTRAS if _own_process and name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]
