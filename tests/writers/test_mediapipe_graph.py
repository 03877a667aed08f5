"""The graph, run by LiteRT's Interpreter, against transformers and against what eval simulates."""

from dataclasses import replace
from itertools import product

import models
import numpy as np
import pytest
import torch
from ai_edge_litert.interpreter import Interpreter
from helpers import refusal, relative_error, simulated_logits, small_groups, stored_result
from mediapipe_tools import export

from distquant.writers.mediapipe.bundles import graph_offsets

FAMILIES = (
    "llama",
    "llama-biased-tied",
    "mistral",
    "qwen2",
    "qwen3",
    "gemma",
    "gemma2",
    "gemma3_text",
    "gemma3",
    "phi3",
)
# The prompt is prefilled in chunks of these lengths, and logits come only from the tokens after it.
PROMPT_CHUNKS = (16, 11)
PROMPT_LENGTH = sum(PROMPT_CHUNKS)
MASKED = -0.7 * np.finfo(np.float32).max
ORIGINAL = {"original_max_position_embeddings": 64}
ROPES = {
    "linear": {"factor": 4.0},
    "llama3": {"factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL},
    "yarn": {"factor": 4.0, **ORIGINAL},
    "dynamic": {"factor": 4.0},
}


def signature_inputs(tokens, start, count, length, context):
    """Return a signature's inputs for `count` tokens, padded to `length` as the runtime does."""
    positions = np.arange(start, start + count, dtype=np.int32)
    padding = (0, length - count)
    # A padding token sees no position at all.
    last_visible = np.pad(positions, padding, constant_values=-1)
    is_visible = np.arange(context) <= last_visible[:, None]
    return {
        "tokens": np.pad(tokens[0].numpy()[positions], padding)[None].astype(np.int32),
        "input_pos": np.pad(positions, padding),
        "mask": np.where(is_visible, 0, MASKED).astype(np.float32)[None, None],
    }


def graph_logits(path, tokens, chunks=PROMPT_CHUNKS):
    """Prefill chunks of these lengths, then decode the remaining tokens and return their logits."""
    begin, end = graph_offsets(path)
    interpreter = Interpreter(model_content=path.read_bytes()[begin:end], num_threads=1)
    inputs = interpreter.get_signature_runner("decode").get_input_details()
    context = inputs["mask"]["shape"][-1]
    caches = {
        name: np.zeros(details["shape"], np.float32)
        for name, details in inputs.items()
        if "kv_cache" in name
    }

    start = 0
    for count in chunks:
        length = 16 if count <= 16 else 128
        prefill = interpreter.get_signature_runner(f"prefill_{length}")
        caches = prefill(**signature_inputs(tokens, start, count, length, context), **caches)
        start += count

    logits = []
    decode = interpreter.get_signature_runner("decode")
    for position in range(start, tokens.shape[1]):
        caches = decode(**signature_inputs(tokens, position, 1, 1, context), **caches)
        logits.append(torch.from_numpy(caches.pop("logits")))
    return torch.cat(logits, 1)


def assert_equals_transformers(model, run, *flags, length=48, chunks=PROMPT_CHUNKS):
    tokens = models.some_tokens(length)
    got = graph_logits(export(model, run, "--recipe", "float", *flags), tokens, chunks)
    expected = models.load(model)(tokens).logits[:, sum(chunks) :]
    assert relative_error(got, expected) < 3e-5


@pytest.mark.parametrize("name", FAMILIES)
def test_float_logits_equal_transformers(name, tiny, tmp_path):
    assert_equals_transformers(tiny(name), tmp_path, length=170, chunks=(128, 16, 11))


@pytest.mark.slow
@pytest.mark.parametrize("rope", ROPES)
def test_rope_scalings(rope, tmp_path):
    parameters = {"rope_type": rope, "rope_theta": 500.0, **ROPES[rope]}
    model = models.save_model("llama", tmp_path / "model", rope_parameters=parameters)
    assert_equals_transformers(model, tmp_path / "run")


def test_phi_3_with_longrope_on_part_of_each_head(tmp_path):
    factors = {"short_factor": [1.0, 1.5, 3.0], "long_factor": [2.0, 8.0, 9.0]}
    rope = {"rope_type": "longrope", "rope_theta": 500.0, "partial_rotary_factor": 0.75, **factors}
    settings = {"rope_parameters": rope, "sliding_window": 20, **ORIGINAL}
    model = models.save_model("phi3", tmp_path / "model", **settings)
    assert_equals_transformers(model, tmp_path / "run", length=64)
    command = ("quantize", model, "--out", tmp_path / "long", "--export", "mediapipe")
    assert "64 positions before LongRoPE" in refusal(*command, "--context-length", 66)


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        {"num_key_value_heads": 8},
        {"num_key_value_heads": 1},
        {"num_hidden_layers": 1},
        {"vocab_size": 321, "intermediate_size": 75, "rms_norm_eps": 0.1},
        {"dtype": torch.bfloat16},
    ],
    ids=str,
)
def test_other_shapes(overrides, tiny, tmp_path):
    assert_equals_transformers(tiny("llama", **overrides), tmp_path, "--context-length", 48)


@pytest.mark.slow
def test_distant_positions(tiny, tmp_path):
    model = tiny("llama", max_position_embeddings=4096)
    assert_equals_transformers(model, tmp_path, length=2048, chunks=[128] * 15 + [100])


def typical_error(got, want):
    """Return the median position's error. At a few, rounding upsets a random model's attention."""
    return float(((got - want).norm(dim=-1) / want.norm(dim=-1)).median())


def with_float_inputs(result):
    """Return the result with the same weights, but with no layer's input quantized."""
    plan = replace(
        result.plan,
        attention=replace(result.plan.attention, input=None),
        feed_forward=replace(result.plan.feed_forward, input=None),
        head=replace(result.plan.head, input=None),
    )
    return replace(result, plan=plan)


QUANTIZED = [
    *product(FAMILIES, ("int8", "w8", "w4 --rounding nearest")),
    ("llama", "int8 --feed-forward-bits 4"),
    ("llama", "w4 --attention-bits 8 --embedding-bits 4"),
    ("llama-biased-tied", "w8 --embedding-bits 4"),
    ("llama-biased-tied", "float --attention-bits 8 --feed-forward-bits 4"),
    ("qwen3", "w4 --feed-forward-bits 8 --group-size 64"),
    ("llama", "w4 --keep-float 1.mlp.down_proj --keep-float 0.self_attn"),
]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "recipe"), QUANTIZED)
def test_the_graph_computes_what_eval_simulates(name, recipe, tiny, data, tmp_path):
    path = export(tiny(name), tmp_path, *data, *small_groups(recipe), "--recipe", *recipe.split())
    # The errors within one sequence hang together, so it takes several to measure their size.
    tokens = models.some_tokens(4 * 48).view(4, 48)
    got = torch.cat([graph_logits(path, sequence) for sequence in tokens.split(1)])
    exact = models.load(tiny(name))(tokens).logits[:, PROMPT_LENGTH:]
    result = stored_result(tmp_path)
    simulated = simulated_logits(result, tokens)[:, PROMPT_LENGTH:]
    # The runtime rounds inputs with a zero point, so its noise differs from ours but is no worse.
    assert typical_error(got, exact) < 1.25 * typical_error(simulated, exact)
    noiseless = simulated_logits(with_float_inputs(result), tokens)[:, PROMPT_LENGTH:]
    assert typical_error(got, noiseless) < 1.25 * typical_error(simulated, noiseless) + 1e-5
