"""Clean up after a private Ray, even when its driver was killed outright.

Run as a script, with the standard library only: `janitor.py MARK FOLDER...`. It waits until its
standard input gives a byte or closes, which the kernel sees to when the driver dies.
"""

import os
import shutil
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

# A process stuck in a device driver can't be killed; don't make the user wait on it.
PATIENCE_SECONDS = 10


def marked_processes(mark: str) -> list[int]:
    """The live processes that inherited `mark`, a NAME=VALUE entry, in their environment."""
    pids = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # it has ended, or is another user's
            if os.fsencode(mark) in (process / "environ").read_bytes().split(b"\0"):
                pids.append(int(process.name))
    return pids


def main(mark: str, *folders: str) -> None:
    # A scheduler signals every process of a job, and this one has to outlast the others.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    sys.stdin.buffer.read(1)
    deadline = time.monotonic() + PATIENCE_SECONDS
    while (pids := marked_processes(mark)) and time.monotonic() < deadline:
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.05)
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
