"""Choose the CPUs and memory that a Slurm job asks for, where the user names none.

A site's own defaults are often one core, even for eight workers.
"""

import argparse
import re
from math import ceil, inf
from typing import Any

from distquant.cluster.allocation import MIB
from distquant.cluster.slurm_queue import run_slurm
from distquant.config import WorkerOptions
from distquant.errors import UserError

# An --sbatch-arg that starts in one of these ways also decides the resource.
_ALSO_SET_BY = {
    "cpus-per-task": ("--cpus-per", "-c", "--exclusive"),
    "mem": ("--mem=", "--mem-per"),
}
_USABLE_SHARE_OF_MEMORY = 0.9  # A node keeps some memory for the system.


def default_resources(options: argparse.Namespace, config: Any) -> dict[str, str]:
    """Check the job, and return sbatch's `cpus-per-task` and `mem`, if the user has not set them.

    The values are what `--dry-run` estimates, as far as the partition's smallest node has them.
    """
    if options.no_check or not isinstance(config, WorkerOptions):
        return {}
    unset = [name for name in _ALSO_SET_BY if not _is_set(options, name)]
    has_checks = hasattr(config, "dry_run")
    if not unset and not has_checks:
        return {}
    from distquant.submission.checks import checked_forecasts

    nodes = _leading_number(options.nodes) or 1
    gpus_per_node = 0 if config.device == "cpu" else _gpus_per_node(options)
    forecasts = checked_forecasts(config, nodes * gpus_per_node)
    requests = [forecast.request(nodes) for forecast in forecasts]
    if not requests or not unset:
        return {}

    cpus_needed = max(request.cpus for request in requests)
    gib_needed = ceil(max(request.memory for request in requests) / 1024 / MIB)
    node_cpus, node_mib = _smallest_node(options.partition, needs_gpus=gpus_per_node > 0)
    values = {
        "cpus-per-task": str(min(node_cpus, cpus_needed)),
        "mem": f"{min(node_mib, 1024 * gib_needed)}M",
    }
    return {name: values[name] for name in unset}


def _is_set(options: argparse.Namespace, resource: str) -> bool:
    """Return whether the user has decided a resource, by our flag or through --sbatch-arg."""
    if getattr(options, resource):
        return True
    return any(option.startswith(_ALSO_SET_BY[resource]) for option in options.sbatch_arg)


def _gpus_per_node(options: argparse.Namespace) -> int:
    """Return the number of GPUs that the job asks for on each node."""
    request = getattr(options, "gpus-per-node")
    for option in options.sbatch_arg:
        if option.startswith(("--gres=gpu", "--gpus-per-node=")):
            request = option
    if not request:
        return 0
    # The count comes last, as in `8`, `h100:8` or `--gres=gpu:8`. Without one, Slurm takes 1.
    count = re.search(r"(?:^|[:=])(\d+)(?:,|$)", request)
    return int(count[1]) if count else 1


def _leading_number(text: str | None) -> int:
    """Return the number with which a value such as `2-4` or `64+` starts, or 0 if there is none."""
    match = re.match(r"\d+", text or "")
    return int(match[0]) if match else 0


def _smallest_node(partition: str | None, needs_gpus: bool) -> tuple[float, float]:
    """Return the CPUs and MiB that a job can have on any suitable node. Slurm would refuse more.

    Both are infinite if Slurm can't tell us.
    """
    command = ["sinfo", "-hN", "-o", "%P %c %m %G"]
    if partition:
        command.append(f"--partition={partition}")
    try:
        rows = [line.split() for line in run_slurm(*command).splitlines()]
    except UserError:  # `--print` must work where there is no Slurm.
        return inf, inf
    if not partition:
        in_default_partition = [row for row in rows if row[0].endswith("*")]
        rows = in_default_partition or rows

    cpu_counts = []
    memory_sizes = []
    for _, cpus, mib, *resources in rows:
        if not needs_gpus or "gpu" in resources[0]:
            cpu_counts.append(_leading_number(cpus))
            memory_sizes.append(_leading_number(mib))
    if not cpu_counts:
        return inf, inf
    return min(cpu_counts), int(_USABLE_SHARE_OF_MEMORY * min(memory_sizes))
