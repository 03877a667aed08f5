"""Nothing is kept once what it was made from has changed."""

import json
import os
import shutil
from unittest.mock import patch

import pytest
from helpers import digests, distquant, refusal
from models import edit_tensors
from ring_case import warned_once_made

from distquant.store import run as run_module
from distquant.store import weights

W8 = ("--recipe", "w8")


@pytest.fixture
def model(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(tiny(), tmp_path / "model")


def rewrite(name, text):
    return lambda model: (model / name).write_text(text)


def scale_rows(name):
    """Return an edit that the fingerprint misses, and that keeps the file's size and date."""

    def edit(model):
        before = (model / "model.safetensors").stat()
        edit_tensors(model, lambda tensors: tensors[name][5:19].mul_(2) is None)
        os.utime(model / "model.safetensors", ns=(before.st_atime_ns, before.st_mtime_ns))

    return edit


EDITS = {
    "template": (rewrite("chat_template.jinja", "{{ messages }}"), "side files"),
    "settings": (rewrite("generation_config.json", '{"max_length": 7}'), "side files"),
    "matrix": (scale_rows("model.layers.1.mlp.up_proj.weight"), "other weights"),
    "embedding": (scale_rows("model.embed_tokens.weight"), "other weights"),
}


@pytest.mark.parametrize("how", ["quantize", "convert"])
@pytest.mark.parametrize(("edit", "words"), EDITS.values(), ids=EDITS)
def test_a_changed_model_is_refused_and_then_redone(how, edit, words, model, tmp_path):
    command = (how, model, *(W8 if how == "quantize" else ("--to", "hf")), "--out")
    inside = "exports" if how == "quantize" else ""
    distquant(*command, "out")
    before = digests(tmp_path / "out" / inside)
    edit(model)
    assert words in refusal(*command, "out")
    distquant(*command, "out", "--overwrite")
    distquant(*command, "fresh")
    assert before != digests(tmp_path / "out" / inside) == digests(tmp_path / "fresh" / inside)


def test_the_runs_other_exports_are_known_to_be_stale(model):
    distquant("quantize", model, "--out", "run", *W8, "--export", "hf", "--export", "meta:float")
    EDITS["matrix"][0](model)
    assert "work on other weights" in refusal("export", "run", "--to", "hf:fp8-dynamic")
    distquant("quantize", model, "--out", "run", *W8, "--overwrite")
    assert "other weights" in refusal("export", "run", "--to", "meta:float")


def test_blocks_are_read_again_only_after_their_files_were_touched(model):
    def reads():
        """Run the job, and return the blocks that the driver hashed."""
        with patch.object(weights, "_part_digest", side_effect=weights._part_digest) as digest:
            distquant("quantize", model, "--out", "run", *W8)
        return [part for (_, part), _ in digest.call_args_list if part != "outer"]

    assert reads() == reads() == []
    (model / "model.safetensors").touch()
    assert reads() == ["0", "1", "2"] and reads() == []


@pytest.mark.slow
def test_a_sweep_scores_changed_weights_again(model, text_file, tmp_path):
    text = {"data": str(text_file), "samples": 2, "seq_len": 32}
    (tmp_path / "sweep.yaml").write_text(
        json.dumps(text | {"grid": {"recipe": ["w8"]}, "eval": text})
    )
    command = ("sweep", "sweep.yaml", "--model", model, "--out", "sweep")
    distquant(*command)
    before = json.loads((tmp_path / "sweep/results.json").read_text())
    EDITS["matrix"][0](model)
    assert "other weights" in refusal(*command)
    distquant(*command, "--overwrite")
    assert json.loads((tmp_path / "sweep/results.json").read_text())[0]["kl"] != before[0]["kl"]


def test_blocks_of_two_rules_are_never_mixed(model, data, tmp_path, monkeypatch):
    distquant("quantize", model, "--out", "run", *W8)
    command = ("quantize", model, "--out", "run", *data, "--checkpoint-every", 0)
    with warned_once_made("block-0000"):
        distquant(*command, status=75)
    assert "unfinished, so not checked" in distquant("verify", "run").out
    monkeypatch.setattr(run_module, "ARITHMETIC", run_module.ARITHMETIC + 1)
    output = distquant(*command)
    assert "starting over" in output.err and "Resuming" not in output.err
    assert "Kept" in distquant("export", "run", "--to", "hf:w8").out
    results = run_module.read_run(tmp_path / "run").results.values()
    versions = {result.plan.recipe: result.arithmetic for result in results}
    assert versions == {"w8": run_module.ARITHMETIC - 1, "fp8": run_module.ARITHMETIC}
