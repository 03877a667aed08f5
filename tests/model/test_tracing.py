"""Finding layouts, the proof that an untested architecture must give, and correcting a layout."""

import json
import shutil

import models
import pytest
import torch
from helpers import distquant, refusal, relative_error, simulated_logits, stored_result
from transformers.models.granite import modeling_granite as granite

import distquant as api
from distquant.model import tracing
from distquant.model.architecture import Architecture
from distquant.model.families import FAMILIES, Corrections
from distquant.model.formats.hub import locate
from distquant.model.opening import open_source
from distquant.model.stepping import Stepper
from distquant.store.run import read_run
from tools.tiny_models import tiny_model

SMALL = {"data": models.TEXTS, "samples": 6, "seq_len": 48, "recipe": "int8", "alpha": 0.5}


@pytest.fixture(autouse=True)
def traced_anew(monkeypatch):
    """Keep a test's traces and its registration of Granite from reaching other tests."""
    monkeypatch.setitem(FAMILIES, "granite", None)
    del FAMILIES["granite"]
    tracing._trace.cache_clear()
    yield
    tracing._trace.cache_clear()


def arch_of(folder):
    return open_source(locate(str(folder))).arch


def folds(layout):
    """Map each site's consumer modules to its norm or producer, the norm's offset and its readers.

    They go by modules, since a layout's roles depend on whether it has a table.
    """
    modules = layout.norms | {role: linear.module for role, linear in layout.linears.items()}
    fold_by_consumers = {}
    for site in layout.sites:
        consumers = frozenset(modules[role] for role in site.consumers)
        offset = site.norm_offset if site.norm else None
        readers = [modules[role] for role in site.readers]
        fold_by_consumers[consumers] = (modules.get(site.norm or site.producer), offset, readers)
    return fold_by_consumers


# Stored runs hold these names. Each is a site's name, its consumers, and what it folds into.
ATTENTION_SITES = [("attn_in", "q k v", "attn_norm"), ("attn_out", "o", "v")]
GATED_SITES = [*ATTENTION_SITES, ("mlp_in", "gate up", "mlp_norm"), ("mlp_out", "down", "up")]
GELU_SITES = [*ATTENTION_SITES, ("mlp_in", "up", "mlp_norm"), ("mlp_out", "down", None)]
ONE_NORM_SITES = [("attn_in", "q k v up", "attn_norm"), ATTENTION_SITES[1], GELU_SITES[3]]
EXPERT_SITES = [
    *ATTENTION_SITES,
    ("mlp_in", "expert*_gate expert*_up", "mlp_norm"),
    ("expert*_out", "expert*_down", "expert*_up"),
]
POST_NORM_SITES = [
    ("attn_in", "q k v", None),
    ("attn_out", "o", "v"),
    ("mlp_in", "up", None),
    ("mlp_out", "down", "up"),
]
SITES_UNLIKE_LLAMAS = {
    "gpt2": GELU_SITES,
    "gptj": ONE_NORM_SITES,
    "falcon-rw": GELU_SITES,
    "falcon-7b": ONE_NORM_SITES,
    "falcon-40b": GELU_SITES,
    "falcon-11b": ONE_NORM_SITES,
    "bloom": GELU_SITES,
    "opt": [*GELU_SITES[:3], ("mlp_out", "down", "up")],
    "opt-350m": POST_NORM_SITES,
    "mixtral": EXPERT_SITES,
    "qwen3_moe": EXPERT_SITES,
    "qwen3_moe-mixed": EXPERT_SITES,
}
# In these, the fused q, k and v rows alternate, once for each KV head.
INTERLEAVED = {"falcon-rw": 8, "falcon-40b": 2, "falcon-11b": 2, "bloom": 8}


