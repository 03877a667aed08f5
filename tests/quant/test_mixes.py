"""Several recipes in one model: by `--layers`, and within a size budget."""

import json
import random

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
from distquant.pipeline.budget import exact_bytes
from distquant.pipeline.card import CARD_BYTES
from distquant.quant.plan import SCHEME_NAMES, Plan
from distquant.writers.request import plan_export

W4 = ("--recipe", "w4", "--group-size", 32)
BUDGET = (*W4, "--promote-to", "w8", "--max-size")


def planned(model, **options):
    source = open_source(locate(str(model)))
    return source, plan_export("hf", NumberOptions(**options), LayoutOptions(), source)


def recipes(model, **options):
    source, export = planned(model, **options)
    assert Plan.from_json(json.loads(json.dumps(export.plan.to_json()))) == export.plan
    layers = source.arch.linears()
    return {f"{i}.{e.role}": SCHEME_NAMES[export.plan.layer(i, e).scheme] for i, e in layers}


def test_a_later_pattern_wins_and_takes_its_fused_group(tiny):
    layers = ("SELF_ATTN=fp8", "layers.1=w8", "2.self_attn.k_proj=int8")
    found = recipes(tiny(), recipe="nvfp4", layers=layers, keep_float=("1.mlp.down_proj",))
    assert [found[f"0.{role}"] for role in ("q", "o", "up")] == ["fp8", "fp8", "nvfp4"]
    assert [found[f"1.{role}"] for role in ("q", "up", "down")] == ["w8", "w8", "float"]
    assert [found[f"2.{role}"] for role in "qkvo"] == ["int8", "int8", "int8", "fp8"]


def test_one_expert_takes_all_of_its_block(tiny):
    found = recipes(tiny("mixtral"), recipe="fp8", layers=("1.*.experts.2.w2=mxfp4",))
    assert {name for name in found if found[name] == "mxfp4"} == {
        f"1.expert*_{role}" for role in ("gate", "up", "down")
    }


def test_a_mix_with_float_is_keep_float(tiny):
    plans = [
        planned(tiny(), **options)[1].plan
        for options in (
            {"recipe": "float", "layers": ("mlp=nvfp4",)},
            {"recipe": "nvfp4", "layers": ("self_attn=float",)},
            {"recipe": "nvfp4", "keep_float": ("self_attn",)},
            {"recipe": "w8", "keep_float": ("self_attn",), "layers": ("layers=nvfp4",)},
        )
    ]
    assert len(set(plans)) == 1 and not plans[0].mix


def test_each_layer_gets_the_codes_of_its_own_recipe(tiny, data, tmp_path):
    distquant("quantize", tiny(), "--out", tmp_path, *data, "--recipe", "nvfp4")
    distquant("export", tmp_path, "--to", "hf:fp8")
    summary = distquant("export", tmp_path, "--layers", "self_attn=fp8").out
    assert "hf-nvfp4+fp8" in summary and "In fp8: q, k, v, o in blocks 0-2." in summary
    results = read_json(tmp_path / "run.json")["results"]
    blocks = {n.rpartition("-")[0]: stored_result(tmp_path, n).block(1).weights for n in results}
    for key, weight in blocks["nvfp4+fp8"].items():
        alone = blocks["fp8" if key in "qkvo" else "nvfp4"][key]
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
    assert (
        "from_pretrained" in distquant("quantize", tiny(name), "--out", tmp_path, *data, *flags).out
    )
    got = models.load(tmp_path / "exports/hf-w4+w8")(models.some_tokens()).logits
    assert (
        relative_error(got, simulated_logits(stored_result(tmp_path), models.some_tokens())) < 2e-3
    )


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
    found = {
        (bool(e.experts), SCHEME_NAMES[result.plan.layer(i, e)]) for i, e in result.arch.linears()
    }
    assert found == {(True, "nvfp4"), (False, "fp8")}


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
    model, flags = tiny(**models.TILED | {"num_key_value_heads": 2}), ("--recipe", "fp8-block")
    message = refusal("quantize", model, "--out", tmp_path, *flags)
    assert "128 outputs in a row, and there are 64 in model.layers.0.self_attn.k_proj" in message
    way_out = message.partition("as in ")[2].partition(",")[0].split()
    distquant("quantize", model, "--out", tmp_path, *flags, *way_out)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama-biased-tied", {"recipe": "nvfp4", "layers": ("down_proj=w8",), "kv_cache": "fp8"}),
        ("mixtral", {"recipe": "w4", "group_size": 32, "layers": ("o_proj=int8-static",)}),
        ("gemma3", {"recipe": "mxfp4", "keep_float": ("mlp",)}),
    ],
)
def test_a_size_is_known_to_the_byte_beforehand(name, options, tiny, text_file, tmp_path):
    (folder,) = api.quantize(
        tiny(name), out=tmp_path, data=text_file, samples=12, **options
    ).exports
    source, export = planned(tiny(name), **options)
    card = (folder / "README.md").stat().st_size
    assert exact_bytes(export, source) - CARD_BYTES == folder_bytes(folder) - card
    assert card < CARD_BYTES / 2


