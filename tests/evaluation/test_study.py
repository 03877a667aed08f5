"""A study over time and over jobs: follow-ups, moves, parts, and what is exported from it."""

import json
import shutil
from collections import Counter
from pathlib import Path

import models
import pytest
import yaml
from helpers import distquant, refusal

from distquant.base.figures import figure
from distquant.base.files import folder_bytes

pytestmark = pytest.mark.slow
FIRST = {"data": "one.txt", "samples": 3, "seq_len": 48}
SECOND = {"data": "two.txt", "samples": 3, "seq_len": 48}
BASE = {"model": "model", "data": "text.jsonl", "samples": 8, "seq_len": 48, "eval": FIRST}


@pytest.fixture(autouse=True)
def project(tiny, text_file, tmp_path, monkeypatch):
    """Work in a folder that holds the model and the texts, so that all their paths are relative."""
    shutil.copytree(tiny(), tmp_path / "project/model")
    monkeypatch.chdir(tmp_path / "project")
    shutil.copy(text_file, "text.jsonl")
    Path("one.txt").write_text("\n".join(models.TEXTS[100:]))
    Path("two.txt").write_text("\n".join(reversed(models.TEXTS[100:])))


def write_config(grid, out="study", **keys):
    Path("sweep.yaml").write_text(yaml.safe_dump({**BASE, "grid": grid, "out": out, **keys}))


def sweep(grid, *flags, **keys):
    write_config(grid, **keys)
    return distquant("sweep", "sweep.yaml", *flags)


def results(folder="study"):
    return json.loads(Path(folder, "results.json").read_text())


def test_a_follow_up_keeps_every_score_and_computes_none_again():
    sweep({"recipe": ["int8", "fp8"]})
    first = results()
    write_times = {path: path.stat().st_mtime_ns for path in Path("study/trials").iterdir()}

    grids = [{"recipe": ["int8"], "alpha": [0.5]}, {"recipe": ["w8"]}]
    again = sweep(grids, eval=[FIRST, SECOND])
    assert "Scoring 2 new" in again.err and "Calibrating" not in again.err
    assert "The sweep has 4 of its 4 scores" in again.err
    assert results()[:2] == first and len(results()) == 6
    assert write_times == {path: path.stat().st_mtime_ns for path in write_times}
    assert Path("study/results.csv").read_text().count("\n") == 7
    labels = {
        "model": "model",
        "data": "text.jsonl",
        "samples": 8,
        "seed": None,
        "test_text": "one.txt (3 x 48)",
    }
    assert {key: first[0][key] for key in labels} == labels

    # Two texts in one pass give what each gives alone.
    sweep(grids, eval=SECOND, out="alone")
    assert results("alone") == [row for row in results() if "two" in row["test_text"]]


def test_a_project_that_is_moved_calibrates_nothing_again(tmp_path, monkeypatch):
    grid = {"recipe": ["int8"], "seed": [1, 2]}
    sweep(grid)
    first = results()
    monkeypatch.chdir(shutil.copytree(".", tmp_path / "elsewhere", copy_function=shutil.copy))
    shutil.rmtree(tmp_path / "project")
    assert "2 are done" in sweep(grid, "--dry-run").out
    distquant("export", "study", "--trial", "best")
    again = sweep(grid | {"recipe": ["int8", "fp8"]})
    assert "Calibrating" not in again.err and again.err.count("Scoring 1 new") == 2
    assert results()[:2] == first and len(list(Path("study/calibrations").iterdir())) == 2


