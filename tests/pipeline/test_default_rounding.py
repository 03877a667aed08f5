"""With no --rounding, layers of 4 bits or fewer get the most accurate method that can be had."""

import json
import re
import shlex
from dataclasses import replace
from unittest.mock import patch

import pytest
from helpers import digests, distquant, refusal, stored_result

import distquant as api
from distquant.config import ExportConfig, LayoutOptions, NumberOptions
from distquant.model.formats.hub import locate
from distquant.model.opening import open_source
from distquant.quant.plan import BUILT_IN, RECIPES
from distquant.submission.checks import checked_forecasts
from distquant.writers.request import check_request, parse_request, plan_export

W4 = ("--recipe", "w4", "--group-size", 32)
NOTICE = re.compile(r"--rounding best by default.* an estimated \d+ s to .* nearest is quicker")


@pytest.fixture(scope="module")
def source(tiny):
    return open_source(
        locate(str(tiny(hidden_size=128, intermediate_size=256, num_key_value_heads=8)))
    )


def planned_rounding(source, **numbers):
    """Return the method that these options get with no target, as in a sweep."""
    request = parse_request(None, NumberOptions(**numbers), LayoutOptions())
    return check_request(request, source).plan.rounding


def rounding_of(export):
    return json.loads((export / "distquant.json").read_text())["plan"]["rounding"]


def command_on_card(export):
    lines = (export / "README.md").read_text().splitlines()
    (line,) = [line for line in lines if line.startswith("distquant quantize")]
    return shlex.split(line)[1:]


def test_a_built_in_recipe_gets_best_if_it_has_4_bits_or_fewer(source):
    with_best = {name for name in BUILT_IN if planned_rounding(source, recipe=name) == "best"}
    assert with_best == {name for name in BUILT_IN if re.match(r"(w|i?q)[234]|..fp4", name)}


@pytest.mark.parametrize(
    ("numbers", "expected"),
    [
        ({"recipe": "fp8", "layers": ("mlp=nvfp4",)}, "best"),
        ({"recipe": "float", "layers": ("mlp=w4",)}, "best"),
        ({"recipe": "w4", "layers": ("layers=w8",)}, "nearest"),
        ({"recipe": "w4", "promote_to": "w8", "max_size": 10**9}, "best"),
        ({"recipe": "w4", "keep_float": ("auto:1",)}, "best"),
        ({"recipe": "w4", "smooth": "none", "scales": "max"}, "best"),
        ({"recipe": "w4", "rounding": "nearest"}, "nearest"),
    ],
)
def test_the_layers_formats_decide(numbers, expected, source):
    assert planned_rounding(source, **numbers) == expected


@pytest.mark.parametrize(
    ("target", "bits", "expected"),
    [
        ("modelopt:nvfp4", {}, "best"),
        ("tensorrt-llm:w4", {}, "best"),
        ("ryzen-ai", {}, "best"),
        ("mediapipe:w8", {"feed_forward_bits": 4}, "best"),
        ("mediapipe:w8", {"embedding_bits": 4}, "nearest"),
        ("mediapipe:w4", {"attention_bits": 8, "feed_forward_bits": 8}, "nearest"),
    ],
)
def test_the_formats_are_those_that_the_target_gives(target, bits, expected, source):
    export = plan_export(target, NumberOptions(), LayoutOptions(**bits), source)
    assert export.plan.rounding == expected


def test_a_model_with_no_next_token_gets_gptq(source):
    assert planned_rounding(replace(source, generates=False), recipe="w4") == "gptq"


@patch.dict(RECIPES)
def test_a_registered_recipe_keeps_its_method(source):
    int4 = api.WeightFormat("int4", "group", 32)
    api.register_recipe("mine", weights=int4)
    api.register_recipe("w4", weights=int4)
    api.register_recipe("careful", weights=int4, rounding="gptq")
    assert planned_rounding(source, recipe="mine") == "nearest"
    assert planned_rounding(source, recipe="w4") == "nearest"
    assert planned_rounding(source, recipe="fp8", layers=("mlp=mine",)) == "nearest"
    assert planned_rounding(source, recipe="careful", layers=("mlp=nvfp4",)) == "gptq"


