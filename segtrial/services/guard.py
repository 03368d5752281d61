"""Run a command, and end it with all its children when this process's stdin closes or it is told to stop.

The parent holds the other end of the pipe, so no server is left running even if SIGKILL ends the parent.
"""

import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress

import psutil

_GRACE_SECONDS = 15


def main() -> int:
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    child = psutil.Popen(sys.argv[1:], stdin=subprocess.DEVNULL, start_new_session=True)

    def watch_parent() -> None:
        os.read(0, 1)
        stop.set()

    threading.Thread(target=watch_parent, daemon=True).start()
    while not stop.wait(0.2) and child.poll() is None:
        pass
    family = []
    with suppress(psutil.NoSuchProcess):
        family = [child, *child.children(recursive=True)]
    for process in family:
        with suppress(psutil.NoSuchProcess):
            process.terminate()
    for process in psutil.wait_procs(family, timeout=_GRACE_SECONDS)[1]:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    # If the child crashed, its own children can only be found through its process group.
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(child.pid, signal.SIGKILL)
    return 0 if stop.is_set() else 1


if __name__ == "__main__":
    sys.exit(main())
