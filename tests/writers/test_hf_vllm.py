"""hf and modelopt exports in vLLM's engine, on a CPU, against transformers and `eval`'s simulation.

A new family or recipe goes into `VLLM_RUNS` in tools/support_evidence.py, and so into
docs/support.md. Arithmetic that vLLM lacks on a CPU goes into support/oracles/vllm_stand_ins.py.
All cases share one process that has imported vLLM, and each starts its engine in a fork of it.
"""

import copy
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import models
import pytest
import torch
from helpers import distquant, simulated_logits, small_groups, stored_result
from transformers.models.bloom.modeling_bloom import BloomGelu
from vllm_environment import Refused, running_vllm

from distquant.quant.formats import INT8, MXFP8
from distquant.store.result import Result
from distquant.writers.hf import weights
from distquant.writers.servers import EXPERTS_APART_IN_VLLM, TRACED_IN_VLLM
from tools.support_evidence import VLLM_LOADS, VLLM_MODELOPT, VLLM_RUNS, needs_stand_in

pytestmark = [pytest.mark.slow, pytest.mark.needs("vllm")]

SAME_KL = 1e-6  # The KL is below this where both sides round the same values in float32.
PROMPT_COUNT = 10
PROMPT_LENGTH = 20  # This is longer than the test models' sliding windows.

PLAIN_GPT2 = {"scale_attn_by_inverse_layer_idx": False}
UNTIED = {"tie_word_embeddings": False}
WINDOW = {"use_sliding_window": True, "sliding_window": 16}
LONG_CONTEXT = {
    "original_max_position_embeddings": 128,
    "rope_parameters": {
        "rope_type": "longrope",
        "rope_theta": 500.0,
        "short_factor": [1.5] * 16,
        "long_factor": [4.0] * 16,
    },
}


def cases_in(table):
    """List each pair of a family and a recipe, from a table of each family's recipes."""
    return [(family, recipe) for family, recipes in table.items() for recipe in recipes]


def sizes_for_vllm(family, tiled):
    """Return config values that give a test model heads of 32, the least that vLLM takes on a CPU.

    With `tiled`, the widths also suit block FP8.
    """
    if family not in models.CONFIGS:  # The traced families' models are large enough.
        return {}
    sizes = {"hidden_size": 128, "num_attention_heads": 4}
    if tiled:
        sizes.update(models.TILED)
    if "head_dim" in models.CONFIGS[family]:
        sizes["head_dim"] = 32
    return sizes


@dataclass(frozen=True)
class Export:
    model: Path
    run: Path
    folder: Path
    result: Result
    offers_vllm: bool  # The summary printed a `vllm serve` command.


@pytest.fixture(scope="module")
def vllm(tmp_path_factory):
    """`vllm(folder)` runs the prompts through an export. With `runs=False` it only loads it."""
    with running_vllm(tmp_path_factory.mktemp("vllm")) as run_in_vllm:

        def ask(folder, runs=True):
            return run_in_vllm(folder, prompts() if runs else torch.empty(0))

        yield ask


@pytest.fixture(scope="module")
def make_export(data, tmp_path_factory):
    """`make_export("llama", "fp8 --kv-cache fp8", **config_changes)` exports a new model to hf."""

    def make(family, recipe_and_flags, **config_changes):
        model = tmp_path_factory.mktemp(family)
        sizes = sizes_for_vllm(family, tiled=bool(re.search("fp8-block|w4a8", recipe_and_flags)))
        if "w4a8" in recipe_and_flags and family == "mixtral":  # Its experts' tiles are wider.
            sizes.update(hidden_size=256, num_hidden_layers=2)
        models.save_model(family, model, **copy.deepcopy(sizes | config_changes))

        run = tmp_path_factory.mktemp("run")
        flags = (*small_groups(recipe_and_flags), "--recipe", *recipe_and_flags.split())
        if "--rounding" not in flags:  # The files' layout is the same, and this is the quickest.
            flags += ("--rounding", "nearest")
        summary = distquant("quantize", model, "--out", run, *data, *flags).out
        assert "vLLM" in summary
        (folder,) = (run / "exports").iterdir()
        return Export(model, run, folder, stored_result(run), "vllm serve" in summary)

    return make


