"""An hf export's model card, and `export --dtype`."""

import json
import re
import shlex
import shutil

import models
import pytest
import torch
from helpers import digests, distquant
from hub_standin import model_repository, point_at, serve
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from rich.filesize import decimal
from safetensors.torch import load_file

from distquant.pipeline.card_marks import with_part

THEIR_CARD = "---\nlicense: apache-2.0\nlicense_link: ./LICENSE\n---\n# Ours\n\nIt writes poems.\n"


def test_the_card_has_the_hubs_metadata_and_its_command_gives_the_same_bytes(
    tiny, data, text_file, tmp_path, monkeypatch
):
    repository = model_repository(tiny()) | {"README.md": THEIR_CARD.encode()}
    flags = ("--recipe", "nvfp4", "--layers", "self_attn=fp8", "--keep-float", "1.mlp.down_proj")
    token = "hf_" + "made0up" * 5
    monkeypatch.setenv("HF_TOKEN", token)
    export = tmp_path / "a/exports/hf-nvfp4+fp8"
    with serve({"org/base": repository}) as hub:
        point_at(hub.url, monkeypatch, tmp_path)
        distquant("quantize", "org/base", "--out", tmp_path / "a", *data, *flags)
        distquant("eval", tmp_path / "a", *data[:2], "--samples", 2, "--seq-len", 32)
        card = ModelCard.load(export / "README.md")
        line = re.search("^distquant quantize .*", card.text, re.MULTILINE)[0]
        places = {"RUN": tmp_path / "b", "DATA": text_file}
        distquant(*(places.get(word, word) for word in shlex.split(line)[1:]))
    assert digests(tmp_path / "b/exports") == digests(tmp_path / "a/exports")
    stated = card.data.to_dict()
    assert (stated["base_model"], stated["base_model_relation"]) == ("org/base", "quantized")
    assert stated["license"] == "apache-2.0" and "license_link" not in stated
    assert {"quantized", "nvfp4", "fp8", "compressed-tensors", "vllm"} <= set(stated["tags"])
    assert "# `org/base` in NVFP4, with 12 layers in FP8" in card.text.splitlines()
    assert (export / "SOURCE_README.md").read_text() == THEIR_CARD
    assert "(SOURCE_README.md)" in card.text
    for words in ("down in block 1", "12 samples", "vllm serve THIS_MODEL", "lm_eval", "| KL |"):
        assert words in card.text
    assert not [word for word in ("/tmp", text_file.name, token, hub.url) if word in card.content]


@pytest.fixture(scope="module")
def mixed_export(tiny, tmp_path_factory):
    """Export a bfloat16 model from a float32 run, so that its size on disk is not the run's."""
    folder = tmp_path_factory.mktemp("mixed")
    model = shutil.copytree(tiny(), folder / "model")
    models.load(model).bfloat16().save_pretrained(model)
    flags = ("--recipe", "w4", "--group-size", 32, "--layers", "self_attn=w8", "--smooth", "none")
    flags += ("--rounding", "nearest")
    distquant("quantize", model, "--out", folder / "run", "--dtype", "float32", *flags)
    return model, folder / "run/exports/hf-w4+w8"


def test_the_card_tells_a_visitor_the_scheme_the_sizes_and_where_it_runs(mixed_export):
    model, export = mixed_export
    card = ModelCard.load(export / "README.md")
    lines = card.text.splitlines()

    thousands = round(models.load(model).num_parameters() / 1000)
    assert f"# `llama` ({thousands}K) in W4A16, group size 32, with 12 layers in W8A16" in lines
    assert {"w4a16", "int4", "w8a16", "int8"} <= set(card.data.tags)
    assert "INT4 weights with a scale per group of 32, and float activations" in card.text

    before = decimal((model / "model.safetensors").stat().st_size)
    after = decimal((export / "model.safetensors").stat().st_size)
    assert f"- **Size:** {after} of weights, from the source's {before}" in lines

    servers = dict(re.findall(r"(?m)^- \*\*(\S+):\*\* (.*)", card.text.partition("## Where")[2]))
    assert servers.keys() == {"transformers", "vLLM", "SGLang"}
    assert "SM 75" in servers["vLLM"] and "not run" not in servers["vLLM"]
    assert "SM 80" in servers["SGLang"] and "read, not run" in servers["SGLang"]
    assert "tensorrt-llm" not in card.data.tags


def test_a_summary_whose_marks_were_deleted_is_still_replaced(mixed_export):
    _, export = mixed_export
    lines = (export / "README.md").read_text().splitlines(keepends=True)
    unmarked = "".join(line for line in lines if not line.startswith("<!--"))
    card = ModelCard(with_part(unmarked, "summary", "New."))
    summary = card.text.partition("## Scores")[0]
    assert re.sub("<!--.*-->", "", summary).split() == ["New."]


def test_the_card_links_to_an_adapters_card_only_once_it_is_filled_in(tiny, tmp_path):
    import peft

    adapter = tmp_path / "adapter"
    peft.get_peft_model(models.load(tiny()), peft.LoraConfig()).save_pretrained(adapter)
    template = (adapter / "README.md").read_text()
    filled_in = template.replace("by:** [More Information Needed]", "by:** Acme", 1)
    for name, text in (("blank", template), ("filled", filled_in)):
        (adapter / "README.md").write_text(text)
        distquant("quantize", adapter, "--out", tmp_path / name, "--recipe", "w8")
        card = (tmp_path / name / "exports/hf-w8/README.md").read_text()
        assert "+ LoRA in W8A16\n" in card
        assert ("SOURCE_README.md" in card) == (name == "filled")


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
    command = ("quantize", tiny(), "--out", tmp_path, *data)
    distquant(*command)
    card = tmp_path / "exports/hf-fp8/README.md"
    mine = card.read_text().replace("## Using it", "Our thanks.\n\n## Using it")
    mine = mine.replace("---\n", "---\nbase_model: acme/base\n", 1)
    card.write_text(mine, encoding="utf-8-sig", newline="\r\n")  # Windows' editors save it so.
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
    before = load_file(tiny(name) / "model.safetensors")
    after = load_file(export / "model.safetensors")
    assert {tensor.dtype for tensor in after.values()} == {torch.bfloat16}
    assert json.loads((export / "config.json").read_text())["dtype"] == "bfloat16"
    # The weights make up for the norm as it is stored, so each is rounded only once.
    norm = "model.layers.1.input_layernorm.weight"
    weight = "model.layers.1.self_attn.q_proj.weight"
    offset = 1.0 if name == "gemma2" else 0.0  # Gemma's norms multiply by 1 + weight.
    scales = (offset + before[norm]) / (offset + after[norm].float())
    assert scales.max() > 2 * scales.min()
    assert torch.equal(after[weight], (before[weight] * scales).bfloat16())
    assert distquant("verify", tmp_path).out.count("values equal") == 2
