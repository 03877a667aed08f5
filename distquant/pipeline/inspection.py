"""`distquant inspect` and `distquant verify`: looking at an output that is already written."""

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from distquant.base.files import damaged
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
from distquant.pipeline.export_folder import Record, changes_since, own_files, read_record
from distquant.pipeline.foreign import is_modelopts, verify_modelopts
from distquant.quant.plan import FLOAT_PLAN, Plan
from distquant.store.claim import source_of
from distquant.store.result import Result
from distquant.store.run import Run, is_run, read_run
from distquant.store.study import Study, is_sweep
from distquant.store.trials import read_trial, trial_files
from distquant.writers import writer_for
from distquant.writers.listing import Entry, list_tensor_files
from distquant.writers.verification import check_units

_TENSOR_FILES = (".safetensors", ".pth", ".pt", ".bin", ".npz")
_TRAINER_FILE = "training_args.bin"  # beside many a model's weights, and no tensor file
# What a reader raises on a file that isn't as its writer left it.
_MISREAD = (
    *(LookupError, ValueError, TypeError, AttributeError, RuntimeError, EOFError),
    *(FileNotFoundError, zipfile.BadZipFile),
)


@dataclass(frozen=True)
class Listing:
    title: str
    entries: list[Entry]

    def to_json(self) -> dict[str, Any]:
        return {"title": self.title, "tensors": [asdict(entry) for entry in self.entries]}

    def to_text(self) -> str:
        rows = [("file", "tensor", "type", "shape", "size", "scales")]
        for e in self.entries:
            scales = " to ".join(dict.fromkeys(f"{s:.4g}" for s in e.scales or ()))
            rows.append((e.file, e.name, e.dtype, str(list(e.shape)), decimal(e.size), scales))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        total = f"{len(self.entries)} tensors, {decimal(sum(e.size for e in self.entries))}"
        return "\n".join([self.title, *table, total])


def inspect(path: Path) -> Listing:
    """An export, a file of one, a run, or any safetensors, torch or npz files."""
    if not path.exists():
        raise UserError(f"There is no {path}. Pass an export, a run folder or a tensor file.")
    if is_run(path):
        return _inspect_run(path)
    real = path.resolve()
    if export := next((f for f in (real, *real.parents[:2]) if (f / RECORD).is_file()), None):
        record = _open_record(export)
        entries = [e for e in _contents(export, record) if (export / e.file).is_relative_to(real)]
        if entries:
            title = f"{record['target']}, {Plan.from_json(record['plan']).describe()}"
            return Listing(title, entries)
        if str(real.relative_to(export)) in record["files"]:
            raise UserError(f"{path} has no tensors of its own to list. Pass its export, {export}.")
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    files = [f for f in files if f.suffix in _TENSOR_FILES and f.name != _TRAINER_FILE]
    if not files:
        raise UserError(
            f"{path} is no export, run folder or tensor file ({', '.join(_TENSOR_FILES)}), and "
            "holds none. Pass one of those."
        )
    return Listing(str(path), [entry for file in files for entry in _list_file(file)])


def _list_file(path: Path) -> list[Entry]:
    with _reading(path, "Pass a file of named tensors, or write this one again."):
        return list(list_tensor_files([path]))


def _inspect_run(folder: Path) -> Listing:
    run = read_run(folder)
    assert run.model is not None
    title = [f"Run of {run.model.name} in {run.model.dtype}"]
    for name, result in run.results.items():
        state = "" if name in run.finished_results() else " (unfinished)"
        title.append(f"  {result_folder(name)}: {result.plan.describe()}{state}")
    title += [f"  {export.relative_to(folder)}" for export in _exports_of(folder)]
    entries = [
        replace(entry, file=name)
        for name in run.files
        if name.startswith(result_folder(""))
        for entry in _list_file(folder / name)
    ]
    return Listing("\n".join(title), entries)