@pytest.fixture(autouse=True)
def exact_gelu_in_bloom(monkeypatch):
    """Use vLLM's exact GELU. transformers' approximation is enough to flip quantized inputs."""
    monkeypatch.setattr(BloomGelu, "forward", lambda _, x: torch.nn.functional.gelu(x))


@pytest.fixture
def unrefused(monkeypatch):
    """Write even an export that nothing loads, to show that vLLM does fail on it."""
    monkeypatch.setattr("distquant.writers.request.check_some_consumer_loads", lambda *_: None)
    monkeypatch.setattr("distquant.writers.hf.check_some_server_runs", lambda *_: None)


def prompts():
    return models.some_tokens(PROMPT_COUNT * PROMPT_LENGTH).view(PROMPT_COUNT, PROMPT_LENGTH)


def transformers_logits(folder):
    model = models.load(folder)
    if model.config.model_type == "gemma2":  # Other kernels leave out its cap on attention scores.
        model.set_attn_implementation("eager")
    return model(prompts()).logits[:, :-1]


def kl_by_prompt(expected, actual):
    """Return each prompt's mean KL, from two sets of logits of [prompts, positions, vocabulary]."""
    log_p = expected.double().log_softmax(-1)
    log_q = actual.double().log_softmax(-1)
    return (log_p.exp() * (log_p - log_q)).sum(-1).mean(-1)


def calibrated_scales(result):
    """Return the distinct input and KV scales of a result, in order."""
    scales = []
    for index in range(result.arch.blocks):
        block = result.block(index)
        scales += [weight.input_scale for weight in block.weights.values()]
        scales += [block.k_scale, block.v_scale]
    scales.append(next(result.table("head")).input_scale)
    return sorted({scale.item() for scale in scales if scale is not None})


def transformers_rounds_as_vllm(result):
    """Return whether transformers should give the same logits as vLLM for this result.

    It has a finer INT8 step, rounds decoded FP4 weights to bfloat16, and leaves the inputs of
    experts and some KV caches unquantized. A size budget may give experts several recipes.
    Of some families it finds no quantized experts at all.
    """
    plan = result.plan
    if plan.kv_cache:
        return False
    if plan.attention.weight and result.arch.model_type in EXPERTS_APART_IN_VLLM:
        return False
    formats = plan.requested_formats
    if any(layer.scheme == INT8 or layer.weight.number == "fp4" for layer in formats):
        return False
    # It can't run MXFP8 in float32, nor load experts with zero points.
    if MXFP8 in formats or (result.arch.experts and plan.has_zero_points):
        return False
    quantizes_inputs = any(layer.input for layer in formats)
    return not (result.arch.experts and (quantizes_inputs or plan.max_size))


def check_in_vllm(export, vllm, folder=None, transformers_folder=None):
    """Assert that vLLM runs the model that was quantized, and return vLLM's answer.

    vLLM loads `folder`, which is by default the export's own. transformers loads the same, unless
    it is given a folder of its own.
    """
    folder = folder or export.folder
    plan = export.result.plan
    answer = vllm(folder)
    logits = answer["logits"]

    simulated = simulated_logits(export.result, prompts())[:, :-1]
    references = [simulated]
    if transformers_rounds_as_vllm(export.result):
        references.append(transformers_logits(transformers_folder or folder))
    # A code that flips on a tie disturbs one prompt, but a fault in the files disturbs them all.
    codes_may_flip = plan.kv_cache or any(layer.input for layer in plan.requested_formats)
    for reference in references:
        kls = kl_by_prompt(reference, logits)
        # transformers decodes weights in their scales' 16 bits, which can tip a router's near tie.
        if reference is not simulated and export.result.arch.experts:
            kls = kls.sort().values[:-1]
        deciding_kl = kls.min() if codes_may_flip else kls.max()
        assert deciding_kl < SAME_KL, "the logits differ"

    float_logits = transformers_logits(export.model)
    simulated_error = float(kl_by_prompt(float_logits, simulated).mean())
    vllm_error = float(kl_by_prompt(float_logits, logits).mean())
    assert vllm_error == pytest.approx(simulated_error, rel=0.25, abs=SAME_KL)
    assert (simulated_error > SAME_KL) == bool(plan.attention.weight or plan.kv_cache)
    assert answer["scales"] == pytest.approx(calibrated_scales(export.result)), "the scales differ"
    return answer


