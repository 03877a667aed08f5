"""The table of what `choose` tried, which the terminal and the HTML page both show."""

from rich.filesize import decimal

from distquant.base.figures import figure
from distquant.evaluation.report.tables import Table
from distquant.store.decision import Decision

SCREENING_NOTE = (
    "A screened KL is for rounding to nearest, on the first windows of the test text. It serves "
    "only to drop hopeless candidates."
)


def decision_table(decision: Decision) -> Table:
    """Lay out the candidates that could be served, smallest first, each with its outcome."""
    possible = [candidate for candidate in decision.candidates if not candidate.refusal]
    possible.sort(key=lambda candidate: candidate.size_bytes)
    columns = {
        "size": [decimal(candidate.size_bytes) for candidate in possible],
        "screened KL": [_cell(candidate.screened_kl) for candidate in possible],
        "KL": [_cell(candidate.kl) for candidate in possible],
    }
    columns = {heading: cells for heading, cells in columns.items() if set(cells) != {"-"}}

    rows = []
    for number, candidate in enumerate(possible):
        figures = [cells[number] for cells in columns.values()]
        rows.append([candidate.name, candidate.outcome, *figures])
    return Table(["candidate", "outcome"], list(columns), rows)


def ruled_out(decision: Decision) -> dict[str, str]:
    """Return the reason why each other candidate could not be served, by the candidate's name."""
    return {each.name: each.refusal for each in decision.candidates if each.refusal}


def _cell(kl: float | None) -> str:
    return "-" if kl is None else figure(kl)
