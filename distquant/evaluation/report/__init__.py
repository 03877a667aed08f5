"""Trials as tables for a terminal, a spreadsheet and a paper, as charts, and as one page."""

from pathlib import Path

from distquant.evaluation.report.tables import write_tables
from distquant.store.trials import Trial


def write_report(folder: Path, trials: list[Trial]) -> None:
    """The `trials` are `comparable`."""
    from distquant.evaluation.report.page import write_page  # most commands need no matplotlib

    write_tables(folder, trials)
    write_page(folder, trials)
