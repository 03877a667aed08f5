"""report.html: one file that needs no network and runs no script."""

import base64
import math
import shlex
from importlib.resources import files
from pathlib import Path
from typing import Any
from urllib.parse import quote
from xml.etree.ElementTree import Element

from distquant.base.files import atomic
from distquant.base.folders import address
from distquant.base.paths import REPORT_PAGE
from distquant.evaluation.replicates import Replicates, best_of, ranked, verdict
from distquant.evaluation.report import charts, tables
from distquant.evaluation.report.markup import document, note, row, table, tag
from distquant.evaluation.report.tables import settings, shown, varied_options
from distquant.quant.diagnosis import describe_idle_experts
from distquant.store.trials import Trial

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_ACCURACY = (
    "KL is the divergence from the float model's predictions, so lower is better. ± is one "
    "standard error over the scored windows. For a difference, and for perplexity against the "
    "float model's, the windows are paired."
)
_SITES = (
    "A site is an input that linear layers share. Its error is that of those layers' outputs on "
    "sampled calibration rows, as a share of their root mean square. A channel's range is its "
    "largest magnitude: the line is the widest channel, and the shade covers 99% of them. These "
    "are the best trials of each recipe, and sites.csv has them all."
)
_WORST_SITES, _MOST_DIAGNOSES = 5, 6


def write_page(folder: Path, trials: list[Trial], home: Path) -> None:
    """Write the page and each chart into `folder`, from where they will be moved to `home`."""
    models: dict[str, list[Trial]] = {}
    for trial in trials:
        models.setdefault(trial.options["model"], []).append(trial)
    title = f"distquant report: {home.resolve().name}"
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title),
        tag("style", files(__package__).joinpath("style.css").read_text(encoding="utf-8")),
    )
    body = tag("body", tag("h1", title), note(_counts(trials)))
    if len(models) > 1:
        links = (tag("a", m, href=f"#{quote(f'model-{m}', errors='replace')}") for m in models)
        body.append(tag("ul", *(tag("li", link) for link in links)))
    with charts.style():
        body.extend(_model_section(folder, home, *each) for each in models.items())
    with atomic(folder / REPORT_PAGE) as path:
        page = document(tag("html", head, body, lang="en"))
        # A model's path may hold bytes that are not UTF-8.
        path.write_text(page, encoding="utf-8", errors="replace")


def _counts(trials: list[Trial]) -> str:
    every, scored, failed = (
        len({trial.name for trial in own})
        for own in (trials, (t for t in trials if t.figures), (t for t in trials if t.error))
    )
    return f"{every} trial{'s' * (every != 1)}: {scored} scored, {failed} failed."


def _model_section(folder: Path, home: Path, model: str, trials: list[Trial]) -> Element:
    section, varied = tag("section", tag("h2", model), id=f"model-{model}"), varied_options(trials)
    groups = ranked(trials)
    for (_, test), rows in groups.items():
        section.extend(_results(folder, model, test, rows))
    if unscored := [trial for trial in trials if not (trial.figures or trial.error)]:
        command = tag("code", shlex.join(["distquant", "eval", address(home)]))
        again = ", with --recipe if the run has several results. Then make this report again."
        section.extend(_listing("Not scored", {t.name: [settings(t, varied)] for t in unscored}))
        section.append(tag("p", "For the missing scores, run ", command, again))
    failed = {t.name: [settings(t, varied), t.error] for t in trials if t.error}
    section.extend(_listing("Failed", failed, "failures scroll"))
    mixes = {
        t.name: [part.describe() for part in t.plan.mix] for t in trials if t.plan and t.plan.mix
    }
    section.extend(_listing("Layers with another recipe", mixes))
    by_rank = [row.first for rows in groups.values() for row in rows if row.first.quantized]
    if any(trial.plan for trial in trials):
        section.extend(_diagnoses(folder, [*by_rank, *unscored], varied))
    section.extend(_facts(trials))
    return section


