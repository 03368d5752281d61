"""Run one side of a comparison in a process of its own. Linux only."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

import psutil

# What segtrial sets for itself with `mallopt`.
ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": 32 * 2**20, "MALLOC_TRIM_THRESHOLD_": 2**30, "MALLOC_TOP_PAD_": 64 * 2**20}
# A small launcher, since a process's peak memory starts at that of its parent.
_MEASURED = (
    "import os, sys; _, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0);"
    "print(usage.ru_maxrss * 1024 / 1e6); sys.exit(os.waitstatus_to_exitcode(status))"
)


@dataclass(frozen=True)
class Outcome:
    results: list[dict]
    """Those that the process printed, even if it failed later."""
    exit_code: int | None
    """None if it ran out of time."""
    log: str


def command_for(python: str, module: str, function: str, arguments: Mapping[str, object]) -> list[str]:
    """The command that calls a function of a module in `benchmarks` which ends with `side.serve`."""
    return [python, "-m", f"benchmarks.{module}", function, json.dumps(arguments, default=str)]


def run(command: list[str], seconds: float | None = None) -> Outcome:
    """After `seconds`, the process is killed with all that it started, so that none of them still holds a GPU."""
    environment = os.environ | {name: str(value) for name, value in ALLOCATOR.items()}
    with tempfile.TemporaryFile("w+") as printed, tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(command, stdout=printed, stderr=log, env=environment)
        try:
            exit_code = process.wait(seconds)
        except subprocess.TimeoutExpired:
            exit_code, parent = None, psutil.Process(process.pid)
            for each in (parent, *parent.children(recursive=True)):
                with suppress(psutil.NoSuchProcess):
                    each.kill()
            process.wait()
        printed.seek(0)
        log.seek(0)
        # Libraries print to stdout too.
        results = [json.loads(line) for line in printed if line.startswith("{") and line.endswith("}\n")]
        return Outcome(results, exit_code, log.read())


def call(python: str, module: str, function: str, **arguments: object) -> dict:
    """The function's result. If it fails, so does the benchmark."""
    outcome = run(command_for(python, module, function, arguments))
    if outcome.exit_code:
        sys.exit(outcome.log)
    return outcome.results[-1]


def whole_command(*command: object) -> dict:
    """Its seconds, its peak memory, and the JSON that it prints."""
    started = time.perf_counter()
    done = subprocess.run([sys.executable, "-S", "-c", _MEASURED, *map(str, command)], capture_output=True)
    seconds = time.perf_counter() - started
    if done.returncode:
        sys.exit(done.stderr.decode())
    *printed, peak = done.stdout.splitlines()
    return json.loads(b"".join(printed)) | {"seconds": seconds, "peak_mb": float(peak)}
