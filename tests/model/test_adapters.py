"""A LoRA adapter as the model. PEFT's own merge is the oracle."""

import json
import shutil

import models
import peft
import pytest
import torch
from helpers import digests, distquant, refusal
from hub_standin import model_repository, point_at, serve
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from distquant.errors import UserError
from distquant.model.formats.hub import locate
from distquant.model.opening import open_source

KINDS = {
    "plain": ("llama", {"target_modules": "all-linear"}),
    "patterns": (
        "llama",
        {
            "target_modules": ["q_proj", "v_proj", "down_proj"],
            "use_rslora": True,
            "rank_pattern": {"v_proj": 2},
            "alpha_pattern": {r"1\.mlp\.down_proj": 64},
        },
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
    """Save an adapter with random weights in `folder`, and return PEFT's model.

    The vocabulary first gains `grown` tokens.
    """
    model = models.load(base, dtype)
    if grown:
        model.resize_token_embeddings(models.VOCAB + grown)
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
    for name in want:
        assert torch.equal(got[name].float(), want[name].float()), name


@pytest.mark.parametrize("kind", KINDS)
def test_an_adapter_gives_the_tensors_of_pefts_merged_model(kind, tiny, data, tmp_path):
    family, settings = KINDS[kind]
    dtype = torch.bfloat16 if kind == "patterns" else torch.float32
    overrides = {"tie_word_embeddings": False} if family == "llama" else {}
    grown = 8 if kind == "grown" else 0
    model = train(
        tiny(family, dtype=dtype, **overrides), tmp_path / "adapter", dtype, grown, **settings
    )

    recipe = ("float", "--smooth", "all") if family == "gpt2" else ("fp8",)
    flags = (*data, "--recipe", *recipe)
    got = exported(tmp_path / "adapter", tmp_path / "a", *flags)
    want = exported(merged_by_peft(model, tmp_path / "merged"), tmp_path / "b", *flags)
    assert_same(got, want)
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
    ours = models.load(tmp_path / "out")
    tokens = models.some_tokens()
    torch.testing.assert_close(ours(tokens).logits, model(tokens).logits, atol=1e-4, rtol=1e-4)
    assert ours.config.tie_word_embeddings == tied


def test_an_adapter_beside_its_base_or_on_a_hub_base_gives_one_export(tiny, tmp_path, monkeypatch):
    adapter = tmp_path / "adapter"
    train(tiny(), adapter)
    want = exported(adapter, tmp_path / "a", "--recipe", "w8")
    beside = shutil.copytree(tiny(), tmp_path / "both")
    shutil.copytree(adapter, beside, dirs_exist_ok=True)
    assert_same(exported(beside, tmp_path / "b", "--recipe", "w8"), want)

    edit_settings(adapter, base_model_name_or_path="org/base")
    models.tokenizer().save_pretrained(adapter)
    (adapter / "chat_template.jinja").write_text("{{ messages }}")
    with serve({"org/base": model_repository(tiny())}) as hub:
        point_at(hub.url, monkeypatch, tmp_path)
        assert_same(exported(adapter, tmp_path / "c", "--recipe", "w8"), want)
    export = tmp_path / "c/exports/hf-w8"
    assert digests(export).keys() >= {"chat_template.jinja", "generation_config.json"}
    assert "base_model: org/base" in (export / "README.md").read_text()


def edit_settings(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_another_training_is_another_model(tiny, tmp_path):
    adapter = tmp_path / "adapter"
    train(tiny(), adapter)
    command = ("quantize", adapter, "--out", tmp_path / "run", "--recipe", "w8")
    distquant(*command)
    assert "Kept" in distquant(*command).out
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
    adapter = tmp_path / "adapter"
    train(tiny(), adapter)
    if "WIDER" in changes.values():
        changes = {"base_model_name_or_path": str(tiny(hidden_size=256))}
    edit_settings(adapter, **changes)
    assert words in refusal("quantize", adapter, "--out", tmp_path / "run", "--recipe", "w8")


def opened(folder):
    return open_source(locate(str(folder)))


def assert_computes(source_folder, model, out):
    """Assert that an adapter's float export gives the logits of the model that was trained."""
    distquant("convert", source_folder, "--to", "hf", "--out", out)
    tokens = models.some_tokens()
    want = model(input_ids=tokens).logits
    torch.testing.assert_close(
        models.load(out)(input_ids=tokens).logits, want, atol=1e-4, rtol=1e-4
    )


def edit_adapter(folder, change):
    path = folder / "adapter_model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(change(tensors), path)


def without(words):
    return lambda tensors: {name: t for name, t in tensors.items() if words not in name}


def emptied(words):
    return lambda tensors: tensors | {name: torch.zeros(0) for name in tensors if words in name}


def repeated(old, new):
    return lambda tensors: tensors | {n.replace(old, new): t.clone() for n, t in tensors.items()}


@pytest.fixture(scope="module")
def trained(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    settings = {"target_modules": ["q_proj", "down_proj"], "modules_to_save": ["lm_head", "norm"]}
    train(tiny("qwen2"), folder, bias="all", **settings)
    return folder


@pytest.fixture
def adapter(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "adapter")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (without(""), "none of its LoRA's tensors"),
        (without("lm_head"), "lacks lm_head.weight"),
        (without("model.norm"), "lacks model.norm.weight"),
        (without("layers.2."), "lacks the LoRA of model.layers.2.self_attn.q_proj"),
        (without("down_proj"), "lacks the LoRA of model.layers.0.mlp.down_proj"),
        (without("1.self_attn.k_proj"), "lacks model.layers.1.self_attn.k_proj.bias"),
        (without("0.mlp.down_proj.lora_B"), "one matrix B for model.layers.0.mlp.down_proj"),
        (emptied("lora_"), "has no values in"),
        (emptied("lm_head"), "has no values in base_model.model.lm_head.weight"),
        (repeated("q_proj.lora", "o_proj.lora"), "o_proj, which its adapter_config.json doesn't"),
        (repeated("model.layers", "layers"), "which are one tensor of its base"),
        (repeated("lora_A.weight", "lora_magnitude_vector"), "which its base lacks"),
    ],
)
def test_an_adapter_must_hold_just_what_it_says_it_trained(change, words, adapter):
    edit_adapter(adapter, change)
    with pytest.raises(UserError, match=words):
        opened(adapter)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"lora_alpha": None}, "`lora_alpha` is None"),
        ({"lora_alpha": "16"}, "an alpha is a number"),
        ({"alpha_pattern": {"*q_proj": 4}}, "no regular expression"),
        ({"alpha_pattern": {"q_proj": None}}, "an alpha is a number"),
        ({"rank_pattern": ["q_proj"]}, "must map patterns"),
        ({"r": 8}, "a rank of 4"),
        ({"use_rslora": "false"}, "true or false"),
        ({"target_modules": "(q_proj"}, "no regular expression"),
        ({"modules_to_save": "lm_head"}, "must list modules"),
        ({"layers_to_transform": [0, 1]}, "LoRA on model.layers.2"),
        ({"init_lora_weights": "astra"}, "began from astra"),
        ({"use_next_years_trick": True}, "`use_next_years_trick`"),
    ],
)
def test_each_adapter_setting_is_used_or_refused(changes, words, adapter):
    edit_settings(adapter, **changes)
    with pytest.raises(UserError, match=words):
        opened(adapter)


