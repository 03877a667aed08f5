"""Ray workers that are forked from a process which has already imported torch and transformers.

Those imports are most of a tiny job's time. The process that Ray starts as a worker hands its
arguments, variables and output to the server, and stays until the fork ends. Each still imports
Ray and distquant for itself.
"""

import fcntl
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

_HOOK = """
import runpy, sys

if any(word.endswith("/default_worker.py") for word in sys.argv[:1]):
    runpy.run_path({file!r})["hand_over"]({address!r})
"""


@contextmanager
def warm_workers(prefix=(), first="", **variables):
    """Give the variables to start a Ray node with. Its workers run the code `first` at the start.

    `prefix` and `variables` must be the node's, since libraries read variables on import.
    """
    # Not under pytest's folders, whose paths can be too long for a socket.
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as folder,
        socket.socket(socket.AF_UNIX) as listener,
    ):
        address = f"{folder}/socket"
        listener.bind(address)
        listener.listen()
        Path(folder, "sitecustomize.py").write_text(_HOOK.format(file=__file__, address=address))
        command = [*prefix, sys.executable, __file__, str(listener.fileno()), first]
        env = os.environ | {"OMP_NUM_THREADS": "1"} | variables
        # Leaving this block closes the server's input, at which it ends.
        with subprocess.Popen(
            command, env=env, stdin=subprocess.PIPE, pass_fds=[listener.fileno()]
        ):
            listener.close()
            yield variables | {"PYTHONPATH": folder}


def hand_over(address):
    """Send this process's streams, arguments and variables to the server. Exit with its fork."""
    with socket.socket(socket.AF_UNIX) as link:
        link.connect(address)
        socket.send_fds(link, [b"\n"], [0, 1, 2])
        start = [sys.argv, sys.path, dict(os.environ), str(Path.cwd())]
        link.sendall(json.dumps(start).encode() + b"\n")
        link.recv(1)
    os._exit(0)


def _take_over(link):
    """Make this fork stand in for the process that Ray started, which is at the end of `link`."""
    _, descriptors, _, _ = socket.recv_fds(link, 1, 3)
    for number, descriptor in enumerate(descriptors):
        os.dup2(descriptor, number)
        os.close(descriptor)
    sys.argv, path, variables, folder = json.loads(link.makefile().readline())
    os.environ.clear()
    os.environ.update(variables)
    os.chdir(folder)
    os.setpgid(0, 0)  # Ray expects each worker to lead a process group.
    sys.path[:] = [str(Path(sys.argv[0]).parent), *path]
    # When the process that Ray started is killed, its end of the link closes and kills this one.
    fcntl.fcntl(link, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(link, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(link, fcntl.F_SETFL, os.O_ASYNC)
    if select.select([link], [], [], 0)[0]:  # It was killed before we asked to be told.
        sys.exit()


def warm_up(*modules):
    """Do once, before any fork, what each job or worker would spend its first seconds on."""
    gc.set_threshold(200_000)
    for name in ("accelerate", "transformers.models.llama.modeling_llama", *modules):
        importlib.import_module(name)
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    get_checkpoint_conversion_mapping("llama")  # Its first call compiles a thousand patterns.
    gc.freeze()


def _serve(listener, first):
    """Be the server: fork a worker for each connection, until standard input closes."""
    warm_up()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # No dead worker then lingers as a zombie.
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        with listener.accept()[0] as link:
            if os.fork() == 0:
                listener.close()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                _take_over(link)
                exec(first, {})
                runpy.run_path(sys.argv[0], run_name="__main__")
                break
    os._exit(0)


if __name__ == "__main__":
    _serve(socket.socket(fileno=int(sys.argv[1])), sys.argv[2])
