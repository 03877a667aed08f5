"""Clusters that scale up from zero, with Ray's real autoscaler."""

import subprocess
import sys

import pytest
from helpers import digests, distquant_process
from ray_job_cluster import autoscaling_cluster, client_environment
from ring_case import with_one_thread

from distquant.cluster.capacity import UNBOUNDED, most_gpus

COUNT_GPUS = """
import sys
from distquant.cluster import capacity, session
with session.existing_ray(sys.argv[1]):
    import ray
    print(ray.cluster_resources().get("GPU", 0), capacity.scalable_gpus())
"""


def count_gpus(address, env):
    """Return the number of GPUs that are up, the number that could be, and any warning."""
    command = [sys.executable, "-c", COUNT_GPUS, address]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    present, possible = map(float, done.stdout.split())
    return present, possible, done.stderr


def node_type(gpus, **limits):
    return {"resources": {"CPU": 1, "GPU": gpus}, **limits}


@pytest.mark.parametrize(
    ("head", "workers", "max_workers", "expected"),
    [
        ({}, [], 4, 0),
        (node_type(0), [node_type(0, max_workers=9)], 9, 0),
        (node_type(0), [node_type(8, max_workers=0)], 9, 0),
        (node_type(1), [node_type(4, max_workers=2)], 9, 9),
        (node_type(1), [node_type(4)], 3, 13),
        (node_type(0), [node_type(1, max_workers=9), node_type(8, max_workers=2)], 5, 19),
        (node_type(0), [node_type(8, max_workers=UNBOUNDED)], UNBOUNDED, UNBOUNDED),
    ],
)
def test_limits_of_each_node_type_and_of_the_cluster(head, workers, max_workers, expected):
    node_types = {"head": head} | {str(n): worker for n, worker in enumerate(workers)}
    config = {
        "available_node_types": node_types,
        "head_node_type": "head",
        "max_workers": max_workers,
    }
    assert most_gpus(config) == expected


@pytest.mark.slow
def test_quantize_gets_a_gpu_from_a_cluster_that_has_none_up(tiny, data, tmp_path):
    env = client_environment(tmp_path) | {"OMP_NUM_THREADS": "1"}
    command = ("quantize", tiny("llama"), *data)
    with autoscaling_cluster(tmp_path, {"gpu": node_type(1, max_workers=5)}, 2) as (
        address,
        config,
    ):
        assert count_gpus(address, env)[:2] == (0, 2)
        on_ray = ("--ray", address, "--resource-timeout", 300)
        log = distquant_process(*command, "--out", tmp_path / "ray", *on_ray, **env).err
        config.unlink()
        _, could_be, warning = count_gpus(address, env)
    assert could_be == UNBOUNDED
    assert "Can't read the autoscaler's limits" in warning
    assert log.count(", GPU ") == 1, log
    # The GPUs exist only in Ray's books, so the workers computed as a CPU does.
    with_one_thread(*command, "--out", tmp_path / "alone")
    assert digests(tmp_path / "ray/exports") == digests(tmp_path / "alone/exports")
