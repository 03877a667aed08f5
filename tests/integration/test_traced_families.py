"""The named families that have no table, through each command, against transformers' own pass."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import models
import pytest
import torch
from helpers import distquant, refusal, relative_error, simulated_logits, stored_result
from ring_case import assert_same_run, warned_once_made, with_one_thread
from safetensors.torch import load_file

import distquant as api
from distquant.store.run import read_run
from distquant.writers.servers import EXPERTS_APART_IN_VLLM
from tools.survey import check_ranges

QUICK = ("glm_moe_dsa",)
TREES = ("deepseek_v4", "glm_moe_dsa", "gemma4")  # these hand on more than hidden states
sampled = pytest.mark.sampled(*TREES, "deepseek_v3", "llama4", "qwen3_5_moe", "nemotron_h")
ROWS = [models.tokenizer()(text)["input_ids"][:64] for text in models.TEXTS[:12]]
WINDOWS = models.some_tokens(4 * 48).view(4, 48)
each_family = [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in models.NAMED]


@dataclass
class Case:
    name: str
    model: Path
    run: Path  # calibrated, with a smoothed float export


@pytest.fixture(scope="module", params=each_family)
def case(request, tiny, tmp_path_factory):
    model, run = tiny(request.param), tmp_path_factory.mktemp("run")
    api.quantize(model, out=run, recipe="float", smooth="all", data=ROWS, samples=12, seq_len=64)
    return Case(request.param, model, run)


def logits(folder, dtype=torch.float32, **loading):
    return models.load(folder, dtype, **loading)(input_ids=WINDOWS, use_cache=False).logits


def typical_error(got, want):
    """By the median token, since rounding can tip a router or an indexer for a few."""
    return median(map(relative_error, got.flatten(0, 1), want.flatten(0, 1)))


def unloadable(name):
    """No loader takes gpt-oss's experts in our formats."""
    return ["--keep-float", "experts"] * (name == "gpt_oss")


def test_ranges_are_the_whole_models_and_smoothing_keeps_its_logits(case):
    original, smoothed = models.load(case.model), models.load(case.run / "exports/hf-float")
    check_ranges(original, case.run, ROWS)
    assert typical_error(logits(case.run / "exports/hf-float"), logits(case.model)) < 1e-5
    pairs = zip(original.parameters(), smoothed.parameters(), strict=True)
    assert sum(not torch.equal(before, after) for before, after in pairs) >= 8
    assert stored_result(case.run, "float").arch.hands_on_a_tree == (case.name in TREES)


@sampled
def test_transformers_computes_what_eval_simulates(case):
    summary = distquant("export", case.run, "--to", "hf:w8", *unloadable(case.name)).out
    assert "whose values equal the run's" in distquant("verify", case.run).out
    simulated = simulated_logits(stored_result(case.run, "w8"), WINDOWS)
    assert 0 < (error := typical_error(simulated, logits(case.model))) < 0.1
    if case.name in ("gemma4", "qwen3_vl_moe"):
        assert case.name in EXPERTS_APART_IN_VLLM and "transformers: DO NOT USE" in summary
    else:
        assert typical_error(logits(case.run / "exports/hf-w8"), simulated) < 0.01 * error


def test_float_perplexity_is_transformers(case):
    scores = api.evaluate(case.run, recipe="float", data=WINDOWS.tolist(), samples=4, seq_len=48)
    scored = logits(case.model)[:, :-1].flatten(0, 1)
    loss = torch.nn.functional.cross_entropy(scored, WINDOWS[:, 1:].flatten())
    assert scores.float_perplexity == pytest.approx(math.exp(loss), rel=1e-5)


@pytest.mark.slow
@pytest.mark.sampled("deepseek_v4", "qwen3_5_moe", "gemma4")
def test_a_sweep_finds_gptq_better_than_nearest(case, tmp_path):
    text = {"data": ROWS, "samples": 12, "seq_len": 64}
    held = {"data": [row[:32] for row in ROWS if len(row) >= 32], "samples": 8, "seq_len": 32}
    nearest, gptq = api.sweep(
        {"model": case.model, "recipe": "w4", "group_size": 32, "eval": held, **text},
        grid={"rounding": ["nearest", "gptq"]},
        out=tmp_path,
    )
    assert 0 < gptq["kl"] < nearest["kl"]
    site = stored_result(case.run, "float").arch.block(0).sites[0].name
    assert site in (tmp_path / "sites.csv").read_text()


