"""A score belongs to the bytes of one export, to one text and to one float model."""

import json
import re
import shlex
import shutil
from pathlib import Path

import models
import pytest
import torch
from helpers import distquant, refusal, small_groups
from mediapipe_tools import any_size_combines
from ring_case import warned_once_made

from distquant.engine.jobs import scoring

TEXT = ("--data", "held-out.txt", "--samples", 2, "--seq-len", 48)
OTHER_TEXT = ("--data", "other.txt", "--samples", 2, "--seq-len", 48)


@pytest.fixture(autouse=True)
def model(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("held-out.txt").write_text("\n".join(models.TEXTS[100:]))
    Path("other.txt").write_text("\n".join(reversed(models.TEXTS[100:])))
    return shutil.copytree(tiny(), tmp_path / "model")


def scores(*args, status=0):
    return json.loads(distquant("eval", *args, "--json", status=status).out)


def retrain(model):
    name = "model.layers.1.mlp.up_proj.weight"
    models.edit_tensors(model, lambda tensors: tensors | {name: tensors[name].flip(0) * 3})


def rows(export):
    """Return the rows of scores on an export's card."""
    card = Path("run/exports", export, "README.md").read_text()
    return re.findall(r"(?m)^\| (?:\d|not finite).*", card)


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("llama", "hf:int8-static --kv-cache fp8 --rotate"),
        ("gemma2", "tensorrt-llm:fp8 --tp 2"),
        ("phi3", "hf:w4"),
        ("mixtral", "hf:w4"),
        ("mixtral", "modelopt:nvfp4 --kv-cache fp8"),
        ("mixtral", "tensorrt-llm:fp8"),
        ("llama", "modelopt:w4"),
        ("llama", "tensorrt-llm:int8-static --tp 2 --kv-cache int8"),
        ("llama", "tensorrt-llm:w8"),
        ("opt", "tensorrt-llm:fp8"),
        ("opt-350m", "tensorrt-llm:float"),
        ("llama-biased-tied", "npz"),
        ("llama", "mediapipe:int8"),
        ("llama", "meta:fp8-dynamic --shards 2"),
        ("llama", "meta-chunks"),
        ("llama", "ryzen-ai"),
        ("falcon-rw", "mediapipe-bins"),
    ],
)
def test_an_export_scores_from_its_files_as_its_plan_does_unwritten(name, flags, tiny, data):
    sizes = models.TILED if flags in ("modelopt:w4", "tensorrt-llm:w8", "ryzen-ai") else {}
    groups = () if sizes else small_groups(flags)
    options = (*data, *groups, "--export", *flags.split())
    with any_size_combines():
        distquant("quantize", tiny(name, **sizes), "--out", "run", *options)
    (export,) = Path("run/exports").iterdir()
    Path("run/results").rename("results")  # Now only the export's files can be read.
    written = scores("run", *TEXT)
    Path("results").rename("run/results")
    shutil.rmtree(export)
    unwritten = scores("run", *TEXT)
    assert (written["export"], unwritten["export"]) == (export.name, None)
    assert written["kl"] == pytest.approx(unwritten["kl"], rel=0.02, abs=1e-6)
    assert written["perplexity"] == pytest.approx(unwritten["perplexity"], rel=1e-3)


def test_a_worker_that_cannot_see_the_export_is_sent_it(data, monkeypatch):
    distquant("quantize", "model", "--out", "run", *data, "--kv-cache", "fp8")
    seen = scores("run", *TEXT)
    before = set(Path("run").rglob("*"))
    monkeypatch.setattr(scoring._SeesFiles, "possible_here", lambda _: False)
    assert scores("run", *TEXT) == seen and set(Path("run").rglob("*")) == before


def test_an_export_that_overflows_in_float16_passes_no_gate(model, data):
    names = [f"model.layers.0.mlp.{role}_proj.weight" for role in ("up", "down")]
    models.edit_tensors(model, lambda tensors: tensors | {n: tensors[n] * 3000 for n in names})
    distquant("quantize", model, "--out", "run", "--recipe", "w8")
    distquant("export", "run", "--dtype", "float16")
    export = Path("run/exports/hf-w8-float16")
    shipped = models.AutoModelForCausalLM.from_pretrained(export)
    assert shipped.dtype == torch.float16
    assert not shipped(models.some_tokens()).logits.isfinite().all()
    gate = (*TEXT, "--max-kl", 0.05)
    assert "non-finite" in refusal("eval", "run", "--recipe", export.name, *gate)
    assert re.match(r"\| not finite.*\*\*failed\*\* at 0.05", *rows(export.name))
    assert "non-finite" in refusal("eval", export, "--reference", model, *gate)
    distquant("eval", "run", "--recipe", "hf-w8", *gate)


@pytest.mark.parametrize("recipe", ["modelopt-fp8", "modelopt:fp8"])
def test_an_export_of_earlier_weights_gets_no_score_of_the_new_ones(recipe, model, data):
    distquant("quantize", model, "--out", "run", *data, "--export", "modelopt")
    retrain(model)
    distquant("quantize", model, "--out", "run", *data, "--overwrite")
    assert "other weights" in refusal("eval", "run", "--recipe", recipe, *TEXT)
    output = distquant("eval", "run", *TEXT, "--json")
    assert json.loads(output.out)["export"] == "hf-fp8" and "modelopt-fp8 is left" in output.err
    assert rows("hf-fp8") and not rows("modelopt-fp8")
    shutil.rmtree("run/exports/hf-fp8")
    assert "other weights" in refusal("eval", "run", *TEXT)


