"""Two commands on one folder, and a power loss, destroy nothing."""

import os
from pathlib import Path
from unittest.mock import patch

import pytest
from helpers import digests, distquant, refusal

from distquant.evaluation import runs
from distquant.writers import hf


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def meanwhile(module, name, other):
    """Run `other` just before the first call of a function."""
    real, done = getattr(module, name), []

    def wrapped(*args, **options):
        if not done:
            done.append(None)
            done[0] = other()
        return real(*args, **options)

    return patch.object(module, name, wrapped), done


def test_a_second_conversion_is_refused(tiny):
    command = ("convert", tiny(), "--to", "hf", "--out", "out")
    patched, messages = meanwhile(hf, "contents", lambda: refusal(*command))
    with patched:
        distquant(*command)
    assert "Another job is using" in messages[0]
    distquant("verify", "out", "--model", tiny())
    assert [path.name for path in Path().iterdir()] == ["out"]


def test_readers_share_a_run_and_a_writer_has_it_alone(tiny, data):
    distquant("quantize", tiny(), "--out", "run", "--recipe", "w8")
    score, export = ("eval", "run", *data, "--samples", 1), ("export", "run", "--to", "hf:float")
    patched, seen = meanwhile(runs, "score", lambda: (distquant(*score).out, refusal(*export)))
    with patched:
        assert distquant(*score).out == seen[0][0] and "Another job" in seen[0][1]
    patched, seen = meanwhile(hf, "contents", lambda: refusal(*score))
    with patched:
        distquant(*export)
    assert "Another job" in seen[0]


def test_a_file_is_on_the_disk_before_the_manifest_lists_it(tiny, data):
    synced, real_replace, unsynced = set(), os.replace, []

    def replace(old, new):
        """A manifest may appear only once it, and all that it lists, would outlast the power."""
        if Path(new).name == "run.json":
            text, run = Path(old).read_text(), Path(new).parent
            listed = [
                p for p in run.rglob("*") if f'"{p.relative_to(run)}"' in text and p.is_file()
            ]
            listed += [
                p for e in run.glob("exports/*") if f'"{e.name}"' in text for p in e.iterdir()
            ]
            paths = {Path(old), *listed, *(path.parent for path in listed)}
            unsynced.extend(path for path in paths if path.stat().st_ino not in synced)
        real_replace(old, new)

    with (
        patch("os.fsync", lambda file: synced.add(os.fstat(file).st_ino)),
        patch("os.replace", replace),
    ):
        distquant("quantize", tiny(), "--out", "run", *data, "--checkpoint-every", 0)
    assert len(synced) > len(digests(Path("run/exports"))) and not unsynced
