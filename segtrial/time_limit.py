"""SIGUSR1, which SLURM can send before a job's time is up: training then checkpoints at its next step, and stops."""

import signal
import threading

near = threading.Event()


class TimeLimit(KeyboardInterrupt):
    """Training stopped with all its steps in the checkpoint. Like Ctrl-C, this is no failure of the run."""


def listen() -> None:
    signal.signal(signal.SIGUSR1, lambda *_: near.set())
