"""`--rotate`: the rotated model computes the same, however its tensors are read."""

import json
import pickle
import shutil
from dataclasses import replace

import models
import pytest
import torch
from helpers import digests, distquant, refusal, relative_error
from hypothesis import given
from hypothesis import strategies as st

from distquant.model import rotation
from distquant.model import source as source_module
from distquant.model.formats import hub
from distquant.model.formats.hub import locate
from distquant.model.opening import open_source
from distquant.model.this_node import source_on_this_node
from distquant.store.claim import open_model_of_run
from distquant.store.run import read_run

TIED = "llama-biased-tied"


def rotated(folder, dtype="auto"):
    return open_source(locate(str(folder)), dtype, rotate=True)


@given(st.integers(1, 300))
def test_any_size_is_orthogonal_and_spreads_every_channel(size):
    matrix = rotation.rotate(torch.eye(size))
    torch.testing.assert_close(matrix @ matrix.T, torch.eye(size), atol=1e-5, rtol=0)
    assert matrix.abs().max() < 7 / size**0.5


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("llama", {"hidden_size": 90, "num_attention_heads": 9, "num_key_value_heads": 3}),
        (TIED, {}),
        ("mistral", {}),
        ("qwen2", {}),
        ("qwen3", {}),
    ],
)
def test_transformers_gets_the_same_logits_from_other_weights(name, overrides, tiny, tmp_path):
    model = tiny(name, **overrides)
    distquant("quantize", model, "--out", tmp_path, "--recipe", "float", "--rotate")
    original = models.load(model)
    exported = models.load(tmp_path / "exports/hf-float")
    tokens = models.some_tokens()
    assert relative_error(exported(tokens).logits, original(tokens).logits) < 1e-5

    old = original.state_dict()
    new = exported.state_dict()
    assert all(relative_error(new[key], old[key]) > 0.5 for key in old if old[key].dim() == 2)
    # Rotating only v's columns would keep the length of each row, so its heads were rotated too.
    v = "model.layers.0.self_attn.v_proj.weight"
    gain = old["model.layers.0.input_layernorm.weight"]
    assert relative_error(new[v].norm(dim=1), (old[v] * gain).norm(dim=1)) > 0.01


def test_every_way_of_reading_gives_the_same_bits_rounded_once(tiny, monkeypatch):
    source = rotated(tiny(TIED, dtype=torch.bfloat16))
    exact = replace(source, dtype=torch.float32)
    expected = {name: exact.read(name).bfloat16() for name in source.checkpoint}
    monkeypatch.setattr(rotation, "values_at_once", lambda _: 1)
    monkeypatch.setattr(source_module, "_COPIED_VALUES", 700)
    travelled = replace(pickle.loads(pickle.dumps(source)), copy_into="host")
    for name, tensor in expected.items():
        assert torch.equal(travelled.read(name), tensor), name
        assert torch.equal(source.read(name, slice(3, 12)), tensor[3:12]), name


def test_a_worker_that_fetches_its_own_shards_rotates_them(tiny, tmp_path, monkeypatch):
    remote, driver, node = (tmp_path / name for name in ("remote", "driver", "node"))
    models.load(tiny()).save_pretrained(remote, max_shard_size="50KB")
    shutil.copytree(remote, driver)
    source = open_source(hub.Location("org/tiny", driver, "commit"), rotate=True)
    expected = source.block(1)
    plain = source.original.block(1)
    shutil.rmtree(driver)

    def download(location, patterns, required=True):
        node.mkdir(exist_ok=True)
        for pattern in patterns:
            for path in remote.glob(pattern):
                shutil.copy(path, node)
        return node

    monkeypatch.setattr(hub, "_download", download)
    on_node = source_on_this_node(pickle.loads(pickle.dumps(source)))
    torch.testing.assert_close(on_node.block(1), expected, rtol=0, atol=0)
    torch.testing.assert_close(on_node.original.block(1), plain, rtol=0, atol=0)
    assert len(list(node.glob("*.safetensors"))) < len(list(remote.glob("*.safetensors")))


def test_the_original_is_the_model_on_disk(tiny):
    source = rotated(tiny(TIED))
    plain = open_source(locate(str(tiny(TIED))))
    assert plain.original is plain
    assert source.original.tied
    assert source.original.config_json == plain.config_json
    assert not (source.tied or source.config.tie_word_embeddings)
    assert source.fingerprint == plain.fingerprint
    assert all(torch.equal(source.original.read(n), plain.read(n)) for n in plain.checkpoint)


@pytest.mark.slow
def test_rotation_belongs_to_the_run(tiny, data, tmp_path):
    run = tmp_path / "run"
    lone = tmp_path / "lone"
    command = ("quantize", tiny(TIED), *data, "--out")
    assert "adds 81.9 kB in float32" in distquant(*command, run, "--rotate").err  # 320 x 64 x 4
    assert open_model_of_run(read_run(run), None).rotated
    distquant("export", run, "--to", "hf:int8")
    distquant(*command, lone, "--rotate", "--recipe", "int8")
    assert digests(run / "exports/hf-int8") == digests(lone / "exports/hf-int8")
    distquant("verify", run)
    scores = distquant("eval", lone, *data, "--json").out
    assert 0 < json.loads(scores)["kl"] < 1e-3

    assert "made with --rotate" in refusal(*command, lone, "--recipe", "int8")
    distquant(*command, lone, "--recipe", "int8", "--overwrite")
    distquant(*command, tmp_path / "plain", "--recipe", "int8")
    assert digests(lone / "exports") == digests(tmp_path / "plain/exports")


@pytest.mark.parametrize("target", ["tensorrt-llm", "npz", "meta", "meta-chunks", "mediapipe"])
def test_every_target_gets_a_head_of_its_own(target, tiny, data, tmp_path):
    model = tiny(tie_word_embeddings=True)
    distquant("quantize", model, "--out", tmp_path, *data, "--rotate", "--export", target)
    distquant("verify", tmp_path)  # It reads the head back, and compares it with the run's.
    for path in tmp_path.glob("exports/*/*.json"):
        assert '"tie_word_embeddings": true' not in path.read_text(), path


def test_a_dry_run_counts_the_untied_head(tiny, tmp_path):
    command = ("quantize", tiny(TIED), "--out", tmp_path / "run", "--dry-run", "--rotate")
    output = distquant(*command)
    assert "rotated" in output.out
    assert "adds 81.9 kB" in output.err


@pytest.mark.parametrize("name", ["gpt2", "gptj", "falcon-7b"])
def test_layer_norm_families_are_refused(name, tiny, tmp_path):
    message = refusal("quantize", tiny(name), "--out", tmp_path / "run", "--rotate")
    assert "RMSNorm" in message
    assert "llama, mistral, qwen2, qwen3" in message


def test_imported_maxima_are_refused(tiny, tmp_path):
    flags = ("--rotate", "--act-scales", tmp_path / "scales.pt")
    assert "no longer hold" in refusal("quantize", tiny(), "--out", tmp_path / "run", *flags)
