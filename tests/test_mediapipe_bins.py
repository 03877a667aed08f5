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

from distquant import result as result_module
from distquant.config import Layout
from distquant.quant.plan import WeightFormat
from distquant.quant.rounding import quantize, round_weight
from distquant.writers import mediapipe_bins

# Backend, asymmetric, and the bits of attention, feed-forward and embedding.
CASES = [
    ("cpu", False, 8, 4, 8),
    ("cpu", False, 4, 8, 4),
    ("cpu", True, 8, 8, 8),
    ("gpu", False, 8, 4, 8),
    ("gpu", False, 4, 8, 4),
    ("gpu", True, 8, 4, 8),
    ("gpu", True, 4, 8, 4),
]


def export(model, run, case, *flags):
    backend, asymmetric, *bits = case
    flags += ("--backend", backend, *["--asymmetric"] * asymmetric)
    for kind, count in zip(("attention", "feed-forward", "embedding"), bits, strict=True):
        flags += (f"--{kind}-bits", count)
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
def test_files_equal_googles_byte_for_byte(tmp_path, monkeypatch):
    monkeypatch.setattr(result_module, "CHUNK_VALUES", 2048 * 100)  # tables in several chunks
    # Google's converter takes no other width or head size.
    sizes = {"hidden_size": 2048, "num_attention_heads": 32, "ffn_hidden_size": 96}
    model = models.random_model("falcon-rw", num_hidden_layers=1, **sizes).bfloat16()
    up = model.transformer.h[0].mlp.dense_h_to_4h.weight
    up[0], up[1], up[2] = 0, 0.25, up[2].abs() + 1
    model.save_pretrained(tmp_path / "model")
    models.tokenizer().save_pretrained(tmp_path / "model")
    torch.save(model.state_dict(), tmp_path / "google.bin")

    cases = {str(tmp_path / f"google{n}"): googles_options(*case) for n, case in enumerate(CASES)}
    script, site = ROOT / "tests/oracles/mediapipe_converter.py", Path(torch.__file__).parents[1]
    command = [python_of("mediapipe-converter"), script, site, tmp_path / "google.bin"]
    env = os.environ | {"JAX_PLATFORMS": "cpu"}  # or jax looks for a cloud TPU
    subprocess.run([*command, json.dumps(cases)], check=True, env=env)

    for n, case in enumerate(CASES):
        ours = digests(export(tmp_path / "model", tmp_path / f"run{n}", case))
        ours = {name: sha for name, sha in ours.items() if name.startswith(("params", "layer_"))}
        assert ours == digests(tmp_path / f"google{n}"), case


@pytest.mark.parametrize("case", CASES, ids=str)
def test_eval_scores_what_is_written(case, tiny, tmp_path):
    folder = export(tiny("falcon-rw"), tmp_path, case)
    distquant("verify", folder)
    result, layout = stored_result(tmp_path), Layout(backend=case[0])
    model, tokens = models.load(tiny("falcon-rw")), models.some_tokens()
    exact = model(tokens).logits

    def read(block):
        return dict(mediapipe_bins.read_back(folder, result.shapes(), layout, block))

    for index, block in enumerate(model.transformer.h):
        block.load_state_dict(result.arch.by_module(read(index)))
    for name, tensor in read(None).items():
        role, kind = name.split(".")
        module = model.get_submodule(result.arch.family.outer[role])
        setattr(module, kind, torch.nn.Parameter(tensor, requires_grad=False))
    logits = model(tokens).logits
    assert relative_error(logits, simulated_logits(result, tokens)) < 1e-5
    assert 0 < relative_error(logits, exact) < (0.3 if 4 in case else 0.03)


def test_w4_has_a_scale_per_channel_and_is_smoothed(tiny, data, tmp_path):
    model, flags = tiny("falcon-rw"), ("--export", "mediapipe-bins:w4", "--alpha", 0.5)
    output = distquant("quantize", model, "--out", tmp_path, *flags, *data)
    assert "won't combine" in output.out and "width 64, not 2048" in output.out
    folder = tmp_path / "exports/mediapipe-bins-w4"
    distquant("verify", folder)
    entries = {entry.name: entry for entry in mediapipe_bins.contents(folder)}
    assert entries.keys() == {path.name for path in folder.glob("params.*")}
    up = "params.lm.transformer.x_layers_2.ff_layer.ffn_layer1.linear.w"
    assert (entries[up].dtype, entries[up].size) == ("packed int4", 256 * 64 // 2)
    assert entries[f"{up}_quantized_scale"].shape == (256,)
    assert entries["params.lm.token_embedding.w"].dtype == "int8"
    smoothed = stored_result(tmp_path).block(0).norms["attn_norm.weight"]
    assert not torch.equal(smoothed, models.load(model).transformer.h[0].input_layernorm.weight)


def test_zero_points_on_the_cpu_come_with_a_warning(tiny, tmp_path):
    flags = ("--out", tmp_path, "--export", "mediapipe-bins", "--asymmetric")
    assert "reads no zero points" in distquant("quantize", tiny("falcon-rw"), *flags).out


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
        ("falcon-rw", {"alibi": False}, (), "`alibi`"),
        ("falcon-rw", {"bias": False}, (), "`bias`"),
        ("falcon-rw", {"multi_query": True}, (), "`multi_query`"),
        ("falcon-rw", {"activation": "relu"}, (), "`activation`"),
        ("falcon-rw", {"layer_norm_epsilon": 1e-3}, (), "`layer_norm_epsilon`"),
        ("falcon-rw", {}, ("--recipe", "int8"), "Use w8 or w4"),
        ("falcon-rw", {}, ("--kv-cache", "int8"), "Leave out --kv-cache"),
        ("falcon-rw", {}, ("--asymmetric", "--embedding-bits", 4), "--backend gpu"),
        ("falcon-rw", {}, ("--asymmetric", "--recipe", "w4"), "--backend gpu"),
        ("falcon-rw", {}, ("--keep-float", "dense"), "In place of --keep-float"),
    ],
)
def test_what_the_files_cannot_hold_is_refused(name, overrides, flags, message, tiny, tmp_path):
    target = ("--out", tmp_path, "--export", "mediapipe-bins")
    assert message in refusal("quantize", tiny(name, **overrides), *target, *flags)
