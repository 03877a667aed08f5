"""Several recipes in one model: by `--layers`, and within a size budget."""

import json
import random
import re
from types import SimpleNamespace

import models
import pytest
import torch
from helpers import (
    ROOT,
    digests,
    distquant,
    refusal,
    relative_error,
    simulated_logits,
    stored_result,
)

import distquant as api
from distquant.base.files import folder_bytes, read_json
from distquant.config import LayoutOptions, NumberOptions
from distquant.model.formats.hub import locate
from distquant.model.opening import open_source
from distquant.pipeline.card import CARD_BYTES
from distquant.pipeline.export_size import exact_bytes
from distquant.quant.plan import SCHEME_NAMES, Plan
from distquant.writers.request import plan_export

W4 = ("--recipe", "w4", "--group-size", 32)
BUDGET = (*W4, "--promote-to", "w8", "--max-size")


def planned(model, **options):
    """Return the opened model, and its `hf` export under these options."""
    source = open_source(locate(str(model)))
    return source, plan_export("hf", NumberOptions(**options), LayoutOptions(), source)


def planned_bytes(model, **options):
    source, export = planned(model, **options)
    return exact_bytes(export, source)


def recipe_by_layer(plan, arch):
    return {
        f"{block}.{linear.role}": SCHEME_NAMES[plan.layer(block, linear).scheme]
        for block, linear in arch.linears()
    }


def planned_recipes(model, **options):
    """Return each layer's recipe under these options, and check that the plan survives as JSON."""
    source, export = planned(model, **options)
    assert Plan.from_json(json.loads(json.dumps(export.plan.to_json()))) == export.plan
    return recipe_by_layer(export.plan, source.arch)


def kl_by_token(model, result, token_count):
    """Return a result's KL from the float model as transformers runs that."""
    tokens = models.some_tokens(token_count)
    exact = models.load(model)(tokens).logits.log_softmax(-1)
    quantized = simulated_logits(result, tokens).log_softmax(-1)
    return (exact.exp() * (exact - quantized)).sum(-1)


def test_a_later_pattern_wins_and_takes_its_fused_group(tiny):
    layers = ("SELF_ATTN=fp8", "layers.1=w8", "2.self_attn.k_proj=int8")
    recipes = planned_recipes(
        tiny(), recipe="nvfp4", layers=layers, keep_float=("1.mlp.down_proj",)
    )
    assert [recipes[f"0.{role}"] for role in ("q", "o", "up")] == ["fp8", "fp8", "nvfp4"]
    assert [recipes[f"1.{role}"] for role in ("q", "up", "down")] == ["w8", "w8", "float"]
    assert [recipes[f"2.{role}"] for role in "qkvo"] == ["int8", "int8", "int8", "fp8"]


def test_one_expert_takes_all_of_its_block(tiny):
    recipes = planned_recipes(tiny("mixtral"), recipe="fp8", layers=("1.*.experts.2.w2=mxfp4",))
    assert {name for name, recipe in recipes.items() if recipe == "mxfp4"} == {
        f"1.expert*_{role}" for role in ("gate", "up", "down")
    }


def test_a_mix_with_float_is_keep_float(tiny):
    spellings = (
        {"recipe": "float", "layers": ("mlp=nvfp4",)},
        {"recipe": "nvfp4", "layers": ("self_attn=float",)},
        {"recipe": "nvfp4", "keep_float": ("self_attn",)},
        {"recipe": "w8", "keep_float": ("self_attn",), "layers": ("layers=nvfp4",)},
    )
    plans = []
    for options in spellings:
        _, export = planned(tiny(), **options)
        plans.append(export.plan)
    assert len(set(plans)) == 1 and not plans[0].mix


def test_the_card_of_a_mix_that_starts_from_float_repeats_its_command(tiny, tmp_path):
    distquant("quantize", tiny(), "--out", tmp_path, "--recipe", "float", "--layers", "mlp=w8")
    card = (tmp_path / "exports/hf-w8/README.md").read_text()
    assert re.search(r"--recipe[ =]float", card)