@pytest.mark.parametrize(("family", "recipe"), cases_in(VLLM_RUNS))
def test_vllm_gives_the_logits_of_each_family_and_recipe(family, recipe, make_export, vllm):
    is_traced = family in models.NAMED
    recipe_and_flags = f"{recipe} --smooth all" if is_traced else recipe
    config_changes = PLAIN_GPT2 if family == "gpt2" else {}
    export = make_export(family, recipe_and_flags, **config_changes)
    assert export.offers_vllm
    answer = check_in_vllm(export, vllm)
    assert bool(answer["stand_ins"]) == needs_stand_in(export.result.plan, export.result.source)


@pytest.mark.parametrize(("family", "recipe"), cases_in(VLLM_LOADS))
def test_vllm_loads_what_it_cannot_run_on_a_cpu(family, recipe, make_export, vllm):
    export = make_export(family, recipe)
    assert export.offers_vllm
    loaded_scales = vllm(export.folder, runs=False)["scales"]
    assert loaded_scales == pytest.approx(calibrated_scales(export.result))


def test_each_traced_family_that_we_offer_for_vllm_is_tested():
    traced = set(models.NAMED)
    assert traced <= {*VLLM_RUNS, *VLLM_LOADS}
    assert traced == {family.removesuffix("_text") for family in TRACED_IN_VLLM}


def test_vllm_would_misread_minimax_m3s_language_model_alone(make_export, vllm, monkeypatch):
    monkeypatch.setitem(models.NAMED, "minimax_m3_vl_text", {})
    export = make_export("minimax_m3_vl_text", "float")
    assert not export.offers_vllm
    with pytest.raises(AssertionError, match="the logits differ"):
        check_in_vllm(export, vllm)


def test_vllm_refuses_a_mistral_4_inside_a_vision_checkpoint(make_export, vllm):
    text_config = models.random_model("mistral4").config.to_dict()
    del text_config["dtype"]
    export = make_export("mistral3", "float", **text_config)
    assert not export.offers_vllm
    with pytest.raises(Refused, match="No model architectures are specified"):
        vllm(export.folder)


def test_vllm_refuses_a_quantized_deepseek_v4(make_export, vllm):
    export = make_export("deepseek_v4", "w8")
    assert not export.offers_vllm
    with pytest.raises(Refused, match="weight_scale_inv"):
        vllm(export.folder, runs=False)


@pytest.mark.parametrize(
    ("family", "recipe_and_flags", "config_changes"),
    [
        ("llama", "fp8 --kv-cache fp8", {}),
        ("qwen3_moe-mixed", "fp8 --kv-cache fp8", {}),
        ("falcon-11b", "float --kv-cache fp8", UNTIED),
        ("llama-biased-tied", "fp8 --keep-float 0.self_attn.k_proj --keep-float down_proj", {}),
        ("mixtral", "fp8 --keep-float 1.*.experts.2.w2", {"tie_word_embeddings": True}),
        ("mixtral", "w8", {"sliding_window": 16}),
        ("qwen3_moe", "w8", WINDOW),
        ("qwen3", "w8", WINDOW | {"max_window_layers": 0}),
        ("llama", "int8 --rotate", {}),
        ("gemma", "w8", UNTIED),
        ("gemma3_text", "w8", UNTIED),
        ("gemma3_text", "w8", {"hidden_activation": "silu"}),
        ("opt", "w8", UNTIED),
        ("phi3", "w8", LONG_CONTEXT),
        ("gpt2", "float", PLAIN_GPT2 | UNTIED),
        ("gpt_oss", "fp8 --keep-float experts", {}),
        ("deepseek_v3", "w4", {}),
        ("glm4_moe", "fp8 --kv-cache fp8", {}),
        ("qwen3_vl", "fp8 --kv-cache fp8", {}),
        ("llama", "w4 --rounding best --layers 1.self_attn=w8 --layers down_proj=mxfp4", {}),
        ("qwen3_moe-mixed", "nvfp4 --layers self_attn=fp8 --kv-cache fp8", {}),
        ("mixtral", "fp8-dynamic --layers 1.*.experts=nvfp4 --layers 2.*.experts=w4", {}),
        ("mixtral", "w4 --promote-to w8 --max-size 1.3MB", {}),
        ("deepseek_v3", "fp8 --layers mlp.experts=nvfp4 --layers shared_experts=w8", {}),
        ("qwen3_vl", "nvfp4 --layers self_attn=fp8", {}),
        ("phi3", "nvfp4", {}),
        ("granitemoeshared", "w4 --rounding best", {}),
        ("phi3", "w4 --asymmetric --layers 1.mlp=w6 --layers 2.*.o_proj=w8 --head w5", {}),
        ("qwen3_moe", "w4 --asymmetric --layers 1.*.experts=w5 --rounding gptq --head w8", {}),
        ("llama-biased-tied", "w3 --promote-to w6 --max-size 600kB --head w4", {}),
        ("qwen3", "fp8 --head fp8", {"vocab_size": 330}),
        ("gemma3", "w4a8 --rounding best --head w4a8", {}),
        ("gptj", "mxfp8 --rounding gptq --head int8", {}),
        ("gpt_neox", "w8 --head mxfp8", {}),
        ("deepseek_v3", "w5 --rounding best --head fp8-dynamic", {}),
        ("qwen3_vl", "w8 --head nvfp4", {}),
        ("granitemoe", "int8 --keep-float 1.*.experts --kv-cache fp8", {}),
        (
            "granitemoehybrid",
            "fp8 --keep-float 0.mamba --layers 2.mamba=w8 --keep-float 1.*.experts --kv-cache fp8",
            {},
        ),
    ],
)
def test_options_and_unusual_models(family, recipe_and_flags, config_changes, make_export, vllm):
    export = make_export(family, recipe_and_flags, **config_changes)
    assert export.offers_vllm
    answer = check_in_vllm(export, vllm)
    assert ("cache" in answer["stand_ins"]) == ("--kv-cache" in recipe_and_flags)


