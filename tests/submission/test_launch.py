"""The files in launch/, against the schemas and the code of those who read them."""

import json
import os
import re
import shlex
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import jsonschema
import kubernetes_validate
import pytest
import yaml
from helpers import ROOT
from ray_job_cluster import client_environment

from distquant.cluster.capacity import most_gpus
from distquant.config.arguments import parse_command
from distquant.errors import UserError
from distquant.submission.ray_files import check_paths

LAUNCH = ROOT / "launch"
CLAIM, RAY_JOB = yaml.safe_load_all((LAUNCH / "rayjob.yaml").read_text())
CLUSTER = RAY_JOB["spec"]["rayClusterSpec"]
PODS = [group["template"] for group in (CLUSTER["headGroupSpec"], *CLUSTER["workerGroupSpecs"])]

# What `ray up` does before it calls the cloud. It validates against Ray's ray-schema.json.
RAY_UP = """
import json, sys, yaml
from ray.autoscaler._private.util import prepare_config, validate_config
config = prepare_config(yaml.safe_load(open(sys.argv[1])))
validate_config(config)
print(json.dumps(config))
"""

# A head pod, with Kubernetes's answers to Ray's own client stood in for.
ON_A_HEAD_POD = """
import io, json, pathlib, sys, requests
from ray.autoscaler._private.kuberay import node_provider
from distquant.cluster import capacity
node_provider.IN_CLUSTER_TOKEN_PATH = sys.argv[1]
for status, cluster in json.load(sys.stdin):
    def get(url, **_):
        assert url.endswith("/apis/ray.io/v1/namespaces/team/rayclusters/ours"), url
        reply = requests.Response()
        reply.status_code, reply.raw = status, io.BytesIO(json.dumps(cluster).encode())
        return reply
    requests.get = get
    try:
        config = capacity._kuberay_config()
        print(config and capacity.most_gpus(config))
    except requests.HTTPError:
        print("unknown")
"""


def with_ray(script, *args, tmp, stdin=None, **variables):
    """Run a Python script that imports Ray, so that nothing leaves this machine."""
    command = [sys.executable, "-c", script, *args]
    env = client_environment(tmp) | variables
    return subprocess.check_output(command, input=stdin, env=env, text=True)


@pytest.mark.slow
def test_ray_up_accepts_the_cluster_file(tmp_path):
    config = json.loads(with_ray(RAY_UP, LAUNCH / "cluster.yaml", tmp=tmp_path))
    assert most_gpus(config) == 8
    assert config["head_setup_commands"] == config["worker_setup_commands"] == []


@pytest.mark.slow
def test_the_autoscalers_limit_is_read_from_the_ray_cluster_resource(tmp_path):
    (tmp_path / "token").write_text("secret")
    (tmp_path / "namespace").write_text("team")
    cluster = {"metadata": {"name": "ours", "namespace": "team"}, "spec": CLUSTER}
    fixed = cluster | {"spec": CLUSTER | {"enableInTreeAutoscaling": False}}
    answers = json.dumps([(200, cluster), (200, fixed), (403, {}), (500, {})])
    output = with_ray(
        ON_A_HEAD_POD, tmp_path / "token", tmp=tmp_path, stdin=answers, RAY_CLUSTER_NAME="ours"
    )
    assert output.split() == ["4", "None", "None", "unknown"]


@pytest.mark.slow
def test_kubernetes_accepts_the_volume_and_the_pods():
    pods = [{"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}} | pod for pod in PODS]
    for resource in CLAIM, *pods:
        assert kubernetes_validate.validate(resource, kubernetes_validate.latest_version(), True)


def closed(schema):
    """Return a JSON Schema that rejects unknown fields, as Kubernetes does."""
    schema = dict(schema)
    if "properties" in schema:
        schema["properties"] = {name: closed(part) for name, part in schema["properties"].items()}
        schema["additionalProperties"] = False
    if "items" in schema:
        schema["items"] = closed(schema["items"])
    return schema


@pytest.mark.skipif(
    "KUBERAY_RAYJOB_CRD" not in os.environ,
    reason="set KUBERAY_RAYJOB_CRD to KubeRay's ray.io_rayjobs.yaml",
)
def test_kuberay_accepts_the_ray_job():
    crd = yaml.load(Path(os.environ["KUBERAY_RAYJOB_CRD"]).read_text(), yaml.CSafeLoader)["spec"]
    schemas = {f"{crd['group']}/{api['name']}": api["schema"] for api in crd["versions"]}
    validator = jsonschema.Draft7Validator(
        closed(schemas[RAY_JOB["apiVersion"]]["openAPIV3Schema"])
    )
    assert RAY_JOB["kind"] == crd["names"]["kind"]
    assert [error.message for error in validator.iter_errors(RAY_JOB)] == []
    assert not validator.is_valid(RAY_JOB | {"spec": RAY_JOB["spec"] | {"entryPoint": "typo"}})


@pytest.mark.parametrize(
    "command",
    [
        "eval /run --text ./chats.jsonl,max_kl=0.1",
        "eval /run --tasks mine.yaml",
        "choose /model --out /run --gpu h100 --max-kl 1 --eval text=./chats.jsonl",
    ],
)
def test_a_ray_job_refuses_a_test_at_a_relative_path(command):
    with pytest.raises(UserError, match="is the relative path"):
        check_paths(parse_command(command.split())[1])


def test_the_ray_job_runs_a_valid_command_and_writes_to_its_volume():
    words = shlex.split(RAY_JOB["spec"]["entrypoint"])
    _, config = parse_command(words[words.index("distquant") + 1 :])
    check_paths(config)
    assert config.ray == "auto"
    assert "\n" not in RAY_JOB["spec"]["entrypoint"]  # KubeRay pastes it into a shell line.
    assert CLUSTER["rayVersion"].split(".")[:2] == version("ray").split(".")[:2]
    for pod in PODS:
        (volume,) = pod["spec"]["volumes"]
        (container,) = pod["spec"]["containers"]
        (mount,) = container["volumeMounts"]
        assert volume["persistentVolumeClaim"]["claimName"] == CLAIM["metadata"]["name"]
        assert mount["name"] == volume["name"]
        assert Path(config.out).is_relative_to(mount["mountPath"])


def test_the_dockerfile_copies_files_that_exist():
    copies = re.findall(r"^COPY (.+) \S+$", (LAUNCH / "Dockerfile").read_text(), re.MULTILINE)
    sources = " ".join(copies).split()
    assert "distquant" in sources
    assert all((ROOT / source).exists() for source in sources)
