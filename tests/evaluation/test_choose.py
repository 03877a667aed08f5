"""`choose`: which candidates a GPU gets, what the search drops, and what is shipped."""

import json
import math
import shutil
from dataclasses import replace
from unittest.mock import patch

import gguf_models
import models
import pytest
import yaml
from helpers import distquant, refusal
from hypothesis import given
from hypothesis import strategies as st

from distquant.base.files import folder_bytes
from distquant.config.choosing import ChooseConfig
from distquant.config.gpus import compute_capability
from distquant.config.options import parse_options
from distquant.evaluation import chosen
from distquant.evaluation.choosing.search import Search
from distquant.store.decision import Candidate


@pytest.mark.parametrize(
    ("capability", "names"),
    [
        (75, ["T4", "Tesla T4", "RTX 2080 Ti", "turing"]),
        (80, ["a100-80gb", "NVIDIA A100-SXM4-40GB", "A800", "8.0"]),
        (86, ["A10G", "rtx3090", "RTX A6000", "rtx3080ti", "sm86"]),
        (89, ["L4", "l40s", "RTX 4090", "NVIDIA GeForce RTX 4070 SUPER", "RTX 4000 Ada", "4090"]),
        (90, ["H100", "NVIDIA H100 80GB HBM3", "h200_nvl", "GH200", "sm_90", "SM_90a"]),
        (100, ["B200", "GB200 NVL72", "Blackwell", "10.0"]),
        (120, ["RTX 5090", "NVIDIA RTX PRO 6000 Blackwell Server Edition", "sm_120"]),
    ],
)
def test_gpus_are_known_as_people_type_them(capability, names):
    assert [compute_capability(name) for name in names] == [capability] * len(names)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--gpu h100", "needs a limit"),
        ("--max-kl 0.1", "--gpu is missing"),
        ("--gpu MI300X --max-kl 0.1", "name an NVIDIA GPU"),
        ("--gpu RTX-6000 --max-kl 0.1", "name an NVIDIA GPU"),
        ("--gpu h100 --max-kl 0.1 --recipe w4", "give --among"),
        ("--gpu h100 --max-kl 0.1 --export npz", "choose one of hf, modelopt, gguf"),
        ("--gpu v100 --max-kl 0.1 --among w8", "vLLM needs NVIDIA Turing or newer"),
    ],
)
def test_mistakes_are_refused_and_leave_nothing(flags, message, tiny, tmp_path):
    assert message in refusal("choose", tiny(), "--out", tmp_path / "run", *flags.split())
    assert not (tmp_path / "run").exists()


def test_the_short_text_has_a_window_from_each_source():
    keys = {"model": "m", "out": "o", "gpu": "h100", "max_kl": "1"}
    plain = parse_options(ChooseConfig, keys, {})
    mixed = parse_options(ChooseConfig, keys, {"eval": {"data": ["a,weight=19", "b"]}})
    assert [config.short_texts[0].samples for config in (plain, mixed)] == [8, 20]


def searched(true_kls, gains, max_size=None, max_kl=None):
    """Search recipes of sizes 10, 20 and so on, and a mix between each two. Return the search, the
    true KL of each candidate, and the names that were scored in each round."""
    candidates = []
    kls = {}
    for number, (kl, gain) in enumerate(zip(true_kls, gains, strict=False), 1):
        name = f"r{number}"
        if number > 1:
            mix = Candidate(name=f"m{number}", settings={}, size_bytes=10 * number - 5)
            mix.between = [f"r{number - 1}", name]
            candidates.append(mix)
            kls[mix.name] = max(kl, math.sqrt(kl * kls[mix.between[0]]))
        recipe = Candidate(name=name, settings={}, size_bytes=10 * number)
        if recipe.size_bytes <= (max_size or math.inf):
            recipe.screened_kl = kl * gain
        candidates.append(recipe)
        kls[name] = kl

    search = Search(candidates, max_size, max_kl)
    rounds = []
    while search.next_round():
        to_score = search.next_round()
        rounds.append([candidate.name for candidate in to_score])
        for candidate in to_score:
            candidate.kl = kls[candidate.name]
    return search, kls, rounds


