"""The Python interface gives what the command line gives, and its documented examples work."""

import json
import re
from unittest.mock import patch

import datasets
import models
import pytest
from helpers import ROOT, digests, relative_error
from helpers import distquant as command

import distquant
from distquant.config.arguments import COMMANDS
from distquant.model.families import FAMILIES
from distquant.quant.plan import RECIPES

SMALL = {"samples": 12, "seq_len": 64}
SCORED = {"data": models.TEXTS[100:], "samples": 2, "seq_len": 48}


@pytest.fixture(autouse=True)
def undo_registrations():
    with patch.dict(RECIPES), patch.dict(FAMILIES):
        yield


@pytest.mark.parametrize(
    "rows",
    [
        list,
        iter,
        lambda texts: datasets.Dataset.from_dict({"id": range(len(texts)), "Body": texts}),
    ],
    ids=["list", "iterator", "Dataset"],
)
def test_rows_in_memory_give_what_the_file_gives(rows, tiny, data, tmp_path):
    command(
        "quantize", tiny(), "--out", tmp_path / "cli", *data, "--recipe", "int8", "--alpha", 0.5
    )
    config = SMALL | {"recipe": "fp8", "alpha": 0.5}
    output = distquant.quantize(
        tiny(), config=config, data=rows(models.TEXTS), out=tmp_path / "api", recipe="int8"
    )
    assert digests(output.exports[0]) == digests(tmp_path / "cli/exports/hf-int8")


def test_export_evaluate_and_sweep_agree(tiny, tmp_path):
    run = distquant.quantize(tiny(), data=models.TEXTS, out=tmp_path / "run", **SMALL).run
    assert distquant.export(run, to="hf:int8").exports == [run / "exports/hf-int8"]
    scores = distquant.evaluate(run, recipe="int8", **SCORED)
    config = SMALL | {"model": tiny(), "grid": {"recipe": ["int8", "w8"]}, "eval": SCORED}
    rows = distquant.sweep(config, data=models.TEXTS, out=tmp_path / "sweep")
    assert rows[0]["kl"] == scores.kl > rows[1]["kl"] > 0
    assert rows == json.loads((tmp_path / "sweep/results.json").read_text())


def test_every_command_has_a_function(tiny, tmp_path):
    names = {"evaluate" if name == "eval" else name for name in (*COMMANDS, "submit")}
    assert names <= set(distquant.__all__)

    job = SMALL | {"model": tiny(), "data": models.TEXTS, "out": tmp_path / "run"}
    assert "can now run offline" in distquant.prepare(**job)
    as_sweep = job | {"out": tmp_path / "sweep", "eval": SCORED, "grid": {"recipe": ["w8"]}}
    assert "The sweep can" in distquant.prepare(**as_sweep)
    (export,) = distquant.quantize(**job).exports
    assert distquant.inspect(export) == json.loads(command("inspect", export, "--json").out)
    assert distquant.verify(export) == command("verify", export).out.strip()
    assert distquant.report(tmp_path / "run").read_text().startswith("<!doctype html>")
    converted = distquant.convert(tiny(), to="hf", out=tmp_path / "converted")
    assert logit_error(converted, tiny()) == 0

    (export / "model.safetensors").write_bytes(b"")
    with pytest.raises(distquant.UserError, match=r"model\.safetensors"):
        distquant.verify(export)


def test_submit_gives_the_script_that_the_command_gives(capsys):
    flags = ("--nodes", 2, "--setup", "a b", "--setup", "c", "--no-check", "--print")
    script = command("submit", "slurm", *flags, "--", "verify", "/my run").out
    options = {"nodes": 2, "setup": ["a b", "c"], "no_check": True, "wait": False, "print": True}
    for line in ("verify '/my run'", ["verify", "/my run"]):
        assert distquant.submit("slurm", line, **options) == 0
        assert capsys.readouterr().out == script
    with pytest.raises(distquant.UserError, match="unrecognized arguments: --node=2"):
        distquant.submit("slurm", "verify /run", node=2)