@pytest.mark.parametrize("name", models.CONFIGS)
def test_a_table_gives_the_traced_sites_the_names_that_runs_hold(name, tiny):
    arch = arch_of(tiny(name))
    layout = arch.block(arch.blocks - 1)
    sites = [(s.name, " ".join(s.consumers), s.norm or s.producer) for s in layout.sites]
    assert sites == SITES_UNLIKE_LLAMAS.get(name, GATED_SITES)
    assert layout.linears["v"].interleaved == INTERLEAVED.get(name, 1)
    assert layout.transposed == (name == "gpt2")
    offsets = {site.norm_offset for site in layout.sites if site.norm}
    assert offsets <= {1.0 if name.startswith("gemma") else 0.0}

    # Tracing every block, with no help from the table, finds the same.
    config = json.loads((tiny(name) / "config.json").read_text())
    traced = tracing.find_architecture(config, Corrections())
    assert list(map(folds, traced.layouts)) == list(map(folds, arch.layouts))
    assert traced.flows == arch.flows
    assert traced.block(0).attention == layout.attention
    assert Architecture.from_json(traced.to_json()) == traced


def test_a_deep_built_in_model_is_traced_only_until_its_blocks_repeat(tiny, monkeypatch):
    folder = tiny("qwen3_moe", num_hidden_layers=12, decoder_sparse_step=2)
    blocks_run = set()
    run = Stepper.run

    def recording_run(stepper, block, index, *args):
        blocks_run.add(index)
        return run(stepper, block, index, *args)

    monkeypatch.setattr(Stepper, "run", recording_run)
    assert [layout.experts for layout in arch_of(folder).layouts] == [0, 4] * 6
    assert blocks_run == {0, 1}


def test_a_gelu_family_with_relu_keeps_its_down_unsmoothed(tiny):
    assert arch_of(tiny("falcon-7b", activation="relu")).block(0).sites[-1].producer is None


def test_a_table_that_names_a_layer_which_is_never_called_is_refused(tiny, monkeypatch):
    folder = tiny("granite")
    monkeypatch.setattr(granite.GraniteMLP, "forward", lambda mlp, x: mlp.down_proj(mlp.up_proj(x)))
    api.register_family("granite", like="llama")
    with pytest.raises(api.UserError, match=r"can't find the input of `mlp\.gate_proj`"):
        arch_of(folder)


@pytest.mark.parametrize(
    ("name", "consumer", "fold"),
    [
        ("deepseek_v4", "mlp.experts.*.w2", (None, None, [])),  # A clamp lies on the way.
        ("gpt_oss", "mlp.experts.*.down_proj", (None, None, [])),
        ("gemma4", "self_attn.o_proj", (None, None, [])),
        ("deepseek_v3", "self_attn.o_proj", ("self_attn.kv_b_proj", None, [])),
        (
            "qwen3_next",
            "linear_attn.in_proj_qkvz",
            ("input_layernorm", 1, ["linear_attn.in_proj_ba"]),
        ),
        (
            "deepseek_v32",
            "self_attn.q_b_proj",
            ("self_attn.q_a_layernorm", 0, ["self_attn.indexer.wq_b"]),
        ),
    ],
)
def test_only_sound_folds_are_kept(name, consumer, fold):
    layout = tracing.find_architecture(tiny_model(name).config.to_dict(), Corrections()).block(0)
    assert folds(layout)[frozenset([consumer])] == fold


def changes_states_between_blocks(monkeypatch):
    def forward(self, input_ids=None, **_):
        hidden = self.embed_tokens(input_ids)
        rotary = self.rotary_emb(hidden, torch.arange(hidden.shape[1])[None])
        for layer in self.layers:
            hidden = 1.1 * layer(hidden, position_embeddings=rotary)
        return granite.BaseModelOutputWithPast(last_hidden_state=self.norm(hidden))

    monkeypatch.setattr(granite.GraniteModel, "forward", forward)


def mixes_along(dimension):
    """Return a change that mixes the feed-forward's inputs over sequences (0) or positions (1)."""
    original_forward = granite.GraniteMLP.forward

    def forward(self, x):
        return original_forward(self, x + x.mean(dimension, keepdim=True))

    return lambda monkeypatch: monkeypatch.setattr(granite.GraniteMLP, "forward", forward)


