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
from distquant.store.run import read_run
from tools.tiny_models import tiny_model

SMALL = {"data": models.TEXTS, "samples": 6, "seq_len": 48, "recipe": "int8", "alpha": 0.5}


@pytest.fixture(autouse=True)
def traced_anew(monkeypatch):
    monkeypatch.setitem(FAMILIES, "granite", None)
    del FAMILIES["granite"]
    tracing._found.cache_clear()
    yield
    tracing._found.cache_clear()


def arch_of(folder):
    return open_source(locate(str(folder))).arch


def folds(layout):
    """By modules, since roles differ between a table and a trace."""
    modules = layout.norms | {role: each.module for role, each in layout.linears.items()}
    return {
        frozenset(modules[role] for role in site.consumers): (
            modules.get(site.norm or site.producer),
            site.norm and site.norm_offset,
            [modules[role] for role in site.readers],
        )
        for site in layout.sites
    }


@pytest.mark.parametrize(
    "name", ["mixtral", "phi3", "gemma2", "llama-biased-tied", "qwen3", "opt", "opt-350m", "gptj"]
)
def test_tracing_finds_what_the_tables_say(name, tiny):
    config = json.loads((tiny(name) / "config.json").read_text())
    found, table = tracing.find_architecture(config, Corrections()), arch_of(tiny(name))
    assert [folds(layout) for layout in found.layouts] == [folds(each) for each in table.layouts]
    assert found.block(0).attention == table.block(0).attention


@pytest.mark.parametrize(
    ("name", "consumer", "fold"),
    [
        ("deepseek_v4", "mlp.experts.*.w2", (None, None, [])),  # a clamp at 10 lies between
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


def mixes(dimension):
    def change(monkeypatch, own=granite.GraniteMLP.forward):
        mixed = lambda self, x: own(self, x + x.mean(dimension, keepdim=True))  # noqa: E731
        monkeypatch.setattr(granite.GraniteMLP, "forward", mixed)

    return change


@pytest.mark.parametrize("registered", [False, True])
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (changes_states_between_blocks, "other logits than transformers'"),
        (mixes(1), "attends to later tokens"),
        (mixes(0), "depend on the others"),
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
        return (
            self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))
            @ self.up_proj.weight[:128]
        )

    folder, tokens = tiny("granite"), models.some_tokens()
    monkeypatch.setattr(granite.GraniteMLP, "forward", forward)
    assert arch_of(folder).block(0).ignore == ("mlp.up_proj",)
    api.quantize(folder, out=tmp_path, recipe="float")
    exact = models.load(folder)(tokens).logits
    assert relative_error(simulated_logits(stored_result(tmp_path), tokens), exact) < 1e-5


def test_a_run_keeps_its_layout(tiny, tmp_path, monkeypatch):
    api.quantize(tiny("glm_moe_dsa"), out=tmp_path, config=SMALL)
    found = arch_of(tiny("glm_moe_dsa"))
    assert Architecture.from_json(read_run(tmp_path).layout) == found
    monkeypatch.setattr("distquant.model.tracing.find_architecture", None)
    assert "Kept" in api.quantize(tiny("glm_moe_dsa"), out=tmp_path, config=SMALL).summary
    api.export(tmp_path, to="hf:fp8")
    assert "hf-fp8" in distquant("verify", tmp_path).out


def test_another_model_is_not_read_by_the_runs_layout(tiny, tmp_path):
    api.quantize(tiny("granite"), out=tmp_path, recipe="w8")
    command = (
        "quantize",
        tiny("granite", intermediate_size=64),
        "--out",
        tmp_path,
        "--recipe",
        "w8",
    )
    assert "work on other weights" in refusal(*command)
    distquant(*command, "--overwrite")
    assert stored_result(tmp_path).arch.block(0).linears["mlp/up_proj"].shape == (64, 128)


def test_a_user_corrects_a_layout(tiny, tmp_path):
    api.register_family("granite", like=None, ignore="*.o_proj", unsmoothed=["mlp.down_proj"])
    summary = api.quantize(tiny("granite"), out=tmp_path, config=SMALL).summary
    assert "the head, self_attn.o_proj." in summary and "Smoothed 8 sites" in summary
    del FAMILIES["granite"]  # as in a later process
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
    assert "`novel`, which is unknown to transformers" in refusal(
        "quantize", folder, "--out", tmp_path / "run"
    )
    models.edit_config(folder, model_type="vit")
    assert "no causal language model" in refusal("quantize", folder, "--out", tmp_path / "run")
