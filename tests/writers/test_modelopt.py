"""The modelopt target against ModelOpt's own Hugging Face exports, and `eval` and `verify` on both.
vLLM's part is in test_hf_vllm.py."""

import json
import shutil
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

FLAGS = {name: f"--recipe {name}" for name in ("fp8", "fp8-block", "nvfp4", "nvfp4-weights")}
FLAGS["w4"] = "--recipe w4 --group-size 128"
FLAGS["mix"] = "--recipe nvfp4 --layers self_attn=fp8 --kv-cache fp8"
CASES = [(name, recipe) for name in ("llama", "qwen3_moe") for recipe in FLAGS]
WRITTEN = [case for case in CASES if case != ("qwen3_moe", "w4")]  # nothing loads that one
SIMULATED = [("llama", "fp8"), ("llama", "fp8-dynamic"), ("llama", "w4"), ("llama", "w8")]
SIMULATED += [("qwen3_moe", "w4")]
# Every matrix has several tiles each way: ModelOpt gives a single tile's scale no shape.
SIZES = {"hidden_size": 256, "num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 64}
SIZES |= {"intermediate_size": 384, "moe_intermediate_size": 256, "num_hidden_layers": 2}


@pytest.fixture(scope="module")
def text(text_file):
    return ("--data", text_file, "--samples", 4, "--seq-len", 64)


@pytest.fixture(scope="module")
def ours(tiny, data, tmp_path_factory):
    runs = tmp_path_factory.mktemp("ours")

    def export(name, recipe):
        run, flags = runs / f"{name}-{recipe}", FLAGS[recipe].split()
        distquant(
            "quantize", tiny(name, **SIZES), "--out", run, *data, "--export", "modelopt", *flags
        )
        return next(run.glob("exports/*"))

    return export


@pytest.fixture(scope="module")
def windows(tiny, text_file):
    options = EvalText(data=str(text_file), samples=4, seq_len=64)
    return read_text(options, open_source(locate(str(tiny(**SIZES)))), False).windows


@pytest.fixture(scope="module")
def theirs(tiny, ours, windows, tmp_path_factory):
    out = tmp_path_factory.mktemp("modelopt")
    jobs = [
        {"model": tiny(name, **SIZES), "recipe": recipe, "out": out / f"{name}-{recipe}"}
        | {"target": "hf", "kv_cache": recipe == "mix"}
        | ({"windows": windows} if (name, recipe) in SIMULATED else {})
        for name, recipe in dict.fromkeys(CASES + SIMULATED)
    ]
    decode = [out / "llama-nvfp4", shutil.copytree(ours("qwen3_moe", "nvfp4"), out / "ours")]
    rows = [models.tokenizer()(text)["input_ids"][:64] for text in models.TEXTS[:12]]
    run_modelopt(out, rows=rows, jobs=jobs, decode=decode)
    return out


def labels_of(folder):
    inline = read_json(folder / "config.json")["quantization_config"]
    return read_json(folder / "hf_quant_config.json")["quantization"], inline | {"producer": None}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "recipe"), WRITTEN)
def test_names_shapes_types_and_labels_equal_modelopts(name, recipe, ours, theirs):
    folders = ours(name, recipe), theirs / f"{name}-{recipe}"
    got, want = (
        {n: (t.dtype, t.shape) for n, t in load_file(folder / "model.safetensors").items()}
        for folder in folders
    )
    if (name, recipe) == ("qwen3_moe", "fp8-block"):  # no server loads those as ModelOpt has them
        for key in [key for key in want if "experts" in key and key.endswith("scale")]:
            dtype, shape = want.pop(key)
            want[f"{key}_inv"] = dtype, shape[::2]
        layers = labels_of(folders[0])[0]["quantized_layers"].values()
        assert {layer["quant_algo"] for layer in layers} == {labels_of(folders[1])[0]["quant_algo"]}
    else:
        assert labels_of(folders[0]) == labels_of(folders[1])
    assert got == want


@pytest.mark.slow
def test_modelopts_tensor_class_decodes_our_nvfp4_and_we_decode_its(ours, theirs):
    result = stored_result(ours("qwen3_moe", "nvfp4").parent.parent)
    decoded, block = torch.load(theirs / "ours.decoded"), result.block(1)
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
    found = dict(read_back(theirs / f"llama-{recipe}", result.shapes(), LayoutOptions())(0))
    for role in ("o", "down"):  # ModelOpt folds no smoothing into these
        weight = found[f"{role}.weight"] / found.get(f"{role}.smoother", 1)
        # Rounding to 4 bits costs about 0.12, and any other order of codes about 1.4.
        assert relative_error(weight, result.source.block(0)[f"{role}.weight"]) < 0.2


@pytest.mark.slow
@pytest.mark.parametrize(("name", "recipe"), SIMULATED)
# ModelOpt fuses no layers. tests/quant/test_served.py checks against vLLM what fusing changes.
@patch("distquant.quant.served.with_fused_weights", lambda source: source)
def test_eval_scores_modelopts_folder_as_modelopt_simulates_it(
    name, recipe, tiny, theirs, text, windows
):
    folder, model = theirs / f"{name}-{recipe}", tiny(name, **SIZES)
    want = models.load(model)(torch.tensor(windows)).logits.log_softmax(-1)
    got = torch.load(f"{folder}.logits").log_softmax(-1)
    (row,) = json.loads(distquant("eval", folder, "--reference", model, *text, "--json").out)[
        "folders"
    ]
    assert row["kl"] == pytest.approx(float((want.exp() * (want - got)).sum(-1).mean()), rel=0.05)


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
        value = tensors.pop(name := f"model.layers.1.{tensor}")
        return tensors | ({name: change(value)} if change else {})

    models.edit_tensors(folder := shutil.copytree(theirs / "llama-mix", tmp_path / "copy"), damage)
    assert told in refusal("verify", folder)


@pytest.mark.parametrize(("name", "recipe"), WRITTEN)
def test_our_folder_verifies_and_scores_from_its_files_as_its_run_does(
    name, recipe, tiny, ours, text
):
    folder = ours(name, recipe)
    assert "values equal the run's" in distquant("verify", folder).out
    scores = distquant("eval", folder, "--reference", tiny(name, **SIZES), *text, "--json").out
    own = json.loads(distquant("eval", folder.parent.parent, *text, "--json").out)
    assert json.loads(scores)["folders"][0]["kl"] == pytest.approx(own["kl"], rel=0.02)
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
