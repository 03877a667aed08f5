"""`distquant eval RUN`: scoring a run's exports, or a result that has none, against its model."""

import logging
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from distquant.base.paths import EXPORTS, RECORD
from distquant.config import EvalConfig
from distquant.config.arguments import as_command
from distquant.engine.jobs.readers import Reader, Unwritten, Written
from distquant.engine.pool import Supervisor
from distquant.errors import UserError
from distquant.evaluation import exports, gate
from distquant.evaluation.scoring import Reference, Subject, score
from distquant.evaluation.suite import Test, read_tests
from distquant.evaluation.views import ModelScores, model_fields, refuse_failed
from distquant.model.source import Source
from distquant.pipeline.export_folder import Record, changes_since, read_record
from distquant.quant.figures import Figures
from distquant.quant.plan import Plan
from distquant.store.claim import open_model_of_run
from distquant.store.run import Run, is_run, reading_run
from distquant.store.scores import Overlap
from distquant.store.trials import Trial, trial_of_result
from distquant.writers.gguf import is_gguf
from distquant.writers.request import Export

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Scores(ModelScores):
    """Stored scores, as `eval --json` prints them and `distquant.evaluate` returns them."""

    result: str
    recipe: str
    export: str | None  # This export's files were scored. A result or a trial may have none.
    # These two are the first text's, as the inherited figures are.
    decode: Figures | None
    calibration_overlap: Overlap | None

    @classmethod
    def of(cls, trials: list[Trial], tests: list[Test], result: str, gate: str | None) -> "Scores":
        """Build the user's view of a model that was scored on each test without error."""
        first = trials[0]
        assert first.plan is not None
        return cls(
            **model_fields(trials, tests, gate),
            result=result,
            recipe=first.plan.name,
            export=first.export,
            decode=first.decode,
            calibration_overlap=first.overlap,
        )


def evaluate(config: EvalConfig) -> Scores:
    """Score what --recipe names. If that is several exports of one result, return the worst."""
    folder = Path(config.run)
    if not is_run(folder) and ((folder / "config.json").is_file() or is_gguf(folder)):
        raise UserError(f"{folder} is a checkpoint. Give its float model as --reference.")

    with reading_run(folder) as run:
        result, export_folders = _choose_what_to_score(run, config.recipe)
        source = open_model_of_run(run, config.model)
        tests = read_tests(config, config, source, config.trust_remote_code)
        subjects = [exports.export_as_subject(export, run, source) for export in export_folders]
        if not subjects:
            subjects = [_subject_of_result(run, result, source)]
        with Supervisor(config, source.arch.blocks) as workers:
            reference = Reference(source, run, workers, as_command("eval", config))
            all_scores = score_in_run(subjects, tests, reference)
    return max(all_scores, key=lambda scores: (scores.gate is not None, scores.kl))


def score_in_run(subjects: list[Subject], tests: list[Test], reference: Reference) -> list[Scores]:
    """Score a run's exports or results, store the scores, and show them on the exports' cards."""
    run = reference.run
    assert run is not None

    # Every score is stored before any failure is raised, so that no work is lost.
    trials_by_subject = []
    texts = [test.text for test in tests]
    for subject, scores in zip(subjects, score(subjects, texts, reference), strict=True):
        unscored = trial_of_result(run, subject.reader.plan)
        trials = [
            exports.store_score(unscored.with_score(test_score), run.folder, test.limits)
            for test_score, test in zip(scores, tests, strict=True)
        ]
        trials_by_subject.append(trials)
        if isinstance(subject.reader, Written):
            exports.show_on_card(subject.reader.folder, run.folder)

    all_scores = []
    for subject, trials in zip(subjects, trials_by_subject, strict=True):
        plan = subject.reader.plan
        name = subject.export or plan.name
        refuse_failed(name, trials)
        scored = _export_or_plan(subject.reader)
        verdict = gate.verdict_in_run(name, trials, tests, reference, scored)
        all_scores.append(
            Scores.of(trials, tests, run.result_named(plan) or trials[0].name, verdict)
        )
    return all_scores


def _export_or_plan(reader: Reader) -> Export | Plan:
    """Return the export that a reader reads, or just its plan if it reads none."""
    if isinstance(reader, Written):
        return Export(reader.target, reader.plan, reader.layout)
    return reader.plan


def check_intact(run: Run, files: list[str]) -> None:
    """Refuse to go on if any of these files of the run is missing or altered."""
    lacking = run.missing_or_damaged(files)
    if lacking:
        raise UserError(f"{run.folder / lacking[0]} is damaged. Run `distquant quantize` again.")


