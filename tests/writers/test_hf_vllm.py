"""hf and modelopt exports in vLLM's engine, on a CPU, against transformers and `eval`'s simulation.

A new family or recipe goes into `VLLM_RUNS` in tools/support_table.py, and so into docs/support.md.
Arithmetic that vLLM lacks on a CPU goes into tests/support/oracles/vllm_stand_ins.py.
"""

import copy
import shutil
from dataclasses import dataclass
from pathlib import Path

import models
import pytest
import torch
from helpers import distquant, simulated_logits, small_groups, stored_result
from transformers.models.bloom.modeling_bloom import BloomGelu
from vllm_environment import Refused, running_vllm

from distquant.quant.formats import INT8
from distquant.store.result import Result
from distquant.writers.hf import weights
from distquant.writers.servers import TRACED_IN_VLLM
from tools.support_table import VLLM_LOADS, VLLM_MODELOPT, VLLM_RUNS, needs_stand_in

pytestmark = [pytest.mark.slow, pytest.mark.needs("vllm")]

SAME = 1e-6  # of KL, where both sides round the same values in float32
PROMPTS = (10, 20)  # longer than the test models' sliding windows
PLAIN_GPT2 = {"scale_attn_by_inverse_layer_idx": False}
UNTIED = {"tie_word_embeddings": False}
WINDOW = {"use_sliding_window": True, "sliding_window": 16}
FACTORS = {"short_factor": [1.5] * 16, "long_factor": [4.0] * 16}
LONG_CONTEXT = {"original_max_position_embeddings": 128}
LONG_CONTEXT |= {"rope_parameters": {"rope_type": "longrope", "rope_theta": 500.0, **FACTORS}}


def sizes(name, request):
    """vLLM's attention for a CPU takes heads of 32 values or more."""
    if (own := models.CONFIGS.get(name)) is None:  # the traced families' are large enough
        return {}
    wide = {"hidden_size": 128, "num_attention_heads": 4}
    wide |= models.TILED if "fp8-block" in request else {}
    return wide | {"head_dim": 32} if "head_dim" in own else wide


@dataclass(frozen=True)
class Export:
    model: Path
    folder: Path
    result: Result
    advice: str  # the summary's line for vLLM


@pytest.fixture(scope="module")
def vllm(tmp_path_factory):
    with running_vllm(tmp_path_factory.mktemp("vllm")) as run:
        yield lambda folder, runs=True: run(folder, prompts() if runs else prompts()[:0])


@pytest.fixture(scope="module")
def export(data, tmp_path_factory):
    def make(name, request, **changes):
        """`request` is a recipe and any flags."""
        model, run = tmp_path_factory.mktemp(name), tmp_path_factory.mktemp("run")
        models.save_model(name, model, **copy.deepcopy(sizes(name, request) | changes))
        flags = (*small_groups(request), "--recipe", *request.split())
        lines = distquant("quantize", model, "--out", run, *data, *flags).out.splitlines()
        (advice,) = (line for line in lines if "vLLM: " in line)
        (folder,) = (run / "exports").iterdir()
        return Export(model, folder, stored_result(run), advice)

    return make


@pytest.fixture(autouse=True)
def exact_gelu_in_bloom(monkeypatch):
    """As in vLLM. transformers' approximation is near enough in float, but flips rounded inputs."""
    monkeypatch.setattr(BloomGelu, "forward", lambda _, x: torch.nn.functional.gelu(x))


@pytest.fixture
def unrefused(monkeypatch):
    """Write even an export that nothing loads, to show that vLLM does fail on it."""
    monkeypatch.setattr("distquant.writers.request.check_consumed", lambda *_: None)


def prompts():
    return models.some_tokens(PROMPTS[0] * PROMPTS[1]).view(PROMPTS)


def in_transformers(folder):
    model = models.load(folder)
    if model.config.model_type == "gemma2":  # other kernels leave out its cap
        model.set_attn_implementation("eager")
    return model(prompts()).logits[:, :-1]


def kl(want, got):
    """For each prompt."""
    p, q = (logits.double().log_softmax(-1) for logits in (want, got))
    return (p.exp() * (p - q)).sum(-1).mean(-1)


def calibrated_scales(result):
    blocks = [result.block(index) for index in range(result.arch.blocks)]
    scales = [weight.input_scale for block in blocks for weight in block.weights.values()]
    scales += [scale for block in blocks for scale in (block.k_scale, block.v_scale)]
    return sorted({scale.item() for scale in scales if scale is not None})