@given(
    st.lists(st.floats(1e-4, 10), min_size=1, max_size=8),
    st.lists(st.floats(0.5, 4.99), min_size=8, max_size=8),
    st.none() | st.integers(10, 90),
    st.none() | st.floats(1e-4, 10),
)
def test_the_search_finds_what_scoring_everything_finds(true_kls, gains, max_size, max_kl):
    search, kls, _ = searched(true_kls, gains, max_size, max_kl)
    fitting = [each.name for each in search.candidates if each.size_bytes <= (max_size or math.inf)]
    lowest_kl = min(kls[name] for name in fitting)
    if max_kl is None:
        assert search.winner().kl == lowest_kl
    elif lowest_kl > max_kl:
        assert search.winner() is None and search.nearest().kl == lowest_kl
    else:
        assert search.winner().name == next(name for name in fitting if kls[name] <= max_kl)


def test_one_round_settles_a_usual_ladder_and_each_drop_has_its_reason():
    search, _, rounds = searched([2, 0.33, 0.07, 0.018, 0.005, 0.002], [2] * 6, 55, 0.05)
    assert rounds == [["r3", "m4"]]
    outcomes = {candidate.name: search.outcome(candidate) for candidate in search.candidates}
    assert outcomes["r2"] == "dropped: even 1/5 of its screened KL is over --max-kl"
    assert outcomes["m3"] == "dropped: no better than r3, whose KL is over --max-kl"
    assert (outcomes["r3"], outcomes["m4"]) == ("over --max-kl", "chosen")
    assert (outcomes["r4"], outcomes["r6"]) == (
        "dropped: larger than the choice",
        "over --max-size",
    )


def test_a_gain_beyond_the_assumed_one_brings_back_what_was_dropped():
    search, _, rounds = searched([0.04, 0.005], [10, 10], max_kl=0.05)
    assert "r1" not in rounds[0] and search.winner().name == "r1"


@pytest.fixture(scope="module")
def model(tiny):
    return tiny(**models.TILED, num_hidden_layers=2)


@pytest.fixture(scope="module")
def options(text_file, tmp_path_factory):
    """The keys of a config with a small calibration and a small test text."""
    held_out = tmp_path_factory.mktemp("held-out") / "held-out.txt"
    held_out.write_text("\n".join(models.TEXTS[100:]))
    text = {"data": str(held_out), "samples": 4, "seq_len": 48}
    return {"data": str(text_file), "samples": 8, "seq_len": 64, "eval": text}


@pytest.fixture(scope="module")
def choose(model, options, tmp_path_factory):
    """A function that runs `choose`. With --json, its output has the printed `result`."""
    config = tmp_path_factory.mktemp("config") / "choose.yaml"
    config.write_text(yaml.safe_dump(options))

    def run(out, flags, status=0, before=(), model=model):
        arguments = (model, "--config", config, "--out", out, *flags.split())
        with patch("distquant.evaluation.report.charts.save", lambda *_: b""):
            output = distquant(*before, "choose", *arguments, status=status)
        if "--json" in flags:
            output.result = json.loads(output.out)
            output.named = {each["name"]: each for each in output.result["candidates"]}
        return output

    return run


@pytest.mark.parametrize(
    ("flags", "present", "absent"),
    [
        ("--gpu a100", {"int8", "w4", "nvfp4-weights"}, {"fp8", "w4a8", "nvfp4"}),
        ("--gpu h100", {"fp8", "fp8-block", "w4a8"}, {"nvfp4", "mxfp8"}),
        ("--gpu b200", {"fp8", "nvfp4", "mxfp8"}, {"w4a8", "int8", "int8-static"}),
        ("--gpu h100 --export modelopt", {"fp8", "nvfp4-weights"}, {"nvfp4"}),
    ],
)
def test_a_dry_run_lists_what_the_gpu_runs(flags, present, absent, choose, tmp_path):
    among = " ".join(f"--among {name}" for name in present | absent)
    named = choose(tmp_path / "run", f"{flags} {among} --max-size 1GB --dry-run --json").named
    assert {name for name in named if not named[name]["refusal"]} == present
    assert all("needs NVIDIA" in named[name]["refusal"] for name in absent)
    assert not (tmp_path / "run").exists()


