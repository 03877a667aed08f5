"""A damaged file in the run folder is noticed and made again, never used."""

import shutil

import pytest
from helpers import distquant, refusal
from ring_case import assert_same_run, evaluate, quantize, warned_once_made

from distquant.store.run import read_run


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def alter(path):
    """Flip one bit, so that the file still parses: in a text's last number, or among tensors."""
    content = bytearray(path.read_bytes())
    place = len(content) * 3 // 4
    if content.isascii():
        place = max(content.rfind(digit, 0, -100) for digit in b"2345")
    content[place] ^= 1
    path.write_bytes(content)


every_damage = pytest.mark.parametrize("damage", [truncate, alter])


@pytest.fixture(scope="module")
def command(tiny, text_file):
    return lambda out: quantize(tiny(), text_file, out)


@pytest.fixture(scope="module")
def finished(command, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    distquant(*command(folder))
    return folder


@pytest.fixture(scope="module")
def stopped(command, tmp_path_factory):
    """A run with a snapshot after block 1."""
    folder = tmp_path_factory.mktemp("stopped")
    with warned_once_made("block-0000"):
        distquant(*command(folder), status=75)
    assert read_run(folder).snapshot == 1
    return folder


def damaged_copy(run, tmp_path, pattern, damage):
    copy = shutil.copytree(run, tmp_path / "run")
    damage(min(copy.glob(pattern)))
    return copy


@every_damage
@pytest.mark.parametrize(
    ("pattern", "warning"),
    [
        ("run.json", "its spare is used"),
        (".run.json.spare", None),  # Every job writes these three anew.
        ("config.yaml", None),
        ("calibration/tokens.*", None),
        ("calibration/block-0001.*", "block-0001.safetensors is missing or altered"),
        ("calibration/act_scales.pt", "act_scales.pt is missing or altered"),
        ("results/*/block-0001.*", "block-0001.safetensors is missing or altered"),
        ("exports/hf*/model.safetensors", "hf-int8-static is incomplete or altered"),
        ("exports/hf*/distquant.json", "hf-int8-static is incomplete or altered"),
    ],
)
@pytest.mark.slow
def test_a_finished_run_is_repaired(command, finished, tmp_path, pattern, warning, damage):
    run = damaged_copy(finished, tmp_path, pattern, damage)
    flags = []
    if damage is alter and pattern.startswith("exports"):  # Nobody could tell this from an edit.
        assert "--overwrite" in refusal(*command(run))
        flags.append("--overwrite")

    err = distquant(*command(run), *flags).err
    if warning:
        assert warning in err
    else:
        assert "Warning" not in err
    assert_same_run(run, finished)
    for name in ("run.json", ".run.json.spare", "config.yaml"):
        expected = (finished / name).read_text().replace(str(finished), str(run))
        assert (run / name).read_text() == expected


@pytest.mark.parametrize(
    ("pattern", "damage", "resumes"),
    [
        ("snapshots/*/batch-000002.*", truncate, False),
        ("snapshots/*/batch-000002.*", alter, False),
        ("calibration/block-0000.*", alter, False),
        ("results/*/block-0000.*", alter, True),
        ("run.json", alter, True),
    ],
)
def test_a_stopped_run_is_repaired(command, stopped, finished, tmp_path, pattern, damage, resumes):
    run = damaged_copy(stopped, tmp_path, pattern, damage)
    err = distquant(*command(run)).err
    assert "Warning" in err and ("Resuming at block 2" in err) == resumes
    assert_same_run(run, finished)


@pytest.mark.parametrize("pattern", ["calibration/block-0001.*", "results/*/block-0001.*"])
def test_export_repairs_what_it_reads(finished, tmp_path, pattern):
    run = damaged_copy(finished, tmp_path, pattern, alter)
    shutil.rmtree(run / "exports")
    for target in (("hf",), ("tensorrt-llm", "--tp", 2)):
        distquant("export", run, "--recipe", "int8-static", "--kv-cache", "int8", "--to", *target)
    assert_same_run(run, finished)


def test_what_cannot_be_repaired_is_refused(command, finished, text_file, tmp_path):
    run = shutil.copytree(finished, tmp_path / "run")
    for path in (*run.glob("results/*/block-0001.*"), run / "calibration/tokens.safetensors"):
        alter(path)
    distquant(*evaluate(run, text_file))  # The export is scored from its own files.
    shutil.rmtree(run / "exports")
    assert "block-0001.safetensors is damaged" in refusal(*evaluate(run, text_file))
    assert "none that are intact" in refusal("export", run, "--to", "hf:int8")
    for name in ("run.json", ".run.json.spare"):
        truncate(run / name)
    assert "run.json is damaged" in refusal(*command(run))


def test_only_our_own_temporaries_are_removed(command, finished, tmp_path):
    run = shutil.copytree(finished, tmp_path / "run")
    (run / ".notes.partial").write_text("mine")
    distquant(*command(run))
    assert (run / ".notes.partial").read_text() == "mine"
