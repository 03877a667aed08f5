"""`distquant choose`: a sweep that scores only the trials that might be the answer.

`candidates.py` lists what the GPU can run, and `search.py` says which of them to score next. Each
candidate is two points of one sweep: itself, and a cheap stand-in that rounds to nearest and is
scored on a short text. The search keeps no state but the sweep's scores, so it resumes as a sweep
does.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from distquant.base.files import folder_bytes
from distquant.config import ExportConfig, SweepConfig, WorkerOptions, group
from distquant.config.arguments import as_command
from distquant.config.choosing import ChooseConfig
from distquant.engine.pool import Supervisor
from distquant.errors import UserError
from distquant.evaluation import chosen, sweeps
from distquant.evaluation.choosing.candidates import list_candidates
from distquant.evaluation.choosing.search import Search
from distquant.evaluation.grid import eval_text_options, points_by_calibration
from distquant.evaluation.runs import Scores
from distquant.evaluation.scoring import Reference
from distquant.evaluation.suite import Test, read_tests
from distquant.evaluation.sweep_dry_run import describe_dry_run
from distquant.model.source import Source
from distquant.pipeline.export_folder import TooLarge
from distquant.pipeline.export_size import exact_bytes
from distquant.pipeline.job import FinishedJob
from distquant.store.claim import open_for_run, open_model
from distquant.store.decision import Candidate, Decision
from distquant.store.run import content_digest, writing_run
from distquant.store.sweep_folder import SweepFolder, writing_sweep
from distquant.store.texts import Text
from distquant.store.trials import Trial
from distquant.writers.request import CheckedRequest

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class FinishedChoice:
    """What `choose` decided, and the export of its choice, if it made one."""

    decision: Decision
    job: FinishedJob | None = None
    scores: Sequence[Scores] = ()  # The export has one, which is of its files.
    forecast: str | None = None  # A dry run says here what the work would take.


def choose(config: ChooseConfig) -> FinishedChoice:
    """Find the best candidate within the config's limits, export it, and write the report."""
    with writing_sweep(Path(config.out)) as sweep_folder:
        folder, source = _open_model(config, sweep_folder)
        search = _new_search(config, source)
        if not search.contenders():
            return FinishedChoice(_decision(config, search))

        trials = _Trials(config, search, sweep_folder, folder, source)
        shipped = None
        while shipped is None:
            trials.score_until_decided()
            winner = search.winner()
            if winner is None:
                break
            shipped = trials.ship(winner)

        decision = _decision(config, search)
        sweep_folder.save_decision(decision)
        sweeps.write_results(sweep_folder, [trials.points[0].config])
    return FinishedChoice(decision, *shipped) if shipped else FinishedChoice(decision)


def dry_run(config: ChooseConfig) -> FinishedChoice:
    """List the candidates, and forecast the work if none of them could be dropped."""
    search = _new_search(config, open_model(config, weights=False))
    decision = _decision(config, search)
    contenders = search.contenders()
    if not contenders:
        return FinishedChoice(decision)

    for candidate in contenders:
        candidate.outcome = f"would be tried, for {', '.join(candidate.servers)}"
    sweep = config.as_sweep([candidate.settings for candidate in contenders], config.texts)
    return FinishedChoice(replace(decision, nearest=None), forecast=describe_dry_run(sweep))


def prepare(config: ChooseConfig) -> int:
    """Do all of `choose` that needs the network, and return the number of calibrations prepared."""
    prepared = sweeps.prepare(full_sweep(config))
    _read_tests(config, open_model(config, weights=False))  # This fetches any tasks.
    return prepared


def full_sweep(config: ChooseConfig) -> SweepConfig:
    """Return the sweep of all that `choose` may score. Refuse if nothing is small enough."""
    search = _new_search(config, open_model(config, weights=False))
    settings = [candidate.settings for candidate in search.contenders()]
    if not settings:
        raise UserError(f"{_decision(config, search).describe()} Raise --max-size.")
    return config.as_sweep(settings, config.texts + config.short_texts)


def _open_model(config: ChooseConfig, sweep_folder: SweepFolder) -> tuple[Path, Source]:
    """Return the run folder of the config's calibration, and the model as that run has it."""
    ((key, (point,)),) = points_by_calibration(config.as_sweep([{}], config.texts)).items()
    folder = sweep_folder.folder / sweeps.calibration_folder(sweep_folder, key, point.config)
    with writing_run(folder) as run:
        return folder, open_for_run(run, point.config)


def _read_tests(config: ChooseConfig, source: Source) -> list[Test]:
    """Read the config's test texts, and then its tasks, each with its limits."""
    folder = Path(config.out)
    return read_tests(config.eval_options, config, source, config.trust_remote_code, folder)


def _new_search(config: ChooseConfig, source: Source) -> Search:
    candidates = list_candidates(config, source)
    return Search(candidates, config.max_size, config.greatest_max_kl, config.rounding == "nearest")


def _decision(config: ChooseConfig, search: Search) -> Decision:
    """Record where a search has ended."""
    for candidate in search.candidates:
        candidate.outcome = search.outcome(candidate)
    winner = search.winner()
    nearest = None if winner else search.nearest()
    return Decision(
        gpu=config.gpu,
        target=config.target,
        max_size=config.max_size,
        max_kl=search.max_kl,
        candidates=search.candidates,
        chosen=winner.name if winner else None,
        nearest=nearest.name if nearest else None,
    )


