"""The scores on a model card: a table of texts, and one of tasks."""

from collections.abc import Sequence

from distquant.base.figures import figure
from distquant.pipeline.card_text import code_span, describe_data
from distquant.quant.figures import TaskScore
from distquant.store.scores import Limits, Score

TASK_COLUMNS = ("task", "metric", "questions", "float", "quantized", "recovery", "flipped")
_TEXT_COLUMNS = (
    *("KL", "99th percentile", "Perplexity", "Float perplexity", "Top-1 agreement"),
    *("KL by position", "Text", "Gate"),
)


def scores_part(scores: Sequence[Score]) -> str:
    """Write the card's section of scores. They come oldest first."""
    if not scores:
        return "## Scores\n\nNone yet. `distquant eval RUN` adds them."

    paragraphs = [
        "## Scores",
        "Against the float model, from these files, with the server's rounding simulated.",
    ]
    on_texts = [score for score in scores if score.scored_text and not _is_of_tasks(score)]
    if on_texts:
        rows = [[*_figure_cells(s), _text_cell(s), _gate_cell(s, s.limits)] for s in on_texts]
        paragraphs.append(_table(_TEXT_COLUMNS, rows))

    task_rows = {}  # A later score of the same questions replaces an earlier one.
    for score in scores:
        for task in score.tasks:
            shots = score.scored_text.settings["shots"] if score.scored_text else None
            name = code_span(task.task) + ("" if shots is None else f", {shots} shots")
            verdict = _gate_cell(Score(tasks=[task]), score.limits)
            task_rows[name, task.questions] = [name, *task_cells(task)[1:], verdict]
    if task_rows:
        columns = [name.capitalize() for name in (*TASK_COLUMNS, "gate")]
        paragraphs.append(_table(columns, list(task_rows.values())))
    return "\n\n".join(paragraphs)


def task_cells(task: TaskScore) -> list[str]:
    """Format a task's score, as a cell for each of `TASK_COLUMNS`."""
    recovery = "-" if task.recovery is None else f"{task.recovery:.1%}"
    if task.recovery_stderr is not None:
        recovery += f" ± {task.recovery_stderr:.1%}"
    accuracies = [f"{task.float_accuracy:.1%}", f"{task.accuracy:.1%}"]
    return [
        task.task,
        task.metric,
        f"{task.questions:,}",
        *accuracies,
        recovery,
        f"{task.flipped:.1%}",
    ]


def _is_of_tasks(score: Score) -> bool:
    return score.scored_text is not None and "tasks" in score.scored_text.settings


def _table(columns: Sequence[str], rows: list[list[str]]) -> str:
    lines = [f"| {' | '.join(columns)} |", "|---" * len(columns) + "|"]
    for cells in rows:
        escaped = [cell.replace("|", "\\|") for cell in cells]
        lines.append(f"| {' | '.join(escaped)} |")
    return "\n".join(lines)


def _figure_cells(score: Score) -> list[str]:
    """Format a score's KLs, both perplexities and top-1 agreement, or say that scoring failed."""
    figures = score.figures
    if figures is None:
        # The error itself is not shown, since it may name a path.
        outcome = "not finite" if "non-finite" in str(score.error) else "failed"
        return [outcome, "", "", "", "", ""]

    kl = figure(figures.kl)
    if figures.kl_stderr is not None:
        kl += f" ± {figure(figures.kl_stderr)}"
    by_position = [f"{span}: {figure(mean)}" for span, mean in score.kl_by_position.items()]
    return [
        kl,
        "" if figures.kl_p99 is None else figure(figures.kl_p99),
        f"{figures.perplexity:.3f}",
        f"{figures.float_perplexity:.3f}",
        f"{figures.top1_agreement:.1%}",
        ", ".join(by_position),
    ]


def _text_cell(score: Score) -> str:
    """Describe a score's test text. The start of its digest tells private texts apart."""
    text = score.scored_text
    assert text is not None
    name = describe_data(text.settings)
    cell = f"{text.windows} windows of {text.seq_len} tokens of {name} (`{text.tokens[:6]}`)"
    if text.replies_only:
        cell = f"The replies in {cell}"
    if score.overlap:
        cell += f". **Not held out:** {score.overlap.describe()}"
    return cell


def _gate_cell(score: Score, limits: Limits) -> str:
    """Say whether the score is within the limits of the last gate that it was put through."""
    if not limits:
        return "none"
    stated = [f"{limit:g}" for limit in (limits.max_kl, limits.min_recovery) if limit]
    if limits.max_p99_kl:
        stated.append(f"{limits.max_p99_kl:g} for the percentile")
    verdict = "**failed**" if score.failures(limits) else "passed"
    return f"{verdict} at {' and '.join(stated)}"
