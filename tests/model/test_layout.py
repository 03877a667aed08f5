"""Each block's layout: stacked experts, blocks that differ, and tensors that no table names."""

import json
from dataclasses import replace

import models
import pytest
import torch
from helpers import distquant, refusal, relative_error, simulated_logits, stored_result
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

from distquant.model import tracing
from distquant.model.families import FAMILIES, LLAMA
from distquant.model.formats.hub import locate
from distquant.model.opening import open_source


@pytest.mark.parametrize(
    ("settings", "experts"),
    [({"mlp_only_layers": [0]}, [0, 4, 4]), ({"decoder_sparse_step": 2}, [0, 4, 0])],
)
def test_blocks_differ_and_experts_are_stacked_as_in_transformers(settings, experts, tmp_path):
    folder = models.save_model("qwen3_moe", tmp_path, **settings)
    source = open_source(locate(str(folder)))
    assert [layout.experts for layout in source.arch.layouts] == experts
    assert source.arch.block(0).linears["down"].shape == (64, 160)

    layout = source.arch.block(1)
    tensors = source.block(1)
    assert len(layout.linears) == 7
    assert len(layout.sites) == 4
    for role, linear in layout.linears.items():
        assert tensors[f"{role}.weight"].shape == linear.shape

    loaded = models.load(folder).model.layers[1].mlp.experts
    gate_up = torch.cat([tensors["expert*_gate.weight"], tensors["expert*_up.weight"]], 1)
    assert torch.equal(gate_up, loaded.gate_up_proj)
    assert torch.equal(tensors["expert*_down.weight"], loaded.down_proj)


def test_only_the_servers_that_build_dense_blocks_are_offered(tiny, data, tmp_path):
    command = ("quantize", tiny("qwen3_moe-mixed"), "--out", tmp_path, *data)
    assert "dense blocks among" in refusal(*command, "--export", "tensorrt-llm")
    summary = distquant(*command).out
    assert "vllm serve" in summary
    assert summary.count("gives every block experts") == 2


def test_experts_run_the_models_own_gating(tiny, tmp_path, monkeypatch):
    def clamped(self, gate_up):
        gate, up = gate_up.chunk(2, -1)
        return self.act_fn(gate.clamp(max=0.2)) * (up + 1)

    # Bypass the cache of traces, which other tests must not get from the changed model.
    monkeypatch.setattr(tracing, "_trace", tracing._trace.__wrapped__)
    tokens = models.some_tokens()
    folder = tiny("mixtral")
    usual = models.load(folder)(tokens).logits
    monkeypatch.setattr(MixtralExperts, "_apply_gate", clamped)
    model = AutoModelForCausalLM.from_pretrained(folder, experts_implementation="batched_mm")
    distquant("quantize", folder, "--out", tmp_path, "--recipe", "float")
    simulated = simulated_logits(stored_result(tmp_path), tokens)
    assert relative_error(simulated, model(tokens).logits.detach()) < 1e-5
    assert relative_error(simulated, usual) > 1e-5


def test_what_the_table_does_not_name_passes_through(tiny, data, tmp_path, monkeypatch):
    """This table leaves out Qwen3's norms of queries and keys, and its `down` layers."""
    linears = {module: roles for module, roles in LLAMA.linears.items() if roles != ("down",)}
    monkeypatch.setitem(FAMILIES, "qwen3", replace(LLAMA, linears=linears))
    command = ("quantize", tiny("qwen3"), "--out", tmp_path, *data, "--recipe", "int8")
    assert "hold self_attn.q_norm.weight" in refusal(*command, "--export", "tensorrt-llm")
    assert "--rotate needs" in refusal(*command, "--rotate")
    distquant(*command)
    distquant("verify", tmp_path)

    folder = tmp_path / "exports/hf-int8"
    before, after = (load_file(f / "model.safetensors") for f in (tiny("qwen3"), folder))
    for module in ("self_attn.q_norm", "mlp.down_proj"):
        name = f"model.layers.1.{module}.weight"
        assert torch.equal(before[name], after[name])
    ignore = json.loads((folder / "config.json").read_text())["quantization_config"]["ignore"]
    assert "model.layers.1.mlp.down_proj" in ignore
    quantized = models.load(folder)(models.some_tokens()).logits
    exact = models.load(tiny("qwen3"))(models.some_tokens()).logits
    assert 0 < relative_error(quantized, exact) < 0.25


def test_no_fold_changes_a_module_that_the_table_does_not_name(tiny, monkeypatch):
    linears = {module: roles for module, roles in LLAMA.linears.items() if roles != ("gate",)}
    table = replace(LLAMA, linears=linears, norms={"mlp_norm": "post_attention_layernorm"})
    monkeypatch.setitem(FAMILIES, "llama", table)
    sites = open_source(locate(str(tiny()))).arch.block(0).sites
    assert [(site.name, site.norm, site.producer) for site in sites] == [
        ("attn_in", None, None),  # Its norm has no role.
        ("attn_out", None, "v"),
        ("mlp_in", None, None),  # `gate_proj` takes this input too.
        ("mlp_out", None, "up"),
    ]


def test_a_table_with_a_wrong_name_is_refused(tiny, tmp_path, monkeypatch):
    monkeypatch.setitem(FAMILIES, "llama", FAMILIES["phi3"])
    assert "no module `self_attn.qkv_proj`" in refusal("quantize", tiny(), "--out", tmp_path)
