import json
from dataclasses import replace

import models
import pytest
import torch
from helpers import digests, distquant, refusal, stored_result

from distquant.config import QuantizeConfig
from distquant.engine.pool import Supervisor
from distquant.errors import UserError
from distquant.evaluation.planning import open_trials, settle_trials
from distquant.model.formats.hub import locate
from distquant.model.opening import open_source
from distquant.quant import keep_float
from distquant.store.claim import outline_for
from distquant.store.run import read_run, writing_run
from distquant.writers import hf

DOWN = ("0.down", "1.down", "2.down")
AUTO = ("--recipe", "int8-static", "--smooth", "none", "--keep-float")


@pytest.fixture(scope="module")
def fragile(tmp_path_factory):
    """The same function as a plain model, but two inputs have a channel that drowns the rest."""
    folder, model = tmp_path_factory.mktemp("fragile"), models.random_model("llama")
    first, second = model.model.layers[:2]
    second.mlp.up_proj.weight[5] *= 3000
    second.mlp.down_proj.weight[:, 5] /= 3000
    first.post_attention_layernorm.weight[7] *= 3000
    for layer in (first.mlp.gate_proj, first.mlp.up_proj):
        layer.weight[:, 7] /= 3000
    model.save_pretrained(folder)
    models.tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("family", "pattern", "layers"),
    [
        ("llama", "down_proj", DOWN),
        ("llama", " *.Down_Proj.weight ", DOWN),
        ("llama", "layers.1.mlp.down_proj", ("1.down",)),
        ("llama", "model.layers.[02].*.o_proj", ("0.o", "2.o")),
        ("llama", "layers.2.mlp", ("2.gate", "2.up", "2.down")),
        ("llama", "1.self_attn.k_proj", ("1.q", "1.k", "1.v")),
        ("gpt2", "h.0.*.c_proj", ("0.o", "0.down")),
        ("gptj", "h.1.mlp.fc_in", ("1.up",)),
        ("falcon-7b", "h.0.*query_key_value", ("0.q", "0.k", "0.v")),
    ],
)
def test_patterns_go_by_the_models_own_names(family, pattern, layers, tiny):
    arch = open_source(locate(str(tiny(family)))).arch
    assert keep_float.named_layers([pattern], arch) == layers


def test_a_suffix_starts_at_a_dot(tiny):
    arch = open_source(locate(str(tiny(num_hidden_layers=12)))).arch
    assert keep_float.named_layers(["1.mlp.down_proj"], arch) == ("1.down",)


@pytest.mark.parametrize(
    ("patterns", "cause"),
    [
        (["down_proj", "fc2"], "model.layers.2.mlp.down_proj"),
        (["proj"], "matches no linear layer"),
        (["lm_head"], "target's choice"),
        (["*"], "--recipe float"),
        (["auto"], "such as auto:6"),
        (["auto:0"], "such as auto:6"),
        (["auto:1", "auto:2"], "one count"),
        (["auto:12"], "has 12 groups"),
    ],
)
def test_bad_patterns_are_refused_at_once(patterns, cause, tiny, data, tmp_path):
    flags = [part for pattern in patterns for part in ("--keep-float", pattern)]
    assert cause in refusal("quantize", tiny(), "--out", tmp_path / "run", *data, *flags)
    assert not (tmp_path / "run").exists()


def test_a_match_widens_to_its_group_and_stays_as_it_was(tiny, tmp_path):
    flags = ("--recipe", "w8", "--keep-float", "layers.1.mlp.up_proj")
    output = distquant("quantize", tiny(), "--out", tmp_path, *flags)
    assert "also spares model.layers.1.mlp.gate_proj" in output.err
    result = stored_result(tmp_path)
    weights = result.block(1).weights
    assert {role for role, weight in weights.items() if weight.scale is None} == {"gate", "up"}
    assert torch.equal(weights["up"].values, result.source.block(1)["up.weight"])


def test_auto_finds_the_planted_layers_and_scores_once(fragile, data, tmp_path):
    run, named = tmp_path / "run", tmp_path / "named"
    command = ("quantize", fragile, "--out", run, *data, *AUTO)
    first = distquant(*command, "auto:2")
    assert stored_result(run).plan.float_layers == ("0.gate", "0.up", "1.down")
    assert "Scoring layers" in first.err and "model.layers.1.mlp.down_proj" in first.err
    layers = ("0.mlp.up_proj", "--keep-float", "1.mlp.down_proj")
    distquant("quantize", fragile, "--out", named, *data, *AUTO, *layers)
    assert digests(run / "exports") == digests(named / "exports")

    before = digests(run)
    again = distquant(*command, "auto:2")
    assert "Kept" in again.out and "worker" not in again.err
    assert "another plan" in refusal(*command, "auto:3")
    assert digests(run) == before

    (scores,) = run.glob("calibration/harm-*.json")
    assert len(json.loads(scores.read_text())) == 12
    scores.write_text("{}")
    assert "Kept" in distquant(*command, "auto:2").out
    assert digests(run) == before

    # Layers that are named don't use up the count.
    flags = (*AUTO, "auto:1", "--keep-float", "1.mlp.down_proj", "--out", tmp_path / "more")
    assert "Scoring layers" not in distquant("export", run, "--to", "hf", *flags).err
    assert digests(tmp_path / "more") == digests(run / "exports/hf-int8-static")


def test_a_target_that_spares_nothing_refuses_auto_before_calibration(
    tiny, data, tmp_path, monkeypatch
):
    def resolve(plan, source, layout):
        if plan.float_layers:
            raise UserError("No float layers here.")
        return plan

    monkeypatch.setattr(hf, "resolve", resolve)
    command = ("quantize", tiny(), "--out", tmp_path / "run", *data, *AUTO, "auto:1")
    assert "No float layers here." in refusal(*command)


def test_auto_is_refused_with_imported_maxima(tiny, tmp_path):
    flags = (*AUTO, "auto:1", "--act-scales", tmp_path / "scales.pt")
    assert "only maxima" in refusal("quantize", tiny(), "--out", tmp_path / "run", *flags)


def test_trials_share_statistics_and_store_only_gptq(fragile, text_file, tmp_path):
    base = QuantizeConfig(
        model=str(fragile), out=str(tmp_path), data=str(text_file), samples=8, seq_len=64, export=()
    )
    configs = [
        replace(base, recipe="w8"),
        replace(base, recipe="w8", keep_float=("nothing",)),
        replace(base, recipe="w8", rounding="gptq"),
        replace(base, recipe="int8-static", smooth="none", keep_float=("auto:2",)),
        replace(base, recipe="int8", smooth="none", keep_float=("auto:2",), rounding="gptq"),
        replace(base, export=("npz",)),
    ]
    with writing_run(tmp_path) as run, Supervisor(base, 3) as workers:
        plans = settle_trials(*open_trials(run, outline_for(run, base), configs), workers)
    plain, failed, gptq, auto, auto_gptq, npz = plans
    assert isinstance(failed, UserError)
    assert auto.float_layers == auto_gptq.float_layers == ("0.gate", "0.up", "1.down")
    assert npz.head.weight and not plain.head.weight
    run = read_run(tmp_path)
    assert [record.plan for record in run.results.values()] == [gptq, auto_gptq]
    assert run.finished_results() == list(run.results)
