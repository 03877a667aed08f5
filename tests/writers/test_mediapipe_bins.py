"""The mediapipe-bins target, against Google's converter."""

import json
import os
import subprocess
from pathlib import Path

import models
import pytest
import torch
from environments import python_of
from helpers import (
    ROOT,
    digests,
    distquant,
    refusal,
    relative_error,
    simulated_logits,
    stored_result,
)
from mediapipe_tools import any_size_combines
from transformers import AutoConfig

from distquant.config import LayoutOptions
from distquant.model.formats.hub import locate
from distquant.model.opening import open_source
from distquant.quant.formats import WeightFormat
from distquant.quant.plan import recipe_plan
from distquant.quant.rounding import quantize, round_weight
from distquant.store import result as result_module
from distquant.store.result import Result
from distquant.writers import mediapipe_bins

# Backend, asymmetric, and the bits of attention, feed-forward and embedding.
CASES = [
    ("cpu", False, 8, 4, 8),
    ("cpu", False, 4, 8, 4),
    ("gpu", True, 8, 8, 8),
    ("gpu", False, 8, 4, 8),
    ("gpu", False, 4, 8, 4),
    ("gpu", True, 8, 4, 8),
    ("gpu", True, 4, 8, 4),
]
# As published, which is what MediaPipe has built in.
GEMMA2 = {
    "query_pre_attn_scalar": 256,
    "attn_logit_softcapping": 50.0,
    "final_logit_softcapping": 30.0,
}
SETTINGS = {"falcon-rw": {}, "gemma": {}, "gemma2": GEMMA2}


def export(model, run, case, *flags):
    backend, asymmetric, *bits = case
    flags += ("--backend", backend, *["--asymmetric"] * asymmetric)
    for kind, count in zip(("attention", "feed-forward", "embedding"), bits, strict=True):
        flags += (f"--{kind}-bits", count)
    with any_size_combines():
        distquant("quantize", model, "--out", run, "--export", "mediapipe-bins", *flags)
    (folder,) = (run / "exports").iterdir()
    return folder


def googles_options(backend, asymmetric, attention, feed_forward, embedding):
    return {
        "backend": backend,
        "is_symmetric": not asymmetric,
        "attention_quant_bits": attention,
        "feedforward_quant_bits": feed_forward,
        "embedding_quant_bits": embedding,
    }