class _Trials:
    """The sweep behind a search. It scores candidates, and writes what it finds into them."""

    def __init__(
        self,
        config: ChooseConfig,
        search: Search,
        sweep_folder: SweepFolder,
        run_folder: Path,
        source: Source,
    ) -> None:
        self._config = config
        self._search = search
        self._sweep_folder = sweep_folder
        self._run_folder = run_folder
        self._source = source
        self._contenders = search.contenders()
        self._unscreened = search.to_screen()
        self._command = as_command("choose", config)

        # The stand-ins come last, so that later commands take the whole text as the first one.
        settings = [candidate.settings for candidate in self._contenders]
        settings += [each.settings | {"rounding": "nearest"} for each in self._unscreened]
        self._sweep = config.as_sweep(settings, config.texts + config.short_texts)
        (self.points,) = points_by_calibration(self._sweep).values()

        self._tests = _read_tests(config, source)
        self._trials_by_name: dict[str, Trial] = {}

    def score_until_decided(self) -> None:
        """Screen the candidates, then score round after round until the search asks for no more."""
        sweep_folder = self._sweep_folder
        with writing_run(self._run_folder) as run:
            job, requests, texts = sweeps.open_points(
                self._sweep, sweep_folder, run, self.points, self._source
            )
            self._source = job.source
            all_texts = list(zip(eval_text_options(self._sweep), texts, strict=True))
            whole_count = len(self._config.texts)
            grid = sweep_folder.begin_grid(content_digest([p.key() for p in self.points])[:12])

            with Supervisor(self._config, job.source.arch.blocks) as workers:
                reference = Reference(job.source, run, workers, self._command)
                scorer = sweeps.PointScorer(sweep_folder, job, reference, grid)
                checked = list(zip(self.points, requests, strict=True))
                self._screen(scorer, checked[len(self._contenders) :], all_texts[whole_count:])

                candidates = self._search.next_round()
                while candidates:
                    points = [checked[self._contenders.index(each)] for each in candidates]
                    self._score(scorer, candidates, points, all_texts[:whole_count])
                    candidates = self._search.next_round()

    def _screen(
        self,
        scorer: sweeps.PointScorer,
        stand_ins: list[sweeps.CheckedPoint],
        short_texts: list[sweeps.TestText],
    ) -> None:
        """Score the stand-ins, once. One that fails says nothing of its candidate."""
        candidates = self._unscreened
        if not candidates:
            return
        log.info("Screening %s, rounded to nearest, on a short text", _names(candidates))
        for candidate, trials in zip(candidates, scorer.score(stand_ins, short_texts), strict=True):
            if all(trial.figures for trial in trials):
                candidate.screened_kl = self._kl(trials)
        self._unscreened = []

    def _score(
        self,
        scorer: sweeps.PointScorer,
        candidates: list[Candidate],
        points: list[sweeps.CheckedPoint],
        texts: list[sweeps.TestText],
    ) -> None:
        """Round these candidates as they would be shipped, and score them on the whole texts."""
        log.info("Trying %s", _names(candidates))
        scored = scorer.score(points, texts)
        for candidate, (_, request), trials in zip(candidates, points, scored, strict=True):
            errors = [trial.error for trial in trials if trial.error]
            if errors:
                candidate.refusal = errors[0]
                continue
            trial = trials[0]
            candidate.kl = self._kl(trials)
            candidate.failure = self._failure(trials)
            candidate.trial = trial.name
            self._trials_by_name[candidate.name] = trial

            assert isinstance(request, CheckedRequest) and trial.plan is not None
            if request.request.choice:  # Its size is known only now that its layers are.
                export = replace(request.export, plan=trial.plan)
                candidate.size_bytes = exact_bytes(export, self._source)

    def ship(self, candidate: Candidate) -> tuple[FinishedJob, list[Scores]] | None:
        """Export a candidate, and put its files through the gate. Return None if they fail."""
        config = self._config
        sweep_folder = self._sweep_folder
        trial = self._trials_by_name[candidate.name]
        export_config = ExportConfig(
            **vars(group(config, WorkerOptions)),
            plugin=config.plugin,
            trust_remote_code=config.trust_remote_code,
            run=config.out,
            to=config.target,
            max_size=config.max_size,
            overwrite=config.overwrite,
        )
        log.info("Exporting %s, as trial %s", candidate.name, trial.name)
        card_text = self._tests[0].text
        assert isinstance(card_text, Text)
        try:
            job = chosen.write_trial(sweep_folder, trial, card_text, export_config)
        except TooLarge as refusal:
            candidate.refusal = str(refusal)
            return None

        tests = self._tests
        scored = chosen.score_files(sweep_folder, job, trial, tests, export_config, self._command)
        folder = job.written[0].folder
        errors = [each.error for each in scored if each.error]
        failure = errors[0] if errors else self._failure(scored)
        if failure:
            candidate.failure = f"its files failed the gate, with {failure}"
            log.warning("%s failed the gate, with %s. Don't ship it.", folder, failure)
            return None

        # With no limit on KL, the files' own figure might put an equal rival ahead by a hair.
        if self._search.max_kl is not None:
            candidate.kl = self._kl(scored)
        candidate.size_bytes = folder_bytes(folder)
        return job, [Scores.of(scored, tests, trial.name, gate=None)]

    def _kl(self, trials: list[Trial]) -> float:
        """Return the greatest KL on the texts that have a limit on it, or on all if none has."""
        text_count = len(self._config.texts)
        pairs = list(zip(trials[:text_count], self._tests[:text_count], strict=True))
        limited = [trial for trial, test in pairs if test.limits.max_kl]
        return max(trial.worst_kl for trial in limited or trials[:text_count])

    def _failure(self, trials: list[Trial]) -> str | None:
        """Name the first limit that these scores are beyond. Only files have a score on tasks."""
        for trial, test in zip(trials, self._tests, strict=False):
            for failure in trial.failures(test.limits):
                return f"{failure}, on {test.text.name}"
        return None


def _names(candidates: list[Candidate]) -> str:
    return ", ".join(candidate.name for candidate in candidates)