def check(export, vllm, folder=None, labelled_as=None):
    """vLLM runs the model that was quantized, from `folder` if that is given. transformers is given
    the same, or the one that is `labelled_as` it can read."""
    folder, plan, experts = folder or export.folder, export.result.plan, export.result.arch.experts
    answer = vllm(folder)
    got, exact = answer["logits"], in_transformers(export.model)
    simulated = simulated_logits(export.result, prompts())[:, :-1]
    references = [simulated]
    # transformers has a finer INT8 step, and rounds no expert's input and not every cache.
    # It also rounds decoded FP4 weights to bfloat16.
    rounds = any(fmt.input for fmt in plan.formats)
    unlike = any(fmt.scheme == INT8 or fmt.weight.number == "fp4" for fmt in plan.formats)
    if not (unlike or plan.kv_cache or (experts and (rounds or plan.max_size))):
        references.append(in_transformers(labelled_as or folder))
    # A code that flips on a tie disturbs one prompt, but a fault in the files disturbs all.
    best_or_worst = min if rounds or plan.kv_cache else max
    assert max(best_or_worst(kl(want, got)) for want in references) < SAME, "the logits differ"
    error = float(kl(exact, simulated).mean())
    assert float(kl(exact, got).mean()) == pytest.approx(error, rel=0.25, abs=SAME)
    assert (error > SAME) == bool(plan.attention.weight or plan.kv_cache)
    assert answer["scales"] == pytest.approx(calibrated_scales(export.result)), "the scales differ"
    return answer


def check_offered(export, vllm):
    assert "vllm serve" in export.advice
    return check(export, vllm)


@pytest.mark.sampled(
    *("llama-", "mixtral-fp8", "mixtral-nvfp4", "mixtral-w4", "qwen3-", "qwen3_moe", "gemma3-"),
    *("phi3", "falcon-7b", "gpt2", "deepseek_v3", "qwen3_vl-", "llama4-fp8", "gpt_oss-mxfp4"),
)
@pytest.mark.parametrize(
    ("name", "recipe"), [(name, each) for name, recipes in VLLM_RUNS.items() for each in recipes]
)
def test_vllm_gives_the_logits_of_each_family_and_recipe(name, recipe, export, vllm):
    smoothing = " --smooth all" * (name in models.NAMED)
    made = export(name, recipe + smoothing, **PLAIN_GPT2 if name == "gpt2" else {})
    answer = check_offered(made, vllm)
    assert bool(answer["stand_ins"]) == needs_stand_in(made.result.plan, made.result.source)


@pytest.mark.sampled("qwen3_5_moe", "deepseek_v32")
@pytest.mark.parametrize(
    ("name", "recipe"), [(name, each) for name, recipes in VLLM_LOADS.items() for each in recipes]
)
def test_vllm_loads_what_it_cannot_run_on_a_cpu(name, recipe, export, vllm):
    made = export(name, recipe)
    assert "vllm serve" in made.advice
    assert vllm(made.folder, runs=False)["scales"] == pytest.approx(calibrated_scales(made.result))


def test_each_traced_family_that_we_offer_for_vllm_is_tested():
    tested = {*VLLM_RUNS, *VLLM_LOADS} & {*models.NAMED}
    assert tested == {*models.NAMED} == {name.removesuffix("_text") for name in TRACED_IN_VLLM}


def test_vllm_refuses_a_quantized_deepseek_v4(export, vllm):
    made = export("deepseek_v4", "w8")
    assert "vllm serve" not in made.advice
    with pytest.raises(Refused, match="weight_scale_inv"):
        vllm(made.folder, runs=False)


@pytest.mark.parametrize(
    ("name", "request_", "changes"),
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
    ],
)
@pytest.mark.sampled("llama", "qwen3_moe-mixed", "mixtral-fp8")
def test_options_and_unusual_models(name, request_, changes, export, vllm):
    answer = check_offered(export(name, request_, **changes), vllm)
    assert ("cache" in answer["stand_ins"]) == ("--kv-cache" in request_)


MODELOPT = [(name, each) for name, recipes in VLLM_MODELOPT.items() for each in recipes]
MODELOPT += [
    ("llama-biased-tied", "fp8 --kv-cache fp8 --keep-float 0.self_attn.k_proj"),
    ("llama", "nvfp4 --layers self_attn=fp8 --layers 1.mlp=nvfp4-weights --layers 2.mlp=float"),
    ("qwen3_moe-mixed", "nvfp4 --layers self_attn=fp8 --kv-cache fp8"),
    ("mixtral", "fp8 --layers 1.*.experts=nvfp4 --keep-float 2.*.experts"),
    ("mixtral", "fp8-block --layers self_attn=fp8"),
    ("deepseek_v3", "fp8 --layers mlp.experts=nvfp4"),
    ("qwen3_vl", "nvfp4 --layers self_attn=fp8 --kv-cache fp8"),
    ("phi3", "nvfp4 --layers self_attn=fp8 --kv-cache fp8"),
    ("gemma3", "nvfp4 --layers self_attn=fp8 --keep-float 1.mlp"),
]
WITH_CACHE = ("mistral", "qwen2", "qwen3", "qwen3_moe", "gemma", "gemma2", "gemma3_text", "opt")
OTHER_FAMILIES = [
    pytest.param(name, "fp8" + " --kv-cache fp8" * (name in WITH_CACHE), marks=pytest.mark.thorough)
    for name, recipes in VLLM_RUNS.items()
    if "fp8" in recipes and name not in VLLM_MODELOPT
]


