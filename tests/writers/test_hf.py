"""The hf export's files, labels and advice."""

import json
import sys
from types import ModuleType

import models
import pytest
import torch
from compressed_tensors.compressors import pack_to_int32
from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
from helpers import (
    digests,
    distquant,
    refusal,
    relative_error,
    simulated_logits,
    small_groups,
    stored_result,
)
from safetensors.torch import load_file
from transformers import AutoTokenizer, DynamicCache

from distquant.config import TARGETS
from distquant.model.formats.packing import pack_words, unpack_words
from distquant.quant import plan
from distquant.quant.formats import LayerFormat, WeightFormat
from distquant.writers import Writer, hf
from distquant.writers.findings import HOPPER, Gpus, SchemeEntry
from distquant.writers.hf import weights
from distquant.writers.hf.schemes import SCHEMES

TENSORRT_NAMES = {
    "fp8": "FP8",
    "fp8-dynamic": "FP8_PER_CHANNEL_PER_TOKEN",
    "int8": "W8A8_SQ_PER_CHANNEL_PER_TOKEN_PLUGIN",
    "int8-static": "W8A8_SQ_PER_CHANNEL",
}


def export(model, out, recipe, *flags):
    """Quantize a model into the run folder `out`, and return its export and the summary."""
    output = distquant("quantize", model, "--out", out, "--recipe", recipe, *flags)
    return out / f"exports/hf-{recipe}", output.out


def read(folder, name):
    return json.loads((folder / name).read_text())


def tensors_in(folder):
    return load_file(folder / "model.safetensors")


def parsed_labels(folder):
    """Return an export's labels, as compressed-tensors itself parses them."""
    return QuantizationConfig.model_validate(read(folder, "config.json")["quantization_config"])


def test_fp8_scales_are_maxima_over_448_and_shared_by_fused_groups(tiny, data, tmp_path):
    folder, _ = export(tiny(), tmp_path, "fp8", *data)
    got = tensors_in(folder)
    source = tensors_in(tiny())
    maxima = torch.load(tmp_path / "calibration/act_scales.pt")
    groups = [
        [f"self_attn.{r}_proj" for r in "qkv"],
        ["mlp.gate_proj", "mlp.up_proj"],
        ["mlp.down_proj"],
    ]
    for group in groups:
        names = [f"model.layers.1.{module}" for module in group]
        scale = max(source[f"{name}.weight"].abs().max() for name in names).reshape(1) / 448
        for name in names:
            assert torch.equal(got[f"{name}.weight_scale"], scale)
            assert torch.equal(got[f"{name}.input_scale"], maxima[name].max().reshape(1) / 448)
            codes = (source[f"{name}.weight"] / scale).to(torch.float8_e4m3fn)
            assert torch.equal(got[f"{name}.weight"].float(), codes.float())
    assert read(folder, "hf_quant_config.json")["quantization"] == {
        "quant_algo": "FP8",
        "kv_cache_quant_algo": None,
        "exclude_modules": ["lm_head"],
    }


@pytest.mark.parametrize(
    ("recipe", "storage", "weight", "inputs"),
    [
        ("fp8", "float-quantized", ("float", "tensor"), ("float", "tensor", False)),
        ("fp8-dynamic", "float-quantized", ("float", "channel"), ("float", "token", True)),
        ("int8", "int-quantized", ("int", "channel"), ("int", "token", True)),
        ("int8-static", "int-quantized", ("int", "channel"), ("int", "tensor", False)),
        ("w8", "pack-quantized", ("int", "channel"), None),
    ],
)
def test_labels_as_compressed_tensors_reads_them(
    recipe, storage, weight, inputs, tiny, data, tmp_path
):
    folder, _ = export(tiny(), tmp_path, recipe, *data)
    labels = parsed_labels(folder)
    (scheme,) = labels.config_groups.values()
    assert (labels.format, labels.ignore) == (storage, ["lm_head"])
    assert (scheme.weights.type, scheme.weights.strategy) == weight
    activations = scheme.input_activations
    if inputs is None:
        assert activations is None
    else:
        assert (activations.type, activations.strategy, activations.dynamic) == inputs

    # TensorRT-LLM takes the labels above for FP8 whatever their type, unless this file objects.
    if recipe == "w8":
        assert not (folder / "hf_quant_config.json").exists()
    else:
        algorithm = read(folder, "hf_quant_config.json")["quantization"]["quant_algo"]
        assert algorithm == TENSORRT_NAMES[recipe]


