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

from distquant.errors import UserError
from distquant.evaluation.replicates import difference, ranked, verdict
from distquant.evaluation.report import charts, write_report
from distquant.quant.diagnosis import SiteDiagnosis
from distquant.quant.figures import WindowScore, figures_of
from distquant.quant.plan import RECIPES, Plan
from distquant.store.trials import Trial, comparable

SITES = ("attn_in", "attn_out", "mlp_in", "mlp_out")


@dataclass
class Node:
    tag: str
    attributes: dict
    children: list = field(default_factory=list)

    @property
    def text(self):
        return "".join(c if isinstance(c, str) else c.text for c in self.children)

    def all(self, tag=None, kind=None):
        found = []
        for child in (c for c in self.children if isinstance(c, Node)):
            classes = child.attributes.get("class", "").split()
            if tag in (None, child.tag) and kind in (None, *classes):
                found.append(child)
            found += child.all(tag, kind)
        return found


class Parser(HTMLParser):
    def __init__(self):
        super().__init__()
        self.open = [Node("page", {})]

    def handle_starttag(self, tag, attrs):
        self.open[-1].children.append(node := Node(tag, dict(attrs)))
        if tag not in ("meta", "img"):
            self.open.append(node)

    def handle_endtag(self, tag):
        assert self.open.pop().tag == tag

    def handle_data(self, data):
        self.open[-1].children.append(data)


def read_page(folder):
    """Also checks what holds for every page: it is whole, offline, and its links lead somewhere."""
    parser = Parser()
    parser.feed((folder / "report.html").read_text(encoding="utf-8"))
    (page,) = parser.open
    nodes = page.all()
    ids = {node.attributes.get("id") for node in nodes}
    for node in nodes:
        assert node.tag not in ("script", "link", "iframe", "svg", "object")
        assert not any(name.startswith("on") for name in node.attributes)
        assert node.attributes.get("src", "data:").startswith("data:")
        if href := node.attributes.get("href"):
            assert href[0] == "#" and unquote(href[1:]) in ids
        if node.tag == "style":
            assert not re.search(r"url\(|@import", node.text)
    return page


def rows(parent):
    heads, *body = parent.all("table")[0].all("tr")
    names = [head.text for head in heads.all("th")]
    return [dict(zip(names, (c.text for c in line.all("td")), strict=True)) for line in body]


def read_csv(file):
    with file.open(encoding="utf-8-sig", newline="") as stream:
        return list(csv.DictReader(stream))


def made_up(name, kl, recipe="int8", alpha=0.5, blocks=0, size=10**8, **options):
    """`kl` is each window's, or their mean."""
    rng, layer = random.Random(name), RECIPES[recipe].layer
    kls = kl if isinstance(kl, list) else [0.9 * kl, 1.1 * kl]

    def site():
        before, after = (
            [0, 0.7, 1, 1.4, p / 3, p] for p in (rng.uniform(30, 900), rng.uniform(6, 20))
        )
        return SiteDiagnosis(rng.uniform(0.005, 0.04), 0.5, before, after)

    plan = Plan(recipe=recipe, attention=layer, feed_forward=layer)
    if alpha is not None:
        plan = replace(plan, smooth="all", alpha=None if alpha == "auto" else alpha)
    windows = [WindowScore(3.0 + n, 3.0 + n + own, own, 0.9) for n, own in enumerate(kls)]
    return Trial(
        name=name,
        options={"model": "m", "data": "news", "seed": None, "recipe": recipe} | options,
        plan=plan,
        text="digest",
        test="wiki",
        windows=windows,
        figures=figures_of(windows, size),
        blocks=[{name: site() for name in SITES} for _ in range(blocks)],
    )


def ranking(trials):
    (own,) = ranked(comparable(trials)).values()
    return own


def page_of(trials, folder):
    write_report(folder, comparable(trials))
    return read_page(folder)


def points(figure):
    """(x, y, half of the error bar), as matplotlib holds them."""
    found = []
    for dots, _, (bars,) in figure.axes[0].containers:
        halves = [(top - bottom) / 2 for (_, bottom), (_, top) in bars.get_segments()]
        found += zip(*dots.get_data(), halves, strict=True)
    return np.array(sorted(found), float)


@pytest.fixture
def held_out(tmp_path):
    (tmp_path / "held-out.txt").write_text("\n".join(models.TEXTS[100:]))
    return tmp_path / "held-out.txt"


def test_seeds_make_one_row_and_one_curve_and_best_goes_by_the_mean():
    kls = {0.5: [0.010, 0.030, 0.032], 0.8: [0.020, 0.021, 0.022]}  # 0.5 has the luckiest seed
    own = ranking(
        [made_up(f"{a}-{s}", kl, alpha=a, seed=s) for a in kls for s, kl in enumerate(kls[a])]
    )
    assert [[t.name for t in row.trials] for row in own] == [
        [f"{alpha}-{seed}" for seed in range(3)] for alpha in (0.8, 0.5)
    ]
    assert "The best is 0.8-0, by the mean of 3 seeds" in verdict(own)
    assert "within the noise" in verdict(own)
    wanted = [[alpha, np.mean(own), np.std(own, ddof=1)] for alpha, own in kls.items()]
    assert points(charts.against_option(own, "alpha")) == pytest.approx(np.array(wanted))


