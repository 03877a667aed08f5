"""`distquant inspect` and `distquant verify`: listing and checking what is already written."""

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from distquant.base.columns import align_columns
from distquant.base.files import damaged_files
from distquant.base.paths import (
    CALIBRATION,
    CALIBRATIONS,
    EXPORTS,
    MANIFEST,
    RECORD,
    SPARE,
    is_lock,
    result_folder,
)
from distquant.config import TARGETS, LayoutOptions, VerifyConfig
from distquant.errors import UserError, first_line
from distquant.model.formats.hub import locate
from distquant.model.opening import open_source
from distquant.pipeline.export_folder import Record, changes_since, export_file_names, read_record
from distquant.pipeline.third_party import is_modelopt_checkpoint, verify_modelopt_checkpoint
from distquant.quant.plan import FLOAT_PLAN, Plan
from distquant.store.claim import open_model_of_run
from distquant.store.result import Result
from distquant.store.run import Run, is_run, read_run
from distquant.store.sweep_folder import SweepFolder, is_sweep
from distquant.store.trials import read_trial, trial_files
from distquant.writers import writer_for
from distquant.writers.gguf import is_gguf, list_gguf_file
from distquant.writers.listing import Entry, list_tensor_files
from distquant.writers.verification import check_units

_TENSOR_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin", ".npz", ".gguf")
_TRAINER_FILE = "training_args.bin"  # It lies beside many a model's weights, and holds no tensors.
# A target's reader raises one of these on a file that isn't as its writer left it.
_READ_ERRORS = (
    LookupError,
    ValueError,
    TypeError,
    AttributeError,
    RuntimeError,
    EOFError,
    FileNotFoundError,
    zipfile.BadZipFile,
)
_EXPORT_AGAIN = "Export it again."
_RUN_AGAIN = "Run the same command again."


@dataclass(frozen=True)
class Listing:
    """What `inspect` shows: a title, and an entry for each tensor."""

    title: str
    entries: list[Entry]

    def to_json(self) -> dict[str, Any]:
        return {"title": self.title, "tensors": [asdict(entry) for entry in self.entries]}

    def to_text(self) -> str:
        """Format the tensors as a table with aligned columns, followed by their total size."""
        rows = [["file", "tensor", "type", "shape", "size", "scales"]]
        rows += [_entry_cells(entry) for entry in self.entries]
        total_bytes = sum(entry.size for entry in self.entries)
        total = f"{len(self.entries)} tensors, {decimal(total_bytes)}"
        return "\n".join([self.title, *align_columns(rows), total])


def _entry_cells(entry: Entry) -> list[str]:
    """Format one tensor's row. Its scales show as a range, or as one number if they are equal."""
    scale_range = ""
    if entry.scales:
        least, greatest = (f"{scale:.4g}" for scale in entry.scales)
        scale_range = least if least == greatest else f"{least} to {greatest}"
    shape = str(list(entry.shape))
    return [entry.file, entry.name, entry.dtype, shape, decimal(entry.size), scale_range]


def inspect(path: Path) -> Listing:
    """List the tensors of a run, an export, one file of an export, or any tensor files."""
    if not path.exists():
        raise UserError(f"There is no {path}. Pass an export, a run folder or a tensor file.")
    if is_run(path):
        return _inspect_run(path)
    return _inspect_export(path) or _inspect_files(path)


def _inspect_run(folder: Path) -> Listing:
    """List the tensors of a run's results, under a title that names its results and exports."""
    run = read_run(folder)
    assert run.model is not None
    title_lines = [f"Run of {run.model.name} in {run.model.dtype}"]
    for name, result in run.results.items():
        state = "" if name in run.finished_results() else " (unfinished)"
        title_lines.append(f"  {result_folder(name)}: {result.plan.describe()}{state}")
    title_lines += [f"  {export.relative_to(folder)}" for export in _export_folders(folder)]

    entries = []
    for name in run.files:
        if name.startswith(result_folder("")):
            entries += [replace(entry, file=name) for entry in _list_file(folder / name)]
    return Listing("\n".join(title_lines), entries)


