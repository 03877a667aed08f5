"""What a released commit stored still opens: today's code verifies, resumes and extends it."""

import json
import os
import shutil
from pathlib import Path

import models
import pytest
import torch
from helpers import digests, distquant, relative_error, small_groups, stored_result
from mediapipe_tools import any_size_combines
from safetensors.torch import load_file

# Each finished run has a recipe here that it doesn't hold yet.
FINISHED = {
    "dense": "fp8-dynamic",
    "bins": "int8",
    "experts": "w8",
    "experts-auto": "fp8",
    "fp8-source": "int8-static",
    "vision": "fp8",
    "auto": "fp8",
    "rotated": "fp8-dynamic",
    "fp4": "w8",
    "mix": "fp8",
    "best": "fp8",
    "budget": "fp8",
    "gated": "w8",
}
FIRST = "e235c5d"
SECOND = "121e7bb"
THIRD = "92e6038"
NOT_IN_THE_FIRST = ("fp4", "mix", "best", "budget", "gated")
EVAL = ("--data", "other.txt", "--samples", 2, "--seq-len", 16, "--json")


def finished_runs():
    """Yield a test case for each finished run of each release."""
    for commit in (FIRST, SECOND, THIRD):
        for run in FINISHED:
            if commit != FIRST or run not in NOT_IN_THE_FIRST:
                yield pytest.param(commit, run, marks=() if run == "experts" else pytest.mark.slow)


every_run = pytest.mark.parametrize(("release", "run"), list(finished_runs()), indirect=["release"])


@pytest.fixture
def tiny_bins():
    """The release wrote `bins` from a model too small to combine, which is refused today."""
    with any_size_combines():
        yield


def manifest(run):
    return json.loads(Path(run, "run.json").read_text())


def stored(run):
    """Hash the files in a run's subfolders, but for scores, which a gated run takes each time."""
    files = digests(Path(run))
    return {name: files[name] for name in files if "/" in name and not name.startswith("trials/")}


@every_run
def test_a_run_verifies_and_is_reused(run, release, tiny_bins):
    before = stored(run)
    exports = len(manifest(run)["exports"])
    assert distquant("verify", run).out.count("whose values equal the run's") == exports
    assert "results/" in distquant("inspect", run).out
    for command in (release[run], ("quantize", "--config", f"{run}/config.yaml")):
        output = distquant(*command)
        assert output.out.count("Kept ") == exports and stored(run) == before
        assert "Calibrating" not in output.err and "Quantizing" not in output.err
        assert "Scoring" not in output.err or run == "gated"


@every_run
def test_stored_results_give_the_same_exports(run, release, tiny_bins):
    before = stored(run)
    shutil.rmtree(f"{run}/exports")
    assert "Quantizing" not in distquant(*release[run]).err
    # Configs and labels are corrected from release to release. The record lists their checksums.
    settings = {"config.json", "tokenizer_config.json", "hf_quant_config.json", "distquant.json"}
    after = stored(run)
    changed = {name for name in before | after if before.get(name) != after.get(name)}
    assert before.keys() <= after.keys()
    assert {Path(name).name for name in changed} <= settings
    distquant("verify", run)


@every_run
def test_a_lost_block_is_made_again_to_fit_the_others(run, release, tiny_bins):
    lost = {path: load_file(path) for path in Path(run).glob("*/**/block-0001.safetensors")}
    for path in lost:
        path.unlink()
    distquant(*release[run])
    distquant("verify", run)
    for path, old in lost.items():  # Another processor may round the last digits differently.
        new = load_file(path)
        if path.parent.name.startswith("w4") and not any(".int4" in name for name in old):
            # The first release's codes are made anew, and packed.
            assert {name.replace(".int4", ".codes") for name in new if "norm" not in name} == {
                name for name in old if "norm" not in name
            }
            continue
        assert {n: t.dtype for n, t in new.items()} == {n: t.dtype for n, t in old.items()}
        assert all(new[name].shape == old[name].shape for name in old if "rows" not in name)


