"""`export` and `eval` on a sweep's folder. What is exported is a trial that was scored as its
target rounds it."""

import logging
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from distquant import data
from distquant.config import (
    DataOptions,
    EvalConfig,
    ExportConfig,
    LayoutOptions,
    NumberOptions,
    group,
)
from distquant.config.arguments import as_command
from distquant.engine.jobs.scoring import Scored
from distquant.engine.pool import Supervisor
from distquant.errors import UserError
from distquant.evaluation import gate, runs
from distquant.evaluation.replicates import ranked, verdict
from distquant.evaluation.report import write_report
from distquant.evaluation.runs import Scores
from distquant.evaluation.sweeps import new_trial, with_scores
from distquant.evaluation.texts import text_for_study, text_key, warn_if_calibrated_on
from distquant.pipeline import job
from distquant.pipeline.card import add_scores
from distquant.pipeline.export_folder import TooLarge, made_from, read_record
from distquant.quant.plan import RECIPES, Plan
from distquant.store.claim import source_of
from distquant.store.result import tensor_bytes
from distquant.store.run import EXPORTS, Run, is_run, writing_run
from distquant.store.study import Study, Text, is_sweep, study_of, writing_study
from distquant.store.trials import Options, Trial, comparable, shown_options, trial_name
from distquant.writers.request import plan_exports

log = logging.getLogger(__name__)


def export(config: ExportConfig) -> job.FinishedJob:
    """`distquant export`. For a sweep, the best of the chosen trials that can be written."""
    if not is_sweep(folder := Path(config.run)):
        if config.trial or config.test_text:
            raise UserError(f"--trial chooses within a sweep, and {folder} is none.")
        return job.export(config)
    if ":" in config.to or any(vars(group(replace(config, max_size=None), NumberOptions)).values()):
        raise UserError("A trial fixes the recipe and its options. Leave those out.")
    with writing_study(folder) as study:
        trials, refusals = _candidates(study, config), list[str]()
        digest = _text_to_rank_by(trials, config.test_text)
        text, before = study.kept_text(digest=digest), len(study.trials())
        # Each trial once, and with its score on that text if it has one.
        trials = [*{t.name: t for t in sorted(trials, key=lambda t: t.text == digest)}.values()]
        own = [
            trial
            for run, some in _by_run(study, trials)
            for trial in _as_target(study, run, some, text, config, refusals)
        ]
        if len(study.trials()) > before:
            write_report(study.folder, study.table())
        rows = next(iter(ranked(comparable([t for t in own if t.text == digest])).values()), [])
        for number, row in enumerate(rows):
            # The first seed: the one with the lowest KL owes that to chance.
            trial = min(row.trials, key=lambda trial: trial.order)
            log.info("Exporting trial %s, with a KL of %.4g", trial.name, row.mean("kl"))
            scores = (trial.figures, text) if text and trial.figures else None
            try:
                done = job.export(_export_config(study, config, trial), config.max_size, scores)
            except TooLarge as refusal:
                refusals.insert(0, f"{trial.name}: {refusal}")
                log.info("Passing over %s", refusals[0])
                continue
            if config.trial == "best":
                log.info("On %s: %s", trial.test, verdict(rows[number:]))
            return done
    raise UserError(f"No chosen trial can be exported. {refusals[0]}")


def evaluate(config: EvalConfig) -> Scores | list[Scores]:
    """`distquant eval` on a run, a sweep or a sweep's export. Only a sweep gives a list."""
    if config.others or config.dtype or config.out:
        raise UserError("Several folders, --dtype and --out are for checkpoints. Give --reference.")
    if is_sweep(path := Path(config.run)):
        return _add_scores(config)
    return _add_scores(config)[0] if study_of(path) and not is_run(path) else runs.evaluate(config)


