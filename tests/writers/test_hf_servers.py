"""What an hf export's summary says of each server. docs/targets/hf.md holds the same facts."""

from dataclasses import replace
from pathlib import Path

import pytest

from distquant.model.formats.hub import locate
from distquant.model.source import open_source
from distquant.quant.plan import recipe_plan
from distquant.store.result import Result
from distquant.writers.hf.servers import describe_servers

SERVERS = {"transformers", "vLLM", "SGLang", "TensorRT-LLM"}


def summary(model, plan):
    lines = describe_servers(Result(open_source(locate(str(model))), plan), Path("FOLDER"))
    return dict(line.split(": ", 1) for line in lines)


def refusing(lines):
    return {server for server, line in lines.items() if "FOLDER" not in line}


@pytest.mark.parametrize(
    ("name", "recipe", "cache", "others"),
    [
        ("gemma", "fp8", "fp8", {"SGLang", "TensorRT-LLM"}),
        ("gemma2", "fp8", "fp8", {"TensorRT-LLM"}),
        ("gemma3", "fp8", "fp8", set()),
        ("phi3", "fp8-dynamic", None, set()),
        ("opt-350m", "w8", None, {"TensorRT-LLM"}),
        ("bloom", "fp8", None, SERVERS - {"transformers"}),
        ("bloom", "int8", None, {"SGLang", "TensorRT-LLM"}),
        ("mixtral", "fp8", None, set()),
        ("mixtral", "fp8-dynamic", None, {"TensorRT-LLM"}),
        ("mixtral", "int8", None, SERVERS - {"vLLM"}),
        ("qwen3_moe", "int8-static", None, SERVERS),
        ("qwen3_moe", "float", "fp8", {"transformers", "TensorRT-LLM"}),
    ],
)
def test_only_servers_that_take_it_get_a_command(name, recipe, cache, others, tiny):
    lines = summary(tiny(name), recipe_plan(recipe, kv_cache=cache))
    assert lines.keys() == SERVERS and refusing(lines) == others


def test_silent_misreadings_are_named(tiny):
    lines = summary(tiny("gemma2", tie_word_embeddings=False), recipe_plan("fp8"))
    assert lines["SGLang"].startswith("DO NOT USE") and "vLLM" in refusing(lines)
    lines = summary(tiny("mixtral", sliding_window=16), recipe_plan("fp8", kv_cache="fp8"))
    assert "at scale 1" in lines["SGLang"] and "past 16 tokens" in lines["SGLang"]


def test_transformers_takes_no_float_experts_beside_labels(tiny):
    plan = replace(recipe_plan("w8"), float_layers=("0.expert0_down",))
    assert refusing(summary(tiny("mixtral"), plan)) == {"transformers", "TensorRT-LLM"}
