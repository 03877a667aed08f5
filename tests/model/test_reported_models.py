"""Faults in loading, smoothing and calibration that users have met in other quantizers."""

import json
import shutil

import models
import pytest
import torch
from helpers import (
    digests,
    distquant,
    read_statistics,
    refusal,
    relative_error,
    simulated_logits,
    small_groups,
    stored_result,
)
from models import edit_config, edit_tensors
from safetensors.torch import load_file, save_file

from distquant.engine import memory

SMOOTH_ONLY = ("--recipe", "float", "--smooth", "all", "--alpha", 0.5)


@pytest.fixture
def model(tiny, tmp_path):
    """A copy that a test may change."""
    return shutil.copytree(tiny(), tmp_path / "model")


def quantize(model, run, *flags):
    """Quantize a model. Return its hf export's folder, that export's tensors, and the summary."""
    summary = distquant("quantize", model, "--out", run, *flags).out
    (folder,) = run.glob("exports/hf-*")
    return folder, load_file(folder / "model.safetensors"), summary


def logit_error(folder, reference):
    tokens = models.some_tokens()
    return relative_error(models.load(folder)(tokens).logits, models.load(reference)(tokens).logits)


def assert_sound_scales(tensors):
    scales = [tensor.float() for name, tensor in tensors.items() if name.endswith("_scale")]
    assert scales
    assert all(scale.isfinite().all() and (scale > 0).all() for scale in scales)


@pytest.mark.parametrize("recipe", ["fp8", "fp8-dynamic"])
@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
def test_an_fp8_source_is_read_by_its_scales(name, recipe, tiny, data, tmp_path):
    source, _, _ = quantize(tiny(name), tmp_path / "a", "--recipe", recipe, *data)
    output = distquant("quantize", source, "--out", tmp_path / "b", "--recipe", "float")
    assert "rounded a second time" in output.err
    folder = tmp_path / "b/exports/hf-float"
    assert "quantization_config" not in json.loads((folder / "config.json").read_text())
    reference = models.load(source, ignored=("experts.", "input_scale"))
    reference(models.some_tokens())  # compressed-tensors decompresses on the first call
    for key, weight in models.load(folder).state_dict().items():
        torch.testing.assert_close(weight, reference.state_dict()[key])


def test_fp8_in_tiles_is_read_as_transformers_reads_it(model, data, tmp_path):
    def to_tiles(tensors):
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            tiles = tensors[name].unflatten(1, (-1, 32)).unflatten(0, (-1, 16))
            scale = tiles.abs().amax((1, 3), keepdim=True) / 448
            tensors[name] = (tiles / scale).to(torch.float8_e4m3fn).view_as(tensors[name])
            tensors[name + "_scale_inv"] = scale[:, 0, :, 0].contiguous()

    edit_tensors(model, to_tiles)
    labels = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [16, 32]}
    edit_config(model, quantization_config=labels)
    folder, _, _ = quantize(model, tmp_path / "a", *SMOOTH_ONLY, *data)
    assert logit_error(folder, model) < 1e-5
    edit_config(model, quantization_config=labels | {"weight_block_size": [128, 128]})
    assert "fits no layout" in refusal("quantize", model, "--out", tmp_path / "b", *data)