@every_run
def test_a_run_takes_another_recipe(run, release):
    before = stored(run)
    recipe = FINISHED[run]
    flags = ("--to", f"hf:{recipe}", "--rounding", "nearest", "--keep-float", "none")
    assert "Calibrating" not in distquant("export", run, *flags).err
    assert stored(run).items() > before.items()
    distquant("verify", run)
    assert 0 < json.loads(distquant("eval", run, "--recipe", recipe, *EVAL).out)["kl"] < 0.1
    distquant("report", run)
    assert recipe in Path(run, "report.html").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(("run", "recipe"), [("auto", "int8-static"), ("experts-auto", "w4")])
def test_stored_scores_of_layers_serve_another_count(run, recipe, release):
    flags = ("--to", f"hf:{recipe}", *small_groups(recipe), "--keep-float", "auto:1")
    assert "Scoring layers" not in distquant("export", run, *flags, "--out", "new").err
    old, new = (set(result["plan"]["float_layers"]) for result in manifest(run)["results"].values())
    assert new and new < old


def test_a_half_finished_calibration_resumes(release):
    done = {name: digest for name, digest in stored("half").items() if "calibration" in name}
    assert "Resuming at block 2" in distquant(*release["half"], "--rounding", "nearest").err
    assert stored("half").items() > done.items()
    distquant("verify", "half")


def test_a_half_finished_result_is_finished(release):
    """GPTQ's arithmetic has changed since. Its blocks start over, so that no result mixes two."""
    assert "unfinished" in distquant("verify", "half", status=2).err
    assert "starting over" in distquant(*release["half"]).err
    distquant("verify", "half")
    distquant(*release["half"], "--out", "whole")
    logits = [
        models.load(Path(run, "exports/hf-int8"))(torch.arange(32)[None]).logits
        for run in ("half", "whole")
    ]
    assert relative_error(*logits) < 0.1
    assert stored_result(Path("half")).plan == stored_result(Path("whole")).plan


@pytest.mark.slow
@pytest.mark.parametrize("release", [SECOND, THIRD], indirect=True)
def test_a_half_finished_backward_pass_is_finished(release):
    """Its blocks start over under today's arithmetic, but from the statistics that it stored."""
    assert "unfinished" in distquant("verify", "half-back", status=2).err
    progress = distquant(*release["half-back"]).err
    assert "starting over" in progress and "Calibrating" not in progress
    distquant("verify", "half-back")
    distquant(*release["half-back"], "--out", "whole")
    logits = [
        models.load(Path(run, "exports/hf-w4"))(torch.arange(32)[None]).logits
        for run in ("half-back", "whole")
    ]
    assert relative_error(*logits) < 0.1


@pytest.mark.slow
@pytest.mark.parametrize("release", [SECOND], indirect=True)
def test_a_report_with_no_record_is_replaced_unless_a_file_is_newer(release):
    table = Path("report/table.tex")
    written = table.stat().st_mtime
    os.utime(table, (written + 3600, written + 3600))
    assert "holds table.tex" in distquant(*release["report"], status=2).err
    os.utime(table, (written, written))
    distquant(*release["report"])


@pytest.mark.slow
@pytest.mark.parametrize("release", [THIRD], indirect=True)
def test_a_report_is_replaced_unless_it_was_edited(release):
    table = Path("report/table.tex")
    written = table.read_bytes()
    table.write_text("mine")
    assert "holds table.tex" in distquant(*release["report"], status=2).err
    table.write_bytes(written)
    distquant(*release["report"])


@pytest.mark.parametrize("release", [SECOND, THIRD], indirect=True)
def test_a_card_is_rewritten_and_keeps_the_users_lines(release):
    card = Path("gated/exports/hf-fp8/README.md")
    assert "| KL |" in card.read_text()
    card.write_text(card.read_text().replace("## Using it", "Our thanks.\n\n## Using it"))
    distquant("export", "gated", "--kv-cache", "fp8", "--overwrite")

    text = card.read_text()
    (title,) = [line for line in text.splitlines() if line.startswith("# `")]
    assert title.endswith(" in FP8, with an FP8 KV cache")
    assert "| KL |" not in text
    for words in ("Our thanks.", "**Recipe:**", "## Where it runs", "## Using it"):
        assert text.count(words) == 1


