"""Models as they come: every kind of weight file, and every way that one can be wrong."""

import json
import shutil

import models
import pytest
import torch
from helpers import digests, distquant, refusal, relative_error
from safetensors.torch import load_file, save_file


@pytest.fixture
def model(tiny, tmp_path):
    """A copy that a test may change."""
    return shutil.copytree(tiny(), tmp_path / "model")


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, change):
    tensors = {n: t.clone() for n, t in load_file(folder / "model.safetensors").items()}
    save_file(change(tensors) or tensors, folder / "model.safetensors")


def refused(model, *flags):
    out = model.parent / "run"
    message = refusal("quantize", model, "--out", out, *flags)
    assert not out.exists()
    return message


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("kind", ["safetensors", "bin", "old bin"])
def test_every_kind_of_weight_file_gives_the_same_export(kind, shards, tiny, model, data, tmp_path):
    tensors = {n: t.clone() for n, t in load_file(model / "model.safetensors").items()}
    (model / "model.safetensors").unlink()
    whole = "model.safetensors" if kind == "safetensors" else "pytorch_model.bin"
    files = {n: whole if shards == 1 else f"{i % shards}-{whole}" for i, n in enumerate(tensors)}
    for file in set(files.values()):
        part = {name: tensor for name, tensor in tensors.items() if files[name] == file}
        if kind == "safetensors":
            save_file(part, model / file)
        else:
            # Pickles may hold views: transposed, and in the middle of a larger storage.
            part = {n: torch.stack([t.t(), t.t()])[1].t() for n, t in part.items()}
            torch.save(part, model / file, _use_new_zipfile_serialization=kind == "bin")
    if shards > 1:
        (model / f"{whole}.index.json").write_text(json.dumps({"weight_map": files}))
    for source, out in ((model, "got"), (tiny(), "want")):
        distquant("quantize", source, "--out", tmp_path / out, "--recipe", "int8", *data)
    assert digests(tmp_path / "got/exports") == digests(tmp_path / "want/exports")


def test_gpt2_names_without_their_prefix(tiny, tmp_path):
    model = shutil.copytree(tiny("gpt2"), tmp_path / "model")
    mask = {"h.0.attn.bias": torch.ones(1, 1, 4, 4)}
    edit_tensors(
        model, lambda ts: {n.removeprefix("transformer."): t for n, t in ts.items()} | mask
    )
    output = distquant("quantize", model, "--out", tmp_path / "run", "--recipe", "float")
    assert "Warning" not in output.err
    tokens, exported = models.some_tokens(), models.load(tmp_path / "run/exports/hf-float")
    assert torch.equal(exported(tokens).logits, models.load(tiny("gpt2"))(tokens).logits)


def test_a_stored_head_wins_over_a_config_that_says_tied(tiny, model, tmp_path):
    edit_config(model, tie_word_embeddings=True)
    distquant("quantize", model, "--out", tmp_path / "run", "--recipe", "float")
    tokens, exported = models.some_tokens(), models.load(tmp_path / "run/exports/hf-float")
    assert torch.equal(exported(tokens).logits, models.load(tiny())(tokens).logits)


@pytest.mark.parametrize("flags", [("--alpha", "auto"), ("--alpha", "0.5"), ("--alpha", "1")])
def test_dead_channels_give_finite_positive_scales(flags, model, data, tmp_path):
    def deaden(tensors):
        block = {n.removeprefix("model.layers.1."): t for n, t in tensors.items()}
        block["input_layernorm.weight"][5] = 0
        block["mlp.up_proj.weight"][7] = 0
        block["mlp.down_proj.weight"][:, 9] = 0
        block["self_attn.v_proj.weight"][:] = 0

    edit_tensors(model, deaden)
    run = tmp_path / "run"
    distquant(
        "quantize",
        model,
        "--out",
        run,
        "--recipe",
        "int8-static",
        "--kv-cache",
        "fp8",
        *data,
        *flags,
    )
    tensors = load_file(run / "exports/hf-int8-static/model.safetensors")
    assert all(t.isfinite().all() and (t > 0).all() for n, t in tensors.items() if "scale" in n)
    assert not tensors["model.layers.1.mlp.up_proj.weight"][7].any()
    assert tensors["model.layers.1.input_layernorm.weight"][5] == 0
    tokens = models.some_tokens()
    logits = [models.load(f)(tokens).logits for f in (run / "exports/hf-int8-static", model)]
    assert relative_error(*logits) < 0.2


class Trap:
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
    own = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "tokenization_own.Own"]}}
    path.write_text(json.dumps(json.loads(path.read_text()) | own))
    edit_config(model, auto_map={"AutoModelForCausalLM": "tokenization_own.Own"})
    message = refused(model, *data)
    assert "own model code" in message and "--trust-remote-code" in message
    assert not (tmp_path / "ran").exists()
    distquant("quantize", model, "--out", tmp_path / "b", *data, "--trust-remote-code")
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "mamba"}, "unknown family `mamba`"),
        ({"quantization_config": {"quant_method": "gptq"}}, "already quantized"),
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


def test_overflow_in_float16_names_the_block_and_the_remedy(model, data, tmp_path):
    def enlarge(tensors):
        for name in ("gate", "up"):
            tensors[f"model.layers.1.mlp.{name}_proj.weight"] *= 3000

    edit_tensors(model, enlarge)
    output = distquant(
        "quantize", model, "--out", tmp_path / "a", "--dtype", "float16", *data, status=2
    )
    assert "Block 1 has a non-finite activation at mlp_out" in output.err
    assert "--dtype bfloat16" in output.err and not (tmp_path / "a/exports").exists()


def test_a_non_finite_weight_is_named(model, tmp_path):
    edit_tensors(
        model, lambda ts: ts["model.layers.2.mlp.up_proj.weight"][0].fill_(torch.nan) is None
    )
    output = distquant("quantize", model, "--out", tmp_path / "a", "--recipe", "w8", status=2)
    assert "Block 2 has a non-finite value in up.weight" in output.err
