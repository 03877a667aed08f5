import json
import math
import random
import re
from dataclasses import dataclass, field, replace
from html.parser import HTMLParser
from urllib.parse import unquote

import models
import numpy as np
import pytest
import yaml
from helpers import distquant

from distquant.evaluation.report import write_report
from distquant.evaluation.sweep_folder import choose_trials, read_sweep
from distquant.evaluation.trials import Trial
from distquant.quant.diagnosis import SiteDiagnosis
from distquant.quant.figures import Figures
from distquant.quant.plan import RECIPES, Plan

SITES = ("attn_in", "attn_out", "mlp_in", "mlp_out")
PIXEL = 0.2  # coordinates are rounded to a tenth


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

    def number(self, name):
        return float(self.attributes[name])


class Parser(HTMLParser):
    def __init__(self):
        super().__init__()
        self.open = [Node("page", {})]

    def handle_starttag(self, tag, attrs):
        self.open[-1].children.append(node := Node(tag, dict(attrs)))
        if tag != "meta":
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
        assert node.tag not in ("script", "img", "link", "iframe", "image", "use", "object")
        assert not any(name == "src" or name.startswith("on") for name in node.attributes)
        assert not re.search("nan|inf", node.attributes.get("d", ""))
        if href := node.attributes.get("href"):
            assert href[0] == "#" and unquote(href[1:]) in ids
        if node.tag == "style":
            assert not re.search(r"url\(|@import", node.text)
    return page


class Plot:
    """A chart, read as a person reads it: by the labels on its axes."""

    def __init__(self, parent, caption):
        (self.figure,) = [f for f in parent.all("figure") if f.children[0].text == caption]
        self.log = "log scale" in self.figure.text or caption.startswith("Channel")
        self.ticks = {
            axis: {text.text: text.number(axis) for text in self.figure.all("text", axis)}
            for axis in "xy"
        }
        self.marks = {g.all("title")[0].text.split("\n")[0]: g for g in self.figure.all("g")}

    def at(self, axis, value):
        if isinstance(value, str):
            return self.ticks[axis][value]
        scale = math.log if self.log and axis == "y" else float
        ticks = {k: v for k, v in self.ticks[axis].items() if k[0].isdigit()}
        values = [scale(float(label.rstrip("%"))) for label in ticks]
        line = np.polyfit(values, list(ticks.values()), 1)
        return pytest.approx(np.polyval(line, scale(value)), abs=PIXEL)

    def check_trial(self, trial, x):
        mark, kl, error = self.marks[trial.name], trial.figures.kl, trial.figures.kl_stderr
        dot = mark.all("circle")[0]
        assert dot.number("cx") == self.at("x", x)
        assert dot.number("cy") == self.at("y", "≈ 0" if self.log and kl == 0 else kl)
        bars = [[bar.number("y1"), bar.number("y2")] for bar in mark.all("line")]
        assert bars == ([[self.at("y", kl - error), self.at("y", kl + error)]] if error else [])

    def check_curve(self, name, values):
        (line,) = self.marks[name].all("path", "line")
        drawn = re.findall(r"([\d.]+),([\d.]+)", line.attributes["d"])
        wanted = [(self.at("x", i), self.at("y", v)) for i, v in enumerate(values) if v is not None]
        assert [(float(x), float(y)) for x, y in drawn] == wanted


def check_accuracy(section, trials):
    by_size = Plot(section, "KL against size")
    scale = 1e9 if "size in GB" in by_size.figure.text else 1e6
    smoothed = {t.options["recipe"] for t in trials if t.options["alpha"] is not None}
    by_alpha = {recipe: Plot(section, f"KL against alpha: {recipe}") for recipe in smoothed}
    assert len(by_size.marks) == len(trials)
    for trial in trials:
        by_size.check_trial(trial, trial.figures.size_bytes / scale)
        recipe, alpha = trial.options["recipe"], trial.options["alpha"]
        if recipe in smoothed:
            by_alpha[recipe].check_trial(trial, "none" if alpha is None else alpha)


def check_sites(page, trial):
    (details,) = [d for d in page.all("details") if d.all("b")[0].text == trial.name]
    errors = Plot(details, "Error by block and site")
    for site in SITES:
        found = [block[site] for block in trial.blocks]
        errors.check_curve(site, [f.error and 100 * f.error for f in found])
        ranges = Plot(details, f"Channel ranges: {site}")
        if trial.options["smooth"] == "none":
            ranges.check_curve("not smoothed", [f.before[-1] for f in found])
        else:
            ranges.check_curve("before", [f.before[-1] for f in found])
            ranges.check_curve("after", [f.after[-1] for f in found])
    worst = max((b[s].error or 0, i, s) for i, b in enumerate(trial.blocks) for s in SITES)
    first = rows(details)[0]
    assert (first["error"], int(first["block"]), first["site"]) == (f"{worst[0]:.2%}", *worst[1:])


