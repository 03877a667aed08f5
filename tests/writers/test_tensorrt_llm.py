"""The rank files, run by a reader of our own that follows TensorRT-LLM's model classes."""

import copy
import json
import shlex
from collections import defaultdict

import models
import pytest
import torch
from helpers import distquant, refusal, relative_error, simulated_logits, stored_result
from safetensors.torch import load_file
from tensorrt_llm_runner import engine_logits

from distquant.config import LayoutOptions
from distquant.quant.plan import Plan
from distquant.store.run import read_run
from distquant.writers import tensorrt_llm

RECIPES = ("fp8", "fp8-dynamic", "int8", "int8-static", "w8", "w4", "float")
STATIC = ("fp8", "int8-static", "w8", "w4", "float")
# This is wide enough for w8 and w4 on two ranks, with a vocabulary that they can't share evenly.
WIDE = {"hidden_size": 128, "num_hidden_layers": 2, "vocab_size": 301}
GQA = WIDE | {"num_key_value_heads": 4, "intermediate_size": 384}
PLAIN_GPT2 = {"scale_attn_by_inverse_layer_idx": False}
GEMMA3 = {"rope_scaling": None}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "original_max_position_embeddings": 16,
    "short_factor": [1.0, 1.1, 1.2, 1.3],
    "long_factor": [1.0, 2.0, 4.0, 8.0],
}
EXPERTS = ("fp8", "w8", "w4", "float")
NOT_WEIGHT_ONLY = tuple(recipe for recipe in RECIPES if recipe not in ("w8", "w4"))

# Each case is a model, changes to its config, --tp, --pp, --kv-cache and the recipes to export.
CASES = [
    ("llama", GQA, 2, 2, "int8", RECIPES),
    ("llama-biased-tied", {"vocab_size": 301}, 4, 3, "fp8", NOT_WEIGHT_ONLY),
    ("mistral", {}, 8, 1, "none", ("fp8", "int8")),
    ("qwen2", {}, 4, 1, "int8", ("fp8", "int8", "int8-static")),
    ("qwen3", GQA | {"head_dim": 32}, 2, 2, "fp8", STATIC),
    ("gpt2", WIDE | PLAIN_GPT2 | {"max_position_embeddings": 99}, 2, 2, "int8", RECIPES),
    ("gptj", WIDE, 2, 1, "fp8", RECIPES),
    ("falcon-rw", WIDE, 2, 2, "int8", STATIC),
    ("falcon-7b", {}, 4, 1, "fp8", NOT_WEIGHT_ONLY),
    ("falcon-40b", WIDE | {"num_kv_heads": 4, "bias": True}, 2, 2, "none", RECIPES),
    ("falcon-11b", {}, 1, 3, "int8", NOT_WEIGHT_ONLY),
    ("gemma", GQA, 2, 2, "fp8", RECIPES),
    ("gemma2", GQA, 2, 1, "int8", STATIC),
    ("gemma3", GQA | GEMMA3 | {"num_hidden_layers": 3}, 2, 1, "fp8", STATIC),
    ("phi3", GQA | {"sliding_window": 16}, 2, 1, "fp8", RECIPES),
    ("opt", WIDE | {"ffn_dim": 256, "max_position_embeddings": 99}, 2, 1, "int8", STATIC),
    ("opt-350m", WIDE | {"ffn_dim": 256}, 2, 1, "none", STATIC),
    ("bloom", WIDE, 2, 1, "int8", RECIPES),
    ("mixtral", GQA | {"intermediate_size": 256, "sliding_window": 16}, 2, 2, "fp8", EXPERTS),
    ("qwen3_moe", GQA | {"moe_intermediate_size": 128}, 2, 1, "int8", EXPERTS),
]


def export(model, run, recipes, *flags):
    """Export these recipes in one job, and yield each export's folder and result."""
    exports = [f"--export=tensorrt-llm:{recipe}" for recipe in recipes]
    distquant("quantize", model, "--out", run, *exports, *flags)
    result_names = {stored.plan: name for name, stored in read_run(run).results.items()}
    for folder in sorted((run / "exports").iterdir()):
        plan = Plan.from_json(json.loads((folder / "distquant.json").read_text())["plan"])
        yield folder, stored_result(run, result_names[plan])


