"""The CPUs and memory that a Slurm job asks for, where the user names none. A site's own defaults
are often one core for eight workers."""

import argparse
import re
from contextlib import suppress
from math import ceil, inf
from typing import Any

from distquant.cluster.allocation import MIB
from distquant.cluster.slurm_queue import slurm
from distquant.config import WorkerOptions
from distquant.errors import UserError

# Options of sbatch that settle each of them.
_SETTLED_BY = {"cpus-per-task": ("--cpus-per", "-c", "--exclusive"), "mem": ("--mem=", "--mem-per")}


def defaults(options: argparse.Namespace, config: Any) -> dict[str, str]:
    """Also checks the job."""
    unset = [
        name
        for name, others in _SETTLED_BY.items()
        if not (getattr(options, name) or any(o.startswith(others) for o in options.sbatch_arg))
    ]
    if options.no_check or not isinstance(config, WorkerOptions):
        return {}
    if not (unset or hasattr(config, "dry_run")):
        return {}
    from distquant.submit.checks import checked_forecasts

    nodes, gpus = _number(options.nodes) or 1, _gpus(options) * (config.device != "cpu")
    requests = [each.request(nodes) for each in checked_forecasts(config, nodes * gpus)]
    if not (requests and unset):
        return {}
    most_cpus, most_mib = _smallest_node(options.partition, gpus)
    cpus = min(most_cpus, max(request.cpus for request in requests))
    mib = min(most_mib, 1024 * ceil(max(request.memory for request in requests) / 1024 / MIB))
    return {name: {"cpus-per-task": f"{cpus}", "mem": f"{mib}M"}[name] for name in unset}


def _gpus(options: argparse.Namespace) -> int:
    """On each node."""
    given = [o for o in options.sbatch_arg if o.startswith(("--gres=gpu", "--gpus-per-node="))]
    if text := given[-1] if given else getattr(options, "gpus-per-node"):
        return int(found[1]) if (found := re.search(r"(?:^|[:=])(\d+)(?:,|$)", text)) else 1
    return 0


def _number(text: str | None) -> int:
    return int(found[0]) if (found := re.match(r"\d+", text or "")) else 0


def _smallest_node(partition: str | None, gpus: int) -> tuple[float, float]:
    """The CPUs and MiB that every node has which could take the job. Slurm refuses any more."""
    with suppress(UserError):  # `--print` needs no Slurm
        where = [f"--partition={partition}"] if partition else []
        rows = [r.split() for r in slurm("sinfo", "-hN", "-o", "%P %c %m %G", *where).splitlines()]
        rows = [row for row in rows if partition or row[0].endswith("*")] or rows
        if sizes := [(_number(r[1]), _number(r[2])) for r in rows if not gpus or "gpu" in r[3]]:
            # A node keeps some memory for the system.
            return min(cpus for cpus, _ in sizes), int(0.9 * min(mib for _, mib in sizes))
    return inf, inf
