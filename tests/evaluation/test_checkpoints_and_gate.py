"""Scoring anyone's checkpoint, with transformers as the judge, and the gate."""

import json
import re
import shlex
import shutil
import subprocess
from statistics import fmean, stdev
from unittest.mock import patch

import models
import pytest
import torch
from compressed_tensors.quantization.utils import helpers
from environments import python_of
from helpers import ROOT, digests, distquant, refusal

import distquant as api
from distquant.config import EvalText
from distquant.evaluation.texts import read_text
from distquant.model.formats.hub import locate
from distquant.model.opening import open_source

SCHEMES = ("FP8", "FP8_DYNAMIC", "FP8_BLOCK", "W8A8", "W4A16", "W4A16_ASYM", "NVFP4")


@pytest.fixture(scope="module")
def text(text_file):
    return ("--data", text_file, "--samples", 6, "--seq-len", 64)


def scores(*args, status=0):
    return json.loads(distquant("eval", *args, "--json", status=status).out)


def weight_to_float32(layer, _):
    layer.weight.data = layer.weight.data.float()


def servers_range(scheme, device, original=helpers.calculate_range):
    least, greatest = original(scheme, device)
    if scheme.type == "int":
        least = -greatest
    return least, greatest


def windows_kls(reference, folder, text_file):
    """Return each window's KL as transformers and compressed-tensors compute it."""
    options = EvalText(data=str(text_file), samples=6, seq_len=64)
    tokens = torch.tensor(read_text(options, open_source(locate(str(reference))), False).windows)
    quantized_model = models.load(folder)
    for module in quantized_model.modules():
        if isinstance(module, torch.nn.Linear):  # compressed-tensors decodes FP4 to bfloat16.
            module.register_forward_pre_hook(weight_to_float32)

    # At run time it spreads INT8 over 127.5 steps each way. Servers take 127, and so do we.
    with patch.object(helpers, "calculate_range", servers_range):
        exact = models.load(reference)(tokens).logits.log_softmax(-1)
        quantized = quantized_model(tokens).logits.log_softmax(-1)
    return (exact.exp() * (exact - quantized)).sum(-1).mean(1).tolist()


@pytest.mark.slow
# transformers fuses no layers. test_third_party.py checks against vLLM what fusing changes.
@patch("distquant.quant.third_party.with_fused_weights", lambda source: source)
def test_llm_compressors_folders_score_as_in_transformers(tiny, text, text_file, tmp_path):
    model = tiny(**models.TILED)
    oracle = ROOT / "tests/support/oracles/llm_compressor_folders.py"
    command = [python_of("llm-compressor"), oracle, model, text_file, tmp_path, *SCHEMES]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-3000:]
    folders = [tmp_path / scheme for scheme in SCHEMES]
    rows = scores(*folders, "--reference", model, *text, "--out", tmp_path / "report")["folders"]
    expected = [windows_kls(model, folder, text_file) for folder in folders]
    for row, kls in zip(rows, expected, strict=True):
        assert row["kl"] == pytest.approx(fmean(kls), rel=0.05), row
    differences = [w4 - fp8 for w4, fp8 in zip(expected[4], expected[0], strict=True)]
    assert rows[4]["kl_difference"] == pytest.approx(fmean(differences), rel=0.05)
    assert rows[4]["kl_difference_stderr"] == pytest.approx(stdev(differences) / 6**0.5, rel=0.1)


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("llama", ("--recipe", "int8-static", "--kv-cache", "fp8", "--rotate")),
        ("mixtral", ("--recipe", "nvfp4", "--layers", "self_attn=fp8")),
        ("phi3", ("--recipe", "mxfp4", "--keep-float", "down_proj")),
        ("qwen3_5_moe", ("--recipe", "fp8")),
        ("gemma3", ("--recipe", "int8")),
    ],
)
def test_our_export_scores_from_its_files_as_its_run_does(name, flags, tiny, data, text, tmp_path):
    distquant("quantize", tiny(name), "--out", tmp_path, *data, *flags)
    (export,) = (tmp_path / "exports").iterdir()
    (row,) = scores(export, "--reference", tiny(name), *text)["folders"]
    assert row["kl"] == pytest.approx(scores(tmp_path, *text)["kl"], rel=0.02)


def test_deepseeks_layout_scores_as_the_same_codes_do_in_compressed_tensors(tiny, text, tmp_path):
    model = tiny(**models.TILED)
    distquant("quantize", model, "--out", tmp_path, "--recipe", "fp8-block")
    runs_kl = scores(tmp_path, *text)["kl"]

    def with_deepseeks_names(tensors):
        return {re.sub("scale$", "scale_inv", name): tensor for name, tensor in tensors.items()}

    export = tmp_path / "exports/hf-fp8-block"
    labels = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    }
    models.edit_config(export, quantization_config=labels)
    models.edit_tensors(export, with_deepseeks_names)
    (row,) = scores(export, "--reference", model, *text)["folders"]
    assert row["kl"] == pytest.approx(runs_kl)


