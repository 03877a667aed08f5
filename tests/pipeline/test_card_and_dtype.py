"""An hf export's model card, `export --dtype`, and the page that walks through both."""

import json
import re
import shlex
import shutil

import models
import pytest
import torch
from helpers import ROOT, digests, distquant
from hub_standin import model_repository, point_at, serve
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from safetensors.torch import load_file

THEIR_CARD = "---\nlicense: apache-2.0\nlicense_link: ./LICENSE\n---\n# Ours\n"


def test_the_card_has_the_hubs_metadata_and_its_command_gives_the_same_bytes(
    tiny, data, text_file, tmp_path, monkeypatch
):
    repository = model_repository(tiny()) | {"README.md": THEIR_CARD.encode()}
    flags = ("--recipe", "nvfp4", "--layers", "self_attn=fp8", "--keep-float", "1.mlp.down_proj")
    monkeypatch.setenv("HF_TOKEN", token := "hf_" + "made0up" * 5)
    with serve({"org/base": repository}) as hub:
        point_at(hub.url, monkeypatch, tmp_path)
        distquant("quantize", "org/base", "--out", tmp_path / "a", *data, *flags)
        distquant("eval", tmp_path / "a", *data[:2], "--samples", 2, "--seq-len", 32)
        card = ModelCard.load((export := tmp_path / "a/exports/hf-nvfp4+fp8") / "README.md")
        line = re.search("^distquant quantize .*", card.text, re.MULTILINE)[0]
        places = {"RUN": tmp_path / "b", "DATA": text_file}
        distquant(*(places.get(word, word) for word in shlex.split(line)[1:]))
    assert digests(tmp_path / "b/exports") == digests(tmp_path / "a/exports")
    stated = card.data.to_dict()
    assert (stated["base_model"], stated["base_model_relation"]) == ("org/base", "quantized")
    assert stated["license"] == "apache-2.0" and "license_link" not in stated
    assert (export / "SOURCE_README.md").read_text() == THEIR_CARD
    for words in ("down in block 1", "12 samples", "vllm serve THIS_MODEL", "lm_eval", "| KL |"):
        assert words in card.text
    assert not [word for word in ("/tmp", text_file.name, token, hub.url) if word in card.content]


def test_users_text_stays_text(tiny, tmp_path):
    column = "a`\n```\n<script>x</script> [b](http://c) ## Scores"
    rows = "".join(json.dumps({column: text}) + "\n" for text in models.TEXTS[:12])
    (tmp_path / "rows.jsonl").write_text(rows)
    flags = ("--data", tmp_path / "rows.jsonl", "--column", column, "--samples", 12)
    distquant("quantize", tiny(), "--out", tmp_path / "run", *flags)
    card = ModelCard.load(tmp_path / "run/exports/hf-fp8/README.md")
    page = MarkdownIt().render(card.text)
    assert "&lt;script&gt;" in page and "<script" not in page and "<a " not in page
    assert "base_model" not in card.data.to_dict() and str(tiny()) not in card.content


def test_an_edited_card_passes_verify_and_keeps_the_edits_but_no_old_score(tiny, data, tmp_path):
    distquant(*(command := ("quantize", tiny(), "--out", tmp_path, *data)))
    card = tmp_path / "exports/hf-fp8/README.md"
    mine = card.read_text().replace("## Using it", "Our thanks.\n\n## Using it")
    card.write_text(
        mine.replace("---\n", "---\nbase_model: acme/base\n", 1), "utf-8-sig", None, "\r\n"
    )
    assert "values equal" in distquant("verify", tmp_path).out
    distquant("eval", tmp_path, *data[:2], "--samples", 2, "--seq-len", 32)
    assert "| KL |" in card.read_text()
    assert "Wrote" in distquant(*command, "--kv-cache", "fp8", "--overwrite").out
    new = ModelCard.load(card)
    assert new.data.base_model == "acme/base" and "Our thanks." in new.text
    assert "fp8 KV cache" in new.text and "| KL |" not in new.text


@pytest.mark.parametrize("name", ["llama", "gemma2", "mixtral"])
def test_floats_ship_in_bfloat16_with_exact_folds(name, tiny, data, tmp_path):
    flags = ("--recipe", "float", "--smooth", "norms", "--alpha", 0.5)
    distquant("quantize", tiny(name), "--out", tmp_path, *data, *flags)
    assert "Calibrating" not in distquant("export", tmp_path, "--dtype", "bfloat16").err
    export = tmp_path / "exports/hf-float-bfloat16"
    before, after = (load_file(folder / "model.safetensors") for folder in (tiny(name), export))
    assert {tensor.dtype for tensor in after.values()} == {torch.bfloat16}
    assert json.loads((export / "config.json").read_text())["dtype"] == "bfloat16"
    # The weights make up for the norm as it is stored, so each is rounded only once.
    norm, weight = (f"model.layers.1.{n}.weight" for n in ("input_layernorm", "self_attn.q_proj"))
    offset = float(name == "gemma2")
    scales = (offset + before[norm]) / (offset + after[norm].float())
    assert scales.max() > 2 * scales.min()
    assert torch.equal(after[weight], (before[weight] * scales).bfloat16())
    assert distquant("verify", tmp_path).out.count("values equal") == 2


@pytest.mark.slow
def test_the_page_from_a_fine_tune_to_a_gated_export(tiny, text_file, tmp_path, monkeypatch):
    import peft

    monkeypatch.chdir(tmp_path)
    base = tiny(**models.TILED)
    peft.get_peft_model(
        models.load(base), peft.LoraConfig(init_lora_weights=False)
    ).save_pretrained("my-lora")
    for name in ("train.jsonl", "held-out.jsonl"):
        shutil.copyfile(text_file, name)
    distquant("quantize", "my-lora", "--out", "old", "--recipe", "w4", "--smooth", "none")
    shutil.move("old/exports/hf-w4", "served-today")
    page = (ROOT / "docs/shipping.md").read_text()
    config = re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1]
    (tmp_path / "ship.yaml").write_text(config.replace("samples: 512", "samples: 8"))
    lines = (
        "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL)).replace("\\\n", "").splitlines()
    )
    commands = [
        shlex.split(line, comments=True)[1:] for line in lines if line.startswith("distquant")
    ]
    assert len(commands) >= 4
    for words in commands:
        distquant(*words)
    (card,) = tmp_path.glob("runs/*/exports/*-bfloat16/README.md")
    assert "| KL |" in card.read_text() and "LoRA" in card.read_text()
    page = next(tmp_path.glob("runs/*/report.html")).read_text()
    for words in (
        "my-lora, fingerprint",
        "train.jsonl",
        "held-out.jsonl",
        "transformers 5",
        "distquant quantize",
    ):
        assert words in page
