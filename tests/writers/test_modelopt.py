"""The modelopt target against ModelOpt's own Hugging Face exports, and `eval` and `verify` on both.
vLLM's part is in test_hf_vllm.py."""

import json
import shutil
from itertools import product
from pathlib import Path
from unittest.mock import patch

import models
import pytest
import torch
from environments import run_modelopt
from helpers import distquant, refusal, relative_error, stored_result
from safetensors.torch import load_file

from distquant.base.files import read_json
from distquant.config import EvalText, LayoutOptions
from distquant.evaluation.texts import read_text
from distquant.model.formats.hub import locate
from distquant.model.opening import open_source
from distquant.writers.modelopt import read_back

FLAGS = {
    "fp8": "--recipe fp8",
    "fp8-block": "--recipe fp8-block",
    "nvfp4": "--recipe nvfp4",
    "nvfp4-weights": "--recipe nvfp4-weights",
    "w4": "--recipe w4 --group-size 128",
    "mix": "--recipe nvfp4 --layers self_attn=fp8 --kv-cache fp8",
}
CASES = list(product(("llama", "qwen3_moe"), FLAGS))
# distquant refuses experts in `w4`, which nothing loads.
WRITTEN = [case for case in CASES if case != ("qwen3_moe", "w4")]
# ModelOpt also saves its own simulation's logits for these.
SIMULATED = [
    ("llama", "fp8"),
    ("llama", "fp8-dynamic"),
    ("llama", "w4"),
    ("llama", "w8"),
    ("qwen3_moe", "w4"),
]
# Every matrix has several tiles each way, since ModelOpt gives a single tile's scale no shape.
SIZES = {
    "hidden_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 64,
    "intermediate_size": 384,
    "moe_intermediate_size": 256,
    "num_hidden_layers": 2,
}


@pytest.fixture(scope="module")
def text(text_file):
    return ("--data", text_file, "--samples", 4, "--seq-len", 64)


@pytest.fixture(scope="module")
def ours(tiny, data, tmp_path_factory):
    """`ours("llama", "fp8")` is the folder of distquant's `modelopt` export of that model."""
    runs = tmp_path_factory.mktemp("ours")

    def export(name, recipe):
        run = runs / f"{name}-{recipe}"
        flags = ("--export", "modelopt", *FLAGS[recipe].split())
        if name == "qwen3_moe":  # Its wide experts are slow to round by the default method.
            flags += ("--rounding", "nearest")
        distquant("quantize", tiny(name, **SIZES), "--out", run, *data, *flags)
        return next(run.glob("exports/*"))

    return export


@pytest.fixture(scope="module")
def windows(tiny, text_file):
    options = EvalText(data=str(text_file), samples=4, seq_len=64)
    return read_text(options, open_source(locate(str(tiny(**SIZES)))), False).windows


@pytest.fixture(scope="module")
def theirs(tiny, ours, windows, tmp_path_factory):
    """The folder in which ModelOpt has written its own export of each case, as `NAME-RECIPE`."""
    out = tmp_path_factory.mktemp("modelopt")
    jobs = []
    for name, recipe in dict.fromkeys(CASES + SIMULATED):
        job = {
            "model": tiny(name, **SIZES),
            "recipe": recipe,
            "out": out / f"{name}-{recipe}",
            "target": "hf",
            "kv_cache": recipe == "mix",
        }
        if (name, recipe) in SIMULATED:
            job["windows"] = windows
        jobs.append(job)

    our_nvfp4 = shutil.copytree(ours("qwen3_moe", "nvfp4"), out / "ours")
    rows = [models.tokenizer()(text)["input_ids"][:64] for text in models.TEXTS[:12]]
    run_modelopt(out, rows=rows, jobs=jobs, decode=[out / "llama-nvfp4", our_nvfp4])
    return out


def file_labels(folder):
    return read_json(folder / "hf_quant_config.json")["quantization"]


def config_labels(folder):
    return read_json(folder / "config.json")["quantization_config"] | {"producer": None}


def types_and_shapes(folder):
    tensors = load_file(folder / "model.safetensors")
    return {name: (tensor.dtype, tensor.shape) for name, tensor in tensors.items()}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "recipe"), WRITTEN)
def test_names_shapes_types_and_labels_equal_modelopts(name, recipe, ours, theirs):
    our_folder = ours(name, recipe)
    their_folder = theirs / f"{name}-{recipe}"
    want = types_and_shapes(their_folder)
    if (name, recipe) == ("qwen3_moe", "fp8-block"):
        # No server loads these experts as ModelOpt stores them, so ours differ on purpose.
        expert_scales = [key for key in want if "experts" in key and key.endswith("scale")]
        for key in expert_scales:
            dtype, shape = want.pop(key)
            want[f"{key}_inv"] = (dtype, shape[::2])
        our_layers = file_labels(our_folder)["quantized_layers"].values()
        our_algorithms = {layer["quant_algo"] for layer in our_layers}
        assert our_algorithms == {file_labels(their_folder)["quant_algo"]}
    else:
        assert file_labels(our_folder) == file_labels(their_folder)
        assert config_labels(our_folder) == config_labels(their_folder)
    assert types_and_shapes(our_folder) == want


