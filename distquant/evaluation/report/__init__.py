"""Trials as tables for a terminal, a spreadsheet and a paper, as charts, and as one page.

A report's record lists the checksum of each of its files, so that the next report replaces those
and none of the user's.
"""

from contextlib import suppress
from pathlib import Path

from distquant.base.files import (
    checksum,
    copy_access,
    entries,
    read_json,
    scratch_folder,
    write_json,
)
from distquant.base.paths import CHARTS, REPORT_PAGE, REPORT_RECORD, stays_inside
from distquant.errors import UserError
from distquant.evaluation.report.tables import write_tables
from distquant.store.run import is_run
from distquant.store.study import is_sweep
from distquant.store.trials import Trial

_TABLES = ("results.json", "results.csv", "summary.csv", "sites.csv", "windows.csv")
_FILES = (*_TABLES, "table.md", "table.tex", REPORT_PAGE)
_COPYING_SECONDS = 60  # by which a copy of a folder may have spread its files' times

Checksums = dict[str, list[str]]  # by file; it has two while it is being replaced


def check_report_folder(folder: Path) -> None:
    """Refuse a folder that the user has named, unless a report can go there."""
    if folder.is_file():
        raise UserError(f"{folder} is a file. Give --out a folder for the report.")
    if is_run(folder) or is_sweep(folder):
        raise UserError(f"{folder} holds a run or a sweep. Use another --out.")
    check_replaceable(folder)


def check_replaceable(folder: Path, names: tuple[str, ...] = _FILES) -> None:
    """Refuse a folder in which one of these names is taken by a file of the user's."""
    written = _written(folder)
    for name in names:
        path = folder / name
        if (path.exists() or path.is_symlink()) and not _is_as_written(path, written.get(name)):
            raise UserError(
                f"{folder} holds {name}, which distquant didn't write or which has changed since. "
                "The report would replace it. Move it, or use another --out."
            )


def write_report(folder: Path, trials: list[Trial]) -> None:
    """The `trials` are `comparable`."""
    from distquant.evaluation.report.page import write_page  # most commands need no matplotlib

    with scratch_folder(folder / "report") as building:
        write_tables(building, trials)
        write_page(building, trials, folder)
        new = {name: [checksum(building / name)] for name in entries(building)}
        check_replaceable(folder, tuple(new))
        old = _written(folder)
        # If the job is killed from here on, the record knows each file, be it old or new.
        both = {name: old.get(name, []) + new.get(name, []) for name in old | new}
        write_json(folder / REPORT_RECORD, {"files": both})
        for name in new:
            (folder / name).parent.mkdir(exist_ok=True)
            copy_access(folder / name, building / name)
            (building / name).replace(folder / name)
        for name in old.keys() - new.keys():
            if _is_as_written(folder / name, old[name]):
                (folder / name).unlink()
        write_json(folder / REPORT_RECORD, {"files": new})


def _written(folder: Path) -> Checksums:
    """What the last report wrote in the folder."""
    with suppress(UserError, KeyError):
        files = read_json(folder / REPORT_RECORD)["files"]
        return {name: files[name] for name in files if stays_inside(name)}
    # Version 0.1.0 kept no record, and its report is known by the page's title.
    page = folder / REPORT_PAGE
    if not (page.is_file() and b"<title>distquant report" in page.read_bytes()):
        return {}
    charts = folder.glob(f"{CHARTS}/*_{'[0-9a-f]' * 4}.*")
    names = [*_FILES, *(f"{CHARTS}/{chart.name}" for chart in charts)]
    # The page was written last, so a file that is much newer has been edited.
    latest = page.stat().st_mtime + _COPYING_SECONDS
    paths = {name: folder / name for name in names if (folder / name).is_file()}
    return {name: [checksum(path)] for name, path in paths.items() if path.stat().st_mtime < latest}


def _is_as_written(path: Path, checksums: list[str] | None) -> bool:
    return path.is_file() and not path.is_symlink() and checksum(path) in (checksums or ())