def test_scores_from_before_an_edit_are_kept_and_are_no_replicates():
    def negated(tensors):
        return tensors | {"model.norm.weight": -tensors["model.norm.weight"]}

    grid = {"recipe": ["int8"], "seed": [1, 2]}
    sweep(grid)
    Path("text.jsonl").write_text(Path("text.jsonl").read_text().replace("e", "a"))
    sweep(grid, "--overwrite")
    models.edit_tensors(Path("model"), negated)
    sweep(grid, "--overwrite")
    old = "model (version -1)"
    versions = [("model", "text.jsonl"), (old, "text.jsonl"), (old, "text.jsonl (version -1)")]
    rows_by_version = Counter((row["model"], row["data"]) for row in results())
    assert rows_by_version == dict.fromkeys(versions, 2)
    assert Path("study/summary.csv").read_text().count(",1 2,") == 3
    newest = next(row for row in results() if row["model"] == "model")
    assert newest["trial"] in distquant("export", "study", "--trial", "best").out


@pytest.mark.parametrize("later", [{"recipe": ["w8"]}, {"recipe": ["int8-static"], "seed": [2]}])
def test_scores_on_an_edited_text_are_marked_whatever_is_swept_next(later):
    sweep({"recipe": ["int8"]})
    original = Path("text.jsonl").read_text()
    Path("text.jsonl").write_text(original.replace("e", "a"))
    output = sweep(later, "--overwrite")
    old, new = results()
    assert old["data"] == "text.jsonl (version -1)" and "version" not in str(new["data"])
    assert f"The best is {new['trial']}." in output.out
    assert new["trial"] in distquant("export", "study", "--trial", "best").out
    distquant("report", "study")
    assert results()[0] == old
    Path("text.jsonl").write_text(original)
    sweep({"recipe": ["int8"]}, "--overwrite")
    assert results()[0]["data"] == "text.jsonl"


def test_a_sweep_whose_only_trial_is_refused_calibrates_nothing():
    write_config({"recipe": ["w4"]})  # Groups of 64 don't divide this model's width.
    assert "--group-size" in refusal("sweep", "sweep.yaml")
    assert "--group-size" in refusal("prepare", "sweep", "sweep.yaml")


def test_the_gate_on_a_sweep_has_the_decode_figures_of_a_lone_run():
    sweep({"export": ["npz"]})
    data = ("--data", "text.jsonl", "--samples", 8, "--seq-len", 48)
    distquant("quantize", "model", "--out", "lone", "--export", "npz", *data)
    text = ("--data", "one.txt", "--samples", 3, "--seq-len", 48, "--json")
    (trial,) = json.loads(distquant("eval", "study", *text).out)
    lone = json.loads(distquant("eval", "lone", *text).out)
    assert trial["decode"]["kl"] == pytest.approx(lone["decode"]["kl"], rel=0.02)


def test_the_gate_on_a_sweep_names_a_trials_costliest_layers():
    sweep({"recipe": ["int8"]})
    text = ("--data", "one.txt", "--samples", 3, "--seq-len", 48)
    failed = distquant("eval", "study", *text, "--max-kl", 1e-12, status=3)
    assert failed.err.count("of the layers' KL") == 3


def test_the_card_of_a_sweeps_export_has_the_scores_of_its_files():
    sweep({"recipe": ["int8"]})
    distquant("export", "study", "--trial", "best")
    (export,) = Path("study/exports").iterdir()
    card = (export / "README.md").read_text()
    assert f"| {figure(results()[0]['kl'])}" in card and len(results()) == 1
    distquant("eval", export, "--data", "two.txt", "--samples", 3, "--seq-len", 48)
    assert (export / "README.md").read_text().count("3 windows of 48") == 2


def test_a_report_replaces_no_file_of_the_users():
    Path("table.tex").write_text("mine")
    assert "holds table.tex" in refusal("report", "a", "b", "--out", ".")