def sequences():
    return models.some_tokens(6 * 24).view(6, 24)


def exact_logits(folder):
    model = models.load(folder)
    if model.config.model_type == "gemma2":
        model.set_attn_implementation("eager")  # The default leaves out its cap on attention.
    return model(sequences()).logits


def typical_error(got, want):
    """Return the median token's error. A token sent to another expert would swamp a mean."""
    return float(((got - want).norm(dim=-1) / want.norm(dim=-1)).median())


def check_logits(folder, result, exact):
    """Check that the export computes what `eval` simulates. `exact` is the float logits."""
    tokens = sequences()
    recipe = result.plan.recipe
    simulated = simulated_logits(result, tokens)
    got = engine_logits(folder, tokens)
    # A code that flips on a tie disturbs one sequence, but a fault in the files disturbs all.
    assert min(map(relative_error, got, simulated)) < 2e-5, recipe
    error = relative_error(simulated, exact)
    assert relative_error(got, simulated) < 0.5 * error + 2e-5, recipe
    if recipe in ("fp8-dynamic", "int8", "w8"):
        on_device = engine_logits(folder, tokens, as_eval=False)
        # Norms in the residual stream compound their outliers, so a few codes decide the error.
        margin = 1.2 if "final_norm" in result.arch.family.outer else 2
        measure = typical_error if result.arch.experts else relative_error
        assert measure(on_device, exact) < margin * measure(simulated, exact), recipe


def check_read_back(folder, result, layout, tolerance):
    """Check that the writer's reader finds the result's tensors in the export."""
    result = tensorrt_llm.as_stored(result)
    read = tensorrt_llm.read_back(folder, result.shapes(), layout)

    def check(block, expected):
        chunks = defaultdict(list)
        for name, chunk in read(block):
            chunks[name].append(chunk)
        got = {name: torch.cat(parts) for name, parts in chunks.items()}
        expected = {name: tensor for name, tensor in expected.items() if tensor is not None}
        torch.testing.assert_close(got, expected, rtol=tolerance, atol=0)

    outer = {}
    for role in result.arch.family.outer:
        for name in (f"{role}.weight", f"{role}.bias"):
            outer[name] = result.outer(name)
    check(None, outer)

    for index in range(result.arch.blocks):
        block = result.block(index)
        expected = block.floats() | {"k_scale": block.k_scale, "v_scale": block.v_scale}
        for role, weight in block.weights.items():
            expected[f"{role}.input_scale"] = weight.input_scale
            expected[f"{role}.smoother"] = weight.smoother
        check(index, expected)


@pytest.mark.parametrize(
    ("name", "changes", "tp", "pp", "cache", "recipes"),
    [
        pytest.param(*case, id=case[0], marks=() if case[0] == "llama" else pytest.mark.slow)
        for case in CASES
    ],
)
def test_ranks_compute_what_eval_simulates(
    name, changes, tp, pp, cache, recipes, tiny, data, tmp_path
):
    model = tiny(name, **changes)
    exact = exact_logits(model)
    flags = (*data, "--tp", tp, "--pp", pp, "--kv-cache", cache)
    if name not in ("llama", "gptj", "mixtral"):  # These three stand for the default rounding.
        flags += ("--rounding", "nearest")
    exports = list(export(model, tmp_path, recipes, *flags))
    assert len(exports) == len(recipes)
    for folder, result in exports:
        check_logits(folder, result, exact)
        check_read_back(folder, result, LayoutOptions(tp=tp, pp=pp), 1e-6)
    distquant("verify", folder)


KEEP_FLOAT_RECIPES = ("fp8", "int8-static", "w8", "w4")


