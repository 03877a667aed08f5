"""Reusing a run folder, and never trampling what is in it."""

import json
import shutil

import pytest
import torch
from helpers import digests, distquant, refusal


@pytest.fixture
def quantize(tiny, data, tmp_path):
    def run(*flags, model=None, out="run", status=0):
        # A second --data would be mixed with the first, so the first is then left out.
        data_flags = data[2:] if "--data" in flags else data
        given = (*data_flags, *flags)
        return distquant(
            "quantize", model or tiny(), "--out", tmp_path / out, *given, status=status
        )

    return run


def test_a_second_recipe_reuses_the_statistics(quantize, tmp_path):
    assert "Calibrating" in quantize("--recipe", "fp8").err
    assert "Calibrating" not in quantize("--recipe", "int8-static").err
    assert "Calibrating" not in distquant("export", tmp_path / "run", "--to", "hf:int8").err
    quantize("--export", "hf:fp8", "--export", "hf:int8-static", "--export", "hf:int8", out="fresh")
    assert digests(tmp_path / "run/exports") == digests(tmp_path / "fresh/exports")


def test_the_same_command_again_does_nothing(quantize):
    quantize()
    again = quantize()
    assert "Kept" in again.out and "worker" not in again.err and "Writing" not in again.err


def test_recipes_without_statistics_load_no_data(tiny, tmp_path):
    distquant(
        "quantize", tiny(), "--out", tmp_path, "--recipe", "fp8-dynamic", "--data", "absent.txt"
    )
    assert not (tmp_path / "calibration").exists()
    assert "needs statistics" in refusal("export", tmp_path, "--to", "hf:fp8")


def test_the_saved_config_repeats_the_job(quantize, tmp_path):
    quantize("--recipe", "int8", "--alpha", "0.6", "--seed", "3", "--kv-cache", "fp8")
    distquant("quantize", "--config", tmp_path / "run/config.yaml", "--out", tmp_path / "again")
    assert digests(tmp_path / "again/exports") == digests(tmp_path / "run/exports")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--samples", 5), "samples 12, not 5"),
        (("--dtype", "bfloat16"), "another dtype"),
        (("--kv-cache", "fp8"), "export with another plan"),
    ],
)
def test_other_settings_need_overwrite(flags, words, quantize, tmp_path):
    quantize()
    before = digests(tmp_path / "run")
    assert words in quantize(*flags, status=2).err
    assert digests(tmp_path / "run") == before
    quantize(*flags, "--overwrite")
    quantize(*flags, out="fresh")
    assert digests(tmp_path / "run/exports") == digests(tmp_path / "fresh/exports")


def test_another_model_is_refused(quantize, tiny):
    quantize()
    assert "other weights" in quantize(model=tiny("qwen3"), status=2).err


def test_edited_text_is_noticed(quantize, text_file, tmp_path):
    copy = shutil.copy(text_file, tmp_path / "text.jsonl")
    quantize("--data", copy)
    copy.write_text('{"text": "A new first row."}\n' + text_file.read_text())
    assert "the text has changed" in quantize("--data", copy, status=2).err


@pytest.mark.parametrize("place", ["run/notes.txt", "run/run.json"])
def test_the_users_folder_is_refused_even_with_overwrite(place, quantize, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / place).write_text("{}")
    quantize("--overwrite", status=2)
    assert (tmp_path / place).read_text() == "{}"
    assert not (tmp_path / "run/exports").exists()


def test_the_users_file_in_an_export_is_never_lost(quantize, tmp_path):
    quantize()
    (tmp_path / "run/exports/hf-fp8/NOTES.md").write_text("mine")
    assert "NOTES.md" in quantize("--kv-cache", "fp8", "--overwrite", status=2).err


def test_an_unwritable_folder_is_named(quantize, tmp_path):
    (tmp_path / "file").touch()
    assert "Can't write to" in quantize(out="file/run", status=2).err


def test_a_moved_model_is_found_by_its_fingerprint(quantize, tiny, tmp_path):
    model = shutil.copytree(tiny(), tmp_path / "model")
    run = tmp_path / "run"
    quantize(model=model)
    model.rename(tmp_path / "moved")
    assert "--model" in refusal("export", run, "--to", "hf:w8")
    assert "is not the model" in refusal("export", run, "--to", "hf:w8", "--model", tiny("qwen3"))
    distquant(
        "export", run, "--to", "hf:w8", "--model", tmp_path / "moved", "--out", tmp_path / "w8"
    )
    assert (tmp_path / "w8/model.safetensors").exists()


def test_a_later_format_is_refused(quantize, tmp_path):
    quantize()
    path = tmp_path / "run/run.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    assert "Upgrade distquant" in quantize(status=2).err


@pytest.mark.parametrize("recipe", ["int8", "int8-static"])
def test_act_scales_stand_in_for_calibration(recipe, quantize, tiny, tmp_path):
    quantize("--recipe", recipe, "--alpha", "0.5")
    flags = ("--act-scales", tmp_path / "run/calibration/act_scales.pt", "--data", "absent.txt")
    assert "Calibrating" not in quantize("--recipe", "fp8", *flags, out="imported").err
    distquant("export", tmp_path / "imported", "--to", f"hf:{recipe}")
    imported = digests(tmp_path / f"imported/exports/hf-{recipe}")
    calibrated = digests(tmp_path / f"run/exports/hf-{recipe}")
    assert imported["model.safetensors"] == calibrated["model.safetensors"]
    assert "K and V" in quantize(*flags, "--kv-cache", "fp8", out="kv", status=2).err
    assert "own file" in quantize(*flags, model=tiny("qwen3"), out="other", status=2).err


def test_act_scales_that_lack_a_smoothed_site_are_refused(quantize, tmp_path):
    names = ("self_attn.q_proj", "mlp.gate_proj")
    scales = {f"model.layers.{i}.{name}": torch.ones(64) for i in range(3) for name in names}
    torch.save(scales, tmp_path / "scales.pt")
    flags = ("--recipe", "int8", "--act-scales", tmp_path / "scales.pt")
    assert "no entry for model.layers.0.self_attn.o_proj" in quantize(*flags, status=2).err
    assert "Smoothed 6 sites" in quantize(*flags, "--smooth", "norms").out
