"""Writing a report on trials: tables for a spreadsheet and a paper, charts, and one HTML page.

A report's record lists the checksum of each of its files, so that the next report replaces those
files and none of the user's.
"""

from pathlib import Path

from distquant.base.files import (
    checksum,
    copy_permissions,
    leaf_paths,
    read_json,
    scratch_folder,
    write_json,
)
from distquant.base.paths import CHARTS, REPORT_PAGE, REPORT_RECORD, stays_inside
from distquant.errors import UserError
from distquant.evaluation.report.table_files import write_tables
from distquant.store.decision import Decision
from distquant.store.run import is_run
from distquant.store.sweep_folder import SweepFolder, is_sweep
from distquant.store.trials import Trial

# Every report writes these files, besides its charts.
_FILES = (
    "results.json",
    "results.csv",
    "summary.csv",
    "sites.csv",
    "windows.csv",
    "table.md",
    "table.tex",
    REPORT_PAGE,
)
_COPYING_SECONDS = 60  # Copying a folder may spread its files' times by this much.

# Each file has one checksum, or two while it is being replaced: the old and the new.
Checksums = dict[str, list[str]]


def check_report_folder(folder: Path) -> None:
    """Refuse an --out that is a file, a run or a sweep, or where a report would replace a file."""
    if folder.is_file():
        raise UserError(f"{folder} is a file. Give --out a folder for the report.")
    if is_run(folder) or is_sweep(folder):
        raise UserError(f"{folder} holds a run or a sweep. Use another --out.")
    check_replaceable(folder)


def check_replaceable(folder: Path, names: tuple[str, ...] = _FILES) -> None:
    """Refuse a folder in which one of these names is taken by a file of the user's."""
    written = _last_report(folder)
    for name in names:
        path = folder / name
        is_taken = path.exists() or path.is_symlink()
        if is_taken and not _is_as_written(path, written.get(name, [])):
            raise UserError(
                f"{folder} holds {name}, which distquant didn't write or which has changed since. "
                "The report would replace it. Move it, or use another --out."
            )


def write_report(
    folder: Path, trials: list[Trial], decisions: list[Decision] | None = None
) -> None:
    """Replace the report in a folder. The trials must have been through `make_comparable`.

    The page shows these `decisions` of `choose`, or by default the folder's own, if it is a sweep.
    """
    # The page imports matplotlib, which is slow to load, and which most commands don't need.
    from distquant.evaluation.report.page import write_page

    if decisions is None:
        decisions = SweepFolder(folder).decisions() if is_sweep(folder) else []
    with scratch_folder(folder / "report") as building:
        write_tables(building, trials)
        write_page(building, trials, folder, decisions)
        new_files = {name: [checksum(building / name)] for name in leaf_paths(building)}
        check_replaceable(folder, tuple(new_files))

        # If the job is killed from here on, the record still lists each file, whether old or new.
        old_files = _last_report(folder)
        all_files = {
            name: old_files.get(name, []) + new_files.get(name, [])
            for name in old_files | new_files
        }
        write_json(folder / REPORT_RECORD, {"files": all_files})

        for name in new_files:
            (folder / name).parent.mkdir(exist_ok=True)
            copy_permissions(folder / name, building / name)
            (building / name).replace(folder / name)
        for name in old_files.keys() - new_files.keys():
            if _is_as_written(folder / name, old_files[name]):
                (folder / name).unlink()
        write_json(folder / REPORT_RECORD, {"files": new_files})


def _last_report(folder: Path) -> Checksums:
    """Return the checksums of the files that the last report wrote in this folder."""
    try:
        files = read_json(folder / REPORT_RECORD)["files"]
    except (UserError, KeyError):
        return _unrecorded_report(folder)
    return {name: files[name] for name in files if stays_inside(name)}


def _unrecorded_report(folder: Path) -> Checksums:
    """Find the unedited files of a report by release 0.1.0, which kept no record of them."""
    page = folder / REPORT_PAGE
    if not page.is_file() or b"<title>distquant report" not in page.read_bytes():
        return {}
    charts = folder.glob(f"{CHARTS}/*_[0-9a-f][0-9a-f][0-9a-f][0-9a-f].*")
    names = [*_FILES, *(f"{CHARTS}/{chart.name}" for chart in charts)]

    # The page was written last, so a file that is much newer has been edited.
    edited_after = page.stat().st_mtime + _COPYING_SECONDS
    checksums = {}
    for name in names:
        path = folder / name
        if path.is_file() and path.stat().st_mtime < edited_after:
            checksums[name] = [checksum(path)]
    return checksums


def _is_as_written(path: Path, checksums: list[str]) -> bool:
    """Tell whether this is a plain file with one of these checksums."""
    return path.is_file() and not path.is_symlink() and checksum(path) in checksums
