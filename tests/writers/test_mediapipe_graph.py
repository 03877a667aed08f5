"""The graph, run by LiteRT's Interpreter, against transformers and against what eval simulates."""

from dataclasses import replace

import models
import numpy as np
import pytest
import torch
from ai_edge_litert.interpreter import Interpreter
from helpers import refusal, relative_error, simulated_logits, small_groups, stored_result
from mediapipe_tools import export

from distquant.writers.mediapipe.bundles import graph_offsets

FAMILIES = ("llama", "llama-biased-tied", "mistral", "qwen2", "qwen3")
FAMILIES += ("gemma", "gemma2", "gemma3_text", "gemma3", "phi3")
ORIGINAL = {"original_max_position_embeddings": 64}
ROPES = {
    "linear": {"factor": 4.0},
    "llama3": {"factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0} | ORIGINAL,
    "yarn": {"factor": 4.0} | ORIGINAL,
    "dynamic": {"factor": 4.0},
}


def graph_logits(path, tokens, chunks=(16, 11)):
    """Prefill chunks of these lengths, padded as the runtime pads them, then decode the rest."""
    begin, end = graph_offsets(path)
    interpreter = Interpreter(model_content=path.read_bytes()[begin:end], num_threads=1)
    inputs = interpreter.get_signature_runner("decode").get_input_details()
    context = inputs["mask"]["shape"][-1]
    caches = {n: np.zeros(d["shape"], np.float32) for n, d in inputs.items() if "kv_cache" in n}
    start, logits = 0, []
    for count in (*chunks, *[0] * (tokens.shape[1] - sum(chunks))):
        size = 1 if not count else 16 if count <= 16 else 128
        run = interpreter.get_signature_runner(f"prefill_{size}" if count else "decode")
        real = np.arange(start, start + (count or 1), dtype=np.int32)
        padding = (0, size - len(real))
        visible = np.arange(context) <= np.pad(real, padding, constant_values=-1)[:, None]
        caches = run(
            tokens=np.pad(tokens[0].numpy()[real], padding)[None].astype(np.int32),
            input_pos=np.pad(real, padding),
            mask=np.where(visible, 0, -0.7 * np.finfo("f").max).astype("f")[None, None],
            **caches,
        )
        logits += [] if count else [torch.from_numpy(caches.pop("logits"))]
        start += len(real)
    return torch.cat(logits, 1)


def assert_equals_transformers(model, run, *flags, length=48, chunks=(16, 11)):
    tokens = models.some_tokens(length)
    got = graph_logits(export(model, run, "--recipe", "float", *flags), tokens, chunks)
    assert relative_error(got, models.load(model)(tokens).logits[:, sum(chunks) :]) < 3e-5


@pytest.mark.parametrize("name", FAMILIES)
def test_float_logits_equal_transformers(name, tiny, tmp_path):
    assert_equals_transformers(tiny(name), tmp_path, length=170, chunks=(128, 16, 11))


@pytest.mark.slow
@pytest.mark.parametrize("rope", ROPES)
def test_rope_scalings(rope, tmp_path):
    parameters = {"rope_type": rope, "rope_theta": 500.0} | ROPES[rope]
    model = models.save_model("llama", tmp_path / "model", rope_parameters=parameters)
    assert_equals_transformers(model, tmp_path / "run")


def test_phi_3_with_longrope_on_part_of_each_head(tmp_path):
    factors = {"short_factor": [1.0, 1.5, 3.0], "long_factor": [2.0, 8.0, 9.0]}
    rope = {"rope_type": "longrope", "rope_theta": 500.0, "partial_rotary_factor": 0.75} | factors
    settings = {"rope_parameters": rope, "sliding_window": 20} | ORIGINAL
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
    """The median over positions: at a few, rounding tips a random model's attention over."""
    return float(((got - want).norm(dim=-1) / want.norm(dim=-1)).median())


def with_float_inputs(result):
    kinds = ("attention", "feed_forward", "head")
    formats = {kind: replace(getattr(result.plan, kind), input=None) for kind in kinds}
    return replace(result, plan=replace(result.plan, **formats))


QUANTIZED = [(name, recipe) for name in FAMILIES for recipe in ("int8", "w8", "w4")] + [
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
    tokens = models.some_tokens()
    got, exact = graph_logits(path, tokens), models.load(tiny(name))(tokens).logits[:, 27:]
    result = stored_result(tmp_path)
    simulated = simulated_logits(result, tokens)[:, 27:]
    # The runtime rounds inputs with a zero point, so its noise differs from ours but is no worse.
    assert typical_error(got, exact) < 1.25 * typical_error(simulated, exact)
    noiseless = simulated_logits(with_float_inputs(result), tokens)[:, 27:]
    assert typical_error(got, noiseless) < 1.25 * typical_error(simulated, noiseless) + 1e-5