LADDER = "--gpu h100 --among w2 --among w4 --among w5 --among w8"


@pytest.fixture(scope="module")
def grid(choose, model, options, tmp_path_factory):
    """Every candidate of `LADDER` by its name, smallest first, with its KL from a plain sweep."""
    folder = tmp_path_factory.mktemp("grid")
    named = choose(folder / "dry", f"{LADDER} --max-kl 1 --dry-run --json").named
    grids = [candidate["settings"] for candidate in named.values()]
    config = options | {"model": str(model), "export": "hf", "grid": grids}
    (folder / "sweep.yaml").write_text(yaml.safe_dump(config))
    with patch("distquant.evaluation.sweeps.write_report") as write_report:
        output = distquant("sweep", folder / "sweep.yaml", "--out", folder / "run")
    assert output.err.count("Rounding: 0/") == 1, "the recipes and the mixes share a pass"
    for candidate, trial in zip(named.values(), write_report.call_args.args[1], strict=True):
        candidate.update(kl=trial.figures.kl, trial=trial.name)
    return named


def mix_of(named, recipes):
    return next(each for name, each in named.items() if name.startswith(f"{recipes} at"))


@pytest.fixture(scope="module")
def choice(choose, grid, tmp_path_factory):
    """A finished `choose`, whose limit on KL the mix of `w4` and `w5` is the first to meet."""
    folder = tmp_path_factory.mktemp("choice") / "run"
    flags = f"{LADDER} --max-kl {1.2 * mix_of(grid, 'w4+w5')['kl']}"
    output = choose(folder, f"{flags} --json")
    output.folder = folder
    output.flags = flags
    return output


@pytest.fixture
def copied(choice, tmp_path):
    return shutil.copytree(choice.folder, tmp_path / "run")


@pytest.mark.slow
def test_it_ships_what_a_full_grid_finds_and_rounds_less(choice, grid):
    wanted = mix_of(grid, "w4+w5")
    assert next(each for each in grid.values() if each["kl"] <= choice.result["max_kl"]) is wanted
    assert choice.named[choice.result["chosen"]]["trial"] == wanted["trial"]
    assert choice.named["w2"]["outcome"].startswith("dropped: even 1/")
    assert choice.named["w8"]["outcome"] == "dropped: larger than the choice"
    assert choice.err.count("Calibrating: 0/") == 1
    assert len(list(choice.folder.glob("calibrations/*/results/*"))) < len(grid) - 2

    (export,) = choice.result["exports"]
    (folder,) = (choice.folder / "exports").iterdir()
    assert export["scores"]["export"] == folder.name
    assert export["scores"]["kl"] == pytest.approx(wanted["kl"], rel=0.01)
    assert export["size_bytes"] == folder_bytes(folder) <= wanted["size_bytes"]
    distquant("verify", choice.folder)


@pytest.mark.slow
def test_its_folder_is_a_sweep_in_which_nothing_is_done_twice(choice, choose, copied, tmp_path):
    again = choose(copied, choice.flags)
    assert ": 0/" not in again.err and "Kept " in again.out
    assert f"is {choice.result['chosen']}, with" in again.out and "runs in vLLM." in again.out

    distquant("report", copied, "--out", tmp_path / "report")
    assert "The choice for h100" in (tmp_path / "report/report.html").read_text()
    distquant("export", copied, "--trial", choice.named[choice.result["chosen"]]["trial"])


@pytest.mark.slow
def test_with_only_a_size_it_fills_that_size(choose, grid, copied):
    limit = grid["w5"]["size_bytes"] - 3000
    output = choose(copied, f"{LADDER} --max-size {limit} --json")
    assert output.result["chosen"] == "w4+w5 at the limit"
    assert output.named["w5"]["outcome"] == "over --max-size"
    (export,) = output.result["exports"]
    assert grid["w4"]["size_bytes"] < export["size_bytes"] <= limit
    assert export["scores"]["kl"] < grid["w4"]["kl"]


