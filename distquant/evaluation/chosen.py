"""`export` and `eval` on a sweep's folder. What is exported is a trial that was scored as its
target rounds it."""

import logging
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from distquant import data
from distquant.base.paths import CARD, EXPORTS
from distquant.config import (
    DataOptions,
    EvalConfig,
    ExportConfig,
    LayoutOptions,
    NumberOptions,
    group,
)
from distquant.config.arguments import as_command
from distquant.engine.pool import Supervisor
from distquant.errors import UserError
from distquant.evaluation import exports, facts, gate
from distquant.evaluation.planning import Asked, reopened, settle_trials
from distquant.evaluation.replicates import ranked, verdict
from distquant.evaluation.report import write_report
from distquant.evaluation.runs import Scores
from distquant.evaluation.scoring import Reference, score
from distquant.evaluation.sweeps import new_trial, with_scores
from distquant.evaluation.texts import kept_or_read, text_key
from distquant.model.source import Source
from distquant.pipeline import card, job
from distquant.pipeline.export_folder import (
    SizeLimit,
    TooLarge,
    changes_since,
    files_digest,
    read_record,
)
from distquant.quant.plan import RECIPES, Plan
from distquant.store.claim import source_of
from distquant.store.result import tensor_bytes
from distquant.store.run import Run, writing_run
from distquant.store.study import Study, is_sweep, study_of, writing_study
from distquant.store.texts import Text, keep_text, kept_text
from distquant.store.trials import Options, Trial, comparable, shown_options, stored_trials
from distquant.writers.request import Export, plan_exports
from distquant.writers.servers import servers_of

log = logging.getLogger(__name__)


def export(config: ExportConfig) -> job.FinishedJob:
    """Export a sweep's trial: of those chosen, the one with the lowest KL that the target takes."""
    folder = Path(config.run)
    if ":" in config.to or any(vars(group(replace(config, max_size=None), NumberOptions)).values()):
        raise UserError("A trial fixes the recipe and its options. Leave those out.")
    refusals: list[str] = []
    with writing_study(folder) as study:
        trials = _candidates(study, config)
        digest = _text_to_rank_by(trials, config.test_text)
        text = kept_text(study.folder, digest=digest)
        before = len(study.trials())
        # Each trial once, and with its score on that text if it has one.
        trials = [*{t.name: t for t in sorted(trials, key=lambda t: t.text == digest)}.values()]
        as_target = [
            trial
            for run, some in _by_run(study, trials)
            for trial in _as_target(study, run, some, text, config, refusals)
        ]
        if len(study.trials()) > before:
            write_report(study.folder, study.table())
        tables = ranked(comparable([trial for trial in as_target if trial.text == digest]))
        rows = next(iter(tables.values()), [])
        for number, row in enumerate(rows):
            # The first seed: the one with the lowest KL owes that to chance.
            trial = min(row.trials, key=lambda trial: trial.order)
            log.info("Exporting trial %s, with a KL of %.4g", trial.name, row.mean("kl"))
            try:
                done = _export_trial(study, trial, text, config)
            except TooLarge as refusal:
                refusals.insert(0, f"{trial.name}: {refusal}")
                log.info("Passing over %s", refusals[0])
                continue
            if config.trial == "best":
                log.info("On %s: %s", trial.test, verdict(rows[number:]))
            return done
    raise UserError(f"No chosen trial can be exported. {refusals[0]}")


def _export_trial(
    study: Study, trial: Trial, text: Text | None, config: ExportConfig
) -> job.FinishedJob:
    """Write a trial. A card shows only scores of the files beside it, so then score those."""
    limit = None
    if config.max_size:
        has_scores = text is not None and servers_of(config.to)
        room = card.room_for(replace(trial, scored_text=text.summary)) if text and has_scores else 0
        limit = SizeLimit(config.max_size, room)
    done = job.export_as_given(_export_config(study, config, trial), limit)
    folder = done.written[0].folder
    if text is not None and servers_of(config.to) and (folder / CARD).is_file():
        files = files_digest(read_record(folder))
        stored = stored_trials(study.folder)
        if not any(each.files == files and each.text == text.digest for each in stored):
            with Supervisor(config, done.source.arch.blocks) as workers:
                reference = Reference(done.source, done.run, workers, as_command("export", config))
                _score_export(study, folder, trial, text, reference, None)
        exports.show_on_card(folder, study.folder, config.max_size)
    return done


def _score_export(
    study: Study, folder: Path, trial: Trial, text: Text, reference: Reference, max_kl: float | None
) -> Trial:
    run = reference.run
    assert run is not None
    subject = exports.subject_of(folder, run, reference.source)
    ((found,),) = score([subject], [text], reference)
    scored = _again(study, run, trial, trial.plan, trial.options, trial.settings)
    scored = scored.with_score(replace(found, facts=facts.of_run(run) | found.facts))
    return exports.keep(scored, study.folder, max_kl)


