"""Two commands on one folder, and a power loss, destroy nothing."""

import os
from pathlib import Path
from unittest.mock import patch

import pytest
from helpers import digests, distquant, refusal, replace_in_writer

from distquant.evaluation import runs
from distquant.writers import writer_for


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Interrupted:
    """A stand-in for `function` that runs `other_command` just before its first call."""

    def __init__(self, function, other_command):
        self._function = function
        self._other_command = other_command
        self._was_called = False
        self.outcome = None

    def __call__(self, *args, **options):
        if not self._was_called:
            self._was_called = True
            self.outcome = self._other_command()
        return self._function(*args, **options)


def interrupt_writing(monkeypatch, other_command):
    """Run `other_command` while the next `hf` export is being written."""
    contents = Interrupted(writer_for("hf").contents, other_command)
    replace_in_writer(monkeypatch, "hf", contents=contents)
    return contents


def test_a_second_conversion_is_refused(tiny, monkeypatch):
    command = ("convert", tiny(), "--to", "hf", "--out", "out")
    second = interrupt_writing(monkeypatch, lambda: refusal(*command))
    distquant(*command)
    assert "Another job is using" in second.outcome
    distquant("verify", "out", "--model", tiny())
    assert [path.name for path in Path().iterdir()] == ["out"]


def test_readers_share_a_run_and_a_writer_has_it_alone(tiny, data, monkeypatch):
    distquant("quantize", tiny(), "--out", "run", "--recipe", "w8")
    reading = ("eval", "run", *data, "--samples", 1)
    writing = ("export", "run", "--to", "hf:float")

    during_reading = Interrupted(runs.score, lambda: (distquant(*reading).out, refusal(*writing)))
    monkeypatch.setattr(runs, "score", during_reading)
    first_readers_output = distquant(*reading).out
    second_readers_output, writers_refusal = during_reading.outcome
    assert first_readers_output == second_readers_output
    assert "Another job" in writers_refusal

    during_writing = interrupt_writing(monkeypatch, lambda: refusal(*reading))
    distquant(*writing)
    assert "Another job" in during_writing.outcome


def files_listed_in(manifest, run):
    """Return the run's files, and the files of its exports, that this manifest's text names."""
    listed = []
    for path in run.rglob("*"):
        if path.is_file() and f'"{path.relative_to(run)}"' in manifest:
            listed.append(path)
    for export in run.glob("exports/*"):
        if f'"{export.name}"' in manifest:
            listed += export.iterdir()
    return listed


def test_a_file_is_on_the_disk_before_the_manifest_lists_it(tiny, data):
    """A manifest may appear only once it, and all that it lists, would outlast a power loss."""
    synced_inodes = set()
    unsynced = []
    real_replace = os.replace

    def checked_replace(old, new):
        if Path(new).name == "run.json":
            listed = files_listed_in(Path(old).read_text(), Path(new).parent)
            paths = {Path(old), *listed, *(path.parent for path in listed)}
            unsynced.extend(path for path in paths if path.stat().st_ino not in synced_inodes)
        real_replace(old, new)

    with (
        patch("os.fsync", lambda file: synced_inodes.add(os.fstat(file).st_ino)),
        patch("os.replace", checked_replace),
    ):
        distquant("quantize", tiny(), "--out", "run", *data, "--checkpoint-every", 0)
    assert len(synced_inodes) > len(digests(Path("run/exports")))
    assert not unsynced
