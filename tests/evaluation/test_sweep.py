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
    def run(grid, *flags, status=0, out="run", **keys):
        base = {"model": str(tiny()), "data": str(text_file), "samples": 12, "seq_len": 64}
        (tmp_path / "sweep.yaml").write_text(
            yaml.safe_dump(base | {"grid": grid, "eval": held_out} | keys, sort_keys=False)
        )
        output = distquant(
            "sweep", tmp_path / "sweep.yaml", "--out", tmp_path / out, *flags, status=status
        )
        output.rows = None if status else json.loads((tmp_path / out / "results.json").read_text())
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
    text = [
        word for key, value in held_out.items() for word in (f"--{key.replace('_', '-')}", value)
    ]
    for row in output.rows[::3]:
        lone, flags = tmp_path / row["trial"], [f"--{key}={row[key]}" for key in grid]
        distquant("quantize", tiny(), "--out", lone, *data, *flags, *["--rotate"] * rotate)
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
    assert [(r["recipe"], r["alpha"]) for r in first.rows] == [
        ("fp8", None),
        ("int8", 0.5),
        ("int8", 0.8),
    ]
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
    rows = sweep(grid).rows  # groups of 64 don't divide this Llama's feed-forward width
    assert [row["kl"] is not None for row in rows] == [True, False] * 2 + [False] * 4 + [True] * 4
    assert "--group-size" in rows[1]["error"] and "No such model" in rows[4]["error"]
    with (tmp_path / "run/results.csv").open(encoding="utf-8-sig", newline="") as file:
        cells = list(csv.DictReader(file))
    assert cells[4]["model"] == f"'{hostile}" and float(cells[0]["kl"]) == rows[0]["kl"]
    assert "several models" in refusal("export", tmp_path / "run", "--trial", "best")
    distquant("export", tmp_path / "run", "--trial", "best", "--model", tiny())


def test_a_trial_that_breaks_on_the_ring_fails_alone(sweep, monkeypatch):
    expected, quantize_block = sweep({"recipe": ["int8"]}, out="alone").rows, readers.quantize_block

    def broken(smoothed, statistics, source, plan, index):
        if (plan.recipe, index) == ("fp8", 1):
            raise RuntimeError("no such kernel")
        return quantize_block(smoothed, statistics, source, plan, index)

    monkeypatch.setattr(readers, "quantize_block", broken)
    failed, scored = sweep({"recipe": ["fp8", "int8"]}).rows
    assert (failed["error"], failed["kl"], [scored]) == ("Block 1: no such kernel", None, expected)


def test_best_is_the_lowest_kl_that_is_quantized_and_fits(sweep, tmp_path):
    run, rows = (
        tmp_path / "run",
        sweep({"recipe": ["float", "w8", "w4", "fp8"], "group_size": [32]}).rows,
    )
    exact, w8, w4, _ = rows
    assert exact["kl"] == 0 and w4["size_bytes"] < w8["size_bytes"] < exact["size_bytes"]
    assert w8["trial"] in distquant("export", run, "--trial", "best").err
    assert (
        w4["trial"]
        in distquant("export", run, "--trial", "best", "--max-size", w8["size_bytes"] - 1).err
    )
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
    assert [r["recipe"] for r in sweep({"recipe": ["int8", "w8"]}, "--recipe", "fp8").rows] == [
        "fp8"
    ]


@pytest.mark.thorough  # a Slurm test sweeps on two workers too
def test_two_workers_give_the_same_figures(sweep, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    grid = {"recipe": ["int8", "fp8"], "rounding": ["nearest", "gptq"]}
    one, two = sweep(grid, out="one").rows, sweep(grid, "--workers", 2).rows
    assert [row["kl"] for row in two] == pytest.approx([row["kl"] for row in one], rel=0.1)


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
