"""`distquant eval FOLDER... --reference MODEL`: anyone's checkpoints, side by side on the ring."""

from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from distquant.base.files import folder_bytes
from distquant.config import DataOptions, EvalConfig, group
from distquant.config.arguments import as_command
from distquant.engine.jobs.scoring import Variant, score
from distquant.engine.pool import Supervisor
from distquant.errors import UserError
from distquant.evaluation import gate, provenance
from distquant.evaluation.report import check_report_folder, write_report
from distquant.evaluation.texts import read_text
from distquant.model.formats.checkpoint import files_of
from distquant.model.formats.hub import locate
from distquant.model.opening import open_source
from distquant.model.source import Source
from distquant.quant.figures import Figures, mean_and_error
from distquant.quant.served import served
from distquant.store.run import is_run
from distquant.store.trials import Trial

REPORT_FOLDER = "distquant-eval"
MAX_FOLDERS = 100


@dataclass(frozen=True, kw_only=True)
class CheckpointScores(Figures):
    folder: str
    formats: str
    windows: int
    seq_len: int
    # Its KL less the first folder's. Both saw the same windows, so the error is a paired one.
    kl_difference: float | None
    kl_difference_stderr: float | None
    gate: str | None  # why it failed --max-kl


def compare(config: EvalConfig) -> list[CheckpointScores]:
    names = [config.run, *config.others]
    _check_options(config, names)
    located = locate(str(config.reference), config.cache_dir)
    # The text is checked from the model's small files, before its weights are fetched.
    outline = open_source(located, config.dtype or "float32", weights=False, to_quantize=False)
    text = read_text(group(config, DataOptions), outline, config.trust_remote_code)
    reference = open_source(located, config.dtype or "float32", to_quantize=False)
    models = [served(_open(name, reference, config)) for name in names]
    variants = [Variant(model.plan, served=model) for model in models]
    with Supervisor(config, reference.arch.blocks) as workers, TemporaryDirectory() as scratch:
        found = list(score(variants, text.batches, reference, Path(scratch), workers))
    facts = provenance.of_source(reference)
    facts |= provenance.of_scoring(text, workers, as_command("eval", config))
    rows, trials = list[CheckpointScores](), list[Trial]()
    for name, model, scored in zip(names, models, found, strict=True):
        if scored.figures is None:
            raise UserError(f"{name}: {scored.failure}")
        figures = replace(scored.figures, size_bytes=_size(model.source))
        pairs = zip(scored.windows, found[0].windows, strict=True)
        difference, error = mean_and_error([own.kl - first.kl for own, first in pairs])
        rows.append(
            CheckpointScores(
                **vars(figures),
                folder=name,
                formats=model.formats,
                windows=len(text.windows),
                seq_len=len(text.windows[0]),
                kl_difference=difference if trials else None,
                kl_difference_stderr=error if trials else None,
                gate=gate.verdict(name, scored, config.max_kl, model.source.arch, None),
            )
        )
        options = {"model": located.name, "recipe": model.formats}
        score_of: Any = {"figures": figures, "windows": scored.windows, "test": text.name}
        trials.append(Trial(name=name, options=options, facts=facts, **score_of))
    if folder := report_folder(config):
        write_report(folder, trials)
    return rows


def report_folder(config: EvalConfig) -> Path | None:
    return Path(config.out or REPORT_FOLDER) if config.out or config.others else None


def _check_options(config: EvalConfig, names: list[str]) -> None:
    if config.recipe or config.model:
        raise UserError("--recipe and --model are for a run. With --reference, leave them out.")
    if len(names) > MAX_FOLDERS:
        raise UserError(f"`eval` takes {MAX_FOLDERS} folders at most. Split them.")
    if run := next((name for name in names if is_run(Path(name))), None):
        raise UserError(f"{run} is a run. With --reference, give a folder in {run}/exports.")
    if folder := report_folder(config):
        check_report_folder(folder)


def _open(name: str, reference: Source, config: EvalConfig) -> Source:
    source = open_source(locate(name, config.cache_dir), reference.dtype_name, to_quantize=False)
    for size in ("model_type", "blocks", "hidden_size", "vocab_size"):
        if (own := getattr(source.arch, size)) != (wanted := getattr(reference.arch, size)):
            raise UserError(
                f"{name} has {size} {own}, and {config.reference} has {wanted}. Give as "
                "--reference the model that it was made from."
            )
    return source


def _size(source: Source) -> int:
    """A hub model's cache may hold other files too, so this counts those of its weights."""
    if source.location.revision is None:
        return folder_bytes(source.location.folder)
    files = {read.path for stored in source.checkpoint.values() for read in files_of(stored)}
    return sum(path.stat().st_size for path in files)
