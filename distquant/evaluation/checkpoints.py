"""`distquant eval FOLDER... --reference MODEL`: anyone's checkpoints, side by side on the ring."""

from dataclasses import dataclass, replace
from pathlib import Path

from distquant.base.files import folder_bytes
from distquant.config import DataOptions, EvalConfig, group
from distquant.config.arguments import as_command
from distquant.engine.jobs.readers import Checkpoint
from distquant.engine.pool import Supervisor
from distquant.errors import UserError
from distquant.evaluation import facts, gate
from distquant.evaluation.report import check_report_folder, write_report
from distquant.evaluation.scoring import Reference, Subject, score
from distquant.evaluation.texts import read_text
from distquant.model.formats.checkpoint import files_of
from distquant.model.formats.hub import locate
from distquant.model.opening import open_source
from distquant.model.source import Source
from distquant.quant.figures import Figures, mean_and_error
from distquant.quant.served import Served, served
from distquant.store.run import is_run
from distquant.store.scores import Score
from distquant.store.texts import Text
from distquant.store.trials import Trial

REPORT_FOLDER = "distquant-eval"
MAX_FOLDERS = 100


@dataclass(frozen=True, kw_only=True)
class CheckpointScores(Figures):
    """A checkpoint's score, as `eval --json` prints it and `distquant.evaluate` returns it."""

    folder: str
    formats: str
    windows: int
    seq_len: int
    # Its KL minus the first folder's. Both saw the same windows, so the error is a paired one.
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
    source = open_source(located, config.dtype or "float32", to_quantize=False)
    models = [served(_open(name, source, config)) for name in names]
    subjects = [Subject(Checkpoint(model.plan, model), _size(model.source)) for model in models]
    with Supervisor(config, source.arch.blocks) as workers:
        reference = Reference(source, None, workers, as_command("eval", config))
        scores = [found for (found,) in score(subjects, [text], reference)]
    rows: list[CheckpointScores] = []
    trials = []
    for name, model, found in zip(names, models, scores, strict=True):
        if found.error:
            raise UserError(f"{name}: {found.error}")
        rows.append(_row(name, model, found, scores[0] if rows else None, text, config.max_kl))
        trial = Trial(name=name, options={"model": located.name, "recipe": model.formats})
        trials.append(trial.with_score(replace(found, facts=facts.of_source(source) | found.facts)))
    if folder := report_folder(config):
        write_report(folder, trials)
    return rows


def _row(
    name: str, model: Served, found: Score, first: Score | None, text: Text, max_kl: float | None
) -> CheckpointScores:
    assert found.figures is not None
    difference = error = None
    if first is not None:
        pairs = zip(found.windows, first.windows, strict=True)
        difference, error = mean_and_error([window.kl - other.kl for window, other in pairs])
    return CheckpointScores(
        **vars(found.figures),
        folder=name,
        formats=model.formats,
        windows=text.summary.windows,
        seq_len=text.summary.seq_len,
        kl_difference=difference,
        kl_difference_stderr=error,
        gate=gate.verdict(name, found, max_kl, model.source),
    )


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
    """Open a checkpoint in the reference's type, so that bfloat16's noise is no part of its score.
    One in float16 stays so, since that has little noise but may overflow."""
    located = locate(name, config.cache_dir)
    source = open_source(located, "auto", to_quantize=False)
    if config.dtype or source.dtype_name != "float16":
        source = replace(source, dtype=reference.dtype)
    for size in ("model_type", "blocks", "hidden_size", "vocab_size"):
        found = getattr(source.arch, size)
        wanted = getattr(reference.arch, size)
        if found != wanted:
            raise UserError(
                f"{name} has {size} {found}, and {config.reference} has {wanted}. Give as "
                "--reference the model that it was made from."
            )
    return source


def _size(source: Source) -> int:
    """A hub model's cache may hold other files too, so this counts those of its weights."""
    if source.location.revision is None:
        return folder_bytes(source.location.folder)
    files = {read.path for stored in source.checkpoint.values() for read in files_of(stored)}
    return sum(path.stat().st_size for path in files)
