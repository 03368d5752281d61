"""Handle SIGUSR1, which SLURM can send before a job's time limit. Training then saves a checkpoint and stops."""

import signal
import threading

near = threading.Event()


class TimeLimit(KeyboardInterrupt):
    """Training stopped with all its steps in the checkpoint. Like Ctrl-C, this does not mean the run failed."""


def listen() -> None:
    signal.signal(signal.SIGUSR1, lambda *_: near.set())