def _inspect_export(path: Path) -> Listing | None:
    """List the tensors at or below a path in one of our exports. Return None for other paths."""
    real_path = path.resolve()
    candidates = (real_path, *real_path.parents[:2])
    export = next((folder for folder in candidates if (folder / RECORD).is_file()), None)
    if export is None:
        return None

    record = _open_record(export)
    all_entries = _list_export(export, record)
    entries = [entry for entry in all_entries if (export / entry.file).is_relative_to(real_path)]
    if entries:
        plan = Plan.from_json(record["plan"])
        return Listing(f"{record['target']}, {plan.describe()}", entries)
    if str(real_path.relative_to(export)) in record["files"]:
        raise UserError(f"{path} has no tensors of its own to list. Pass its export, {export}.")
    return None


def _inspect_files(path: Path) -> Listing:
    """List the tensors of one safetensors, torch, npz or GGUF file, or of all those in a folder."""
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    files = [
        file for file in files if file.suffix in _TENSOR_SUFFIXES and file.name != _TRAINER_FILE
    ]
    if not files:
        raise UserError(
            f"{path} is no export, run folder or tensor file ({', '.join(_TENSOR_SUFFIXES)}), and "
            "holds none. Pass one of those."
        )
    entries = []
    for file in files:
        entries += _list_file(file)
    return Listing(str(path), entries)


def _list_file(path: Path) -> list[Entry]:
    if is_gguf(path):
        return list(list_gguf_file(path))
    with _explaining_read_errors(path, "Pass a file of named tensors, or write this one again."):
        return list(list_tensor_files([path]))


def _list_export(folder: Path, record: Record) -> list[Entry]:
    """List an export's tensors. If that fails, blame a damaged file where there is one."""
    try:
        with _explaining_read_errors(folder, _EXPORT_AGAIN):
            return list(writer_for(record["target"]).contents(folder))
    except UserError:
        _check_checksums(folder, record)
        raise


def verify(config: VerifyConfig) -> str:
    """Check a sweep, a run or an export, and describe what holds. Raise at the first fault."""
    path = Path(config.path)
    if is_sweep(path):
        return _verify_sweep(path, config)
    if is_run(path):
        return _verify_run(path, config)
    return _verify_export(path, config)


def _verify_sweep(folder: Path, config: VerifyConfig) -> str:
    """Check a sweep's scores, each of its runs, and its exports."""
    score_files = trial_files(folder)
    runs = SweepFolder(folder).runs()
    unreadable = [file.name for file in score_files if read_trial(file) is None]
    if unreadable:
        raise UserError(f"{folder}: {_names_are(unreadable)} damaged. Run the same sweep again.")
    for relative_path, run in runs.items():
        _check_run_files(run, folder / relative_path)

    lines = [f"{folder}: its {len(score_files)} scores and {len(runs)} calibrations are intact"]
    lines += [_verify_export(export, config) for export in _export_folders(folder)]
    return "\n".join(lines)


def _verify_run(folder: Path, config: VerifyConfig) -> str:
    """Check a run's files, and each of its exports against the result that it was made from."""
    run = read_run(folder)
    _check_run_files(run, folder)
    export_folders = _export_folders(folder)

    # A job that chooses layers lists no result until it has chosen. A sweep's runs may need none.
    is_in_a_sweep = folder.resolve().parent.name == CALIBRATIONS
    stopped_before_a_result = run.has_work and not run.results and not is_in_a_sweep
    stopped_before_an_export = run.awaited and not export_folders
    if stopped_before_a_result or stopped_before_an_export:
        raise UserError(f"{folder}: its job is unfinished. {_RUN_AGAIN}")

    unfinished = _unfinished_results(run) + [f"{EXPORTS}/{name}" for name in run.awaited]
    details = [f"{folder / name}: unfinished, so not checked" for name in unfinished]
    for export in export_folders:
        details.append(_verify_export(export, replace(config, run=config.path)))
    for name in run.exports:
        # An export that is gone is no failure, since users move exports away.
        if not (folder / EXPORTS / name).exists():
            details.append(f"{folder / EXPORTS / name}: no longer there, so not checked")
    if not details:
        details.append("It holds no export.")
    return "\n".join([f"{folder}: its {len(run.files)} files are intact", *details])


