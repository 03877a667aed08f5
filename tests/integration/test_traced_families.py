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
from distquant.model.formats.hub import locate
from distquant.model.opening import open_source
from distquant.store.run import read_run
from distquant.writers.servers import EXPERTS_APART_IN_VLLM
from tools.survey import check_ranges

QUICK = ("glm_moe_dsa",)
# The blocks of these families pass on more than hidden states.
TREES = ("deepseek_v4", "glm_moe_dsa", "gemma4", "hy_v4")
ROWS = [models.tokenizer()(text)["input_ids"][:64] for text in models.TEXTS[:12]]
WINDOWS = models.some_tokens(4 * 48).view(4, 48)
EVERY_FAMILY = [
    pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in models.NAMED
]


@dataclass
class Case:
    name: str
    model: Path
    run: Path  # It is calibrated, and has a smoothed float export.


@pytest.fixture(scope="module", params=EVERY_FAMILY)
def case(request, tiny, tmp_path_factory):
    model = tiny(request.param)
    run = tmp_path_factory.mktemp("run")
    api.quantize(model, out=run, recipe="float", smooth="all", data=ROWS, samples=12, seq_len=64)
    return Case(request.param, model, run)


def logits(folder, dtype=torch.float32):
    return models.load(folder, dtype)(input_ids=WINDOWS, use_cache=False).logits


def perplexity(folder, dtype=torch.float32):
    predictions = logits(folder, dtype)[:, :-1].flatten(0, 1).float()
    return math.exp(torch.nn.functional.cross_entropy(predictions, WINDOWS[:, 1:].flatten()))


def median_error(actual, expected):
    """Return the median token's error, since rounding can tip a router or an indexer for a few."""
    return median(map(relative_error, actual.flatten(0, 1), expected.flatten(0, 1)))


def flags_to_be_loadable(name):
    """Keep gpt-oss's experts in float, since no loader takes them in these tests' formats."""
    return ["--keep-float", "experts"] if name == "gpt_oss" else []


def test_ranges_are_the_whole_models_and_smoothing_keeps_its_logits(case):
    export = case.run / "exports/hf-float"
    original = models.load(case.model)
    check_ranges(original, case.run, ROWS)
    assert median_error(logits(export), logits(case.model)) < 1e-5
    pairs = zip(original.parameters(), models.load(export).parameters(), strict=True)
    assert sum(not torch.equal(before, after) for before, after in pairs) >= 8
    assert stored_result(case.run, "float").arch.hands_on_a_tree == (case.name in TREES)


def test_transformers_computes_what_eval_simulates(case):
    summary = distquant("export", case.run, "--to", "hf:w8", *flags_to_be_loadable(case.name)).out
    assert "whose values equal the run's" in distquant("verify", case.run).out
    simulated = simulated_logits(stored_result(case.run, "w8"), WINDOWS)
    error = median_error(simulated, logits(case.model))
    assert 0 < error < 0.1
    if case.name in EXPERTS_APART_IN_VLLM and case.name != "llama4":
        assert "transformers: DO NOT USE" in summary
        assert "vllm serve" in summary
    else:
        assert median_error(logits(case.run / "exports/hf-w8"), simulated) < 0.01 * error


def test_float_perplexity_is_transformers(case):
    scores = api.evaluate(case.run, recipe="float", data=WINDOWS.tolist(), samples=4, seq_len=48)
    assert scores.float_perplexity == pytest.approx(perplexity(case.model), rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["deepseek_v4", "qwen3_5_moe", "gemma4"])
def test_a_sweep_finds_gptq_better_than_nearest(name, tiny, tmp_path):
    scored_rows = [row[:32] for row in ROWS if len(row) >= 32]
    config = {
        "model": tiny(name),
        "recipe": "w4",
        "group_size": 32,
        "data": ROWS,
        "samples": 12,
        "seq_len": 64,
        "eval": {"data": scored_rows, "samples": 8, "seq_len": 32},
    }
    nearest, gptq = api.sweep(config, grid={"rounding": ["nearest", "gptq"]}, out=tmp_path)
    assert 0 < gptq["kl"] < nearest["kl"]
    site = open_source(locate(str(tiny(name)))).arch.block(0).sites[0]
    assert site.name in (tmp_path / "sites.csv").read_text()


