"""Building report.html, a single file that needs no network and runs no script."""

import base64
import math
import shlex
from importlib.resources import files
from pathlib import Path
from urllib.parse import quote
from xml.etree.ElementTree import Element

from matplotlib.figure import Figure

from distquant.base.figures import figure
from distquant.base.files import atomic
from distquant.base.folders import address
from distquant.base.paths import REPORT_PAGE
from distquant.evaluation.replicates import Replicates, find_best_row, rank_trials, verdict
from distquant.evaluation.report import charts
from distquant.evaluation.report.decision import SCREENING_NOTE, decision_table, ruled_out
from distquant.evaluation.report.markup import document, html_table, note, tag
from distquant.evaluation.report.tables import (
    Table,
    cell_text,
    charted_options,
    describe_options,
    ranking_table,
    task_table,
    varied_options,
)
from distquant.quant.diagnosis import describe_idle_experts
from distquant.store.decision import Decision
from distquant.store.trials import Trial

_SECURITY_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_ACCURACY_NOTE = (
    "KL is the divergence from the float model's predictions, so lower is better. ± is one "
    "standard error over the scored windows. A difference in KL is taken window by window, and so "
    "is perplexity against the float model's. One token in a hundred has a KL over the 99th "
    "percentile."
)
_TASKS_NOTE = (
    "Recovery is the quantized model's accuracy divided by the float model's, ± one standard error "
    "over the pairs of answers. A flipped answer went from right to wrong, or from wrong to right."
)
_SITES_NOTE = (
    "A site is an input that linear layers share. Its error is that of those layers' outputs on "
    "sampled calibration rows, as a share of their root mean square. A channel's range is its "
    "largest magnitude: the line is the widest channel, and the shade covers 99% of the channels. "
    "The best trial of each recipe is shown here, and sites.csv has all trials."
)
_NO_SITES_NOTE = (
    "Not measured. That needs the statistics of a calibration, and a result that was rounded by "
    "this release's rules."
)
_WORST_SITES = 5
_MOST_DIAGNOSES = 6
_LEAST_CHARTED_SPREAD = 0.001  # Sizes that are closer than this differ only in their labels.


def write_page(folder: Path, trials: list[Trial], home: Path, decisions: list[Decision]) -> None:
    """Write the page and each chart into `folder`, from where they will be moved to `home`."""
    trials_by_model: dict[str, list[Trial]] = {}
    for trial in trials:
        trials_by_model.setdefault(trial.options["model"], []).append(trial)

    title = f"distquant report: {home.resolve().name}"
    body = tag("body", tag("h1", title), note(_count_trials(trials)))
    if len(trials_by_model) > 1:
        body.append(_table_of_contents(list(trials_by_model)))
    with charts.style():
        for number, decision in enumerate(decisions, 1):
            if _is_current(decision, trials):
                body.append(_decision_section(folder, decision, number))
        for model, model_trials in trials_by_model.items():
            body.append(_model_section(folder, home, model, model_trials))

    page = document(tag("html", _head(title), body, lang="en"))
    with atomic(folder / REPORT_PAGE) as path:
        # A model's path may hold bytes that are not UTF-8.
        path.write_text(page, encoding="utf-8", errors="replace")


def _head(title: str) -> Element:
    style_sheet = files(__package__).joinpath("style.css").read_text(encoding="utf-8")
    return tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_SECURITY_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title),
        tag("style", style_sheet),
    )


def _count_trials(trials: list[Trial]) -> str:
    """Say how many trials were scored and how many failed. A trial counts once for all texts."""
    total = len({trial.name for trial in trials})
    scored = len({trial.name for trial in trials if trial.figures})
    failed = len({trial.name for trial in trials if trial.error})
    noun = "trial" if total == 1 else "trials"
    return f"{total} {noun}: {scored} scored, {failed} failed."


def _table_of_contents(models: list[str]) -> Element:
    """Build a list of links to each model's section."""
    contents = tag("ul")
    for model in models:
        anchor = quote(f"model-{model}", errors="replace")
        contents.append(tag("li", tag("a", model, href=f"#{anchor}")))
    return contents


def _is_current(decision: Decision, trials: list[Trial]) -> bool:
    """Tell whether a decision was made from trials whose weights and text are still the same."""
    current = {trial.name for trial in trials if not trial.outdated}
    scored = {candidate.trial for candidate in decision.candidates if candidate.trial}
    return bool(scored) and scored <= current


