"""Faults that other quantizers' exports were reported to have, in each target that could too."""

import json
import shutil

import models
import numpy as np
import pytest
import torch
from helpers import distquant, refusal, relative_error
from safetensors.torch import load_file
from tensorrt_llm_runner import engine_logits
from transformers import AutoConfig

QKV = "transformer.layers.0.attention.qkv"
ONE_BLOCK = {"num_hidden_layers": 1}
QWEN2 = ONE_BLOCK | {"num_attention_heads": 4, "use_sliding_window": False}


def export(model, run, target, *flags):
    before = set(run.glob("exports/*"))
    distquant("quantize", model, "--out", run, "--export", target, *flags)
    (folder,) = set(run.glob("exports/*")) - before
    return folder


def ranks(folder):
    return [load_file(path) for path in sorted(folder.glob("rank*.safetensors"))]


def shards(folder):
    return [torch.load(path) for path in sorted(folder.glob("consolidated.*.pth"))]


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def same_logits(folder, model):
    tokens = models.some_tokens() % config_of(model)["vocab_size"]
    return relative_error(engine_logits(folder, tokens), models.load(model)(tokens).logits) < 2e-5


def test_a_tied_head_is_written_from_the_embedding(tiny, tmp_path):
    model = tiny(tie_word_embeddings=True)
    stored = load_file(model / "model.safetensors")
    assert "lm_head.weight" not in stored
    embedding = stored["model.embed_tokens.weight"]

    folder = export(model, tmp_path, "tensorrt-llm:float", "--tp", 2, "--pp", 3)
    *earlier, left, right = ranks(folder)
    assert torch.equal(torch.cat([left["lm_head.weight"], right["lm_head.weight"]]), embedding)
    assert not any("lm_head.weight" in rank for rank in earlier)
    assert not config_of(folder).get("share_embedding_table")  # the last stage has none to share
    assert same_logits(folder, model)

    halves = shards(export(model, tmp_path, "meta", "--shards", 2))
    assert torch.equal(torch.cat([half["output.weight"] for half in halves]), embedding)


@pytest.mark.parametrize(
    ("recipe", "scale"), [("int8", "per_channel_scale"), ("int8-static", "weights_scaling_factor")]
)
def test_kv_heads_are_repeated_with_their_biases_and_scales(recipe, scale, tiny, data, tmp_path):
    model, target = tiny("qwen2", **QWEN2), f"tensorrt-llm:{recipe}"
    (whole,) = ranks(export(model, tmp_path, target, *data))
    folder = export(model, tmp_path, target, *data, "--tp", 4)
    assert config_of(folder)["num_key_value_heads"] == 2
    for kind in ("weight", "bias", scale):
        heads = whole[f"{QKV}.{kind}"].reshape(8, -1)  # q0 to q3, k0, k1, v0, v1
        for rank, own in zip(
            ranks(folder), [(0, 4, 6), (1, 4, 6), (2, 5, 7), (3, 5, 7)], strict=True
        ):
            assert torch.equal(rank[f"{QKV}.{kind}"].reshape(3, -1), heads[list(own)]), kind


def test_metas_shards_repeat_kv_heads_and_say_so(tiny, tmp_path):
    model = tiny(num_attention_heads=4, **ONE_BLOCK)
    folder = export(model, tmp_path, "meta", "--shards", 4)
    assert json.loads((folder / "params.json").read_text())["n_kv_heads"] == 4
    heads = load_file(model / "model.safetensors")["model.layers.0.self_attn.v_proj.weight"].chunk(
        2
    )
    for shard, head in zip(shards(folder), (0, 0, 1, 1), strict=True):
        assert torch.equal(shard["layers.0.attention.wv.weight"], heads[head])


@pytest.mark.parametrize("request_", ["tensorrt-llm:int8 --tp 8", "meta --smooth all --shards 8"])
def test_more_ranks_than_query_heads_are_refused(request_, tiny, data, tmp_path):
    model = tiny(num_attention_heads=4, **ONE_BLOCK)
    message = refusal("quantize", model, "--out", tmp_path, *data, "--export", *request_.split())
    assert "heads" in message and "Use one of 1, 2, 4." in message


@pytest.mark.parametrize("name", ["llama", "gptj"])
def test_an_odd_vocabulary_is_padded_with_zeros(name, tiny, tmp_path):
    model = tiny(name, vocab_size=257, **ONE_BLOCK)
    folder = export(model, tmp_path, "tensorrt-llm:float", "--tp", 2)
    assert config_of(folder)["vocab_size"] == 257
    loaded, files = models.load(model), ranks(folder)
    tables = {f"lm_head.{kind}": tensor for kind, tensor in loaded.lm_head.named_parameters()}
    tables["transformer.vocab_embedding.weight"] = loaded.get_input_embeddings().weight
    for key, table in tables.items():
        assert [len(rank[key]) for rank in files] == [129, 129]
        joined = torch.cat([rank[key] for rank in files])
        assert torch.equal(joined[:257], table) and not joined[257].any()
    assert same_logits(folder, model)


def test_metas_code_cannot_pad_a_vocabulary(tiny, tmp_path):
    flags = ("--out", tmp_path, "--export", "meta", "--shards", 2)
    assert "vocabulary (257)" in refusal("quantize", tiny(vocab_size=257, **ONE_BLOCK), *flags)