def finished_results(run: Run) -> list[str]:
    """Return the names of the run's finished results, and refuse a run that has none."""
    finished = run.finished_results()
    if not finished:
        raise UserError(f"{run.folder} has no finished result. Run `distquant quantize` again.")
    models = [name for name in finished if not run.results[name].plan.stores_importance]
    if not models:
        raise UserError(f"{run.folder} holds only an importance matrix, and no model to score.")
    return models


def _subject_of_result(run: Run, result: str, source: Source) -> Subject:
    """Open a result's stored blocks for scoring, since it has no export."""
    log.info("The run holds no export of %s, so its stored blocks are scored.", result)
    check_intact(run, run.result_files(result))
    return Subject.unwritten(Unwritten(run.results[result].plan, result), source)


def _choose_what_to_score(run: Run, choice: str | None) -> tuple[str, list[Path]]:
    """Return the result that --recipe names, and the folders of its exports that are to be scored.

    `choice` is the value of --recipe. It may be a recipe or a result's name, which stand for all
    that result's exports. It may also be TARGET:RECIPE or an export's name, which selects only the
    matching exports.
    """
    records = _export_records(run)
    named_records = {
        name: record for name, record in records.items() if choice in _export_aliases(name, record)
    }
    # An export of earlier weights may have no result any more, so it is refused first.
    all_outdated = all(changes_since(record, run) for record in named_records.values())
    for name, record in named_records.items():
        if name == choice or all_outdated:
            exports.refuse_outdated(run.folder / EXPORTS / name, record, run)

    result = _choose_result(run, choice, records)
    names_an_export = choice is not None and (choice in records or ":" in choice)
    candidates = named_records if names_an_export else records
    current = []
    outdated = []
    for name, record in candidates.items():
        folder = run.folder / EXPORTS / name
        if Plan.from_json(record["plan"]) != run.results[result].plan or not folder.is_dir():
            continue
        if changes_since(record, run):
            outdated.append(folder)
        else:
            current.append(folder)

    if not current:
        return result, outdated  # Opening these exports will refuse them, and say why.
    for folder in outdated:
        log.warning("%s is left from the run's earlier work, and is not scored.", folder)
    return result, current


def _export_aliases(name: str, record: Record) -> tuple[str, str]:
    """Return the two ways to name an export in --recipe: its folder's name, and TARGET:RECIPE."""
    return name, f"{record['target']}:{Plan.from_json(record['plan']).name}"


def _export_records(run: Run) -> dict[str, Record]:
    """Return the record of each of the run's exports, by the name of its folder.

    The record in a folder wins over the run's copy, since a job may have died before listing it.
    """
    records = dict(run.exports)
    for path in sorted(run.folder.glob(f"{EXPORTS}/[!.]*/{RECORD}")):
        with suppress(UserError):  # A damaged record is reported only if that export is scored.
            records[path.parent.name] = read_record(path.parent)
    return records


def _choose_result(run: Run, choice: str | None, records: dict[str, Record]) -> str:
    """Return the one finished result that --recipe names. If that is unclear, list the choices."""
    finished = finished_results(run)
    matches = finished
    if choice is not None:
        matches = [name for name in finished if choice in _result_aliases(run, name, records)]

    # Among several, prefer a result in the run's own dtype, and then one that is still exported.
    matches = [name for name in matches if not run.results[name].plan.dtype] or matches
    matches = [name for name in matches if run.results[name].targets] or matches
    if len(matches) == 1:
        return matches[0]

    problem = "holds several results" if matches else f"has no result `{choice}`"
    lines = [f"{run.folder} {problem}. Choose one with --recipe:"]
    for name in matches or finished:
        result = run.results[name]
        targets = ", ".join(result.targets) or "no target"
        lines.append(f"  {name}: {result.plan.describe()}, for {targets}")
    raise UserError("\n".join(lines))


def _result_aliases(run: Run, name: str, records: dict[str, Record]) -> list[str]:
    """List the ways to name a result: its name, its recipe, TARGET:RECIPE, or an export's name."""
    result = run.results[name]
    aliases = [name, result.plan.name]
    aliases += [f"{target}:{result.plan.name}" for target in result.targets]
    for export_name, record in records.items():
        if Plan.from_json(record["plan"]) == result.plan:
            aliases.append(export_name)
    return aliases