def _decision_section(folder: Path, decision: Decision, number: int) -> Element:
    """Build the part of the page that shows what `choose` tried and took."""
    table = decision_table(decision)
    names = [row[0] for row in table.rows]
    chosen_row = names.index(decision.chosen) if decision.chosen else None
    chart = charts.decision_by_size(decision)
    plotted = _embed("KL against size", chart, folder, "choice", str(number))
    reasons = {name: [reason] for name, reason in ruled_out(decision).items()}
    return tag(
        "section",
        tag("h2", f"The choice for {decision.gpu or decision.target}"),
        tag("p", decision.describe()),
        tag("div", plotted, class_="charts wide"),
        html_table(table, chosen_row),
        note(SCREENING_NOTE),
        *_titled_list("Ruled out", reasons),
    )


def _model_section(folder: Path, home: Path, model: str, trials: list[Trial]) -> Element:
    """Build one model's part of the page, and save its charts in `folder`."""
    section = tag("section", tag("h2", model), id=f"model-{model}")
    varied = varied_options(trials)

    best_first = []
    for (_, text_name), rows in rank_trials(trials).items():
        section.extend(_results_on_text(folder, model, text_name, rows))
        best_first += [row.first for row in rows if row.first.quantized]

    on_tasks = [trial for trial in trials if trial.tasks]
    if on_tasks:
        table = html_table(task_table(on_tasks))
        section.extend([tag("h3", "On tasks"), table, note(_TASKS_NOTE)])

    unscored = [trial for trial in trials if not trial.figures and not trial.error]
    if unscored:
        entries = {trial.name: [describe_options(trial, varied)] for trial in unscored}
        section.extend(_titled_list("Not scored", entries))
        section.append(_how_to_score(home))

    failures = {}
    mixes = {}
    for trial in trials:
        if trial.error:
            failures[trial.name] = [describe_options(trial, varied), trial.error]
        if trial.plan and trial.plan.mix:
            mixes[trial.name] = [part.describe() for part in trial.plan.mix]
    section.extend(_titled_list("Failed", failures, css_class="failures scroll"))
    section.extend(_titled_list("Layers with another recipe", mixes))

    # Third-party checkpoints have no plan, and can never be diagnosed.
    if any(trial.plan for trial in trials):
        section.extend(_diagnoses(folder, best_first + on_tasks + unscored, varied))
    section.extend(_facts_list(trials))
    return section


def _how_to_score(home: Path) -> Element:
    command = tag("code", shlex.join(["distquant", "eval", address(home)]))
    ending = ", with --recipe if the run has several results. Then make this report again."
    return tag("p", "For the missing scores, run ", command, ending)


def _results_on_text(
    folder: Path, model: str, text_name: str, rows: list[Replicates]
) -> list[Element]:
    """Build the verdict, the table and the KL charts for one model's ranked rows on one text."""
    table = ranking_table(rows)
    best = find_best_row(rows)
    best_row = None if best is None else rows.index(best)
    trials = [row.first for row in rows]

    explanation = f"The float model's perplexity is {rows[0].float_perplexity:.3f}. "
    explanation += _ACCURACY_NOTE
    shared_options = _describe_shared_options(trials, table.label_headings)
    if shared_options:
        explanation += f" These options are the same in every row: {shared_options}."

    figures = []
    for option in charted_options(trials):
        chart = charts.against_option(rows, option)
        figures.append(_embed(f"KL against {option}", chart, folder, model, text_name, option))
    sizes = [row.size_bytes for row in rows]
    if max(sizes) > (1 + _LEAST_CHARTED_SPREAD) * min(sizes):
        chart = charts.against_size(rows)
        figures.append(_embed("KL against size", chart, folder, model, text_name, "size"))
    with_positions = [row for row in rows if len(row.kl_by_position) > 1]
    if with_positions:
        chart = charts.against_position(with_positions)
        figures.append(_embed("KL by position", chart, folder, model, text_name, "position"))

    return [
        tag("h3", f"On {text_name}"),
        tag("p", verdict(rows)),
        html_table(table, best_row),
        note(explanation),
        tag("div", *figures, class_="charts"),
    ]


def _describe_shared_options(trials: list[Trial], columns: list[str]) -> str:
    """List the options that have no column, because they are the same wherever they apply."""
    calibrated = [trial for trial in trials if trial.options.get("data")]
    example = calibrated[0] if calibrated else trials[0]
    names = [name for name in example.options if name not in (*columns, "model", "seed")]
    return describe_options(example, names)


