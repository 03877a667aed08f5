"""`export` on a sweep's folder: choosing a trial, and writing it.

A target may round a trial in its own way. What is exported is always a trial that was scored as
its target rounds it.
"""

import logging
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from distquant.base.paths import CARD, EXPORTS
from distquant.config import ExportConfig, LayoutOptions, NumberOptions, group
from distquant.config.arguments import as_command
from distquant.engine.pool import Supervisor
from distquant.errors import UserError
from distquant.evaluation import exports
from distquant.evaluation.planning import TrialRequest, plan_trials, reopen_for_trials
from distquant.evaluation.replicates import rank_trials, verdict
from distquant.evaluation.report import write_report
from distquant.evaluation.rescoring import (
    follow_up_trial,
    moved_model,
    score_export,
    trials_by_run,
    trials_of_one_model,
)
from distquant.evaluation.scoring import Reference
from distquant.evaluation.suite import Test
from distquant.evaluation.sweeps import with_scores
from distquant.pipeline import card, job
from distquant.pipeline.checks import CheckedJob
from distquant.pipeline.default_rounding import with_nearest_if_little_text
from distquant.pipeline.export_folder import SizeLimit, TooLarge, files_digest, read_record
from distquant.quant.plan import RECIPES, Plan, has_formats_of_its_recipes
from distquant.store.result import tensor_bytes
from distquant.store.run import Run
from distquant.store.scores import Limits
from distquant.store.sweep_folder import SweepFolder, writing_sweep
from distquant.store.texts import Text, load_text
from distquant.store.trials import Options, Trial, make_comparable, shown_options, stored_trials
from distquant.writers.request import check_requests
from distquant.writers.servers import server_rules

log = logging.getLogger(__name__)


def export(config: ExportConfig) -> job.FinishedJob:
    """Export a sweep's named trial or, for `best`, the one with the lowest KL that the target
    accepts within --max-size."""
    _refuse_number_options(config)
    refusals: list[str] = []
    with writing_sweep(Path(config.run)) as sweep_folder:
        candidates = _candidates(sweep_folder, config)
        text_digest = _text_to_rank_by(candidates, config.test_text)
        text = load_text(sweep_folder.folder, digest=text_digest)

        scores_before = len(sweep_folder.trials())
        as_target: list[Trial] = []
        for run, trials in trials_by_run(sweep_folder, _one_score_each(candidates, text_digest)):
            as_target += _score_as_target(sweep_folder, run, trials, text, config, refusals)
        if len(sweep_folder.trials()) > scores_before:
            write_report(sweep_folder.folder, sweep_folder.table())

        # The candidates are of one model and one text, so there is one table at most.
        tables = rank_trials(
            make_comparable([trial for trial in as_target if trial.text == text_digest])
        )
        rows = next(iter(tables.values()), [])
        for rank, row in enumerate(rows):
            # Take the first seed, since the seed with the lowest KL owes its lead to chance.
            trial = min(row.trials, key=lambda replicate: replicate.order)
            log.info("Exporting trial %s, with a KL of %.4g", trial.name, row.kl)
            try:
                finished = _export_trial(sweep_folder, trial, text, config)
            except TooLarge as refusal:
                refusals.insert(0, f"{trial.name}: {refusal}")
                log.info("Passing over %s", refusals[0])
                continue
            if config.trial == "best":
                log.info("On %s: %s", trial.test, verdict(rows[rank:]))
            return finished
    raise UserError(f"No chosen trial can be exported. {refusals[0]}")


def _refuse_number_options(config: ExportConfig) -> None:
    """Refuse a recipe, or any option of one. Only --max-size may be given, as it picks a trial."""
    numbers = group(replace(config, max_size=None), NumberOptions)
    if ":" in config.to or any(vars(numbers).values()):
        raise UserError("A trial fixes the recipe and its options. Leave those out.")


def _candidates(sweep_folder: SweepFolder, config: ExportConfig) -> list[Trial]:
    """Return every score of the named trial or, for `best`, of one model's quantized trials."""
    scored = [trial for trial in sweep_folder.table() if trial.figures and trial.plan]
    if config.trial != "best":
        named = [trial for trial in scored if trial.name == config.trial]
        if not named:
            names = ", ".join(dict.fromkeys(trial.name for trial in scored))
            raise UserError(f"{config.run} is a sweep. Pass --trial best, or one of: {names}.")
        return named

    quantized = [trial for trial in scored if trial.quantized]
    if not quantized:
        raise UserError(
            f"{config.run} has no scored, quantized trial. Run `distquant sweep` again."
        )
    # Drop trials whose calibration or weights have changed. If all have, keep them all.
    current = [trial for trial in quantized if not trial.outdated] or quantized
    return trials_of_one_model(current, config.model)


