"""The gguf and imatrix targets as users meet them. `test_gguf_llama_cpp.py` runs their files."""

import functools
import json
import shutil

import gguf_models
import models
import pytest
import torch
from gguf import GGUFReader
from helpers import digests, distquant, refusal, stored_result
from tokenizers import normalizers, pre_tokenizers

import distquant as api
from distquant.base.files import folder_bytes
from distquant.writers.gguf import shards

TEST_TEXT = {"data": models.TEXTS[100:], "samples": 4, "seq_len": 64}


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    @functools.cache
    def save(case, **changes):
        return gguf_models.save_case(case, tmp_path_factory.mktemp(case), **changes)

    return save


@pytest.fixture(scope="module")
def quantized(model_of, data, tmp_path_factory):
    """Return a run with the default recipe and an importance matrix, and the job's summary."""
    run = tmp_path_factory.mktemp("run")
    exports = ("--export", "gguf", "--export", "imatrix")
    return run, distquant("quantize", model_of("llama"), "--out", run, *data, *exports).out


def metadata(file):
    return {name: field.contents() for name, field in GGUFReader(file).fields.items()}


def test_the_default_is_q4_k_m_with_lines_for_both_servers(quantized):
    run, summary = quantized
    folder = run / "exports/gguf-q4_k_m"
    assert {path.name for path in folder.iterdir()} == {
        *("model-Q4_K_M.gguf", "Modelfile", "README.md", "distquant.json")
    }
    assert stored_result(run, "q4_k_m").plan.rounding == "best"
    assert f"llama-server --jinja -m {folder}/model-Q4_K_M.gguf" in summary
    assert f"ollama create my-model -f {folder}/Modelfile" in summary
    assert f"llama-quantize --imatrix {run}/exports/imatrix/imatrix.gguf" in summary

    card = (folder / "README.md").read_text()
    assert "in GGUF, Q4_K_M" in card and "library_name: gguf" in card
    assert "llama-server --jinja -m THIS_MODEL/model-Q4_K_M.gguf" in card
    assert "ollama create my-model -f THIS_MODEL/Modelfile" in card


def test_no_file_names_the_models_folder_or_the_text(quantized, model_of, text_file):
    run, _ = quantized
    for path in run.glob("exports/*/*"):
        for private in (model_of("llama"), text_file):
            assert str(private.parent).encode() not in path.read_bytes()


def test_eval_and_the_gate_read_the_file(quantized, model_of, text_file):
    run, _ = quantized
    in_run = api.evaluate(run, **TEST_TEXT)
    file = run / "exports/gguf-q4_k_m/model-Q4_K_M.gguf"
    as_file, as_folder = api.evaluate(
        file, others=[file.parent], reference=model_of("llama"), out=run / "report", **TEST_TEXT
    )
    assert 0 < in_run.kl == as_file.kl == as_folder.kl
    assert as_file.formats == "GGUF Q4_K + Q6_K"

    text = ("--data", text_file, "--samples", 2, "--seq-len", 64)
    assert "It loses most at" in distquant("eval", run, *text, "--max-kl", 1e-9, status=3).err
    assert "--reference" in refusal("eval", file, *text)
    assert "blk.1.ffn_down.weight" in distquant("inspect", file).out


@pytest.mark.parametrize(
    ("case", "changes", "difference"),
    [
        ("qwen2", {}, "general.architecture is llama, and not qwen2"),
        ("llama", {"num_hidden_layers": 1}, "further tensor blk.1"),
        ("llama", {"num_hidden_layers": 3}, "lacks blk.2"),
        ("llama", {"rms_norm_eps": 0.01}, "layer_norm_rms_epsilon"),
        ("mistral", {"rope_theta": 500.0}, "further tensor rope_freqs"),
    ],
)
def test_eval_refuses_a_file_of_another_model(
    case, changes, difference, quantized, model_of, text_file
):
    file = quantized[0] / "exports/gguf-q4_k_m/model-Q4_K_M.gguf"
    text = ("--data", text_file, "--samples", 1, "--seq-len", 32)
    assert difference in refusal("eval", file, "--reference", model_of(case, **changes), *text)


@pytest.mark.parametrize("kept_bytes", [0, 3, 5000, -100])
def test_a_file_that_is_cut_short_is_refused(kept_bytes, quantized, model_of, text_file, tmp_path):
    whole = quantized[0] / "exports/gguf-q4_k_m/model-Q4_K_M.gguf"
    file = tmp_path / "cut.GGUF"
    file.write_bytes(whole.read_bytes()[:kept_bytes])
    text = ("--data", text_file, "--samples", 1, "--seq-len", 32)
    assert "not a complete GGUF file" in refusal(
        "eval", file, "--reference", model_of("llama"), *text
    )