MODELOPT_MIXES = [
    ("llama-biased-tied", "fp8 --kv-cache fp8 --keep-float 0.self_attn.k_proj"),
    ("llama", "nvfp4 --layers self_attn=fp8 --layers 1.mlp=nvfp4-weights --layers 2.mlp=float"),
    ("qwen3_moe-mixed", "nvfp4 --layers self_attn=fp8 --kv-cache fp8"),
    ("mixtral", "fp8 --layers 1.*.experts=nvfp4 --keep-float 2.*.experts"),
    ("mixtral", "fp8-block --layers self_attn=fp8"),
    ("deepseek_v3", "fp8 --layers mlp.experts=nvfp4"),
    ("qwen3_vl", "nvfp4 --layers self_attn=fp8 --kv-cache fp8"),
    ("phi3", "nvfp4 --layers self_attn=fp8 --kv-cache fp8"),
    ("gemma3", "nvfp4 --layers self_attn=fp8 --keep-float 1.mlp"),
    ("granitemoehybrid", "fp8 --layers experts=nvfp4 --keep-float 0.mamba"),
]


@pytest.mark.parametrize(("family", "recipe_and_flags"), cases_in(VLLM_MODELOPT) + MODELOPT_MIXES)
def test_vllms_modelopt_loader_gives_the_logits_of_the_hf_export(
    family, recipe_and_flags, make_export, vllm
):
    hf_export = make_export(family, recipe_and_flags)
    assert "vllm serve" in distquant("export", hf_export.run, "--to", "modelopt").out
    assert len(list(hf_export.run.glob("results/*"))) == 1, "both exports hold the same codes"
    (folder,) = hf_export.run.glob("exports/modelopt-*")
    check_in_vllm(hf_export, vllm, folder, transformers_folder=hf_export.folder)


@pytest.mark.parametrize(
    ("family", "flags", "error"),
    [
        ("llama", "--recipe w4", "ModelOpt currently only"),
        ("bloom", "", "_repack_qkv"),
        ("gptj", "--kv-cache fp8", "no attribute `attn`"),
    ],
)
@pytest.mark.usefixtures("unrefused")
def test_what_we_say_vllms_modelopt_loader_refuses_it_does(
    family, flags, error, tiny, data, tmp_path, vllm
):
    model = tiny(family, **sizes_for_vllm(family, tiled=True))
    command = ("quantize", model, "--out", tmp_path, *data, "--export", "modelopt")
    assert "vllm serve" not in distquant(*command, *flags.split()).out
    (folder,) = tmp_path.glob("exports/*")
    with pytest.raises(Refused, match=error):
        vllm(folder)


