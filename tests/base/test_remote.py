"""Runs, models and data in object storage, on a real S3-compatible server."""

import importlib
import itertools
import json
import re
import shutil
from unittest.mock import patch

import fsspec
import object_store
import pytest
import yaml
from helpers import digests, distquant, refusal
from ring_case import assert_same_run, evaluate, quantize

import distquant as api
from distquant.base import remote
from distquant.base.remote import lease
from distquant.errors import UserError

mirror = importlib.import_module("distquant.base.remote.mirror")


def on_a_server(test):
    return pytest.mark.slow(pytest.mark.needs("minio")(test))


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    folder = tmp_path_factory.mktemp("minio")
    with object_store.serving(folder) as variables, pytest.MonkeyPatch.context() as changes:
        for name, value in variables.items():
            changes.setenv(name, value)
        changes.setattr(lease, "BEAT_SECONDS", 0.2)
        yield (storage := fsspec.filesystem("s3", use_listings_cache=False))
        storage.clear_instance_cache()


@pytest.fixture
def new_machine(tmp_path, monkeypatch):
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
    return lambda out, *more: quantize(tiny(), text_file, out, *more)


@pytest.fixture(scope="module")
def reference(command, tmp_path_factory):
    distquant(*command(folder := tmp_path_factory.mktemp("reference")))
    return folder


def downloaded(s3, url, folder):
    """By the library alone, as any other tool would see it."""
    s3.get(f"{url}/", f"{folder}/", recursive=True)
    shutil.rmtree(folder / ".locks")
    return folder


def failing_from(pattern, error, order=None):
    """No upload gets through from the first whose name holds `pattern`."""
    failed = []

    def upload(bucket, path, name, original=remote.Bucket.upload):
        if failed or (pattern and pattern in name):
            failed.append(name)
            raise error
        (order if order is not None else []).append(name)
        return original(bucket, path, name)

    return patch.object(remote.Bucket, "upload", upload)


@on_a_server
def test_every_command_works_on_a_new_machine(
    s3, url, new_machine, tiny, text_file, reference, tmp_path
):
    s3.put(f"{tiny()}/", model := f"{url}-model/", recursive=True)
    s3.put_file(str(text_file), text := f"{url}-data/text.jsonl")
    with failing_from(None, None, order := []):
        distquant(*quantize(model, text, url))
    assert_same_run(downloaded(s3, url, tmp_path / "copy"), reference)
    assert order[-1] == "run.json"
    export = [name for name in order if name.startswith("exports/hf")]
    assert export[-1].endswith("distquant.json")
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
    ("name", "moved", "news"),
    [
        ("block-0003", False, "Resuming at block|Reusing"),
        ("block-0003", True, "Resuming at block"),
        ("hf-int8-static/model.safetensors", False, "Kept"),
        ("hf-int8-static/model.safetensors", True, "Reusing the run's statistics"),
    ],
)
def test_a_failed_upload_loses_nothing(
    name, moved, news, s3, url, new_machine, command, reference, tmp_path
):
    with failing_from(name, UserError("The network is down.")):
        distquant(*command(url), status=2)
    assert not s3.glob(f"{url}/exports/*/distquant.json")
    if moved:
        new_machine()
    rerun = distquant(*command(url))
    assert re.search(news, rerun.err + rerun.out)
    assert_same_run(downloaded(s3, url, tmp_path / "copy"), reference)


@on_a_server
def test_a_second_job_is_refused_and_a_dead_ones_lock_is_taken(
    s3, url, new_machine, command, reference, tmp_path, monkeypatch
):
    with pytest.raises(UserError, match="taken over"), remote.mirror(url, "write") as folder:
        (folder / "late.txt").write_text("from a job that stalled")
        new_machine()
        assert f"Another job is using {url}" in refusal(*command(url))
        monkeypatch.setattr(lease, "DEAD_SECONDS", 0.5)
        mirror._WRITING[folder].lease._ended.set()  # it stalls
        assert "is locked" in distquant(*command(url)).err
    assert_same_run(downloaded(s3, url, tmp_path / "copy"), reference)


@on_a_server
def test_two_jobs_that_start_together_get_one_lock(url):
    first, second = (lease.Lease(remote.Bucket(url)) for _ in range(2))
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
    assert s3.find(url) == [f"{url[5:]}/thesis.pdf"] and not s3.find(f"{url}-run")

    distquant("quantize", tiny(), "--recipe", "w8", "--out", run := f"{url}-run")
    s3.pipe_file(f"{run}/notes.txt", b"mine")
    shutil.rmtree(remote.local_folder(run) / "results")  # as a cleaner of caches would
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


def test_a_missing_extra_is_named():
    with patch.object(fsspec, "filesystem", side_effect=ImportError):
        assert "distquant[gcs]" in refusal("verify", "gs://bucket/run")