def test_an_integer_source_is_read(tiny, data, tmp_path):
    source, _, _ = quantize(tiny(), tmp_path / "c", "--recipe", "w8")
    folder, _, _ = quantize(source, tmp_path / "d", *SMOOTH_ONLY, *data)
    assert logit_error(folder, source) < 1e-5


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("kind", ["safetensors", "bin", "old bin"])
@pytest.mark.slow
def test_every_kind_of_weight_file_gives_the_same_export(kind, shards, tiny, model, data, tmp_path):
    tensors = {n: t.clone() for n, t in load_file(model / "model.safetensors").items()}
    (model / "model.safetensors").unlink()
    weight_file = "model.safetensors" if kind == "safetensors" else "pytorch_model.bin"
    files = {}
    for number, name in enumerate(tensors):
        files[name] = weight_file if shards == 1 else f"{number % shards}-{weight_file}"

    for file in set(files.values()):
        part = {name: tensor for name, tensor in tensors.items() if files[name] == file}
        if kind == "safetensors":
            save_file(part, model / file)
        else:
            # Pickles may hold views: transposed, and in the middle of a larger storage.
            part = {n: torch.stack([t.t(), t.t()])[1].t() for n, t in part.items()}
            torch.save(part, model / file, _use_new_zipfile_serialization=kind == "bin")
    if shards > 1:
        (model / f"{weight_file}.index.json").write_text(json.dumps({"weight_map": files}))
    for source, out in ((model, "got"), (tiny(), "want")):
        distquant("quantize", source, "--out", tmp_path / out, "--recipe", "int8", *data)
    assert digests(tmp_path / "got/exports") == digests(tmp_path / "want/exports")


@pytest.mark.parametrize("name", ["llama-biased-tied", "gemma", "gemma3", "opt-350m", "bloom"])
def test_a_tied_head_is_not_written(name, tiny, tmp_path):
    folder, tensors, _ = quantize(tiny(name), tmp_path, "--recipe", "w8")
    assert not any("lm_head" in key for key in tensors)
    loaded = models.load(folder)
    assert loaded.config.tie_word_embeddings
    assert loaded.lm_head.weight is loaded.get_input_embeddings().weight


@pytest.mark.parametrize(
    ("name", "norm"),
    [
        ("gemma", "post_attention"),
        ("gemma2", "pre_feedforward"),
        ("gemma3_text", "pre_feedforward"),
    ],
)
def test_gemmas_norms_are_divided_with_their_one(name, norm, tiny, data, tmp_path):
    _, after, _ = quantize(tiny(name), tmp_path, *SMOOTH_ONLY, *data)
    before = load_file(tiny(name) / "model.safetensors")
    block = "model.layers.1."
    gate = block + "mlp.gate_proj.weight"
    fed_by = f"{block}{norm}_layernorm.weight"
    scales = after[gate].norm(dim=0) / before[gate].norm(dim=0)
    assert scales.max() > 2 * scales.min()
    torch.testing.assert_close(after[fed_by], (1 + before[fed_by]) / scales - 1)
    changed = {n for n in before if block in n and "norm" in n and not before[n].equal(after[n])}
    assert changed == {block + "input_layernorm.weight", fed_by}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("opt-350m", {}),
        ("opt", {"layer_norm_elementwise_affine": False}),
        ("bloom", {"apply_residual_connection_post_layernorm": True}),
    ],
)
def test_a_norm_that_cannot_take_a_scale_is_left_alone(name, settings, tiny, data, tmp_path):
    source = tiny(name, **settings)
    folder, after, summary = quantize(source, tmp_path, *SMOOTH_ONLY, *data)
    assert "Not smoothed: attn_in (nothing to fold a scale into), mlp_in" in summary
    before = load_file(source / "model.safetensors")
    assert all(before[key].equal(after[key]) for key in before if "norm" in key)
    assert 0 < logit_error(folder, source) < 1e-5


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(
    ("name", "recipe", "alpha"),
    [
        ("llama", "int8-static", "auto"),
        ("llama", "int8-static", 0.5),
        ("llama", "int8", 1),
        ("llama", "w4", "auto"),
        ("gemma", "int8-static", 0.5),
        ("gemma", "fp8", "auto"),
    ],
)
@pytest.mark.slow
def test_dead_channels_give_finite_positive_scales(
    name, recipe, alpha, dtype, tiny, data, tmp_path
):
    source = shutil.copytree(tiny(name, dtype=dtype), tmp_path / "model")
    dead = -1.0 if name == "gemma" else 0.0  # Gemma's norms add 1 to their weights.

    def deaden(tensors):
        block = {n.removeprefix("model.layers.1."): t for n, t in tensors.items()}
        block["input_layernorm.weight"][5] = dead
        block["mlp.up_proj.weight"][7] = 0
        block["mlp.down_proj.weight"][:, 9] = 0
        block["self_attn.v_proj.weight"][:] = 0

    edit_tensors(source, deaden)
    flags = ("--recipe", recipe, "--alpha", alpha, "--kv-cache", "fp8", *small_groups(recipe))
    if recipe == "w4":  # Its scales would otherwise have signs.
        flags += ("--scales", "positive")
    folder, tensors, _ = quantize(source, tmp_path / "run", *flags, *data)
    assert_sound_scales(tensors)
    weights = stored_result(tmp_path / "run").block(1).floats()
    if recipe != "w4":  # Its default rounding moves every weight, to make up for others' errors.
        assert not weights["up.weight"][7].any()
        assert not weights["down.weight"][:, 9].any()
    assert tensors["model.layers.1.input_layernorm.weight"][5] == dead
    assert logit_error(folder, source) < (0.2 if "int8" in recipe else 0.35)


