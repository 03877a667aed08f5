"""The programs and rights that tests can ask for, as in `@pytest.mark.needs("strace")`.

Run as a script, this installs the Debian packages that are missing, if it can.
"""

import functools
import os
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

# Debian keeps Slurm's daemons off an ordinary user's PATH.
PATH = f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin"
# Each program comes from this Debian package.
PACKAGES = {
    "g++": "g++",
    "git": "git",
    "hostname": "hostname",
    "ip": "iproute2",
    "jq": "jq",
    "make": "make",
    "mount": "mount",
    "munged": "munge",
    "nsenter": "util-linux",
    "pdflatex": "texlive-latex-base",
    "sbatch": "slurm-wlm",
    "setpriv": "util-linux",
    "slurmctld": "slurm-wlm",
    "slurmd": "slurm-wlm",
    "strace": "strace",
    "tc": "iproute2",
    "unshare": "util-linux",
}


def apart(*set_up, namespaces=("--mount", "--uts")):
    """Return a prefix that runs a command in new namespaces, after the commands in `set_up`."""
    steps = [shlex.join(str(word) for word in command) for command in set_up]
    script = " && ".join([*steps, 'exec "$@"'])
    user = ["--map-root-user"] if os.geteuid() else []
    return ["unshare", *user, *namespaces, "sh", "-c", script, "sh"]


ONLY_LOOPBACK = apart(("ip", "link", "set", "lo", "up"), namespaces=["--net"])


@dataclass(frozen=True)
class Need:
    """What a machine must have for one kind of test."""

    programs: str  # The names are separated by spaces.
    trial: list[str] | None = None  # The kernel must let a command run under this prefix.
    root: bool = False
    instructions: str = ""  # The processor must have this instruction set.


NEEDS = {
    "git": Need("git"),
    "jq": Need("jq"),
    "vllm": Need("g++ make micromamba", instructions="avx2"),
    "strace": Need("strace", ["strace", "-o", os.devnull]),
    "mounts": Need(
        "unshare mount hostname", apart(("mount", "-t", "tmpfs", "x", "/tmp"), ("hostname", "x"))
    ),
    "latex": Need("pdflatex"),
    "minio": Need("micromamba"),
    "llama.cpp": Need("micromamba"),
    "conda": Need("micromamba make"),
    "links": Need(
        "unshare nsenter mount ip tc",
        apart(
            ("ip", "link", "add", "name", "near", "type", "veth", "peer", "name", "far"),
            ("tc", "qdisc", "add", "dev", "near", "root", "tbf", "rate", 8, "burst", 8, "limit", 8),
            namespaces=["--net"],
        ),
        root=True,
    ),
    "loopback": Need("unshare ip", ONLY_LOOPBACK),
    "slurm": Need(
        "sbatch slurmctld slurmd munged ip setpriv unshare",
        ["unshare", "--net", "--pid", "--fork", "--mount-proc"],
        root=True,
    ),
}


def missing_packages(programs):
    """Return the packages that hold those of these programs that are not installed."""
    missing = [program for program in programs if not shutil.which(program, path=PATH)]
    return sorted({PACKAGES.get(program, program) for program in missing})


@functools.cache
def lacking(name):
    """Return the packages and rights that this machine lacks for one of `NEEDS`, if any."""
    need = NEEDS[name]
    lacks = missing_packages(need.programs.split())
    if need.root and os.geteuid():
        lacks.append("root")
    if need.instructions not in Path("/proc/cpuinfo").read_text():
        lacks.append(need.instructions)
    if not lacks and need.trial and not _succeeds(*need.trial, "true", capture_output=True):
        lacks.append(f"the right to use {need.trial[0]}")
    return lacks


def _succeeds(*command, **options):
    env = os.environ | {"PATH": PATH, "DEBIAN_FRONTEND": "noninteractive"}
    return subprocess.run(command, env=env, **options).returncode == 0


def install():
    """Install the missing packages, if this is root on Debian.

    A failure is no error here, because the tests that need these packages report it.
    """
    packages = missing_packages(PACKAGES)
    if packages and os.geteuid() == 0 and shutil.which("apt-get", path=PATH):
        print("Installing", *packages, file=sys.stderr)
        _succeeds("apt-get", "update", "-qq")
        _succeeds("apt-get", "install", "-qq", "-y", "--no-install-recommends", *packages)


if __name__ == "__main__":
    install()
