"""gguf and imatrix exports in llama.cpp itself: its kernels, tokenizer, converter and quantizer."""

import functools
import re
import shlex
import subprocess
import sys
from pathlib import Path

import gguf_models
import llama_cpp
import models
import numpy as np
import pytest
import torch
from gguf import GGUFReader, GGUFValueType
from gguf_models import AWKWARD_TEXT, CASES, TOKENIZER_KINDS
from helpers import SMOL, distquant, simulated_logits, stored_result
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer
from transformers import AutoTokenizer

import distquant as api
from distquant.writers.gguf import shards
from distquant.writers.gguf.container import open_file
from distquant.writers.gguf.families import FAMILIES
from tools.support_evidence import GGUF_RECIPES

pytestmark = [pytest.mark.slow, pytest.mark.needs("llama.cpp")]

PROMPT = " ".join(models.TEXTS[100:])[:150].strip()
CONVERTER = Path(llama_cpp.__file__).parent / "oracles" / "llama_cpp_converter.py"


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    return functools.cache(lambda case: gguf_models.save_case(case, tmp_path_factory.mktemp(case)))


@pytest.fixture(scope="module")
def export(model_of, data, tmp_path_factory):
    """`export("llama", "q4_0", *flags)` returns the export's first file and its result."""

    @functools.cache
    def make(case, recipe, *flags):
        run = tmp_path_factory.mktemp("run")
        command = ("quantize", model_of(case), "--out", run, *data, "--export", f"gguf:{recipe}")
        distquant(*command, *flags)
        return min(run.glob("exports/*/*.gguf")), stored_result(run)

    return make


def kl(expected, actual):
    log_p = expected.double().log_softmax(-1)
    return (log_p.exp() * (log_p - actual.double().log_softmax(-1))).sum(-1)


def run_prompt(file, scratch):
    tokens, logits = llama_cpp.tokens_and_logits(file, PROMPT, scratch)
    return torch.tensor(tokens).long()[None], torch.tensor(logits)[None]


def float_logits(folder, tokens):
    model = models.load(folder)
    model.set_attn_implementation("eager")  # Other kernels leave out Gemma 2's cap on scores.
    return model(tokens).logits


def assert_llama_cpp_runs_the_simulated_model(file, result, scratch, floor=0.0):
    """Its kernels also round each layer's inputs to 8 bits, which `eval` doesn't simulate."""
    tokens, logits = run_prompt(file, scratch)
    simulated = simulated_logits(result, tokens)
    exact = float_logits(result.source.location.folder, tokens)
    # A router that tips on a near tie changes a few tokens outright, so the medians are compared.
    assert kl(simulated, logits).median() < 0.1 * kl(exact, simulated).median() + floor


def test_every_family_has_a_case():
    types = {name for name, _, _ in CASES.values()}
    assert types >= {family for family in FAMILIES if not re.fullmatch(r"qwen3_5.*_text", family)}


@pytest.mark.parametrize("case", CASES)
def test_a_float_file_gives_transformers_tokens_and_logits(case, export, model_of, tmp_path):
    file, _ = export(case, "float")
    tokens, logits = run_prompt(file, tmp_path)
    assert tokens[0].tolist() == AutoTokenizer.from_pretrained(model_of(case)).encode(PROMPT)
    assert tokens.shape[1] > 32, "the prompt must be longer than the sliding windows"
    assert kl(float_logits(model_of(case), tokens), logits).max() < 1e-5


@pytest.mark.parametrize("case", CASES)
def test_llama_cpp_gives_the_logits_that_eval_simulates(case, export, tmp_path):
    file, result = export(case, "q4_k_m", "--rounding", "nearest")
    assert_llama_cpp_runs_the_simulated_model(file, result, tmp_path)
    assert "equal" in distquant("verify", file.parent).out


@pytest.mark.parametrize("recipe", GGUF_RECIPES)
@pytest.mark.parametrize("case", ["llama", "granitemoe"])
def test_each_recipe_runs_with_its_default_rounding(case, recipe, export, tmp_path):
    file, result = export(case, recipe)
    # In these types, the weights' error is no larger than that of the inputs.
    floor = 1e-4 if recipe in ("q8_0", "q6_k", "q5_k_m") else 0.0
    assert_llama_cpp_runs_the_simulated_model(file, result, tmp_path, floor)


@pytest.mark.parametrize(
    ("case", "flags"),
    [
        ("qwen3_5", "--max-size 1.9MB --rounding gptq"),
        ("phi3", "--layers 1.mlp=q6_k --keep-float 0.self_attn --dtype bfloat16"),
        ("qwen3", "--rotate --rounding nearest"),
    ],
)
def test_options(case, flags, export, tmp_path):
    file, result = export(case, "q4_k_m", *flags.split())
    floor = 1e-3 if "bfloat16" in flags else 0.0
    assert_llama_cpp_runs_the_simulated_model(file, result, tmp_path, floor)


