"""What a released commit's user docs show still works."""

import argparse
import importlib.util
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import ROOT, SMOL, distquant

import distquant as api
from distquant.cli.compat.nvidia import nvidia_flags
from distquant.config.arguments import COMMANDS, parse_command
from distquant.model.families import FAMILIES
from distquant.quant.plan import RECIPES

FOR_CONTRIBUTORS = ("architecture.md", "contributing.md", "support.md")


def manual():
    """Return the release's user docs as one text, with continued shell lines joined."""
    pages = sorted(Path("manual").rglob("*.md"))
    texts = [page.read_text() for page in pages if page.name not in FOR_CONTRIBUTORS]
    return "\n".join(texts).replace("\\\n", " ")


def blocks(language, text):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def commands(text):
    """Return the arguments of each `distquant` command in the text's shell blocks."""
    lines = "".join(blocks("sh", text)).splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("distquant ")]


def shrunk(text):
    """Put the tiny model and a local text in the place of what the hub holds."""
    for large, small in {SMOL: "llama", "wikitext": "other.txt", "--tp 3": "--tp 2"}.items():
        text = text.replace(large, small)
    return text.replace("tp=3", "tp=2")


@pytest.fixture
def small_configs(release):
    Path("manual/configs").rename("configs")
    sweep = Path("configs/sweep.yaml")
    sweep.write_text(shrunk(sweep.read_text()) + "  seq_len: 16\ndata: text.txt\n")


def test_its_commands_and_configs_parse(release, monkeypatch):
    text = manual()
    monkeypatch.chdir("manual")
    plain = []
    for words in commands(text):
        if "--" in words:  # Of a `submit` command, take the command that it submits.
            words = words[words.index("--") + 1 :]
        plain.append(words)
    for number, config in enumerate(blocks("yaml", text)):
        Path(f"configs/{number}.yaml").write_text(config)
    for name, config in re.findall(r"Save this as `(.*?)`:\s*```yaml\n(.*?)```", text, re.DOTALL):
        Path(name).write_text(config)
    for path in Path("configs").iterdir():
        command = ["sweep"] if "grid:" in path.read_text() else ["quantize", "MODEL"]
        plain.append([*command, "--config", str(path), "--out", "run"])
    assert len([parse_command(words) for words in plain if words[0] in COMMANDS]) > 25


@pytest.mark.slow
def test_its_flags_and_modules_exist(release, capsys):
    text = manual()
    wrapped = ["submit slurm", "submit ray"]
    wrapped += [f"compat {script}" for script in ("nvidia", "amd", "meta", "tenstorrent")]
    helps = ""
    for command in (*COMMANDS, *wrapped):
        run = [sys.executable, "-m", "distquant", *command.split(), "--help"]
        helps += subprocess.check_output(run, text=True)
    tables = "\n".join(line.split("|")[1] for line in text.splitlines() if line.startswith("| `--"))
    flags = set(re.findall(r"--[a-z][\w-]+", tables))
    assert len(flags) > 40
    nvidias = argparse.ArgumentParser()
    nvidia_flags(nvidias.add_argument)
    for flag in flags - set(re.findall(r"--[\w-]+", helps)):  # Flags that do nothing have no help.
        nvidias.parse_args([flag, "1"])
    scripts = "".join(path.read_text() for path in Path("manual/slurm").iterdir())
    modules = set(re.findall(r"-m (distquant[\w.]*)", text + scripts))
    assert "distquant.cluster.slurm_launcher" in modules
    assert all(map(importlib.util.find_spec, modules))
    assert all((ROOT / path).exists() for path in re.findall(r"`(distquant/\S+\.py)`", text))


@pytest.mark.slow
def test_its_quick_start_runs(small_configs):
    extra_flags = {
        "quantize": ("--data", "text.txt", "--workers", 1),
        "eval": ("--data", "other.txt", "--seq-len", 16),
    }
    readme = Path("manual/README.md").read_text()
    small = next(block for block in blocks("sh", readme) if f"quantize {SMOL}" in block)
    for words in commands(shrunk(f"```sh\n{small}```"))[:4]:
        distquant(*words, *extra_flags.get(words[0], ()))
    assert distquant("verify", "runs/smol").out.count("whose values equal") == 2
    assert Path("runs/sweep/report.html").exists()


@pytest.mark.slow
def test_its_python_runs(small_configs, monkeypatch):
    for table, name in ((RECIPES, "int8-roomy"), (RECIPES, "w4a8"), (FAMILIES, "smollm3")):
        monkeypatch.setitem(table, name, table.get(name))  # This undoes the registration later.
    names = {}
    for block in blocks("python", shrunk(Path("manual/docs/python.md").read_text())):
        exec(block, names)
    assert isinstance(names["output"], api.Output) and names["scores"].kl > 0
    assert len(names["rows"]) == 12
    assert api.export("vision", to="hf:int8-roomy").exports[0].name == "hf-int8-roomy"
    exec(*blocks("python", Path("manual/docs/targets/npz.md").read_text()), names)
    model = names["load_export"](Path("dense/exports/npz-int8-npu-pth"))
    assert model(torch.arange(8)[None]).logits.isfinite().all()


def test_a_family_takes_the_fields_that_it_shows(release, monkeypatch):
    monkeypatch.setitem(FAMILIES, "llama", FAMILIES["llama"])
    api.register_family(
        "llama",
        like="gemma2",
        outer={"embedding": "model.embed_tokens", "final_norm": "model.norm", "head": "lm_head"},
        blocks="model.layers",
        attention="self_attn",
        linears={f"self_attn.{role}_proj": (role,) for role in "qkvo"}
        | {f"mlp.{role}_proj": (role,) for role in ("gate", "up", "down")},
        norms={"attn_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"},
        sites=(
            api.Site("attn_in", ("q", "k", "v"), None, None),
            api.Site(name="attn_out", consumers=("o",), norm=None, producer="v"),
            api.Site("mlp_in", ("gate", "up")),
            api.Site("mlp_out", ("down",), producer="up"),
        ),
    )
    output = api.quantize("llama", out="run", recipe="int8", alpha=0.5, data="text.txt")
    assert "Smoothed 6 sites" in output.summary
