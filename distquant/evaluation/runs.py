"""`distquant eval RUN`: a run's exports, or a result that has none, against the float model."""

import logging
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from distquant.base.paths import EXPORTS, RECORD, statistics_file
from distquant.config import DataOptions, EvalConfig, LayoutOptions, group
from distquant.config.arguments import as_command
from distquant.engine.jobs.readers import Unwritten, Written
from distquant.engine.jobs.scoring import measure
from distquant.engine.pool import Supervisor
from distquant.errors import UserError
from distquant.evaluation import exports, gate
from distquant.evaluation.scoring import Reference, Subject, score
from distquant.evaluation.texts import read_text
from distquant.model.source import Source
from distquant.pipeline.export_folder import Record, changes_since, read_record
from distquant.quant.figures import Figures
from distquant.quant.plan import Plan
from distquant.store.claim import source_of
from distquant.store.run import Run, arithmetic_of, is_run, reading_run
from distquant.store.scores import Overlap
from distquant.store.texts import Text
from distquant.store.trials import Trial, trial_of_result
from distquant.writers.request import Export

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Scores(Figures):
    """A stored score, as `eval --json` prints it and `distquant.evaluate` returns it."""

    result: str
    recipe: str
    export: str | None  # whose files were scored. None for a result or a trial that has no export
    windows: int
    seq_len: int
    decode: Figures | None  # with one input scale a call, the figures above are for prefill
    calibration_overlap: Overlap | None
    gate: str | None  # why it failed --max-kl

    @classmethod
    def of(cls, trial: Trial, result: str, text: Text, gate: str | None) -> "Scores":
        assert trial.figures is not None and trial.plan is not None
        return cls(
            **vars(trial.figures),
            result=result,
            recipe=trial.plan.name,
            export=trial.export,
            windows=text.summary.windows,
            seq_len=text.summary.seq_len,
            decode=trial.decode,
            calibration_overlap=trial.overlap,
            gate=gate,
        )


def evaluate(config: EvalConfig) -> Scores:
    """Score what --recipe names. If that is several exports of one result, return the worst."""
    folder = Path(config.run)
    if not is_run(folder) and (folder / "config.json").is_file():
        raise UserError(f"{folder} is a checkpoint. Give its float model as --reference.")
    with reading_run(folder) as run:
        result, folders = _choose(run, config.recipe)
        source = source_of(run, config.model)
        text = read_text(group(config, DataOptions), source, config.trust_remote_code)
        subjects = [exports.subject_of(export, run, source) for export in folders]
        if not subjects:
            subjects = [_stored_result(run, result, source)]
        with Supervisor(config, source.arch.blocks) as workers:
            reference = Reference(source, run, workers, as_command("eval", config))
            scores = score_in_run(subjects, text, reference, config.max_kl)
    return max(scores, key=lambda each: (each.gate is not None, each.kl))


def score_in_run(
    subjects: list[Subject], text: Text, reference: Reference, max_kl: float | None
) -> list[Scores]:
    """Score a run's exports or results, keep the scores, and show them on the exports' cards."""
    run = reference.run
    assert run is not None
    trials = []
    for subject, (found,) in zip(subjects, score(subjects, [text], reference), strict=True):
        trial = trial_of_result(run, subject.reader.plan).with_score(found)
        trials.append(exports.keep(trial, run.folder, max_kl))
        if isinstance(subject.reader, Written):
            exports.show_on_card(subject.reader.folder, run.folder)
    views = []
    for subject, trial in zip(subjects, trials, strict=True):
        plan = subject.reader.plan
        name = subject.export or plan.name
        if trial.error:
            raise UserError(f"{name}: {trial.error}")
        if trial.fails(max_kl):
            trial = _diagnosed(trial, plan, run, reference)
        verdict = gate.verdict(name, trial, max_kl, reference.source, export_of(subject), run)
        views.append(Scores.of(trial, run.result_named(plan) or trial.name, text, verdict))
    return views


def export_of(subject: Subject) -> Export:
    reader = subject.reader
    if isinstance(reader, Written):
        return Export(reader.target, reader.plan, reader.layout)
    return Export("", reader.plan, LayoutOptions())


def can_diagnose(run: Run, result: str) -> bool:
    """A diagnosis smooths each block again, which gives other scales than an earlier release's."""
    record = run.results[result]
    return record.arithmetic == arithmetic_of(record.plan)


