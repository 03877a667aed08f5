"""The ryzen-ai target, through the model builder that AMD's `model_generate` calls, and then in
onnxruntime on a CPU."""

import contextlib
import copy
import io
import json
import shlex
import sys
from pathlib import Path

import models
import numpy as np
import pytest
import torch
from helpers import (
    SMOL,
    digests,
    distquant,
    refusal,
    relative_error,
    simulated_logits,
    stored_result,
)
from transformers import AutoTokenizer

import distquant as api
from distquant.store.run import read_run

WIDE = {"hidden_size": 128, "num_attention_heads": 4, "intermediate_size": 256, "head_dim": 32}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.5] * 16, "long_factor": [4.0] * 16}
LINEAR = {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}
# The test models of these families need these changes to be ones that AMD takes.
PLAIN = {
    "qwen2": {"use_sliding_window": False},
    "phi3": {"original_max_position_embeddings": 256},
}


def build_onnx(folder, out):
    """Build an export into `out` as AMD's manual does, but for a CPU and with float32 inputs."""
    import onnxruntime_genai.models

    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(io.StringIO()):
        patch.setattr(sys, "path", [*onnxruntime_genai.models.__path__, *sys.path])
        from onnxruntime_genai.models.builder import create_model

        options = {"int4_accuracy_level": "1", "hf_token": "false", "hf_remote": False}
        create_model(None, str(folder), str(out), "int4", "cpu", str(out / "cache"), **options)
    return out


def logits_in_onnxruntime(folder, tokens):
    import onnxruntime

    session = onnxruntime.InferenceSession(folder / "model.onnx")
    sizes = json.loads((folder / "genai_config.json").read_text())["model"]["decoder"]
    empty = np.zeros((1, sizes["num_key_value_heads"], 0, sizes["head_size"]), np.float32)
    given = {"input_ids": tokens.numpy(), "attention_mask": np.ones_like(tokens.numpy())}
    given["position_ids"] = np.arange(tokens.shape[1])[None]
    # The inputs that are not given are the KV caches, which start empty.
    inputs = {node.name: given.get(node.name, empty) for node in session.get_inputs()}
    return torch.from_numpy(session.run(["logits"], inputs)[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flags", "changes"),
    [
        ("llama", "", {}),
        *((name, "--rounding nearest", {}) for name in ("mistral", "qwen2", "qwen3", "phi3")),
        ("llama-biased-tied", "--group-size 32 --rounding gptq", {"vocab_size": 301}),
        ("llama", "--group-size 128 --rounding nearest", {"rope_parameters": LLAMA3}),
        ("llama", "--smooth none --scales max --rounding nearest", {"rope_parameters": LINEAR}),
        ("llama-biased-tied", "--rotate", {}),
        ("phi3", "", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 128}),
    ],
)
def test_onnxruntime_gives_the_logits_that_eval_simulates(name, flags, changes, data, tmp_path):
    import onnx

    config_changes = copy.deepcopy(WIDE | PLAIN.get(name, {}) | changes)
    model = models.save_model(name, tmp_path / "model", **config_changes)
    run = tmp_path / "run"
    distquant("quantize", model, "--out", run, *data, "--export", "ryzen-ai", *flags.split())
    assert "values equal the run's" in distquant("verify", run).out

    folder = build_onnx(run / "exports/ryzen-ai-w4", tmp_path / "onnx")
    tokens = models.some_tokens()
    got = logits_in_onnxruntime(folder, tokens)
    want = simulated_logits(stored_result(run), tokens)
    assert relative_error(got, want) < 2e-5
    assert relative_error(want, models.load(model)(tokens).logits) > 0.03
    nodes = onnx.load(folder / "model.onnx", load_external_data=False).graph.node
    products = [node for node in nodes if node.op_type.startswith("MatMul")]
    assert products
    assert all(len(node.input) >= 4 for node in products), "each product has zero points"