def test_any_shard_stands_for_a_split_model(model_of, monkeypatch, tmp_path):
    monkeypatch.setattr(shards, "SHARD_BYTES", 600_000)
    summary = distquant(
        "quantize", model_of("llama"), "--out", tmp_path, "--export", "gguf:q8_0"
    ).out
    assert "Ollama reads no split model" in summary
    *_, last = sorted(tmp_path.glob("exports/*/*.gguf"))
    (scores,) = api.evaluate(last, reference=model_of("llama"), **TEST_TEXT)
    assert scores.kl == api.evaluate(tmp_path, **TEST_TEXT).kl


@pytest.mark.parametrize("spelling", ["Q4_0", "q4-0"])
def test_a_recipe_is_spelled_in_any_case(spelling, model_of, tmp_path):
    flags = ("--export", f"GGUF:{spelling}", "--layers", f"o_proj={spelling.replace('4', '8')}")
    report = distquant("quantize", model_of("llama"), "--out", tmp_path, *flags, "--dry-run").out
    assert "gguf-q4_0+q8_0" in report


def test_a_size_budget_is_met_and_beats_the_fixed_mix(model_of, data, tmp_path):
    """One block's output is made to count far more than the others', as no fixed rule can know."""
    model = shutil.copytree(model_of("llama", num_hidden_layers=4), tmp_path / "model")

    def strengthen(tensors):
        tensors["model.layers.2.mlp.up_proj.weight"] *= 10

    models.edit_tensors(model, strengthen)
    run = tmp_path / "run"
    distquant(
        "quantize", model, "--out", run, *data, "--export", "gguf:q3_k_m", "--rounding", "gptq"
    )
    size = folder_bytes(run / "exports/gguf-q3_k_m") + 10_000
    command = ("export", run, "--to", "gguf", "--recipe", "q4_k_m", "--max-size", size)
    assert "The blocks' weights are" in distquant(*command).out
    (folder,) = run.glob("exports/gguf-mix-*")
    assert 0.97 * size < folder_bytes(folder) <= size

    fixed, mixed = (api.evaluate(run, recipe=name, **TEST_TEXT).kl for name in ("q3_k_m", "mix"))
    assert mixed < fixed
    sizes = {
        tensor.name: tensor.n_bytes for tensor in GGUFReader(folder / "model-MIX.gguf").tensors
    }
    assert max(range(4), key=lambda block: sizes[f"blk.{block}.ffn_down.weight"]) == 2
    assert "Kept" in distquant(*command).out
    assert "narrowest type" in refusal("export", run, "--to", "gguf:q4_k_m", "--max-size", "100kB")


def test_a_sweep_scores_gguf_recipes_and_exports_the_best(model_of, text_file, tmp_path):
    trials = api.sweep(
        model=model_of("llama"),
        out=tmp_path,
        data=str(text_file),
        samples=8,
        seq_len=64,
        grid={"recipe": ["q2_k", "q4_k_m"], "rounding": ["nearest", "gptq"]},
        eval=TEST_TEXT,
    )
    kls = {(trial["recipe"], trial["rounding"]): trial["kl"] for trial in trials}
    assert kls["q4_k_m", "gptq"] < kls["q4_k_m", "nearest"] < kls["q2_k", "gptq"]

    (folder,) = api.export(tmp_path, to="gguf", trial="best").exports
    (scores,) = api.evaluate(folder, reference=model_of("llama"), **TEST_TEXT)
    assert scores.kl == pytest.approx(kls["q4_k_m", "gptq"], rel=1e-4)


@pytest.mark.slow
def test_the_same_bytes_for_one_and_two_workers(model_of, data, jobs, warm, tmp_path):
    for workers in (1, 2):
        place = ("--out", tmp_path / str(workers), "--workers", workers)
        exports = ("--export", "gguf:q2_k", "--export", "imatrix")
        jobs.run("quantize", model_of("llama"), *place, *data, *exports, **warm)
    assert digests(tmp_path / "2/exports") == digests(tmp_path / "1/exports")


def test_stop_tokens_and_the_chat_template_come_along(model_of, tmp_path):
    model = shutil.copytree(model_of("qwen2"), tmp_path / "model")
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": [7, 0, 9]}))
    (model / "chat_template.jinja").write_text("{{ messages[0].content }}")
    (model / "LICENSE").write_text("Some terms.")
    (folder,) = api.quantize(model, out=tmp_path / "run", export="gguf:float").exports
    stored = metadata(folder / "model-F32.gguf")
    assert [stored[f"tokenizer.ggml.{kind}_token_id"] for kind in ("eos", "eot", "eom")] == [
        0,
        7,
        9,
    ]
    assert stored["tokenizer.chat_template"] == "{{ messages[0].content }}"
    assert (folder / "LICENSE").read_text() == "Some terms."