def verify(config: VerifyConfig) -> str:
    path = Path(config.path)
    if is_sweep(path):
        return _verify_sweep(path, config)
    if not is_run(path):
        return _verify_export(path, config)
    run = read_run(path)
    _check_run(run, path)
    unfinished = _unfinished(run) + [f"{EXPORTS}/{name}" for name in run.awaited]
    # A job that chooses layers lists no result until it has chosen. A sweep's runs may need none.
    is_sweeps = path.resolve().parent.name == CALIBRATIONS
    has_nothing = run.has_work and not run.results and not is_sweeps
    if has_nothing or (run.awaited and not _exports_of(path)):
        raise UserError(f"{path}: its job is unfinished. Run the same command again.")
    lines = [f"{path}: its {len(run.files)} files are intact"]
    lines += [f"{path / name}: unfinished, so not checked" for name in unfinished]
    lines += [_verify_export(e, replace(config, run=config.path)) for e in _exports_of(path)]
    # An export that is gone is no failure, since users move exports away.
    gone = [path / EXPORTS / name for name in run.exports if not (path / EXPORTS / name).exists()]
    lines += [f"{export}: no longer there, so not checked" for export in gone]
    return "\n".join(lines if len(lines) > 1 else [*lines, "It holds no export."])


def _verify_sweep(path: Path, config: VerifyConfig) -> str:
    files, runs = trial_files(path), Study(path).runs()
    if bad := [file.name for file in files if read_trial(file) is None]:
        raise UserError(f"{path}: {_some(bad)} damaged. Run the same sweep again.")
    for place, run in runs.items():
        _check_run(run, path / place)
    lines = [f"{path}: its {len(files)} scores and {len(runs)} calibrations are intact"]
    return "\n".join([*lines, *(_verify_export(export, config) for export in _exports_of(path))])


def _check_run(run: Run, path: Path) -> None:
    again = "Run the same command again."
    manifest, spare = (
        p.read_bytes() if p.is_file() else None for p in (path / MANIFEST, path / SPARE)
    )
    if spare is not None and manifest != spare:
        raise UserError(f"{path}: {MANIFEST} is missing, or differs from its spare. {again}")
    if bad := damaged(path, run.files):
        raise UserError(f"{path}: {_some(bad)} missing or altered. {again}")
    if not run.finished_results() and (unfinished := _unfinished(run)):
        raise UserError(f"{path}: {_some(unfinished)} unfinished. {again}")
    # An unfinished result may hold a block that its job didn't live to list.
    own = (f"{CALIBRATION}/", *(f"{result_folder(n)}/" for n in run.finished_results()))
    if stray := [n for n in _files_in(path) if n.startswith(own) and n not in run.files]:
        raise UserError(f"{path}: {_some(stray)} no part of the run. Move that elsewhere.")


def _unfinished(run: Run) -> list[str]:
    return [result_folder(name) for name in run.results if name not in run.finished_results()]


def _exports_of(run_folder: Path) -> list[Path]:
    return sorted(path for path in (run_folder / EXPORTS).glob("[!.]*") if path.is_dir())


def _verify_export(folder: Path, config: VerifyConfig) -> str:
    if not (folder / RECORD).is_file():
        if is_modelopts(folder):
            return verify_modelopts(folder)
        raise UserError(f"There is no {folder / RECORD}. Pass a run folder or a finished export.")
    record = _open_record(folder)
    if bad := damaged(folder, record["files"]):
        raise UserError(f"{folder}: {_some(bad)} truncated or altered. Export it again.")
    # Loaders pick files by pattern. `kept` are those that `compat` found there before the export.
    listed = {*own_files(record), *record.get("kept", ())}
    if stray := [name for name in _files_in(folder) if name not in listed]:
        raise UserError(f"{folder}: {_some(stray)} no part of the export. Move that elsewhere.")
    tensors = len(_contents(folder, record))
    intact = f"{folder}: its {len(record['files'])} files are intact, and hold {tensors} tensors"
    result = _origin(folder, record, config)
    if result is None:
        return f"{intact}. To compare their values too, pass --run (--model for a conversion)."
    units = [None, *range(result.arch.blocks)]
    with _reading(folder, "Export it again."):
        check_units(record["target"], result, LayoutOptions(**record["layout"]), folder, units)
    return f"{intact}, whose values equal the {'run' if result.folder else 'model'}'s."