@pytest.mark.parametrize(("module", "width"), [("mlp.proj", 160), ("attention.dense", 64)])
def test_partial_outputs_of_a_row_layer_sum_to_the_whole(module, width, tiny, data, tmp_path):
    def output(rank, inputs):
        weight, scale, smoother = (
            rank[f"transformer.layers.0.{module}.{kind}"]
            for kind in ("weight", "per_channel_scale", "smoother")
        )
        return (inputs / smoother) @ weight.float().T * scale

    model, inputs = tiny("qwen2", **QWEN2), torch.randn(5, width)
    (whole,) = ranks(export(model, tmp_path, "tensorrt-llm:int8", *data))
    halves = ranks(export(model, tmp_path, "tensorrt-llm:int8", *data, "--tp", 2))
    assert halves[0][f"transformer.layers.0.{module}.weight"].shape == (64, width // 2)
    torch.testing.assert_close(sum(map(output, halves, inputs.chunk(2, 1))), output(whole, inputs))


def test_partial_outputs_of_metas_shards_sum_to_the_whole(tiny, tmp_path):
    model, inputs = tiny(**ONE_BLOCK), torch.randn(5, 160)
    halves = shards(export(model, tmp_path, "meta", "--shards", 2))
    weights = (half["layers.0.feed_forward.w2.weight"].T for half in halves)
    whole = models.load(model).model.layers[0].mlp.down_proj(inputs)
    torch.testing.assert_close(sum(map(torch.matmul, inputs.chunk(2, 1), weights)), whole)


def with_old_rope_keys(model, folder, scaling):
    """As transformers 4 saved them, which is how most published models have them."""
    config = config_of(shutil.copytree(model, folder))
    del config["rope_parameters"]
    config |= {"rope_theta": 500.0, "rope_scaling": scaling}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("kind", ["linear", "dynamic", "yarn"])
def test_old_rope_scaling_is_carried_over_or_refused(kind, tiny, tmp_path):
    scaling = {"type": kind, "factor": 4.0}
    model, run = with_old_rope_keys(tiny(**ONE_BLOCK), tmp_path / "m", scaling), tmp_path / "run"
    folder = export(model, run, "tensorrt-llm:float")
    assert config_of(folder)["rotary_base"] == 500
    assert config_of(folder)["rotary_scaling"].items() >= scaling.items()
    assert same_logits(folder, model)
    for target in ("hf:float", "npz"):
        config = config_of(export(model, run, target, "--smooth", "none"))
        assert (config["rope_theta"], config["rope_scaling"]) == (500, scaling)
    for target in ("meta", "meta-chunks"):
        assert "rope scaling" in refusal("quantize", model, "--out", run, "--export", target)


@pytest.mark.parametrize("target", ["hf:float", "npz"])
@pytest.mark.parametrize("name", ["llama", "gemma3_text"])
def test_new_rope_keys_are_written_for_old_loaders_too(name, target, tmp_path):
    """transformers 4 ignores `rope_parameters`, and then takes its defaults."""
    rope = {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}
    changes = {"rope_parameters": rope} if name == "llama" else {"rope_local_base_freq": 50.0}
    model = models.save_model(name, tmp_path / "m", **changes)
    config = config_of(export(model, tmp_path / "run", target, "--smooth", "none"))
    original = AutoConfig.from_pretrained(model).rope_parameters
    assert config.pop("rope_parameters") == original
    assert AutoConfig.for_model(**config).rope_parameters == original


@pytest.mark.parametrize("target", ["hf", "tensorrt-llm"])
@pytest.mark.parametrize("request_", ["fp8", "int8-static --smooth none", "float --kv-cache fp8"])
def test_static_scales_are_not_exported_without_calibration(target, request_, tiny, tmp_path):
    folder = export(tiny(**ONE_BLOCK), tmp_path, "hf:fp8-dynamic")
    assert "--data" in refusal("export", tmp_path, "--to", *f"{target}:{request_}".split())
    assert list((tmp_path / "exports").iterdir()) == [folder]


@pytest.mark.parametrize("target", ["hf", "tensorrt-llm"])
def test_maxima_that_lack_a_layer_are_refused(target, tiny, tmp_path):
    modules = ("self_attn.q_proj", "self_attn.o_proj", "mlp.gate_proj")
    torch.save({f"model.layers.0.{m}": torch.ones(64) for m in modules}, tmp_path / "scales.pt")
    flags = ("--export", f"{target}:fp8", "--act-scales", tmp_path / "scales.pt")
    message = refusal("quantize", tiny(**ONE_BLOCK), "--out", tmp_path / "run", *flags)
    assert "no entry for model.layers.0.mlp.down_proj" in message


def test_every_static_layer_has_the_scale_of_its_input(tiny, data, tmp_path):
    model, peaks = tiny(**ONE_BLOCK), {}
    loaded = models.load(model)
    for name, module in loaded.model.layers[0].named_modules():
        if isinstance(module, torch.nn.Linear):
            seen = peaks[name] = []
            module.register_forward_pre_hook(lambda _, x, seen=seen: seen.append(x[0].abs().max()))
    for text in models.TEXTS[:12]:
        loaded(torch.tensor([models.tokenizer()(text)["input_ids"][:64]]))

    hf = load_file(export(model, tmp_path, "hf:fp8", *data) / "model.safetensors")
    (rank,) = ranks(export(model, tmp_path, "tensorrt-llm:fp8", *data))
    theirs = ["attention.qkv"] * 3 + ["attention.dense", "mlp.fc", "mlp.gate", "mlp.proj"]
    for (name, seen), module in zip(peaks.items(), theirs, strict=True):
        scales = (
            hf[f"model.layers.0.{name}.input_scale"],
            rank[f"transformer.layers.0.{module}.activation_scaling_factor"],
        )
        np.testing.assert_allclose(torch.cat(scales), max(seen) / 448, rtol=1e-5)