def evaluate(config: EvalConfig) -> Scores | list[Scores]:
    """Score all of a sweep's trials, or those of --recipe, on one more text. For one of the
    sweep's exports, return its one score."""
    path = Path(config.run)
    with writing_study(path if is_sweep(path) else study_of(path) or path) as study:
        trials = list({t.name: t for t in study.trials() if t.figures and t.plan}.values())
        trials = [t for t in trials if config.recipe in (None, t.name, t.options["recipe"])]
        if not is_sweep(path):
            trials = _behind_export(study, path, trials)
        if not trials:
            raise UserError(f"{path} has no such scored trial. Its results.csv lists those it has.")
        models = sorted({trial.options["model"] for trial in trials})
        if config.model and len(models) > 1:
            trials = _of_one_model(trials, config.model, models)
        scores = []
        for run, some in _by_run(study, trials):
            scores += _on_one_more_text(study, run, some, config)
        write_report(study.folder, study.table())
    return scores if is_sweep(path) else scores[0]


def _behind_export(study: Study, folder: Path, trials: list[Trial]) -> list[Trial]:
    """Find the trial that an export was written from, and refuse if its run has moved on."""
    record = read_record(folder)
    plan = Plan.from_json(record["plan"])
    held = study.runs()
    alike = [trial for trial in trials if trial.plan == plan and trial.run in held]
    current = [t for t in alike if t.is_of(held[t.run]) and not changes_since(record, held[t.run])]
    if alike and not current:
        exports.refuse_outdated(folder, record, held[alike[0].run])
    return current[:1]


def _on_one_more_text(
    study: Study, run: Run, trials: list[Trial], config: EvalConfig
) -> list[Scores]:
    path = Path(config.run)
    options = group(config, DataOptions)
    source = source_of(run, config.model or _moved_model(run, trials[0]))
    text = kept_or_read(study.folder, options, source, config.trust_remote_code)
    keep_text(study.folder, text_key(options, source), text, data.origins(options))
    with Supervisor(config, source.arch.blocks) as workers:
        reference = Reference(source, run, workers, as_command("eval", config))
        if is_sweep(path):
            wanted = [(_again(study, run, t, t.plan, t.options, t.settings), text) for t in trials]
            scored = with_scores(study, wanted, reference)
        else:
            scored = [_score_export(study, path, trials[0], text, reference, config.max_kl)]
            exports.show_on_card(path, study.folder)
    return [_judged(trial, text, config.max_kl, source, run) for trial in scored]


def _judged(trial: Trial, text: Text, max_kl: float | None, source: Source, run: Run) -> Scores:
    if trial.figures is None or trial.plan is None:
        raise UserError(f"{trial.name}: {trial.error}")
    target = str(trial.options.get("export") or "").partition(" ")[0].partition(":")[0]
    export = Export(target, trial.plan, LayoutOptions())
    refusal = gate.verdict(trial.name, trial, max_kl, source, export, run)
    return Scores.of(trial, trial.name, text, refusal)


def _candidates(study: Study, config: ExportConfig) -> list[Trial]:
    """Return every score of the named trial or, for `best`, of one model's quantized trials."""
    scored = [trial for trial in study.table() if trial.figures and trial.plan]
    if config.trial != "best":
        if named := [trial for trial in scored if trial.name == config.trial]:
            return named
        names = ", ".join(dict.fromkeys(trial.name for trial in scored))
        raise UserError(f"{config.run} is a sweep. Pass --trial best, or one of: {names}.")
    if not (scored := [trial for trial in scored if trial.quantized]):
        raise UserError(
            f"{config.run} has no scored, quantized trial. Run `distquant sweep` again."
        )
    scored = [trial for trial in scored if not trial.outdated] or scored
    models = sorted({trial.options["model"] for trial in scored})
    return _of_one_model(scored, config.model, models) if models[1:] else scored


def _of_one_model(trials: list[Trial], wanted: str | None, models: list[str]) -> list[Trial]:
    """KL is from each model's own float version, so they don't compare. A model may have moved."""
    alike = [name for name in models if Path(name).name == Path(wanted or "").name]
    if wanted not in models and len(alike) != 1:
        raise UserError(f"The sweep has several models. Pass one as --model: {', '.join(models)}.")
    return [t for t in trials if t.options["model"] == (wanted if wanted in models else alike[0])]


