"""A user's rounding method works through --plugin and from Python."""

import json
import runpy
import sys
from pathlib import Path
from unittest.mock import patch

import models
import pytest
import torch
from helpers import digests, distquant, refusal

import distquant as api
from distquant.config.plugins import load_plugins
from distquant.quant.numbers import ROUNDING_METHODS, rounding_method

EXAMPLE = Path(__file__).parents[2] / "examples/own_method.py"
PLAIN = """
import distquant

def scales(weight):
    return weight.abs().amax(1, keepdim=True) / 127

def plain(weight, inputs, weight_format):
    return (weight / scales(weight)).round(), scales(weight)

distquant.register_rounding("plain", plain)
"""


@pytest.fixture(autouse=True)
def plugin_in_working_folder(tmp_path, monkeypatch):
    """Work in a folder with a plugin and a test text, and undo any registration afterwards."""
    monkeypatch.chdir(tmp_path)
    Path("plain.py").write_text(PLAIN)
    Path("test.txt").write_text("\n".join(models.TEXTS[100:]))
    with patch.dict(ROUNDING_METHODS):
        yield


def tensor_digests(run):
    files = digests(Path(run, "exports/hf-int8"))
    tensor_files = {name: digest for name, digest in files.items() if "safetensors" in name}
    assert tensor_files
    return tensor_files


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_plain_rounding_as_a_plugin_gives_the_bytes_of_nearest(family, tiny, data):
    job = ("quantize", tiny(family), *data, "--recipe", "int8")
    distquant(*job, "--out", "ours")
    distquant(*job, "--out", "run", "--plugin", "plain.py", "--rounding", "plain")
    assert tensor_digests("run") == tensor_digests("ours")
    manifest = json.loads(Path("run/run.json").read_text())
    assert str(Path("plain.py").resolve()) in manifest["plugins"][0]

    # The run opens without the method, and never loads the plugin itself.
    del ROUNDING_METHODS["plain"]
    distquant("verify", "run")
    distquant("eval", "run", "--data", "test.txt", "--samples", 1, "--seq-len", 32)
    assert "made with --plugin" in refusal("export", "run", "--to", "tensorrt-llm")
    distquant("export", "run", "--to", "hf:w8", "--plugin", "plain.py")


@pytest.mark.slow
def test_a_plugin_reaches_ray_workers(tiny, data, jobs, warm):
    job = ("quantize", tiny(), *data, "--recipe", "int8", "--rounding", "plain", "--plugin")
    here = Path.cwd()
    jobs.run(*job, here / "plain.py", "--out", here / "one", "--workers", 1)
    jobs.run(*job, here / "plain.py", "--out", here / "two", "--workers", 2, **warm)
    assert tensor_digests("one") == tensor_digests("two")


def test_a_method_gets_the_statistics_of_the_smoothed_inputs(tiny, text_file):
    calls = []

    def watching(weight, inputs, weight_format):
        calls.append((weight, inputs))
        return torch.zeros_like(weight), torch.ones(len(weight), 1)

    api.register_rounding("watching", watching, needs_hessians=True)
    options = {"data": text_file, "samples": 8, "recipe": "int8", "rounding": "watching"}
    for smooth in ("none", "norms"):
        api.quantize(
            tiny(num_hidden_layers=1),
            out="run",
            smooth=smooth,
            overwrite=True,
            alpha=None if smooth == "none" else 0.5,
            **options,
        )
    weight, inputs = calls[0]
    smoothed_weight, smoothed_inputs = calls[len(calls) // 2]
    assert torch.equal(inputs.absmax, api.read_statistics("run", 0)["attn_in"].absmax)
    assert not torch.allclose(weight, smoothed_weight)
    torch.testing.assert_close(smoothed_inputs.rows @ smoothed_weight.T, inputs.rows @ weight.T)
    torch.testing.assert_close(
        weight @ inputs.hessian @ weight.T,
        smoothed_weight @ smoothed_inputs.hessian @ smoothed_weight.T,
        rtol=1e-3,
        atol=1e-3,
    )
    with pytest.raises(api.UserError, match="no intact statistics for block 7"):
        api.read_statistics("run", 7)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("(weight / scales(weight)).round()", "weight / scales(weight)", "int8 numbers from -127"),
        (", scales(weight)\n", "\n", "a tuple of tensors: codes ["),
        (", scales(weight)\n", ", -scales(weight)\n", "positive scales"),
        ("/ 127", "/ nothing", "`plain` raised NameError"),
        ("import distquant", "import absent", "failed to load. ModuleNotFoundError"),
        ('"plain"', '"gptq"', "is a built-in method"),
    ],
)
def test_a_faulty_plugin_is_named(old, new, words, tiny, data):
    Path("plain.py").write_text(PLAIN.replace(old, new))
    flags = ("--recipe", "w8", "--plugin", "plain.py", "--rounding", "plain")
    assert words in distquant("quantize", tiny(), *data, "--out", "run", *flags, status=2).err
    assert not list(Path("run").glob("exports/*"))


def test_a_methods_digest_follows_its_code_and_nothing_else_in_its_file():
    def digest(text):
        Path("plain.py").write_text(text)
        load_plugins((str(Path("plain.py").resolve()),))
        return rounding_method("plain").digest

    assert digest(PLAIN) == digest(f"# A comment\nother = 1\n{PLAIN}")
    assert digest(PLAIN) != digest(PLAIN.replace("127", "120"))  # The change is in a helper.


@pytest.mark.slow
def test_the_example_and_two_and_three_bits(tiny, text_file, monkeypatch):
    model = str(tiny(intermediate_size=128))
    monkeypatch.setattr(sys, "argv", ["own_method.py", str(text_file), "test.txt", model])
    runpy.run_path(str(EXAMPLE), run_name="__main__")

    grid = {"recipe": ["w3", "w2"], "rounding": ["nearest", "gptq"]}
    options = {"model": model, "data": text_file, "samples": 16, "seed": 0, "grid": grid}
    rows = api.sweep(out="runs/own-method", eval={"data": "test.txt", "samples": 4}, **options)
    kl = {(row["recipe"], row["rounding"]): row["kl"] for row in rows}
    assert len(rows) == 10
    assert kl["w4", "clipped"] == pytest.approx(kl["w4", "nearest"], rel=0.5)
    for rounding in grid["rounding"]:
        assert 2 * kl["w4", rounding] < kl["w3", rounding] < kl["w2", rounding] / 2