def test_each_layer_gets_the_codes_of_its_own_recipe(tiny, data, tmp_path):
    flags = ("--recipe", "nvfp4", "--rounding", "nearest")
    distquant("quantize", tiny(), "--out", tmp_path, *data, *flags)
    distquant("export", tmp_path, "--to", "hf:fp8")
    summary = distquant("export", tmp_path, "--layers", "self_attn=fp8").out
    assert "hf-nvfp4+fp8" in summary and "In fp8: q, k, v, o in blocks 0-2." in summary

    weights_by_recipe = {}
    for name in read_json(tmp_path / "run.json")["results"]:
        result = stored_result(tmp_path, name)
        weights_by_recipe[result.plan.name] = result.block(1).weights
    for key, weight in weights_by_recipe["nvfp4+fp8"].items():
        alone = weights_by_recipe["fp8" if key in "qkvo" else "nvfp4"][key]
        assert torch.equal(weight.floats(), alone.floats())
        assert torch.equal(weight.input_scale, alone.input_scale)

    assert distquant("verify", tmp_path).out.count("whose values equal") == 3
    assert "weight_global_scale" in distquant("inspect", tmp_path / "exports/hf-nvfp4+fp8").out
    flags = ("--recipe", "nvfp4+fp8", "--data", data[1], "--samples", 2, "--seq-len", 32, "--json")
    assert json.loads(distquant("eval", tmp_path, *flags).out)["kl"] > 0
    distquant("report", tmp_path)
    assert "fp8: q, k, v, o in blocks 0-2" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("name", "layers"),
    [
        ("llama", "1.self_attn"),
        ("qwen3_moe", "experts"),
        ("qwen2_moe", "shared_expert"),
        ("gemma3", "mlp"),
    ],
)
def test_transformers_runs_a_mix(name, layers, tiny, data, tmp_path):
    flags = (*W4, "--layers", f"{layers}=w8")
    summary = distquant("quantize", tiny(name), "--out", tmp_path, *data, *flags).out
    assert "from_pretrained" in summary

    tokens = models.some_tokens()
    loaded = models.load(tmp_path / "exports/hf-w4+w8")(tokens).logits
    simulated = simulated_logits(stored_result(tmp_path), tokens)
    assert relative_error(loaded, simulated) < 2e-3


def test_a_runs_mix_holds_until_another_recipe_is_named(tiny, tmp_path):
    api.quantize(tiny(), out=tmp_path, recipe="w8", layers={"mlp": "FP8_Dynamic"})
    assert api.export(tmp_path).exports[0].name == "hf-w8+fp8-dynamic"
    assert api.export(tmp_path, recipe="w8").exports[0].name == "hf-w8"
    assert api.export(tmp_path, layers="none").exports[0].name == "hf-w8"
    assert "Kept " in distquant("quantize", "--config", tmp_path / "config.yaml").out


def test_the_usual_mix_for_experts(tiny, data, tmp_path):
    config = ("--config", ROOT / "configs/nvfp4-experts.yaml")
    distquant("quantize", tiny("deepseek_v3"), *config, "--out", tmp_path, *data)
    result = stored_result(tmp_path)
    recipes = recipe_by_layer(result.plan, result.arch)
    of_experts = {recipe for name, recipe in recipes.items() if "*" in name}
    of_others = {recipe for name, recipe in recipes.items() if "*" not in name}
    assert of_experts == {"nvfp4"} and of_others == {"fp8"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--layers attention=w8", "`attention` matches no linear layer"),
        ("--layers self_attn", "give PATTERN=RECIPE"),
        ("--layers self_attn=fp7", "one of fp8"),
        ("--layers q_proj=w8 --layers k_proj=int8", "q_proj=w8 has no effect"),
        ("--layers layers=float", "every layer in float"),
        ("--layers mlp=w8 --export tensorrt-llm", "one recipe for all layers"),
        ("--layers mlp=fp8-block", "128 inputs, and there are 64 in model.layers.0.mlp.gate_proj"),
        ("--recipe nvfp4 --export tensorrt-llm", "has no `nvfp4`"),
        ("--promote-to float", "go together"),
        ("--max-size 1GB", "go together"),
        ("--promote-to nvfp4 --max-size 1GB", "no more bits than fp8"),
        ("--promote-to float --max-size 100kB", "With no layer promoted"),
        ("--promote-to float --max-size 1GB --keep-float auto:1", "can't go with a budget"),
        ("--recipe nvfp4 --promote-to fp8-block --max-size 1GB", "128 inputs"),
    ],
)
def test_refusals(flags, message, tiny, data, tmp_path):
    assert message in refusal("quantize", tiny(), "--out", tmp_path / "run", *data, *flags.split())
    assert not (tmp_path / "run").exists()


def test_a_tile_may_not_span_two_fused_layers(tiny, tmp_path):
    model = tiny(**models.TILED | {"num_key_value_heads": 2})
    flags = ("--recipe", "fp8-block")
    message = refusal("quantize", model, "--out", tmp_path, *flags)
    assert "128 outputs in a row, and there are 64 in model.layers.0.self_attn.k_proj" in message
    advised_flags = re.search(r"as in ([^,]+),", message)[1].split()
    distquant("quantize", model, "--out", tmp_path, *flags, *advised_flags)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama-biased-tied", {"recipe": "nvfp4", "layers": ("down_proj=w8",), "kv_cache": "fp8"}),
        ("mixtral", {"recipe": "w4", "group_size": 32, "layers": ("o_proj=int8-static",)}),
        ("gemma3", {"recipe": "mxfp4", "keep_float": ("mlp",)}),
    ],
)
def test_a_size_is_known_to_the_byte_beforehand(name, options, tiny, text_file, tmp_path):
    output = api.quantize(tiny(name), out=tmp_path, data=text_file, samples=12, **options)
    (folder,) = output.exports
    card_bytes = (folder / "README.md").stat().st_size
    assert planned_bytes(tiny(name), **options) - CARD_BYTES == folder_bytes(folder) - card_bytes
    assert card_bytes < CARD_BYTES / 2


