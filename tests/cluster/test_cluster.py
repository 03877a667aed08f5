"""Jobs on a real two-node Ray cluster. The far node can't see what lies in `near`."""

import json
import os
import signal
import socket
from pathlib import Path
from types import SimpleNamespace

import hub_standin
import models
import pytest
from jobs import forked_jobs
from needs import apart
from ray_cluster import empty_cluster
from ring_case import BLOCKS, assert_same_run, evaluate, quantize, snapshot_dropped, with_overflow
from warm_workers import warm_workers

pytestmark = [pytest.mark.slow, pytest.mark.needs("mounts")]

HEAD = socket.gethostname()
FAR = "far-node"
HUB_ID = "tests/sharded"
DRIVER_TOKEN = "hf_ofTheDriver"
FAR_TOKEN = "hf_ofTheFarNode"
# A worker that runs this is killed whenever it saves block 3 of the run `deadly`, as the kernel
# would kill one that is out of memory.
DEADLY_BLOCK = """
import os, sys

def die(event, details):
    if event == "open" and "/deadly/calibration/.block-0003" in str(details[0]):
        os.kill(os.getpid(), 9)

sys.addaudithook(die)
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory, text_file):
    """A running cluster, a hub, a sharded model, and the run that one process makes of it."""
    tmp = tmp_path_factory.mktemp("site")
    near = tmp_path_factory.mktemp("near")
    model = tmp / "model"
    weights = models.random_model("llama", num_hidden_layers=BLOCKS)
    weights.save_pretrained(model, max_shard_size="100kB")
    models.tokenizer().save_pretrained(model)
    (tmp / "hosts").write_text(f"127.0.0.1 localhost {HEAD} {FAR}\n")
    far_prefix = apart(
        ("mount", "-t", "tmpfs", "far", near),
        ("mount", "--bind", tmp / "hosts", "/etc/hosts"),  # No name server is then asked.
        ("hostname", FAR),
    )
    far_cache = tmp / "far-cache"
    far_tmp = tmp_path_factory.mktemp("far-tmp")
    far_variables = {"HF_TOKEN": FAR_TOKEN, "TMPDIR": str(far_tmp)}
    with (
        hub_standin.serve({HUB_ID: hub_standin.model_repository(model)}) as hub,
        warm_workers((), DEADLY_BLOCK, **hub.environment(near / "cache")) as head,
        warm_workers(
            far_prefix, DEADLY_BLOCK, **hub.environment(far_cache), **far_variables
        ) as far,
        empty_cluster(tmp) as cluster,
        forked_jobs(
            tmp, HF_TOKEN=DRIVER_TOKEN, **hub.environment(near / "cache"), **cluster.variables
        ) as jobs,
    ):
        cluster.add_node(gpus=1, **head)
        cluster.add_node(gpus=2, prefix=far_prefix, **far)
        jobs.run(*quantize(model, text_file, tmp / "reference"))
        yield SimpleNamespace(
            jobs=jobs,
            cluster=cluster,
            hub=hub,
            model=model,
            reference=tmp / "reference",
            ray=("--ray", cluster.address),
            on_cpus=("--ray", cluster.address, "--device", "cpu"),
            near=near,
            far=far,
            far_prefix=far_prefix,
            far_cache=far_cache,
            far_tmp=far_tmp,
        )


def hosts(job):
    return sorted(host for host, _, _ in job.workers)


def written_by_driver(job, name):
    return any(line.startswith("open ") and name in line for line in job.operations)


def test_two_nodes_save_their_own_blocks_and_write_the_exports(site, text_file, tmp_path):
    job = site.jobs.run(*quantize(site.model, text_file, tmp_path, *site.on_cpus))
    assert hosts(job) == sorted([HEAD, FAR])
    assert_same_run(tmp_path, site.reference)
    assert written_by_driver(job, "distquant.json")
    for name in ("block-", "batch-", "model.safetensors", "rank0", "rank1", "tokenizer.json"):
        assert not written_by_driver(job, name)


def test_a_killed_driver_is_resumed_with_another_worker_count(site, text_file, tmp_path):
    command = quantize(site.model, text_file, tmp_path)
    with site.jobs.held(*command, *site.on_cpus, before=snapshot_dropped(2)) as job:
        job.kill()
    assert len(job.workers) == 2
    rerun = site.jobs.run(*command, "--workers", 1)
    assert "Resuming at block 4" in rerun.err
    assert_same_run(tmp_path, site.reference)


def test_a_node_without_the_run_folder_stops_resumes_and_scores(site, text_file):
    out = site.near / "run"
    command = quantize(site.model, text_file, out, "--checkpoint-every", 999)
    with site.jobs.held(*command, *site.on_cpus, before=r"open .*\.block-") as job:
        os.kill(job.pid, signal.SIGUSR1)
        job.finish(75)
    # Only the far node has two GPUs, so the snapshot has to travel. So have block 0's statistics.
    next(out.glob("results/*/block-0000.safetensors")).unlink()
    rerun = site.jobs.run(*command, *site.ray, "--gpus-per-worker", 2)
    assert hosts(rerun) == [FAR]
    assert "Resuming at block" in rerun.err
    assert_same_run(out, site.reference)

    alone = site.jobs.run(*evaluate(out, text_file))
    ring = site.jobs.run(*evaluate(out, text_file, *site.on_cpus))
    assert hosts(ring) == sorted([HEAD, FAR])
    assert json.loads(ring.out) == json.loads(alone.out)
    assert json.loads(ring.out)["kl"] > 0
    assert not list(site.far_tmp.glob("distquant-*"))


def test_a_node_without_the_model_is_named_at_the_start(site, text_file, tmp_path):
    model = models.save_model("llama", site.near / "model")
    job = site.jobs.run(*quantize(model, text_file, tmp_path, *site.on_cpus), status=2)
    assert f"The node {FAR} can't see the model in {model}" in job.err
    assert "Calibrating" not in job.err


def test_a_node_fetches_only_its_shards_with_far_prefixes_token(site, text_file):
    out = site.near / "from-hub"
    job = site.jobs.run(*quantize(HUB_ID, text_file, out, *site.on_cpus))
    assert_same_run(out, site.reference)
    assert "No files matched" not in job.err  # That is a warning of the hub library's.

    far_worker = [host for host, _, _ in job.workers].index(FAR)
    stages = ["embed_tokens", *(f"layers.{n}" for n in range(BLOCKS)), "norm"]
    far_prefixes = tuple(f"model.{stage}." for stage in stages[far_worker::2])
    index = json.loads((site.model / "model.safetensors.index.json").read_text())["weight_map"]
    needed = {shard for name, shard in index.items() if name.startswith(far_prefixes)}
    far_downloads = [path for token, path in site.hub.downloads if token == FAR_TOKEN]
    fetched = [path for path in far_downloads if path.endswith(".safetensors")]
    assert sorted(fetched) == sorted(needed)
    assert needed < set(index.values())

    logs = list(Path(site.cluster.folder).glob("session_latest/logs/**/*.*"))
    assert logs
    files = [path.read_bytes() for path in (*out.rglob("*"), *logs) if path.is_file()]
    for content in (*files, job.out.encode(), job.err.encode()):
        assert DRIVER_TOKEN.encode() not in content
        assert FAR_TOKEN.encode() not in content


def test_a_node_completes_a_cache_that_holds_only_the_config(site, text_file, tmp_path):
    snapshot = site.far_cache / "hub/models--tests--sharded/snapshots" / hub_standin.COMMIT
    snapshot.mkdir(parents=True, exist_ok=True)
    for path in snapshot.iterdir():
        path.unlink()
    (snapshot / "config.json").write_bytes((site.model / "config.json").read_bytes())
    site.jobs.run(*quantize(HUB_ID, text_file, tmp_path, *site.on_cpus))
    assert_same_run(tmp_path, site.reference)


def test_a_worker_that_keeps_dying_stops_the_job(site, text_file, tmp_path):
    command = quantize(site.model, text_file, tmp_path / "deadly", *site.on_cpus)
    job = site.jobs.run(*command, status=2)
    assert "A worker died 3 times during block 3" in job.err
    assert "Lower --span" in job.err
    assert job.err.count("Resuming at block 3") == 2


def test_a_worker_with_two_gpus_reports_a_non_finite_activation(site, tiny, text_file, tmp_path):
    model = with_overflow(tiny(), tmp_path / "model", block=1)
    command = quantize(model, text_file, tmp_path / "run", *site.ray, "--gpus-per-worker", 2)
    job = site.jobs.run(*command, status=2)
    ((host, _, gpus),) = job.workers
    assert host == FAR
    assert gpus in ("0,1", "1,0")
    assert job.err.splitlines()[-1].startswith("distquant: error: Block 1 has a non-finite act")
    assert "Traceback" not in job.err
    assert "Restarting" not in job.err


def test_waiting_for_gpus_has_a_deadline(site, text_file, tmp_path):
    waiting = ("--gpus-per-worker", 4, "--resource-timeout", 1)
    job = site.jobs.run(*quantize(site.model, text_file, tmp_path, *site.ray, *waiting), status=2)
    assert "Waited 1 s for 1 of 1 workers, which need 4 GPU each" in job.err


def test_each_gpu_has_a_worker_and_the_rest_go_on_when_a_node_is_lost(site, text_file, tmp_path):
    command = quantize(site.model, text_file, tmp_path, *site.ray)
    with site.jobs.held(*command, before=snapshot_dropped(0)) as job:
        site.cluster.kill_last_node()
        try:
            job.finish()
        finally:
            site.cluster.add_node(gpus=2, prefix=site.far_prefix, **site.far)
    places = [(host, gpus) for host, _, gpus in job.workers]
    assert set(places[:3]) == {(HEAD, "0"), (FAR, "0"), (FAR, "1")}
    assert places[3:] == [(HEAD, "0")]
    assert "Lost a worker during block" in job.err
    assert "Resuming at block" in job.err
    assert_same_run(tmp_path, site.reference)