def test_a_small_steady_lead_is_beyond_the_noise_since_windows_are_paired():
    first, gaps = np.array([0.01, 0.05, 0.02, 0.09]), np.array([1.0, 1.1, 0.9, 1.2]) / 1000
    own = ranking([made_up("a", [*first]), made_up("b", [*(first + gaps)], alpha=0.8)])
    assert difference(own[1], own[0]) == pytest.approx((gaps.mean(), gaps.std(ddof=1) / 2))
    assert own[0].kl_stderr > 10 * gaps.mean() and "beyond the noise" in verdict(own)
    perplexity = own[0].mean("perplexity")
    assert own[0].perplexity_stderr == pytest.approx(perplexity * first.std(ddof=1) / 2)


@pytest.mark.slow
def test_a_sweep_shows_its_trials_and_report_makes_the_same_files(
    tiny, text_file, held_out, tmp_path
):
    grid = {"recipe": ["float", "int8", "w4"], "alpha": [0.5, 0.8, "auto"]}
    config = {"model": str(tiny()), "data": str(text_file), "samples": 4, "seq_len": 32}
    config |= {"grid": grid, "eval": {"data": str(held_out), "samples": 3, "seq_len": 32}}
    (tmp_path / "sweep.yaml").write_text(yaml.safe_dump(config))
    distquant("sweep", tmp_path / "sweep.yaml", "--out", run := tmp_path / "run")
    page, trials = read_page(run), json.loads((run / "results.json").read_text())
    scored, failed = [t for t in trials if not t["error"]], [t for t in trials if t["error"]]
    assert len(scored) == 4 and failed, "groups of 64 don't divide this model's widths"
    assert [row["KL"] for row in rows(page)] == sorted(
        f"{t['kl']:.4f} ± {t['kl_stderr']:.4f}" for t in scored
    )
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
    distquant("quantize", tiny(), "--out", run := tmp_path / "my run", "--recipe", recipe, *data)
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
        replace(made_up("elsewhere", 0.001), text="edited", scored_at=-1),  # under the same name
    ]
    verdicts = {place: verdict(own) for place, own in ranked(comparable(trials)).items()}
    assert {place: text.split()[3] for place, text in verdicts.items()} == {
        ("m", "wiki"): "chosen.",
        ("n", "wiki"): "worse.",
        ("m", "wiki (version -1)"): "elsewhere.",
    }


def test_200_trials_are_all_plotted_under_a_short_legend():
    rng = random.Random(0)
    trials = [
        made_up(f"t{n}", 10 ** rng.uniform(-3, 0), alpha=n % 10 / 10, samples=1 + n // 10)
        for n in range(200)
    ]
    for option in ("alpha", "samples"):
        wanted = [
            (t.options[option], t.figures.kl, t.figures.kl_stderr) for t in comparable(trials)
        ]
        figure = charts.against_option(ranking(trials), option)
        assert points(figure) == pytest.approx(np.array(sorted(wanted)))
    assert [text.get_text() for text in figure.legends[0].texts[8:]] == ["2 more", "best"]


def test_each_site_is_a_curve_with_gaps_where_nothing_was_measured():
    blocks = made_up("deep", 0.01, blocks=126).blocks
    blocks[1]["mlp_in"] = SiteDiagnosis(None, None, [math.inf] * 6, [math.nan] * 6)
    errors, ranges = charts.errors_by_block(blocks), charts.ranges_by_block(blocks)
    for site, line, panel in zip(SITES, errors.axes[0].lines, ranges.axes, strict=True):
        found = [block[site] for block in blocks]
        np.testing.assert_equal(line.get_ydata(), [f.error or math.nan for f in found])
        np.testing.assert_equal(panel.lines[1].get_ydata(), [f.after[-1] for f in found])


HOSTILE = '=é"\' onload="x"></title><script>a</script><!-- &amp; | $x^{ \\input{y} % _*[1]'


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    trials = [
        made_up(f"t{n}", 0.1 * n, blocks=2, model=HOSTILE, data=f"{HOSTILE}{n}") for n in (1, 2)
    ]
    for trial in trials:
        trial.blocks[:] = [{HOSTILE: block["mlp_in"]} for block in trial.blocks]
    trials.append(Trial(name="failed-1", options={"model": HOSTILE, "recipe": "w4"}, error=HOSTILE))
    write_report(folder := tmp_path_factory.mktemp("hostile"), comparable(trials))
    return folder


@pytest.mark.slow
def test_names_stay_text(hostile):
    page, parser = read_page(hostile), Parser()
    assert page.all("h2")[0].text == HOSTILE and rows(page)[0]["data"] == f"{HOSTILE}1"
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