def assert_simulated(model, run, folder, share):
    """Assert that transformers differs from `eval` by under `share` of the quantization error."""
    tokens = models.some_tokens()
    simulated = simulated_logits(stored_result(run), tokens)
    exact = models.load(model)(tokens).logits
    got = models.load_in_float32(folder)(tokens).logits
    error = relative_error(simulated, exact)
    assert relative_error(got, simulated) < share * error
    assert relative_error(got, exact) == pytest.approx(error, rel=0.2)


@pytest.mark.parametrize("recipe", ["nvfp4-weights", "mxfp4", "nvfp4", "mxfp4-weights"])
@pytest.mark.parametrize("name", ["llama", "phi3"])
def test_transformers_runs_fp4(name, recipe, tiny, data, tmp_path):
    folder, _ = export(tiny(name), tmp_path, recipe, *data)
    # bfloat16 holds MXFP4's values, but moves NVFP4's a little, which then flips inputs' codes.
    share = {"nvfp4": 1, "nvfp4-weights": 0.05}.get(recipe, 1e-3)
    assert_simulated(tiny(name), tmp_path, folder, share)

    weight = stored_result(tmp_path).block(0).weights["q"]
    assert 2 * weight.stored.nbytes == weight.floats().numel(), "the run holds packed codes too"


@pytest.mark.parametrize("name", ["llama", "phi3"])
def test_transformers_runs_block_fp8(name, tiny, tmp_path):
    model = tiny(name, **models.TILED)
    folder, _ = export(model, tmp_path, "fp8-block")  # It needs no calibration text.
    assert_simulated(model, tmp_path, folder, 0.5)


@pytest.mark.parametrize(
    ("recipe", "preset"),
    {
        "nvfp4": "NVFP4",
        "nvfp4-weights": "NVFP4A16",
        "mxfp4": "MXFP4",
        "mxfp4-weights": "MXFP4A16",
        "fp8-block": "FP8_BLOCK",
        "mxfp8": "MXFP8",
        "w4a8": "W4AFP8",
    }.items(),
)
def test_labels_equal_compressed_tensors_presets(recipe, preset, tiny, data, tmp_path):
    folder, _ = export(tiny(**models.TILED), tmp_path, recipe, *data, "--rounding", "nearest")
    labels = parsed_labels(folder)
    ours = labels.config_groups["group_0"]
    theirs = preset_name_to_scheme(preset, ["Linear"])
    unread = {"observer", "zp_dtype"}
    ignored = {"weights": unread, "input_activations": unread, "format": True}
    assert ours.model_dump(exclude=ignored) == theirs.model_dump(exclude=ignored)
    assert not (folder / "hf_quant_config.json").exists()


def test_fused_layers_share_global_scales_that_leave_room(tiny, data, tmp_path):
    folder, _ = export(tiny("mixtral"), tmp_path, "nvfp4", *data, "--smooth", "none")
    got = tensors_in(folder)
    source = tensors_in(tiny("mixtral"))
    maxima = torch.load(tmp_path / "calibration/act_scales.pt")
    groups = [[f"self_attn.{role}_proj" for role in "qkv"]]
    for expert in range(4):
        groups.append([f"block_sparse_moe.experts.{expert}.{layer}" for layer in ("w1", "w3")])
    for group in groups:
        names = [f"model.layers.1.{module}" for module in group]
        peak = max(source[f"{name}.weight"].abs().max() for name in names)
        for name in names:
            assert float(got[f"{name}.weight_global_scale"] * peak) == pytest.approx(6 * 256)
            assert float(got[f"{name}.input_global_scale"] * maxima[name].max()) < 6 * 448 / 1.04


@pytest.mark.parametrize(
    ("recipe", "works"), [("mxfp4-weights", True), ("nvfp4-weights", False), ("fp8-block", False)]
)
def test_transformers_gets_a_command_only_for_experts_that_it_reads(
    recipe, works, tiny, data, tmp_path
):
    model = tiny("mixtral", **models.TILED)
    folder, summary = export(model, tmp_path, recipe, *data, "--rounding", "nearest")
    assert ("from_pretrained" in summary) == works
    try:
        got = models.load_in_float32(folder)(models.some_tokens()).logits
    except RuntimeError:
        assert recipe == "fp8-block"
    else:
        simulated = simulated_logits(stored_result(tmp_path), models.some_tokens())
        assert (relative_error(got, simulated) < 1e-4) == works