def _results(folder: Path, model: str, test: str, rows: list[Replicates]) -> list[Element]:
    labels, heads, cells = tables.table(rows)
    lines = [
        row(own[: len(labels)], own[len(labels) :], class_="best" if each is best_of(rows) else "")
        for each, own in zip(rows, cells, strict=True)
    ]
    firsts = [each.first for each in rows]
    with_text = next((trial for trial in firsts if trial.options.get("data")), firsts[0])
    same = settings(
        with_text, [n for n in with_text.options if n not in (*labels, "model", "seed")]
    )
    figures = [
        _figure(f"KL against {name}", charts.against_option(rows, name), folder, model, test, name)
        for name in labels[1:]
        if len({shown(trial.options[name]) for trial in firsts}) > 1
    ]
    figures.append(
        _figure("KL against size", charts.against_size(rows), folder, model, test, "size")
    )
    float_perplexity = f"The float model's perplexity is {rows[0].mean('float_perplexity'):.3f}."
    return [
        tag("h3", f"On {test}"),
        tag("p", verdict(rows)),
        table(labels, heads, lines),
        note(f"{float_perplexity} {_ACCURACY}", f" Throughout: {same}." * bool(same)),
        tag("div", *figures, class_="charts"),
    ]


def _figure(caption: str, figure: Any, folder: Path, *name: str) -> Element:
    """As an image, whose text can't be taken for markup."""
    source = base64.b64encode(charts.save(figure, folder, *name)).decode()
    image = tag("img", src=f"data:image/svg+xml;base64,{source}", alt=caption)
    return tag("figure", tag("figcaption", caption), image)


def _listing(title: str, entries: dict[str, list[str]], kind: str = "") -> list[Element]:
    items = (
        tag("li", tag("b", name), *(tag("p", p) for p in own)) for name, own in entries.items()
    )
    return [tag("h3", title), tag("ul", *items, class_=kind)] if entries else []


def _diagnoses(folder: Path, trials: list[Trial], varied: list[str]) -> list[Element]:
    """For the first of each recipe's `trials`."""
    firsts: dict[str, Trial] = {}
    for trial in (trial for trial in trials if any(trial.blocks)):
        firsts.setdefault(trial.options["recipe"], trial)
    needs = "the statistics of a calibration, and a result by this release's arithmetic"
    parts = [tag("h3", "Errors and channel ranges")]
    parts.append(note(_SITES if firsts else f"Not measured: that needs {needs}."))
    for trial in list(firsts.values())[:_MOST_DIAGNOSES]:
        blocks, name = trial.blocks, trial.name
        idle = {
            i: [n for own in b.values() for n in own.idle_experts] for i, b in enumerate(blocks)
        }
        figures = [
            _figure(
                "Error by block and site", charts.errors_by_block(blocks), folder, name, "errors"
            ),
            _figure("Channel ranges", charts.ranges_by_block(blocks), folder, name, "ranges"),
            _worst_sites(trial),
        ]
        summary = tag("summary", tag("b", name), f" {settings(trial, varied)}")
        opened = {} if parts[2:] else {"open": ""}
        body = tag("div", *figures, class_="charts"), *map(note, describe_idle_experts(idle))
        parts.append(tag("details", summary, *body, **opened))
    return parts


def _worst_sites(trial: Trial) -> Element:
    found = [
        (seen.error, index, site, seen)
        for index, block in enumerate(trial.blocks)
        for site, seen in block.items()
        if seen.error is not None and math.isfinite(seen.error)
    ]
    rows = []
    for error, index, site, seen in sorted(found, key=lambda each: -each[0])[:_WORST_SITES]:
        alpha = shown(None if seen.alpha is None else round(seen.alpha, 3))
        numbers = [f"{error:.2%}", alpha, f"{seen.before[-1]:,.1f}", f"{seen.after[-1]:,.1f}"]
        rows.append(row([str(index), site], numbers))
    listing = table(["block", "site"], ["error", "alpha", "widest before", "widest after"], rows)
    return tag("figure", tag("figcaption", "Sites with the largest error"), listing)


def _facts(trials: list[Trial]) -> list[Element]:
    """Each distinct one once."""
    found: dict[str, dict[str, None]] = {}
    for label, text in (fact for trial in trials for fact in trial.facts.items()):
        found.setdefault(label, {})[text] = None
    entries = [
        part
        for label, texts in found.items()
        for part in (tag("dt", label), *(tag("dd", tag("code", text)) for text in texts))
    ]
    return [tag("h3", "How this was measured"), tag("dl", *entries)] if entries else []