def test_shards_give_the_logits_of_one_file(export, monkeypatch, tmp_path):
    whole, _ = export("mixtral", "q8_0")
    monkeypatch.setattr(shards, "SHARD_BYTES", 1_500_000)
    first, _ = export("mixtral", "q8_0", "--smooth", "none")
    assert first.name == "model-Q8_0-00001-of-00004.gguf"
    assert torch.equal(run_prompt(first, tmp_path)[1], run_prompt(whole, tmp_path)[1])

    llama_cpp.run("llama-gguf-split", "--merge", first, tmp_path / "merged.gguf")
    assert tensors_of(tmp_path / "merged.gguf").keys() == tensors_of(whole).keys()


@pytest.mark.parametrize("kind", TOKENIZER_KINDS)
def test_tokens_equal_the_sources_on_awkward_text(kind, tmp_path):
    model = tmp_path / "model"
    models.save_model("llama", model, vocab_size=gguf_models.VOCABULARY)
    tokenizer = gguf_models.tokenizer(kind)
    tokenizer.add_tokens(["<tool>"])
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|turn|>"]})
    tokenizer.save_pretrained(model)
    (folder,) = api.quantize(model, out=tmp_path / "run", export="gguf:float").exports

    # After an added token, llama.cpp gives SentencePiece a space that transformers no longer does.
    text = AWKWARD_TEXT if kind == "sentencepiece" else f"{AWKWARD_TEXT}<|turn|>a<tool> b"
    found = llama_cpp.tokens(folder / "model-F32.gguf", text, tmp_path)
    assert found == AutoTokenizer.from_pretrained(model).encode(text)


def tensors_of(file):
    return {tensor.name: tensor for tensor in open_file(file).tensors}


def single_values(file):
    fields = GGUFReader(file).fields.values()
    return {f.name: f.contents() for f in fields if f.types[0] != GGUFValueType.ARRAY}


@pytest.fixture(scope="module")
def converted(model_of, tmp_path_factory):
    """Return the file that llama.cpp's converter writes for each case."""
    folder = tmp_path_factory.mktemp("converted")
    files = {case: folder / f"{case}.gguf" for case in CASES}
    paths = [path for case, file in files.items() for path in (model_of(case), file)]
    command = [sys.executable, CONVERTER, llama_cpp.converter(), *paths]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return files


@pytest.mark.parametrize("case", CASES)
def test_float_tensors_equal_the_converters(case, converted, export):
    file, _ = export(case, "float")
    ours = tensors_of(file)
    theirs = tensors_of(converted[case])
    # The converter looks for these settings only where transformers 4 kept them.
    rope_tensors = {name for name in ours if name.startswith("rope_")}
    assert ours.keys() - rope_tensors == theirs.keys() - rope_tensors
    for name in ours.keys() - rope_tensors:
        values = theirs[name].data.squeeze()
        # It drops the rows that pad Gemma 3's vocabulary.
        rows = len(values) if case.startswith("gemma3") and name == "token_embd.weight" else None
        assert np.array_equal(ours[name].data.squeeze()[:rows], values), name

    our_values = single_values(file)
    for key, value in single_values(converted[case]).items():
        if key in our_values and not key.startswith(("GGUF.", "general.name")):
            assert our_values[key] == pytest.approx(value), key


@pytest.fixture(scope="module")
def imatrix(model_of, data, tmp_path_factory):
    @functools.cache
    def make(case):
        run = tmp_path_factory.mktemp("imatrix")
        distquant("quantize", model_of(case), "--out", run, *data, "--export", "imatrix")
        assert "equal" in distquant("verify", run).out
        return run / "exports/imatrix/imatrix.gguf"

    return make


def quantize_by_llama_cpp(float_file, importance, recipe, output):
    return llama_cpp.run("llama-quantize", "--imatrix", importance, float_file, output, recipe, 1)


@pytest.mark.parametrize(
    ("case", "recipe"),
    [
        *(("deep", recipe) for recipe in GGUF_RECIPES),
        *(("narrow", recipe) for recipe in ("q6_k", "q5_k_m", "q4_k_m", "iq4_xs", "q2_k")),
        *((case, "q3_k_m") for case in ("mixtral", "phi3", "glm4_moe", "granitemoe")),
    ],
)
def test_each_tensor_has_llama_quantizes_type(case, recipe, export, imatrix, tmp_path):
    ours, _ = export(case, recipe, "--rounding", "nearest", "--smooth", "none")
    quantize_by_llama_cpp(export(case, "float")[0], imatrix(case), recipe, tmp_path / "q.gguf")
    our_types = {name: tensor.tensor_type.name for name, tensor in tensors_of(ours).items()}
    for name, tensor in tensors_of(tmp_path / "q.gguf").items():
        # With an importance matrix, it guards its first `ffn_down` in Q4_0 by a wider type.
        assert our_types[name] == tensor.tensor_type.name.replace("Q4_1", "Q4_0"), name