@pytest.mark.parametrize(
    ("name", "number", "largest"),
    [
        (name, number, largest)
        for number, largest in (("fp8", 448), ("int8", 127))
        for name in ("llama", "qwen3", "gptj", "falcon-40b", "gemma2", "opt")
        if (name, number) != ("falcon-40b", "int8")  # Nothing loads that export.
    ],
)
def test_kv_scales_are_the_smoothed_models_own_ranges(name, number, largest, tiny, data, tmp_path):
    flags = (*data, "--smooth", "all", "--alpha", "0.5")
    plain, _ = export(tiny(name), tmp_path / "plain", "float", *flags)
    folder, _ = export(tiny(name), tmp_path / "kv", "float", *flags, "--kv-cache", number)
    model = models.load(plain)
    tokenizer = AutoTokenizer.from_pretrained(plain)
    caches = [DynamicCache() for _ in range(12)]
    for text, cache in zip(models.TEXTS, caches, strict=False):
        model(torch.tensor([tokenizer(text)["input_ids"][:64]]), cache=cache)

    result = stored_result(tmp_path / "kv")
    tensors = tensors_in(folder)
    for scale, kind in (("k_scale", "keys"), ("v_scale", "values")):
        peak = max(getattr(cache.layers[2], kind).abs().max() for cache in caches)
        key = f"{result.arch.family.blocks}.2.{result.arch.family.attention}.{scale}"
        torch.testing.assert_close(tensors[key], peak.reshape(1) / largest, rtol=1e-4, atol=0)

    if name == "falcon-40b":  # transformers ignores its KV scales, as the summary says.
        return
    tokens = models.some_tokens()
    simulated = simulated_logits(result, tokens)
    exact = model(tokens).logits
    loaded = models.load(folder)(tokens).logits
    assert relative_error(loaded, simulated) < 0.3 * relative_error(simulated, exact)


def test_rope_is_written_for_old_and_new_loaders(tiny, tmp_path):
    scaling = {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 32,
    }
    model = models.save_model(
        "llama", tmp_path / "m", rope_parameters=scaling | {"rope_theta": 5e5}
    )
    folder, _ = export(model, tmp_path / "run", "float")
    config = read(folder, "config.json")
    assert (config["rope_theta"], config["rope_scaling"]) == (5e5, scaling)
    tokens = models.some_tokens()
    assert torch.equal(models.load(folder)(tokens).logits, models.load(model)(tokens).logits)


def test_only_a_smoothed_site_has_its_static_range_forecast(tiny, data, tmp_path):
    folder, _ = export(tiny(), tmp_path, "int8-static", "--smooth", "norms", *data)
    got = tensors_in(folder)
    maxima = torch.load(tmp_path / "calibration/act_scales.pt")
    for name in ("model.layers.0.mlp.down_proj", "model.layers.2.self_attn.o_proj"):
        assert got[f"{name}.input_scale"].item() == pytest.approx(1.25 * maxima[name].max() / 127)


def test_a_tied_head_is_left_out_and_the_tokenizer_is_unchanged(tiny, tmp_path):
    model = tiny("llama-biased-tied")
    folder, _ = export(model, tmp_path, "w8")
    assert "lm_head.weight" not in tensors_in(folder)
    assert read(folder, "config.json")["tie_word_embeddings"] is True
    for name in ("tokenizer.json", "generation_config.json"):
        assert digests(folder)[name] == digests(model)[name]


def test_shards_load_like_one_file(tiny, tmp_path, monkeypatch):
    whole, _ = export(tiny(), tmp_path / "whole", "fp8-dynamic")
    monkeypatch.setattr(weights, "SHARD_BYTES", 100_000)
    sharded, _ = export(tiny(), tmp_path / "sharded", "fp8-dynamic")
    assert len(list(sharded.glob("model-*-of-00003.safetensors"))) == 3
    tokens = models.some_tokens()
    assert torch.equal(models.load(sharded)(tokens).logits, models.load(whole)(tokens).logits)