@pytest.mark.parametrize("registered", [False, True])
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (changes_states_between_blocks, "other logits than transformers'"),
        (mixes_along(1), "attends to later tokens"),
        (mixes_along(0), "depend on the others"),
    ],
)
def test_a_model_that_fails_the_proof_is_refused(
    change, reason, registered, tiny, tmp_path, monkeypatch
):
    folder = tiny("granite")
    change(monkeypatch)
    if registered:
        api.register_family("granite", like="llama")
    assert reason in refusal("quantize", folder, "--out", tmp_path, "--recipe", "w8")


def test_a_layer_whose_weight_the_model_reads_stays_in_float(tiny, tmp_path, monkeypatch):
    def forward(self, x):
        output = self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))
        return output @ self.up_proj.weight[:128]

    folder = tiny("granite")
    tokens = models.some_tokens()
    monkeypatch.setattr(granite.GraniteMLP, "forward", forward)
    assert arch_of(folder).block(0).ignore == ("mlp.up_proj",)
    api.quantize(folder, out=tmp_path, recipe="float")
    exact = models.load(folder)(tokens).logits
    assert relative_error(simulated_logits(stored_result(tmp_path), tokens), exact) < 1e-5


def test_a_run_keeps_its_layout(tiny, tmp_path, monkeypatch):
    api.quantize(tiny("glm_moe_dsa"), out=tmp_path, config=SMALL)
    assert Architecture.from_json(read_run(tmp_path).layout) == arch_of(tiny("glm_moe_dsa"))
    monkeypatch.setattr("distquant.model.tracing.find_architecture", None)
    assert "Kept" in api.quantize(tiny("glm_moe_dsa"), out=tmp_path, config=SMALL).summary
    api.export(tmp_path, to="hf:fp8")
    assert "hf-fp8" in distquant("verify", tmp_path).out


def test_another_model_is_not_read_by_the_runs_layout(tiny, tmp_path):
    api.quantize(tiny("granite"), out=tmp_path, recipe="w8")
    narrower = tiny("granite", intermediate_size=64)
    command = ("quantize", narrower, "--out", tmp_path, "--recipe", "w8")
    assert "work on other weights" in refusal(*command)
    distquant(*command, "--overwrite")
    assert stored_result(tmp_path).arch.block(0).linears["mlp/up_proj"].shape == (64, 128)


def test_a_user_corrects_a_layout(tiny, tmp_path):
    api.register_family("granite", like=None, ignore="*.o_proj", unsmoothed=["mlp.down_proj"])
    summary = api.quantize(tiny("granite"), out=tmp_path, config=SMALL).summary
    assert "the head, self_attn.o_proj." in summary
    assert "Smoothed 8 sites" in summary
    del FAMILIES["granite"]  # A later process has no such registration.
    assert "self_attn.o_proj." in api.export(tmp_path, to="hf:w8").summary
    api.register_family("granite", like=None)
    with pytest.raises(api.UserError, match="another layout"):
        api.quantize(tiny("granite"), out=tmp_path, config=SMALL)


def test_a_run_of_a_users_table_is_not_read_by_a_traced_layout(tiny, tmp_path):
    api.register_family("granite", like="llama")
    api.quantize(tiny("granite"), out=tmp_path, config=SMALL)
    del FAMILIES["granite"]
    assert "`register_family`" in refusal("export", tmp_path, "--to", "hf:w8")


def test_a_family_that_transformers_lacks_is_named(tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    models.edit_config(folder, model_type="novel", architectures=["NovelForCausalLM"])
    command = ("quantize", folder, "--out", tmp_path / "run")
    assert "`novel`, which is unknown to transformers" in refusal(*command)
    models.edit_config(folder, model_type="vit")
    assert "no causal language model" in refusal(*command)
