"""The consumers' verdicts on an export. Their printed lines are run where they can be, and the rest
is pinned to what was read in the servers' source."""

import json
import math
import os
import subprocess
from dataclasses import replace
from pathlib import Path

import models
import pytest
import torch
import transformers
from helpers import distquant, refusal, relative_error
from safetensors.torch import load_file
from vllm_environment import SETTINGS, vllm_python

from distquant.config import LayoutOptions, NumberOptions
from distquant.model.formats.hub import locate
from distquant.model.opening import open_source
from distquant.model.shrinking import shrink_config
from distquant.quant.formats import FP8_BLOCK
from distquant.quant.plan import recipe_plan
from distquant.writers.consumers import assess_support
from distquant.writers.hf import trial
from distquant.writers.request import plan_export
from tools.tiny_models import tiny_model

QWEN3_235B = {
    "model_type": "qwen3_moe",
    "hidden_size": 4096,
    "moe_intermediate_size": 1536,
    "num_attention_heads": 64,
    "head_dim": 128,
    "num_experts": 8,
}
QWEN2_72B = {
    "model_type": "qwen2",
    "hidden_size": 8192,
    "intermediate_size": 29568,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
}
NARROW_HEADS = {
    "model_type": "llama",
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
CONSUMERS = ("transformers", "vLLM", "SGLang", "TensorRT-LLM")


@pytest.fixture
def config_only(tmp_path):
    """`config_only(config)` opens a model of two blocks that has no weights."""

    def open_config(config):
        config = {"num_hidden_layers": 2, "dtype": "bfloat16"} | config
        (tmp_path / "config.json").write_text(json.dumps(config))
        return open_source(locate(str(tmp_path)), weights=False)

    return open_config


def support_for(source, request, **options):
    """Return the consumers' verdicts on a request such as `hf:w4`."""
    plan = plan_export(request, NumberOptions(**options), LayoutOptions(), source).plan
    target, _, _ = request.partition(":")
    return assess_support(target, plan, source)


def by_consumer(lines):
    """Pick each consumer's line out of a summary's, and key it by the consumer's name."""
    picked = {}
    for line in map(str.strip, lines):
        first_word = line.partition(" ")[0].removesuffix(":")
        if first_word in CONSUMERS:
            picked[first_word] = line
    return picked


def printed_lines(source, request, **options):
    """Return each consumer's line for an export in the folder `F`."""
    return by_consumer(support_for(source, request, **options).lines(Path("F")))


def save_with_tokenizer(model, folder):
    model.save_pretrained(folder)
    models.tokenizer().save_pretrained(folder)
    return folder


def loaded_as_printed(summary):
    """Load an export by running the line of Python that a summary prints for transformers."""
    code = by_consumer(summary.splitlines())["transformers"].removeprefix("transformers: ")
    return eval(f"transformers.{code}", {"transformers": transformers})


@pytest.mark.parametrize("task", ["ForSequenceClassification", "ForTokenClassification", "Model"])
def test_the_printed_line_loads_the_sources_kind_of_model(task, tmp_path):
    torch.manual_seed(0)
    config = models.random_model("llama", pad_token_id=0).config
    original = getattr(transformers, f"Llama{task}")(config).eval()
    job = (
        save_with_tokenizer(original, tmp_path / "model"),
        "--out",
        tmp_path / "run",
        "--recipe",
        "w8",
    )
    summary = distquant("quantize", *job).out
    loaded = loaded_as_printed(summary)
    assert type(loaded) is type(original)
    tokens = models.some_tokens()
    with torch.no_grad():
        assert relative_error(loaded(tokens)[0], original(tokens)[0]) < 0.05
    assert "launch_server" not in summary and "trtllm-serve" not in summary
    assert "lm_eval" not in (tmp_path / "run/exports/hf-w8/README.md").read_text()


def test_the_printed_line_runs_fp4_from_a_float32_model(tiny, data, tmp_path):
    job = (tiny(), "--out", tmp_path, *data, "--recipe", "nvfp4-weights")
    loaded = loaded_as_printed(distquant("quantize", *job).out)
    assert loaded(models.some_tokens()).logits.isfinite().all()


@pytest.mark.parametrize(
    ("family", "recipe", "loads"),
    [
        ("gpt_bigcode", "w8", False),
        ("gpt_bigcode", "fp8-dynamic", True),
        ("mamba", "w8", False),
        ("olmo2", "w8", True),
    ],
)
def test_a_traced_family_gets_a_line_only_if_its_export_loads(family, recipe, loads, tmp_path):
    model = save_with_tokenizer(tiny_model(family), tmp_path / "model")
    summary = distquant("quantize", model, "--out", tmp_path / "run", "--recipe", recipe).out
    assert ("from_pretrained" in summary) == loads
    if loads:
        assert loaded_as_printed(summary)(models.some_tokens()).logits.isfinite().all()
    else:
        with pytest.raises(AttributeError, match="weight"):
            models.load(tmp_path / f"run/exports/hf-{recipe}")


def test_the_trial_shrinks_a_model_of_real_size_and_sees_each_format_of_a_mix(config_only):
    source = config_only({"model_type": "gpt_bigcode", "num_hidden_layers": 6, "n_embd": 1536})
    assert "from_pretrained" in printed_lines(source, "hf:fp8", kv_cache="fp8")["transformers"]
    mixed = printed_lines(source, "hf:fp8", layers=("4.mlp=w8",))
    assert "no attribute 'weight'" in mixed["transformers"]


@pytest.mark.parametrize(
    "family", ["qwen3_vl_moe", "qwen2_audio", "gemma4_text", "bamba", "deepseek_v3", "phi"]
)
def test_shrinking_keeps_a_default_config_valid(family):
    config = shrink_config(transformers.CONFIG_MAPPING[family]().to_dict(), 6)
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(**config))
    assert model.num_parameters() < 5 * 10**7