def test_a_recipes_name_may_have_underscores(tiny, tmp_path):
    weights = distquant.WeightFormat("int8", "channel")
    distquant.register_recipe("my_w8", weights=weights)
    (export,) = distquant.quantize(tiny(), out=tmp_path, recipe="my_w8").exports
    assert export.name == "hf-my_w8"
    with pytest.raises(distquant.UserError, match="can't be told from 'fp8-dynamic'"):
        distquant.register_recipe("fp8_dynamic", weights=weights)


def test_mistakes_raise_user_error(tiny, tmp_path):
    with pytest.raises(distquant.UserError, match="Did you mean `samples`"):
        distquant.quantize(tiny(), out=tmp_path, sample=3)
    distquant.quantize(tiny(), out=tmp_path, data=models.TEXTS, samples=150, seq_len=8)
    with pytest.raises(distquant.UserError, match="another calibration"):
        distquant.quantize(tiny(), out=tmp_path, data=models.TEXTS[:120], samples=150, seq_len=8)
    with pytest.raises(distquant.UserError, match="`per` must be one of"):
        distquant.register_recipe("mine", weights=distquant.WeightFormat("int8", "row"))


def documented_example(marker):
    """Return the first example in docs/python.md that holds `marker`."""
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)
    return next(block for block in blocks if marker in block)


def logit_error(export, model):
    tokens = models.some_tokens()
    return relative_error(models.load(export)(tokens).logits, models.load(model)(tokens).logits)


def test_added_recipes_are_scored_and_exported_where_a_target_can(tiny, tmp_path):
    exec(documented_example("register_recipe"), {"distquant": distquant})
    job = SMALL | {"model": tiny(), "data": models.TEXTS}
    grid = {"recipe": ["int8-roomy", "w4a8", "int8-static"], "alpha": [0.5]}
    roomy, w4a8, plain = distquant.sweep(
        job | {"grid": grid, "eval": SCORED}, out=tmp_path / "sweep"
    )
    assert roomy["recipe"] == "int8-roomy"
    assert roomy["kl"] != plain["kl"]
    assert roomy["kl"] < w4a8["kl"]

    (export,) = distquant.quantize(config=job, out=tmp_path / "run", recipe="int8-roomy").exports
    assert export.name == "hf-int8-roomy"
    assert logit_error(export, tiny()) < 0.2
    with pytest.raises(distquant.UserError, match="No target"):
        distquant.export(tmp_path / "run", to="hf:w4a8")


def test_an_added_family_keeps_its_logits(tmp_path):
    model = models.save_model(
        "llama", tmp_path / "model", model_type="granite", residual_multiplier=0.5
    )
    job = SMALL | {"model": model, "data": models.TEXTS, "recipe": "float", "smooth": "all"}
    exec(
        documented_example("register_family").replace("smollm3", "granite"),
        {"distquant": distquant},
    )
    (export,) = distquant.quantize(config=job, out=tmp_path / "run").exports
    assert logit_error(export, model) < 2e-5
    with pytest.raises(distquant.UserError):
        distquant.export(tmp_path / "run", to="meta")


def test_a_registration_wins_over_a_built_in_recipe(tiny, tmp_path):
    distquant.register_recipe("fp8", weights=distquant.WeightFormat("int4", "group", 32))
    (export,) = distquant.quantize(tiny(), out=tmp_path / "run").exports
    labels = json.loads((export / "config.json").read_text())["quantization_config"]
    weights = labels["config_groups"]["group_0"]["weights"]
    assert export.name == "hf-fp8"
    assert (weights["num_bits"], weights["group_size"]) == (4, 32)
    assert not (export / "hf_quant_config.json").exists()
    distquant.register_recipe("w8", weights=distquant.WeightFormat("int4", "channel"))
    with pytest.raises(distquant.UserError, match="No target"):
        distquant.export(tmp_path / "run", to="tensorrt-llm:w8")


@pytest.mark.slow
def test_an_added_family_reaches_ray_workers(tiny, tmp_path):
    distquant.register_family("granite", like="llama")
    job = {"model": tiny(model_type="granite"), "recipe": "w8"}
    one_worker = distquant.quantize(config=job, out=tmp_path / "one", workers=1)
    two_workers = distquant.quantize(config=job, out=tmp_path / "two", workers=2)
    assert digests(one_worker.exports[0]) == digests(two_workers.exports[0])
