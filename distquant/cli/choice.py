"""Describe what `choose` tried and took, as the command prints it at its end."""

from dataclasses import asdict
from typing import Any

from distquant.base.columns import align_columns
from distquant.base.paths import REPORT_PAGE
from distquant.cli import summary
from distquant.evaluation.choosing import FinishedChoice
from distquant.evaluation.report.decision import SCREENING_NOTE, decision_table, ruled_out


def describe_choice(finished: FinishedChoice, out: str) -> str:
    """List the candidates with their outcomes, and then describe the export. `out` is the sweep."""
    decision = finished.decision
    table = decision_table(decision)
    # A terminal has no rules between columns, so the long outcomes read best at the end.
    rows = [[name, *figures, outcome] for name, outcome, *figures in [table.headings, *table.rows]]
    lines = align_columns(rows)
    if "screened KL" in table.headings:
        lines.append(SCREENING_NOTE)
    paragraphs = ["\n".join(lines)]

    refusals = [f"  {name}: {reason}" for name, reason in ruled_out(decision).items()]
    if refusals:
        paragraphs.append("\n".join(["Ruled out:", *refusals]))
    if finished.forecast:
        return "\n\n".join([*paragraphs, f"If none could be dropped:\n{finished.forecast}"])

    conclusion = [decision.describe()]
    chosen = decision.named(decision.chosen)
    if chosen and decision.gpu:
        conclusion.append(f"On {decision.gpu}, it runs in {', '.join(chosen.servers)}.")
    if any(candidate.kl is not None for candidate in decision.candidates):
        conclusion.append(f"KL is plotted against size in {out}/{REPORT_PAGE}")
    paragraphs.append("\n".join(conclusion))
    if finished.job:
        paragraphs.append(summary.describe_job(finished.job, finished.scores))
    return "\n\n".join(paragraphs)


def choice_json(finished: FinishedChoice) -> dict[str, Any]:
    """Return the object that `choose --json` prints. Its `exports` are as those of `quantize`."""
    exports = summary.job_json(finished.job, finished.scores)["exports"] if finished.job else []
    return asdict(finished.decision) | {"exports": exports}