def _text_to_rank_by(trials: list[Trial], wanted: str | None) -> str:
    texts = {str(trial.test): str(trial.text) for trial in trials}
    matches = [name for name in texts if name == wanted]
    matches = matches or [name for name in texts if (wanted or "").lower() in name.lower()]
    if not matches or (wanted and matches[1:]):
        raise UserError(f"--test-text must be part of just one of these: {'; '.join(texts)}.")
    if matches[1:]:
        log.info("Going by the first test text, %s. --test-text takes another.", matches[0])
    return texts[matches[0]]


def _by_run(study: Study, trials: list[Trial]) -> Iterator[tuple[Run, list[Trial]]]:
    """Group the trials by their runs, and hold each run in turn. Trials whose weights or
    statistics have been replaced are left out. If that is all of them, refuse."""
    current = False
    for place in dict.fromkeys(trial.run for trial in trials):
        with writing_run(study.folder / place) as run:
            if some := [trial for trial in trials if trial.run == place and trial.is_of(run)]:
                current = True
                yield run, some
    if not current:
        raise UserError(f"The statistics of {trials[0].name} have been replaced. Sweep again.")


def _as_target(
    study: Study,
    run: Run,
    trials: list[Trial],
    text: Text | None,
    config: ExportConfig,
    refusals: list[str],
) -> list[Trial]:
    """Score these trials as the target rounds them. Those that it refuses go into `refusals`."""
    checked = reopened(run, config.model or _moved_model(run, trials[0]))
    source = checked.source
    imported = bool(run.calibration and run.calibration.imported)

    def planned(trial: Trial) -> Asked:
        try:
            if not RECIPES.keys() >= {*str(trial.options["recipe"]).split("+")}:
                raise UserError("Its recipe was registered by a program. Pass that as --plugin.")
            settings = _export_config(study, config, trial)
            (wanted,) = plan_exports([config.to], settings, source, imported)
        except UserError as refusal:
            return refusal
        if config.max_size and (least := tensor_bytes(source, wanted.plan)) > config.max_size:
            return UserError(f"Its tensors alone have {least:,} bytes, which is over --max-size.")
        return wanted

    pairs = []
    with Supervisor(config, source.arch.blocks) as workers:
        plans = settle_trials(checked, list(map(planned, trials)), workers)
        for trial, plan in zip(trials, plans, strict=True):
            if isinstance(plan, UserError):
                refusals.append(f"{trial.name}: {plan}")
                log.info("Passing over %s", refusals[-1])
                continue
            layout = _layout_given(config)
            target = {"export": config.to, **layout} if plan != trial.plan else {}
            options = trial.options | {name: shown_options(target)[name] for name in target}
            again = _again(study, run, trial, plan, options, trial.settings | layout)
            pairs.append((trial, again))
        if text is not None:
            wanted = [(new, text) for _, new in pairs]
            reference = Reference(source, run, workers, as_command("export", config))
            found = with_scores(study, wanted, reference)
            refusals += [f"{trial.name}: {trial.error}" for trial in found if trial.error]
            return found
    if any(old.name != new.name for old, new in pairs):
        log.warning(
            "%s rounds these trials in another way than was scored, and this sweep didn't keep its "
            "test text. Run the sweep again, which scores nothing twice, to choose by the target.",
            config.to,
        )
    return [replace(old, name=new.name, plan=new.plan, settings=new.settings) for old, new in pairs]


def _again(
    study: Study, run: Run, trial: Trial, plan: Any, options: Options, settings: Options
) -> Trial:
    """A new score that stems from this trial, and follows it in the table."""
    return replace(new_trial(study, run, plan, options, settings), order=[*trial.order, 1])


def _moved_model(run: Run, trial: Trial) -> str | None:
    """A relative path still leads to the model, if the whole project has moved."""
    is_gone = run.model and not run.model.revision and not Path(run.model.name).is_dir()
    return trial.options["model"] if is_gone and Path(trial.options["model"]).is_dir() else None


def _layout_given(config: ExportConfig) -> dict[str, Any]:
    layout = asdict(group(config, LayoutOptions))
    return {name: value for name, value in layout.items() if value != getattr(LayoutOptions, name)}


def _export_config(study: Study, config: ExportConfig, trial: Trial) -> ExportConfig:
    """The plain export that gives this trial."""
    settings: Options = {
        k: tuple(v) if isinstance(v, list) else v for k, v in trial.settings.items()
    }
    given = _layout_given(config)
    settings = asdict(NumberOptions()) | settings | given
    name = "-".join([config.to, trial.name, *(f"{k}{v}" for k, v in given.items())])
    if config.dtype != "auto":
        name += f"-{config.dtype}"
    out = config.out or str(study.folder / EXPORTS / name)
    run = study.runs()[trial.run]
    model = config.model or _moved_model(run, trial)
    return replace(config, **settings, run=str(run.folder), out=out, model=model)
