"""report.html: one file that needs no network and runs no script."""

import shlex
from importlib.resources import files
from pathlib import Path
from urllib.parse import quote
from xml.etree.ElementTree import Element

from rich.filesize import decimal

from distquant.base.files import atomic
from distquant.evaluation.report.accuracy import Scored, accuracy_charts
from distquant.evaluation.report.markup import document, note, row, table, tag
from distquant.evaluation.report.sites import site_charts
from distquant.evaluation.report.tables import kl_text, settings, shown, varied_options
from distquant.evaluation.trials import Trial

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_ACCURACY = (
    "KL is the divergence from the float model's predictions, so lower is better. A bar is one "
    "standard error over the scored windows, each way. Every chart has its own scale. Point at a "
    "dot to see its trial."
)
_SITES = (
    "A site is an input that linear layers share. Its error is that of those layers' outputs on "
    "sampled calibration rows, as a share of their root mean square. A channel's range is its "
    "largest magnitude, over that of the median channel: the line is the widest channel, and the "
    "shade covers 99% of them."
)


def write_report(folder: Path, trials: list[Trial]) -> None:
    """Write `report.html` in `folder`."""
    # Each KL is from the model's own float version, so models are never ranked together.
    models: dict[str, list[Trial]] = {}
    for trial in trials:
        models.setdefault(trial.options["model"], []).append(trial)
    title = f"distquant report: {folder.resolve().name}"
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
        body.append(tag("ul", *(tag("li", _link(model, f"model-{model}")) for model in models)))
    body.extend(_model_section(folder, model, members) for model, members in models.items())
    with atomic(folder / "report.html") as path:
        page = document(tag("html", head, body, lang="en"))
        # A model's path may hold bytes that are not UTF-8.
        path.write_text(page, encoding="utf-8", errors="replace")


def _counts(trials: list[Trial]) -> str:
    scored, failed = sum(bool(t.figures) for t in trials), sum(bool(t.error) for t in trials)
    return f"{len(trials)} trial{'s' * (len(trials) != 1)}: {scored} scored, {failed} failed."


def _link(text: str, target: str) -> Element:
    return tag("a", text, href=f"#{quote(target, errors='replace')}")


def _model_section(folder: Path, model: str, trials: list[Trial]) -> Element:
    scored = sorted(((t, t.figures) for t in trials if t.figures), key=lambda pair: pair[1].kl)
    unscored = [trial for trial in trials if not (trial.figures or trial.error)]
    listed = [trial for trial, _ in scored] + unscored
    best = next((trial for trial, _ in scored if trial.quantized), None)
    varied = varied_options(listed)
    section = tag("section", tag("h2", model), id=f"model-{model}")
    if listed:
        section.extend(_results(listed, best, varied))
        section.extend(_mixes(listed))
    if unscored:
        command = tag("code", shlex.join(["distquant", "eval", str(folder)]))
        again = ", with --recipe if the run has several results. Then make this report again."
        section.append(tag("p", "For the missing scores, run ", command, again))
    if failed := [trial for trial in trials if trial.error]:
        section.extend(_failures(failed, varied_options(trials)))
    if scored:
        section.extend(_accuracy(scored, best, varied))
    if any(trial.plan for trial in listed):
        section.extend(_diagnoses(listed, best, varied))
    section.extend(_facts(trials))
    return section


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


def _results(trials: list[Trial], best: Trial | None, varied: list[str]) -> list[Element]:
    rows = []
    for trial in trials:
        name = tag("span", _link(trial.name, trial.name) if any(trial.blocks) else trial.name)
        if trial is best:
            name.append(tag("b", "best", class_="badge"))
        labels = [shown(trial.options.get(option)) for option in varied]
        rows.append(row([name, *labels], _numbers(trial), class_="best" if trial is best else ""))
    numbers = ["KL", "perplexity", "float perplexity", "top-1 agreement", "size"]
    remarks = []
    if best:
        remarks.append("The best trial is the quantized one with the lowest KL.")
    common = [name for name in trials[0].options if name not in (*varied, "model")]
    if same := settings(trials[0], common):
        remarks.append(f"Throughout: {same}.")
    return [table(["trial", *varied], numbers, rows), note(" ".join(remarks))]


def _mixes(trials: list[Trial]) -> list[Element]:
    items = [
        tag("li", tag("b", trial.name), *(tag("p", part.describe()) for part in trial.plan.mix))
        for trial in trials
        if trial.plan and trial.plan.mix
    ]
    return [tag("h3", "Layers with another recipe"), tag("ul", *items)] if items else []


def _numbers(trial: Trial) -> list[str]:
    if not (figures := trial.figures):
        return ["not scored", "-", "-", "-", "-"]
    return [
        kl_text(figures),
        f"{figures.perplexity:,.3f}",
        f"{figures.float_perplexity:,.3f}",
        f"{figures.top1_agreement:.1%}",
        decimal(figures.size_bytes),
    ]


def _failures(failed: list[Trial], varied: list[str]) -> list[Element]:
    items = [
        tag("li", tag("b", trial.name), f" {settings(trial, varied)}", tag("p", str(trial.error)))
        for trial in failed
    ]
    return [tag("h3", "Failed"), tag("ul", *items, class_="failures scroll")]


def _accuracy(scored: Scored, best: Trial | None, varied: list[str]) -> list[Element]:
    parts = [tag("h3", "Accuracy"), note(_ACCURACY)]
    if len({trial.text for trial, _ in scored}) > 1:
        warning = "These trials were scored on different text, so their figures don't compare."
        parts.append(tag("p", warning, class_="warning"))
    return [*parts, tag("div", *accuracy_charts(scored, best, varied), class_="charts")]


def _diagnoses(trials: list[Trial], best: Trial | None, varied: list[str]) -> list[Element]:
    measured = [trial for trial in trials if any(trial.blocks)]
    parts = [tag("h3", "Errors and channel ranges")]
    if measured:
        parts.append(note(_SITES))
    opened = next((trial for trial in measured if trial is best), measured[0] if measured else None)
    for trial in measured:
        kl = f"; KL {kl_text(trial.figures)}" if trial.figures else ""
        summary = tag("summary", tag("b", trial.name), f" {settings(trial, varied)}{kl}")
        # A browser opens a closed <details> when a link leads inside it.
        details = tag("details", summary, tag("div", *site_charts(trial.blocks), id=trial.name))
        if trial is opened:
            details.set("open", "")
        parts.append(details)
    if lacking := len(trials) - len(measured):
        which = f" for {lacking} of these trials" if measured else ""
        needs = "the statistics of a calibration, and a result by this release's arithmetic"
        parts.append(note(f"Not measured{which}: that needs {needs}."))
    return parts