def _embed(caption: str, chart: Figure, folder: Path, *name_parts: str) -> Element:
    """Save a chart's files, and embed it as an image, whose text can't be taken for markup."""
    svg = charts.save(chart, folder, *name_parts)
    image_url = f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
    return tag("figure", tag("figcaption", caption), tag("img", src=image_url, alt=caption))


def _titled_list(title: str, entries: dict[str, list[str]], css_class: str = "") -> list[Element]:
    """Build a heading and a list of names, each with its lines of text. No entries give nothing."""
    if not entries:
        return []
    items = tag("ul", class_=css_class)
    for name, lines in entries.items():
        paragraphs = [tag("p", line) for line in lines]
        items.append(tag("li", tag("b", name), *paragraphs))
    return [tag("h3", title), items]


def _diagnoses(folder: Path, trials: list[Trial], varied: list[str]) -> list[Element]:
    """Show the errors by site of the first diagnosed trial of each recipe. Only one is unfolded."""
    first_by_recipe: dict[str, Trial] = {}
    for trial in trials:
        if any(trial.blocks):
            first_by_recipe.setdefault(trial.options["recipe"], trial)

    heading = tag("h3", "Errors and channel ranges")
    if not first_by_recipe:
        return [heading, note(_NO_SITES_NOTE)]
    shown = list(first_by_recipe.values())[:_MOST_DIAGNOSES]
    panels = [_diagnosis_panel(folder, trial, varied) for trial in shown]
    panels[0].set("open", "")
    return [heading, note(_SITES_NOTE), *panels]


def _diagnosis_panel(folder: Path, trial: Trial, varied: list[str]) -> Element:
    """Build a folded panel with one trial's charts by block, worst sites and idle experts."""
    errors_chart = charts.errors_by_block(trial.blocks)
    ranges_chart = charts.ranges_by_block(trial.blocks)
    figures = [
        _embed("Error by block and site", errors_chart, folder, trial.name, "errors"),
        _embed("Channel ranges", ranges_chart, folder, trial.name, "ranges"),
        _worst_sites(trial),
    ]

    idle_experts: dict[int, list[int]] = {}
    for index, block in enumerate(trial.blocks):
        idle_experts[index] = []
        for diagnosis in block.values():
            idle_experts[index].extend(diagnosis.idle_experts)
    notes = [note(line) for line in describe_idle_experts(idle_experts)]

    summary = tag("summary", tag("b", trial.name), f" {describe_options(trial, varied)}")
    return tag("details", summary, tag("div", *figures, class_="charts"), *notes)


def _worst_sites(trial: Trial) -> Element:
    """Build a table of the trial's sites with the largest error."""
    measured = []
    for index, block in enumerate(trial.blocks):
        for site, diagnosis in block.items():
            if diagnosis.error is not None and math.isfinite(diagnosis.error):
                measured.append((diagnosis.error, index, site))
    measured.sort(key=lambda entry: entry[0], reverse=True)

    rows = []
    for error, index, site in measured[:_WORST_SITES]:
        diagnosis = trial.blocks[index][site]
        alpha = None if diagnosis.alpha is None else round(diagnosis.alpha, 3)
        widest_before = f"{diagnosis.before[-1]:,.1f}"
        widest_after = f"{diagnosis.after[-1]:,.1f}"
        percent = f"{figure(100 * error, decimals=2)}%"
        rows.append([str(index), site, percent, cell_text(alpha), widest_before, widest_after])

    figure_headings = ["error", "alpha", "widest channel before smoothing", "after smoothing"]
    table = Table(["block", "site"], figure_headings, rows)
    return tag("figure", tag("figcaption", "Sites with the largest error"), html_table(table))


def _facts_list(trials: list[Trial]) -> list[Element]:
    """List how the trials were made and scored, with each distinct fact once under its label."""
    texts_by_label: dict[str, list[str]] = {}
    for trial in trials:
        for label, text in trial.facts.items():
            texts = texts_by_label.setdefault(label, [])
            if text not in texts:
                texts.append(text)
    if not texts_by_label:
        return []

    definitions = tag("dl")
    for label, texts in texts_by_label.items():
        definitions.append(tag("dt", label))
        for text in texts:
            definitions.append(tag("dd", tag("code", text)))
    return [tag("h3", "How this was measured"), definitions]