def _text_to_rank_by(trials: list[Trial], test_text: str | None) -> str:
    """Return the digest of the text whose name is or contains `test_text`, or else of the first."""
    digests_by_name = {str(trial.test): str(trial.text) for trial in trials}
    if test_text is not None and test_text in digests_by_name:
        return digests_by_name[test_text]

    matches = [name for name in digests_by_name if (test_text or "").lower() in name.lower()]
    if not matches or (test_text and len(matches) > 1):
        listing = "; ".join(digests_by_name)
        raise UserError(f"--test-text must be part of just one of these: {listing}.")
    if len(matches) > 1:
        log.info("Going by the first test text, %s. --test-text takes another.", matches[0])
    return digests_by_name[matches[0]]


def _one_score_each(trials: list[Trial], text_digest: str) -> list[Trial]:
    """Return each trial once, with its score on this text if it has one."""
    on_other_texts = [trial for trial in trials if trial.text != text_digest]
    on_this_text = [trial for trial in trials if trial.text == text_digest]
    by_name = {trial.name: trial for trial in on_other_texts + on_this_text}
    return list(by_name.values())


def _score_as_target(
    sweep_folder: SweepFolder,
    run: Run,
    trials: list[Trial],
    text: Text | None,
    config: ExportConfig,
    refusals: list[str],
) -> list[Trial]:
    """Return one run's trials as the target rounds them, scored on `text`.

    The reason for each trial that the target refuses is appended to `refusals`. The first release
    kept no test texts, so with no `text` the trials keep the scores that they have.
    """
    checked_job = reopen_for_trials(run, config.model or moved_model(run, trials[0]))
    source = checked_job.source
    with Supervisor(config, source.arch.blocks) as workers:
        requests = [
            _request_for_target(sweep_folder, checked_job, trial, config) for trial in trials
        ]
        plans = plan_trials(checked_job, requests, workers)

        adapted: list[tuple[Trial, Trial]] = []
        for trial, plan in zip(trials, plans, strict=True):
            if isinstance(plan, UserError):
                refusals.append(f"{trial.name}: {plan}")
                log.info("Passing over %s", refusals[-1])
            else:
                adapted.append((trial, _trial_for_target(sweep_folder, run, trial, plan, config)))

        if text is not None:
            reference = Reference(source, run, workers, as_command("export", config))
            scored = with_scores(sweep_folder, [(new, text) for _, new in adapted], reference)
            refusals += [f"{trial.name}: {trial.error}" for trial in scored if trial.error]
            return scored

    if any(old.name != new.name for old, new in adapted):
        log.warning(
            "%s rounds these trials in another way than was scored, and this sweep didn't keep its "
            "test text. Run the sweep again, which scores nothing twice, to choose by the target.",
            config.to,
        )
    return [
        replace(old, name=new.name, plan=new.plan, settings=new.settings) for old, new in adapted
    ]


def _recipes_are_unchanged(trial: Trial) -> bool:
    """Tell whether the names of a trial's recipes still stand for the formats that were scored."""
    if trial.plan and not trial.options.get("export"):
        return has_formats_of_its_recipes(trial.plan)
    return all(recipe in RECIPES for recipe in str(trial.options["recipe"]).split("+"))


def _request_for_target(
    sweep_folder: SweepFolder, checked_job: CheckedJob, trial: Trial, config: ExportConfig
) -> TrialRequest:
    """Check a trial's settings against the export's target. Return the request, or its refusal."""
    if not _recipes_are_unchanged(trial):
        return UserError("Its recipe was registered by a program. Pass that as --plugin.")

    source = checked_job.source
    run = checked_job.run
    has_only_maxima = run.calibration is not None and run.calibration.imported
    try:
        trial_config = _export_config(sweep_folder, config, trial)
        (checked,) = check_requests(
            [config.to], trial_config, source, has_only_maxima, run.default_rounding
        )
        checked = with_nearest_if_little_text(checked, checked_job.calibration, source)
    except UserError as refusal:
        return refusal

    if config.max_size:
        size = tensor_bytes(source, checked.plan)
        if size > config.max_size:
            return UserError(f"Its tensors alone have {size:,} bytes, which is over --max-size.")
    return checked