@pytest.fixture(scope="module")
def budgeted(tiny, data, tmp_path_factory):
    """A run whose budget lies a third of the way from w4's size to w8's."""
    run = tmp_path_factory.mktemp("budget")
    model = tiny(num_hidden_layers=4)
    w4_bytes = planned_bytes(model, recipe="w4", group_size=32)
    w8_bytes = planned_bytes(model, recipe="w8", group_size=32)
    max_size = w4_bytes + (w8_bytes - w4_bytes) // 3
    summary = distquant("quantize", model, "--out", run, *data, *BUDGET, max_size).out
    return SimpleNamespace(
        model=model,
        run=run,
        w4_bytes=w4_bytes,
        w8_bytes=w8_bytes,
        max_size=max_size,
        summary=summary,
    )


def test_a_budget_is_spent_better_than_at_random(budgeted, data, tmp_path):
    allowance = budgeted.max_size - budgeted.w4_bytes
    spent = folder_bytes(budgeted.run / "exports/hf-w4+w8") - budgeted.w4_bytes
    assert 0.8 * allowance < spent <= allowance
    assert "promoted to w8: " in budgeted.summary

    budgets_kl = kl_by_token(budgeted.model, stored_result(budgeted.run), 256).mean()
    for seed in range(3):
        flags = []
        for module in ("q_proj", "o_proj", "up_proj", "down_proj"):
            (block,) = random.Random(f"{seed}{module}").sample(range(4), 1)
            flags += ["--layers", f"{block}.*.{module}=w8"]
        run = tmp_path / str(seed)
        distquant("quantize", budgeted.model, "--out", run, *data, *W4, *flags)
        assert budgets_kl < kl_by_token(budgeted.model, stored_result(run), 256).mean()


def test_the_costs_add_up_to_the_kl(tiny, data, tmp_path):
    model = tiny("mixtral")
    flags = ("--recipe", "w8", "--samples", 100, "--promote-to", "float", "--max-size", "1GB")
    distquant("quantize", model, "--out", tmp_path, *data, *flags)
    cost_files = tmp_path.glob("calibration/costs-*")
    total_cost = sum(sum(read_json(path).values()) for path in cost_files)

    distquant("export", tmp_path, "--recipe", "w8")
    (name,) = (name for name in read_json(tmp_path / "run.json")["results"] if "+" not in name)
    kls = kl_by_token(model, stored_result(tmp_path, name), 64)
    # Take the median, since a router that tips to another expert is no small error.
    assert total_cost == pytest.approx(float(kls.median()), rel=0.4)


def test_another_budget_reuses_the_costs(budgeted, data, tmp_path):
    run = budgeted.run
    again = distquant("quantize", budgeted.model, "--out", run, *data, *BUDGET, budgeted.max_size)
    assert "Kept " in again.out and "Scoring" not in again.err
    assert "Kept " in distquant("export", run).out

    promoted_by_limit = {
        budgeted.w4_bytes + 400: "no layer",
        2 * budgeted.w8_bytes: "q, k, v, o, gate, up, down in blocks 0-3",
    }
    for limit, promoted in promoted_by_limit.items():
        folder = tmp_path / str(limit)
        output = distquant("export", run, "--max-size", limit, "--out", folder)
        assert "Scoring" not in output.err and f"promoted to w8: {promoted}." in output.out
        models.load(folder)
        assert folder_bytes(folder) <= limit
    assert "another plan" in distquant("export", run, "--max-size", budgeted.w8_bytes, status=2).err


@pytest.mark.slow
def test_a_sweep_scores_mixes_and_budgets_and_exports_them(budgeted, data, tmp_path):
    text = {"data": data[1], "samples": 12, "seq_len": 64}
    common = {"model": budgeted.model, "out": tmp_path, "eval": text | {"samples": 2}, **text}
    grid = {"recipe": ["float", "mxfp4"], "layers": ["mlp=nvfp4"], "rounding": ["nearest", "best"]}
    rows = api.sweep(common, grid=grid)
    assert [row["recipe"] for row in rows] == ["nvfp4", "nvfp4", "mxfp4+nvfp4", "mxfp4+nvfp4"]
    for row in rows[1:3]:
        (folder,) = api.export(tmp_path, trial=row["trial"]).exports
        trial_file = next(tmp_path.glob(f"trials/{row['trial']}.*"))
        assert (
            read_json(folder / "distquant.json")["plan"] == read_json(trial_file)["trial"]["plan"]
        )

    grid = {"max_size": [budgeted.max_size, budgeted.w8_bytes]}
    *_, small, large = api.sweep(common, recipe="w4", group_size=32, promote_to="w8", grid=grid)
    assert large["kl"] < small["kl"]
    assert "Layers with another" in (tmp_path / "report.html").read_text()
    (folder,) = api.export(tmp_path, trial=small["trial"], max_size=budgeted.max_size).exports
    assert digests(folder) == digests(budgeted.run / "exports/hf-w4+w8")
