"""What an hf export's summary says of each server. docs/targets/hf.md holds the same facts."""

from dataclasses import replace
from pathlib import Path

import models
import pytest

from distquant.model.formats.hub import locate
from distquant.model.opening import open_source
from distquant.quant.plan import recipe_plan
from distquant.writers.consumers import assess_support

SERVERS = {"transformers", "vLLM", "SGLang", "TensorRT-LLM"}
UNTIED = {"tie_word_embeddings": False}
PLAIN_GPT2 = {"scale_attn_by_inverse_layer_idx": False}


def printed_lines(model, plan):
    """Return the summary's line for each server, by the server's name."""
    support = assess_support("hf", plan, open_source(locate(str(model))))
    servers = [verdict.consumer for verdict in support.verdicts]
    return dict(zip(servers, support.lines(Path("FOLDER")), strict=True))


def without_command(lines):
    return {server for server, line in lines.items() if "FOLDER" not in line}


@pytest.mark.parametrize(
    ("name", "recipe", "cache", "refusing"),
    [
        ("gemma", "fp8", "fp8", {"SGLang", "TensorRT-LLM"}),
        ("gemma2", "fp8", "fp8", {"TensorRT-LLM"}),
        ("gemma3", "fp8", None, set()),
        ("gemma3", "fp8", "fp8", {"TensorRT-LLM"}),
        ("phi3", "float", None, set()),
        ("phi3", "fp8-dynamic", None, {"TensorRT-LLM"}),
        ("llama", "int8", "int8", SERVERS - {"transformers"}),
        ("qwen3", "fp8", "fp8", {"SGLang", "TensorRT-LLM"}),
        ("falcon-7b", "fp8", "fp8", SERVERS - {"vLLM"}),
        ("gpt2", "float", None, SERVERS - {"transformers"}),
        ("opt-350m", "w8", None, {"TensorRT-LLM"}),
        ("bloom", "fp8", None, SERVERS - {"transformers"}),
        ("bloom", "int8", None, {"SGLang", "TensorRT-LLM"}),
        ("mixtral", "fp8", None, set()),
        ("mixtral", "fp8-dynamic", None, {"TensorRT-LLM"}),
        ("mixtral", "int8", None, SERVERS - {"vLLM"}),
        ("qwen3_moe", "int8-static", None, SERVERS),
        ("llama", "nvfp4", None, {"TensorRT-LLM"}),
        ("falcon-7b", "mxfp4", None, SERVERS - {"vLLM"}),
        ("llama", "fp8-block", None, set()),
        ("mixtral", "nvfp4-weights", None, {"transformers", "TensorRT-LLM"}),
        ("mixtral", "mxfp4", None, {"SGLang", "TensorRT-LLM"}),
        ("mixtral", "fp8-block", None, {"transformers", "TensorRT-LLM"}),
        ("qwen3_moe", "float", "fp8", SERVERS - {"vLLM"}),
    ],
)
def test_only_servers_that_take_it_get_a_command(name, recipe, cache, refusing, tiny):
    lines = printed_lines(tiny(name), recipe_plan(recipe, kv_cache=cache))
    assert lines.keys() == SERVERS and without_command(lines) == refusing


@pytest.mark.parametrize(
    ("name", "changes", "refusing", "reason"),
    [
        ("gemma2", UNTIED, SERVERS - {"transformers"}, "own head"),
        ("gemma3_text", UNTIED, {"SGLang"}, "own head"),
        ("gpt2", PLAIN_GPT2 | UNTIED, {"SGLang", "TensorRT-LLM"}, "own head"),
        ("mixtral", {"tie_word_embeddings": True}, {"SGLang"}, "tied head"),
        ("mistral", {}, {"SGLang"}, "past 16 tokens"),
        ("mixtral", {"sliding_window": 16}, {"SGLang"}, "past 16 tokens"),
        ("phi3", {"sliding_window": 16}, {"SGLang", "TensorRT-LLM"}, "past 16 tokens"),
        ("qwen2", {}, {"SGLang", "TensorRT-LLM"}, "past 16 tokens"),
        ("qwen3", {"hidden_act": "gelu"}, SERVERS - {"transformers"}, "`hidden_act` silu"),
        ("llama", {"sliding_window": 16}, {"vLLM"}, "FOLDER"),
        # No token ever slides out of the next two windows.
        ("mistral", {"sliding_window": 256}, set(), "FOLDER"),
        ("qwen2", {"max_window_layers": 3}, set(), "FOLDER"),
        ("gpt2", PLAIN_GPT2, {"TensorRT-LLM"}, "FOLDER"),
    ],
)
def test_a_server_that_would_run_another_model_gets_no_command(
    name, changes, refusing, reason, tiny
):
    lines = printed_lines(tiny(name, **changes), recipe_plan("float"))
    assert without_command(lines) == refusing and reason in lines["SGLang"]


def test_sglang_is_offered_kv_scales_only_in_a_release_that_reads_them(tiny):
    assert "1.0.1 or later" in printed_lines(tiny(), recipe_plan("fp8", kv_cache="fp8"))["SGLang"]


def test_transformers_takes_no_float_experts_beside_labels(tiny):
    plan = replace(recipe_plan("w8"), float_layers=("0.expert0_down",))
    lines = printed_lines(tiny("mixtral", **models.TILED), plan)
    assert without_command(lines) == {"transformers", "TensorRT-LLM"}