def test_parts_and_joined_folders_give_the_table_of_one_process():
    grid = {"recipe": ["int8", "w8"], "seed": [1, 2, 3]}
    sweep(grid, out="whole")
    # w8 needs no text, so its seeds come to one trial.
    assert [row["recipe"] for row in results("whole")] == ["int8", "int8", "int8", "w8"]
    assert "0 are done" in sweep(grid, "--dry-run").out and not Path("study").exists()
    sweep(grid, "--part", "2/2")
    dry_run = sweep(grid, "--dry-run").out
    assert "1 are done" in dry_run and "2 new calibrations" in dry_run
    sweep(grid, "--part", "1/2")
    assert results() == results("whole") and "6 are done" in sweep(grid, "--dry-run").out
    sweep(grid | {"seed": [1, 2]}, out="a")
    sweep(grid | {"seed": [2, 3]}, out="b")
    distquant("report", "a", "b")
    folders = ("whole", "study", "distquant-report")
    tables = {Path(folder, "table.md").read_text() for folder in folders}
    assert len(tables) == 1 and "sd over seeds" in tables.pop()


def test_prepare_leaves_a_sweep_nothing_to_fetch(monkeypatch):
    monkeypatch.setattr("distquant.data.is_on_the_hub", lambda name: True)
    grid = {"seed": [1, 2]}
    write_config(grid)
    prepared = distquant("prepare", "sweep", "sweep.yaml")
    assert "Calibrations prepared: 2" in prepared.out and "Calibrating" not in prepared.err
    for reader in ("calibration_rows", "evaluation_windows"):
        monkeypatch.setattr(f"distquant.data.{reader}", lambda *_: pytest.fail("It read the data"))
    sweep(grid)
    assert [row["seed"] for row in results() if row["kl"]] == [1, 2]


def test_an_export_is_a_trial_that_was_scored_as_its_target_rounds_it():
    sweep({"recipe": ["int8"], "alpha": [0.5, 0.8]})
    plain = results()
    distquant("export", "study", "--trial", "best", "--to", "mediapipe")
    adapted = [row for row in results() if row["export"] == "mediapipe"]
    best = min(adapted, key=lambda row: row["kl"])
    assert len(adapted) == 2
    assert {row["trial"] for row in adapted}.isdisjoint(row["trial"] for row in plain)
    (export,) = Path("study/exports").iterdir()
    assert export.name == f"mediapipe-{best['trial']}"
    data = ("--data", "text.jsonl", "--samples", 8, "--seq-len", 48, "--alpha", best["alpha"])
    distquant("quantize", "model", "--out", "lone", "--export", "mediapipe", *data)
    text = ("--data", "one.txt", "--samples", 3, "--seq-len", 48, "--json")
    for folder in ("lone", export):
        assert json.loads(distquant("eval", folder, *text).out)["kl"] == best["kl"]
    assert "whose values equal the run's" in distquant("verify", export).out
    assert export.name in distquant("verify", "study").out


def test_max_size_goes_by_the_targets_own_export():
    sweep({"recipe": ["int8"]})
    export = ("export", "study", "--trial", "best", "--to", "mediapipe")
    distquant(*export, "--out", "free")
    size = folder_bytes(Path("free"))
    assert size < results()[0]["size_bytes"], "a rounded embedding"
    distquant(*export, "--max-size", size)
    assert "over --max-size" in refusal(*export, "--max-size", size - 1, "--out", "tight")
    assert "whose values equal" in distquant("verify", "free", "--run", "study").out


def test_eval_adds_a_text_to_every_trial_and_verify_finds_a_damaged_score():
    sweep({"recipe": ["int8", "fp8"]})
    text = ("--data", "two.txt", "--samples", 3, "--seq-len", 48, "--json")
    scores = json.loads(distquant("eval", "study", *text).out)
    added = {row["trial"]: row["kl"] for row in results() if "two" in row["test_text"]}
    assert {score["result"]: score["kl"] for score in scores} == added and len(results()) == 4
    assert "On two.txt" in distquant("export", "study", "--trial", "best", "--test-text", "two").err
    assert "5 scores" in distquant("verify", "study").out, "the export's files have one too"
    path = next(Path("study/trials").iterdir())
    path.write_text(path.read_text().replace('"kl": ', '"kl": 1'))
    assert path.name in refusal("verify", "study")
