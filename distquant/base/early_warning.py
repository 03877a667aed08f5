"""SIGUSR1 asks a job to save its place and stop, as Slurm's time limit draws near."""

import signal
import threading

from distquant.errors import Stopped

EXIT_STATUS = 75  # EX_TEMPFAIL

received = threading.Event()


def listen() -> None:
    signal.signal(signal.SIGUSR1, lambda *_: received.set())


def stop_if_received() -> None:
    if received.is_set():
        raise Stopped
