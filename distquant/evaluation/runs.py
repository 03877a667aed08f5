"""`distquant eval` and `distquant report`: a run's stored results, against the float model."""

import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from distquant import data
from distquant.base.files import folder_bytes
from distquant.config import DataOptions, EvalConfig, EvalText, ReportConfig, group
from distquant.engine.jobs.scoring import Figures, Variant, score, while_decoding
from distquant.engine.pool import Supervisor
from distquant.errors import UserError
from distquant.evaluation.report import write_report
from distquant.evaluation.sweep_folder import is_sweep, read_sweep
from distquant.evaluation.trials import Trial, plan_options, read_trial, save_trial, trial_name
from distquant.model.source import Source
from distquant.quant.batches import digest, make_batches
from distquant.store.calibration import Rows, check_tokens, stored_calibration, within_positions
from distquant.store.claim import source_of
from distquant.store.run import (
    EXPORTS,
    TOKENS,
    Run,
    arithmetic_of,
    reading_run,
    result_file,
    statistics_file,
)

log = logging.getLogger(__name__)

_SPAN = 24  # two texts don't share this many tokens in a row by chance


@dataclass(frozen=True, kw_only=True)
class Scores(Figures):
    result: str
    recipe: str
    windows: int
    seq_len: int
    decode: Figures | None  # with one input scale a call, the figures above are for prefill


def evaluate(config: EvalConfig) -> Scores:
    with reading_run(Path(config.run)) as run:
        return _evaluate(run, config)


def _evaluate(run: Run, config: EvalConfig) -> Scores:
    name = choose_result(run, config.recipe)
    plan, source = run.results[name].plan, source_of(run, config.model)
    _check_intact(run, [result_file(name, index) for index in range(source.arch.blocks)])
    windows = windows_for(group(config, DataOptions), source, config.trust_remote_code)
    if plan.needs_statistics:
        warn_if_calibrated_on(run, source, windows)
    batches = make_batches(windows, config.batch_size)
    variants = [Variant(p, name) for p in dict.fromkeys([plan, while_decoding(plan)])]
    with Supervisor(config, source.arch.blocks) as workers:
        found = list(score(variants, batches, source, run.folder, workers))
    if failure := next((scored.failure for scored in found if scored.failure), None):
        raise UserError(failure)
    if size := _exported_size(run, name, config.recipe):
        for scored in found:
            scored.figures = scored.figures and replace(scored.figures, size_bytes=size)
    with suppress(OSError):  # kept for `distquant report`, unless the run is read-only
        save_trial(
            run.folder, replace(_trial(run, name), text=digest(batches), figures=found[0].figures)
        )
    return Scores(
        **vars(found[0].figures),
        result=name,
        recipe=plan.name,
        windows=len(windows),
        seq_len=len(windows[0]),
        decode=found[1].figures if len(found) > 1 else None,
    )


def report(config: ReportConfig) -> Path:
    folder = Path(config.run)
    if is_sweep(folder):
        write_report(folder, read_sweep(folder))
    else:
        with reading_run(folder) as run:
            write_report(folder, _run_trials(run, config))
    return folder / "report.html"


def windows_for(options: DataOptions, source: Source, trust_remote_code: bool) -> Rows:
    if not source.generates:
        raise UserError(
            f"{source.location.name} is a {source.class_name}, so it has no perplexity. Export it "
            "with `distquant quantize`, and score that on its own task."
        )
    if options.seq_len != EvalText.seq_len and options.seq_len > source.arch.max_positions:
        raise UserError(
            f"The model has {source.arch.max_positions} positions, so it can't score windows of "
            f"{options.seq_len}. Lower --seq-len."
        )
    tokenizer = source.tokenizer(trust_remote_code)
    windows = data.evaluation_windows(
        within_positions(options, source), tokenizer, source.arch.vocab_size
    )
    check_tokens(windows, source)
    return windows