def test_vllm_runs_a_sharded_export(make_export, vllm, monkeypatch):
    monkeypatch.setattr(weights, "SHARD_BYTES", 200_000)
    export = make_export("qwen3_moe-mixed", "w4")
    assert len(list(export.folder.glob("model-*.safetensors"))) > 2
    assert export.offers_vllm
    check_in_vllm(export, vllm)


@pytest.fixture(scope="module")
def export_with_every_scale(make_export):
    return make_export("llama", "fp8 --kv-cache fp8")


@pytest.mark.parametrize(
    ("scale", "damage", "failure"),
    [
        ("self_attn.o_proj.input_scale", "removed", "not initialized.*o_proj.input_scale"),
        ("mlp.down_proj.weight_scale", "doubled", "the logits differ"),
        ("self_attn.v_scale", "doubled", "the scales differ"),
        ("self_attn.k_scale", "removed", "differ"),
    ],
)
def test_a_scale_removed_or_doubled_fails(
    scale, damage, failure, export_with_every_scale, vllm, tmp_path
):
    def damage_scale(tensors):
        name = f"model.layers.1.{scale}"
        if damage == "doubled":
            tensors[name] *= 2
        else:
            del tensors[name]

    damaged = shutil.copytree(export_with_every_scale.folder, tmp_path / "damaged")
    models.edit_tensors(damaged, damage_scale)
    with pytest.raises((Refused, AssertionError), match=failure):
        check_in_vllm(export_with_every_scale, vllm, damaged)


@pytest.mark.parametrize(
    ("family", "recipe_and_flags", "config_changes", "error"),
    [
        ("llama", "int8 --kv-cache int8", {}, "type=int"),
        ("mixtral", "int8-static", {}, "Unsupported FusedMoe scheme"),
        ("falcon-7b", "w8", {}, "Assertion failed"),
        ("falcon-7b", "float", {"ffn_hidden_size": 160}, "exceeds dimension size"),
        ("bloom", "fp8", {}, "_repack_qkv"),
        ("bloom", "w4", {}, "_repack_qkv"),
        ("bloom", "float", UNTIED, "no module or parameter named 'lm_head'"),
        ("gemma2", "float", UNTIED, "no module or parameter named 'lm_head'"),
        ("gemma2", "float", {"hidden_activation": "silu"}, "hidden_activation"),
        ("falcon-7b", "w5", {}, "Assertion failed"),
        ("opt", "w8 --head w8", {}, "lm_head"),
        ("llama", "w8 --head fp8-block", {}, "AssertionError"),
        ("llama", "w8 --head w3", {"vocab_size": 330}, "AssertionError"),
        ("qwen3_moe", "w4a8", {"moe_intermediate_size": 128}, "by 256"),
        ("gpt2", "float", {}, "not config.scale_attn_by_inverse_layer_idx"),
        (
            "gpt2",
            "float",
            PLAIN_GPT2 | {"reorder_and_upcast_attn": True},
            "not config.reorder_and_upcast_attn",
        ),
        ("mistral", "float", {"hidden_act": "gelu"}, "Unsupported activation"),
        ("kimi_k25", "fp8-dynamic", {"tie_word_embeddings": True}, "not initialized.*lm_head"),
    ],
)
@pytest.mark.usefixtures("unrefused")
def test_what_we_say_vllm_refuses_it_does(
    family, recipe_and_flags, config_changes, error, make_export, vllm
):
    export = make_export(family, recipe_and_flags, **config_changes)
    assert not export.offers_vllm
    with pytest.raises(Refused, match=error):
        vllm(export.folder)


@pytest.mark.parametrize(
    ("family", "config_changes"),
    [
        ("gpt2", PLAIN_GPT2 | {"scale_attn_weights": False}),
        ("falcon-7b", {"activation": "relu"}),
        ("mixtral", {"hidden_act": "gelu"}),
        ("granitemoe", {"hidden_act": "gelu"}),
        ("granitemoe", {"attention_bias": True}),
        ("qwen3", WINDOW | {"max_window_layers": 1}),
        ("llama", {"sliding_window": 16}),
    ],
)
def test_what_vllm_would_misread_gets_no_command(family, config_changes, make_export, vllm):
    export = make_export(family, "float", **config_changes)
    assert not export.offers_vllm
    with pytest.raises(AssertionError, match="the logits differ"):
        check_in_vllm(export, vllm)
