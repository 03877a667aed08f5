"""An export is the source with other weights: its task, its heads and its side files stay."""

import json

import models
import pytest
import torch
import transformers
from helpers import distquant, refusal, relative_error
from safetensors.torch import load_file


def save_as(auto_class, folder, tied):
    """Save a tiny Qwen3 as the model that one of transformers' auto classes builds."""
    config = models.random_model("qwen3", tie_word_embeddings=tied, pad_token_id=1).config
    getattr(transformers, auto_class).from_config(config).save_pretrained(folder)
    models.tokenizer().save_pretrained(folder)
    return folder


def outputs(auto_class, folder):
    loader = getattr(transformers, auto_class)
    model, info = loader.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values()), info
    return model(models.some_tokens())[0].detach()


@pytest.mark.parametrize(
    ("auto_class", "tied"),
    [
        ("AutoModelForSequenceClassification", True),
        ("AutoModelForTokenClassification", False),
        ("AutoModel", False),
    ],
)
def test_a_classifier_or_an_embedding_model_stays_one(auto_class, tied, data, tmp_path):
    source = save_as(auto_class, tmp_path / "model", tied)
    command = ("quantize", source, "--out", tmp_path / "run", *data)
    assert "would make a text generator" in refusal(*command, "--export", "tensorrt-llm")
    assert "--rotate would change" in refusal(*command, "--rotate")
    assert "next token's probabilities" in refusal(*command, "--rounding", "best")
    distquant(*command, "--recipe", "int8", "--keep-float", "1.mlp.down_proj")
    export = tmp_path / "run/exports/hf-int8"
    before, after = (json.loads((f / "config.json").read_text()) for f in (source, export))
    assert after["architectures"] == before["architectures"]
    assert 0 < relative_error(outputs(auto_class, export), outputs(auto_class, source)) < 0.05
    distquant("verify", tmp_path / "run")
    assert "no perplexity" in refusal("eval", tmp_path / "run", *data)


def test_pooling_and_a_servers_plugin_are_carried_over(tmp_path):
    source = save_as("AutoModel", tmp_path / "model", tied=True)
    files = {
        "modules.json": json.dumps([{"path": ""}, {"path": "1_Pooling"}]),
        "1_Pooling/config.json": '{"pooling_mode_lasttoken": true}',
        "config_sentence_transformers.json": "{}",
        "qwen3coder_tool_parser.py": "",
        "tool_chat_template_qwen.jinja": "",
    }
    for name in (*files, "1_Pooling/notes.txt", "checkpoint-500/config.json", "optimizer.pt"):
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(files.get(name, "private"))
    distquant("quantize", source, "--out", tmp_path / "run", "--recipe", "w8")
    export = tmp_path / "run/exports/hf-w8"
    assert all((export / name).read_text() == text for name, text in files.items())
    assert not any(p.read_bytes() == b"private" for p in export.rglob("*") if p.is_file())
    assert "text generator" in refusal("export", tmp_path / "run", "--to", "mediapipe")


def test_a_tensor_that_no_block_uses_is_kept(tmp_path):
    source = models.save_model("llama", tmp_path / "model")
    head = {"v_head.summary.weight": torch.randn(1, 64)}
    models.edit_tensors(source, lambda tensors: tensors | head)
    output = distquant(
        "quantize", source, "--out", tmp_path / "run", "--export", "hf:w8", "--export", "meta"
    )
    kept = load_file(tmp_path / "run/exports/hf-w8/model.safetensors")
    assert all(torch.equal(kept[name], tensor) for name, tensor in head.items())
    assert output.out.count("Left out, as no block uses it: v_head.summary.weight") == 1