def test_a_family_with_a_table_needs_no_trial(config_only, monkeypatch):
    monkeypatch.setattr(trial, "shrink_config", None)
    assert "from_pretrained" in printed_lines(config_only(QWEN2_72B), "hf:w8")["transformers"]


def test_without_compressed_tensors_nothing_is_claimed(config_only, monkeypatch):
    monkeypatch.setattr(trial, "find_spec", lambda name: None)
    support = support_for(config_only({"model_type": "gpt_bigcode"}), "hf:fp8")
    assert support.brief() == "Not checked in vLLM, and runs nowhere else"


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("bloom", "--export modelopt"),
        ("qwen3_moe", "--export modelopt:w4 --keep-float experts --kv-cache fp8"),
        ("mixtral", "--recipe int8-static"),
        ("falcon-7b", "--recipe float --kv-cache int8"),
    ],
)
def test_an_export_that_nothing_loads_is_refused_at_once(name, flags, tiny, data, tmp_path):
    job = ("quantize", tiny(name), "--out", tmp_path, *data, *flags.split())
    assert "Nothing would load" in refusal(*job)
    assert not (tmp_path / "calibration").exists()


def test_the_summary_the_dry_run_and_the_card_say_the_same(tiny, data, tmp_path):
    job = ("quantize", tiny("qwen3_moe"), "--out", tmp_path, *data, "--recipe", "nvfp4")
    dry_run = distquant(*job, "--dry-run").out
    summary = distquant(*job).out
    folder = tmp_path / "exports/hf-nvfp4"
    card = (folder / "README.md").read_text()
    lines = by_consumer(summary.splitlines())
    assert tuple(lines) == CONSUMERS
    assert lines["transformers"].startswith("transformers: DO NOT USE")
    for line in lines.values():
        assert line.replace(str(folder), "THIS_MODEL") in card
        assert line.replace(str(folder), "EXPORT") in dry_run
    assert "library_name: vllm\n" in card


