"""A report's ranking, page, charts and files. Most tests use made-up trials, to be quick."""

import csv
import json
import math
import random
import re
import shutil
import subprocess
from dataclasses import dataclass, field, replace
from html.parser import HTMLParser
from urllib.parse import unquote
from xml.etree import ElementTree

import models
import numpy as np
import pytest
import yaml
from helpers import digests, distquant
from markdown_it import MarkdownIt

from distquant.base.figures import figure as printed
from distquant.errors import UserError
from distquant.evaluation.replicates import difference, rank_trials, verdict
from distquant.evaluation.report import charts, write_report
from distquant.evaluation.report.tables import terminal_table
from distquant.quant.diagnosis import SiteDiagnosis
from distquant.quant.figures import WindowScore, average_windows
from distquant.quant.plan import RECIPES, Plan
from distquant.store.decision import Candidate, Decision
from distquant.store.trials import Trial, make_comparable

SITES = ("attn_in", "attn_out", "mlp_in", "mlp_out")


@dataclass
class Node:
    """An HTML element, as an independent parser reads it."""

    tag: str
    attributes: dict
    children: list = field(default_factory=list)

    @property
    def text(self):
        return "".join(c if isinstance(c, str) else c.text for c in self.children)

    def all(self, tag=None, kind=None):
        """Return all elements below this one that have this tag and this class."""
        matches = []
        for child in self.children:
            if isinstance(child, str):
                continue
            classes = child.attributes.get("class", "").split()
            if tag in (None, child.tag) and kind in (None, *classes):
                matches.append(child)
            matches += child.all(tag, kind)
        return matches


class Parser(HTMLParser):
    def __init__(self):
        super().__init__()
        self.open = [Node("page", {})]

    def handle_starttag(self, tag, attrs):
        node = Node(tag, dict(attrs))
        self.open[-1].children.append(node)
        if tag not in ("meta", "img"):
            self.open.append(node)

    def handle_endtag(self, tag):
        assert self.open.pop().tag == tag

    def handle_data(self, data):
        self.open[-1].children.append(data)


def read_page(folder):
    """Parse a report, and check that it is whole and offline, and that its links lead somewhere."""
    parser = Parser()
    parser.feed((folder / "report.html").read_text(encoding="utf-8"))
    (page,) = parser.open
    nodes = page.all()
    ids = {node.attributes.get("id") for node in nodes}
    for node in nodes:
        assert node.tag not in ("script", "link", "iframe", "svg", "object")
        assert not any(name.startswith("on") for name in node.attributes)
        assert node.attributes.get("src", "data:").startswith("data:")
        if "href" in node.attributes:
            href = node.attributes["href"]
            assert href[0] == "#" and unquote(href[1:]) in ids
        if node.tag == "style":
            assert not re.search(r"url\(|@import", node.text)
    return page


def rows(parent):
    """Return the rows of the first table, each as a dict by the columns' headings."""
    heads, *body = parent.all("table")[0].all("tr")
    names = [head.text for head in heads.all("th")]
    return [dict(zip(names, (c.text for c in line.all("td")), strict=True)) for line in body]


def read_csv(file):
    with file.open(encoding="utf-8-sig", newline="") as stream:
        return list(csv.DictReader(stream))


def made_up(name, kl, recipe="int8", alpha=0.5, blocks=0, size=10**8, **options):
    """Make up a scored trial. `kl` is a list with each window's KL, or their mean."""
    rng = random.Random(name)
    layer = RECIPES[recipe].layer
    kls = kl if isinstance(kl, list) else [0.9 * kl, 1.1 * kl]

    def quantiles(widest):
        return [0, 0.7, 1, 1.4, widest / 3, widest]

    def site():
        before = quantiles(rng.uniform(30, 900))
        after = quantiles(rng.uniform(6, 20))
        return SiteDiagnosis(rng.uniform(0.005, 0.04), 0.5, before, after)

    plan = Plan(recipe=recipe, attention=layer, feed_forward=layer)
    if alpha is not None:
        plan = replace(plan, smooth="all", alpha=None if alpha == "auto" else alpha)
    windows = []
    for number, window_kl in enumerate(kls):
        float_loss = 3.0 + number
        windows.append(WindowScore(float_loss, float_loss + window_kl, window_kl, agreement=0.9))
    return Trial(
        name=name,
        options={"model": "m", "data": "news", "seed": None, "recipe": recipe} | options,
        plan=plan,
        text="digest",
        test="wiki",
        windows=windows,
        figures=average_windows(windows, size, kl_p99=None),
        blocks=[{name: site() for name in SITES} for _ in range(blocks)],
    )


