"""Clean up after a Ray that we started, even if the process that started it is killed outright.

`swept_up` runs this file as a script, which has only the standard library: `janitor.py MARK
FOLDER...`. The script sweeps once its standard input gives a byte or closes. The kernel closes
that input when the parent dies.
"""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# A process stuck in a device driver can't be killed; don't make the user wait on it.
PATIENCE_SECONDS = 10
# Ray's sockets lie up to 67 bytes below our folder, and a socket's path may have 103.
MAX_FOLDER_BYTES = 36


@contextmanager
def swept_up() -> Iterator[tuple[str, str, dict[str, str]]]:
    """Give Ray's folder, a folder for spilled objects, and variables that mark Ray's processes.

    The janitor ends those processes and removes the folders, however this process ends.
    """
    folder = spills = tempfile.mkdtemp(prefix="dq-ray-")
    if len(os.fsencode(folder)) > MAX_FOLDER_BYTES:
        # Spills can be large, so they stay where TMPDIR says.
        folder = tempfile.mkdtemp(prefix="dq-ray-", dir="/tmp")
    name = "DISTQUANT_PRIVATE_RAY"
    command = [sys.executable, "-I", "-S", __file__, f"{name}={folder}", folder, spills]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
    try:
        # Ray makes its own folder world-writable, so we put it inside our private one.
        # Without SPT_NOENV, a worker's process title overwrites its variables, and so the mark.
        yield f"{folder}/ray", spills, {name: folder, "SPT_NOENV": "1"}
    finally:
        process.communicate(b"\n")


def marked_processes(mark: str) -> list[int]:
    """The live processes that inherited `mark`, a NAME=VALUE entry, in their environment."""
    pids = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # the process has ended, or is another user's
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