def test_transformers_misreads_modelopts_layout_as_we_say(tiny, data, tmp_path):
    summary = distquant("quantize", tiny(), "--out", tmp_path, *data, "--export", "modelopt").out
    assert "transformers: DO NOT USE" in summary
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "exports/modelopt-fp8")
    tokens = models.some_tokens()
    with torch.no_grad():
        error = relative_error(loaded(tokens).logits, models.load(tiny())(tokens).logits)
    assert error >= 0.5 or math.isnan(error)


def test_rotation_is_said_to_part_a_model_from_its_drafts(tiny, tmp_path):
    summary = distquant("quantize", tiny(), "--out", tmp_path, "--recipe", "w8", "--rotate").out
    assert "EAGLE" in summary and "EAGLE" in (tmp_path / "exports/hf-w8/README.md").read_text()


def test_smoothing_is_said_to_part_a_model_from_its_adapters(config_only):
    source = config_only(QWEN2_72B)
    assert "LoRA" in support_for(source, "hf:int8").notes[0]
    assert not support_for(source, "hf:int8", smooth="none").notes


def test_a_tokenizer_that_is_code_is_named_and_never_trusted_unasked(config_only, tmp_path):
    settings = {"auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    support = support_for(config_only(NARROW_HEADS), "hf:w8")
    assert "--trust-remote-code" in support.notes[0]
    assert "trust" not in "".join(support.lines(Path("F")))


def test_w8_experts_get_vllms_only_kernel_for_them(config_only):
    source = config_only(QWEN3_235B)
    support = support_for(source, "hf:w4", layers=("1.*.experts=w8",))
    assert "vLLM: vllm serve F --moe-backend marlin" in support.lines(Path("F"))
    assert "pretrained=F,moe_backend=marlin" in support.lm_eval(Path("F"))
    without_w8_experts = printed_lines(source, "hf:w4", layers=("self_attn=w8",))
    assert without_w8_experts["vLLM"] == "vLLM: vllm serve F"


@pytest.mark.parametrize(
    ("recipe", "layers", "takes"),
    [
        ("w4", "self_attn=fp8", False),
        ("fp8", "experts=w8", False),
        ("w4", "self_attn=w8", True),
        ("w4", "self_attn=float", True),
        ("fp8", "self_attn=w4", True),
    ],
)
def test_sglang_takes_packed_experts_only_under_that_top_label(recipe, layers, takes, config_only):
    support = support_for(config_only(QWEN3_235B), f"hf:{recipe}", layers=(layers,))
    assert ("SGLang" in support.usable) == takes


@pytest.mark.parametrize(
    ("config", "recipe", "vllm", "sglang"),
    [
        (
            QWEN3_235B,
            "fp8-block",
            "--enable-expert-parallel for tensor parallelism over 4",
            "over 4",
        ),
        (QWEN3_235B, "mxfp4", "on Blackwell, add --enable-expert-parallel", "DO NOT USE"),
        (QWEN3_235B | {"moe_intermediate_size": 704}, "mxfp4", "not on Blackwell", "DO NOT USE"),
        (QWEN2_72B, "w4", "at most 2", "at most 2"),
        (QWEN2_72B, "fp8-block", "at most 1", "at most 1"),
        (NARROW_HEADS, "fp8-block", "at most 4", "at most 4"),
    ],
)
def test_a_line_says_how_far_ranks_can_cut_the_model(config, recipe, vllm, sglang, config_only):
    lines = printed_lines(config_only(config), f"hf:{recipe}")
    assert vllm in lines["vLLM"] and sglang in lines["SGLang"]


@pytest.mark.parametrize("recipe", ["fp8", "w4", "nvfp4"])
def test_a_model_that_divides_gets_a_bare_command(recipe, config_only):
    lines = printed_lines(config_only(QWEN3_235B), f"hf:{recipe}", rounding="best")
    assert lines["vLLM"] == "vLLM: vllm serve F"


def test_block_scales_of_another_rule_are_said_to_be_rounded_again(config_only):
    source = config_only(NARROW_HEADS)

    def warns(plan):
        return "DeepGEMM" in "".join(assess_support("hf", plan, source).lines(Path("F")))

    plan = recipe_plan("fp8-block")
    assert not warns(plan)
    assert warns(replace(plan, published=("0.down",)))
    assert warns(plan.with_formats(lambda layer: FP8_BLOCK if layer.weight else layer))


def test_a_server_with_no_command_gets_a_sentence_with_the_remedy(config_only):
    line = printed_lines(config_only(NARROW_HEADS), "hf:nvfp4")["TensorRT-LLM"]
    assert line == "TensorRT-LLM can't load FP4 from this folder. Export to `modelopt` for it."


@pytest.mark.parametrize(
    ("recipe", "layers", "gpus"),
    [
        ("w4", (), "NVIDIA Turing or newer (SM 75)"),
        ("int8", (), "NVIDIA Turing to Hopper (SM 75 to 90)"),
        (
            "fp8",
            (),
            "NVIDIA Ada or newer (SM 89); from Turing (SM 75) with unquantized activations",
        ),
        (
            "fp8",
            ("mlp=mxfp4",),
            "NVIDIA Blackwell or newer (SM 100); from Ampere (SM 80) with unquantized activations",
        ),
        ("w4", ("mlp=mxfp4-weights",), "NVIDIA Ampere or newer (SM 80)"),
        ("float", (), ""),
    ],
)
def test_an_export_needs_the_gpus_that_run_all_its_layers(recipe, layers, gpus, config_only):
    support = support_for(config_only(NARROW_HEADS), f"hf:{recipe}", layers=layers)
    assert support.runs_on()["vLLM"] == gpus
    assert support.runs_on().keys() == support.usable.keys()


def test_tensorrt_llm_gets_no_line_where_it_would_ignore_the_kv_scales(config_only):
    lines = printed_lines(config_only(QWEN2_72B), "modelopt:fp8", kv_cache="fp8")
    assert "Leave out --kv-cache" in lines["TensorRT-LLM"] and "vllm serve" in lines["vLLM"]


def test_a_generator_labelled_as_the_bare_model_is_served_as_a_generator(tmp_path):
    models.edit_config(models.save_model("llama", tmp_path), architectures=["LlamaModel"])
    lines = printed_lines(open_source(locate(str(tmp_path))), "hf:w8")
    assert lines["transformers"].startswith("transformers: AutoModelForCausalLM")
    assert lines["vLLM"] == "vLLM: vllm serve F --runner generate"


REQUANTIZE = """
import sys
from safetensors.torch import load_file, save_file
from vllm.model_executor.layers.quantization.utils.fp8_utils import requant_weight_ue8m0_inplace
tensors = {name: tensor.clone() for name, tensor in load_file(sys.argv[1]).items()}
for name in [name for name in tensors if name.endswith("weight_scale")]:
    requant_weight_ue8m0_inplace(tensors[name.removesuffix("_scale")], tensors[name])
save_file(tensors, sys.argv[2])
"""


@pytest.mark.slow
@pytest.mark.needs("vllm")
def test_vllms_second_rounding_of_block_fp8_changes_no_value(tiny, tmp_path):
    distquant("quantize", tiny(**models.TILED), "--out", tmp_path, "--recipe", "fp8-block")
    exported = tmp_path / "exports/hf-fp8-block/model.safetensors"
    requantized = tmp_path / "again.safetensors"
    command = [vllm_python(), "-c", REQUANTIZE, exported, requantized]
    subprocess.run(command, env=os.environ | SETTINGS, check=True)

    ours = dequantized_matrices(exported)
    assert len(ours) == 21
    torch.testing.assert_close(dequantized_matrices(requantized), ours, rtol=0, atol=0)


def dequantized_matrices(path):
    """Return the real values of each block FP8 matrix in a safetensors file."""
    tensors = load_file(path)
    matrices = {}
    for name, codes in tensors.items():
        if name.endswith("weight") and f"{name}_scale" in tensors:
            matrices[name] = codes.float() * tensors[f"{name}_scale"].kron(torch.ones(128, 128))
    return matrices
