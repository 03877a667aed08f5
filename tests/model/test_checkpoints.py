"""Models as they come: every kind of weight file, and every way that one can be wrong."""

import gc
import json
import shutil
from pathlib import Path

import models
import psutil
import pytest
import torch
from helpers import digests, distquant, refusal, relative_error
from models import edit_config, edit_tensors
from safetensors.torch import load_file

from distquant.model.formats.hub import locate
from distquant.model.opening import open_source


@pytest.fixture
def model(tiny, tmp_path):
    """A copy that a test may change."""
    return shutil.copytree(tiny(), tmp_path / "model")


def fill_tensor(model, name, index, value):
    """Set `tensor[index]` to a value in one of the model's saved tensors."""

    def fill(tensors):
        tensors[name][index] = value

    edit_tensors(model, fill)


def refused(model, *flags):
    """Return the message with which `quantize` refuses a model, before it makes a run folder."""
    out = model.parent / "run"
    message = refusal("quantize", model, "--out", out, *flags)
    assert not out.exists()
    return message


def test_gpt2_names_without_their_prefix(tiny, tmp_path):
    model = shutil.copytree(tiny("gpt2"), tmp_path / "model")

    def as_published(tensors):
        renamed = {name.removeprefix("transformer."): tensor for name, tensor in tensors.items()}
        renamed["h.0.attn.bias"] = torch.ones(1, 1, 4, 4)  # Old checkpoints store the causal mask.
        return renamed

    edit_tensors(model, as_published)
    output = distquant("quantize", model, "--out", tmp_path / "run", "--recipe", "float")
    assert "Warning" not in output.err
    tokens = models.some_tokens()
    exported = models.load(tmp_path / "run/exports/hf-float")
    assert torch.equal(exported(tokens).logits, models.load(tiny("gpt2"))(tokens).logits)


def test_a_stored_head_wins_over_a_config_that_says_tied(tiny, model, tmp_path):
    edit_config(model, tie_word_embeddings=True)
    distquant("quantize", model, "--out", tmp_path / "run", "--recipe", "float")
    tokens = models.some_tokens()
    exported = models.load(tmp_path / "run/exports/hf-float")
    assert torch.equal(exported(tokens).logits, models.load(tiny())(tokens).logits)