def _check_run_files(run: Run, folder: Path) -> None:
    """Refuse a run with a damaged or stray file, or whose results are all unfinished."""
    manifest = folder / MANIFEST
    spare = folder / SPARE
    if spare.is_file() and not (manifest.is_file() and manifest.read_bytes() == spare.read_bytes()):
        raise UserError(f"{folder}: {MANIFEST} is missing, or differs from its spare. {_RUN_AGAIN}")

    altered = damaged_files(folder, run.files)
    if altered:
        raise UserError(f"{folder}: {_names_are(altered)} missing or altered. {_RUN_AGAIN}")
    finished = run.finished_results()
    if run.results and not finished:
        raise UserError(
            f"{folder}: {_names_are(_unfinished_results(run))} unfinished. {_RUN_AGAIN}"
        )

    # An unfinished result may hold a block that its job didn't live to list, so it is left out.
    complete_folders = (f"{CALIBRATION}/", *(f"{result_folder(name)}/" for name in finished))
    stray = [
        name
        for name in _visible_files(folder)
        if name.startswith(complete_folders) and name not in run.files
    ]
    if stray:
        raise UserError(f"{folder}: {_names_are(stray)} no part of the run. Move that elsewhere.")


def _verify_export(folder: Path, config: VerifyConfig) -> str:
    """Check an export's files, and compare its values with their origin if that can be found."""
    if not (folder / RECORD).is_file():
        if is_modelopt_checkpoint(folder):
            return verify_modelopt_checkpoint(folder)
        raise UserError(f"There is no {folder / RECORD}. Pass a run folder or a finished export.")
    record = _open_record(folder)
    _check_checksums(folder, record)

    # Loaders pick files by pattern, so a stray file is a fault. But `compat` may have written
    # beside files of the user's, which the record lists as `kept`.
    expected = {*export_file_names(record), *record.get("kept", ())}
    stray = [name for name in _visible_files(folder) if name not in expected]
    if stray:
        raise UserError(
            f"{folder}: {_names_are(stray)} no part of the export. Move that elsewhere."
        )

    tensors = len(_list_export(folder, record))
    intact = f"{folder}: its {len(record['files'])} files are intact, and hold {tensors} tensors"
    result = _find_origin(folder, record, config)
    if result is None:
        return f"{intact}. To compare their values too, pass --run (--model for a conversion)."

    units = [None, *range(result.arch.blocks)]  # None stands for the tensors outside the blocks.
    with _explaining_read_errors(folder, _EXPORT_AGAIN):
        check_units(record["target"], result, LayoutOptions(**record["layout"]), folder, units)
    origin = "run" if result.folder else "model"
    return f"{intact}, whose values equal the {origin}'s."


def _find_origin(folder: Path, record: Record, config: VerifyConfig) -> Result | None:
    """Return the result that an export was made from, or None if nothing says where to look.

    It is looked for in --run, then in the run or sweep that holds the export, and then in --model.
    """
    if config.run:
        return _find_stored_result(folder, record, Path(config.run), config.model)
    parent = folder.resolve().parent
    if parent.name == EXPORTS and (is_run(parent.parent) or is_sweep(parent.parent)):
        return _find_stored_result(folder, record, parent.parent, config.model)
    if config.model is None:
        return None

    plan = Plan.from_json(record["plan"])
    if plan != FLOAT_PLAN or record.get("rotation"):
        raise UserError(f"{folder} is no conversion, so --model alone can't check it. Pass --run.")
    source = open_source(locate(config.model), record["dtype"])
    if source.fingerprint != record["model"]:
        raise UserError(f"{folder} was not made from {config.model}. Pass the original.")
    return Result(source, plan)