@pytest.mark.parametrize("spared", [(), ("--keep-float", "1.*experts*")])
def test_the_router_and_every_expert_make_up_for_the_norm(spared, tiny, data, tmp_path):
    flags = ("--recipe", "w8", "--smooth", "norms", "--alpha", 0.5, *spared)
    distquant("quantize", tiny("mixtral"), "--out", tmp_path, *flags, *data)
    result = stored_result(tmp_path)
    fed_by_the_norm = ["router"]
    for expert in range(4):
        fed_by_the_norm += [f"expert{expert}_gate", f"expert{expert}_up"]

    for index in range(3):
        before = result.arch.block(index).unstacked(result.source.block(index))
        after = result.block(index).floats()
        scales = before["mlp_norm.weight"] / after["mlp_norm.weight"]
        is_smoothed = scales.max() > 2 * scales.min()
        assert is_smoothed == (index != 1 or not spared)
        for role in fed_by_the_norm:
            assert relative_error(after[f"{role}.weight"], before[f"{role}.weight"] * scales) < 0.01


@pytest.mark.parametrize(
    "flags",
    [
        ("fp8",),
        ("nvfp4",),
        ("w4", "--group-size", 32, "--scales", "positive"),
        ("int8", "--rounding", "gptq"),
    ],
    ids=lambda flags: flags[0],
)
@pytest.mark.slow
@pytest.mark.usefixtures("any_text")
def test_an_expert_that_no_token_reaches_gets_a_fallback(flags, tiny, data, tmp_path):
    source = shutil.copytree(tiny("qwen3_moe", num_experts=12), tmp_path / "model")
    silent = "model.layers.1.mlp.experts.3.up_proj.weight"  # This zeroes its inner values.
    edit_tensors(source, lambda tensors: tensors | {silent: 0 * tensors[silent]})
    run = tmp_path / "run"
    few = ("--samples", 1, "--seq-len", 4)
    _, tensors, summary = quantize(source, run, "--recipe", *flags, *data, *few)
    assert_sound_scales(tensors)

    seen_tokens = torch.tensor([models.tokenizer()(models.TEXTS[0])["input_ids"][:4]])
    routing = models.load(source)(seen_tokens, output_router_logits=True).router_logits
    chosen = routing[0].topk(2).indices.flatten().tolist()
    idle = [expert for expert in range(12) if expert not in chosen]
    named = f"block 0: {', '.join(map(str, idle))}"
    distquant("report", run)
    assert named in summary
    assert named in (run / "report.html").read_text()
    assert read_statistics(run, 0).sites[f"expert{idle[0]}_out"].absmax.all()
    tokens = models.some_tokens()
    exact = models.load(source)(tokens).logits
    assert relative_error(simulated_logits(stored_result(run), tokens), exact) < 0.5


