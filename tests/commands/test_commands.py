"""The command line and the API agree, and a command does nothing that it wasn't asked for."""

import json
import shlex
from pathlib import Path

import pytest
from helpers import distquant, refusal

import distquant as api
from distquant.config.arguments import as_arguments, parse_command
from distquant.submission.checks import checked_forecasts


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_an_impossible_dry_run_fails_both_ways(tiny):
    printed = distquant("quantize", tiny(), "--out", "r", "--recipe", "w4", "--dry-run", status=2)
    with pytest.raises(api.UserError) as raised:
        api.quantize(tiny(), out="r", recipe="w4", dry_run=True)
    assert "impossible" in printed.out and str(raised.value) in printed.err


def test_a_sweep_with_no_score_fails_both_ways(tiny, text_file):
    text = {"data": str(text_file), "samples": 2, "seq_len": 32}
    config = {"model": str(tiny()), **text, "grid": {"recipe": ["w4"]}, "eval": text}
    Path("sweep.yaml").write_text(json.dumps(config))
    assert "Every trial failed" in distquant("sweep", "sweep.yaml", "--out", "a", status=2).err
    with pytest.raises(api.UserError, match="Every trial failed"):
        api.sweep(config, out="b")


def test_a_sweeps_help_lists_only_what_it_takes(capsys):
    with pytest.raises(SystemExit):
        parse_command(["sweep", "--help"])
    listed = capsys.readouterr().out
    assert "--part" in listed and "--max-kl" not in listed and "--json" not in listed
    for flags in (["--max-kl", "0.1"], ["--json"]):
        assert "has no gate" in refusal("sweep", "--model", "m", "--out", "o", *flags)


@pytest.mark.parametrize(
    "section",
    [
        "{}",
        "{data: held out.jsonl, samples: 8, pack: true, seed: 0}",
        "{data: [{data: a.txt, weight: 3}, wikitext], column: -x=1}",
    ],
)
def test_a_spelt_command_is_the_same_job(section):
    Path("job.yaml").write_text(f"eval: {section}\nmax_kl: 0.00000025\ncheckpoint_every: 100\n")
    _, config = parse_command(["quantize", "m", "--out", "o", "--config", "job.yaml"])
    _, parsed_again = parse_command(["quantize", *as_arguments(config)])
    assert parsed_again == config


def test_the_submit_line_keeps_the_gates_text(tiny, data, text_file):
    Path("job.yaml").write_text(f"eval: {{data: {text_file}, samples: 8}}\nmax_kl: 0.02\n")
    job = ("quantize", tiny(), "--out", "r", *data, "--config", "job.yaml")
    printed = distquant(*job, "--dry-run").out
    words = shlex.split(printed[printed.index("distquant submit") :], comments=True)
    wrapped_command = words[words.index("--") + 1 :]
    pasted = parse_command(wrapped_command)
    assert pasted == parse_command(list(map(str, job)))


def test_an_eval_flag_wins_over_that_key_alone():
    Path("job.yaml").write_text("eval: {data: a.txt, samples: 8}")
    job = ["quantize", "m", "--out", "o", "--config", "job.yaml"]
    _, config = parse_command([*job, "--eval", "Seq-Len=64", "--eval", "samples=2"])
    assert (config.eval.data, config.eval.samples, config.eval.seq_len) == ("a.txt", 2, 64)
    assert "give KEY=VALUE" in refusal(*job, "--eval", "a.txt")


@pytest.mark.parametrize("key", ["max_kl", "max_size", "eval", "data", "revision"])
def test_a_blank_key_drops_no_check(key):
    without_config = ["quantize", "m", "--out", "o"]
    job = [*without_config, "--config", "job.yaml"]
    Path("job.yaml").write_text(f"recipe: fp8\n{key}:  # filled in by a script\n")
    assert f"line 2: `{key}` has no value" in refusal(*job)
    Path("job.yaml").write_text(f"{key}: null\n")  # A run's own config has such keys.
    assert parse_command(job) == parse_command(without_config)


def test_a_tilde_that_names_no_user_is_part_of_the_name(tiny):
    distquant("quantize", tiny(), "--recipe", "w8", "--out", "~runs/a")
    assert Path("~runs/a/run.json").is_file()


def test_a_name_sends_the_terminal_no_escape():
    message = refusal("verify", "run\x1b[2J")
    assert "\x1b" not in message and r"run\x1b[2J" in message


def test_no_command_runs_the_plugin_that_a_run_names(tiny, text_file):
    Path("plugin.py").write_text("open('ran', 'w').close()")
    distquant("quantize", tiny(), "--recipe", "w8", "--out", "theirs", "--plugin", "plugin.py")
    Path("ran").unlink()
    distquant("eval", "theirs", "--data", text_file, "--samples", 1, "--seq-len", 32)
    for command in ("report", "verify", "inspect", "export"):
        distquant(command, "theirs")
    _, submitted = parse_command(["export", "theirs"])
    assert checked_forecasts(submitted, gpus=0)
    assert not Path("ran").exists()
