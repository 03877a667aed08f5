"""How far a cluster can grow. Importing this module does not import Ray.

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

UNBOUNDED = 2**31 - 1  # KubeRay's own default for maxReplicas
READ_SECONDS = 120
_POD_TOKEN = "/var/run/secrets/kubernetes.io/serviceaccount/token"

AutoscalerConfig = dict[str, Any]


def scalable_gpus() -> int:
    """The most GPUs that the connected cluster's autoscaler could bring it to.

    That is 0 without an autoscaler or a GPU node type, and UNBOUNDED if no limit is known.
    """
    import ray
    from ray._private.state import state

    # A managed platform reports its limits to Ray.
    if reported := state.get_max_resources_from_cluster_config():
        return min(int(reported.get("GPU", 0)), UNBOUNDED)
    on_head = ray.remote(_limit_on_head).options(
        num_cpus=0, resources={"node:__internal_head__": 0.001}, max_retries=0
    )
    try:
        return int(ray.get(on_head.remote(), timeout=READ_SECONDS))
    except ray.exceptions.RayError as error:
        # Waiting for a GPU ends at a deadline, while a run on the head's CPU could take weeks.
        log.warning(
            "Can't read the autoscaler's limits on the head (%s), so GPUs are assumed. If the "
            "cluster has none, use --device cpu; if it has few, give --workers.",
            first_line(getattr(error, "cause", error)),
        )
        return UNBOUNDED


def most_gpus(config: AutoscalerConfig) -> int:
    """The GPUs of the head node, plus those of the largest worker nodes that the limits allow."""
    kinds = config["available_node_types"]
    gpus = {name: int(kind.get("resources", {}).get("GPU", 0)) for name, kind in kinds.items()}
    head, room = config["head_node_type"], config.get("max_workers", UNBOUNDED)
    total = gpus[head]
    for name in sorted(gpus, key=gpus.__getitem__, reverse=True):
        nodes = min(room, kinds[name].get("max_workers", 0 if name == head else room))
        total, room = total + nodes * gpus[name], room - nodes
    return min(total, UNBOUNDED)


def _limit_on_head() -> int:
    config = _launcher_config() or _kuberay_config()
    return most_gpus(config) if config else 0


def _launcher_config() -> AutoscalerConfig | None:
    """The file that `ray start --autoscaling-config` handed to this cluster's monitor process."""
    import ray

    ours = f"--gcs-address={ray.get_runtime_context().gcs_address}"
    for process in psutil.process_iter(["cmdline"]):
        words = process.info["cmdline"] or []
        for flag, _, file in (word.partition("=") for word in words):
            if flag == "--autoscaling-config" and ours in words:
                return yaml.safe_load(Path(process.cwd(), Path(file).expanduser()).read_bytes())
    return None


def _kuberay_config() -> AutoscalerConfig | None:
    if not (name := os.environ.get("RAY_CLUSTER_NAME")):  # KubeRay sets this in every pod
        return None
    import requests
    from ray.autoscaler._private.kuberay import autoscaling_config, node_provider

    # KubeRay lets the head read its RayCluster when it autoscales. Otherwise the head may have
    # no permission, or no credentials at all.
    try:
        token = getattr(node_provider, "IN_CLUSTER_TOKEN_PATH", _POD_TOKEN)  # new Rays name it
        namespace = Path(token).with_name("namespace").read_text()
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