@pytest.mark.slow
def test_a_real_model_answers_a_question(tmp_path):
    import onnxruntime_genai as genai

    name = f"{SMOL}-Instruct"
    text = {"data": models.TEXTS, "samples": 4, "seq_len": 128, "pack": True, "dtype": "float32"}
    options = {"export": "ryzen-ai", "rounding": "nearest"}
    (export,) = api.quantize(name, out=tmp_path / "run", **options, **text).exports
    model = genai.Model(str(build_onnx(export, tmp_path / "onnx")))
    tokenizer = AutoTokenizer.from_pretrained(export)

    question = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True).input_ids
    settings = genai.GeneratorParams(model)
    settings.set_search_options(max_length=len(prompt) + 16, do_sample=False)
    generator = genai.Generator(model, settings)
    generator.append_tokens(prompt)
    while not generator.is_done():
        generator.generate_next_token()
    assert "Paris" in tokenizer.decode(generator.get_sequence(0)[len(prompt) :])


@pytest.fixture(scope="module")
def job(tiny, data):
    return lambda out: ("quantize", tiny(**WIDE), "--out", out, *data, "--export", "ryzen-ai")


def test_amds_next_command_is_printed(job, tmp_path):
    summary = distquant(*job(tmp_path / "a b")).out
    (line,) = (line for line in summary.splitlines() if "Next: " in line)
    words = shlex.split(line)[1:]
    assert words[:3] == ["model_generate", "--npu", "--basic"]
    assert Path(words[words.index("--input") + 1], "model.safetensors").is_file()


@pytest.mark.parametrize("rounding", ["nearest", "best"])
def test_a_lost_head_is_made_again_with_no_pass_over_the_text(rounding, job, tmp_path):
    distquant(*job(tmp_path), "--rounding", rounding)
    before = digests(tmp_path / "exports")
    run = read_run(tmp_path)
    head_file = run.result_files(*run.results)[-1]
    (tmp_path / head_file).unlink()
    assert "missing or altered" in refusal("verify", tmp_path)
    assert "Calibrating" not in distquant(*job(tmp_path), "--rounding", rounding).err
    assert digests(tmp_path / "exports") == before


def test_a_sweep_scores_it_as_eval_does_and_each_method_gains(job, tiny, text_file, tmp_path):
    text = {"data": str(text_file), "samples": 12, "seq_len": 64}
    grid = {"scales": ["max", "auto"], "rounding": ["nearest", "best"]}
    config = {"model": tiny(**WIDE), "export": "ryzen-ai", "grid": grid, "eval": text}
    trials = api.sweep(config, out=tmp_path / "sweep", **text)
    plain, _, searched, best = (trial["kl"] for trial in trials)
    assert plain > searched > best
    distquant(*job(tmp_path / "run"))
    assert api.evaluate(tmp_path / "run", **text).kl == pytest.approx(best, rel=1e-4)


@pytest.mark.parametrize(
    ("name", "flags", "changes", "told"),
    [
        ("opt", "", {}, "This is `opt`"),
        ("llama", "--group-size 16", {}, "--group-size 32, 64 or 128"),
        ("mixtral", "", {}, "This is `mixtral`"),
        ("gemma3", "", {}, "This is `gemma3`"),
        (
            "llama",
            "",
            {"rope_parameters": LINEAR | {"rope_type": "dynamic"}},
            "rope scaling `dynamic`",
        ),
        ("qwen2", "", {}, "`sliding_window`"),
        ("llama", "", {"sliding_window": 16}, "`sliding_window`"),
        ("llama", "--recipe int8", {}, "export to npz"),
        ("llama", "--keep-float down_proj", {}, "Leave out --keep-float"),
        ("llama", "--kv-cache fp8", {}, "Leave out --kv-cache"),
        ("llama", "", {}, "--group-size 64 doesn't divide"),
    ],
)
def test_refusals_come_before_calibration(name, flags, changes, told, tiny, data, tmp_path):
    model = models.save_model(name, tmp_path / "model", **changes)
    job = ("quantize", model, "--out", tmp_path / "run", *data, "--export", "ryzen-ai")
    assert told in refusal(*job, *flags.split())