def ranking(trials):
    (ranked_rows,) = rank_trials(make_comparable(trials)).values()
    return ranked_rows


def page_of(trials, folder):
    write_report(folder, make_comparable(trials))
    return read_page(folder)


def points(figure):
    """Return each plotted point as (x, y, half of its error bar), read back from matplotlib."""
    plotted = []
    for dots, _, (bars,) in figure.axes[0].containers:
        halves = [(top - bottom) / 2 for (_, bottom), (_, top) in bars.get_segments()]
        plotted += zip(*dots.get_data(), halves, strict=True)
    return np.array(sorted(plotted), float)


@pytest.fixture
def held_out(tmp_path):
    (tmp_path / "held-out.txt").write_text("\n".join(models.TEXTS[100:]))
    return tmp_path / "held-out.txt"


def test_seeds_make_one_row_and_one_curve_and_best_goes_by_the_mean():
    kls = {0.5: [0.010, 0.030, 0.032], 0.8: [0.020, 0.021, 0.022]}  # 0.5 has the luckiest seed.
    trials = []
    for alpha, kl_by_seed in kls.items():
        for seed, kl in enumerate(kl_by_seed):
            trials.append(made_up(f"{alpha}-{seed}", kl, alpha=alpha, seed=seed))

    table = ranking(trials)
    best, runner_up = table
    assert [trial.name for trial in best.trials] == ["0.8-0", "0.8-1", "0.8-2"]
    assert [trial.name for trial in runner_up.trials] == ["0.5-0", "0.5-1", "0.5-2"]
    assert "The best is 0.8-0, by the mean of 3 seeds" in verdict(table)
    assert "within the noise" in verdict(table)
    expected = [[alpha, np.mean(kls[alpha]), np.std(kls[alpha], ddof=1)] for alpha in kls]
    assert points(charts.against_option(table, "alpha")) == pytest.approx(np.array(expected))


def test_a_small_steady_lead_is_beyond_the_noise_since_windows_are_paired():
    first = np.array([0.01, 0.05, 0.02, 0.09])
    gaps = np.array([1.0, 1.1, 0.9, 1.2]) / 1000
    table = ranking([made_up("a", [*first]), made_up("b", [*(first + gaps)], alpha=0.8)])
    best, runner_up = table
    assert difference(runner_up, best) == pytest.approx((gaps.mean(), gaps.std(ddof=1) / 2))
    assert best.kl_stderr > 10 * gaps.mean() and "beyond the noise" in verdict(table)
    assert best.perplexity_stderr == pytest.approx(best.perplexity * first.std(ddof=1) / 2)


