"""Scoring our own exports from their files, and showing the scores on their cards."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from distquant.base.files import damaged, entries, folder_bytes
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
from distquant.store.trials import Trial, read_trial, save_trial, stored_trials

_TOKENIZERS = ("tokenizer.json", "tokenizer.model")
# A loader may take a file with such an ending in place of ours, or on top of them.
_WEIGHT_FILES = (".safetensors", ".index.json", ".bin", ".pth")


def subject_of(folder: Path, run: Run, source: Source) -> Subject:
    """Open an export for scoring, if it is intact and was made from what the run holds."""
    record = read_record(folder)
    refuse_outdated(folder, record, run)
    _refuse_altered(folder, record, source)
    plan = Plan.from_json(record["plan"])
    reader = Written(plan, record["target"], LayoutOptions(**record["layout"]), folder.resolve())
    # The card doesn't count, since the scores themselves change it.
    card_bytes = (folder / CARD).stat().st_size if (folder / CARD).is_file() else 0
    return Subject(reader, folder_bytes(folder) - card_bytes, files_digest(record), folder.name)


def refuse_outdated(folder: Path, record: Record, run: Run) -> None:
    if changes := changes_since(record, run):
        raise UserError(
            f"{folder} was made from {' and '.join(changes)} than {run.folder} now holds, so a "
            "score there would not be its own. Export it again with --overwrite, or score it "
            "against its own float model with --reference."
        )


def _refuse_altered(folder: Path, record: Record, source: Source) -> None:
    """Users may edit a template or the generation settings, which no score depends on."""
    harmless = {SOURCE_CARD, *source.companions()} - set(_TOKENIZERS)
    scored = {
        name: checksum
        for name, checksum in record["files"].items()
        if name.removeprefix("tokenizer/") not in harmless
    }
    problems = [f"{name} is damaged, missing or edited" for name in damaged(folder, scored)]
    problems += [
        f"{name} is no part of the export, and a loader may read it"
        for name in entries(folder)
        if name.endswith(_WEIGHT_FILES) and name not in record["files"]
    ]
    if problems:
        raise UserError(
            f"{folder}: {problems[0]}. Export it again, or score the folder as it is with "
            "--reference."
        )


def keep(trial: Trial, holder: Path, max_kl: float | None) -> Trial:
    """Store a score in a run or a sweep. A scoring with no gate keeps an earlier gate's mark."""
    if max_kl is None and (earlier := read_trial(holder / trial.file)):
        max_kl = earlier.max_kl
    trial = replace(trial, max_kl=max_kl)
    with suppress(OSError):  # a run may be read-only
        save_trial(holder, trial)
    return trial


def show_on_card(folder: Path, holder: Path, max_size: int | None = None) -> None:
    """Give the export's card a row for each text that `holder` has scored these files on."""
    record = read_record(folder)
    scores = [trial for trial in stored_trials(holder) if trial.files == files_digest(record)]
    if scores:
        with suppress(OSError):
            card.show_scores(folder, scores, max_size or record["plan"].get("max_size"))