def _trial_for_target(
    sweep_folder: SweepFolder, run: Run, trial: Trial, plan: Plan, config: ExportConfig
) -> Trial:
    """Return an unscored trial of the `plan` that the target makes of this trial's settings."""
    layout = _given_layout_options(config)
    options = dict(trial.options)
    if plan != trial.plan:  # Its row in the table must then show the target.
        target_options = {"export": config.to, **layout}
        shown = shown_options(target_options)
        for name in target_options:
            options[name] = shown[name]
    return follow_up_trial(
        sweep_folder,
        run,
        replace(trial, plan=plan, options=options, settings=trial.settings | layout),
    )


def _export_trial(
    sweep_folder: SweepFolder, trial: Trial, text: Text | None, config: ExportConfig
) -> job.FinishedJob:
    """Write a trial's export. If it has a model card, score the written files for that card."""
    card_text = text if server_rules(config.to) else None  # Only exports for servers have a card.
    finished = write_trial(sweep_folder, trial, card_text, config)
    if card_text is not None and (finished.written[0].folder / CARD).is_file():
        tests = [Test(card_text, Limits())]
        score_files(sweep_folder, finished, trial, tests, config, as_command("export", config))
    return finished


def write_trial(
    sweep_folder: SweepFolder, trial: Trial, card_text: Text | None, config: ExportConfig
) -> job.FinishedJob:
    """Write a trial's export within --max-size, with room on its card for a score on this text."""
    limit = None
    if config.max_size:
        room_for_scores = 0
        if card_text is not None:
            room_for_scores = card.bytes_for_first_score(
                replace(trial, scored_text=card_text.summary)
            )
        limit = SizeLimit(config.max_size, room_for_scores)
    return job.export_as_given(_export_config(sweep_folder, config, trial), limit)


def score_files(
    sweep_folder: SweepFolder,
    finished: job.FinishedJob,
    trial: Trial,
    tests: list[Test],
    config: ExportConfig,
    command: str,
) -> list[Trial]:
    """Return the score of a trial's exported files on each test, and show them on its card.

    Only the scores that the sweep lacks for these very files are computed.
    """
    folder = finished.written[0].folder
    digest = files_digest(read_record(folder))
    by_text = {
        scored.text: scored
        for scored in stored_trials(sweep_folder.folder)
        if scored.files == digest and scored.figures
    }

    missing = [test for test in tests if test.text.digest not in by_text]
    if missing:
        with Supervisor(config, finished.source.arch.blocks) as workers:
            reference = Reference(finished.source, finished.run, workers, command)
            for scored in score_export(sweep_folder, folder, trial, missing, reference):
                by_text[scored.text] = scored

    scores = [
        exports.store_score(by_text[test.text.digest], sweep_folder.folder, test.limits)
        for test in tests
    ]
    exports.show_on_card(folder, sweep_folder.folder, config.max_size)
    return scores


def _export_config(sweep_folder: SweepFolder, config: ExportConfig, trial: Trial) -> ExportConfig:
    """Return the config of the plain `export`, from the trial's run, that writes this trial."""
    layout = _given_layout_options(config)
    settings: Options = asdict(NumberOptions())
    for option, value in trial.settings.items():
        settings[option] = tuple(value) if isinstance(value, list) else value  # JSON has no tuples.
    settings.update(layout)

    words = [config.to, trial.name]
    words += [f"{option}{value}" for option, value in layout.items()]
    if config.dtype != "auto":
        words.append(config.dtype)
    out = config.out or str(sweep_folder.folder / EXPORTS / "-".join(words))

    run = sweep_folder.runs()[trial.run]
    model = config.model or moved_model(run, trial)
    return replace(config, **settings, run=str(run.folder), out=out, model=model)


def _given_layout_options(config: ExportConfig) -> dict[str, Any]:
    """Return the config's layout options that differ from their defaults."""
    layout = asdict(group(config, LayoutOptions))
    return {name: value for name, value in layout.items() if value != getattr(LayoutOptions, name)}
