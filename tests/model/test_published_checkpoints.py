"""Checkpoints as their makers publish them, which is often not as `save_pretrained` writes them.

The names, types and shapes are those that transformers' and vLLM's loaders expect of each.
"""

import json
import re
import shutil
from types import SimpleNamespace
from unittest.mock import patch

import models
import pytest
import torch
from helpers import distquant, refusal, relative_error, simulated_logits, stored_result
from safetensors.torch import load_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from distquant.model import runner
from distquant.model.deferred import Deferred, materialize, stored_parts
from distquant.model.formats.hub import locate
from distquant.model.opening import open_source
from distquant.quant import rounder
from tools.tiny_models import tiny_model

BLOCK_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [32, 32]}
DEEPSEEK_V3 = {
    "model_type": "deepseek_v3",
    "dtype": "bfloat16",
    "num_nextn_predict_layers": 1,
    "quantization_config": BLOCK_FP8 | {"weight_block_size": [128, 128]},
}
KIMI_K2 = DEEPSEEK_V3 | {
    "model_type": "kimi_k2",
    "architectures": ["DeepseekV3ForCausalLM"],
    "n_routed_experts": 384,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "vocab_size": 163840,
}
QWEN3_235B = {
    "model_type": "qwen3_moe",
    "dtype": "bfloat16",
    "num_hidden_layers": 94,
    "hidden_size": 4096,
    "moe_intermediate_size": 1536,
    "num_experts": 128,
    "num_attention_heads": 64,
    "num_key_value_heads": 4,
    "head_dim": 128,
}


@pytest.fixture
def copy(tiny, tmp_path):
    """Return a function that gives a copy of a tiny model, which the test may change."""
    return lambda name, **changes: shutil.copytree(tiny(name, **changes), tmp_path / "model")


def open_model_of_run(folder):
    return open_source(locate(str(folder)))