@pytest.mark.slow
def test_a_sweep_shows_its_trials_and_report_makes_the_same_files(
    tiny, text_file, held_out, tmp_path
):
    grid = {"recipe": ["float", "int8", "w4"], "alpha": [0.5, 0.8, "auto"]}
    config = {"model": str(tiny()), "data": str(text_file), "samples": 4, "seq_len": 32}
    config |= {"grid": grid, "eval": {"data": str(held_out), "samples": 3, "seq_len": 32}}
    (tmp_path / "sweep.yaml").write_text(yaml.safe_dump(config))
    run = tmp_path / "run"
    distquant("sweep", tmp_path / "sweep.yaml", "--out", run)

    page = read_page(run)
    trials = json.loads((run / "results.json").read_text())
    scored = [trial for trial in trials if not trial["error"]]
    failed = [trial for trial in trials if trial["error"]]
    assert len(scored) == 4 and failed, "groups of 64 don't divide this model's widths"
    assert [row["KL"] for row in rows(page)] == [
        f"{printed(trial['kl'])} ± {printed(trial['kl_stderr'])}"
        for trial in sorted(scored, key=lambda trial: trial["kl"])
    ]
    behind_best = [row["KL minus the best trial's"] for row in rows(page)]
    assert behind_best.count("-") == 1
    (best,) = page.all("tr", "best")
    assert best.all("td")[0].text in distquant("export", run, "--trial", "best").err
    assert all(t["error"] in page.all("ul", "failures")[0].text for t in failed)
    sites = read_csv(run / "sites.csv")
    assert len({(row["trial"], row["block"], row["site"]) for row in sites}) == len(sites)
    assert {row["site"] for row in sites} == {*SITES}
    windows = [w for w in read_csv(run / "windows.csv") if w["trial"] == scored[1]["trial"]]
    assert np.mean([float(window["kl"]) for window in windows]) == pytest.approx(scored[1]["kl"])
    drawn = {path.name: path.read_bytes() for path in (run / "charts").iterdir()}
    assert len(drawn) == 2 * len(page.all("img")) and any("_alpha_" in name for name in drawn)
    shutil.rmtree(run / "charts")
    (run / "report.html").unlink()
    assert "report.html" in distquant("report", run).out
    assert read_page(run) == page
    assert drawn == {path.name: path.read_bytes() for path in (run / "charts").iterdir()}


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "calibrated"), [("int8", True), ("w8", False)])
def test_a_single_run_before_and_after_eval(recipe, calibrated, tiny, data, held_out, tmp_path):
    run = tmp_path / "my run"
    distquant("quantize", tiny(), "--out", run, "--recipe", recipe, *data)
    distquant("report", run)
    before = read_page(run)
    assert before.all("code")[0].text == f"distquant eval '{run}'"
    assert "Not scored" in before.text and "KL against" not in before.text
    text = ("--data", held_out, "--seq-len", 32, "--json")
    kls = [json.loads(distquant("eval", run, *text, "--samples", n).out)["kl"] for n in (1, 2)]
    distquant("report", run)
    after = read_page(run)
    assert "For the missing scores" in before.text and "For the missing scores" not in after.text
    assert {float(row["kl"]) for row in read_csv(run / "results.csv")} == {*kls}
    for page in (before, after):
        assert ("Error by block and site" in page.text) == calibrated
        assert ("Not measured" in page.text) != calibrated


def test_models_and_texts_are_ranked_apart_and_float_is_never_best():
    trials = [
        made_up("exact", 0.0, "float", None),
        made_up("unsmoothed", 0.6, alpha=None),
        made_up("chosen", 0.002, alpha="auto"),
        made_up("worse", 0.9, model="n"),
        replace(made_up("elsewhere", 0.001), text="edited", scored_at=-1),  # It keeps its name.
    ]
    verdicts = {
        place: verdict(table) for place, table in rank_trials(make_comparable(trials)).items()
    }
    assert {place: text.split()[3] for place, text in verdicts.items()} == {
        ("m", "wiki"): "chosen.",
        ("n", "wiki"): "worse.",
        ("m", "wiki (version -1)"): "elsewhere.",
    }


