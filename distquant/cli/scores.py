"""Describe scores on texts and tasks, as `eval` and `quantize` print them."""

from pathlib import Path

from rich.filesize import decimal

from distquant.base.columns import align_columns
from distquant.base.figures import figure
from distquant.evaluation.checkpoints import CheckpointScores
from distquant.evaluation.report.tables import plus_minus
from distquant.evaluation.runs import Scores
from distquant.evaluation.views import TextScores
from distquant.pipeline.card_scores import TASK_COLUMNS, task_cells
from distquant.quant.figures import Figures


def describe_scores(scores: Scores, is_trial: bool = False) -> str:
    """Describe one quantized model's scores on each text and task, beside the float model's."""
    name = scores.result if is_trial else scores.recipe
    origin = f", from the files of {scores.export}" if scores.export else ""
    lines = []
    for text in scores.texts:
        place = text.text if len(scores.texts) > 1 else _describe_windows(text)
        title = f"{name}, on {place}{origin}"
        if text.calibration_overlap:
            title += f". Not held out: {text.calibration_overlap.describe()}"
        lines += [title, *_text_lines(text)]

    if scores.tasks:
        table = [list(TASK_COLUMNS), *(task_cells(task) for task in scores.tasks)]
        lines += [f"{name}, on tasks{origin}", *(f"  {row}" for row in align_columns(table))]
    return "\n".join(lines)


def _describe_windows(text: TextScores) -> str:
    windows = f"{text.windows} windows of {text.seq_len} tokens"
    return f"the replies in {windows}" if text.replies_only else windows


def _text_lines(text: TextScores) -> list[str]:
    lines = _figure_lines(text)
    if len(text.kl_by_position) > 1:
        by_position = [f"{span}: {figure(kl)}" for span, kl in text.kl_by_position.items()]
        lines.append(f"  KL by position         {', '.join(by_position)}")
    if text.decode is None:
        return lines
    return [
        "Prefill, with one input scale for a whole window:",
        *lines,
        "Decode, with one input scale for each token:",
        *_figure_lines(text.decode),
    ]


def _figure_lines(figures: Figures) -> list[str]:
    change = figures.perplexity / figures.float_perplexity - 1
    lines = [
        f"  Perplexity, float      {figures.float_perplexity:.3f}",
        f"  Perplexity, quantized  {figures.perplexity:.3f} ({change:+.2%})",
        f"  KL from float          {figure(figures.kl)}",
    ]
    if figures.kl_p99 is not None:
        lines.append(f"  KL, 99th percentile    {figure(figures.kl_p99)}")
    return [*lines, f"  Top-1 agreement        {figures.top1_agreement:.1%}"]


def describe_checkpoints(rows: list[CheckpointScores], report_folder: Path | None) -> str:
    """Return the tables of `eval --reference`: one for each text, and one for the tasks."""
    sections = [_text_table(rows, number) for number in range(len(rows[0].texts))]
    if rows[0].tasks:
        table = [["folder", *TASK_COLUMNS]]
        table += [[row.folder, *task_cells(task)] for row in rows for task in row.tasks]
        sections.append("\n".join(align_columns(table)))
    printed = "\n\n".join(sections)
    return f"{printed}\nWrote {report_folder}/report.html" if report_folder else printed


def _text_table(rows: list[CheckpointScores], number: int) -> str:
    """Return the table of one text, with a row for each checkpoint."""
    first = rows[0].texts[number]
    difference = ["KL minus the first folder's"] if number == 0 else []
    others = ["99th percentile", "perplexity", "top-1 agreement", "size"]
    table = [["folder", "formats", "KL", *difference, *others]]
    for row in rows:
        text = row.texts[number]
        cells = [
            row.folder,
            row.formats,
            plus_minus(text.kl, text.kl_stderr),
            *([_kl_difference(row)] if difference else []),
            figure(text.kl_p99 or 0),
            f"{text.perplexity:.3f}",
            f"{text.top1_agreement:.1%}",
            decimal(row.size_bytes),
        ]
        table.append(cells)

    place = first.text if len(rows[0].texts) > 1 else _describe_windows(first)
    title = f"On {place}, where the float perplexity is {first.float_perplexity:.3f}"
    return "\n".join([title, *align_columns(table)])


def _kl_difference(row: CheckpointScores) -> str:
    """Format a checkpoint's KL minus the first checkpoint's, with its sign and standard error."""
    if row.kl_difference is None:
        return "-"
    sign = "+" if row.kl_difference >= 0 else ""
    return sign + plus_minus(row.kl_difference, row.kl_difference_stderr)
