"""A signal ends a command with 130, wherever it arrives."""

import subprocess
import sys

import pytest

SIGNAL = "import os, signal, time\ndef stop():\n    os.kill(os.getpid(), signal.SIGTERM)\n    time.sleep(0.2)\n"
MODULES = {
    "in an import that swallows errors": "try:\n    stop()\nexcept BaseException:\n    pass\n",
    "twice in an import that hangs": "stop()\nstop()\ntime.sleep(600)\n",
    "in a finaliser": "class Work:\n    def __del__(self):\n        stop()\n",
}
COMMAND = """
import sys, time
from segtrial import api
from segtrial.cli.main import main

def clean(**_):
    import library
    getattr(library, "Work", object)()
    time.sleep(600)

api.clean, sys.argv[1:] = clean, ["clean"]
main()
"""


@pytest.mark.parametrize("moment", MODULES)
def test_sigterm_is_never_lost(tmp_path, moment):
    (tmp_path / "library.py").write_text(SIGNAL + MODULES[moment])
    done = subprocess.run([sys.executable, "-c", COMMAND], cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stderr) == (130, "Error: Interrupted. Run the same command to resume.\n")
