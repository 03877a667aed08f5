"""The command line parses flags and config files, and prints plain progress."""

import re
import subprocess
import sys

import pytest
from helpers import ROOT, distquant, refusal

from distquant.base import progress
from distquant.config.arguments import COMMANDS, parse_command
from distquant.errors import UserError

SHIPPED_CONFIGS = sorted((ROOT / "configs").glob("*.yaml"))
CLEAN = "model: m\nout: o\nrecipe: int8\nseq_len: 64\ndata_config: 3.10\nexport: [hf, 'hf:w8']\n"


def parse_with_config(tmp_path, content, *flags):
    path = tmp_path / "job.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return parse_command(["quantize", "--config", str(path), *flags])[1]


def test_flags_win_over_the_file(tmp_path):
    config = parse_with_config(tmp_path, CLEAN, "other", "--recipe", "fp8")
    assert (config.model, config.recipe, config.seq_len) == ("other", "fp8", 64)
    assert (config.data_config, config.export) == ("3.10", ("hf", "hf:w8"))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        "# My job\n\n---\n" + CLEAN + "\n\nsplit:\n",
        CLEAN.replace("seq_len", "Seq-Len").replace("int8", "INT8").replace("64", "' 64 '"),
    ],
)
def test_a_config_as_people_save_it(content, tmp_path):
    assert parse_with_config(tmp_path, content) == parse_with_config(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        ("sample: 3", "line 7: unknown key `sample`. Did you mean `samples`?"),
        ("RECIPE: fp8", "set twice"),
        ("alpha: 0,5", "from 0 to 1"),
        ("alpha: 1.5", "from 0 to 1"),
        ("samples: 0", "whole number from 1"),
        ("samples: [1, 2]", "one value"),
        ("dtype: int8", "choose one of auto"),
        ("workers: {count: 2}", "nested"),
        ("version: 2", "Upgrade"),
        ("\tsamples: 1", "Indent with spaces"),
        ("```", "Markdown code fence"),
        ("samples:\u00a01\nseed: 0", "no-break space"),
        ("data: [[[[[[a]]]]]]", "nested over 6 deep"),
        ("samples: " + "[" * 5000, "not valid YAML"),
        ("#" * 200_000, "over 100,000 bytes"),
    ],
    ids=lambda text: text[:20],
)
def test_a_wrong_config_names_the_cause(extra, words, tmp_path):
    with pytest.raises(UserError, match=re.escape(words)):
        parse_with_config(tmp_path, CLEAN + extra)


def test_mistakes_exit_with_2():
    assert "--out is missing" in refusal("quantize", "model")
    assert "choose one of hf" in refusal("quantize", "m", "--out", "o", "--export", "onnx")
    assert "Can't read the config" in refusal("quantize", "--config", "absent.yaml")


@pytest.mark.parametrize("path", SHIPPED_CONFIGS, ids=lambda path: path.name)
def test_shipped_configs_are_valid(path):
    command = "sweep" if "grid:" in path.read_text() else "quantize"
    assert parse_command([command, "--config", str(path)])[1].out.startswith("runs/")


def test_help_imports_nothing_heavy():
    commands = [*COMMANDS, "", "submit slurm", "compat"]
    program = f"""
import contextlib, sys
from distquant.cli import main

for command in {commands}:
    with contextlib.suppress(SystemExit):
        main([*command.split(), "--help"])
assert not {{"torch", "transformers", "ray", "datasets", "numpy"}} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "--kv-cache" in done.stdout


def test_a_log_gets_plain_lines_with_the_time_left(tiny, data, tmp_path, monkeypatch):
    monkeypatch.setattr(progress, "LOG_EVERY_SECONDS", 0)
    output = distquant("quantize", tiny("falcon-7b"), "--out", tmp_path, "--recipe", "int8", *data)
    assert re.search(r"^Calibrating: 2/5, \d:\d\d:\d\d left$", output.err, re.MULTILINE)
    assert "\r" not in output.err
    assert "\x1b" not in output.err
    assert "Not smoothed: mlp_out (nothing to fold a scale into)" in output.out


def test_a_long_seq_len_is_lowered_to_the_models(tiny, data, tmp_path):
    output = distquant("quantize", tiny(), "--out", tmp_path, *data, "--seq-len", 4096)
    assert "256 positions" in output.err


@pytest.mark.slow
def test_one_worker_needs_no_ray_datasets_or_pydantic(tiny, text_file, tmp_path):
    program = """
import sys

sys.modules.update(ray=None, datasets=None, pydantic=None)
import distquant

model, out, file = sys.argv[1:]
distquant.quantize(model, out=out, recipe="int8", data=[file, {"data": ["Some words."]}])
"""
    subprocess.run([sys.executable, "-c", program, tiny(), tmp_path, text_file], check=True)
    assert (tmp_path / "exports/hf-int8/model.safetensors").exists()
