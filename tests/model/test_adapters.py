"""A LoRA adapter as the model. PEFT's own merge is the oracle."""

import json
import shutil

import models
import peft
import pytest
import torch
from helpers import digests, distquant, refusal
from hub_standin import model_repository, point_at, serve
from safetensors.torch import load_file

KINDS = {
    "plain": ("llama", {"target_modules": "all-linear"}),
    "patterns": (
        "llama",
        {"target_modules": ["q_proj", "v_proj", "down_proj"], "use_rslora": True}
        | {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"1\.mlp\.down_proj": 64}},
    ),
    "saved": ("llama", {"modules_to_save": ["lm_head", "input_layernorm", "norm"]}),
    "tables": ("llama", {"target_modules": ["embed_tokens", "lm_head", "o_proj"]}),
    "grown": ("llama", {"modules_to_save": ["embed_tokens", "lm_head"]}),
    "fused": ("phi3", {"target_modules": ["qkv_proj", "gate_up_proj"]}),
    "turned": (
        "gpt2",
        {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True, "bias": "all"},
    ),
    "vision": ("gemma3", {"target_modules": ["q_proj"]}),
    "traced": ("qwen3_5_moe", {"target_modules": ["q_proj", "out_proj"]}),
}


def train(base, folder, dtype=torch.float32, grown=0, **settings):
    """Saves an adapter with random weights in `folder`, and gives PEFT's model."""
    model = models.load(base, dtype)
    model.resize_token_embeddings(models.VOCAB + grown) if grown else None
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=12, **settings))
    with torch.no_grad():
        for parameter in (p for p in model.parameters() if p.requires_grad):
            parameter.add_(0.05 * torch.randn_like(parameter))
    model.save_pretrained(folder)
    return model


def merged_by_peft(model, folder):
    model.merge_and_unload().save_pretrained(folder)
    models.tokenizer().save_pretrained(folder)
    return folder


def exported(model, out, *flags):
    distquant("quantize", model, "--out", out, *flags)
    return load_file(next(out.glob("exports/*/model.safetensors")))


def assert_same(got, want):
    assert got.keys() == want.keys()
    assert not [n for n in want if not torch.equal(got[n].float(), want[n].float())]


@pytest.mark.parametrize("kind", KINDS)
def test_it_gives_the_tensors_of_pefts_merged_model(kind, tiny, data, tmp_path):
    (family, settings), dtype = KINDS[kind], torch.bfloat16 if kind == "patterns" else torch.float32
    base = tiny(family, dtype=dtype, **{"tie_word_embeddings": False} if family == "llama" else {})
    model = train(base, tmp_path / "adapter", dtype, 8 * (kind == "grown"), **settings)
    flags = (*data, "--recipe", *(("float", "--smooth", "all") if family == "gpt2" else ("fp8",)))
    got = exported(tmp_path / "adapter", tmp_path / "a", *flags)
    assert_same(got, exported(merged_by_peft(model, tmp_path / "merged"), tmp_path / "b", *flags))
    assert "values equal" in distquant("verify", tmp_path / "a").out


@pytest.mark.parametrize(
    ("settings", "grown", "tied"),
    [
        ({"modules_to_save": ["lm_head"]}, 0, False),
        ({}, 8, True),
        ({"target_modules": ["embed_tokens"]}, 0, False),
    ],
)
def test_a_tied_model_computes_what_was_trained(settings, grown, tied, tiny, tmp_path):
    model = train(tiny(tie_word_embeddings=True), tmp_path / "adapter", grown=grown, **settings)
    distquant("convert", tmp_path / "adapter", "--to", "hf", "--out", tmp_path / "out")
    ours, tokens = models.load(tmp_path / "out"), models.some_tokens()
    torch.testing.assert_close(ours(tokens).logits, model(tokens).logits, atol=1e-4, rtol=1e-4)
    assert ours.config.tie_word_embeddings == tied


def test_beside_whole_weights_on_a_hub_base_and_with_its_own_tokenizer(tiny, tmp_path, monkeypatch):
    train(tiny(), adapter := tmp_path / "adapter")
    want = exported(adapter, tmp_path / "a", "--recipe", "w8")
    shutil.copytree(
        adapter, beside := shutil.copytree(tiny(), tmp_path / "both"), dirs_exist_ok=True
    )
    assert_same(exported(beside, tmp_path / "b", "--recipe", "w8"), want)

    edit_settings(adapter, base_model_name_or_path="org/base")
    models.tokenizer().save_pretrained(adapter)
    (adapter / "chat_template.jinja").write_text("{{ messages }}")
    with serve({"org/base": model_repository(tiny())}) as hub:
        point_at(hub.url, monkeypatch, tmp_path)
        assert_same(exported(adapter, tmp_path / "c", "--recipe", "w8"), want)
    files = digests(export := tmp_path / "c/exports/hf-w8")
    assert files.keys() >= {"chat_template.jinja", "generation_config.json"}
    assert "base_model: org/base" in (export / "README.md").read_text()


def edit_settings(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_another_training_is_another_model(tiny, tmp_path):
    train(tiny(), adapter := tmp_path / "adapter")
    command = ("quantize", adapter, "--out", tmp_path / "run", "--recipe", "w8")
    assert "Kept" in distquant(*command).out + distquant(*command).out
    edit_settings(adapter, lora_alpha=13)
    assert "other weights" in refusal(*command)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"peft_type": "PREFIX_TUNING"}, "PREFIX_TUNING"),
        ({"init_lora_weights": "pissa_niter_4"}, "began from pissa"),
        ({"target_parameters": ["mlp.experts.down_proj"]}, "stacked experts"),
        ({"task_type": "SEQ_CLS"}, "SEQ_CLS"),
        ({"base_model_name_or_path": "/gone/base"}, "Correct `base_model_name_or_path`"),
        ({"base_model_name_or_path": "WIDER"}, "doesn't fit"),
    ],
)
def test_other_kinds_are_refused_by_name(changes, words, tiny, tmp_path):
    train(tiny(), adapter := tmp_path / "adapter")
    if "WIDER" in changes.values():
        changes = {"base_model_name_or_path": str(tiny(hidden_size=256))}
    edit_settings(adapter, **changes)
    assert words in refusal("quantize", adapter, "--out", tmp_path / "run", "--recipe", "w8")
