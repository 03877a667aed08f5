"""Models by hub id, from a stand-in on loopback."""

import json
import pickle
import shutil

import pytest
import torch
import yaml
from helpers import digests, distquant, refusal
from hub_standin import COMMIT, model_repository, point_at, serve
from huggingface_hub import constants

from distquant.model.formats.hub import locate
from distquant.model.opening import open_source
from distquant.model.this_node import source_on_this_node

W8 = ("--recipe", "w8")


@pytest.fixture
def hub(tiny, monkeypatch, tmp_path):
    adapter = {"adapter_config.json": json.dumps({"peft_type": "IA3"}).encode()}
    repositories = {
        "a/model": model_repository(tiny()),
        "a/lora": adapter,
        "a/model-GGUF": {"model.gguf": b"GGUF"},
    }
    with serve(repositories) as hub:
        point_at(hub.url, monkeypatch, tmp_path)
        yield hub


def weights_digest(folder):
    return digests(folder / "exports/hf-w8")["model.safetensors"]


def test_a_revision_is_fetched_and_the_run_stays_on_its_commit(hub, tiny, tmp_path):
    other = tiny(num_hidden_layers=2)
    commit = hub.add_revision("a/model", "v2", model_repository(other))
    command = ("quantize", "a/model", "--out", tmp_path / "run", *W8)
    distquant(*command, "--revision", "v2")
    distquant("quantize", other, "--out", tmp_path / "want", *W8)
    assert weights_digest(tmp_path / "run") == weights_digest(tmp_path / "want")
    assert yaml.safe_load((tmp_path / "run/config.yaml").read_text())["revision"] == commit

    hub.add_revision("a/model", "v2", model_repository(tiny()))  # The branch moves on.
    assert "Kept" in distquant("quantize", "--config", tmp_path / "run/config.yaml").out
    assert "Kept" in distquant(*command, "--revision", "v2").out
    assert "other weights" in refusal(*command)
    assert "no branch, tag or commit `v3`" in refusal(*command, "--revision", "v3")

    distquant("convert", "a/model", "--revision", commit, "--to", "hf", "--out", tmp_path / "hf")
    assert json.loads((tmp_path / "hf/config.json").read_text())["num_hidden_layers"] == 2


def test_offline_the_cache_serves_or_the_message_says_how_to_fill_it(hub, monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        assert "distquant prepare" in refusal("quantize", "a/model", "--out", tmp_path / "a", *W8)
    distquant("quantize", "a/model", "--out", tmp_path / "online", *W8)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.repositories.clear()
    distquant("quantize", "a/model", "--out", tmp_path / "offline", *W8)
    assert weights_digest(tmp_path / "offline") == weights_digest(tmp_path / "online")


def test_a_shard_cut_short_in_the_cache_is_named_and_the_remedy_works(hub, tmp_path):
    distquant("quantize", "a/model", "--out", tmp_path / "a", *W8)
    blob = (tmp_path / f"hub/models--a--model/snapshots/{COMMIT}/model.safetensors").resolve()
    blob.write_bytes(blob.read_bytes()[:-100])
    assert f"Delete {blob}" in refusal("quantize", "a/model", "--out", tmp_path / "b", *W8)
    blob.unlink()
    distquant("quantize", "a/model", "--out", tmp_path / "b", *W8)
    assert weights_digest(tmp_path / "b") == weights_digest(tmp_path / "a")


def test_mistakes_are_found_before_weights_are_downloaded(hub, data, tmp_path):
    command = ("quantize", "a/model", "--out", tmp_path / "run", *data)
    (tmp_path / "empty.txt").touch()
    assert "empty.txt" in refusal(*command[:4], "--data", tmp_path / "empty.txt")
    assert "--tp" in refusal(*command, "--export", "tensorrt-llm", "--tp", 3)
    assert hub.downloads
    assert "model.safetensors" not in {path for _, path in hub.downloads}
    distquant(*command)
    assert "model.safetensors" in {path for _, path in hub.downloads}


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("a/model", "is gated. Accept its terms"),
        ("a/absent", "No such model"),
        ("a/lora", "another kind than plain LoRA: IA3"),
        ("a/model-GGUF", "holds GGUF files"),
    ],
)
def test_what_the_hub_cannot_supply_is_named(name, words, hub, tmp_path):
    hub.gated.add("a/model")
    assert words in refusal("quantize", name, "--out", tmp_path / "run", *W8)


def test_a_node_with_its_own_cache_fetches_a_vision_tower(tiny, tmp_path, monkeypatch):
    with serve({"tests/vision": model_repository(tiny("gemma3"))}) as server:
        point_at(server.url, monkeypatch, tmp_path)
        source = open_source(locate("tests/vision", str(tmp_path / "cache")))
        want = {name: source.read_unused(name).clone() for name in source.tower_tensors}
        sent = pickle.dumps(source)
        shutil.rmtree(tmp_path / "cache")  # That node can't see the driver's files.
        here = source_on_this_node(pickle.loads(sent))
        assert here.location.folder.is_relative_to(tmp_path / "cache")
        assert want
        for name, tensor in want.items():
            assert torch.equal(here.read_unused(name), tensor), name