@pytest.fixture(scope="module")
def budgeted(tiny, data, tmp_path_factory):
    """A run a third of the way from w4's size to w8's, and those sizes."""
    run, model = tmp_path_factory.mktemp("budget"), tiny(num_hidden_layers=4)
    ends = (planned(model, recipe=recipe, group_size=32) for recipe in ("w4", "w8"))
    low, high = (exact_bytes(export, source) for source, export in ends)
    size = low + (high - low) // 3
    output = distquant("quantize", model, "--out", run, *data, *BUDGET, size)
    return model, run, (low, size, high), output.out


def kl(model, result):
    tokens = models.some_tokens(256)
    want, got = (
        t.log_softmax(-1)
        for t in (models.load(model)(tokens).logits, simulated_logits(result, tokens))
    )
    return float((want.exp() * (want - got)).sum(-1).mean())


def test_a_budget_is_spent_better_than_at_random(budgeted, data, tmp_path):
    model, run, (low, size, _), summary = budgeted
    assert 0.8 * (size - low) < folder_bytes(run / "exports/hf-w4+w8") - low <= size - low
    assert "promoted to w8: " in summary
    best, modules = kl(model, stored_result(run)), ("q_proj", "o_proj", "up_proj", "down_proj")
    for seed in range(3):
        picks = [
            f"{b}.*.{m}=w8"
            for m in modules
            for b in random.Random(f"{seed}{m}").sample(range(4), 1)
        ]
        flags = [word for pick in picks for word in ("--layers", pick)]
        distquant("quantize", model, "--out", tmp_path / str(seed), *data, *W4, *flags)
        assert best < kl(model, stored_result(tmp_path / str(seed)))


def test_the_costs_add_up_to_the_kl(tiny, data, tmp_path):
    flags = ("--recipe", "w8", "--samples", 100)
    distquant(
        "quantize",
        tiny("mixtral"),
        "--out",
        tmp_path,
        *data,
        *flags,
        "--promote-to",
        "float",
        "--max-size",
        "1GB",
    )
    told = sum(sum(read_json(path).values()) for path in tmp_path.glob("calibration/costs-*"))
    distquant("export", tmp_path, "--recipe", "w8")
    (name,) = (name for name in read_json(tmp_path / "run.json")["results"] if "+" not in name)
    tokens, result = models.some_tokens(64), stored_result(tmp_path, name)
    want, got = (
        t.log_softmax(-1)
        for t in (models.load(tiny("mixtral"))(tokens).logits, simulated_logits(result, tokens))
    )
    # The median, since a router that tips is no small error.
    assert told == pytest.approx(float((want.exp() * (want - got)).sum(-1).median()), rel=0.4)


def test_another_budget_reuses_the_costs(budgeted, data, tmp_path):
    model, run, (low, size, high), _ = budgeted
    again = distquant("quantize", model, "--out", run, *data, *BUDGET, size)
    assert "Kept " in again.out and "Scoring" not in again.err
    assert "Kept " in distquant("export", run).out
    for limit, chosen in (
        (low + 400, "no layer"),
        (2 * high, "q, k, v, o, gate, up, down in blocks 0-3"),
    ):
        output = distquant("export", run, "--max-size", limit, "--out", tmp_path / str(limit))
        assert "Scoring" not in output.err and f"promoted to w8: {chosen}." in output.out
        models.load(tmp_path / str(limit))
        assert folder_bytes(tmp_path / str(limit)) <= limit
    assert "another plan" in distquant("export", run, "--max-size", high, status=2).err


@pytest.mark.slow
def test_a_sweep_scores_mixes_and_budgets_and_exports_them(budgeted, data, tmp_path):
    model, run, (_, size, high), _ = budgeted
    text = {"data": data[1], "samples": 12, "seq_len": 64}
    common = {"model": model, "out": tmp_path, "eval": text | {"samples": 2}, **text}
    grid = {"recipe": ["float", "mxfp4"], "layers": ["mlp=nvfp4"], "rounding": ["nearest", "best"]}
    rows = api.sweep(common, grid=grid)
    assert [row["recipe"] for row in rows] == ["nvfp4"] * 2 + ["mxfp4+nvfp4"] * 2
    for row in rows[1:3]:
        (folder,) = api.export(tmp_path, trial=row["trial"]).exports
        stored = read_json(next(tmp_path.glob(f"trials/{row['trial']}.*")))["trial"]["plan"]
        assert read_json(folder / "distquant.json")["plan"] == stored
    budgets = {
        "recipe": "w4",
        "group_size": 32,
        "promote_to": "w8",
        "grid": {"max_size": [size, high]},
    }
    *_, small, large = api.sweep(common, **budgets)
    assert (
        large["kl"] < small["kl"]
        and "Layers with another" in (tmp_path / "report.html").read_text()
    )
    (folder,) = api.export(tmp_path, trial=small["trial"], max_size=size).exports
    assert digests(folder) == digests(run / "exports/hf-w4+w8")
