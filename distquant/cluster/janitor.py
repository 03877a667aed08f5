"""Clean up after a Ray that we started, even if the process that started it is killed outright.

`ray_cleanup` runs this file as a script, `janitor.py MARK FOLDER...`, which can import only the
standard library. When its standard input gives a byte or closes, the script kills the processes
that have MARK in their environment, and removes the folders. The kernel closes that input when the
parent dies.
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

# A process stuck in a device driver can't be killed, and the user shouldn't have to wait for it.
PATIENCE_SECONDS = 10
# Ray adds up to 67 bytes to our folder's path for its sockets, and a socket's path may have at most
# 103, so our folder's path must be short.
MAX_FOLDER_BYTES = 36
_MARK_VARIABLE = "DISTQUANT_PRIVATE_RAY"


@contextmanager
def ray_cleanup() -> Iterator[tuple[str, str, dict[str, str]]]:
    """Provide Ray's folder, a folder for spilled objects, and variables that mark Ray's processes.

    Start Ray with those variables. A janitor process kills the marked processes and removes the
    folders when the `with` block ends, or when this process dies.
    """
    spill_folder = tempfile.mkdtemp(prefix="dq-ray-")
    folder = spill_folder
    if len(os.fsencode(folder)) > MAX_FOLDER_BYTES:
        # Spills can be large, so they stay where TMPDIR says.
        folder = tempfile.mkdtemp(prefix="dq-ray-", dir="/tmp")

    mark = f"{_MARK_VARIABLE}={folder}"
    command = [sys.executable, "-I", "-S", __file__, mark, folder, spill_folder]
    janitor = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
    try:
        # Ray makes its own folder world-writable, so we put it inside our private one.
        # Without SPT_NOENV, a worker's process title overwrites its variables, and so the mark.
        yield f"{folder}/ray", spill_folder, {_MARK_VARIABLE: folder, "SPT_NOENV": "1"}
    finally:
        janitor.communicate(b"\n")


def marked_processes(mark: str) -> list[int]:
    """Return the ids of the live processes whose environment has `mark`, a NAME=VALUE entry."""
    pids = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # The process has ended, or is another user's.
            entries = (process / "environ").read_bytes().split(b"\0")
            if os.fsencode(mark) in entries:
                pids.append(int(process.name))
    return pids


def main(mark: str, *folders: str) -> None:
    """Wait for the parent's word or death, then kill the marked processes and remove `folders`."""
    # A scheduler signals every process of a job, and this one has to outlast the others.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    sys.stdin.buffer.read(1)

    deadline = time.monotonic() + PATIENCE_SECONDS
    pids = marked_processes(mark)
    while pids and time.monotonic() < deadline:
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.05)
        pids = marked_processes(mark)

    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
