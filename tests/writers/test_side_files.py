"""An export gets published, so none of its files names a path of the machine that trained it."""

import json
import shutil

import models
import peft
import pytest
from helpers import distquant
from transformers import AutoTokenizer


def leaks(run):
    """Return the names of a run's exported files that hold the word `secret`."""
    files = (path for path in (run / "exports").rglob("*") if path.is_file())
    return [path.name for path in files if b"secret" in path.read_bytes()]


@pytest.mark.parametrize("base", ["{home}/alice/secret/base", "secret/base", "secret"])
def test_an_adapters_card_does_not_name_its_local_base(base, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    base = shutil.copytree(tiny(), base.format(home=tmp_path))
    lora = peft.LoraConfig(r=4, target_modules=["q_proj"], task_type="CAUSAL_LM")
    peft.get_peft_model(models.load(base), lora).save_pretrained("tuned")
    card = tmp_path / "tuned/README.md"
    trainers_line = f"A fine-tuned version of [{base}](https://huggingface.co/{base})."
    card.write_text(f"{card.read_text()}\n{trainers_line}\nMy own words.\n")

    distquant("quantize", "tuned", "--recipe", "w8", "--out", "run")
    assert not leaks(tmp_path / "run")
    assert "My own words." in (tmp_path / "run/exports/hf-w8/SOURCE_README.md").read_text()


def test_a_merged_models_files_lose_their_paths_and_keep_hub_ids(tiny, tmp_path):
    model = shutil.copytree(tiny(), tmp_path / "model")
    (model / "README.md").write_text("---\nbase_model:\n- org/public\n- /home/secret/b\n---\n")
    settings = json.loads((model / "tokenizer_config.json").read_text())
    settings |= {"name_or_path": "/home/secret/b", "tokenizer_file": "/home/secret/tokenizer.json"}
    (model / "tokenizer_config.json").write_text(json.dumps(settings))

    distquant("quantize", model, "--recipe", "w8", "--out", tmp_path / "run")
    export = tmp_path / "run/exports/hf-w8"
    assert not leaks(tmp_path / "run") and "org/public" in (export / "SOURCE_README.md").read_text()
    assert AutoTokenizer.from_pretrained(export)("Some words") == models.tokenizer()("Some words")
