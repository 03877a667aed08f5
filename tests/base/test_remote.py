"""Runs, models and data in object storage, on a real S3-compatible server."""

import itertools
import json
import os
import re
import shutil
import threading
from contextlib import contextmanager
from unittest.mock import patch

import fsspec
import object_store
import pytest
import yaml
from helpers import digests, distquant, refusal
from ring_case import assert_same_run, evaluate, quantize

import distquant as api
from distquant.base import folders, remote
from distquant.base.files import leaf_paths, write_json
from distquant.base.remote import lease
from distquant.errors import UserError


def on_a_server(test):
    return pytest.mark.slow(pytest.mark.needs("minio")(test))


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    folder = tmp_path_factory.mktemp("minio")
    with object_store.serving(folder) as variables, pytest.MonkeyPatch.context() as changes:
        for name, value in variables.items():
            changes.setenv(name, value)
        changes.setattr(lease, "BEAT_SECONDS", 0.2)
        storage = fsspec.filesystem("s3", use_listings_cache=False)
        yield storage
        storage.clear_instance_cache()


@pytest.fixture
def new_machine(tmp_path, monkeypatch):
    """A function that moves later commands to a machine with an empty cache."""
    numbers = itertools.count()

    def move():
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / f"machine-{next(numbers)}"))

    move()
    return move


@pytest.fixture
def url(s3, new_machine, tmp_path):
    return f"s3://{object_store.BUCKET}/a team/{tmp_path.name}"


@pytest.fixture(scope="module")
def command(tiny, text_file):
    """A function that returns the arguments of one standard job, given its --out."""
    return lambda out: quantize(tiny(), text_file, out)


@pytest.fixture(scope="module")
def reference(command, tmp_path_factory):
    """The run folder that the standard job leaves on a local disk."""
    folder = tmp_path_factory.mktemp("reference")
    distquant(*command(folder))
    return folder


def downloaded(s3, url, folder):
    """Download a URL with s3fs alone, as any other tool would, and return the folder."""
    s3.get(f"{url}/", f"{folder}/", recursive=True)
    shutil.rmtree(folder / ".locks")
    return folder


@contextmanager
def watching_uploads(failing_from=None):
    """Yield the list of the names that are uploaded, in order.

    The network goes down for good at the first name that matches the pattern `failing_from`.
    """
    uploaded = []
    network_down = threading.Event()

    def upload(bucket, path, name, original=remote.Bucket.upload):
        if failing_from and re.search(failing_from, name):
            network_down.set()
        if network_down.is_set():
            raise UserError("The network is down.")
        uploaded.append(name)
        return original(bucket, path, name)

    with patch.object(remote.Bucket, "upload", upload):
        yield uploaded


@contextmanager
def stalling():
    """Yield a function that stops the heartbeat of the first lock that is taken."""
    taken = []

    def take(self, original=lease.Lease.take):
        taken.append(self)
        original(self)

    with patch.object(lease.Lease, "take", take):
        yield lambda: taken[0]._released.set()


@on_a_server
def test_every_command_works_on_a_new_machine(
    s3, url, new_machine, tiny, text_file, reference, tmp_path
):
    model = f"{url}-model/"
    text = f"{url}-data/text.jsonl"
    s3.put(f"{tiny()}/", model, recursive=True)
    s3.put_file(str(text_file), text)
    with watching_uploads() as uploaded:
        distquant(*quantize(model, text, url))
    assert_same_run(downloaded(s3, url, tmp_path / "copy"), reference)
    assert uploaded[-1] == "run.json"
    export = [name for name in uploaded if name.startswith("exports/hf")]
    assert export[-1].endswith("/distquant.json")
    config = yaml.safe_load((tmp_path / "copy/config.yaml").read_text())
    assert (config["model"], config["data"], config["out"]) == (model[:-1], text, url)

    new_machine()
    here = shutil.copytree(reference, tmp_path / "here")
    assert distquant(*evaluate(url, text)).out == distquant(*evaluate(here, text_file)).out
    assert s3.ls(f"{url}/trials")
    new_machine()
    assert "Calibrating" not in distquant("export", url, "--to", "hf:int8").err
    new_machine()
    assert distquant("verify", url).out.count("whose values equal the run's") == 3
    assert "intact" in distquant("verify", f"{url}/exports/hf-int8").out
    assert "Kept" in api.export(url, to="hf:int8").summary

    s3.pipe_file(f"{url}/exports/hf-int8/config.json", b"{}")
    assert f"{url}/exports/hf-int8: config.json is truncated or altered" in refusal("verify", url)


