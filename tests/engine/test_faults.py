"""Kills, early warnings, a full disk and a rival job, each at a chosen file operation."""

import errno
import os
import random
import shutil
import signal
from contextlib import ExitStack

import hub_standin
import pytest
from helpers import refusal
from jobs import forked_jobs
from needs import apart, lacking
from ring_case import assert_same_run, quantize, snapshot_dropped

pytestmark = pytest.mark.slow

RUN_FOLDER_PARTS = (
    "run.json",
    "config.yaml",
    "act_scales",
    "/calibration",
    "/snapshots",
    "/results",
    "/exports/.hf",
    "/exports/.tensorrt",
)


@pytest.fixture(scope="module")
def small_disk(tmp_path_factory):
    return tmp_path_factory.mktemp("disk")


@pytest.fixture(scope="module")
def jobs(tmp_path_factory, small_disk):
    """Jobs for which `small_disk` is a file system of 16 MB, if this machine allows mounts."""
    mount = ("mount", "-t", "tmpfs", "-o", "size=16m", "small", small_disk)
    prefix = () if lacking("mounts") else apart(mount)
    with forked_jobs(tmp_path_factory.mktemp("jobs"), prefix) as jobs:
        yield jobs


@pytest.fixture(scope="module")
def command(tiny, text_file):
    return lambda out, *flags: quantize(tiny(), text_file, out, *flags)


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return tmp_path_factory.mktemp("reference") / "run"


@pytest.fixture(scope="module")
def operations(jobs, command, reference):
    """The file operations of an undisturbed job, which also makes the `reference` run."""
    return jobs.run(*command(reference)).operations


def some_points(operations, seed, kinds):
    """Pick one operation of each kind in every part of the run folder, and return their numbers."""
    choices = random.Random(seed)
    points = set()
    for part in RUN_FOLDER_PARTS:
        for kind in kinds:
            matching = [
                number
                for number, operation in enumerate(operations, 1)
                if part in operation and operation.startswith(kind)
            ]
            if matching:
                points.update(choices.sample(matching, 1))
    return sorted(points)


def test_kills_at_random_points(jobs, command, reference, operations, tmp_path):
    points = some_points(operations, seed=0, kinds=("open", "os.rename"))
    assert len(points) >= 14
    choices = random.Random(1)
    for point in points:
        out = tmp_path / str(point)
        with jobs.held(*command(out), before="", nth=point) as job:
            job.kill()
        # Its successor is killed too, early enough that it can't have finished.
        with jobs.held(*command(out), before="", nth=choices.randint(1, 30)) as job:
            job.kill()
        jobs.run(*command(out))
        assert_same_run(out, reference)


@pytest.mark.usefixtures("operations")
def test_a_kill_before_the_first_manifest_leaves_nothing(jobs, command, reference, tmp_path):
    with jobs.held(*command(tmp_path), before=r"os\.rename .*run\.json") as job:
        job.kill()
    jobs.run(*command(tmp_path))
    assert_same_run(tmp_path, reference)


def test_an_export_whose_job_died_before_listing_it_can_be_repaired(
    jobs, command, reference, operations, tmp_path
):
    # Hold the job just after the export has got its name, as it is about to write the manifest.
    point = operations.index(f"os.rename {reference}/exports/hf-int8-static") + 2
    out = tmp_path / "run"
    with jobs.held(*command(out), before="", nth=point) as job:
        job.kill()
    assert "Kept" in jobs.run(*command(out)).out
    (out / "exports/hf-int8-static/distquant.json").write_text("{")
    jobs.run(*command(out))
    assert_same_run(out, reference)


@pytest.mark.needs("mounts")
def test_a_full_disk_and_a_rerun(jobs, command, reference, operations, small_disk):
    filler = jobs.as_they_see(small_disk / "filler")
    for point in some_points(operations, seed=2, kinds=("open",)):
        out = small_disk / str(point)
        with jobs.held(*command(out), before="", nth=point) as job:
            with pytest.raises(OSError) as full:
                filler.write_bytes(bytes(16 << 20))
            assert full.value.errno == errno.ENOSPC
            job.finish(2)
        assert "No space left on device" in job.err
        assert "Traceback" not in job.err
        filler.unlink()
        jobs.run(*command(out))
        assert_same_run(jobs.as_they_see(out), reference)
        shutil.rmtree(jobs.as_they_see(out))


@pytest.mark.usefixtures("operations")
@pytest.mark.parametrize(
    ("before", "resumed"),
    [
        ("open .*tokens", "Calibrating: 0/5"),
        ("open .*calibration/.block-0000", "Resuming at block 2"),
        ("open .*act_scales", "Reusing the run's statistics"),
        ("open .*exports/.hf", "Kept"),
    ],
)
def test_an_early_warning_saves_the_place(jobs, command, reference, tmp_path, before, resumed):
    with_rare_snapshots = command(tmp_path, "--checkpoint-every", 999)
    with jobs.held(*with_rare_snapshots, before=before) as job:
        os.kill(job.pid, signal.SIGUSR1)
        job.finish(75)
    rerun = jobs.run(*with_rare_snapshots)
    assert resumed in rerun.err + rerun.out
    assert_same_run(tmp_path, reference)


@pytest.mark.usefixtures("operations")
@pytest.mark.parametrize("before", [r"open .*run\.json", snapshot_dropped(0)])
def test_two_jobs_cannot_write_one_folder(jobs, command, reference, tmp_path, before):
    with jobs.held(*command(tmp_path), before=before) as job:
        assert "Another job is using" in refusal(*command(tmp_path))
        job.finish()
    assert_same_run(tmp_path, reference)


def test_a_prepared_job_connects_to_nothing(tiny, tmp_path):
    repositories = hub_standin.named_repositories()
    repositories["tests/tiny"] = hub_standin.model_repository(tiny())
    _, *arguments = quantize("tests/tiny", "wikitext", tmp_path / "run")
    with ExitStack() as online:
        hub = online.enter_context(hub_standin.serve(repositories))
        with forked_jobs(tmp_path, **hub.environment(tmp_path / "cache")) as jobs:
            prepared = jobs.run("prepare", *arguments)
            online.close()
            job = jobs.run("quantize", *arguments)
    assert [op for op in prepared.operations if op.startswith("socket.connect")]
    assert not [op for op in job.operations if op.startswith("socket.connect")]
    assert job.out.count("Wrote") == 2
