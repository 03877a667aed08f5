"""`sweep --dry-run`: which trials would fail, how many are done, and what the rest will cost."""

from dataclasses import dataclass
from pathlib import Path

from rich.filesize import decimal

from distquant import data
from distquant.base.paths import statistics_file
from distquant.config import EvalText, SweepConfig
from distquant.errors import UserError
from distquant.evaluation.grid import Point, eval_text_options, points_by_calibration
from distquant.evaluation.planning import is_stored
from distquant.evaluation.sweeps import calibration_folder, done_points
from distquant.pipeline.default_rounding import is_slow_by_default
from distquant.pipeline.dry_run import DryRun
from distquant.pipeline.forecast import duration, forecast, scoring_seconds
from distquant.pipeline.preflight import check_job, planned_gpus
from distquant.quant.batches import TokenCounts
from distquant.quant.default_rounding import FEW_BITS
from distquant.store.claim import open_model
from distquant.store.sweep_folder import SweepFolder

# This pairs a point of the grid with its dry run, or with the reason why it would fail.
CheckedPoint = tuple[Point, DryRun | str]


@dataclass(frozen=True)
class _RemainingWork:
    """The estimates for the unscored trials that share one calibration."""

    seconds: float
    disk_bytes: int
    needs_calibration: bool
    is_slow_by_default: bool  # The default has given some trial a method that needs text.


def check_trials(config: SweepConfig, gpus: int) -> dict[str, list[CheckedPoint]]:
    """Check each point of a sweep, and return the points by their calibration's key.

    The sweep is refused only if every trial would fail.
    """
    for text in eval_text_options(config):
        data.check_sources(text)

    checked = {
        key: _check_points(points, gpus) for key, points in points_by_calibration(config).items()
    }
    outcomes = [outcome for points in checked.values() for _, outcome in points]
    if all(isinstance(outcome, str) for outcome in outcomes):
        raise UserError(f"Every trial would fail. {outcomes[0]}")
    return checked


def describe_dry_run(config: SweepConfig) -> str:
    """Return the text that `sweep --dry-run` prints."""
    gpus = planned_gpus(config)
    texts = eval_text_options(config)
    sweep_folder = SweepFolder(Path(config.out))
    checked = check_trials(config, gpus)
    scored_keys = done_points(sweep_folder.table())

    def is_done(point: Point) -> bool:
        return all(point.key(text) in scored_keys for text in texts)

    remaining = []
    for key, points in checked.items():
        unscored = [
            outcome
            for point, outcome in points
            if isinstance(outcome, DryRun) and not is_done(point)
        ]
        if unscored:
            remaining.append(_estimate_remaining(sweep_folder, key, unscored, texts, gpus))

    all_points = [pair for points in checked.values() for pair in points]
    all_points.sort(key=lambda pair: pair[0].number)
    done_count = sum(is_done(point) for point, _ in all_points)
    lines = [
        f"{_with_noun(len(all_points), 'trial')} before duplicates are dropped, from "
        f"{_with_noun(len(checked), 'calibration')}, on {_with_noun(len(texts), 'test text')}. "
        f"{done_count} are done."
    ]
    if remaining:
        lines.append(_describe_remaining(remaining, gpus))
    if any(work.is_slow_by_default for work in remaining):
        lines.append(
            f"Trials of {FEW_BITS} bits or fewer get the most accurate rounding by default. "
            "--rounding nearest is quicker."
        )
    if len(remaining) > 1:
        longest = max(work.seconds for work in remaining)
        lines.append(f"With --array {len(checked)}, the longest job takes {duration(longest)}.")
    for point, outcome in all_points:
        if isinstance(outcome, str):
            lines.append(f"Trial {point.number + 1} would fail: {outcome}")
    return "\n".join(lines)


def _check_points(points: list[Point], gpus: int) -> list[CheckedPoint]:
    """Check the points that share a calibration, and so share a model, which is opened once."""
    source = None
    checked: list[CheckedPoint] = []
    for point in points:
        try:
            if source is None:
                source = open_model(point.config, weights=False)
            dry_run = check_job(point.config, gpus, source)
        except UserError as error:
            checked.append((point, str(error)))
        else:
            checked.append((point, dry_run.problems[0] if dry_run.problems else dry_run))
    return checked


def _estimate_remaining(
    sweep_folder: SweepFolder, key: str, trials: list[DryRun], texts: list[EvalText], gpus: int
) -> _RemainingWork:
    """Estimate the calibration, rounding and scoring that these trials still take."""
    config = trials[0].config
    source = trials[0].forecast.source
    requests_by_plan = {trial.exports[0].plan: trial.exports[0] for trial in trials}
    stored = [request for plan, request in requests_by_plan.items() if is_stored(plan)]

    run = sweep_folder.runs().get(calibration_folder(sweep_folder, key, config))
    needs_calibration = run is None or statistics_file(source.arch.blocks) not in run.files
    job = forecast(config, source, stored, gpus, always_calibrates=needs_calibration)

    scoring = 0.0
    for text in texts:
        tokens = TokenCounts.at_most(text.samples, text.seq_len, text.batch_size, 1.0)
        scoring += scoring_seconds(job, list(requests_by_plan), tokens)

    disk_bytes = job.disk["results"]
    if needs_calibration:
        disk_bytes += job.disk["statistics"]
    is_slow = any(is_slow_by_default(checked) for checked in stored)
    return _RemainingWork(job.seconds + scoring, disk_bytes, needs_calibration, is_slow)


def _describe_remaining(remaining: list[_RemainingWork], gpus: int) -> str:
    calibrations = sum(work.needs_calibration for work in remaining)
    disk_bytes = sum(work.disk_bytes for work in remaining)
    seconds = sum(work.seconds for work in remaining)
    hardware = "H100s" if gpus else "these cores"
    return (
        f"The rest take {_with_noun(calibrations, 'new calibration')}, {decimal(disk_bytes)} of "
        f"disk, and about {duration(seconds)} on {hardware}."
    )


def _with_noun(count: int, noun: str) -> str:
    """Write a count with its noun, as in `1 trial` or `3 trials`."""
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"