def test_a_dry_run_needs_only_the_config(case, tmp_path):
    (tmp_path / "config.json").write_bytes((case.model / "config.json").read_bytes())
    flags = ("--out", tmp_path / "run", "--dry-run", *flags_to_be_loadable(case.name))
    assert "Export hf-fp8: possible" in distquant("quantize", tmp_path, *flags).out


@pytest.mark.slow
@pytest.mark.parametrize("name", ["deepseek_v32", "gemma4", "nemotron_h"])
def test_one_worker_two_and_a_resume_give_the_same_bytes(name, tiny, data, jobs, warm, tmp_path):
    """The model is in bfloat16, where transformers keeps some tensors in float32."""
    model = tiny(name, dtype=torch.bfloat16)
    flags = ("--recipe", "fp8", "--smooth", "all", "--alpha", 0.5, "--rounding", "gptq")
    command = ("quantize", model, *data, "--batch-size", 4, *flags, "--out")
    one_worker = tmp_path / "one"
    with_one_thread(*command, one_worker)
    jobs.run(*command, tmp_path / "two", "--workers", 2, **warm)
    assert_same_run(tmp_path / "two", one_worker)

    resumed = tmp_path / "resumed"
    with warned_once_made("calibration/block-0000"):
        with_one_thread(*command, resumed, status=75)
    snapshot = load_file(resumed / "snapshots/after-0001/batch-000000.safetensors")
    assert read_run(resumed).snapshot == 1
    assert (len(snapshot) > 1) == (name in TREES)
    assert "Resuming at block 2" in with_one_thread(*command, resumed).err
    assert_same_run(resumed, one_worker)

    scores = api.evaluate(one_worker, data=WINDOWS.tolist(), samples=4, seq_len=48)
    assert scores.float_perplexity == pytest.approx(perplexity(model, torch.bfloat16), rel=0.01)


def test_experts_that_only_vllm_takes_are_read_back_as_a_checkpoint(tiny, tmp_path):
    model = tiny("granitemoehybrid")
    run = tmp_path / "run"
    (export,) = api.quantize(model, out=run, recipe="fp8", data=ROWS, samples=4, seq_len=64).exports
    assert "library_name: vllm" in (export / "README.md").read_text()

    text = {"data": WINDOWS.tolist(), "samples": 4, "seq_len": 48}
    (as_checkpoint,) = api.evaluate(export, reference=model, **text)
    assert as_checkpoint.kl == pytest.approx(api.evaluate(run, **text).kl, rel=1e-3)

    (in_float,) = api.quantize(
        export, out=tmp_path / "again", recipe="float", smooth="none"
    ).exports
    published_names = load_file(model / "model.safetensors").keys()
    assert load_file(in_float / "model.safetensors").keys() == published_names


def test_experts_that_no_loader_takes_are_refused(tiny, tmp_path):
    command = ("quantize", tiny("gpt_oss"), "--out", tmp_path, "--recipe", "w8")
    message = refusal(*command)
    assert "vLLM takes them only with gate and up fused" in message
    assert "--keep-float mlp.experts" in message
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
    has_scale = [f"model.layers.{index}.self_attn.k_scale" in tensors for index in range(4)]
    assert has_scale == [kind == "full_attention" for kind in kinds]


@pytest.mark.parametrize(
    ("name", "fused"),
    [
        ("qwen3_5", ("linear_attn.in_proj_qkv", "linear_attn.in_proj_z")),
        ("deepseek_v3", ("self_attn.q_a_proj", "self_attn.kv_a_proj_with_mqa")),
    ],
)
def test_layers_that_vllm_fuses_share_their_scales(name, fused, tiny, data, tmp_path):
    distquant("quantize", tiny(name), "--out", tmp_path, *data)
    tensors = load_file(tmp_path / "exports/hf-fp8/model.safetensors")
    first_block = {key.partition("layers.0.")[2]: tensor for key, tensor in tensors.items()}
    for kind in ("weight_scale", "input_scale"):
        first, second = (float(first_block[f"{module}.{kind}"]) for module in fused)
        assert first == second
        assert first != float(first_block[f"mlp.up_proj.{kind}"])