@on_a_server
@pytest.mark.parametrize(
    ("name", "moved", "expected_message"),
    [
        ("block-0003", False, "Resuming at block|Reusing"),
        ("block-0003", True, "Resuming at block"),
        ("hf-int8-static/model.safetensors", False, "Kept"),
        ("hf-int8-static/model.safetensors", True, "Reusing the run's statistics"),
    ],
)
def test_a_failed_upload_loses_nothing(
    name, moved, expected_message, s3, url, new_machine, command, reference, tmp_path
):
    with watching_uploads(failing_from=name):
        distquant(*command(url), status=2)
    assert not s3.glob(f"{url}/exports/*/distquant.json")
    if moved:
        new_machine()
    rerun = distquant(*command(url))
    assert re.search(expected_message, rerun.err + rerun.out)
    assert_same_run(downloaded(s3, url, tmp_path / "copy"), reference)


@on_a_server
def test_a_second_job_is_refused_and_a_dead_ones_lock_is_taken(
    s3, url, new_machine, command, reference, tmp_path, monkeypatch
):
    first_job_loses_its_lock = pytest.raises(UserError, match="taken over")
    with first_job_loses_its_lock, stalling() as stall, remote.open_url(url, "write") as folder:
        (folder / "late.txt").write_text("from a job that stalled")
        new_machine()
        assert f"Another job is using {url}" in refusal(*command(url))
        monkeypatch.setattr(lease, "DEAD_SECONDS", 0.5)
        stall()
        assert "is locked" in distquant(*command(url)).err
    assert_same_run(downloaded(s3, url, tmp_path / "copy"), reference)


@on_a_server
def test_two_jobs_that_start_together_get_one_lock(url):
    first = lease.Lease(url)
    second = lease.Lease(url)
    first.take()
    with pytest.raises(UserError, match="Another job is using"):
        second.take()
    first.release()


@on_a_server
def test_a_prefix_keeps_what_is_not_ours(s3, url, tiny):
    s3.pipe_file(f"{url}/thesis.pdf", b"%PDF")
    assert "such as thesis.pdf" in refusal("quantize", tiny(), "--recipe", "w8", "--out", url)
    assert "nothing at" in refusal("verify", f"{url}-typo")
    assert "No such model" in refusal("quantize", f"{url}-typo", "--out", f"{url}-run")
    assert s3.find(url) == [f"{url.removeprefix('s3://')}/thesis.pdf"]
    assert not s3.find(f"{url}-run")

    run = f"{url}-run"
    distquant("quantize", tiny(), "--recipe", "w8", "--out", run)
    s3.pipe_file(f"{run}/notes.txt", b"mine")
    shutil.rmtree(remote.local_folder(run) / "results")  # A cleaner of caches might do this.
    distquant("export", run, "--to", "hf:fp8-dynamic")
    assert s3.cat_file(f"{run}/notes.txt") == b"mine" and len(s3.ls(f"{run}/results")) == 2


@on_a_server
def test_a_sweep_and_its_export(s3, url, new_machine, tiny, text_file, tmp_path):
    sizes = {"data": str(text_file), "samples": 4, "seq_len": 48}
    config = {"model": str(tiny()), **sizes, "grid": {"recipe": ["fp8", "w8"]}, "eval": sizes}
    rows = api.sweep(config, out=url)
    assert json.loads(s3.cat_file(f"{url}/results.json")) == rows
    new_machine()
    (local,) = api.export(url, trial="best", out=f"{url}-best").exports
    assert digests(downloaded(s3, f"{url}-best", tmp_path / "copy")) == digests(local)


@pytest.fixture
def plain_run(tiny, tmp_path):
    distquant("quantize", tiny(), "--recipe", "w8", "--out", tmp_path / "run")
    return tmp_path / "run"