def test_only_what_was_varied_is_charted(tmp_path, monkeypatch):
    monkeypatch.setattr(charts, "save", lambda *_: b"")

    def charted(*trials):
        captions = [node.text for node in page_of(list(trials), tmp_path).all("figcaption")]
        return {caption.removeprefix("KL against ") for caption in captions}

    int8 = made_up("int8", 0.01)
    fp8 = made_up("fp8", 0.02, "fp8", alpha=None)
    w4 = made_up("w4", 0.07, "w4", alpha="auto", size=10**7)
    assert charted(int8) == set()
    assert charted(int8, fp8) == {"recipe"}
    assert charted(int8, replace(w4, plan=replace(w4.plan, rounding="best"))) == {"recipe", "size"}
    assert charted(int8, made_up("other", 0.02, alpha=0.8)) == {"alpha"}
    assert charted(int8, made_up("unsmoothed", 0.02, alpha=None)) == {"smooth"}
    assert charted(int8, made_up("shuffled", 0.02, seed=1)) == set()


def test_no_small_figure_is_printed_as_zero(tmp_path, monkeypatch):
    monkeypatch.setattr(charts, "save", lambda *_: b"")
    trials = [made_up(f"a{seed}", (2 + seed) * 1e-6, seed=seed, blocks=1) for seed in (0, 1)]
    trials.append(made_up("b", 4e-6, alpha=0.8))
    for site, diagnosis in trials[0].blocks[0].items():
        trials[0].blocks[0][site] = replace(diagnosis, error=1e-7)

    page = page_of(trials, tmp_path).all("body")[0].text
    files = [(tmp_path / name).read_text() for name in ("table.md", "table.tex")]
    for text in (page, *files, terminal_table(make_comparable(trials))):
        assert "2.5e-06" in text and not re.search(r"\b0\.0+(?!\d)", text)


def test_the_choice_is_circled_between_its_limits():
    candidates = [
        Candidate(name="w3", settings={}, size_bytes=10**6, screened_kl=0.9),
        Candidate(name="w4", settings={}, size_bytes=2 * 10**6, screened_kl=0.1, kl=0.04),
        Candidate(name="w8", settings={}, size_bytes=4 * 10**6),
    ]
    limits = {"max_size": 3 * 10**6, "max_kl": 0.05}
    decision = Decision(gpu="h100", target="hf", candidates=candidates, chosen="w4", **limits)
    figure = charts.decision_by_size(decision)
    *dots, circle, kl_limit, size_limit = figure.axes[0].lines
    assert [dot.get_xydata().tolist() for dot in dots] == [[[1, 0.9]], [[2, 0.04]]]
    assert circle.get_xydata().tolist() == [[2, 0.04]]
    assert (kl_limit.get_ydata()[0], size_limit.get_xdata()[0]) == (0.05, 3)
    assert "chosen" in [text.get_text() for text in figure.legends[0].texts]


