"""Find how many GPUs a Ray cluster can grow to. Importing this module does not import Ray.

Ray's own autoscalers don't publish their limits, so these are read where the autoscaler reads
them: in the file that `ray up` left on the head, or in KubeRay's RayCluster resource.
"""

import logging
import os
from http import HTTPStatus
from pathlib import Path
from typing import Any

import psutil
import yaml

from distquant.errors import first_line

log = logging.getLogger(__name__)

UNBOUNDED = 2**31 - 1  # This is KubeRay's own default for maxReplicas.
_READ_TIMEOUT_SECONDS = 120
_POD_TOKEN = "/var/run/secrets/kubernetes.io/serviceaccount/token"

AutoscalerConfig = dict[str, Any]


def scalable_gpus() -> int:
    """Return how many GPUs the connected cluster would have if it scaled up to its limit.

    That is 0 without an autoscaler or a GPU node type, and UNBOUNDED if no limit is known.
    """
    import ray
    from ray._private.state import state

    # A managed platform reports its limits to Ray, so no config has to be read there.
    reported = state.get_max_resources_from_cluster_config()
    if reported:
        return min(int(reported.get("GPU", 0)), UNBOUNDED)

    task_on_head = ray.remote(_read_gpu_limit).options(
        num_cpus=0, resources={"node:__internal_head__": 0.001}, max_retries=0
    )
    try:
        return int(ray.get(task_on_head.remote(), timeout=_READ_TIMEOUT_SECONDS))
    except ray.exceptions.RayError as error:
        # Assuming GPUs is the safer guess. If it is wrong, the wait for one soon times out. A wrong
        # guess of none would start a job on the head's CPU, which could take weeks.
        log.warning(
            "Can't read the autoscaler's limits on the head (%s), so GPUs are assumed. If the "
            "cluster has none, use --device cpu; if it has few, give --workers.",
            first_line(getattr(error, "cause", error)),
        )
        return UNBOUNDED


def most_gpus(config: AutoscalerConfig) -> int:
    """Return the head's GPUs, plus those of the largest worker nodes that the config allows."""
    node_types = config["available_node_types"]
    head_type = config["head_node_type"]

    def gpus_per_node(type_name: str) -> int:
        return int(node_types[type_name].get("resources", {}).get("GPU", 0))

    total = gpus_per_node(head_type)
    nodes_left = config.get("max_workers", UNBOUNDED)
    for type_name in sorted(node_types, key=gpus_per_node, reverse=True):
        default_limit = 0 if type_name == head_type else nodes_left
        nodes = min(nodes_left, node_types[type_name].get("max_workers", default_limit))
        total += nodes * gpus_per_node(type_name)
        nodes_left -= nodes
    return min(total, UNBOUNDED)


def _read_gpu_limit() -> int:
    """Return the autoscaler's limit on GPUs, or 0 if there is none. This must run on the head."""
    config = _launcher_config() or _kuberay_config()
    return most_gpus(config) if config else 0


def _launcher_config() -> AutoscalerConfig | None:
    """Read the file that `ray start --autoscaling-config` gave this cluster's monitor, if any."""
    import ray

    this_cluster = f"--gcs-address={ray.get_runtime_context().gcs_address}"
    for process in psutil.process_iter(["cmdline"]):
        words = process.info["cmdline"] or []
        if this_cluster not in words:
            continue
        for word in words:
            flag, _, file = word.partition("=")
            if flag == "--autoscaling-config":
                path = Path(process.cwd(), Path(file).expanduser())
                return yaml.safe_load(path.read_bytes())
    return None


def _kuberay_config() -> AutoscalerConfig | None:
    """Ask Kubernetes for this cluster's limits. Return None unless KubeRay autoscales it."""
    name = os.environ.get("RAY_CLUSTER_NAME")  # KubeRay sets this in every pod.
    if not name:
        return None
    import requests
    from ray.autoscaler._private.kuberay import autoscaling_config, node_provider

    # KubeRay lets the head read its RayCluster when it autoscales. So if the head has no
    # permission, or no credentials at all, the cluster doesn't autoscale.
    try:
        # Only newer versions of Ray have a name for this path.
        token_path = getattr(node_provider, "IN_CLUSTER_TOKEN_PATH", _POD_TOKEN)
        namespace = Path(token_path).with_name("namespace").read_text()
        cluster = node_provider.KubernetesHttpApiClient(namespace).get(f"rayclusters/{name}")
    except FileNotFoundError:
        return None
    except requests.HTTPError as error:
        if error.response is not None and error.response.status_code == HTTPStatus.FORBIDDEN:
            return None
        raise

    if not cluster["spec"].get("enableInTreeAutoscaling"):
        return None
    cluster["spec"].setdefault("workerGroupSpecs", [])
    return autoscaling_config._derive_autoscaling_config_from_ray_cr(cluster)