@pytest.mark.parametrize(("name", "request_"), MODELOPT + OTHER_FAMILIES)
@pytest.mark.sampled("llama-", "qwen3_moe-mixed", "mixtral-fp8")
def test_vllms_modelopt_loader_gives_the_logits_of_the_hf_export(name, request_, export, vllm):
    made = export(name, request_)
    run = made.folder.parent.parent
    lines = distquant("export", run, "--to", "modelopt").out
    (folder,) = run.glob("exports/modelopt-*")
    assert "vllm serve" in lines and len(list(run.glob("results/*"))) == 1  # the same codes
    check(made, vllm, folder, labelled_as=made.folder)


@pytest.mark.parametrize(
    ("name", "flags", "error"),
    [
        ("llama", "--recipe w4", "ModelOpt currently only"),
        ("bloom", "", "_repack_qkv"),
        ("gptj", "--kv-cache fp8", "no attribute `attn`"),
    ],
)
@pytest.mark.usefixtures("unrefused")
def test_what_we_say_vllms_modelopt_loader_refuses_it_does(
    name, flags, error, tiny, data, tmp_path, vllm
):
    job = ("quantize", tiny(name, **sizes(name, "fp8-block")), "--out", tmp_path, *data)
    assert "vllm serve" not in distquant(*job, "--export", "modelopt", *flags.split()).out
    with pytest.raises(Refused, match=error):
        vllm(next(tmp_path.glob("exports/*")))


def test_shards(export, vllm, monkeypatch):
    monkeypatch.setattr(weights, "SHARD_BYTES", 200_000)
    made = export("qwen3_moe-mixed", "w4")
    assert len(list(made.folder.glob("model-*.safetensors"))) > 2
    check_offered(made, vllm)


@pytest.mark.parametrize(
    ("scale", "doubled", "failure"),
    [
        ("self_attn.o_proj.input_scale", False, "not initialized.*o_proj.input_scale"),
        ("mlp.down_proj.weight_scale", True, "the logits differ"),
        ("self_attn.v_scale", True, "the scales differ"),
        ("self_attn.k_scale", False, "differ"),
    ],
)
def test_a_scale_removed_or_doubled_fails(scale, doubled, failure, export, vllm, tmp_path):
    def damage(tensors):
        value = tensors.pop(name := f"model.layers.1.{scale}")
        return tensors | {name: 2 * value} if doubled else tensors

    made = export("llama", "fp8 --kv-cache fp8")
    damaged = shutil.copytree(made.folder, tmp_path / "damaged")
    models.edit_tensors(damaged, damage)
    with pytest.raises((Refused, AssertionError), match=failure):
        check(made, vllm, damaged)


@pytest.mark.parametrize(
    ("name", "request_", "changes", "error"),
    [
        ("llama", "int8 --kv-cache int8", {}, "type=int"),
        ("mixtral", "int8-static", {}, "Unsupported FusedMoe scheme"),
        ("falcon-7b", "w8", {}, "Assertion failed"),
        ("falcon-7b", "float", {"ffn_hidden_size": 160}, "exceeds dimension size"),
        ("bloom", "fp8", {}, "_repack_qkv"),
        ("bloom", "w4", {}, "_repack_qkv"),
        ("bloom", "nvfp4", {}, "_repack_qkv"),
        ("bloom", "float", UNTIED, "no module or parameter named 'lm_head'"),
        ("gemma2", "float", UNTIED, "no module or parameter named 'lm_head'"),
        ("gemma2", "float", {"hidden_activation": "silu"}, "hidden_activation"),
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
@pytest.mark.sampled("llama", "mixtral", "falcon-7b-w8", "bloom-fp8", "mistral")
@pytest.mark.usefixtures("unrefused")
def test_what_we_say_vllm_refuses_it_does(name, request_, changes, error, export, vllm):
    made = export(name, request_, **changes)
    assert "vllm serve" not in made.advice
    with pytest.raises(Refused, match=error):
        vllm(made.folder)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("gpt2", PLAIN_GPT2 | {"scale_attn_weights": False}),
        ("falcon-7b", {"activation": "relu"}),
        ("mixtral", {"hidden_act": "gelu"}),
        ("qwen3", WINDOW | {"max_window_layers": 1}),
        ("llama", {"sliding_window": 16}),
    ],
)
def test_what_vllm_would_misread_gets_no_command(name, changes, export, vllm):
    made = export(name, "float", **changes)
    assert "vllm serve" not in made.advice
    with pytest.raises(AssertionError, match="the logits differ"):
        check(made, vllm)