def test_packing_takes_a_width_that_four_does_not_divide(tiny, tmp_path):
    folder, _ = export(tiny(intermediate_size=70), tmp_path, "w8")
    tokens = models.some_tokens()
    simulated = simulated_logits(stored_result(tmp_path), tokens)
    assert relative_error(models.load(folder)(tokens).logits, simulated) < 1e-5


def check_logits(folder, result, model):
    """Assert that transformers gives `eval`'s logits from a quantized export, which verifies."""
    tokens = models.some_tokens(6 * 24).view(6, 24)
    simulated = simulated_logits(result, tokens)
    got = models.load(folder)(tokens).logits
    # A code that flips on a tie disturbs one sequence, but a fault in the files disturbs all.
    assert min(map(relative_error, got, simulated)) < 2e-5
    assert relative_error(simulated, models.load(model)(tokens).logits) > 1e-3
    distquant("verify", folder)


@pytest.mark.parametrize(
    ("name", "recipe", "patterns", "spared"),
    [
        ("llama", "int8-static", ["1.mlp.down_proj"], ["1.mlp.down_proj"]),
        ("qwen3", "fp8", ["0.self_attn.k_proj"], [f"0.self_attn.{r}_proj" for r in "qkv"]),
        ("llama-biased-tied", "w4", ["2.mlp.up_proj"], ["2.mlp.gate_proj", "2.mlp.up_proj"]),
        (
            "gptj",
            "fp8-dynamic",
            ["1.mlp.fc_in", "2.*.out_proj"],
            ["1.mlp.fc_in", "2.attn.out_proj"],
        ),
        ("falcon-40b", "w8", ["1.*.query_key_value"], ["1.self_attention.query_key_value"]),
        ("phi3", "fp8", ["0.mlp.gate_up_proj"], ["0.mlp.gate_up_proj"]),
    ],
)
def test_float_layers_are_named_and_run(name, recipe, patterns, spared, tiny, data, tmp_path):
    flags = [f"--keep-float={pattern}" for pattern in patterns]
    folder, _ = export(tiny(name), tmp_path, recipe, *data, *flags, *small_groups(recipe))
    result = stored_result(tmp_path)
    modules = ["lm_head", *(f"{result.arch.family.blocks}.{module}" for module in spared)]
    assert read(folder, "config.json")["quantization_config"]["ignore"] == modules
    if recipe == "fp8":
        assert read(folder, "hf_quant_config.json")["quantization"]["exclude_modules"] == modules
    check_logits(folder, result, tiny(name))


@pytest.mark.parametrize("name", ["llama", "falcon-rw"])
def test_four_bits_are_labelled_and_run(name, tiny, data, tmp_path):
    folder, _ = export(tiny(name), tmp_path, "w4", *data, "--group-size", 32)
    labels = parsed_labels(folder)
    scheme = labels.config_groups["group_0"].weights
    assert (scheme.num_bits, scheme.strategy, scheme.group_size) == (4, "group", 32)
    assert labels.format == ("int-quantized" if "falcon" in name else "pack-quantized")
    check_logits(folder, stored_result(tmp_path), tiny(name))


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
@pytest.mark.parametrize("columns", [17, 34, 64])
def test_every_code_packs_as_in_compressed_tensors(bits, columns):
    codes = (torch.arange(16 * columns) % 2**bits - 2 ** (bits - 1)).to(torch.int8).view(16, -1)
    packed = pack_words(codes, bits)
    assert torch.equal(packed, pack_to_int32(codes, bits))
    assert torch.equal(unpack_words(packed, bits, columns), codes)


def test_float_layers_in_a_vision_model_are_named_for_each_loader(tiny, tmp_path):
    folder, _ = export(tiny("gemma3"), tmp_path, "fp8-dynamic", "--keep-float", "1.mlp.down_proj")
    ignored = read(folder, "config.json")["quantization_config"]["ignore"]
    down = "1.mlp.down_proj"
    assert f"model.language_model.layers.{down}" in ignored
    assert f"language_model.model.layers.{down}" in ignored
    excluded = read(folder, "hf_quant_config.json")["quantization"]["exclude_modules"]
    assert f"model.layers.{down}" in excluded
    tower = [name for name in tensors_in(folder) if "vision_tower" in name]
    assert tower and all(name.startswith("vision_tower.vision_model.") for name in tower)
    check_logits(folder, stored_result(tmp_path), tiny("gemma3"))