@pytest.mark.slow
def test_if_nothing_fits_it_shows_the_nearest(choose, grid, copied, tmp_path):
    exports = sorted((copied / "exports").iterdir())
    flags = f"{LADDER} --max-size {grid['w4']['size_bytes']} --max-kl 1e-9 --json"
    output = choose(copied, flags, status=3)
    assert (output.result["chosen"], output.result["nearest"]) == (None, "w4")
    assert output.named["w4"]["kl"] == grid["w4"]["kl"] and "The nearest is w4" in output.err
    assert sorted((copied / "exports").iterdir()) == exports


@pytest.mark.slow
def test_a_texts_own_limits_hold_too(choice, choose, options, copied):
    text = options["eval"]["data"]
    second = f"--eval text={text},samples=3,max_p99_kl="
    passing = choose(copied, f"{choice.flags} {second}9 --json")
    assert passing.result["chosen"] == choice.result["chosen"]
    scores = passing.result["exports"][0]["scores"]["texts"]
    assert [each["passed"] for each in scores] == [True, True]

    stricter = choose(copied, f"{choice.flags} {second}{0.99 * scores[1]['kl_p99']} --json")
    assert stricter.result["chosen"] == "w5"
    assert "over --max-p99-kl" in stricter.named[choice.result["chosen"]]["outcome"]


def test_a_size_that_nothing_meets_takes_no_work(choose, tmp_path):
    flags = f"{LADDER} --max-size 1kB"
    assert "The nearest is w2" in choose(tmp_path / "run", flags, status=3).err
    assert "over --max-size" in choose(tmp_path / "run", f"{flags} --dry-run", status=2).out
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_the_gate_goes_by_the_files(choice, choose, copied, monkeypatch):
    score_files = chosen.score_files

    def spoiling_the_mix(*arguments):
        (trial,) = score_files(*arguments)
        return [replace(trial, figures=replace(trial.figures, kl=9)) if trial.plan.mix else trial]

    monkeypatch.setattr(chosen, "score_files", spoiling_the_mix)
    output = choose(copied, f"{choice.flags} --json")
    assert output.result["chosen"] == "w5"
    assert "failed the gate" in output.named[choice.result["chosen"]]["outcome"]


@pytest.mark.slow
def test_gguf_chooses_among_its_recipes_and_its_own_mix(choose, tmp_path):
    narrow = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    llama = gguf_models.save_case("llama", tmp_path / "model", **narrow)
    flags = "--export gguf --rounding nearest --among q3_k_m --among q8_0 --json"
    sizes = choose(tmp_path / "run", f"{flags} --max-size 1GB --dry-run", model=llama).named
    limit = sizes["q8_0"]["size_bytes"] - 1
    output = choose(tmp_path / "run", f"{flags} --max-size {limit}", model=llama)
    assert output.result["chosen"] == "mix at the limit"
    assert output.named["mix at the limit"]["kl"] < output.named["q3_k_m"]["screened_kl"]
    assert output.result["exports"][0]["size_bytes"] <= limit
    assert list((tmp_path / "run").glob("exports/*/*.gguf"))


def test_prepare_keeps_both_texts_and_submit_checks_the_limits(choose, tmp_path):
    flags = "--gpu h100 --among w4 --among w8"
    choose(tmp_path / "run", f"{flags} --max-kl 1", before=["prepare"])
    assert len(list(tmp_path.glob("run/texts/*"))) == 2
    assert list(tmp_path.glob("run/calibrations/*/calibration/tokens.safetensors"))

    submit = ["submit", "slurm", "--print", "--cpus-per-task", 2, "--mem", "4G", "--"]
    assert " choose " in choose(tmp_path / "run", f"{flags} --max-kl 1", before=submit).out
    refused = choose(tmp_path / "run", f"{flags} --max-size 1kB", status=2, before=submit)
    assert "Raise --max-size" in refused.err
