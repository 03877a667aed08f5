"""A study over time and over jobs: follow-ups, moves, parts, and what is exported from it."""

import json
import shutil
from pathlib import Path

import models
import pytest
import yaml
from helpers import distquant, refusal

from distquant.base.files import folder_bytes

pytestmark = pytest.mark.slow
FIRST, SECOND = ({"data": f"{name}.txt", "samples": 3, "seq_len": 48} for name in ("one", "two"))
BASE = {"model": "model", "data": "text.jsonl", "samples": 8, "seq_len": 48, "eval": FIRST}


@pytest.fixture(autouse=True)
def project(tiny, text_file, tmp_path, monkeypatch):
    shutil.copytree(tiny(), tmp_path / "project/model")
    monkeypatch.chdir(tmp_path / "project")
    shutil.copy(text_file, "text.jsonl")
    Path("one.txt").write_text("\n".join(models.TEXTS[100:]))
    Path("two.txt").write_text("\n".join(reversed(models.TEXTS[100:])))


def sweep(grid, *flags, out="study", before=(), **keys):
    Path("sweep.yaml").write_text(yaml.safe_dump(BASE | {"grid": grid, "out": out} | keys))
    return distquant(*before, "sweep", "sweep.yaml", *flags)


def results(folder="study"):
    return json.loads(Path(folder, "results.json").read_text())


def test_a_follow_up_keeps_every_score_and_computes_none_again():
    sweep({"recipe": ["int8", "fp8"]})
    first, files = results(), {p: p.stat().st_mtime_ns for p in Path("study/trials").iterdir()}
    grids = [{"recipe": ["int8"], "alpha": [0.5]}, {"recipe": ["w8"]}]
    again = sweep(grids, eval=[FIRST, SECOND])
    assert "Scoring 2 new" in again.err and "Calibrating" not in again.err
    assert "The study has 4 of its 4 scores" in again.err
    assert results()[:2] == first and len(results()) == 6
    assert files == {path: path.stat().st_mtime_ns for path in files}
    assert Path("study/results.csv").read_text().count("\n") == 7
    named = {key: first[0][key] for key in ("model", "data", "samples", "seed", "test_text")}
    assert named == {"model": "model", "data": "text.jsonl", "samples": 8, "seed": None} | {
        "test_text": "one.txt (3 x 48)"
    }
    # Two texts in one pass give what each gives alone.
    sweep(grids, eval=SECOND, out="alone")
    assert results("alone") == [row for row in results() if "two" in row["test_text"]]


def test_a_project_that_is_moved_calibrates_nothing_again(tmp_path, monkeypatch):
    sweep(grid := {"recipe": ["int8"], "seed": [1, 2]})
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

    sweep(grid := {"recipe": ["int8"], "seed": [1, 2]})
    Path("text.jsonl").write_text(Path("text.jsonl").read_text().replace("e", "a"))
    sweep(grid, "--overwrite")
    models.edit_tensors(Path("model"), negated)
    sweep(grid, "--overwrite")
    old = "model (version -1)"
    wanted = [("model", "text.jsonl"), (old, "text.jsonl"), (old, "text.jsonl (version -1)")]
    assert sorted((row["model"], row["data"]) for row in results()) == sorted(2 * wanted)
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
    grid = {"recipe": ["w4"]}  # groups of 64 don't divide this model's width
    Path("sweep.yaml").write_text(yaml.safe_dump(BASE | {"grid": grid, "out": "study"}))
    assert "--group-size" in refusal("sweep", "sweep.yaml")
    assert "--group-size" in refusal("prepare", "sweep", "sweep.yaml")


def test_the_gate_on_a_sweep_has_the_decode_figures_of_a_lone_run():
    sweep({"export": ["npz"]})
    data = ("--data", "text.jsonl", "--samples", 8, "--seq-len", 48)
    distquant("quantize", "model", "--out", "lone", "--export", "npz", *data)
    text = ("--data", "one.txt", "--samples", 3, "--seq-len", 48, "--json")
    (trial,), lone = (json.loads(distquant("eval", run, *text).out) for run in ("study", "lone"))
    assert trial["decode"]["kl"] == pytest.approx(lone["decode"]["kl"], rel=0.02)


def test_the_card_of_a_sweeps_export_has_the_scores_of_its_files():
    sweep({"recipe": ["int8"]})
    distquant("export", "study", "--trial", "best")
    (export,) = Path("study/exports").iterdir()
    card = (export / "README.md").read_text()
    assert f"| {results()[0]['kl']:.4f}" in card and len(results()) == 1
    distquant("eval", export, "--data", "two.txt", "--samples", 3, "--seq-len", 48)
    assert (export / "README.md").read_text().count("3 windows of 48") == 2


def test_a_report_replaces_no_file_of_the_users():
    Path("table.tex").write_text("mine")
    assert "holds table.tex" in refusal("report", "a", "b", "--out", ".")


def test_parts_and_joined_folders_give_the_table_of_one_process():
    grid = {"recipe": ["int8", "w8"], "seed": [1, 2, 3]}
    sweep(grid, out="whole")
    assert [row["recipe"] for row in results("whole")] == [*["int8"] * 3, "w8"], "w8 needs no text"
    assert "0 are done" in sweep(grid, "--dry-run").out and not Path("study").exists()
    sweep(grid, "--part", "2/2")
    outline = sweep(grid, "--dry-run").out
    assert "1 are done" in outline and "2 new calibrations" in outline
    sweep(grid, "--part", "1/2")
    assert results() == results("whole") and "6 are done" in sweep(grid, "--dry-run").out
    sweep(grid | {"seed": [1, 2]}, out="a")
    sweep(grid | {"seed": [2, 3]}, out="b")
    distquant("report", "a", "b")
    tables = {Path(f, "table.md").read_text() for f in ("whole", "study", "distquant-report")}
    assert len(tables) == 1 and "sd over seeds" in tables.pop()


def test_prepare_leaves_a_sweep_nothing_to_fetch(monkeypatch):
    monkeypatch.setattr("distquant.data.is_on_the_hub", lambda name: True)
    prepared = sweep(grid := {"seed": [1, 2]}, before=["prepare"])
    assert "Calibrations prepared: 2" in prepared.out and "Calibrating" not in prepared.err
    for reader in ("calibration_rows", "evaluation_windows"):
        monkeypatch.setattr(f"distquant.data.{reader}", lambda *_: pytest.fail("It read the data"))
    sweep(grid)
    assert [row["seed"] for row in results() if row["kl"]] == [1, 2]


def test_an_export_is_a_trial_that_was_scored_as_its_target_rounds_it():
    sweep({"recipe": ["int8"], "alpha": [0.5, 0.8]})
    plain = results()
    distquant("export", "study", "--trial", "best", "--to", "mediapipe")
    own = [row for row in results() if row["export"] == "mediapipe"]
    best = min(own, key=lambda row: row["kl"])
    assert len(own) == 2 and not {row["trial"] for row in own} & {row["trial"] for row in plain}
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
    assert {each["result"]: each["kl"] for each in scores} == added and len(results()) == 4
    assert "On two.txt" in distquant("export", "study", "--trial", "best", "--test-text", "two").err
    assert "5 scores" in distquant("verify", "study").out, "the export's files have one too"
    path = next(Path("study/trials").iterdir())
    path.write_text(path.read_text().replace('"kl": ', '"kl": 1'))
    assert path.name in refusal("verify", "study")