@pytest.mark.slow
def test_files_equal_googles_byte_for_byte(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(result_module, "CHUNK_VALUES", 2048 * 100)  # tables in several chunks
    # Google's converter takes no other width or head size.
    sizes = {"hidden_size": 2048, "num_attention_heads": 32, "ffn_hidden_size": 96}
    model = models.random_model("falcon-rw", num_hidden_layers=1, **sizes).bfloat16()
    up = model.transformer.h[0].mlp.dense_h_to_4h.weight
    up[0], up[1], up[2] = 0, 0.25, up[2].abs() + 1
    model.save_pretrained(tmp_path / "model")
    models.tokenizer().save_pretrained(tmp_path / "model")
    torch.save(model.state_dict(), tmp_path / "google.bin")

    sources = {tmp_path / "model": (str(tmp_path / "google.bin"), "pytorch", "FALCON_RW_1B")}
    for name, googles in (("gemma", "GEMMA_2B"), ("gemma2", "GEMMA2_2B")):
        folder = tiny(name, dtype=torch.bfloat16, **SETTINGS[name])
        sources[folder] = (str(folder), "safetensors", googles)
    falcon, *gemmas = sources
    pairs = [(falcon, case) for case in CASES]
    pairs += [(gemma, CASES[n]) for gemma in gemmas for n in (0, 4, 5)]
    asked = list(enumerate(pairs))
    cases = {
        str(tmp_path / f"google{n}"): (*sources[folder], googles_options(*case))
        for n, (folder, case) in asked
    }
    script, site = (
        ROOT / "tests/support/oracles/mediapipe_converter.py",
        Path(torch.__file__).parents[1],
    )
    command = [python_of("mediapipe-converter"), script, site, json.dumps(cases)]
    env = os.environ | {"JAX_PLATFORMS": "cpu"}  # or jax looks for a cloud TPU
    subprocess.run(command, check=True, env=env)

    for n, (folder, case) in asked:
        ours = digests(export(folder, tmp_path / f"run{n}", case))
        ours = {name: sha for name, sha in ours.items() if name.startswith(("params", "layer_"))}
        assert ours == digests(tmp_path / f"google{n}"), (sources[folder], case)


@pytest.mark.parametrize(
    ("name", "case"),
    [*(("falcon-rw", case) for case in CASES), ("gemma", CASES[1]), ("gemma2", CASES[5])],
    ids=str,
)
@pytest.mark.slow
def test_eval_scores_what_is_written(name, case, tiny, tmp_path):
    source = tiny(name, **SETTINGS[name])
    folder = export(source, tmp_path, case)
    distquant("verify", folder)
    result, layout = stored_result(tmp_path), LayoutOptions(backend=case[0])
    model, tokens = models.load(source), models.some_tokens()
    exact = model(tokens).logits

    def read(block):
        return dict(mediapipe_bins.read_back(folder, result.shapes(), layout)(block))

    for index, block in enumerate(model.get_submodule(result.arch.family.blocks)):
        block.load_state_dict(result.arch.block(index).by_module(read(index)))
    for key, tensor in read(None).items():
        role, kind = key.split(".")
        module = model.get_submodule(result.arch.family.outer[role])
        setattr(module, kind, torch.nn.Parameter(tensor, requires_grad=False))
    logits = model(tokens).logits
    assert relative_error(logits, simulated_logits(result, tokens)) < 1e-5
    assert 0 < relative_error(logits, exact) < (0.35 if 4 in case else 0.03)


def test_w4_has_a_scale_per_channel_and_is_smoothed(tiny, data, tmp_path):
    model, flags = tiny("falcon-rw"), ("--export", "mediapipe-bins:w4", "--alpha", 0.5)
    with any_size_combines():
        distquant("quantize", model, "--out", tmp_path, *flags, *data)
    folder = tmp_path / "exports/mediapipe-bins-w4"
    distquant("verify", folder)
    entries = {entry.name: entry for entry in mediapipe_bins.contents(folder)}
    assert entries.keys() == {path.name for path in folder.glob("params.*")}
    up = "params.lm.transformer.x_layers_2.ff_layer.ffn_layer1.linear.w"
    assert (entries[up].dtype, entries[up].size) == ("packed int4", 256 * 64 // 2)
    assert entries[f"{up}_quantized_scale"].shape == (256,)
    assert entries["params.lm.token_embedding.w"].dtype == "int8"
    smoothed = stored_result(tmp_path).block(0).others["attn_norm.weight"]
    assert not torch.equal(smoothed, models.load(model).transformer.h[0].input_layernorm.weight)


@pytest.mark.parametrize(("name", "googles"), [("gemma", "GEMMA_7B"), ("gemma2", "GEMMA2_2B")])
def test_published_gemmas_get_their_combining_call(name, googles, tmp_path):
    """transformers' default configs are those of Gemma 7B and Gemma 2 2B."""
    AutoConfig.for_model(name).save_pretrained(tmp_path)
    source = open_source(locate(str(tmp_path)), weights=False)
    plan = mediapipe_bins.resolve(recipe_plan("w8"), source, LayoutOptions())
    text = "\n".join(mediapipe_bins.next_steps(Result(source, plan), LayoutOptions(), tmp_path))
    assert f"'{googles}', 'cpu'" in text and "tokenizer/tokenizer.model'" in text
    assert "came without" in text and ("4096 or less" in text) == (name == "gemma2")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("falcon-rw", "hidden_size 64, not 2048"),
        ("gemma", "GEMMA_"),
        ("gemma2", "blocks 3, not 26"),
    ],
)
def test_sizes_that_would_not_combine_are_refused(name, message, tiny, tmp_path):
    flags = ("--out", tmp_path / "run", "--export", "mediapipe-bins")
    refused = refusal("quantize", tiny(name, **SETTINGS[name]), *flags)
    assert "wouldn't combine" in refused and message in refused
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("number", "limit"), [("int8", 128), ("int4", 8)])
@pytest.mark.parametrize(("per", "group_size"), [("channel", None), ("group", 16)])
def test_asymmetric_codes_span_each_range(number, limit, per, group_size):
    weight = torch.rand(8, 64, generator=torch.Generator().manual_seed(0)) + 3
    fmt = WeightFormat(number, per, group_size, asymmetric=True)
    codes, scale, _ = quantize(weight, fmt)
    groups = codes.view(*scale.shape, -1)
    assert (groups.amin(2) == -limit).all() and (groups.amax(2) == limit - 1).all()
    errors = (round_weight(weight, fmt) - weight).view(groups.shape).abs().amax(2)
    assert (errors <= 0.501 * scale).all()


@pytest.mark.parametrize(
    ("name", "overrides", "flags", "message"),
    [
        ("llama", {}, (), "use the mediapipe target"),
        ("falcon-7b", {}, (), "only Falcon-RW"),
        ("bloom", {}, (), "only Falcon-RW"),
        ("gemma3_text", {}, (), "For Gemma 3"),
        ("gemma", {"tie_word_embeddings": False}, (), "one table"),
        ("gemma", {"rope_theta": 1e6}, (), "`rope_parameters`"),
        ("gemma", {"attention_bias": True}, (), "`attention_bias`"),
        ("gemma2", {}, (), "`query_pre_attn_scalar`"),
        ("gemma2", GEMMA2 | {"attn_logit_softcapping": None}, (), "`attn_logit_softcapping`"),
        ("falcon-rw", {"alibi": False}, (), "`alibi`"),
        ("falcon-rw", {"bias": False}, (), "`bias`"),
        ("falcon-rw", {"multi_query": True}, (), "`multi_query`"),
        ("falcon-rw", {"activation": "relu"}, (), "`activation`"),
        ("falcon-rw", {"layer_norm_epsilon": 1e-3}, (), "`layer_norm_epsilon`"),
        ("falcon-rw", {}, ("--recipe", "int8"), "Use one of w8, w4"),
        ("falcon-rw", {}, ("--kv-cache", "int8"), "Leave out --kv-cache"),
        ("falcon-rw", {}, ("--asymmetric",), "reads no zero points"),
        ("falcon-rw", {}, ("--recipe", "w4", "--group-size", 32), "Leave out --group-size"),
        ("falcon-rw", {}, ("--asymmetric", "--recipe", "w4"), "--backend gpu"),
        ("falcon-rw", {}, ("--keep-float", "dense"), "In place of --keep-float"),
    ],
)
def test_what_the_files_cannot_hold_is_refused(name, overrides, flags, message, tiny, tmp_path):
    target = ("--out", tmp_path, "--export", "mediapipe-bins")
    with any_size_combines():
        assert message in refusal("quantize", tiny(name, **overrides), *target, *flags)