def warn_if_calibrated_on(run: Run, source: Source, windows: Rows) -> None:
    """Compares tokens, so it sees the same text under another name or in another format."""
    if run.lacks([TOKENS]):
        return
    rows = {tuple(row) for row in stored_calibration(run, source, []).rows}
    spans = [_spans(row) for row in rows]
    counts = Counter(span for row in spans for span in set(row))
    # Text that several rows share, such as a system prompt, is no sign. Nor is a span that
    # reaches into such text, since its few other tokens may match by chance.
    own = {
        span
        for row in spans
        for at, span in enumerate(row)
        if at % 4 == 0 and all(counts[near] == 1 for near in row[max(0, at - _SPAN) : at + _SPAN])
    }
    if any(own.intersection(_spans(window)) for window in windows):
        log.warning("This is the calibration text, so the scores flatter. Score on other data.")


def _spans(tokens: Sequence[int]) -> list[int]:
    return [hash(tuple(tokens[at : at + _SPAN])) for at in range(len(tokens) - _SPAN + 1)]


def choose_result(run: Run, wanted: str | None) -> str:
    """By recipe, by TARGET:RECIPE or by a result's own name, as long as that is clear."""

    def spellings(name: str) -> list[str | None]:
        recipe, targets = run.results[name].plan.name, run.results[name].targets
        return [None, name, recipe, *(f"{target}:{recipe}" for target in targets)]

    finished = _finished(run)
    matches = [name for name in finished if wanted in spellings(name)]
    if len(matches) == 1:
        return matches[0]
    listing = "".join(
        f"\n  {name}: {record.plan.describe()}, for {', '.join(record.targets)}"
        for name, record in run.results.items()
        if name in (matches or finished)
    )
    problem = "holds several results" if matches else f"has no result `{wanted}`"
    raise UserError(f"{run.folder} {problem}. Choose one with --recipe:{listing}")


def _run_trials(run: Run, config: ReportConfig) -> list[Trial]:
    """A run's results as trials: with their last scores, and measured if there are statistics."""
    names, source = _finished(run), source_of(run, config.model)
    trials = []
    for name in names:
        unscored = _trial(run, name)
        scored = read_trial(run.folder, unscored.name)
        current = scored and run.vouches_for(scored.weights)
        trials.append(replace(scored if scored and current else unscored, name=name))
    blocks = range(source.arch.blocks)
    if any(statistics_file(index) not in run.files for index in blocks):
        return trials
    _check_intact(
        run, [f for i in blocks for f in (statistics_file(i), *(result_file(n, i) for n in names))]
    )
    # A diagnosis smooths each block again, which gives other scales than an earlier release's.
    records = {name: run.results[name] for name in names}
    variants = [
        Variant(r.plan, n) for n, r in records.items() if r.arithmetic == arithmetic_of(r.plan)
    ]
    with Supervisor(config, source.arch.blocks) as workers:
        scores = score(variants, [], source, run.folder, workers, diagnose=True)
        measured = {v.stored_as: m for v, m in zip(variants, scores, strict=True)}
    return [
        replace(t, blocks=m.blocks, error=m.failure) if (m := measured.get(t.name)) else t
        for t in trials
    ]


def _trial(run: Run, result: str) -> Trial:
    assert run.model is not None
    record = run.results[result]
    options = {"model": run.model.name, **plan_options(record.plan)}
    options |= {"kv_cache": record.plan.kv_cache or "none", "export": " ".join(record.targets)}
    return Trial(
        name=trial_name(run, record.plan),
        options=options,
        plan=record.plan,
        weights=run.weights.digest if run.weights else None,
    )


def _exported_size(run: Run, result: str, wanted: str | None) -> int | None:
    """That of the result's export, if the run holds one; for TARGET:RECIPE, of that target's."""
    plan, target = run.results[result].plan.to_json(), (wanted or "").rpartition(":")[0]
    alike = (n for n, r in run.exports.items() if r["plan"] == plan and target in ("", r["target"]))
    return next(filter(None, (folder_bytes(run.folder / EXPORTS / name) for name in alike)), None)


def _finished(run: Run) -> list[str]:
    if not (finished := run.finished_results()):
        raise UserError(f"{run.folder} has no finished result. Run `distquant quantize` again.")
    return finished


def _check_intact(run: Run, files: list[str]) -> None:
    if lacking := run.lacks(files):
        raise UserError(f"{run.folder / lacking[0]} is damaged. Run `distquant quantize` again.")