def _add_scores(config: EvalConfig) -> list[Scores]:
    """On one more text: for all of a study's trials, for --recipe, or for one of its exports."""
    path, options, scores = Path(config.run), group(config, DataOptions), []
    exported = None if is_sweep(path) else path
    with writing_study(study_of(path) or path if exported else path) as study:
        trials = list({t.name: t for t in study.trials() if t.figures and t.plan}.values())
        if exported:
            record = read_record(exported)
            plan, held = Plan.from_json(record["plan"]), study.runs().values()
            names = [trial_name(run, plan) for run in held if made_from(record, run)]
            trials = [trial for trial in trials if trial.name in names]
        trials = [t for t in trials if config.recipe in (None, t.name, t.options["recipe"])]
        if not trials:
            raise UserError(f"{path} has no such scored trial. Its results.csv lists those it has.")
        if config.model and len(models := {trial.options["model"] for trial in trials}) > 1:
            trials = _of_one_model(trials, config.model, sorted(models))
        for run, some in _by_run(study, trials):
            source = source_of(run, config.model or _moved_model(run, some[0]))
            text = text_for_study(study, options, source, config.trust_remote_code)
            study.keep_text(text_key(options, source), text, data.origins(options))
            warn_if_calibrated_on(run, source, [text])
            wanted = [(_again(study, run, t, t.plan, t.options, t.settings), text) for t in some]
            with Supervisor(config, source.arch.blocks) as workers:
                found = with_scores(study, run, source, wanted, workers, as_command("eval", config))
            for trial in found:
                if trial.figures is None or trial.plan is None:
                    raise UserError(f"{trial.name}: {trial.error}")
                if exported:
                    add_scores(exported, trial.figures, text)
                scored = Scored(trial.figures, blocks=trial.blocks)
                refusal = gate.verdict(trial.name, scored, config.max_kl, source.arch, trial.plan)
                scores.append(Scores.of(trial.figures, trial.name, trial.plan, text, None, refusal))
        write_report(study.folder, study.table())
    return scores


def _candidates(study: Study, config: ExportConfig) -> list[Trial]:
    """One trial by its name; or for `best`, one model's quantized trials. Each with every score."""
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
    runs = study.runs()  # whose weights may have been replaced since
    scored = [t for t in scored if t.run in runs and runs[t.run].vouches_for(t.weights)] or scored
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
    """But for those whose statistics or weights have been replaced since, unless that is all."""
    current = False
    for place in dict.fromkeys(trial.run for trial in trials):
        with writing_run(study.folder / place) as run:
            own = [t for t in trials if t.run == place and run.model and run.vouches_for(t.weights)]
            if own := [t for t in own if t.plan and trial_name(run, t.plan) == t.name]:
                current = True
                yield run, own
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
    """These trials as the target rounds them, and scored so. The rest go into `refusals`."""
    checked = job.reopened(run, config.model or _moved_model(run, trials[0]))
    source, imported = checked.source, bool(run.calibration and run.calibration.imported)

    def planned(trial: Trial) -> job.Asked:
        try:
            if not RECIPES.keys() >= {*str(trial.options["recipe"]).split("+")}:
                raise UserError("Its recipe was registered by a program. Pass that as --plugin.")
            own = _export_config(study, config, trial)
            (wanted,) = plan_exports([config.to], own, source, imported)
        except UserError as refusal:
            return refusal
        if config.max_size and (least := tensor_bytes(source, wanted.plan)) > config.max_size:
            return UserError(f"Its tensors alone have {least:,} bytes, which is over --max-size.")
        return wanted

    own = []
    with Supervisor(config, source.arch.blocks) as workers:
        plans = job.settle_trials(checked, list(map(planned, trials)), workers)
        for trial, plan in zip(trials, plans, strict=True):
            if isinstance(plan, UserError):
                refusals.append(f"{trial.name}: {plan}")
                log.info("Passing over %s", refusals[-1])
                continue
            layout = _layout_given(config)
            target = {"export": config.to, **layout} if plan != trial.plan else {}
            options = trial.options | {name: shown_options(target)[name] for name in target}
            own.append((trial, _again(study, run, trial, plan, options, trial.settings | layout)))
        if text is not None:
            wanted = [(new, text) for _, new in own]
            found = with_scores(study, run, source, wanted, workers, as_command("export", config))
            refusals += [f"{trial.name}: {trial.error}" for trial in found if trial.error]
            return found
    if any(old.name != new.name for old, new in own):
        log.warning(
            "%s rounds these trials in another way than was scored, and this sweep didn't keep its "
            "test text. Run the sweep again, which scores nothing twice, to choose by the target.",
            config.to,
        )
    return [replace(old, name=new.name, plan=new.plan, settings=new.settings) for old, new in own]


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
    settings = asdict(NumberOptions()) | settings | (given := _layout_given(config))
    name = "-".join([config.to, trial.name, *(f"{k}{v}" for k, v in given.items())])
    name += f"-{config.dtype}" * (config.dtype != "auto")
    out, run = config.out or str(study.folder / EXPORTS / name), study.runs()[trial.run]
    model = config.model or _moved_model(run, trial)
    return replace(config, **settings, run=str(run.folder), out=out, model=model)