def test_smoothing_survives_offloading(model, data, tmp_path, monkeypatch):
    """Weights are always read from disk; here the hidden states and statistics are too."""
    before = digests(model)
    flags = ("--recipe", "int8", *data)
    resident, smoothed, _ = quantize(model, tmp_path / "a", *flags)
    monkeypatch.setattr(memory.Needs, "home", lambda *_: "disk")
    _, plain, _ = quantize(model, tmp_path / "b", *flags, "--smooth", "none", "--kv-cache", "fp8")
    others = ("--smooth", "all", "--kv-cache", "none")
    distquant("export", tmp_path / "b", *others, "--out", tmp_path / "offloaded")
    assert digests(tmp_path / "offloaded") == digests(resident)
    assert digests(model) == before
    for name in ("input_layernorm.weight", "mlp.up_proj.weight_scale", "mlp.down_proj.weight"):
        assert not smoothed[f"model.layers.1.{name}"].equal(plain[f"model.layers.1.{name}"])


def test_in_a_fused_qkv_only_the_v_rows_take_the_outputs_scales(tiny, data, tmp_path):
    _, after, _ = quantize(tiny("phi3"), tmp_path, *SMOOTH_ONLY, *data)
    before = load_file(tiny("phi3") / "model.safetensors")
    norm, qkv, out = (
        after[f"model.layers.1.{name}.weight"] / before[f"model.layers.1.{name}.weight"]
        for name in ("input_layernorm", "self_attn.qkv_proj", "self_attn.o_proj")
    )
    by_row = (qkv * norm).mean(1)
    by_head = out.mean(0).view(2, 4, 8)
    torch.testing.assert_close(by_row[:80], torch.ones(80))
    torch.testing.assert_close(by_head, (1 / by_row[80:]).view(2, 1, 8).expand(2, 4, 8))
    assert by_head.max() > 1.2 * by_head.min()


def test_activations_past_float16_run_in_the_checkpoints_own_type(tiny, data, tmp_path):
    source = shutil.copytree(tiny(dtype=torch.bfloat16), tmp_path / "model")
    names = [f"model.layers.1.mlp.{role}_proj.weight" for role in ("gate", "up")]
    edit_tensors(source, lambda tensors: tensors | {name: tensors[name] * 3000 for name in names})
    _, tensors, _ = quantize(source, tmp_path / "a", *data)
    assert_sound_scales(tensors)
    assert tensors["model.norm.weight"].dtype == torch.bfloat16
    peak = read_statistics(tmp_path / "a", 1).sites["mlp_out"].absmax
    assert peak.dtype == torch.float32
    assert peak.max() > 65_504

    run = tmp_path / "b"
    message = distquant("quantize", source, "--out", run, "--dtype", "float16", *data, status=2).err
    assert "Block 1 has a non-finite activation at mlp_out" in message
    assert "--dtype bfloat16" in message
    assert not (run / "exports").exists()


def test_kv_scales_are_never_written_unobserved(tiny, data, tmp_path):
    """`test_kv_scales_are_the_smoothed_models_own_ranges` checks their values."""
    flags = ("--recipe", "fp8-dynamic", "--kv-cache", "fp8")  # the recipe alone reads no text
    _, tensors, _ = quantize(tiny(), tmp_path / "a", *flags, *data)
    scales = [tensor for name, tensor in tensors.items() if name.endswith(("k_scale", "v_scale"))]
    assert len(set(map(float, scales))) == 6
    assert min(scales) > 0

    maxima = ("--act-scales", tmp_path / "a/calibration/act_scales.pt")
    assert "--kv-cache" in refusal("quantize", tiny(), "--out", tmp_path / "b", *flags, *maxima)
    quantize(tiny(), tmp_path / "c", "--recipe", "fp8-dynamic")
    assert "statistics" in refusal("export", tmp_path / "c", "--to", "hf", "--kv-cache", "fp8")