def test_200_trials_are_all_plotted_under_a_short_legend():
    rng = random.Random(0)
    trials = [
        made_up(f"t{n}", 10 ** rng.uniform(-3, 0), alpha=n % 10 / 10, samples=1 + n // 10)
        for n in range(200)
    ]
    for option in ("alpha", "samples"):
        expected = [
            (t.options[option], t.figures.kl, t.figures.kl_stderr) for t in make_comparable(trials)
        ]
        figure = charts.against_option(ranking(trials), option)
        assert points(figure) == pytest.approx(np.array(sorted(expected)))
    assert [text.get_text() for text in figure.legends[0].texts[8:]] == ["2 more", "best"]


def test_each_site_is_a_curve_with_gaps_where_nothing_was_measured():
    blocks = made_up("deep", 0.01, blocks=126).blocks
    blocks[1]["mlp_in"] = SiteDiagnosis(None, None, [math.inf] * 6, [math.nan] * 6)
    errors = charts.errors_by_block(blocks)
    ranges = charts.ranges_by_block(blocks)
    for site, line, panel in zip(SITES, errors.axes[0].lines, ranges.axes, strict=True):
        diagnoses = [block[site] for block in blocks]
        np.testing.assert_equal(line.get_ydata(), [d.error or math.nan for d in diagnoses])
        np.testing.assert_equal(panel.lines[1].get_ydata(), [d.after[-1] for d in diagnoses])


HOSTILE = '=é"\' onload="x"></title><script>a</script><!-- &amp; | $x^{ \\input{y} % _*[1]'


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    trials = [
        made_up(f"t{n}", 0.1 * n, blocks=2, model=HOSTILE, data=f"{HOSTILE}{n}") for n in (1, 2)
    ]
    for trial in trials:
        trial.blocks[:] = [{HOSTILE: block["mlp_in"]} for block in trial.blocks]
    trials.append(Trial(name="failed-1", options={"model": HOSTILE, "recipe": "w4"}, error=HOSTILE))
    folder = tmp_path_factory.mktemp("hostile")
    write_report(folder, make_comparable(trials))
    return folder


@pytest.mark.slow
def test_names_stay_text(hostile):
    page = read_page(hostile)
    assert page.all("h2")[0].text == HOSTILE and rows(page)[0]["data"] == f"{HOSTILE}1"
    parser = Parser()
    parser.feed(MarkdownIt().enable("table").render((hostile / "table.md").read_text()))
    assert rows(parser.open[0]) == rows(page)
    for name in ("results.csv", "summary.csv", "sites.csv"):
        assert read_csv(hostile / name)[0]["model"] == f"'{HOSTILE}"


@pytest.mark.slow
@pytest.mark.needs("latex")
def test_latex_compiles_the_table_and_a_chart(hostile):
    chart = next((hostile / "charts").glob("*.pdf")).name
    paper = r"\documentclass{article}\usepackage{graphicx}\begin{document}\input{table}"
    (hostile / "paper.tex").write_text(
        rf"{paper}\includegraphics{{charts/{chart}}}\end{{document}}"
    )
    command = ["pdflatex", "-interaction=nonstopmode", "-no-shell-escape", "paper.tex"]
    done = subprocess.run(command, cwd=hostile, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout[-2000:]


def test_a_failed_write_keeps_the_earlier_page(tmp_path, monkeypatch):
    write_text = type(tmp_path).write_text

    def disk_full(path, text, **options):
        write_text(path, text[:100], **options)
        if "report" in path.name:
            raise OSError("No space left on device")

    page = page_of([Trial(name="earlier", options={"model": "m"}, error="x")], tmp_path)
    monkeypatch.setattr(type(tmp_path), "write_text", disk_full)
    with pytest.raises(OSError, match="No space"):
        write_report(tmp_path, [Trial(name="later", options={"model": "m"}, error="y")])
    assert read_page(tmp_path) == page and not list(tmp_path.glob("*.partial"))


FAILED = [Trial(name="earlier", options={"model": "m"}, error="x")]


@pytest.mark.parametrize("name", ["report.html", "results.csv", "sites.csv", "table.tex"])
@pytest.mark.parametrize("after_a_report", [False, True])
def test_a_report_replaces_no_file_of_the_users(name, after_a_report, tmp_path):
    if after_a_report:
        write_report(tmp_path, FAILED)
    (tmp_path / name).write_text("mine")
    before = digests(tmp_path)
    with pytest.raises(UserError, match=f"holds {name}"):
        write_report(tmp_path, FAILED)
    assert digests(tmp_path) == before


def test_a_report_removes_its_outdated_charts_and_no_others(hostile, tmp_path):
    folder = shutil.copytree(hostile, tmp_path / "report")
    edited = next((folder / "charts").glob("*.svg"))
    edited.write_text("mine")
    (folder / "charts/mine.pdf").write_text("mine")
    write_report(folder, FAILED)
    assert {*(folder / "charts").iterdir()} == {edited, folder / "charts/mine.pdf"}


def test_an_escape_character_leaves_a_chart_valid(tmp_path):
    diagnosis = SiteDiagnosis(**dict.fromkeys(SiteDiagnosis.__dataclass_fields__) | {"error": 0.1})
    with charts.style():
        svg = charts.save(charts.errors_by_block([{"a\x1bb": diagnosis}]), tmp_path, "errors")
    assert ElementTree.fromstring(svg).tag.endswith("svg")