@pytest.mark.slow
def test_modelopts_tensor_class_decodes_our_nvfp4_and_we_decode_its(ours, theirs):
    result = stored_result(ours("qwen3_moe", "nvfp4").parent.parent)
    decoded = torch.load(theirs / "ours.decoded")
    block = result.block(1)
    for module, (key,), _ in result.arch.block(1).stored_modules():
        got = decoded[f"model.layers.1.{module}.weight"]
        torch.testing.assert_close(got, block.weights[key].floats(), rtol=1e-6, atol=0)
    source = open_source(locate(str(theirs / "llama-nvfp4")), "float32")
    decoded = torch.load(theirs / "llama-nvfp4.decoded")
    assert len(decoded) == 14
    for name, weight in decoded.items():
        torch.testing.assert_close(source.read(name), weight, rtol=1e-6, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["fp8", "fp8-block", "nvfp4", "w4"])
def test_the_reader_that_undoes_our_packing_finds_the_model_in_modelopts_files(
    recipe, ours, theirs
):
    result = stored_result(ours("llama", recipe).parent.parent)
    read_block = read_back(theirs / f"llama-{recipe}", result.shapes(), LayoutOptions())
    block = dict(read_block(0))
    for role in ("o", "down"):  # ModelOpt folds no smoothing into these.
        weight = block[f"{role}.weight"] / block.get(f"{role}.smoother", 1)
        # Rounding to 4 bits costs about 0.12, and any other order of codes about 1.4.
        assert relative_error(weight, result.source.block(0)[f"{role}.weight"]) < 0.2


@pytest.mark.slow
@pytest.mark.parametrize(("name", "recipe"), SIMULATED)
# ModelOpt fuses no layers. tests/quant/test_third_party.py checks against vLLM what fusing changes.
@patch("distquant.quant.third_party.with_fused_weights", lambda source: source)
def test_eval_scores_modelopts_folder_as_modelopt_simulates_it(
    name, recipe, tiny, theirs, text, windows
):
    folder = theirs / f"{name}-{recipe}"
    model = tiny(name, **SIZES)
    want = models.load(model)(torch.tensor(windows)).logits.log_softmax(-1)
    got = torch.load(f"{folder}.logits").log_softmax(-1)
    their_kl = float((want.exp() * (want - got)).sum(-1).mean())

    scores = json.loads(distquant("eval", folder, "--reference", model, *text, "--json").out)
    (row,) = scores["folders"]
    assert row["kl"] == pytest.approx(their_kl, rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "recipe"), CASES)
def test_verify_takes_modelopts_folders(name, recipe, theirs):
    count = 14 if name == "llama" else 32
    assert f"Its {count} quantized matrices" in distquant("verify", theirs / f"{name}-{recipe}").out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tensor", "change", "told"),
    [
        ("mlp.up_proj.weight_scale_2", lambda t: 2 * t, "another global scale"),
        ("mlp.down_proj.input_scale", None, "lacks model.layers.1.mlp.down_proj.input_scale"),
        ("self_attn.o_proj.input_scale", lambda t: t * torch.nan, "non-finite"),
        ("self_attn.o_proj.weight_scale", None, "o_proj.weight"),
    ],
)
def test_verify_finds_what_is_wrong_in_modelopts_folder(tensor, change, told, theirs, tmp_path):
    def damage(tensors):
        name = f"model.layers.1.{tensor}"
        value = tensors.pop(name)
        if change:
            tensors[name] = change(value)

    folder = shutil.copytree(theirs / "llama-mix", tmp_path / "copy")
    models.edit_tensors(folder, damage)
    assert told in refusal("verify", folder)


@pytest.mark.parametrize(("name", "recipe"), WRITTEN)
def test_our_folder_verifies_and_scores_from_its_files_as_its_run_does(
    name, recipe, tiny, ours, text
):
    folder = ours(name, recipe)
    assert "values equal the run's" in distquant("verify", folder).out
    from_files = distquant("eval", folder, "--reference", tiny(name, **SIZES), *text, "--json").out
    from_run = distquant("eval", folder.parent.parent, *text, "--json").out
    run_kl = json.loads(from_run)["kl"]
    assert json.loads(from_files)["folders"][0]["kl"] == pytest.approx(run_kl, rel=0.02)
    assert "--export modelopt" in Path(folder, "README.md").read_text()


@pytest.mark.parametrize(
    ("flags", "told"),
    [
        ("--recipe int8", "The hf target takes"),
        ("--layers down_proj=w8", "has no `w8`"),
        ("--kv-cache int8", "--kv-cache fp8"),
        ("--recipe w4 --group-size 32", "--group-size 64 or 128"),
    ],
)
def test_refusals_come_before_calibration(flags, told, tiny, data, tmp_path):
    job = ("quantize", tiny(), "--out", tmp_path, *data, "--export", "modelopt")
    assert told in refusal(*job, *flags.split())


@pytest.mark.parametrize(
    ("name", "flags", "able"),
    [
        ("llama", "--recipe nvfp4 --kv-cache fp8", "vLLM, SGLang"),
        ("llama", "--recipe nvfp4", "TensorRT-LLM, vLLM, SGLang"),
        ("llama", "--recipe w4", "TensorRT-LLM"),
        ("qwen3_moe", "--recipe fp8-block", "TensorRT-LLM, vLLM"),
    ],
)
def test_the_servers_that_are_named(name, flags, able, tiny, data, tmp_path):
    job = ("quantize", tiny(name, **SIZES), "--out", tmp_path, *data, "--export", "modelopt")
    assert f"Runs in {able}\n" in distquant(*job, *flags.split(), "--dry-run").out