@pytest.mark.parametrize(
    ("case", "changes", "reason"),
    [
        ("llama", {"hidden_act": "gelu"}, "hidden_act to gelu"),
        ("gemma2", {"query_pre_attn_scalar": 24}, "query_pre_attn_scalar to 24"),
        ("gemma2", {"tie_word_embeddings": False}, "tied head"),
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen3", {"attention_bias": True}, "self_attn.o_proj.bias"),
        ("deepseek_v3", {"rope_interleave": False}, "rope_interleave"),
    ],
)
def test_what_llama_cpp_would_misread_is_refused(case, changes, reason, model_of, data, tmp_path):
    command = ("quantize", model_of(case, **changes), "--out", tmp_path, *data, "--export", "gguf")
    assert reason in refusal(*command)


@pytest.mark.parametrize(
    "change",
    [
        {"pre_tokenizer": pre_tokenizers.ByteLevel(add_prefix_space=True)},
        {"pre_tokenizer": pre_tokenizers.Whitespace()},
        {"normalizer": normalizers.Lowercase()},
    ],
)
def test_an_unknown_pre_tokenizer_is_refused(change, model_of, data, tmp_path):
    model = shutil.copytree(model_of("llama"), tmp_path / "model")
    definition = json.loads((model / "tokenizer.json").read_text())
    for key, step in change.items():
        definition[key] = json.loads(step.__getstate__())
    (model / "tokenizer.json").write_text(json.dumps(definition))
    message = refusal("quantize", model, "--out", tmp_path / "run", *data, "--export", "gguf")
    assert "its pre-tokenizer is none of" in message


@pytest.mark.parametrize(
    ("family", "flags", "reason"),
    [
        ("opt", "--export gguf", "--export imatrix writes"),
        ("opt", "--export imatrix", "knows no architecture `opt`"),
        ("llama", "--export imatrix --rotate", "Drop --rotate"),
        ("llama", "--export imatrix --max-kl 0.1", "can't be scored"),
        ("llama", "--export gguf:w4", "Use one of q8_0"),
        ("llama", "--recipe q4_k_m", "--export gguf:q4_k_m"),
        ("llama", "--export gguf --kv-cache fp8", "no KV cache scales"),
        ("llama", "--export gguf:q2_k --max-size 1GB", "with no recipe"),
        ("llama", "--export gguf --max-size 1GB --promote-to q8_0", "Drop --promote-to"),
    ],
)
def test_requests_that_are_refused(family, flags, reason, tiny, data, tmp_path):
    assert reason in refusal("quantize", tiny(family), "--out", tmp_path, *data, *flags.split())


@pytest.mark.parametrize(
    ("first_export", "flags", "folder"),
    [
        ("--recipe fp8 --layers mlp=w8", "", "gguf-q4_k_m"),
        ("--export gguf:q4_0", "--max-size 5MB", "gguf-mix-5mb"),
        ("--recipe q6_k --export gguf --export imatrix", "", "gguf-q6_k"),
    ],
)
def test_export_keeps_the_runs_recipe_only_if_gguf_can(
    first_export, flags, folder, model_of, data, tmp_path
):
    job = ("--out", tmp_path, *data, "--rounding", "nearest")
    distquant("quantize", model_of("llama"), *job, *first_export.split())
    assert f"exports/{folder}/" in distquant("export", tmp_path, "--to", "gguf", *flags.split()).out


def test_a_window_that_llama_cpp_ignores_is_pointed_out(tiny, tmp_path):
    summary = distquant("quantize", tiny("mistral"), "--out", tmp_path, "--export", "gguf:q8_0").out
    assert "results differ after 16 tokens" in summary


@pytest.mark.parametrize(
    ("family", "weight"),
    [("gpt2", "attn_qkv"), ("olmo2", "ffn_gate"), ("qwen2_moe", "ffn_down_shexp")],
)
def test_an_imatrix_for_a_family_with_no_gguf_layout(family, weight, tiny, data, tmp_path):
    distquant("quantize", tiny(family), "--out", tmp_path, *data, "--export", "imatrix")
    tensors = GGUFReader(tmp_path / "exports/imatrix/imatrix.gguf").tensors
    sums = {tensor.name: torch.tensor(tensor.data) for tensor in tensors}
    assert sums[f"blk.1.{weight}.weight.in_sum2"].min() > 0
    assert "no model to score" in refusal("eval", tmp_path)