@pytest.mark.parametrize(
    ("name", "changes", "flags", "float_layers"),
    [
        (
            "llama",
            GQA | {"num_hidden_layers": 4},
            "--tp 2 --pp 2 --keep-float 3.mlp.up_proj --keep-float 0.self_attn.o_proj",
            "0.o 1.gate 1.up 2.o 3.gate 3.up",
        ),
        (
            "gptj",
            WIDE,
            "--tp 2 --alpha 0.5 --keep-float 1.mlp.fc_out --keep-float 0.attn.v_proj",
            "0.q 0.k 0.v 1.down",
        ),
    ],
    ids=["stages", "explicit-smoothers"],
)
@pytest.mark.slow
def test_float_layers_are_excluded(name, changes, flags, float_layers, tiny, data, tmp_path):
    model = tiny(name, **changes)
    exact = exact_logits(model)
    exports = list(export(model, tmp_path, KEEP_FLOAT_RECIPES, *data, *flags.split()))
    assert len(exports) == len(KEEP_FLOAT_RECIPES)
    for folder, result in exports:
        assert result.plan.float_layers == tuple(float_layers.split())
        check_logits(folder, result, exact)
        distquant("verify", folder)
        build_command, *_ = tensorrt_llm.next_steps(result, LayoutOptions(), folder)
        feeds_float_from_fp8 = result.plan.recipe == "fp8" and "0.o" in float_layers
        assert ("fmha disable" in build_command) == feeds_float_from_fp8


def test_experts_are_spared_together(tiny, data, tmp_path):
    model = tiny("mixtral", **GQA | {"intermediate_size": 128, "num_local_experts": 3})
    flags = ("--tp", 2, "--keep-float", "1.block_sparse_moe.experts.2.w2", *data)
    exports = list(export(model, tmp_path, ("fp8", "w8", "w4"), *flags))
    assert len(exports) == 3
    for folder, result in exports:
        assert len(result.plan.float_layers) == 3 * 3
        check_logits(folder, result, exact_logits(model))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("gemma2", {"attention_bias": True}),
        ("gemma3_text", GEMMA3 | {"final_logit_softcapping": 3.0}),
        ("gemma3", GEMMA3 | {"layer_types": ["sliding_attention"] * 3}),
        ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 16}),
        ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 64}),
        ("phi3", {"partial_rotary_factor": 0.5, "tie_word_embeddings": True}),
        ("opt-350m", {"word_embed_proj_dim": 64, "activation_function": "gelu_new"}),
        ("qwen3_moe", {"norm_topk_prob": True, "use_sliding_window": True, "sliding_window": 16}),
    ],
)
@pytest.mark.slow
def test_variants_give_transformers_logits(name, changes, tmp_path):
    model = models.save_model(name, tmp_path / "m", **copy.deepcopy(changes))
    ((folder, result),) = export(model, tmp_path / "run", ["float"], "--tp", 4)
    assert relative_error(engine_logits(folder, sequences()), exact_logits(model)) < 2e-5
    steps = " ".join(tensorrt_llm.next_steps(result, LayoutOptions(tp=4), folder))
    assert ("language model only" in steps) == (name == "gemma3")


@pytest.mark.parametrize("name", ["gemma", "opt-350m", "mixtral"])
def test_reworked_tensors_in_sixteen_bits(name, tiny, tmp_path):
    """Gemma's 1 + w and OPT's tables are rounded again, and a router is widened."""
    model = tiny(name, dtype=torch.bfloat16)
    ((folder, _),) = export(model, tmp_path, ["float"], "--tp", 2)
    distquant("verify", folder)
    exact = exact_logits(model)
    error = relative_error(models.load(model, torch.bfloat16)(sequences()).logits, exact)
    assert relative_error(engine_logits(folder, sequences()), exact) < error


def test_groups_of_128(tiny, tmp_path):
    model = tiny("llama", **GQA)
    flags = ("--group-size", 128, "--smooth", "none", "--rounding", "nearest")
    ((folder, result),) = export(model, tmp_path, ["w4"], *flags)
    check_logits(folder, result, exact_logits(model))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_explicit_smoothers_in_sixteen_bits(dtype, tiny, data, tmp_path):
    model = tiny("gptj", dtype=dtype, **WIDE)
    exact = exact_logits(model)
    flags = (*data, "--tp", 2, "--alpha", 0.5)
    for folder, result in export(model, tmp_path, ("int8", "int8-static", "w4"), *flags):
        assert result.block(0).weights["down"].smoother.std() > 0.1
        check_read_back(folder, result, LayoutOptions(tp=2), tensorrt_llm.WRITER.tolerance)
        error = relative_error(simulated_logits(result, sequences()), exact)
        assert relative_error(engine_logits(folder, sequences()), exact) < 1.2 * error


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "default"},
        {"rope_type": "linear", "factor": 4.0},
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64},
        {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 32,
        },
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_rope_is_carried_over(rope, tmp_path):
    model = models.save_model("llama", tmp_path / "m", rope_parameters=rope | {"rope_theta": 500.0})
    ((folder, _),) = export(model, tmp_path / "run", ["float"])
    exact = exact_logits(model)
    assert relative_error(engine_logits(folder, sequences()), exact) < 2e-5
    config = json.loads((folder / "config.json").read_text())
    kind = rope["rope_type"]
    scaling = {key: value for key, value in rope.items() if key != "rope_type"} | {"type": kind}
    assert config["rotary_scaling"] == (None if kind == "default" else scaling)