def rows(parent):
    heads, *body = parent.all("table")[0].all("tr")
    names = [head.text for head in heads.all("th")]
    return [dict(zip(names, (c.text for c in line.all("td")), strict=True)) for line in body]


def made_up(name, kl, recipe="int8", alpha=0.5, blocks=0, size=10**8, **options):
    rng, layer = random.Random(kl), RECIPES[recipe].layer

    def site():
        before, after = (
            [0, 0.7, 1, 1.4, p / 3, p] for p in (rng.uniform(30, 900), rng.uniform(6, 20))
        )
        return SiteDiagnosis(rng.uniform(0.005, 0.04), 0.5, before, after)

    smooth = "none" if alpha is None else "all"
    return Trial(
        name=name,
        options={"model": "m", "recipe": recipe, "smooth": smooth, "alpha": alpha} | options,
        plan=Plan(recipe=recipe, attention=layer, feed_forward=layer),
        figures=Figures(
            float_perplexity=20.0,
            perplexity=20 + kl,
            kl=kl,
            kl_stderr=kl / 10,
            top1_agreement=0.9,
            size_bytes=size,
        ),
        blocks=[{name: site() for name in SITES} for _ in range(blocks)],
    )


def page_of(trials, folder):
    write_report(folder, trials)
    return read_page(folder)


@pytest.fixture
def held_out(tmp_path):
    (tmp_path / "held-out.txt").write_text("\n".join(models.TEXTS[100:]))
    return tmp_path / "held-out.txt"


def test_a_sweep_shows_its_trials_and_report_makes_the_same_page(
    tiny, text_file, held_out, tmp_path
):
    grid = {"recipe": ["float", "int8", "w4"], "alpha": [0.5, 0.8, "auto"]}
    config = {"model": str(tiny()), "data": str(text_file), "samples": 4, "seq_len": 32}
    config |= {"grid": grid, "eval": {"data": str(held_out), "samples": 3, "seq_len": 32}}
    (tmp_path / "sweep.yaml").write_text(yaml.safe_dump(config))
    distquant("sweep", tmp_path / "sweep.yaml", "--out", run := tmp_path / "run")
    page, trials = read_page(run), read_sweep(run)
    scored, failed = [t for t in trials if t.figures], [t for t in trials if t.error]
    assert len(scored) == 4 and failed, "groups of 64 don't divide this model's widths"
    check_accuracy(page, scored)
    for trial in (t for t in scored if t.quantized):
        check_sites(page, trial)
    assert [row["KL"] for row in rows(page)] == sorted(
        f"{t.figures.kl:.4f} ± {t.figures.kl_stderr:.4f}" for t in scored
    )
    (best,) = page.all("tr", "best")
    assert best.all("a")[0].text == choose_trials(run, "best", None, None)[0].name
    assert [p.text for p in page.all("ul", "failures")[0].all("p")] == [t.error for t in failed]
    (run / "report.html").unlink()
    assert "report.html" in distquant("report", run).out
    assert read_page(run) == page


@pytest.mark.parametrize(("recipe", "calibrated"), [("int8", True), ("w8", False)])
def test_a_single_run_before_and_after_eval(recipe, calibrated, tiny, data, held_out, tmp_path):
    distquant("quantize", tiny(), "--out", run := tmp_path / "my run", "--recipe", recipe, *data)
    distquant("report", run)
    before = read_page(run)
    assert before.all("code")[0].text == f"distquant eval '{run}'"
    assert rows(before)[0]["KL"] == "not scored" and "KL against" not in before.text
    text = ("--data", held_out, "--samples", 1, "--seq-len", 32)
    figures = json.loads(distquant("eval", run, *text, "--json").out)
    distquant("report", run)
    after = read_page(run)
    assert "For the missing scores" in before.text and "For the missing scores" not in after.text
    assert rows(after)[0]["KL"] == f"{figures['kl']:.4f}"
    plot = Plot(after, "KL against size")
    assert plot.figure.all("circle")[0].number("cy") == plot.at("y", figures["kl"])
    for page in (before, after):
        assert ("Error by block and site" in page.text) == calibrated
        assert ("Not measured" in page.text) != calibrated


