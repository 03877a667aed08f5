"""Scoring our own exports from their files, and showing the scores on their cards."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from distquant.base.files import damaged_files, folder_bytes, leaf_paths
from distquant.base.paths import CARD, SOURCE_CARD
from distquant.config import LayoutOptions
from distquant.engine.jobs.readers import Written
from distquant.errors import UserError
from distquant.evaluation.scoring import Subject
from distquant.model.source import Source
from distquant.pipeline import card
from distquant.pipeline.export_folder import Record, changes_since, files_digest, read_record
from distquant.quant.plan import Plan
from distquant.store.run import Run
from distquant.store.scores import Limits
from distquant.store.trials import Trial, read_trial, save_trial, stored_trials

_TOKENIZER_FILES = {"tokenizer.json", "tokenizer.model"}
# A loader may take a file with such an ending in place of ours, or on top of them.
_WEIGHT_SUFFIXES = (".safetensors", ".index.json", ".bin", ".pth", ".gguf")


def export_as_subject(folder: Path, run: Run, source: Source) -> Subject:
    """Open an export for scoring. Refuse one that is altered, or older than the run's work."""
    record = read_record(folder)
    refuse_outdated(folder, record, run)
    _refuse_altered(folder, record, source)
    plan = Plan.from_json(record["plan"])
    reader = Written(plan, record["target"], LayoutOptions(**record["layout"]), folder.resolve())

    # The card doesn't count towards the size, since the scores themselves change it.
    size_bytes = folder_bytes(folder)
    if (folder / CARD).is_file():
        size_bytes -= (folder / CARD).stat().st_size
    return Subject(reader, size_bytes, files=files_digest(record), export=folder.name)


def refuse_outdated(folder: Path, record: Record, run: Run) -> None:
    """Refuse an export that was made from other weights or statistics than the run now holds."""
    changes = changes_since(record, run)
    if changes:
        raise UserError(
            f"{folder} was made from {' and '.join(changes)} than {run.folder} now holds, so a "
            "score there would not be its own. Export it again with --overwrite, or score it "
            "against its own float model with --reference."
        )


def _refuse_altered(folder: Path, record: Record, source: Source) -> None:
    """Refuse an export in which a file that affects the score was changed, removed or added.

    Users may edit a chat template or the generation settings, since no score depends on those.
    """
    editable = {SOURCE_CARD, *source.side_files()} - _TOKENIZER_FILES
    checksums = {
        name: checksum
        for name, checksum in record["files"].items()
        if name.removeprefix("tokenizer/") not in editable
    }
    problems = [
        f"{name} is damaged, missing or edited" for name in damaged_files(folder, checksums)
    ]
    for name in leaf_paths(folder):
        if name.endswith(_WEIGHT_SUFFIXES) and name not in record["files"]:
            problems.append(f"{name} is no part of the export, and a loader may read it")
    if problems:
        raise UserError(
            f"{folder}: {problems[0]}. Export it again, or score the folder as it is with "
            "--reference."
        )


def store_score(trial: Trial, run_or_sweep: Path, limits: Limits) -> Trial:
    """Store a score with its gate's limits, and return it. With no gate, earlier limits stay."""
    if not limits:
        earlier = read_trial(run_or_sweep / trial.file)
        if earlier is not None:
            limits = earlier.limits
    trial = replace(trial, **vars(limits))
    with suppress(OSError):  # A read-only run can still be scored.
        save_trial(run_or_sweep, trial)
    return trial


def show_on_card(folder: Path, run_or_sweep: Path, max_size: int | None = None) -> None:
    """Give an export's card a row for each text that the run or sweep has scored its files on."""
    record = read_record(folder)
    digest = files_digest(record)
    scores = [trial for trial in stored_trials(run_or_sweep) if trial.files == digest]
    if scores:
        with suppress(OSError):  # A read-only export can still be scored.
            card.show_scores(folder, scores, max_size or record["plan"].get("max_size"))