@on_a_server
@pytest.mark.parametrize("moved", [False, True])
@pytest.mark.parametrize("name", ["model.safetensors", "distquant.json$"])
def test_a_cut_upload_costs_no_file_of_the_users(name, moved, s3, url, new_machine, plain_run):
    with watching_uploads(failing_from=name):
        distquant("export", plain_run, "--out", url, status=2)
    s3.pipe_file(f"{url}/other/model.safetensors", b"the only copy")
    if moved:
        new_machine()
    distquant("export", plain_run, "--to", "hf:fp8-dynamic", "--out", url, status=2)
    assert s3.cat_file(f"{url}/other/model.safetensors") == b"the only copy"
    if moved and name == "model.safetensors":  # The first machine would upload the rest.
        assert not s3.exists(f"{url}/distquant.json")

    s3.rm_file(f"{url}/other/model.safetensors")
    distquant("export", plain_run, "--out", url)
    s3.get(f"{url}/", f"{plain_run.parent}/copy/", recursive=True)
    uploaded = digests(plain_run.parent / "copy")
    assert digests(plain_run / "exports/hf-w8").items() <= uploaded.items()
    assert not s3.glob(f"{url}/*.unfinished")


@on_a_server
def test_an_export_that_is_downloaded_with_its_locks_is_whole(s3, url, plain_run, tmp_path):
    distquant("export", plain_run, "--out", url)
    s3.get(f"{url}/", f"{tmp_path}/copy/", recursive=True)
    assert (tmp_path / "copy/.locks").is_dir()
    assert "equal the run's" in distquant("verify", tmp_path / "copy", "--run", plain_run).out
    distquant("export", plain_run, "--to", "hf:float", "--out", tmp_path / "copy", "--overwrite")


@on_a_server
def test_an_export_that_replaces_another_leaves_none_of_its_files(s3, url, plain_run, tmp_path):
    for out in (url, tmp_path / "folder"):
        distquant("export", plain_run, "--out", out)
        distquant("export", plain_run, "--to", "meta:float", "--out", out, "--overwrite")
    names = leaf_paths(downloaded(s3, url, tmp_path / "copy"))
    assert names == leaf_paths(tmp_path / "folder")


@on_a_server
def test_work_at_a_returned_path_reaches_the_url(s3, url, tiny):
    output = api.quantize(tiny(), out=url, recipe="fp8-dynamic")
    api.export(output.run, to="hf:w8")
    assert s3.exists(f"{url}/exports/hf-w8/distquant.json")

    card = output.exports[0] / "README.md"
    card_url = f"{url}/exports/hf-fp8-dynamic/README.md"
    card.write_text(card.read_text() + "My notes\n")
    distquant("verify", url)
    assert "My notes" in card.read_text() and b"My notes" not in s3.cat_file(card_url)
    api.export(url, to="hf:w8")
    assert b"My notes" in s3.cat_file(card_url)

    card.write_text("Mine")
    s3.pipe_file(card_url, b"A colleague's")
    assert f"You have changed {card}" in refusal("export", url, "--to", "hf:w8")
    assert (card.read_text(), s3.cat_file(card_url)) == ("Mine", b"A colleague's")


@on_a_server
def test_a_failed_jobs_files_are_set_aside_once_another_has_written(s3, url, new_machine, tiny):
    job = ("quantize", tiny(), "--out", url, "--recipe")
    with watching_uploads(failing_from="hf-w8/model"):
        distquant(*job, "w8", status=2)
    (remote.local_folder(url) / "notes.txt").write_text("mine")
    with patch.dict(os.environ):
        new_machine()
        distquant(*job, "fp8-dynamic")
    assert "set-aside" in distquant(*job, "w8").err
    (notes,) = remote.local_folder(url).parent.rglob("notes.txt")
    assert notes.read_text() == "mine"
    assert distquant("verify", url).out.count("whose values equal the run's") == 2


@on_a_server
def test_an_object_that_is_edited_during_a_job_stays(s3, url, tiny):
    distquant("quantize", tiny(), "--recipe", "w8", "--out", url)
    card = "exports/hf-w8/README.md"
    with pytest.raises(UserError, match="was changed while"), remote.open_url(url, "write") as here:
        (here / card).write_text("The job's")
        s3.pipe_file(f"{url}/{card}", b"Mine")
    assert s3.cat_file(f"{url}/{card}") == b"Mine"