class Trap:
    """An object that creates a file if it is ever unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_pickle_never_runs_code(model, tmp_path):
    (model / "model.safetensors").unlink()
    torch.save({"x": Trap(tmp_path / "ran")}, model / "pytorch_model.bin")
    assert "never runs a pickle's code" in refused(model)
    assert not (tmp_path / "ran").exists()


def test_repository_code_runs_only_when_trusted(model, data, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")
    )
    (model / "tokenization_own.py").write_text(
        f"open({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "from transformers import PreTrainedTokenizerFast\n"
        "class Own(PreTrainedTokenizerFast): pass\n"
    )
    path = model / "tokenizer_config.json"
    custom_code = {
        "tokenizer_class": "Own",
        "auto_map": {"AutoTokenizer": [None, "tokenization_own.Own"]},
    }
    path.write_text(json.dumps(json.loads(path.read_text()) | custom_code))
    message = refused(model, *data)
    assert "--trust-remote-code" in message
    assert not (tmp_path / "ran").exists()
    distquant("quantize", model, "--out", tmp_path / "b", *data, "--trust-remote-code")
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "mamba"}, "lacks the tensor backbone.embeddings.weight"),
        ({"num_hidden_layers": 0}, "`num_hidden_layers` 0, and distquant takes from 1 to 1,000"),
        ({"num_hidden_layers": 10_000_000}, "takes from 1 to 1,000"),
        ({"hidden_act": "SILU"}, "it knows no 'SILU'"),
        ({"is_causal": False}, "attends both ways"),
        ({"head_dim": 10**10}, "`head_dim`"),
        ({"auto_map": {"AutoModelForCausalLM": "own.ScaledLlama"}}, "the class ScaledLlama"),
        ({"auto_map": {"AutoModel": "other/repo--own.Encoder"}}, "the class Encoder"),
        ({"intermediate_size": 96}, "config.json implies [96, 64]"),
        ({"num_hidden_layers": 4}, "lacks the tensor model.layers.3"),
        ({"num_hidden_layers": 2}, "has 2 blocks"),
        ({"hidden_size": "wide"}, "transformers rejects config.json"),
    ],
)
def test_a_wrong_config_is_named(changes, words, model):
    edit_config(model, **changes)
    assert words in refused(model)


def test_unlabelled_codes_count_as_quantized(model):
    name = "model.layers.0.mlp.up_proj.weight"
    edit_tensors(model, lambda tensors: tensors | {name: tensors[name].to(torch.float8_e4m3fn)})
    assert "already quantized" in refused(model)


@pytest.mark.parametrize(
    ("file", "words"),
    [
        ("config.json", "no config.json"),
        ("model.safetensors", "no weights"),
        ("tokenizer*", "tokenizer.json"),
    ],
)
def test_a_missing_file_is_named(file, words, model, data):
    for path in model.glob(file):
        path.unlink()
    assert words in refused(model, *data)


def test_a_truncated_shard_is_named(model):
    path = model / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    assert "model.safetensors is missing, cut short or damaged" in refused(model)


def test_a_missing_folder_is_named(tmp_path):
    assert "No such model" in refused(tmp_path / "absent")


def test_a_tokenizer_from_another_model_is_named(tiny, data, tmp_path):
    message = refusal("quantize", tiny(vocab_size=100), "--out", tmp_path, *data)
    assert "100 embeddings" in message


def test_a_non_finite_weight_is_named(model, tmp_path):
    fill_tensor(model, "model.layers.2.mlp.up_proj.weight", 0, torch.nan)
    output = distquant("quantize", model, "--out", tmp_path / "a", "--recipe", "w8", status=2)
    assert "Block 2 has a non-finite value in up.weight" in output.err


@pytest.mark.parametrize("target", ["hf", "tensorrt-llm", "npz", "meta", "mediapipe"])
def test_a_non_finite_final_norm_reaches_no_export(target, model, tmp_path):
    fill_tensor(model, "model.norm.weight", 0, torch.inf)
    flags = ("--export", target, "--recipe", "int8-npu" if target == "npz" else "float")
    output = distquant(
        "quantize", model, "--out", tmp_path / "a", *flags, "--smooth", "none", status=2
    )
    assert "non-finite value in final_norm.weight" in output.err
    assert not list(tmp_path.glob("a/exports/*"))


def test_own_code_is_taken_only_where_transformers_has_the_same_model(model, tmp_path):
    edit_config(model, auto_map={"AutoModelForCausalLM": "own.LlamaForCausalLM"})
    edit_tensors(model, lambda tensors: tensors | {"mtp.fc.weight": torch.ones(2, 2)})
    output = distquant("quantize", model, "--out", tmp_path / "same", "--recipe", "w8")
    exported = load_file(tmp_path / "same/exports/hf-w8/model.safetensors")
    assert "Warning" not in output.err
    assert torch.equal(exported["mtp.fc.weight"], torch.ones(2, 2))
    edit_tensors(model, lambda tensors: tensors | {"lm_head.bias": torch.ones(models.VOCAB)})
    assert "own model code, with the tensor lm_head.bias" in refused(model)


def test_labels_that_a_merge_kept_are_no_reason_to_refuse(tiny, model, tmp_path):
    edit_config(model, quantization_config={"quant_method": "bitsandbytes", "load_in_4bit": True})
    for source, out in ((model, "got"), (tiny(), "want")):
        distquant("quantize", source, "--out", tmp_path / out, "--recipe", "float")
    assert digests(tmp_path / "got/exports") == digests(tmp_path / "want/exports")
    name = "model.layers.0.mlp.up_proj."

    def add_codes(tensors):
        tensors[name + "qweight"] = tensors.pop(name + "weight").int()

    edit_tensors(model, add_codes)
    assert f"in a format that distquant doesn't read: it holds {name}qweight" in refused(model)


@pytest.mark.parametrize("command", ["quantize --recipe w8", "quantize", "convert --to meta"])
def test_a_tokenizer_far_smaller_than_the_embedding_is_refused(command, tiny, data, tmp_path):
    name, *flags = command.split()
    if command == "quantize":  # The default recipe needs text.
        flags += data
    message = refusal(name, tiny(vocab_size=4096), "--out", tmp_path / "out", *flags)
    assert "tokens, and its embedding 4,096" in message


@pytest.mark.parametrize("target", ["hf", "meta", "meta-chunks"])
@pytest.mark.parametrize(("value", "dtype"), [(1e7, "float16"), (torch.nan, "auto")])
def test_a_conversion_writes_no_non_finite_value(value, dtype, target, model, tmp_path):
    fill_tensor(model, "model.layers.0.mlp.up_proj.weight", 9, value)
    command = ("convert", model, "--to", target, "--dtype", dtype, "--out", tmp_path / "out")
    assert "non-finite value in model.layers.0.mlp.up_proj.weight" in refusal(*command)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_a_huge_weight_is_named(model, data, tmp_path):
    fill_tensor(model, "model.layers.1.mlp.down_proj.weight", (0, 0), 1e30)
    output = distquant(
        "quantize", model, "--out", tmp_path / "a", "--recipe", "int8", *data, status=2
    )
    assert "Block 1 overflows" in output.err
    assert "1e+30, in down.weight" in output.err


def test_a_file_is_opened_once_and_only_a_tensors_bytes_are_mapped(model):
    path = model / "model.safetensors"
    source = open_source(locate(str(model)))

    def mapped_bytes():
        total = 0
        for line in Path("/proc/self/maps").read_text().splitlines():
            if str(path) in line:
                start, end = line.split()[0].split("-")
                total += int(end, 16) - int(start, 16)
        return total

    blocks = [source.block(index) for index in range(3)]
    assert [file.path for file in psutil.Process().open_files()].count(str(path)) == 1
    assert 0 < mapped_bytes() < 1.1 * path.stat().st_size
    assert torch.equal(
        blocks[2]["up.weight"], models.load(model).model.layers[2].mlp.up_proj.weight
    )
    del blocks
    gc.collect()
    assert mapped_bytes() == 0


@pytest.mark.parametrize("name", ["model.gguf", "Model.Q4_K_M.GGUF"])
def test_gguf_says_where_to_start_from(name, tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    (folder / name).write_bytes(b"GGUF")
    for given in (folder, folder / name):
        assert "Pass the Hugging Face model that it was made from" in refused(given)


def test_a_folder_has_no_revision(model):
    assert "Leave out --revision" in refused(model, "--revision", "v2")


def test_experts_that_were_saved_fused_give_the_same_export(tiny, data, tmp_path):
    fused = shutil.copytree(tiny("mixtral"), tmp_path / "fused")
    models.random_model("mixtral").save_pretrained(fused, save_original_format=False)
    assert "model.layers.0.mlp.experts.gate_up_proj" in load_file(fused / "model.safetensors")
    for source, out in ((fused, "got"), (tiny("mixtral"), "want")):
        distquant("quantize", source, "--out", tmp_path / out, *data)
    assert digests(tmp_path / "got/exports") == digests(tmp_path / "want/exports")


@pytest.mark.parametrize("published_names", [True, False])
def test_a_vision_model_keeps_its_tower_and_still_sees(published_names, tiny, tmp_path):
    source = shutil.copytree(tiny("gemma3"), tmp_path / "model")
    models.random_model("gemma3").save_pretrained(source, save_original_format=published_names)
    (source / "preprocessor_config.json").write_text("{}")
    distquant("quantize", source, "--out", tmp_path / "run", "--recipe", "w8")
    folder = tmp_path / "run/exports/hf-w8"
    original = models.load(source)
    exported = models.load(folder)
    tokens = models.some_tokens()
    image = torch.randn(1, 3, 16, 16)
    tokens[0, 2:6] = original.config.image_token_index
    want = original(tokens, pixel_values=image)
    got = exported(tokens, pixel_values=image)
    assert torch.equal(got.image_hidden_states, want.image_hidden_states)
    assert 0 < relative_error(got.logits, want.logits) < 0.15
    assert (folder / "preprocessor_config.json").exists()
    distquant("verify", folder)