@pytest.mark.slow
def test_a_sweep_is_reused_extended_and_exported(release):
    rows = json.loads(Path("sweep/results.json").read_text())

    def released_columns():
        current_rows = json.loads(Path("sweep/results.json").read_text())
        return [{column: row[column] for column in rows[0]} for row in current_rows]

    distquant("report", "sweep")
    assert released_columns() == rows

    # The blocks of the first trial, INT8 with a searched alpha, were never stored, and today's
    # search gives other ones. So that trial alone is scored again, as it would now be exported.
    output = distquant(*release["sweep"])
    assert "Calibrating" not in output.err and "Scoring 1 new trials" in output.err
    rescored = released_columns()
    assert sorted(row["trial"] for row in rescored) == sorted(row["trial"] for row in rows)
    assert all(row in rescored for row in rows[1:])

    grid = Path("sweep.yaml")
    grid.write_text(grid.read_text().replace("[int8, fp8]", "[int8, fp8, w8]"))
    assert "Scoring 2 new trials" in distquant(*release["sweep"]).err
    assert released_columns()[:4] == rescored
    distquant("export", "sweep", "--trial", rows[1]["trial"], "--out", "chosen")
    assert json.loads(Path("chosen/distquant.json").read_text())["plan"]["rounding"] == "gptq"


def rounding_of(export):
    return json.loads(Path(export, "distquant.json").read_text())["plan"]["rounding"]


def test_a_runs_4_bit_exports_keep_rounding_to_nearest(release):
    """The release's default was `nearest`, and its `dense` run holds a `w4` result."""
    assert "Rounding:" not in distquant(*release["dense"], "--dry-run").out
    export = ("export", "dense", "--to", "hf:w4", "--keep-float", "1.mlp.down_proj")
    notice = distquant(*export, "--out", "new").err
    assert "Rounding to nearest, since that was the default" in notice
    assert rounding_of("new") == "nearest"
    assert "--rounding nearest" in Path("new/README.md").read_text()

    distquant(*export, "--out", "better", "--rounding", "best")
    assert rounding_of("better") == "best"
    assert "Kept " in distquant(*export, "--out", "new").out


@pytest.mark.parametrize("release", [SECOND, THIRD], indirect=True)
def test_an_unfinished_4_bit_result_resumes_with_nearest(release):
    shutil.rmtree("mix/exports")
    (last_block,) = Path("mix/results").glob("*/block-0001.safetensors")
    last_block.unlink()
    results = manifest("mix")["results"].keys()
    distquant(*release["mix"])
    assert manifest("mix")["results"].keys() == results
    assert rounding_of("mix/exports/hf-nvfp4+fp8") == "nearest"


@pytest.mark.slow
def test_a_sweeps_4_bit_trials_keep_rounding_to_nearest(release):
    """The second seed is a calibration that the release had not begun."""
    config = Path("sweep.yaml")
    released_grid = "{recipe: [int8, fp8], rounding: [nearest, gptq]}"
    grid = "{recipe: [nvfp4], seed: [null, 1]}"
    config.write_text(config.read_text().replace(released_grid, grid))
    distquant(*release["sweep"])

    rows = json.loads(Path("sweep/results.json").read_text())
    new_rows = [row for row in rows if row["recipe"] == "nvfp4"]
    assert [row["rounding"] for row in new_rows] == ["nearest", "nearest"]
    distquant("export", "sweep", "--trial", new_rows[1]["trial"], "--out", "chosen")
    assert rounding_of("chosen") == "nearest"


@pytest.mark.slow
def test_scores_and_a_conversion_are_kept(release):
    (trial,) = Path("vision/trials").iterdir()
    figures = json.loads(trial.read_text())["trial"]["figures"]
    distquant("report", "vision")
    assert f"{figures['kl']:.4f}" in Path("vision/report.html").read_text()
    assert "Kept " in distquant(*release["converted"]).out
    assert "equal the model's" in distquant("verify", "converted", "--model", "llama").out
    distquant("convert", "converted", "--to", "hf", "--out", "back")
    tensors = [load_file(f"{folder}/model.safetensors") for folder in ("back", "llama")]
    torch.testing.assert_close(*tensors, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("release", [FIRST], indirect=True)
def test_overwrite_keeps_nothing_that_a_release_left_unvouched(release):
    distquant(*release["vision"])
    assert "Calibrating" in distquant(*release["vision"], "--overwrite").err
    assert "Kept " in distquant(*release["vision"], "--overwrite").out
    Path("llama/generation_config.json").write_text('{"max_length": 7}')
    assert "side files" in distquant(*release["auto"], status=2).err