def test_the_default_is_best_and_says_once_what_it_costs(tiny, data, tmp_path):
    job = ("quantize", tiny(), *data, *W4, "--out")
    assert NOTICE.search(distquant(*job, tmp_path / "default", "--dry-run").out)
    log = distquant(*job, tmp_path / "default").err
    assert NOTICE.search(log).end() < log.index("Calibrating")
    assert "quicker" not in distquant(*job, tmp_path / "default").err

    named = (*job, tmp_path / "named", "--rounding", "best")
    assert "quicker" not in distquant(*named, "--dry-run").out
    assert "quicker" not in distquant(*named).err
    assert digests(tmp_path / "default/exports") == digests(tmp_path / "named/exports")


def test_a_job_that_chooses_layers_says_so_only_while_it_has_work(tiny, data, tmp_path):
    job = ("quantize", tiny(num_hidden_layers=1), *data, *W4, "--keep-float", "auto:1")
    assert NOTICE.search(distquant(*job, "--out", tmp_path).err)
    assert "quicker" not in distquant(*job, "--out", tmp_path).err


def test_a_quick_first_export_does_not_change_the_runs_default(tiny, data, tmp_path):
    job = ("quantize", tiny(num_hidden_layers=1), *data, *W4, "--out", tmp_path)
    distquant(*job, "--rounding", "nearest")
    assert "another plan" in refusal(*job)
    distquant(*job, "--overwrite")
    assert rounding_of(tmp_path / "exports/hf-w4") == "best"


def test_export_uses_the_runs_text_and_maxima_alone_give_nearest(tiny, data, tmp_path):
    run = tmp_path / "run"
    distquant("quantize", tiny(), *data, "--out", run)
    assert NOTICE.search(distquant("export", run, *W4).err)
    assert rounding_of(run / "exports/hf-w4") == "best"

    maxima = ("--act-scales", run / "calibration/act_scales.pt")
    job = ("quantize", tiny(), *maxima, *W4, "--out", tmp_path / "imported")
    assert "too little text" in distquant(*job).err
    assert stored_result(tmp_path / "imported").plan.rounding == "nearest"
    assert "GPTQ needs text" in refusal(*job, "--rounding", "best")


def test_a_submitted_export_is_given_room_for_its_backward_pass(tiny, data, tmp_path):
    distquant("quantize", tiny(num_hidden_layers=1), *data, "--out", tmp_path)
    export = ExportConfig(run=str(tmp_path), to="hf:nvfp4")
    (by_default,) = checked_forecasts(export, gpus=0)
    (by_nearest,) = checked_forecasts(replace(export, rounding="nearest"), gpus=0)
    assert by_default.needs.kept > by_nearest.needs.kept == 0


def test_too_little_text_gives_nearest(tiny, tmp_path):
    text = tmp_path / "hello.txt"
    text.write_text("Hello world")
    run = tmp_path / "run"
    job = ("quantize", tiny(), "--data", text, *W4, "--out", run)
    assert "too little text" in distquant(*job).err
    assert rounding_of(run / "exports/hf-w4") == "nearest"
    assert "Kept " in distquant("export", run).out
    assert "distinct tokens" in distquant(*job, "--rounding", "best", status=2).err


def test_missing_text_names_the_way_to_do_without(tiny, tmp_path):
    job = ("quantize", tiny(), "--data", tmp_path / "absent.txt", *W4, "--out", tmp_path / "run")
    assert "--rounding nearest needs none" in refusal(*job, "--smooth", "none")
    assert "--rounding nearest" not in refusal(*job)


def test_a_run_with_no_text_gives_nearest_and_the_card_says_so(tiny, tmp_path):
    distquant("quantize", tiny(), "--recipe", "w8", "--out", tmp_path / "run")
    assert "too little text" in distquant("export", tmp_path / "run", *W4, "--smooth", "none").err

    export = tmp_path / "run/exports/hf-w4"
    places = {"MODEL": tiny(), "RUN": tmp_path / "again"}
    distquant(*(places.get(word, word) for word in command_on_card(export)))
    assert digests(tmp_path / "again/exports/hf-w4") == digests(export)


def test_a_sweep_rounds_an_unsmoothed_trial_on_each_seeds_text(tiny, text_file, tmp_path):
    text = {"data": str(text_file), "samples": 4, "seq_len": 64}
    config = {"model": tiny(num_hidden_layers=1), **text, "eval": text, "smooth": "none"}
    rows = api.sweep(config, grid={"recipe": ["nvfp4-weights"], "seed": [1, 2]}, out=tmp_path)
    assert [row["rounding"] for row in rows] == ["best", "best"]
    assert rows[0]["kl"] != rows[1]["kl"]
    (export,) = api.export(tmp_path, trial="best").exports
    assert rounding_of(export) == "best"
