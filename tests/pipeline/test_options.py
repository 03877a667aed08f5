"""An option is honoured or refused, never replaced; and nothing possible is refused."""

import json
import os
from pathlib import Path
from unittest.mock import patch

import pytest
from helpers import distquant, refusal

import distquant as api
from distquant import InputFormat, WeightFormat
from distquant.store import claim
from distquant.writers import request


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def exported_plan(folder):
    return json.loads(Path(folder, "distquant.json").read_text())["plan"]


def test_an_export_has_the_runs_settings_unless_it_gives_others(tiny, data):
    flags = ("--recipe", "int8-static", "--kv-cache", "int8", "--keep-float", "down_proj")
    distquant("quantize", tiny(), "--out", "run", *data, *flags, "--alpha", 0.6)
    assert "Kept" in distquant("export", "run", "--to", "hf:int8-static").out
    distquant("export", "run", "--to", "tensorrt-llm")
    plan = exported_plan("run/exports/tensorrt-llm-int8-static")
    assert plan["kv_cache"] == "int8"
    assert plan["alpha"] == 0.6
    assert len(plan["float_layers"]) == 3

    resets = ("--kv-cache", "none", "--keep-float", "none")
    message = refusal("export", "run", *resets)
    assert "3 layers in float, int8 KV cache; not int8-static" in message
    distquant("export", "run", "--to", "hf:fp8", *resets)
    plan = exported_plan("run/exports/hf-fp8")
    assert plan["kv_cache"] is None
    assert plan["float_layers"] == []


@pytest.mark.parametrize(
    "flags",
    ["--feed-forward-bits 4", "--asymmetric", "--alpha 0.7", "--group-size 32 --recipe int8"],
)
@pytest.mark.parametrize("dry_run", [(), ("--dry-run",)])
def test_an_option_that_would_change_no_number_is_refused(flags, dry_run, tiny):
    message = refusal("quantize", tiny(), "--out", "run", *flags.split(), *dry_run)
    assert flags.split()[0] in message and not Path("run").exists()


@pytest.mark.parametrize("rows", [["Hello world"], ["yes", "no"] * 50])
def test_hopeless_text_fits_no_static_scale(rows, tiny):
    for options in ({}, {"recipe": "w8", "kv_cache": "fp8"}, {"recipe": "w8", "rounding": "gptq"}):
        with pytest.raises(api.UserError, match=r"only \d+ distinct tokens.*fp8-dynamic"):
            api.quantize(tiny(), out="run", data=rows, **options)
    api.quantize(tiny(), out="run", data=rows, recipe="int8")
    assert "distinct tokens" in refusal("export", "run", "--to", "hf:fp8")


def test_a_spared_layer_may_have_any_width(tiny):
    command = ("quantize", tiny(intermediate_size=344), "--out", "run", "--recipe", "w4")
    assert "width of 344" in refusal(*command, "--smooth", "none")
    distquant(*command, "--smooth", "none", "--rounding", "nearest", "--keep-float", "down_proj")
    distquant("verify", "run")


@pytest.mark.parametrize(
    ("flag", "place", "words"),
    [
        ("--out", "hdfs://host/run", "is a URL"),
        ("--cache-dir", "gs://bucket", "is a URL"),
        ("--act-scales", "file:///scales.pt", "is a URL"),
        ("--out", os.fsdecode(b"caf\xe9"), "not UTF-8"),
        ("--out", "loop/run", "symbolic links"),
    ],
)
def test_what_is_no_path_is_refused(flag, place, words, tiny):
    Path("loop").symlink_to("loop")
    assert words in refusal("quantize", tiny(), "--out", "run", flag, place)
    assert [path.name for path in Path().iterdir()] == ["loop"]


@pytest.mark.parametrize("gate", [{}, {"max_kl": 10.0}], ids=["plain", "gated"])
def test_a_local_model_is_opened_once_and_planned_once(gate, tiny, text_file):
    text = {"data": str(text_file), "samples": 4, "seq_len": 64}
    scoring = {"eval": text, **gate} if gate else {}
    with (
        patch("distquant.store.claim.open_source", wraps=claim.open_source) as opening,
        patch("distquant.writers.request.resolve", wraps=request.resolve) as resolving,
    ):
        api.quantize(tiny(), out="run", recipe="int8", **text, **scoring)
    assert opening.call_count == 1
    assert resolving.call_count == 1


def test_a_printed_path_is_never_taken_for_a_flag(tiny):
    output = distquant("quantize", tiny(), "--out=-run", "--recipe", "w8").out
    assert "vllm serve ./-run/exports/hf-w8" in output and " -run" not in output


def test_a_sweep_of_too_many_sources_is_refused_at_once():
    mix = ", ".join(f"file{n}" for n in range(1000))
    Path("sweep.yaml").write_text(f"grid:\n  data: [&a [{mix}], *a]\n  seed: {list(range(100))}")
    message = refusal("sweep", "sweep.yaml", "--model", "m", "--out", "out", "--dry-run")
    assert "200,000 sources" in message


@pytest.mark.parametrize(
    "make",
    [
        lambda: WeightFormat("fp8", "channel", asymmetric=True),
        lambda: WeightFormat("int8", "tensor", asymmetric=True),
        lambda: WeightFormat("int4", "group", -32),
        lambda: InputFormat("int8", "token", headroom=2.0),
        lambda: InputFormat("int8", "static", headroom=0),
    ],
)
def test_a_format_that_cannot_be_honoured_is_refused(make):
    with pytest.raises(api.UserError):
        make()
