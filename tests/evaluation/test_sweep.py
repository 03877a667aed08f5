"""One sweep: its trials, their failures, and what it refuses."""

import csv
import json

import models
import pytest
import yaml
from helpers import digests, distquant, refusal

from distquant.engine.jobs import readers, scoring

FIGURES = ("float_perplexity", "perplexity", "kl", "kl_stderr", "top1_agreement", "size_bytes")


@pytest.fixture
def held_out(tmp_path):
    (tmp_path / "held-out.txt").write_text("\n".join(models.TEXTS[100:]))
    return {"data": str(tmp_path / "held-out.txt"), "samples": 3, "seq_len": 48}


@pytest.fixture
def sweep(tiny, text_file, held_out, tmp_path):
    """A function that sweeps a grid. Its output has the `rows` of results.json, if it succeeds."""

    def run(grid, *flags, status=0, out="run", **keys):
        base = {"model": str(tiny()), "data": str(text_file), "samples": 12, "seq_len": 64}
        config = {**base, "grid": grid, "eval": held_out, **keys}
        file = tmp_path / "sweep.yaml"
        file.write_text(yaml.safe_dump(config, sort_keys=False))
        output = distquant("sweep", file, "--out", tmp_path / out, *flags, status=status)
        if status == 0:
            output.rows = json.loads((tmp_path / out / "results.json").read_text())
        return output

    return run


@pytest.mark.parametrize("rotate", [False, True])
@pytest.mark.slow
def test_each_trial_equals_a_lone_quantize_and_eval(rotate, sweep, tiny, data, held_out, tmp_path):
    grid = {
        "recipe": ["int8", "int8-static"],
        "alpha": [0.5, "auto"],
        "rounding": ["nearest", "gptq"],
    }
    output = sweep(grid, rotate=rotate)
    assert len(output.rows) == 8
    assert output.err.count("Calibrating: 0/") == output.err.count("Scoring: 0/") == 1
    assert len(list(tmp_path.glob("run/calibrations/*/results/*"))) == 4, "only GPTQ's are stored"

    text = [f"--{key.replace('_', '-')}={value}" for key, value in held_out.items()]
    for row in output.rows[::3]:
        lone = tmp_path / row["trial"]
        flags = [f"--{key}={row[key]}" for key in grid]
        if rotate:
            flags.append("--rotate")
        distquant("quantize", tiny(), "--out", lone, *data, *flags)
        alone = json.loads(distquant("eval", lone, *text, "--json").out)
        # A trial's size is an estimate, which leaves out the headers that a tiny export feels.
        assert 0.96 * alone["size_bytes"] < row["size_bytes"] <= alone["size_bytes"]
        alone["size_bytes"] = row["size_bytes"]
        assert {key: row[key] for key in FIGURES} == {key: alone[key] for key in FIGURES}
        distquant("export", tmp_path / "run", "--trial", row["trial"])
        exported = tmp_path / f"run/exports/hf-{row['trial']}"
        assert digests(exported) == digests(lone / f"exports/hf-{row['recipe']}")


def test_groups_that_fit_memory_give_the_same_figures(sweep, monkeypatch):
    grid = {"recipe": ["int8", "fp8", "w8"]}
    together = sweep(grid, out="together").rows
    monkeypatch.setattr(scoring, "variants_that_fit", lambda *_: 2)
    apart = sweep(grid)
    assert apart.err.count("Scoring: 0/") == 2 and apart.rows == together


def test_duplicates_go_and_a_larger_grid_runs_only_what_is_new(sweep, held_out):
    first = sweep({"recipe": ["fp8", "int8"], "alpha": [0.5, 0.8]})
    settings = [(row["recipe"], row["alpha"]) for row in first.rows]
    assert settings == [("fp8", None), ("int8", 0.5), ("int8", 0.8)]

    second = sweep({"recipe": ["fp8", "int8"], "alpha": [0.5, 0.8, "auto"]})
    assert "Scoring 1 new" in second.err and "Calibrating" not in second.err
    assert second.rows[:3] == first.rows
    assert "Scoring 1 new" in sweep({"recipe": ["fp8"]}, eval=held_out | {"samples": 2}).err


