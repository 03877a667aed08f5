"""The mediapipe-bins target, against Google's converter."""

import json
import os
import subprocess
from pathlib import Path
from typing import NamedTuple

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


class Case(NamedTuple):
    """One setting of the target's options."""

    backend: str
    asymmetric: bool
    attention_bits: int
    feed_forward_bits: int
    embedding_bits: int

    def __str__(self):
        return "-".join(map(str, self))

    def our_flags(self):
        flags = ["--backend", self.backend, "--attention-bits", self.attention_bits]
        flags += ["--feed-forward-bits", self.feed_forward_bits]
        flags += ["--embedding-bits", self.embedding_bits]
        if self.asymmetric:
            flags.append("--asymmetric")
        return flags

    def googles_options(self):
        return {
            "backend": self.backend,
            "is_symmetric": not self.asymmetric,
            "attention_quant_bits": self.attention_bits,
            "feedforward_quant_bits": self.feed_forward_bits,
            "embedding_quant_bits": self.embedding_bits,
        }


CASES = [
    Case("cpu", False, 8, 4, 8),
    Case("cpu", False, 4, 8, 4),
    Case("gpu", True, 8, 8, 8),
    Case("gpu", False, 8, 4, 8),
    Case("gpu", False, 4, 8, 4),
    Case("gpu", True, 8, 4, 8),
    Case("gpu", True, 4, 8, 4),
]
GEMMA_CASES = [CASES[0], CASES[4], CASES[5]]
# These are the published model's settings, which MediaPipe has built in.
GEMMA2 = {
    "query_pre_attn_scalar": 256,
    "attn_logit_softcapping": 50.0,
    "final_logit_softcapping": 30.0,
}
SETTINGS = {"falcon-rw": {}, "gemma": {}, "gemma2": GEMMA2}


def export(model, run, case, rounding_flags=("--rounding", "nearest")):
    """Export a case. Unless told otherwise, round to nearest as Google's converter does."""
    flags = ("--export", "mediapipe-bins", *case.our_flags(), *rounding_flags)
    with any_size_combines():
        distquant("quantize", model, "--out", run, *flags)
    (folder,) = (run / "exports").iterdir()
    return folder


def save_wide_falcon(folder, pytorch_file):
    """Save one Falcon block, of the only width and head size that Google's converter takes."""
    sizes = {"hidden_size": 2048, "num_attention_heads": 32, "ffn_hidden_size": 96}
    model = models.random_model("falcon-rw", num_hidden_layers=1, **sizes).bfloat16()
    # These rows are edge cases for a scale: all zero, constant, and all positive.
    up = model.transformer.h[0].mlp.dense_h_to_4h.weight
    up[0] = 0
    up[1] = 0.25
    up[2] = up[2].abs() + 1
    model.save_pretrained(folder)
    models.tokenizer().save_pretrained(folder)
    torch.save(model.state_dict(), pytorch_file)


def run_googles_converter(requests):
    """Convert each output folder's checkpoint, format, model name and options."""
    script = ROOT / "tests/support/oracles/mediapipe_converter.py"
    site_with_torch = Path(torch.__file__).parents[1]
    command = [python_of("mediapipe-converter"), script, site_with_torch, json.dumps(requests)]
    env = os.environ | {"JAX_PLATFORMS": "cpu"}  # Otherwise jax looks for a cloud TPU.
    subprocess.run(command, check=True, env=env)


@pytest.mark.slow
def test_files_equal_googles_byte_for_byte(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(result_module, "CHUNK_VALUES", 2048 * 100)  # A table takes several chunks.
    falcon = tmp_path / "model"
    save_wide_falcon(falcon, tmp_path / "google.bin")
    googles_inputs = {falcon: (str(tmp_path / "google.bin"), "pytorch", "FALCON_RW_1B")}
    jobs = [(falcon, case) for case in CASES]
    for name, googles_name in (("gemma", "GEMMA_2B"), ("gemma2", "GEMMA2_2B")):
        gemma = tiny(name, dtype=torch.bfloat16, **SETTINGS[name])
        googles_inputs[gemma] = (str(gemma), "safetensors", googles_name)
        jobs += [(gemma, case) for case in GEMMA_CASES]

    requests = {}
    for number, (model, case) in enumerate(jobs):
        output_folder = str(tmp_path / f"google{number}")
        requests[output_folder] = (*googles_inputs[model], case.googles_options())
    run_googles_converter(requests)

    for number, (model, case) in enumerate(jobs):
        ours = digests(export(model, tmp_path / f"run{number}", case))
        ours = {name: sha for name, sha in ours.items() if name.startswith(("params", "layer_"))}
        assert ours == digests(tmp_path / f"google{number}"), (googles_inputs[model], case)


@pytest.mark.parametrize(
    ("name", "case"),
    [*(("falcon-rw", case) for case in CASES), ("gemma", CASES[1]), ("gemma2", CASES[5])],
    ids=str,
)
@pytest.mark.slow
def test_eval_scores_what_is_written(name, case, tiny, data, tmp_path):
    source = tiny(name, **SETTINGS[name])
    # With text and no --rounding, the 4-bit layers get the default method.
    folder = export(source, tmp_path, case, rounding_flags=data)
    distquant("verify", folder)
    model = models.load(source)
    tokens = models.some_tokens()
    exact = model(tokens).logits

    # Load the exported files into transformers' model.
    result = stored_result(tmp_path)
    read = mediapipe_bins.read_back(folder, result.shapes(), LayoutOptions(backend=case.backend))
    for index, block in enumerate(model.get_submodule(result.arch.family.blocks)):
        block.load_state_dict(result.arch.block(index).by_module(dict(read(index))))
    for key, tensor in read(None):
        role, kind = key.split(".")
        module = model.get_submodule(result.arch.family.outer[role])
        setattr(module, kind, torch.nn.Parameter(tensor, requires_grad=False))

    logits = model(tokens).logits
    assert relative_error(logits, simulated_logits(result, tokens)) < 1e-5
    has_4_bits = 4 in (case.attention_bits, case.feed_forward_bits, case.embedding_bits)
    assert 0 < relative_error(logits, exact) < (0.35 if has_4_bits else 0.03)


def test_w4_has_a_scale_per_channel_and_is_smoothed(tiny, data, tmp_path):
    model = tiny("falcon-rw")
    flags = ("--export", "mediapipe-bins:w4", "--alpha", 0.5)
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


@pytest.mark.parametrize(("name", "googles_name"), [("gemma", "GEMMA_7B"), ("gemma2", "GEMMA2_2B")])
def test_published_gemmas_get_their_combining_call(name, googles_name, tmp_path):
    """transformers' default configs are those of Gemma 7B and Gemma 2 2B."""
    AutoConfig.for_model(name).save_pretrained(tmp_path)
    source = open_source(locate(str(tmp_path)), weights=False)
    plan = mediapipe_bins.resolve(recipe_plan("w8"), source, LayoutOptions())
    text = "\n".join(mediapipe_bins.next_steps(Result(source, plan), LayoutOptions(), tmp_path))
    assert f"'{googles_name}', 'cpu'" in text and "tokenizer/tokenizer.model'" in text
    assert "came without" in text
    assert ("4096 or less" in text) == (name == "gemma2")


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
    weight_format = WeightFormat(number, per, group_size, asymmetric=True)
    codes, scale, _ = quantize(weight, weight_format)
    groups = codes.view(*scale.shape, -1)
    assert (groups.amin(2) == -limit).all() and (groups.amax(2) == limit - 1).all()
    errors = (round_weight(weight, weight_format) - weight).view(groups.shape).abs().amax(2)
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