def test_a_dry_run_needs_only_the_config(case, tmp_path):
    (tmp_path / "config.json").write_bytes((case.model / "config.json").read_bytes())
    flags = ("--out", tmp_path / "run", "--dry-run", *unloadable(case.name))
    assert "Export hf-fp8: possible" in distquant("quantize", tmp_path, *flags).out


@pytest.mark.slow
@pytest.mark.sampled("deepseek_v32", "gemma4", "nemotron_h")
@pytest.mark.parametrize("name", models.NAMED)
def test_one_worker_two_and_a_resume_give_the_same_bytes(name, tiny, data, jobs, warm, tmp_path):
    """In bfloat16, where transformers keeps some tensors in float32."""
    model = tiny(name, dtype=torch.bfloat16)
    flags = ("--recipe", "fp8", "--smooth", "all", "--alpha", 0.5, "--rounding", "gptq")
    command = ("quantize", model, *data, "--batch-size", 4, *flags, *unloadable(name), "--out")
    with_one_thread(*command, one := tmp_path / "one")
    jobs.run(*command, tmp_path / "two", "--workers", 2, **warm)
    assert_same_run(tmp_path / "two", one)

    with warned_once_made("calibration/block-0000"):
        with_one_thread(*command, resumed := tmp_path / "resumed", status=75)
    snapshot = load_file(resumed / "snapshots/after-0001/batch-000000.safetensors")
    assert read_run(resumed).snapshot == 1 and (len(snapshot) > 1) == (name in TREES)
    assert "Resuming at block 2" in with_one_thread(*command, resumed).err
    assert_same_run(resumed, one)

    scores = api.evaluate(one, data=WINDOWS.tolist(), samples=4, seq_len=48)
    scored = logits(model, torch.bfloat16)[:, :-1].flatten(0, 1).float()
    loss = torch.nn.functional.cross_entropy(scored, WINDOWS[:, 1:].flatten())
    assert scores.float_perplexity == pytest.approx(math.exp(loss), rel=0.01)


def test_experts_that_no_loader_takes_are_refused(tiny, tmp_path):
    command = ("quantize", tiny("gpt_oss"), "--out", tmp_path, "--recipe", "w8")
    assert "--keep-float mlp.experts" in refusal(*command)
    assert "doesn't know the family" in refusal(*command, "--export", "tensorrt-llm")


@pytest.mark.parametrize("name", ["deepseek_v3", "gemma4", "deepseek_v4"])
def test_a_cache_of_another_kind_takes_no_scales(name, tiny, tmp_path):
    command = ("quantize", tiny(name), "--out", tmp_path, "--kv-cache", "fp8")
    assert "Leave out --kv-cache" in refusal(*command)


def test_a_hybrid_has_cache_scales_where_it_has_attention(tiny, data, tmp_path):
    flags = ("--recipe", "fp8", "--kv-cache", "fp8", "--keep-float", "auto:2")
    summary = distquant("quantize", tiny("qwen3_next"), "--out", tmp_path, *data, *flags).out
    assert "In float: the embedding, the head, linear_attn.in_proj_ba, mlp.gate," in summary
    tensors = load_file(tmp_path / "exports/hf-fp8/model.safetensors")
    kinds = json.loads((tiny("qwen3_next") / "config.json").read_text())["layer_types"]
    assert [f"model.layers.{n}.self_attn.k_scale" in tensors for n in range(4)] == [
        kind == "full_attention" for kind in kinds
    ]


@pytest.mark.parametrize(
    ("name", "fused"),
    [
        ("qwen3_5", ("linear_attn.in_proj_qkv", "linear_attn.in_proj_z")),
        ("deepseek_v3", ("self_attn.q_a_proj", "self_attn.kv_a_proj_with_mqa")),
    ],
)
def test_layers_that_vllm_fuses_share_their_scales(name, fused, tiny, data, tmp_path):
    distquant("quantize", tiny(name), "--out", tmp_path, *data)
    tensors = load_file(tmp_path / "exports/hf-fp8/model.safetensors").items()
    for kind in ("weight_scale", "input_scale"):
        scales = {n.partition("layers.0.")[2]: float(t) for n, t in tensors if n.endswith(kind)}
        first, second = (scales[f"{module}.{kind}"] for module in fused)
        assert first == second != scales[f"mlp.up_proj.{kind}"]