def test_an_export_that_was_changed_is_refused_unless_no_score_depends_on_that(model):
    distquant("quantize", model, "--out", "run", "--recipe", "w8")
    export = Path("run/exports/hf-w8")
    (export / "generation_config.json").write_text('{"max_length": 7}')
    distquant("eval", "run", *TEXT)
    shutil.copy(model / "model.safetensors", export / "adapter_model.safetensors")
    assert "adapter_model.safetensors is no part" in refusal("eval", "run", *TEXT)
    (export / "adapter_model.safetensors").unlink()
    models.edit_config(export, rms_norm_eps=0.5)
    assert "config.json is damaged, missing or edited" in refusal("eval", "run", *TEXT)


def test_the_card_has_a_row_for_each_text_with_its_gate_and_its_overlap(data, text_file):
    distquant("quantize", "model", "--out", "run", *data)
    first = scores("run", *TEXT, "--max-kl", 1e-9, status=3)
    second = scores("run", *OTHER_TEXT, "--max-kl", 5)
    scores("run", *TEXT, "--batch-size", 1)  # These are the same tokens.
    scores("run", *TEXT)
    # This text starts with a calibration row, and has more new text than the windows hold.
    Path("mixed.txt").write_text("\n".join([models.TEXTS[0][:200], *models.TEXTS[100:]]))
    mixed = scores("run", "--data", "mixed.txt", "--samples", 8, "--seq-len", 48)
    overlap = mixed["calibration_overlap"]
    assert first["calibration_overlap"] is None
    assert (overlap["shared_rows"], overlap["rows"], overlap["windows"]) == (1, 12, 8)
    assert 0 < overlap["shared_windows"] < 8
    passed, failed, flattered = rows("hf-fp8")
    assert failed.startswith(f"| {first['kl']:.4f}") and "**failed** at 1e-09" in failed
    assert passed.startswith(f"| {second['kl']:.4f}") and "passed at 5" in passed
    assert "calibration text (1 of 12 rows)" in flattered and "calibration" not in passed + failed


def test_each_export_of_a_result_is_scored_from_its_own_files(data):
    distquant("quantize", "model", "--out", "run", *data, "--export", "hf", "--export", "modelopt")
    distquant("eval", "run", "--recipe", "hf-fp8", *TEXT)
    assert len(rows("hf-fp8")) == 1 and not rows("modelopt-fp8")
    distquant("eval", "run", *OTHER_TEXT)
    assert len(rows("hf-fp8")) == 2 and len(rows("modelopt-fp8")) == 1


@pytest.mark.parametrize(
    "flags",
    ["hf:w4 --group-size 32 --rounding nearest", "meta:fp8-dynamic", "hf:fp8 --kv-cache fp8"],
)
def test_the_same_command_takes_each_flag_that_the_gate_advises(flags, data):
    Path("gate.yaml").write_text("eval: {data: held-out.txt, samples: 1, seq_len: 48}")
    command = ("quantize", "model", *data, "--config", "gate.yaml", "--export", *flags.split())
    message = distquant(*command, "--out", "run", "--max-kl", 1e-9, status=3).err
    advice = re.search(r"Try quantizing with (.*)\.", message)[1].split("; or ")
    assert advice[0].startswith("--rounding best")
    assert ("--promote-to" in message) == ("w4" in flags)
    for number, remedy in enumerate(advice):
        words = shlex.split(remedy.partition(" (")[0].replace("and a --max-size", "--max-size 1GB"))
        distquant(*command, "--out", shutil.copytree("run", f"run{number}"), *words)
    assert scores("run0", *TEXT)["result"] != scores("run", *TEXT)["result"]


def test_verify_fails_a_job_that_stopped_before_it_chose_its_layers(data):
    flags = ("--recipe", "w4", "--group-size", 32, "--promote-to", "w8", "--max-size", "1GB")
    command = ("quantize", "model", "--out", "run", *data, *flags)
    with warned_once_made("block-0001"):
        distquant(*command, status=75)
    assert "unfinished" in refusal("verify", "run")
    distquant(*command)
    assert "unfinished" not in distquant("verify", "run").out


def test_prepare_keeps_the_gates_text(data, monkeypatch):
    monkeypatch.setattr("distquant.data.is_on_the_hub", lambda name: True)
    Path("gate.yaml").write_text("eval: {data: held-out.txt, samples: 1, seq_len: 48}")
    flags = ("model", "--out", "run", *data, "--config", "gate.yaml", "--max-kl", 5)
    distquant("prepare", *flags)
    Path("held-out.txt").unlink()
    assert "KL from float" in distquant("quantize", *flags).out


@torch.no_grad()
def test_what_ships_in_bfloat16_is_computed_in_it(model):
    tokens = models.some_tokens()
    Path("ids.jsonl").write_text(json.dumps({"input_ids": tokens[0].tolist()}))
    distquant("quantize", model, "--out", "run", "--recipe", "float")
    distquant("export", "run", "--dtype", "bfloat16")
    text = ("--data", "ids.jsonl", "--samples", 1, "--seq-len", tokens.shape[1])
    shipped = models.AutoModelForCausalLM.from_pretrained("run/exports/hf-float-bfloat16")
    assert shipped.dtype == torch.bfloat16
    want = models.load(model)(tokens[:1]).logits.float().log_softmax(-1)
    got = shipped(tokens[:1]).logits.float().log_softmax(-1)
    kl = float((want.exp() * (want - got)).sum(-1).mean())
    scored = scores("run", "--recipe", "hf-float-bfloat16", *text)
    assert scored["kl"] == pytest.approx(kl, rel=0.02)
    assert kl > 1e-6 > scores("run", *text)["kl"]
