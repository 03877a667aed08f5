"""`--keep-float`: layers that stay in float, by pattern and by `auto:N`."""

from dataclasses import replace

import models
import pytest
import torch
import transformers
from helpers import digests, distquant, refusal, replace_in_writer, stored_result

from distquant.base.files import read_json
from distquant.config import QuantizeConfig
from distquant.engine.pool import Supervisor
from distquant.errors import UserError
from distquant.evaluation.planning import open_trials, plan_trials
from distquant.model.formats.hub import locate
from distquant.model.opening import open_source
from distquant.quant import keep_float
from distquant.store.claim import open_for_run
from distquant.store.run import read_run, writing_run

DOWN = ("0.down", "1.down", "2.down")
STATIC = ("--recipe", "int8-static", "--smooth", "none")
PLANTED = ("0.gate", "0.up", "1.down")


def save_with_outliers(model, folder):
    """Give the inputs of the `PLANTED` layers one channel that drowns the rest, and save the model.

    Each channel is scaled back by the weights that read it, so the model computes what it did.
    """
    first, second = model.model.layers[:2]
    with torch.no_grad():
        second.mlp.up_proj.weight[5] *= 3000
        second.mlp.down_proj.weight[:, 5] /= 3000
        first.post_attention_layernorm.weight[7] *= 3000
        for layer in (first.mlp.gate_proj, first.mlp.up_proj):
            layer.weight[:, 7] /= 3000
    model.save_pretrained(folder)
    models.tokenizer().save_pretrained(folder)
    return folder


def keep_float_flags(*patterns):
    return [word for pattern in patterns for word in ("--keep-float", pattern)]


@pytest.fixture(scope="module")
def fragile(tmp_path_factory):
    return save_with_outliers(models.random_model("llama"), tmp_path_factory.mktemp("fragile"))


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
    flags = keep_float_flags(*patterns)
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


def test_auto_finds_the_planted_layers_and_measures_once(fragile, data, tmp_path):
    run = tmp_path / "run"
    command = ("quantize", fragile, "--out", run, *data, *STATIC, "--keep-float")
    first = distquant(*command, "auto:2")
    assert stored_result(run).plan.float_layers == PLANTED
    assert "Scoring layers" in first.err and "model.layers.1.mlp.down_proj" in first.err

    by_name = keep_float_flags("0.mlp.up_proj", "1.mlp.down_proj")
    distquant("quantize", fragile, "--out", tmp_path / "named", *data, *STATIC, *by_name)
    assert digests(run / "exports") == digests(tmp_path / "named/exports")

    before = digests(run)
    again = distquant(*command, "auto:2")
    assert "Kept" in again.out and "worker" not in again.err
    assert "another plan" in refusal(*command, "auto:3")
    assert digests(run) == before

    cost_files = sorted(run.glob("calibration/costs-*.json"))
    assert sum(len(read_json(path)) for path in cost_files) == 12
    cost_files[1].write_text("{}")
    assert "Kept" in distquant(*command, "auto:2").out
    assert digests(run) == before

    other_count = distquant("export", run, "--keep-float", "auto:1", "--out", tmp_path / "one")
    assert "Scoring layers" not in other_count.err

    # Layers that are named don't use up the count.
    both = keep_float_flags("auto:1", "1.mlp.down_proj")
    distquant("export", run, *both, "--out", tmp_path / "both")
    assert digests(tmp_path / "both") == digests(run / "exports/hf-int8-static")


def test_auto_does_not_take_an_export_of_other_layers_for_its_own(fragile, data, tmp_path):
    command = ("quantize", fragile, "--out", tmp_path, *data, *STATIC)
    auto = keep_float_flags("auto:2")
    distquant(*command)
    assert "with --keep-float auto:2" in refusal(*command, *auto)

    distquant(*command, *keep_float_flags("0.self_attn.o_proj", "2.mlp.down_proj"), "--overwrite")
    assert "another plan" in distquant(*command, *auto, status=2).err

    distquant(*command, *auto, "--overwrite")
    record = read_json(tmp_path / "exports/hf-int8-static/distquant.json")
    assert tuple(record["plan"]["float_layers"]) == PLANTED


def test_auto_finds_the_planted_layers_of_a_classifier(data, tmp_path):
    generator = models.random_model("llama", pad_token_id=1)
    classifier = transformers.AutoModelForSequenceClassification.from_config(generator.config)
    classifier.model = generator.model
    model = save_with_outliers(classifier, tmp_path / "model")
    run = tmp_path / "run"
    distquant("quantize", model, "--out", run, *data, *STATIC, "--keep-float", "auto:2")
    assert stored_result(run).plan.float_layers == PLANTED


def test_auto_goes_with_a_named_layer_that_cannot_be_quantized(tiny, data, tmp_path):
    model = tiny(intermediate_size=344)  # Groups of 64 don't divide the input of down_proj.
    flags = ("--recipe", "w4", *keep_float_flags("down_proj", "auto:1"))
    distquant("quantize", model, "--out", tmp_path, *data, *flags)
    assert set(stored_result(tmp_path).plan.float_layers) > set(DOWN)


def test_an_auto_export_for_pipeline_stages_is_reused(tiny, data, tmp_path):
    """Both stages spare the chosen layer, so the export has more float layers than the count."""
    flags = ("--export", "tensorrt-llm:fp8", "--pp", 2, "--keep-float", "auto:1")
    command = ("quantize", tiny(num_hidden_layers=4), "--out", tmp_path, *data, *flags)
    distquant(*command)
    spared_blocks = {name.partition(".")[0] for name in stored_result(tmp_path).plan.float_layers}
    assert len(spared_blocks) == 2
    assert "Kept" in distquant(*command).out


def test_auto_measures_a_target_that_rounds_by_itself(tiny, data, tmp_path):
    flags = ("--export", "tensorrt-llm:w8", "--keep-float", "auto:1")
    distquant("quantize", tiny(**models.TILED), "--out", tmp_path, *data, *flags)
    assert stored_result(tmp_path).plan.rounded_by_target
    costs = read_json(next(tmp_path.glob("calibration/costs-*.json")))
    assert min(costs.values()) > 0


def test_a_target_that_spares_nothing_refuses_auto_before_calibration(
    tiny, data, tmp_path, monkeypatch
):
    def resolve(plan, source, layout):
        if plan.float_layers:
            raise UserError("No float layers here.")
        return plan

    replace_in_writer(monkeypatch, "hf", resolve=resolve)
    flags = (*STATIC, "--keep-float", "auto:1")
    message = refusal("quantize", tiny(), "--out", tmp_path / "run", *data, *flags)
    assert "No float layers here." in message


def test_auto_is_refused_with_imported_maxima(tiny, tmp_path):
    flags = (*STATIC, "--keep-float", "auto:1", "--act-scales", tmp_path / "scales.pt")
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
        job, requests = open_trials(run, open_for_run(run, base), configs)
        plans = plan_trials(job, requests, workers)

    plain, failed, gptq, auto, auto_gptq, npz = plans
    assert isinstance(failed, UserError)
    assert auto.float_layers == auto_gptq.float_layers == PLANTED
    assert npz.head.weight and not plain.head.weight
    run = read_run(tmp_path)
    assert [record.plan for record in run.results.values()] == [gptq, auto_gptq]
    assert run.finished_results() == list(run.results)
