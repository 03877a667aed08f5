"""Trials as tables for a terminal, a spreadsheet and a paper, as charts, and as one page."""

from pathlib import Path

from distquant.errors import UserError
from distquant.evaluation.report.tables import write_tables
from distquant.store.run import is_run
from distquant.store.study import is_sweep
from distquant.store.trials import Trial


def check_report_folder(folder: Path) -> None:
    """One that the user has named. An earlier report there is replaced, and nothing else."""
    if folder.is_file():
        raise UserError(f"{folder} is a file. Give --out a folder for the report.")
    names = ("results.csv", "results.json", "summary.csv", "windows.csv", "table.md", "table.tex")
    taken = [] if (folder / "sites.csv").exists() else [n for n in names if (folder / n).exists()]
    if taken or is_run(folder) or is_sweep(folder):
        raise UserError(
            f"{folder} holds {taken[0] if taken else 'a run or a sweep'}. Use another --out."
        )


def write_report(folder: Path, trials: list[Trial]) -> None:
    """The `trials` are `comparable`."""
    from distquant.evaluation.report.page import write_page  # most commands need no matplotlib

    write_tables(folder, trials)
    write_page(folder, trials)
