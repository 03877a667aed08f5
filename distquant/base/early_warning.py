"""SIGUSR1 asks a job to save its progress and stop, as Slurm's time limit draws near."""

import signal
import threading

from distquant.errors import Stopped

EXIT_STATUS = 75  # This is EX_TEMPFAIL, which tells the caller to try again.

received = threading.Event()


def listen() -> None:
    """Make SIGUSR1 set the `received` event, instead of ending the process."""
    signal.signal(signal.SIGUSR1, lambda *_: received.set())


def stop_if_received() -> None:
    """Raise `Stopped` if SIGUSR1 has arrived. Call this where the job's progress is saved."""
    if received.is_set():
        raise Stopped