def test_models_are_ranked_apart_and_float_is_never_best(tmp_path):
    first = [
        made_up("exact", 0.0, "float", None, size=4 * 10**11),
        made_up("unsmoothed", 0.6, alpha=None, size=10**11),
        made_up("zero", 0.04, alpha=0.0, size=10**11),
        made_up("chosen", 0.002, alpha="auto", size=10**11),
    ]
    second = [made_up("worse", 0.9, model="n"), made_up("lossless", 0.0, alpha=1.0, model="n")]
    third = [made_up("only", 0.0, "float", None, model="o")]
    page = page_of([*second, *third, *first], tmp_path)
    for section, trials in zip(page.all("section"), (second, third, first), strict=True):
        check_accuracy(section, trials)
    best = [line.all("span")[0].children[0] for line in page.all("tr", "best")]
    assert best == ["lossless", "chosen"]


def test_200_trials_are_all_plotted_under_a_short_legend(tmp_path):
    rng = random.Random(0)
    trials = [
        made_up(f"t{n}", 10 ** rng.uniform(-3, 0), alpha=n % 10 / 10, samples=n // 10)
        for n in range(200)
    ]
    page = page_of(trials, tmp_path)
    check_accuracy(page, trials)
    assert len(rows(page)) == 200
    legend = Plot(page, "KL against alpha: int8").figure.all("li")
    assert [key.text for key in legend[8:]] == ["12 more", "best"]


@pytest.mark.parametrize("blocks", [2, 3, 126])
def test_any_depth_and_an_unmeasured_site(blocks, tmp_path):
    trial = made_up("deep", 0.01, blocks=blocks)
    trial.blocks[1]["mlp_in"] = replace(trial.blocks[1]["mlp_in"], error=None)
    page = page_of([trial], tmp_path)
    check_sites(page, trial)
    labels = Plot(page, "Error by block and site").ticks["x"]
    assert 2 <= len(labels) <= 7 and all(int(label) < blocks for label in labels)
    assert (tmp_path / "report.html").stat().st_size < 50_000


def test_dead_and_overflowed_sites_leave_the_rest_readable(tmp_path):
    trial = made_up("odd", 0.01, blocks=1)
    trial.blocks[0]["attn_in"] = SiteDiagnosis(math.nan, None, [math.inf] * 6, [math.nan] * 6)
    trial.blocks[0]["mlp_in"] = SiteDiagnosis(None, None, [0.0] * 6, [0.0] * 6)
    (details,) = page_of([trial], tmp_path).all("details")
    assert {row["site"] for row in rows(details)} == {"attn_out", "mlp_out"}


def test_scores_on_different_text_are_flagged(tmp_path):
    trials = [made_up("a", 0.1), made_up("b", 0.2, alpha=0.8)]
    assert "different text" not in page_of(trials, tmp_path).text
    assert "different text" in page_of([trials[0], replace(trials[1], text="x")], tmp_path).text


def test_names_stay_text(tmp_path):
    def page_with(name):
        trials = [
            made_up(f"{name}{n}", 0.1, blocks=2, model=name, data=f"{name}{n}") for n in (1, 2)
        ]
        for trial in trials:
            trial.options["recipe"] = name
            trial.blocks[:] = [{name: block["mlp_in"]} for block in trial.blocks]
        trials.append(Trial(name="failed-1", options={"model": f"{name}!"}, error=name))
        return page_of(trials, tmp_path / name.replace("/", ""))

    hostile = 'é"\' onload="x"></title></svg><script>alert(1)</script><!-- &amp;'
    plain, page = page_with("PLAIN"), page_with(hostile)
    assert [(n.tag, list(n.attributes)) for n in page.all()] == [
        (n.tag, list(n.attributes)) for n in plain.all()
    ]
    for got, want in zip(page.all("section"), plain.all("section"), strict=True):
        assert got.text == want.text.replace("PLAIN", hostile)
        assert got.attributes["id"] == want.attributes["id"].replace("PLAIN", hostile)


def test_a_failed_write_keeps_the_earlier_page(tmp_path, monkeypatch):
    def disk_full(path, text, **_):
        path.write_bytes(text[:100].encode())
        raise OSError("No space left on device")

    page = page_of([made_up("earlier", 0.1)], tmp_path)
    monkeypatch.setattr(type(tmp_path), "write_text", disk_full)
    with pytest.raises(OSError, match="No space"):
        write_report(tmp_path, [made_up("later", 0.2)])
    assert read_page(tmp_path) == page and len(list(tmp_path.iterdir())) == 1