def _files_in(folder: Path) -> list[str]:
    """A folder's files, leaving out those that file managers hide there, which no loader takes."""
    paths = (path for path in folder.rglob("*") if not path.is_dir())
    shown = (p for p in paths if not p.name.startswith(".") or p.suffix in _TENSOR_FILES)
    names = (str(path.relative_to(folder)) for path in shown)
    return sorted(name for name in names if not is_lock(name))


@contextmanager
def _reading(path: Path, remedy: str) -> Iterator[None]:
    try:
        yield
    except _MISREAD as error:
        raise UserError(f"Can't read {path} ({first_line(error)}). {remedy}") from None


def _open_record(folder: Path) -> Record:
    """An export's record, if it makes sense and the files that it lists are there."""
    record = read_record(folder)
    with _reading(folder / RECORD, "It is damaged, or from a later release of distquant."):
        if record["target"] not in TARGETS:
            raise ValueError(f"no target is called {record['target']}")
        Plan.from_json(record["plan"]), LayoutOptions(**record["layout"])
        missing = [name for name, _ in record["files"].items() if not (folder / name).is_file()]
    if missing:
        raise UserError(f"{folder}: {_some(missing)} missing. Export it again.")
    return record


def _contents(folder: Path, record: Record) -> list[Entry]:
    try:
        with _reading(folder, "Export it again."):
            return list(writer_for(record["target"]).contents(folder))
    except UserError:
        if bad := damaged(folder, record["files"]):
            raise UserError(
                f"{folder}: {_some(bad)} truncated or altered. Export it again."
            ) from None
        raise


def _origin(folder: Path, record: Record, config: VerifyConfig) -> Result | None:
    """The result that an export was made from, if it can be found."""
    plan, parent = Plan.from_json(record["plan"]), folder.resolve().parent
    if config.run:
        return _stored_result(folder, record, Path(config.run), config.model)
    if parent.name == EXPORTS and (is_run(parent.parent) or is_sweep(parent.parent)):
        return _stored_result(folder, record, parent.parent, config.model)
    if config.model is None:
        return None
    if plan != FLOAT_PLAN or record.get("rotation"):
        raise UserError(f"{folder} is no conversion, so --model alone can't check it. Pass --run.")
    source = open_source(locate(config.model), record["dtype"])
    if source.fingerprint != record["model"]:
        raise UserError(f"{folder} was not made from {config.model}. Pass the original.")
    return Result(source, plan)


def _stored_result(folder: Path, record: Record, place: Path, model: str | None) -> Result:
    """`place` is a run, or a sweep."""
    plan = Plan.from_json(record["plan"])
    runs = Study(place).runs().values() if is_sweep(place) else [read_run(place)]
    held = ((r, n) for r in runs for n in r.finished_results() if r.results[n].plan == plan)
    if not (found := next((each for each in held if not changes_since(record, each[0])), None)):
        raise UserError(
            f"By its {RECORD}, {folder} was not made from what {place} now holds. Pass its "
            "own --run, or export it again."
        )
    run, name = found
    # The run's copy of the checksums also covers what no reader yields: settings, the tokenizer,
    # and tensors that are stored more than once.
    for known in run.exports.values():
        bad = sorted({file for file, _ in known["files"].items() ^ record["files"].items()})
        if bad and known | {"files": None} == record | {"files": None}:
            raise UserError(f"{folder}: {_some(bad)} not as the run wrote it. Export it again.")
    if bad := run.lacks(run.result_files(name)):
        raise UserError(f"{run.folder}: {_some(bad)} missing or altered. Export it again.")
    return Result(source_of(run, model), plan, run.folder / result_folder(name))


def _some(names: list[str]) -> str:
    return f"{names[0]} is" if len(names) == 1 else f"{names[0]} and {len(names) - 1} more are"