@pytest.fixture(scope="module")
def run(tiny, data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gated")
    exports = ("--export", "hf:nvfp4", "--export", "hf:w8")
    distquant("quantize", tiny(), "--out", folder, *data, *exports, "--rounding", "nearest")
    return folder


def test_several_folders_give_one_table_and_one_report(run, tiny, text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folders = (run / "exports/hf-w8", run / "exports/hf-nvfp4", tiny())
    lines = distquant("eval", *folders, "--reference", tiny(), *text).out.splitlines()
    assert re.search(r"FP4 W4A4 .* \+0\.\d+ ± ", lines[3])
    assert re.search(r"float +0 ± 0 ", lines[4])
    page = (tmp_path / "distquant-eval/report.html").read_text()
    for words in (
        "hf-nvfp4",
        "fingerprint",
        f"torch {torch.__version__}",
        "1 on cpu",
        "--reference",
    ):
        assert words in page


def test_mistakes_are_named(run, tiny, text):
    export = run / "exports/hf-w8"
    assert "as --reference" in refusal("eval", export, *text)
    assert "is a run" in refusal("eval", run, "--reference", tiny(), *text)
    assert "blocks 3" in refusal("eval", export, "--reference", tiny(num_hidden_layers=2), *text)


def test_the_gates_advice_helps(run, tiny, data, text, tmp_path):
    kl = scores(run, "--recipe", "nvfp4", *text)["kl"]
    assert scores(run, "--recipe", "nvfp4", *text, "--max-kl", kl * 1.01)["gate"] is None
    failed = distquant("eval", run, "--recipe", "nvfp4", *text, "--max-kl", kl * 0.9, status=3)
    assert "KL from float" in failed.out and "--rounding best" in failed.err
    advice = shlex.split(re.search(r"(--keep-float [^;]+);", failed.err)[1])
    config = {"eval": {"data": str(text[1]), "samples": 6, "seq_len": 64}, "max_kl": kl * 0.9}
    (tmp_path / "gate.yaml").write_text(json.dumps(config))
    flags = ("--recipe", "nvfp4", "--config", tmp_path / "gate.yaml", "--json")
    command = ("quantize", tiny(), *data, *flags, "--rounding", "nearest")
    (export,) = json.loads(distquant(*command, "--out", tmp_path / "a", status=3).out)["exports"]
    assert export["scores"]["kl"] == kl and "over --max-kl" in export["scores"]["gate"]
    (export,) = json.loads(distquant(*command, "--out", tmp_path / "b", *advice).out)["exports"]
    assert export["scores"]["kl"] < 0.9 * kl
    assert "Kept" in distquant("quantize", "--config", tmp_path / "b/config.yaml").out


def test_the_gate_names_the_layers_that_auto_spares_and_stores_no_costs(run, text, tmp_path):
    before = digests(run / "calibration")
    failed = distquant("eval", run, "--recipe", "nvfp4", *text, "--max-kl", 1e-9, status=3)
    assert digests(run / "calibration") == before
    advice = shlex.split(re.search(r"(--keep-float [^;]+) --overwrite", failed.err)[1])

    copy = shutil.copytree(run, tmp_path / "run")
    export = ("export", copy, "--to", "hf:nvfp4", "--out")
    distquant(*export, tmp_path / "advised", *advice)
    distquant(*export, tmp_path / "auto", "--keep-float", "auto:3")
    assert digests(tmp_path / "advised") == digests(tmp_path / "auto")


@pytest.mark.slow
def test_the_gate_measures_costs_on_several_workers(run, text, jobs, warm):
    command = ("eval", run, "--recipe", "nvfp4", *text, "--max-kl", 1e-9, "--workers", 2)
    failed = jobs.run(*command, status=3, **warm)
    assert failed.err.count("of the layers' KL") == 3


def test_a_run_with_no_text_fails_the_gate_by_its_blocks(tiny, text, tmp_path):
    distquant("quantize", tiny(), "--out", tmp_path, "--recipe", "w8")
    failed = distquant("eval", tmp_path, *text, "--max-kl", 1e-12, status=3)
    assert re.search(r"--keep-float model\.layers\.\d ", failed.err)


def test_a_checkpoint_fails_the_gate_by_its_blocks(run, tiny, text_file):
    options = {"data": text_file, "samples": 2, "seq_len": 32, "max_kl": 1e-6}
    with pytest.raises(api.GateFailed, match=r"--keep-float model\.layers\.\d") as failure:
        api.evaluate(run / "exports/hf-nvfp4", reference=tiny(), **options)
    assert failure.value.result[0].kl > 1e-6


def test_the_gate_scores_each_targets_own_head(tiny, data, text_file, tmp_path):
    text = {"data": text_file, "samples": 4, "seq_len": 64}
    exports = ["hf:w8", "mediapipe:w8"]
    output = api.quantize(tiny(), out=tmp_path, export=exports, eval=text)
    assert output.scores[1].kl > 1.1 * output.scores[0].kl > 0


def test_a_wrong_test_text_is_refused_before_calibration(tiny, data, tmp_path):
    (tmp_path / "gate.yaml").write_text("eval: {data: absent.txt}")
    flags = ("--out", tmp_path / "run", "--config", tmp_path / "gate.yaml")
    assert "no file" in refusal("quantize", tiny(), *data, *flags)
