"""`sweep --dry-run`: which trials would fail, how many are done, and what the rest will cost."""

from pathlib import Path

from rich.filesize import decimal

from distquant import data
from distquant.base.paths import statistics_file
from distquant.config import SweepConfig
from distquant.errors import UserError
from distquant.evaluation.grid import Point, calibrations_of, texts_of
from distquant.evaluation.sweeps import done_points, place_of
from distquant.pipeline.forecast import duration, forecast, scoring_seconds
from distquant.pipeline.preflight import DryRun, check_job, planned_gpus
from distquant.quant.batches import TokenCounts
from distquant.store.claim import open_model
from distquant.store.study import Study

Checked = list[tuple[Point, DryRun | str]]  # what each point needs, or why it would fail


def check_trials(config: SweepConfig, gpus: int) -> dict[str, Checked]:
    """By calibration. A sweep goes on unless every trial would fail."""
    checked = dict[str, Checked]()
    for text in texts_of(config):
        data.check_sources(text)
    for key, points in calibrations_of(config).items():
        source, checked[key] = None, []
        for point in points:
            try:
                source = source or open_model(point.config, weights=False)
                found = check_job(point.config, gpus, source)
                checked[key].append((point, found.problems[0] if found.problems else found))
            except UserError as error:
                checked[key].append((point, str(error)))
    verdicts = [found for own in checked.values() for _, found in own]
    if all(isinstance(found, str) for found in verdicts):
        raise UserError(f"Every trial would fail. {verdicts[0]}")
    return checked


def outline(config: SweepConfig) -> str:
    gpus = planned_gpus(config)
    texts = texts_of(config)
    study = Study(Path(config.out))
    checked = check_trials(config, gpus)
    done = done_points(study.table())
    verdicts = sorted((pair for own in checked.values() for pair in own), key=lambda p: p[0].number)
    finished = sum(all(point.key(text) in done for text in texts) for point, _ in verdicts)
    seconds, disk, calibrations = list[float](), 0, 0
    for key, own in checked.items():
        possible = [(point, found) for point, found in own if isinstance(found, DryRun)]
        left = [(p, found) for p, found in possible if any(p.key(t) not in done for t in texts)]
        if not left:
            continue
        first, source = left[0][0].config, left[0][1].forecast.source
        exports = list({found.exports[0].plan: found.exports[0] for _, found in left}.values())
        stored = [export for export in exports if export.plan.method.needs_hessians]
        run = study.runs().get(place_of(study, key, first))
        is_new = not (run and statistics_file(source.arch.blocks) in run.files)
        expected = forecast(first, source, stored, gpus, calibrates=is_new)
        work = [TokenCounts.at_most(t.samples, t.seq_len, t.batch_size, 1.0) for t in texts]
        plans = [export.plan for export in exports]
        seconds.append(expected.seconds + sum(scoring_seconds(expected, plans, w) for w in work))
        disk += expected.disk["statistics"] * is_new + expected.disk["results"]
        calibrations += is_new
    lines = [
        f"{_some(len(verdicts), 'trial')} before duplicates are dropped, from "
        f"{_some(len(checked), 'calibration')}, on {_some(len(texts), 'test text')}. "
        f"{finished} are done."
    ]
    if seconds:
        lines.append(
            f"The rest take {_some(calibrations, 'new calibration')}, {decimal(disk)} of disk, and "
            f"about {duration(sum(seconds))} on {'H100s' if gpus else 'these cores'}."
        )
    if seconds[1:]:
        lines.append(
            f"With --array {len(checked)}, the longest job takes {duration(max(seconds))}."
        )
    lines += [
        f"Trial {p.number + 1} would fail: {why}" for p, why in verdicts if isinstance(why, str)
    ]
    return "\n".join(lines)


def _some(count: int, thing: str) -> str:
    return f"1 {thing}" if count == 1 else f"{count} {thing}s"