@pytest.mark.slow
def test_model_and_data_vary_and_failures_stop_nothing(sweep, tiny, tmp_path):
    hostile = "=HYPERLINK(1) <script>alert(1)</script>"
    grid = {
        "model": [str(tiny()), hostile, str(tiny("gpt2"))],
        "samples": [4, 12],
        "recipe": ["int8", "w4"],
    }
    rows = sweep(grid).rows
    is_scored = [row["kl"] is not None for row in rows]
    # Groups of 64 don't divide this Llama's feed-forward width, so its w4 trials fail.
    assert is_scored[:4] == [True, False, True, False]
    assert is_scored[4:8] == [False, False, False, False]
    assert is_scored[8:] == [True, True, True, True]
    assert "--group-size" in rows[1]["error"] and "No such model" in rows[4]["error"]
    with (tmp_path / "run/results.csv").open(encoding="utf-8-sig", newline="") as file:
        cells = list(csv.DictReader(file))
    assert cells[4]["model"] == f"'{hostile}" and float(cells[0]["kl"]) == rows[0]["kl"]
    assert "several models" in refusal("export", tmp_path / "run", "--trial", "best")
    distquant("export", tmp_path / "run", "--trial", "best", "--model", tiny())


def test_a_trial_that_breaks_on_the_ring_fails_alone(sweep, monkeypatch):
    (scored_alone,) = sweep({"recipe": ["int8"]}, out="alone").rows
    quantize_block = readers.quantize_block

    def broken(smoothed, statistics, source, plan, index):
        if plan.recipe == "fp8" and index == 1:
            raise RuntimeError("no such kernel")
        return quantize_block(smoothed, statistics, source, plan, index)

    monkeypatch.setattr(readers, "quantize_block", broken)
    failed, scored = sweep({"recipe": ["fp8", "int8"]}).rows
    assert failed["error"] == "Block 1: no such kernel"
    assert failed["kl"] is None
    assert scored == scored_alone


def test_best_is_the_lowest_kl_that_is_quantized_and_fits(sweep, tmp_path):
    run = tmp_path / "run"
    exact, w8, w4, _ = sweep({"recipe": ["float", "w8", "w4", "fp8"], "group_size": [32]}).rows
    assert exact["kl"] == 0 and w4["size_bytes"] < w8["size_bytes"] < exact["size_bytes"]
    assert w8["trial"] in distquant("export", run, "--trial", "best").err

    below_w8 = distquant("export", run, "--trial", "best", "--max-size", w8["size_bytes"] - 1)
    assert w4["trial"] in below_w8.err
    assert "over --max-size" in refusal("export", run, "--trial", "best", "--max-size", "1kB")
    assert w8["trial"] in refusal("export", run)
    assert "fixes the recipe" in refusal("export", run, "--trial", "best", "--recipe", "int8")


def test_a_damaged_trial_is_scored_again(sweep, tmp_path):
    rows = sweep({"recipe": ["int8", "w8"]}).rows
    (path,) = tmp_path.glob(f"run/trials/{rows[0]['trial']}.*")
    path.write_text(path.read_text().replace('"kl": ', '"kl": 1'))
    again = sweep({"recipe": ["int8", "w8"]})
    assert "Scoring 1 new" in again.err and again.rows == rows


def test_a_flag_wins_over_the_grid(sweep):
    rows = sweep({"recipe": ["int8", "w8"]}, "--recipe", "fp8").rows
    assert [row["recipe"] for row in rows] == ["fp8"]


@pytest.mark.parametrize(
    ("grid", "keys", "words"),
    [
        ({"alfa": [0.5]}, {}, "Did you mean `alpha`"),
        ({"alpha": [0.5, 2]}, {}, "from 0 to 1"),
        ({"alpha": []}, {}, "lacks a value"),
        ({"workers": [1, 2]}, {}, "changes no result"),
        ({"seed": list(range(200)), "samples": list(range(1, 200))}, {}, "the limit is 10,000"),
        ({}, {"eval": {"sample": 3}}, "Did you mean `samples`"),
        ({}, {"eval": {"data": "absent.txt"}}, "absent.txt"),
        ({}, {"model": None}, "no model"),
    ],
)
def test_a_wrong_sweep_is_refused_before_any_work(grid, keys, words, sweep, tmp_path):
    output = sweep(grid, status=2, **keys)
    assert words in output.err and "Calibrating" not in output.err
    assert not (tmp_path / "run").exists()