def test_experts_are_labelled_and_scaled_as_servers_run_them(tiny, data, tmp_path):
    folder, _ = export(tiny("mixtral"), tmp_path, "fp8", *data, "--keep-float", "1.*.experts.2.w2")
    ignored = read(folder, "config.json")["quantization_config"]["ignore"]
    parts = ("gate", "experts", "experts.0.w1", "experts.3.w2", "experts.0.up_proj")
    assert {f"model.layers.1.block_sparse_moe.{part}" for part in parts} <= set(ignored)
    tensors = tensors_in(folder)
    maxima = torch.load(tmp_path / "calibration/act_scales.pt")
    downs = [f"model.layers.0.block_sparse_moe.experts.{n}.w2" for n in range(4)]
    largest = max(maxima[down].max() for down in downs) / 448
    assert all(tensors[f"{down}.input_scale"] == largest for down in downs)
    distquant("verify", folder)


def test_the_summary_knows_the_servers_group_sizes(tiny, tmp_path):
    no_text = ("--smooth", "none", "--rounding", "nearest")
    _, summary = export(tiny(), tmp_path / "a", "w4", *no_text, "--group-size", 16)
    assert summary.count("no kernel for groups of 16") == 2
    assert "export to `tensorrt-llm`" in summary
    _, summary = export(tiny(), tmp_path / "b", "w4", *no_text, "--group-size", 32)
    assert "vllm serve" in summary and "launch_server" in summary


def test_the_summary_names_servers_and_quotes_the_path(tiny, data, tmp_path):
    folder, summary = export(tiny(), tmp_path / "a b $(c)", "fp8", *data)
    assert f"vllm serve '{folder}'" in summary and f"trtllm-serve '{folder}'" in summary
    _, summary = export(tiny(), tmp_path / "int8", "int8", *data)
    assert "no kernel for int8" in summary and "trtllm-serve" not in summary


def test_quantized_gpt2_is_refused(tiny, data, tmp_path):
    message = refusal("quantize", tiny("gpt2"), "--out", tmp_path / "run", *data)
    assert "Conv1D" in message and "--export tensorrt-llm" in message
    assert not (tmp_path / "run").exists()


def test_a_new_format_needs_only_a_definition_a_recipe_and_a_row(tiny, tmp_path, monkeypatch):
    """These are the three steps of docs/contributing.md, for INT4 with a scale for each row."""
    int4_rows = LayerFormat(WeightFormat("int4", "channel"))
    recipe = plan.Recipe(int4_rows)
    monkeypatch.setitem(plan.BUILT_IN, "w4-rows", recipe)
    monkeypatch.setitem(SCHEMES, int4_rows.scheme, SchemeEntry({"vLLM": Gpus(HOPPER)}))
    # These two tables are derived from `BUILT_IN` on import.
    monkeypatch.setitem(plan.RECIPES, "w4-rows", recipe)
    monkeypatch.setitem(plan.SCHEME_NAMES, int4_rows.scheme, "w4-rows")

    folder, summary = export(tiny(), tmp_path, "w4-rows", "--rounding", "nearest")
    check_logits(folder, stored_result(tmp_path), tiny())
    assert "vllm serve" in summary
    assert "SGLang is not known to load `w4-rows`" in summary
    assert "TensorRT-LLM is not known to load `w4-rows`" in summary


def test_a_new_target_needs_only_a_module_and_a_name(tiny, data, tmp_path, monkeypatch):
    """These are the steps of docs/contributing.md, for a target that borrows `hf`'s functions."""
    module = ModuleType("distquant.writers.new_target")
    module.WRITER = Writer(
        resolve=hf.resolve,
        files=hf.files,
        next_steps=lambda *_: ["Load it in the new consumer."],
        contents=hf.contents,
        read_back=hf.read_back,
    )
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setitem(TARGETS, "new-target", "w8")

    summary = distquant("quantize", tiny(), "--out", tmp_path, "--export", "new-target").out
    assert "Load it in the new consumer." in summary
    folder = tmp_path / "exports/new-target-w8"
    assert "values equal the run's" in distquant("verify", folder).out
    assert json.loads(distquant("eval", tmp_path, *data, "--json").out)["kl"] > 0