def test_printed_commands_name_the_files(tiny, tmp_path):
    run = tmp_path / "it's a run"
    flags = ("--export", "tensorrt-llm:float", "--tp", 2, "--pp", 3)
    lines = distquant("quantize", tiny("mistral"), "--out", run, *flags).out.splitlines()
    commands = [line for line in lines if line.lstrip().startswith(("Build:", "Serve:"))]
    build, serve = (shlex.split(line)[1:] for line in commands)
    folder = run / "exports/tensorrt-llm-float-tp2-pp3"
    assert build[:5] == ["trtllm-build", "--checkpoint_dir", str(folder), "--output_dir", serve[1]]
    options = dict(zip(serve[2::2], serve[3::2], strict=True))
    assert (options["--tp_size"], options["--pp_size"]) == ("2", "3")
    assert options["--extra_llm_api_options"] == str(folder / "serve.yaml")
    tokenizer = type(models.tokenizer()).from_pretrained(options["--tokenizer"])
    assert tokenizer.get_vocab() == models.tokenizer().get_vocab()

    stored_sizes = {}
    for path in folder.glob("*.safetensors"):
        for name, tensor in load_file(path).items():
            stored_sizes[path.name, name] = tensor.nbytes
    assert len({file for file, _ in stored_sizes}) == 6
    listed_sizes = {(entry.file, entry.name): entry.size for entry in tensorrt_llm.contents(folder)}
    assert listed_sizes == stored_sizes


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_weight_only_engines_get_commands_only_in_16_bits(dtype, tiny, tmp_path):
    flags = ("--out", tmp_path, "--export", "tensorrt-llm:w8", "--dtype", dtype)
    summary = distquant("quantize", tiny(intermediate_size=128, num_key_value_heads=4), *flags).out
    assert ("--checkpoint_dir" in summary) == (dtype == "float16")
    assert ("trtllm-serve" in summary) == (dtype == "float16")
    assert ("--dtype float16" in summary) == (dtype == "float32")


def test_fp8_biases_are_kept_from_the_fused_mlp(tiny, data, tmp_path):
    flags = ("--out", tmp_path, "--export", "tensorrt-llm", *data)
    assert "--use_fused_mlp disable" in distquant("quantize", tiny("llama-biased-tied"), *flags).out


def test_a_smoother_that_overflows_float16_leaves_no_export(data, tmp_path):
    model = models.random_model("gptj", num_hidden_layers=1)
    model.transformer.h[0].mlp.fc_in.weight[0] = 0
    model.transformer.h[0].mlp.fc_in.bias[0] = 1e-5
    model.half().save_pretrained(tmp_path / "m")
    models.tokenizer().save_pretrained(tmp_path / "m")
    flags = ("--export", "tensorrt-llm:int8-static", "--alpha", 1, *data)
    output = distquant("quantize", tmp_path / "m", "--out", tmp_path / "run", *flags, status=2)
    assert "--dtype bfloat16" in output.err
    assert not list((tmp_path / "run").glob("exports/*"))


IRREGULAR = ["full_attention", "sliding_attention", "sliding_attention"]
YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}


