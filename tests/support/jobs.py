"""distquant jobs that a test can hold still at any file operation, to do them some harm.

Each is forked from one process that has imported torch, so it starts at once, with one thread.
"""

import json
import os
import re
import signal
import subprocess
import sys
import threading
import traceback
from contextlib import contextmanager, suppress
from pathlib import Path

from warm_workers import warm_up

DEADLINE_SECONDS = 600
_CHANGES = ("os.rename", "os.remove", "os.mkdir", "os.rmdir", "socket.connect")
_IMPORTS = (
    "datasets",
    "distquant.cli.summary",
    "distquant.writers.hf",
    "distquant.writers.tensorrt_llm",
)


class Job:
    """One forked command. Its `status` is None while it is running or held."""

    def __init__(self, server, folder):
        self._server = server
        self._folder = folder
        self.pid = int(server.stdout.readline())
        self.status = None

    @property
    def out(self):
        return (self._folder / "out").read_text()

    @property
    def err(self):
        return (self._folder / "err").read_text()

    @property
    def operations(self):
        """The job's file and network operations so far.

        Examples are `open PATH` (for writing), `os.rename PATH` (the new name), `socket.connect`.
        """
        return (self._folder / "operations").read_text().splitlines()

    @property
    def workers(self):
        """The host, process id and GPUs of each worker that the job has logged."""
        matches = re.findall(r"Worker \d+: (\S+), pid (\d+)(?:, GPU (\S+))?,", self.err)
        return [(host, int(pid), gpus) for host, pid, gpus in matches]

    def wait(self):
        """Wait until the job is held, or has ended."""
        word = self._server.stdout.readline().strip()
        self.status = None if word == "held" else int(word)

    def finish(self, status=0):
        """Let the job go on to its end. A `status` of None allows any."""
        if self.status is None:
            self._server.stdin.write("\n")
            self.wait()
        assert status in (None, self.status), self.err
        return self

    def kill(self):
        os.kill(self.pid, signal.SIGKILL)
        self.wait()
        assert self.status == -signal.SIGKILL


class Jobs:
    """A handle on the server process, which forks one job at a time."""

    def __init__(self, server, folder):
        self._server = server
        self._folder = folder
        self._count = 0

    def run(self, *args, status=0, **variables):
        """Run a command to its end, which must have this exit `status`."""
        return self._start(args, None, 0, variables).finish(status)

    @contextmanager
    def held(self, *args, before, nth=1, **variables):
        """Provide a job that is held before its `nth` operation that matches `before`."""
        job = self._start(args, before, nth, variables)
        assert job.status is None, f"it never came to {before}:\n{job.err}"
        try:
            yield job
        finally:
            if job.status is None:
                job.kill()

    def killed(self, *args, before, nth, **variables):
        """Run a job, and kill it where `held` would hold it, unless it has ended by then."""
        job = self._start(args, before, nth, variables)
        if job.status is None:
            job.kill()
        return job

    def as_they_see(self, path):
        """Return a path that leads to what the jobs see at `path`, through their own mounts."""
        return Path(f"/proc/{self._server.pid}/root{path}")

    def _start(self, args, before, nth, variables):
        self._count += 1
        folder = self._folder / str(self._count)
        folder.mkdir()
        request = [str(folder), list(map(str, args)), before, nth, variables]
        self._server.stdin.write(json.dumps(request) + "\n")
        job = Job(self._server, folder)
        job.wait()
        return job


@contextmanager
def forked_jobs(folder, prefix=(), **variables):
    """Provide a `Jobs`, whose server runs under `prefix`, with `variables` set from its start."""
    # Ray's switches are left to distquant, or to the cluster that a job joins.
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    env = inherited | {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"} | variables
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen([*prefix, sys.executable, __file__], env=env, **pipes) as server:
        yield Jobs(server, folder)


def _serve():
    """Be the server: fork a job for each request, and print its exit status."""
    warm_up(*_IMPORTS)
    for line in sys.stdin:
        pid = os.fork()
        if pid == 0:
            try:
                _be_job(*json.loads(line))
            except SystemExit as end:
                sys.stdout.flush()
                os._exit(end.code)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
        _, wait_status = os.waitpid(pid, 0)
        print(os.waitstatus_to_exitcode(wait_status), flush=True)


def _be_job(folder, args, before, nth, variables):
    """Run a command in this fork. Log its operations, and stop at the chosen one until told."""
    from distquant import cli

    from_test = os.dup(0)
    to_test = os.dup(1)
    os.write(to_test, b"%d\n" % os.getpid())
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    out, err, log = (
        os.open(f"{folder}/{name}", os.O_WRONLY | os.O_CREAT)
        for name in ("out", "err", "operations")
    )
    os.dup2(out, 1)
    os.dup2(err, 2)
    matches = []
    one_at_a_time = threading.RLock()
    pid = os.getpid()

    def watch(event, details):
        writes = event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR)
        if not (writes or event in _CHANGES) or os.getpid() != pid:
            return
        target = details[1] if event in ("os.rename", "socket.connect") else details[0]
        operation = f"{event} {target}"
        with one_at_a_time:
            os.write(log, f"{operation}\n".encode())
            if before is not None and re.search(before, operation):
                matches.append(operation)
                if len(matches) == nth:
                    os.write(to_test, b"held\n")
                    os.read(from_test, 1)

    os.environ.update(variables)
    sys.argv[1:] = args
    sys.dont_write_bytecode = True
    signal.alarm(DEADLINE_SECONDS)
    sys.addaudithook(watch)
    cli.run_process()


if __name__ == "__main__":
    with suppress(BrokenPipeError):
        _serve()
    os._exit(0)