def export(folder, *flags):
    """Quantize a model and verify its export. Return the export, its tensors and the summary."""
    summary = distquant("quantize", folder, "--out", folder.parent / "run", *flags).out
    (written,) = (folder.parent / "run/exports").iterdir()
    distquant("verify", written)
    return written, load_file(written / "model.safetensors"), summary


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def in_block_fp8(tensors, pattern, scale="weight_scale_inv", dtype=torch.float32):
    """Replace the tensors that match `pattern` with random block FP8, in place.

    Return the values that transformers decodes from each.
    """
    decoded = {}
    for name in [name for name in tensors if re.search(pattern, name)]:
        *experts, rows, columns = tensors[name].shape
        scales = (2.0 ** torch.randint(-11, -8, (*experts, rows // 32, columns // 32))).to(dtype)
        tensors[name] = (torch.randn_like(tensors[name].float()) * 30).to(torch.float8_e4m3fn)
        scale_name = f"{name}_scale_inv" if experts else re.sub("weight$", scale, name)
        tensors[scale_name] = scales
        decoded[name] = Fp8Dequantize(None)._dequantize_one(tensors[name], scales, torch.float32)
    return decoded


def test_deepseek_in_block_fp8_with_a_block_that_predicts_further_tokens(copy, data):
    folder = copy("deepseek_v3", dtype=torch.bfloat16, n_routed_experts=8)
    decoded = {}

    def publish(tensors):
        for name in [name for name in tensors if name.startswith("model.layers.3.")]:
            tensors[name.replace(".3.", ".4.", 1)] = tensors[name].clone()
        for name in [name for name in tensors if "e_score" in name]:
            tensors[name] = tensors[name].float() + 1e-4
        decoded.update(in_block_fp8(tensors, r"_proj(_with_mqa)?\.weight$"))

    models.edit_tensors(folder, publish)
    models.edit_config(
        folder,
        model_type="kimi_k2",
        auto_map={"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"},
        quantization_config=BLOCK_FP8,
        num_nextn_predict_layers=1,
    )
    stack = open_model_of_run(folder).block(2)["expert*_up.weight"]
    assert isinstance(stack, Deferred)
    assert next(stored_parts(stack)).dtype == torch.float8_e4m3fn
    want = decoded["model.layers.2.mlp.experts.3.up_proj.weight"].bfloat16()
    assert torch.equal(materialize(stack[3:4])[0], want)

    written, tensors, summary = export(folder, *data, "--recipe", "int8")
    config = config_of(written)
    assert config["model_type"] == "deepseek_v3"
    assert "auto_map" not in config

    before = load_file(folder / "model.safetensors")
    draft_names = [name for name in before if ".layers.4." in name and "scale_inv" not in name]
    assert draft_names
    for name in draft_names:
        want = decoded[name].bfloat16() if name in decoded else before[name]
        assert torch.equal(tensors[name], want)
    bias = "model.layers.1.mlp.gate.e_score_correction_bias"
    assert tensors[bias].dtype == torch.float32
    assert torch.equal(tensors[bias], before[bias])

    ignore = config["quantization_config"]["ignore"]
    (pattern,) = (entry.removeprefix("re:") for entry in ignore if "re:" in entry)
    assert re.match(pattern, "model.layers.4.mtp_block.self_attn.o_proj")
    assert not any(re.match(pattern, name) for name in tensors if ".layers.4." not in name)
    assert "all outside the language model" in summary


def test_a_further_block_that_the_config_does_not_announce_is_refused(copy, tmp_path):
    folder = copy("glm4_moe", num_nextn_predict_layers=0)
    models.edit_tensors(folder, lambda t: t | {"model.layers.4.enorm.weight": torch.ones(128)})
    assert "has 4 blocks" in refusal("quantize", folder, "--out", tmp_path / "run")


def test_a_float32_source_keeps_only_what_transformers_keeps_in_float32(copy):
    _, tensors, _ = export(copy("deepseek_v3"), "--recipe", "float", "--dtype", "bfloat16")
    wide = {name.partition("mlp.")[2] for name, t in tensors.items() if t.dtype == torch.float32}
    assert "gate.e_score_correction_bias" in wide
    assert all(name.startswith("gate.") for name in wide)


def test_kimi_with_int4_experts(tiny, tmp_path):
    """distquant's own export has Kimi's layout, and transformers says what that export holds."""
    flags = ("--recipe", "w4", "--group-size", 32, "--smooth", "none", "--keep-float", "self_attn")
    flags += ("--rounding", "nearest")
    distquant("quantize", tiny("kimi_k25"), "--out", tmp_path / "first", *flags)
    folder = shutil.copytree(tmp_path / "first/exports/hf-w4", tmp_path / "model")
    exact = models.load(folder)(models.some_tokens()).logits
    config = config_of(folder)
    config["text_config"].update(
        quantization_config=config.pop("quantization_config"),
        model_type="kimi_k2",
        auto_map={"AutoConfig": "own.Config"},
    )
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "distquant.json").unlink()
    assert (
        next(stored_parts(open_model_of_run(folder).block(1)["expert*_down.weight"])).dtype
        == torch.int32
    )
    written, tensors, _ = export(folder, "--recipe", "float")
    # transformers decodes experts in their scales' float16.
    assert relative_error(models.load(written)(models.some_tokens()).logits, exact) < 1e-3
    decoded = stored_result(tmp_path / "first").block(1).weights["expert2_up"].floats()
    assert torch.equal(
        tensors["language_model.model.layers.1.mlp.experts.2.up_proj.weight"], decoded
    )
    assert len(tensors) == len(load_file(tiny("kimi_k25") / "model.safetensors"))
    assert not config_of(written)["text_config"].keys() & {"auto_map", "quantization_config"}


def test_gpt_oss_with_mxfp4_experts(copy):
    folder = copy("gpt_oss")
    decoded = {}

    def publish(tensors):
        for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
            experts, columns, rows = tensors.pop(name).shape
            blocks = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
            scales = torch.randint(119, 123, blocks.shape[:-1], dtype=torch.uint8)
            tensors[f"{name}_blocks"] = blocks
            tensors[f"{name}_scales"] = scales
            decoded[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)

    models.edit_tensors(folder, publish)
    models.edit_config(folder, quantization_config={"quant_method": "mxfp4"})
    _, tensors, _ = export(folder, "--recipe", "float")
    assert len(decoded) == 8
    assert all(torch.equal(tensors[name], values) for name, values in decoded.items())

    summary = distquant("export", folder.parent / "run", "--to", "hf:mxfp4-weights").out
    assert "Kept the source's codes in 12 layers" in summary
    again = folder.parent / "run/exports/hf-mxfp4-weights"
    got = load_file(again / "model.safetensors")
    want = load_file(folder / "model.safetensors")
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def test_transformers_reads_a_gpt_oss_that_we_put_in_mxfp4(copy, data):
    folder = copy("gpt_oss", dtype=torch.bfloat16)
    written, *_ = export(folder, *data, "--recipe", "mxfp4-weights")
    block = stored_result(folder.parent / "run").block(1)
    experts = models.load(written, torch.bfloat16).model.layers[1].mlp.experts
    assert torch.equal(
        experts.gate_up_proj[2].T[1::2].float(), block.weights["expert2_up"].floats()
    )
    assert torch.equal(experts.down_proj[3].T.float(), block.weights["expert3_down"].floats())
    assert "mxfp4-weights alone" in refusal("export", folder.parent / "run", "--to", "hf:nvfp4")


def as_modelopt(folder):
    """Rewrite an NVFP4 export with ModelOpt's names, and with its global scales, which multiply."""
    modelopt_kinds = {
        "weight_packed": "weight",
        "weight_global_scale": "weight_scale_2",
        "input_global_scale": "input_scale",
    }

    def rename(tensors):
        renamed = {}
        for name, tensor in tensors.items():
            module, _, kind = name.rpartition(".")
            new_name = f"{module}.{modelopt_kinds.get(kind, kind)}"
            renamed[new_name] = 1 / tensor[0] if "global" in kind else tensor
        return renamed

    models.edit_tensors(folder, rename)
    labels = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    models.edit_config(folder, quantization_config=labels)


@pytest.mark.parametrize(
    ("name", "recipe"),
    [
        ("mixtral", "nvfp4"),
        ("phi3", "mxfp4-weights"),
        ("mixtral", "fp8-block"),
        ("mixtral", "w4"),
        ("llama", "nvfp4 --layers self_attn=fp8-block --layers 1.mlp=w4"),
        ("modelopt", "nvfp4"),
    ],
)
def test_a_source_in_the_asked_format_keeps_its_codes(name, recipe, tiny, data, tmp_path):
    model = tiny(name.replace("modelopt", "llama"), dtype=torch.bfloat16, **models.TILED)
    flags = (*data, "--dtype", "float32", "--recipe", *recipe.split(), "--rounding", "gptq")
    distquant("quantize", model, "--out", tmp_path / "first", *flags)
    folder = shutil.copytree(*(tmp_path / "first/exports").iterdir(), tmp_path / "model")
    (folder / "distquant.json").unlink()
    before = load_file(folder / "model.safetensors")
    if name == "modelopt":
        as_modelopt(folder)
    _, after, summary = export(folder, *flags)
    assert "Kept the source's codes" in summary
    assert after.keys() == before.keys()
    for key in (key for key in before if "input_" not in key.rpartition(".")[2]):
        slack = 1e-6 if name == "modelopt" and "global" in key else 0
        torch.testing.assert_close(after[key].float(), before[key].float(), rtol=slack, atol=0)
    # In any other format, it is read as the values that its codes stand for.
    distquant("export", tmp_path / "run", "--to", "hf:float")
    decoded = stored_result(tmp_path / "run", "float")
    first = stored_result(tmp_path / "first")
    torch.testing.assert_close(
        decoded.block(1).floats(), first.block(1).floats(), rtol=1e-6, atol=0
    )


def test_negative_scales_are_kept_only_for_those_who_read_them(tiny, data, tmp_path):
    flags = ("--recipe", "w4", "--group-size", 32, *data)
    first = (tiny(num_hidden_layers=1), "--out", tmp_path / "first", "--rounding", "best")
    distquant("quantize", *first, *flags)
    job = ("quantize", tmp_path / "first/exports/hf-w4", *flags, "--out")
    assert "Kept the source's" in distquant(*job, tmp_path / "kept").out
    needs_positive = {"asked": ("--scales", "positive"), "target": ("--export", "mediapipe")}
    for name, more_flags in needs_positive.items():
        distquant(*job, tmp_path / name, *more_flags)
        assert stored_result(tmp_path / name).block(0).weights["up"].scale.min() > 0


def test_fused_layers_with_global_scales_of_their_own_are_rounded_again(tiny, tmp_path):
    flags = ("--recipe", "nvfp4-weights", "--smooth", "none", "--rounding", "nearest")
    distquant("quantize", tiny(), "--out", tmp_path / "first", *flags)
    folder = shutil.copytree(tmp_path / "first/exports/hf-nvfp4-weights", tmp_path / "model")
    name = "model.layers.1.self_attn.{}_proj.weight_global_scale"
    models.edit_tensors(folder, lambda t: t | {name.format("k"): 2 * t[name.format("k")]})
    _, tensors, summary = export(folder, *flags)
    assert "Kept the source's codes in 18 layers" in summary
    assert len({float(tensors[name.format(role)]) for role in "qkv"}) == 1


def test_deepseek_v4_with_fp4_experts_and_exponents_for_scales(copy, tmp_path):
    written, before, _ = export(copy("deepseek_v4"), "--recipe", "float")
    assert {"embed.weight", "hc_head_fn", "layers.0.attn.kv_norm.weight"} < before.keys()
    folder = shutil.copytree(written, tmp_path / "published/model")
    decoded = {}

    def publish(tensors):
        decoded.update(in_block_fp8(tensors, r"attn\.w\w+\.weight", "scale", torch.float8_e8m0fnu))
        for name in [name for name in tensors if ".experts." in name]:
            rows, columns = tensors[name].shape
            tensors[name] = torch.randint(-128, 128, (rows, columns // 2), dtype=torch.int8)
            scales = (2.0 ** torch.randint(-8, -4, (rows, columns // 32))).to(torch.float8_e8m0fnu)
            tensors[name.replace("weight", "scale")] = scales
            decoded[name] = Fp8Dequantize(None)._dequantize_one(
                tensors[name], scales, torch.float32
            )
        tensors["mtp.0.e_proj.weight"] = before["mtp.0.e_proj.weight"] = torch.randn(128, 128)

    models.edit_tensors(folder, publish)
    models.edit_config(folder, quantization_config=BLOCK_FP8 | {"scale_fmt": "ue8m0"})
    (folder / "distquant.json").unlink()
    torch.testing.assert_close(
        export(folder, "--recipe", "float")[1], before | decoded, rtol=0, atol=0
    )


@pytest.mark.parametrize("fp8", [False, True])
def test_qwen3_vl_with_its_experts_stacked_and_transposed(fp8, copy):
    folder = copy("qwen3_vl_moe")
    published = {}

    def publish(tensors):
        tensors |= {name: t.mT.contiguous() for name, t in tensors.items() if ".experts." in name}
        published.update(tensors)
        if fp8:
            published.update(in_block_fp8(tensors, r"\.experts\."))

    models.edit_tensors(folder, publish)
    if fp8:
        models.edit_config(folder, quantization_config=BLOCK_FP8)
    written, tensors, _ = export(folder, "--recipe", "float")
    torch.testing.assert_close(tensors, published, rtol=0, atol=0)
    ours = simulated_logits(stored_result(folder.parent / "run"), models.some_tokens())
    assert relative_error(ours, models.load(written)(models.some_tokens()).logits) < 1e-5


@pytest.mark.parametrize("name", ["minimax_m2", "nemotron_h", "gpt_neox", "qwen3_5_moe"])
def test_transformers_inner_names_become_the_published_ones(name, tiny, tmp_path):
    folder = shutil.copytree(tiny(name), tmp_path / "model")
    published = load_file(folder / "model.safetensors")
    state = models.load(tiny(name)).state_dict()
    models.edit_tensors(folder, lambda _: {key: tensor.clone() for key, tensor in state.items()})
    assert load_file(folder / "model.safetensors").keys() != published.keys()
    torch.testing.assert_close(export(folder, "--recipe", "float")[1], published, rtol=0, atol=0)


def test_a_wrappers_tower_and_further_layers_are_kept_and_labelled_as_float(copy):
    folder = copy("qwen3_5")
    further = {"mtp.layers.0.mlp.up_proj.weight": torch.randn(8, 128)}
    models.edit_tensors(folder, lambda tensors: tensors | further)
    written, tensors, summary = export(folder, "--recipe", "w8")
    before = load_file(folder / "model.safetensors")
    kept = [name for name in before if name.startswith(("mtp.", "model.visual."))]
    assert len(kept) > 20
    assert all(torch.equal(tensors[name], before[name]) for name in kept)
    ignore = config_of(written)["quantization_config"]["ignore"]
    assert ignore[-2:] == [r"re:(.*\.)?mtp(\..*)?$", r"re:(.*\.)?visual(\..*)?$"]
    assert "AutoModelForImageTextToText" in summary


def test_gemma_4_with_layers_that_its_later_blocks_do_not_use(copy):
    folder = copy("gemma4")
    name = "model.language_model.layers.2.self_attn.k_proj.weight"
    models.edit_tensors(folder, lambda tensors: tensors | {name: torch.ones(64, 128)})
    written, tensors, _ = export(folder, "--recipe", "w8")
    assert tensors[name].equal(torch.ones(64, 128))
    assert not any("k_proj" in n for n in config_of(written)["quantization_config"]["ignore"])


def test_a_processors_own_code_travels(copy):
    folder = copy("kimi_k25")
    config = {"auto_map": {"AutoImageProcessor": "own_vision.Processor"}}
    (folder / "preprocessor_config.json").write_text(json.dumps(config))
    (folder / "own_vision.py").write_text("from .media_utils import resize")
    for name in ("media_utils.py", "train.py"):
        (folder / name).write_text("pass")
    written, *_ = export(folder, "--recipe", "w8")
    assert {path.name for path in written.glob("*.py")} == {"own_vision.py", "media_utils.py"}


def test_no_label_of_a_tower_takes_in_the_language_model(tmp_path):
    """This family's names on disk lack the `model.` that transformers' names have."""
    folder = tmp_path / "model"
    tiny_model("cosmos3_omni").save_pretrained(folder)
    written, *_ = export(folder, "--recipe", "w8")
    got = models.load(written)(models.some_tokens()).logits
    want = models.load(folder)(models.some_tokens()).logits
    assert 0 < relative_error(got, want) < 0.05


def test_experts_that_are_decoded_on_each_use_give_the_same_results(copy, data, monkeypatch):
    def results(out):
        flags = ("--recipe", "int8", "--rounding", "gptq", "--out", folder.parent / out)
        distquant("quantize", folder, *data, *flags)
        scores = distquant("eval", folder.parent / out, *data[:2], "--samples", 2, "--seq-len", 32)
        return scores.out, (folder.parent / out / "exports/hf-int8/model.safetensors").read_bytes()

    def publish(tensors):
        in_block_fp8(tensors, r"\.experts\.")

    folder = copy("qwen2_moe")
    models.edit_tensors(folder, publish)
    models.edit_config(folder, quantization_config=BLOCK_FP8)
    resident = results("resident")
    monkeypatch.setattr(runner, "RESIDENT_VALUES", 0)
    monkeypatch.setattr(rounder, "GPTQ_VALUES", 3 * 64 * 128)
    assert results("deferred") == resident


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "size", "memory"),
    [
        (DEEPSEEK_V3, "1.3 TB", (23, 30)),
        (KIMI_K2, "2.1 TB", (34, 42)),
        (QWEN3_235B, "470.2 GB", (7, 11)),
    ],
)
def test_a_dry_run_plans_the_largest_models_from_their_configs(config, size, memory, tmp_path):
    """A worker holds a byte of old and of new codes for each weight. Qwen3's source takes two."""
    (tmp_path / "config.json").write_text(json.dumps(config))
    flags = ("--out", tmp_path / "run", "--dry-run", "--workers", 8)
    with patch.object(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**13)):
        report = distquant("quantize", tmp_path, *flags).out
    assert f"{size} in bfloat16" in report
    assert "Export hf-fp8: possible" in report
    assert memory[0] < float(re.search(r"([\d.]+) GB on each GPU", report)[1]) < memory[1]