def _find_stored_result(
    folder: Path, record: Record, run_or_sweep: Path, model: str | None
) -> Result:
    """Return the intact result that an export was made from, or refuse if there is none."""
    plan = Plan.from_json(record["plan"])
    if is_sweep(run_or_sweep):
        runs = list(SweepFolder(run_or_sweep).runs().values())
    else:
        runs = [read_run(run_or_sweep)]

    for run in runs:
        name = run.result_named(plan)
        if name is None or name not in run.finished_results() or changes_since(record, run):
            continue
        _check_against_checksums_in_run(folder, record, run)
        lacking = run.missing_or_damaged(run.result_files(name))
        if lacking:
            raise UserError(
                f"{run.folder}: {_names_are(lacking)} missing or altered. {_EXPORT_AGAIN}"
            )
        return Result(open_model_of_run(run, model), plan, run.folder / result_folder(name))

    raise UserError(
        f"By its {RECORD}, {folder} was not made from what {run_or_sweep} now holds. Pass its "
        "own --run, or export it again."
    )


def _check_against_checksums_in_run(folder: Path, record: Record, run: Run) -> None:
    """Refuse an export whose record lists other checksums than the run's copy of that record.

    This covers what no comparison of values does: settings, the tokenizer, and tensors that are
    stored more than once.
    """
    for record_in_run in run.exports.values():
        is_same_export = record_in_run | {"files": None} == record | {"files": None}
        if not is_same_export:
            continue
        mismatches = record_in_run["files"].items() ^ record["files"].items()
        names = sorted({name for name, _ in mismatches})
        if names:
            raise UserError(
                f"{folder}: {_names_are(names)} not as the run wrote it. {_EXPORT_AGAIN}"
            )


def _open_record(folder: Path) -> Record:
    """Read an export's record. Refuse an unknown target or layout, and any missing file."""
    record = read_record(folder)
    remedy = "It is damaged, or from a later release of distquant."
    with _explaining_read_errors(folder / RECORD, remedy):
        if record["target"] not in TARGETS:
            raise ValueError(f"no target is called {record['target']}")
        LayoutOptions(**record["layout"])  # This raises if the layout has an unknown key.
    missing = [name for name in record["files"] if not (folder / name).is_file()]
    if missing:
        raise UserError(f"{folder}: {_names_are(missing)} missing. {_EXPORT_AGAIN}")
    return record


def _check_checksums(folder: Path, record: Record) -> None:
    """Refuse an export if any of its files fails the checksum in its record."""
    altered = damaged_files(folder, record["files"])
    if altered:
        raise UserError(f"{folder}: {_names_are(altered)} truncated or altered. {_EXPORT_AGAIN}")


def _unfinished_results(run: Run) -> list[str]:
    """List the folders of the run's results that lack some block."""
    finished = run.finished_results()
    return [result_folder(name) for name in run.results if name not in finished]


def _export_folders(run_or_sweep: Path) -> list[Path]:
    """List the folders under `exports/`, without hidden ones that are still being built."""
    return sorted(path for path in (run_or_sweep / EXPORTS).glob("[!.]*") if path.is_dir())


def _visible_files(folder: Path) -> list[str]:
    """List the files below a folder, but not locks, nor hidden files that no loader would take."""
    names = []
    for path in folder.rglob("*"):
        name = str(path.relative_to(folder))
        is_ignored = path.name.startswith(".") and path.suffix not in _TENSOR_SUFFIXES
        if not (path.is_dir() or is_ignored or is_lock(name)):
            names.append(name)
    return sorted(names)


@contextmanager
def _explaining_read_errors(path: Path, remedy: str) -> Iterator[None]:
    """Turn the errors of reading a malformed file into a message with this remedy."""
    try:
        yield
    except _READ_ERRORS as error:
        raise UserError(f"Can't read {path} ({first_line(error)}). {remedy}") from None


def _names_are(names: list[str]) -> str:
    """Start a sentence about some files: `a is`, or `a and 2 more are`."""
    if len(names) == 1:
        return f"{names[0]} is"
    return f"{names[0]} and {len(names) - 1} more are"