@pytest.mark.parametrize(
    ("name", "changes", "request_", "message"),
    [
        ("llama", {}, "int8-npu", "Use one of fp8, fp8-dynamic, int8, int8-static, w8, w4, float."),
        ("llama", {}, "w4", "multiples of 64 at --tp 1, and one is 160"),
        ("llama", GQA, "w4 --group-size 32", "Use --group-size 64 or 128."),
        ("llama", GQA, "w4 --group-size 128 --tp 2", "Use --group-size 64."),
        ("llama", GQA, "int8 --keep-float down_proj", "Use one of fp8, int8-static, w8, w4,"),
        ("llama", GQA, "fp8-dynamic --keep-float auto:1", "can't follow --keep-float"),
        ("falcon-rw", WIDE, "w4 --tp 2 --keep-float dense", "bias of a float `o` layer"),
        ("llama", {}, "fp8 --tp 3", "Use one of 1, 2, 4, 8."),
        ("llama", {"intermediate_size": 162}, "fp8 --tp 4", "Use one of 1, 2."),
        (
            "llama",
            {"hidden_size": 48, "num_attention_heads": 6, "intermediate_size": 96},
            "fp8 --tp 3",
            "Use one of 1, 2, 6.",
        ),
        ("llama", {}, "fp8 --pp 2", "Use one of 1, 3."),
        ("llama", {}, "w8", "multiples of 64 at --tp 1, and one is 160"),
        ("llama", GQA, "w8 --tp 4", "multiples of 256"),
        ("llama", {"hidden_act": "mish"}, "fp8", "activation `mish`"),
        ("llama", {"rope_parameters": LONGROPE}, "fp8", "rope scaling `longrope`"),
        ("llama", {"rope_parameters": YARN | {"attention_factor": 2.0}}, "fp8", "attention_factor"),
        ("qwen2", {}, "fp8 --pp 3", "sliding window"),
        ("qwen2", {}, "fp8-dynamic", "Use one of fp8, int8, int8-static, float."),
        ("qwen3", {}, "int8", "norms of queries and keys. Use one of fp8, int8-static, float."),
        ("qwen3", {}, "fp8-dynamic", "norms of queries and keys"),
        ("qwen3", {"attention_bias": True}, "fp8", "`attention_bias` True"),
        ("gpt2", {}, "fp8", "scale_attn_by_inverse_layer_idx"),
        ("gpt2", PLAIN_GPT2 | {"scale_attn_weights": False}, "fp8", "scale_attn_weights"),
        ("gptj", {}, "fp8 --pp 3", "no pipeline stages"),
        ("gptj", {"n_inner": 128}, "fp8", "n_inner"),
        ("falcon-rw", {}, "int8", "ALiBi"),
        ("falcon-7b", {"layer_norm_epsilon": 1e-6}, "fp8", "layer_norm_epsilon"),
        ("falcon-7b", {"rope_parameters": YARN}, "fp8", "rope scaling `yarn` for `falcon`"),
        ("gemma2", {}, "int8", "residual stream. Use one of fp8, int8-static, float."),
        ("gemma2", {}, "fp8 --pp 3", "sliding window"),
        ("gemma3", {}, "fp8", "rope scaling `linear` for `gemma3_text`. Use the hf target"),
        ("gemma3_text", GEMMA3, "fp8-dynamic", "norms of queries and keys"),
        ("gemma3_text", GEMMA3 | {"layer_types": IRREGULAR}, "fp8", "every Nth layer"),
        ("phi3", {}, "fp8 --pp 3", "no pipeline stages"),
        ("phi3", {"rope_parameters": LONGROPE}, "int8", "`longrope`. Use one of fp8, int8-static,"),
        ("phi3", {"rope_parameters": LONGROPE | {"factor": 3.0}}, "fp8", "`longrope` factor"),
        ("phi3", {"head_dim": 16}, "fp8", "head_dim"),
        ("opt", {}, "int8", "Use one of fp8, int8-static, float."),
        ("opt", {"enable_bias": False}, "fp8", "enable_bias"),
        ("bloom", {"apply_residual_connection_post_layernorm": True}, "fp8", "apply_residual"),
        ("mixtral", {}, "int8-static", "no kernel for experts. Use one of fp8, float."),
        ("mixtral", {"hidden_act": "relu"}, "fp8", "`hidden_act` relu, only silu"),
        ("qwen3_moe", {}, "fp8-dynamic", "no kernel for experts"),
    ],
)
def test_refusals_say_what_would_work(name, changes, request_, message, data, tmp_path):
    model = models.save_model(name, tmp_path / "m", **copy.deepcopy(changes))
    flags = f"--export tensorrt-llm:{request_}".split()
    assert message in refusal("quantize", model, "--out", tmp_path / "run", *data, *flags)
    assert not (tmp_path / "run/exports").exists()