def check_intact(run: Run, files: list[str]) -> None:
    if lacking := run.lacks(files):
        raise UserError(f"{run.folder / lacking[0]} is damaged. Run `distquant quantize` again.")


def finished_results(run: Run) -> list[str]:
    if not (finished := run.finished_results()):
        raise UserError(f"{run.folder} has no finished result. Run `distquant quantize` again.")
    return finished


def _diagnosed(trial: Trial, plan: Plan, run: Run, reference: Reference) -> Trial:
    """Add the error at each site, if the run has what that takes."""
    source = reference.source
    result = run.result_named(plan)
    if result is None or not can_diagnose(run, result):
        return trial
    statistics = [statistics_file(index) for index in range(source.arch.blocks)]
    if run.lacks(statistics) or run.lacks(run.result_files(result)):
        return trial
    reader = Unwritten(plan, result, diagnoses=True)
    (measured,) = measure([reader], [], source, run.folder, reference.workers)
    return replace(trial, blocks=measured.blocks)


def _stored_result(run: Run, result: str, source: Source) -> Subject:
    log.info("The run holds no export of %s, so its stored blocks are scored.", result)
    check_intact(run, run.result_files(result))
    return Subject.unwritten(Unwritten(run.results[result].plan, result), source)


def _choose(run: Run, wanted: str | None) -> tuple[str, list[Path]]:
    """Return the result that --recipe names, and those of its exports that it names."""
    records = _export_records(run)
    named = {name: record for name, record in records.items() if _names(wanted, name, record)}
    for name, record in named.items():  # one of earlier weights may have no result any more
        if wanted == name or all(changes_since(other, run) for other in named.values()):
            exports.refuse_outdated(run.folder / EXPORTS / name, record, run)
    result = _choose_result(run, wanted, records)
    plan = run.results[result].plan
    by_export = wanted is not None and (wanted in records or ":" in wanted)
    folders = [
        run.folder / EXPORTS / name
        for name, record in (named if by_export else records).items()
        if Plan.from_json(record["plan"]) == plan and (run.folder / EXPORTS / name).is_dir()
    ]
    outdated = [folder for folder in folders if changes_since(records[folder.name], run)]
    if outdated == folders:  # with no other to score, these get their refusal
        return result, folders
    for folder in outdated:
        log.warning("%s is left from the run's earlier work, and is not scored.", folder)
    return result, [folder for folder in folders if folder not in outdated]


def _names(wanted: str | None, name: str, record: Record) -> bool:
    """Tell whether --recipe names this export itself, and not just its result."""
    return wanted in (name, f"{record['target']}:{Plan.from_json(record['plan']).name}")


def _export_records(run: Run) -> dict[str, Record]:
    """A folder's own record comes first: its job may have died before the run listed it."""
    records = dict(run.exports)
    for path in sorted(run.folder.glob(f"{EXPORTS}/[!.]*/{RECORD}")):
        with suppress(UserError):  # it gets its message if it is the one to score
            records[path.parent.name] = read_record(path.parent)
    return records


def _choose_result(run: Run, wanted: str | None, records: dict[str, Record]) -> str:
    """Choose by recipe, TARGET:RECIPE, or a result's or an export's name, if that is clear."""

    def spellings(name: str) -> list[str | None]:
        plan = run.results[name].plan
        for_targets = [f"{target}:{plan.name}" for target in run.results[name].targets]
        exported = [n for n, record in records.items() if Plan.from_json(record["plan"]) == plan]
        return [None, name, plan.name, *for_targets, *exported]

    finished = finished_results(run)
    matches = [name for name in finished if wanted in spellings(name)]
    # One that ships another type is chosen only by its own name, or its export's.
    matches = [name for name in matches if not run.results[name].plan.dtype] or matches
    # So is one whose export has been replaced.
    matches = [name for name in matches if run.results[name].targets] or matches
    if len(matches) == 1:
        return matches[0]
    listing = "".join(
        f"\n  {name}: {record.plan.describe()}, for {', '.join(record.targets) or 'no target'}"
        for name, record in run.results.items()
        if name in (matches or finished)
    )
    problem = "holds several results" if matches else f"has no result `{wanted}`"
    raise UserError(f"{run.folder} {problem}. Choose one with --recipe:{listing}")
