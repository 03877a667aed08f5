"""`distquant eval` and `distquant report`: a run's stored results, against the float model."""

import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from distquant import data
from distquant.base.files import folder_bytes
from distquant.config import DataOptions, EvalConfig, EvalText, QuantizeConfig, ReportConfig, group
from distquant.config.arguments import as_command
from distquant.config.files import read_config_file
from distquant.config.options import parse_options
from distquant.engine.jobs.scoring import Variant, score, while_decoding
from distquant.engine.pool import Supervisor
from distquant.errors import UserError
from distquant.evaluation import gate, provenance
from distquant.evaluation.report import write_report
from distquant.evaluation.sweep_folder import is_sweep, read_sweep
from distquant.evaluation.trials import Trial, plan_options, read_trial, save_trial, trial_name
from distquant.model.formats.hub import CARD
from distquant.model.source import Source
from distquant.pipeline.card import add_scores
from distquant.quant.batches import digest, make_batches
from distquant.quant.figures import Figures
from distquant.store.calibration import Rows, check_tokens, stored_calibration, within_positions
from distquant.store.claim import source_of
from distquant.store.run import (
    CONFIG,
    EXPORTS,
    TOKENS,
    Run,
    arithmetic_of,
    is_run,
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
    gate: str | None  # why it failed --max-kl


def evaluate(config: EvalConfig) -> Scores:
    if config.others or config.dtype or config.out:
        raise UserError("Several folders, --dtype and --out are for checkpoints. Give --reference.")
    if not is_run(folder := Path(config.run)) and (folder / "config.json").is_file():
        raise UserError(f"{folder} is a checkpoint. Give its float model as --reference.")
    with reading_run(folder) as run:
        name, source = choose_result(run, config.recipe), source_of(run, config.model)
        text, command = group(config, DataOptions), as_command("eval", config)
        windows = windows_for(text, source, config.trust_remote_code)
        with Supervisor(config, source.arch.blocks) as workers:
            test = Test(text, windows, config.max_kl, command)
            return score_result(run, source, name, config.recipe, test, workers)


@dataclass(frozen=True)
class Test:
    text: DataOptions
    windows: Rows
    max_kl: float | None
    command: str  # for the report


def score_result(
    run: Run, source: Source, name: str, wanted: str | None, test: Test, workers: Supervisor
) -> Scores:
    """Also keeps the scores, for the report and in the cards. `wanted` is as for --recipe."""
    plan, blocks, windows = run.results[name].plan, range(source.arch.blocks), test.windows
    _check_intact(run, run.result_files(name))
    if plan.needs_statistics:
        warn_if_calibrated_on(run, source, windows)
    batches = make_batches(windows, test.text.batch_size)
    variants = [Variant(p, name) for p in dict.fromkeys([plan, while_decoding(plan)])]
    found = list(score(variants, batches, source, run.folder, workers))
    if failure := next((scored.failure for scored in found if scored.failure), None):
        raise UserError(failure)
    exports = _exports_of(run, name, wanted)
    if size := next(filter(None, map(_size_of, exports)), None):
        for scored in found:
            scored.figures = scored.figures and replace(scored.figures, size_bytes=size)
    figures, facts = found[0].figures, provenance.of_scoring(test.text, workers, test.command)
    assert figures is not None
    with suppress(OSError):  # kept for `distquant report`, unless the run is read-only
        trial = replace(_trial(run, name), text=digest(batches), figures=figures, facts=facts)
        save_trial(run.folder, trial)
    for folder in exports:
        add_scores(folder, figures, test.text, windows)
    refusal = None
    if test.max_kl and (worse := next((s for s in found if gate.fails(s, test.max_kl)), None)):
        current = run.results[name].arithmetic == arithmetic_of(plan)
        if current and not run.lacks([statistics_file(index) for index in blocks]):
            (measured,) = score(variants[:1], [], source, run.folder, workers, diagnose=True)
            worse.blocks = measured.blocks
        refusal = gate.verdict(plan.name, worse, test.max_kl, source.arch, plan)
    return Scores(
        **vars(figures),
        result=name,
        recipe=plan.name,
        windows=len(windows),
        seq_len=len(windows[0]),
        decode=found[1].figures if len(found) > 1 else None,
        gate=refusal,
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
    """By recipe, TARGET:RECIPE, or a result's or an export's name, as long as that is clear."""

    def spellings(name: str) -> list[str | None]:
        recipe, targets = run.results[name].plan.name, run.results[name].targets
        exports = (folder.name for folder in _exports_of(run, name, None))
        return [None, name, recipe, *(f"{target}:{recipe}" for target in targets), *exports]

    finished = _finished(run)
    matches = [name for name in finished if wanted in spellings(name)]
    # One that ships another type is chosen only by its own name, or its export's.
    matches = [name for name in matches if not run.results[name].plan.dtype] or matches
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
    trials, made = [], provenance.of_run(run)
    with suppress(UserError):  # the user may have removed its config
        last = parse_options(QuantizeConfig, read_config_file(str(run.folder / CONFIG)), {})
        made["Last quantized by"] = as_command("quantize", last)
    for name in names:
        unscored = _trial(run, name)
        scored = read_trial(run.folder, unscored.name)
        current = scored and run.vouches_for(scored.weights)
        trial = scored if scored and current else unscored
        trials.append(replace(trial, name=name, facts=made | trial.facts))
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


def _exports_of(run: Run, result: str, wanted: str | None) -> list[Path]:
    """The result's exports; for TARGET:RECIPE, that target's."""
    plan, target = run.results[result].plan.to_json(), (wanted or "").rpartition(":")[0]
    alike = (n for n, r in run.exports.items() if r["plan"] == plan and target in ("", r["target"]))
    return [run.folder / EXPORTS / name for name in alike]


def _size_of(export: Path) -> int:
    """Without its card, which the scores themselves change."""
    card = export / CARD
    return folder_bytes(export) - (card.stat().st_size if card.is_file() else 0)


def _finished(run: Run) -> list[str]:
    if not (finished := run.finished_results()):
        raise UserError(f"{run.folder} has no finished result. Run `distquant quantize` again.")
    return finished


def _check_intact(run: Run, files: list[str]) -> None:
    if lacking := run.lacks(files):
        raise UserError(f"{run.folder / lacking[0]} is damaged. Run `distquant quantize` again.")
