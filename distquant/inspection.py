"""`distquant inspect` and `distquant verify`: looking at an output that is already written."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from distquant.claim import source_of
from distquant.config import Layout, VerifyConfig
from distquant.errors import UserError
from distquant.export_folder import RECORD, read_record
from distquant.files import damaged
from distquant.model.hub import locate
from distquant.model.source import open_source
from distquant.quant.plan import Plan, recipe_plan
from distquant.result import Result
from distquant.run import EXPORTS, MANIFEST, read_run, result_file, result_folder
from distquant.verification import check_units
from distquant.writers import writer_for
from distquant.writers.listing import Entry, list_tensor_files

_TENSOR_FILES = (".safetensors", ".pth", ".pt", ".bin")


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
    """An export, a file of one, a run, or any safetensors or torch files."""
    if not path.exists():
        raise UserError(f"There is no {path}. Pass an export, a run folder or a tensor file.")
    if (path / MANIFEST).is_file():
        return _inspect_run(path)
    path = path.absolute()
    if export := next((f for f in (path, *path.parents[:2]) if (f / RECORD).is_file()), None):
        record = read_record(export)
        _check_present(export, record)
        title = f"{record['target']}, {Plan.from_json(record['plan']).describe()}"
        entries = list(writer_for(record["target"]).contents(export))
        entries = [e for e in entries if (export / e.file).is_relative_to(path)]
        if entries:
            return Listing(title, entries)
    files = [f for f in (path.iterdir() if path.is_dir() else [path]) if f.suffix in _TENSOR_FILES]
    if not files:
        raise UserError(f"{path} holds no tensors. Pass an export, a run folder or a tensor file.")
    return Listing(str(path), list(list_tensor_files(files)))


def _inspect_run(folder: Path) -> Listing:
    run = read_run(folder)
    assert run.model is not None
    title = [f"Run of {run.model.name} in {run.model.dtype}"]
    title += [
        f"  {result_folder(n)}: {run.results[n].plan.describe()}" for n in run.finished_results()
    ]
    title += [f"  {export.relative_to(folder)}" for export in _exports_of(folder)]
    entries = [
        Entry(**(asdict(entry) | {"file": name}))
        for name in run.files
        if name.startswith(result_folder(""))
        for entry in list_tensor_files([folder / name])
    ]
    return Listing("\n".join(title), entries)


def verify(config: VerifyConfig) -> str:
    path = Path(config.path)
    if not (path / MANIFEST).is_file():
        return _verify_export(path, config)
    run = read_run(path)
    if bad := damaged(run.folder, run.files):
        raise UserError(f"{path}: {_some(bad)} missing or altered. Run the same command again.")
    lines = [f"{path}: its {len(run.files)} files are intact"]
    return "\n".join(lines + [_verify_export(export, config) for export in _exports_of(path)])


def _exports_of(run_folder: Path) -> list[Path]:
    return sorted(path for path in (run_folder / EXPORTS).glob("[!.]*") if path.is_dir())


def _verify_export(folder: Path, config: VerifyConfig) -> str:
    if not (folder / RECORD).is_file():
        raise UserError(f"{folder} has no {RECORD}. Pass a run folder or a finished export.")
    record = read_record(folder)
    _check_present(folder, record)
    if bad := damaged(folder, record["files"]):
        raise UserError(f"{folder}: {_some(bad)} truncated or altered. Export it again.")
    # A loader that takes every *.pth would take a stray one for a shard.
    names = {str(p.relative_to(folder)) for p in folder.rglob("*") if p.suffix in _TENSOR_FILES}
    if stray := sorted(names - record["files"].keys()):
        raise UserError(f"{folder}: {_some(stray)} no part of the export. Move that elsewhere.")
    tensors = sum(1 for _ in writer_for(record["target"]).contents(folder))
    intact = f"{folder}: its {len(record['files'])} files are intact, and hold {tensors} tensors"
    result = _origin(folder, record, config)
    if result is None:
        return f"{intact}. To compare their values too, pass --run (--model for a conversion)."
    units = [None, *range(result.arch.blocks)]
    check_units(record["target"], result, Layout(**record["layout"]), folder, units)
    return f"{intact}, whose values equal the {'run' if result.folder else 'model'}'s."


def _check_present(folder: Path, record: dict[str, Any]) -> None:
    if missing := [name for name in record["files"] if not (folder / name).is_file()]:
        raise UserError(f"{folder}: {_some(missing)} missing. Export it again.")


def _origin(folder: Path, record: dict[str, Any], config: VerifyConfig) -> Result | None:
    """The result that an export was made from, if it can be found."""
    plan = Plan.from_json(record["plan"])
    run_folder = Path(config.run) if config.run else folder.resolve().parent.parent
    if not config.run and not (
        folder.resolve().parent.name == EXPORTS and (run_folder / MANIFEST).exists()
    ):
        if config.model is None or plan != recipe_plan("float"):
            return None
        source = open_source(locate(config.model), record["dtype"])
        if source.fingerprint != record["model"]:
            raise UserError(f"{folder} was not made from {config.model}. Pass the original.")
        return Result(source, plan)
    run = read_run(run_folder)
    assert run.model is not None
    name = next((n for n in run.finished_results() if run.results[n].plan == plan), None)
    calibration = run.calibration.digest if run.calibration and plan.needs_statistics else None
    made_from = (record["model"], record["dtype"], record["calibration"])
    if name is None or made_from != (run.model.fingerprint, run.model.dtype, calibration):
        raise UserError(f"{folder} was not made from what {run_folder} now holds. Export it again.")
    if bad := run.lacks([result_file(name, index) for index in range(run.model.blocks)]):
        raise UserError(f"{run_folder}: {_some(bad)} missing or altered. Export it again.")
    return Result(source_of(run, config.model), plan, run.folder / result_folder(name))


def _some(names: list[str]) -> str:
    return f"{names[0]} is" if len(names) == 1 else f"{names[0]} and {len(names) - 1} more are"