@pytest.mark.parametrize(
    ("family", "grown", "settings"),
    [
        ("llama4", 0, {"target_modules": r".*language_model.*\.q_proj"}),
        ("gemma3", 0, {"target_modules": r"model\.language_model\.layers\.[01]\..*\.q_proj"}),
        ("qwen2", 0, {"target_modules": ["q_proj", "v_proj"], "layers_to_transform": [1]}),
        ("qwen2", 0, {"target_modules": "all-linear", "exclude_modules": ["0.mlp.up_proj"]}),
        ("qwen2", 0, {"target_modules": ["q_proj"], "bias": "lora_only"}),
        ("qwen2", 0, {"target_modules": ["q_proj", "up_proj"], "modules_to_save": ["mlp"]}),
        ("llama-biased-tied", 8, {"target_modules": ["embed_tokens"]}),
        (
            "llama-biased-tied",
            0,
            {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        ),
        ("llama-biased-tied", 0, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    ],
)
def test_whatever_peft_selects_is_merged_there(family, grown, settings, tiny, tmp_path):
    model = train(tiny(family), tmp_path / "adapter", grown=grown, **settings)
    assert_computes(tmp_path / "adapter", model, tmp_path / "out")


def test_llama_4s_tower_and_language_model_get_a_lora_each(tiny, tmp_path):
    model = train(tiny("llama4"), tmp_path / "adapter", target_modules=["q_proj"])
    source = opened(tmp_path / "adapter")
    state = model.merge_and_unload().state_dict()
    merged = {name: tensor for name, tensor in state.items() if "q_proj.weight" in name}
    assert any(name.startswith("vision_model.") for name in merged)
    for name, want in merged.items():
        got = source.read_unused(name) if name in source.tower_tensors else source.read(name)
        torch.testing.assert_close(got, want)


def test_an_adapter_beside_its_merged_model_is_not_merged_again(tiny, tmp_path):
    folder = tmp_path / "both"
    merged_by_peft(train(tiny(), folder), folder)
    name = "model.layers.1.self_attn.q_proj.weight"
    assert torch.equal(opened(folder).read(name), load_file(folder / "model.safetensors")[name])

    models.edit_tensors(folder, lambda tensors: {n: 2 * t for n, t in tensors.items()})
    with pytest.raises(UserError, match=r"can't tell whether those hold the adapter.* is neither"):
        opened(folder)
    edit_settings(folder, base_model_name_or_path="/gone/base")
    with pytest.raises(UserError, match="can't tell whether those hold the adapter"):
        opened(folder)
    edit_settings(folder, base_model_name_or_path=str(folder))
    assert opened(folder).adapter_digest


def test_one_shard_of_a_hub_base_tells_whether_it_is_merged(tiny, tmp_path, monkeypatch):
    folder = tmp_path / "both"
    merged_by_peft(train(tiny(), folder), folder)
    edit_settings(folder, base_model_name_or_path="org/base")
    models.load(tiny()).save_pretrained(tmp_path / "base", max_shard_size="100KB")
    with serve({"org/base": model_repository(tmp_path / "base")}) as hub:
        point_at(hub.url, monkeypatch, tmp_path)
        source = open_source(locate(str(folder), str(tmp_path / "cache")))
    assert source.adapter_digest is None
    assert len(list((tmp_path / "cache").rglob("model-*.safetensors"))) == 1


def test_a_config_beside_an_adapter_is_the_one_that_it_was_trained_under(tiny, tmp_path):
    longer = shutil.copytree(tiny(), tmp_path / "longer")
    models.edit_config(
        longer, rope_parameters={"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}
    )
    folder = tmp_path / "adapter"
    model = train(longer, folder)
    edit_settings(folder, base_model_name_or_path=str(tiny()))
    fingerprint = opened(folder).fingerprint

    shutil.copy(tiny() / "config.json", folder)
    models.edit_config(folder, use_cache=False, pad_token_id=3, attention_dropout=0.1)
    assert opened(folder).fingerprint == fingerprint
    shutil.copy(longer / "config.json", folder)
    assert_computes(folder, model, tmp_path / "out")
    models.edit_config(folder, vocab_size=models.VOCAB + 2)
    with pytest.raises(UserError, match="lacks the embedding of"):
        opened(folder)
    models.edit_config(folder, model_type="mistral", vocab_size=models.VOCAB)
    with pytest.raises(UserError, match="is of another model than its base"):
        opened(folder)


@pytest.mark.parametrize("has_settings", [True, False])
@pytest.mark.parametrize("recorded_in", ["tokenizer", "config"])
def test_the_export_stops_at_a_new_end_token(recorded_in, has_settings, tiny, tmp_path):
    base = shutil.copytree(tiny(), tmp_path / "base")
    if not has_settings:
        (base / "generation_config.json").unlink()
    folder = tmp_path / "adapter"
    train(base, folder)
    if recorded_in == "tokenizer":
        tokenizer = AutoTokenizer.from_pretrained(base)
        tokenizer.eos_token = tokenizer.convert_ids_to_tokens(5)
        tokenizer.save_pretrained(folder)
    else:
        shutil.copy(base / "config.json", folder)
        models.edit_config(folder, eos_token_id=5)
    distquant("convert", folder, "--to", "hf", "--out", tmp_path / "out")
    model = models.load(tmp_path / "out")
    for end in (5, 0):  # The base's end token, 0, must still end a text too.
        text = model.generate(
            torch.tensor([[7, 8]]), max_new_tokens=4, sequence_bias=[[[end], 99.0]]
        )
        assert text[0].tolist() == [7, 8, end]


def test_an_adapters_small_files_count_without_a_whole_tokenizer(adapter):
    (adapter / "chat_template.jinja").write_text("tuned")
    (adapter / "generation_config.json").write_text('{"top_k": 7}')
    source = opened(adapter)
    assert source.tokenizer().chat_template == "tuned"
    assert source.side_files()["generation_config.json"].read_text() == '{"top_k": 7}'


def test_an_adapter_that_acts_only_on_audio_is_not_merged(adapter, tiny):
    shutil.copytree(tiny("qwen2"), adapter, dirs_exist_ok=True)
    models.edit_config(adapter, has_lora_adapter=True)
    with pytest.raises(UserError, match="only to prompts with audio"):
        opened(adapter)


def test_a_whole_model_with_its_wrappers_on_is_told_to_merge(tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    save_file(train(tiny(), tmp_path / "adapter").state_dict(), folder / "model.safetensors")
    with pytest.raises(UserError, match=r"neither merged nor apart.*merge_and_unload"):
        opened(folder)


def test_a_config_only_source_still_identifies_its_adapter(adapter, tiny, tmp_path):
    base = shutil.copytree(tiny("qwen2"), tmp_path / "base")
    edit_settings(adapter, base_model_name_or_path=str(base))
    digest = opened(adapter).adapter_digest

    (base / "model.safetensors").unlink()
    source = open_source(locate(str(adapter)), weights=False)
    assert not source.has_weights
    assert digest and source.adapter_digest == digest