@pytest.mark.parametrize("case", ["llama", "granitemoeshared", "qwen3_5", "deepseek_v3"])
def test_our_importance_is_llama_imatrixs(case, export, model_of, tmp_path):
    text = " ".join(models.TEXTS)[:2500]
    (tmp_path / "text.txt").write_text(text)
    tokenizer = AutoTokenizer.from_pretrained(model_of(case))
    rows = torch.tensor(tokenizer.encode(text)[:512]).view(4, 128)
    if case == "llama":  # llama.cpp starts each chunk with the token that this tokenizer adds.
        rows[:, 0] = tokenizer.bos_token_id
    job = api.quantize(
        model_of(case), out=tmp_path / "run", export="imatrix", data=rows.tolist(), seq_len=128
    )
    chunks = ("-c", 128, "-b", 128, "--chunks", 4, "--no-ppl", "-t", 1)
    files = ("-f", tmp_path / "text.txt", "-o", tmp_path / "theirs.gguf")
    llama_cpp.run("llama-imatrix", "-m", export(case, "float")[0], *files, *chunks)

    def mean_squares(file):
        tensors = {name: torch.tensor(tensor.data) for name, tensor in tensors_of(file).items()}
        weights = [name.removesuffix(".counts") for name in tensors if name.endswith(".counts")]
        sums = {name: tensors[f"{name}.in_sum2"] for name in weights}
        return {name: sums[name] / tensors[f"{name}.counts"].clamp(min=1) for name in weights}

    ours = mean_squares(job.exports[0] / "imatrix.gguf")
    theirs = mean_squares(tmp_path / "theirs.gguf")
    assert {re.sub(r"blk\.\d+\.", "", name) for name in theirs.keys() - ours.keys()} <= {
        "attn_k_b.weight"
    }
    for name in ours.keys() & theirs.keys():
        assert ours[name].numel() == theirs[name].numel(), name
        # We measure the experts' shared input once for all, and DeepSeek's latent before attention.
        if not re.search("(gate|up)_exps|attn_v_b", name):
            error = (ours[name].flatten() - theirs[name].flatten()).norm() / theirs[name].norm()
            assert error < (0.1 if "_exps" in name else 0.02), name


@pytest.mark.parametrize(
    ("case", "recipe"), [("gemma3", "iq2_xs"), ("qwen3_5_moe", "q4_k_m"), ("deepseek_v3", "iq3_m")]
)
def test_eval_scores_llama_quantizes_files(case, recipe, export, imatrix, model_of, tmp_path):
    file = tmp_path / "theirs.gguf"
    quantize_by_llama_cpp(export(case, "float")[0], imatrix(case), recipe, file)

    tokens, logits = run_prompt(file, tmp_path)
    in_llama_cpp = float(kl(float_logits(model_of(case), tokens), logits).mean())
    text = {"data": tokens.tolist(), "samples": 1, "seq_len": tokens.shape[1]}
    (scores,) = api.evaluate(file, reference=model_of(case), **text)
    assert scores.kl == pytest.approx(in_llama_cpp, rel=0.15)
    assert scores.size_bytes == file.stat().st_size
    assert scores.formats.startswith("GGUF ")


def test_smollm2_answers_a_chat_through_the_printed_command(tmp_path):
    name = f"{SMOL}-Instruct"
    summary = distquant("quantize", name, "--out", tmp_path, "--export", "gguf:Q8_0").out
    _, *arguments = shlex.split(re.search(r"llama\.cpp: (.*)", summary)[1])
    tokenizer = AutoTokenizer.from_pretrained(name)
    # transformers 5 leaves out a step of this tokenizer's file, which sets digits apart.
    published = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json")).encode(AWKWARD_TEXT)
    assert llama_cpp.tokens(arguments[-1], AWKWARD_TEXT, tmp_path) == published.ids

    chat = [{"role": "user", "content": "What is the capital of France?"}]
    with llama_cpp.serving(arguments) as post:
        prompt = post("/apply-template", {"messages": chat})["prompt"]
        reply = post(
            "/v1/chat/completions", {"messages": chat, "temperature": 0, "max_tokens": 200}
        )
    assert prompt == tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    (choice,) = reply["choices"]
    assert "Paris" in choice["message"]["content"]
    assert choice["finish_reason"] == "stop"