@on_a_server
def test_scoring_keeps_writers_out_and_yields_once_it_stalls(
    s3, url, new_machine, tiny, monkeypatch
):
    job = ("quantize", tiny(), "--recipe", "w8", "--out", url)
    distquant(*job)
    card = "exports/hf-w8/README.md"
    scoring_loses_its_lock = pytest.raises(UserError, match="taken over")
    with scoring_loses_its_lock, stalling() as stall, remote.open_url(url, "annotate") as here:
        (here / card).write_text("Old scores")
        new_machine()
        assert "Another job is using" in refusal(*job)
        monkeypatch.setattr(lease, "DEAD_SECONDS", 0.5)
        stall()
        distquant(*job, "--dtype", "bfloat16", "--overwrite")
    assert b"bfloat16" in s3.cat_file(f"{url}/{card}")


@on_a_server
def test_a_read_only_run_is_scored(s3, url, tiny, text_file):
    distquant("quantize", tiny(), "--recipe", "w8", "--out", url)
    before = s3.find(url)

    async def denied(*args, **options):
        raise PermissionError("Access Denied")

    with patch.object(type(s3), "_pipe_file", denied):
        scored = distquant("eval", url, "--data", text_file, "--samples", 2, "--seq-len", 32)
    assert "KL" in scored.out and "read-only" in scored.err and s3.find(url) == before


@on_a_server
def test_a_commit_does_not_wait_and_goes_up_as_it_was(s3, url):
    go_on = threading.Event()
    sent = []

    def upload(bucket, path, name, original=remote.Bucket.upload):
        assert go_on.wait(60)
        sent.append((name, path.read_text()))
        return original(bucket, path, name)

    with patch.object(remote.Bucket, "upload", upload), remote.open_url(url, "write") as here:
        write_json(here / "block", 1)
        write_json(here / "run.json", {"files": ["block"]})
        folders.announce_commit(here)
        (here / "block").unlink()
        write_json(here / "run.json", {"files": []})
        go_on.set()
    assert [name for name, _ in sent] == ["block", "run.json", "run.json"]
    assert "block" in sent[1][1] and not s3.exists(f"{url}/block")


@on_a_server
def test_a_backward_pass_uploads_no_inputs_and_resumes_elsewhere(
    s3, url, new_machine, tiny, data, tmp_path
):
    job = ("quantize", tiny(), *data, "--recipe", "w4", "--group-size", 32, "--rounding", "best")
    job += ("--checkpoint-every", 0, "--out")
    with watching_uploads(failing_from="results/.*/block-0000") as uploaded:
        distquant(*job, url, status=2)
    assert any("backward/gradients" in name for name in uploaded)
    assert not any("backward/after" in name for name in uploaded)
    new_machine()
    assert "Resuming backwards" in distquant(*job, url).err
    distquant(*job, tmp_path / "folder")
    assert_same_run(downloaded(s3, url, tmp_path / "copy"), tmp_path / "folder")


@on_a_server
def test_a_large_object_survives_a_dropped_connection(s3, url, tmp_path, monkeypatch):
    content = os.urandom(1 << 20) * 60  # By default, s3fs would read this much in parts.
    (tmp_path / "up").write_bytes(content)
    remote.Bucket(url).upload(tmp_path / "up", "large")
    with object_store.dropping_once(os.environ["AWS_ENDPOINT_URL"], after=5 << 20) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.address)
        remote.Bucket(url, shares_connections=False).download("large", tmp_path / "down")
    assert proxy.dropped and (tmp_path / "down").read_bytes() == content


@pytest.mark.parametrize(
    ("place", "message"),
    [
        ("s3://key:hunter2@bucket/run", "Credentials come from the environment"),
        ("S3://bucket/a/../b", "no key, query or empty part"),
        ("ftp://host/run", "Mount or copy it"),
    ],
)
def test_a_wrong_url_is_refused_and_no_key_is_shown(place, message):
    err = refusal("quantize", "model", "--out", place)
    assert message in err and "hunter2" not in err


def test_a_url_is_not_converted_into_itself():
    flags = ("--to", "meta", "--out", "s3://bucket/model/", "--overwrite")
    assert "the source itself" in refusal("convert", "s3://bucket/model", *flags)


def test_a_missing_extra_is_named():
    with patch.object(fsspec, "filesystem", side_effect=ImportError):
        assert "distquant[gcs]" in refusal("verify", "gs://bucket/run")
