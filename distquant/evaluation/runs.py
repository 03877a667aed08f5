"""`distquant eval` and `distquant report`: a run's stored results, against the float model."""

import time
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from distquant.base.files import folder_bytes
from distquant.config import DataOptions, EvalConfig, QuantizeConfig, ReportConfig, group
from distquant.config.arguments import as_command
from distquant.config.files import read_config_file
from distquant.config.options import parse_options
from distquant.engine.jobs.scoring import Variant, score, while_decoding
from distquant.engine.pool import Supervisor
from distquant.errors import UserError
from distquant.evaluation import gate, provenance
from distquant.evaluation.report import check_report_folder, write_report
from distquant.evaluation.texts import read_text, warn_if_calibrated_on
from distquant.model.formats.hub import CARD
from distquant.model.source import Source
from distquant.pipeline.card import add_scores
from distquant.quant.figures import Figures
from distquant.quant.plan import Plan
from distquant.store.claim import source_of
from distquant.store.run import (
    CONFIG,
    EXPORTS,
    Run,
    arithmetic_of,
    is_run,
    reading_run,
    result_file,
    statistics_file,
)
from distquant.store.study import Study, Text, is_sweep
from distquant.store.trials import (
    Trial,
    comparable,
    latest,
    read_trial,
    run_options,
    save_trial,
    shown_options,
    trial_files,
    unscored,
)

JOINED_REPORT = "distquant-report"


@dataclass(frozen=True, kw_only=True)
class Scores(Figures):
    result: str
    recipe: str
    windows: int
    seq_len: int
    decode: Figures | None  # with one input scale a call, the figures above are for prefill
    gate: str | None  # why it failed --max-kl

    @classmethod
    def of(
        cls,
        figures: Figures,
        result: str,
        plan: Plan,
        text: Text,
        decode: Figures | None,
        gate: str | None,
    ) -> "Scores":
        count, length = len(text.windows), len(text.windows[0])
        return cls(
            **vars(figures),
            result=result,
            recipe=plan.name,
            windows=count,
            seq_len=length,
            decode=decode,
            gate=gate,
        )


def evaluate(config: EvalConfig) -> Scores:
    if not is_run(folder := Path(config.run)) and (folder / "config.json").is_file():
        raise UserError(f"{folder} is a checkpoint. Give its float model as --reference.")
    with reading_run(folder) as run:
        name, source = choose_result(run, config.recipe), source_of(run, config.model)
        text = read_text(group(config, DataOptions), source, config.trust_remote_code)
        with Supervisor(config, source.arch.blocks) as workers:
            test = Test(text, config.max_kl, as_command("eval", config))
            return score_result(run, source, name, config.recipe, test, workers)


@dataclass(frozen=True)
class Test:
    text: Text
    max_kl: float | None
    command: str  # for the report


def score_result(
    run: Run, source: Source, name: str, wanted: str | None, test: Test, workers: Supervisor
) -> Scores:
    """Also keeps the scores, for the report and in the cards. `wanted` is as for --recipe."""
    plan, blocks, text = run.results[name].plan, range(source.arch.blocks), test.text
    _check_intact(run, run.result_files(name))
    if plan.needs_statistics:
        warn_if_calibrated_on(run, source, [text])
    variants = [Variant(p, name) for p in dict.fromkeys([plan, while_decoding(plan)])]
    found = list(score(variants, text.batches, source, run.folder, workers))
    if failure := next((scored.failure for scored in found if scored.failure), None):
        raise UserError(failure)
    exports = _exports_of(run, name, wanted)
    if size := next(filter(None, map(_size_of, exports)), None):
        for scored in found:
            scored.figures = scored.figures and replace(scored.figures, size_bytes=size)
    figures, facts = found[0].figures, provenance.of_scoring(text, workers, test.command)
    assert figures is not None
    trial = replace(_trial(run, name), text=text.digest, test=text.name, scored_at=time.time())
    with suppress(OSError):  # kept for `distquant report`, unless the run is read-only
        save_trial(
            run.folder, replace(trial, figures=figures, windows=found[0].windows, facts=facts)
        )
    for folder in exports:
        add_scores(folder, figures, text)
    worse = max(found, key=lambda scored: scored.figures.kl if scored.figures else 0.0)
    verdict = partial(gate.verdict, plan.name, worse, test.max_kl, source.arch, plan)
    current = run.results[name].arithmetic == arithmetic_of(plan)
    if verdict() and current and not run.lacks([statistics_file(index) for index in blocks]):
        (measured,) = score(variants[:1], [], source, run.folder, workers, diagnose=True)
        worse.blocks = measured.blocks
    return Scores.of(figures, name, plan, text, found[1].figures if found[1:] else None, verdict())


def report(config: ReportConfig) -> Path:
    """Of one run or sweep, or of several together. The same score in two of them counts once."""
    trials, out = list[Trial](), Path(config.run)
    if config.out or config.others:
        check_report_folder(out := Path(config.out or JOINED_REPORT))
    for folder in map(Path, (config.run, *config.others)):
        if is_sweep(folder):
            trials += Study(folder).table()
        else:
            with reading_run(folder) as run:
                trials += _run_trials(run, config)
    write_report(out, comparable(latest(trials)))
    return out / "report.html"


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
    """A run's results as trials, scored on each text, and measured if there are statistics."""
    names, source = _finished(run), source_of(run, config.model)
    trials, made = [], provenance.of_run(run)
    with suppress(UserError):  # the user may have removed its config
        last = parse_options(QuantizeConfig, read_config_file(str(run.folder / CONFIG)), {})
        made["Last quantized by"] = as_command("quantize", last)
    stored = latest(
        [t for t in map(read_trial, trial_files(run.folder)) if t and run.vouches_for(t.weights)]
    )
    for name in names:
        own = _trial(run, name)
        for trial in [t for t in stored if t.name == own.name] or [own]:
            shown = trial.name if config.others else name  # runs may share a result's name
            trials.append(replace(trial, name=shown, options=own.options, facts=made | trial.facts))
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
        measured = {v.plan: m for v, m in zip(variants, scores, strict=True)}
    return [
        replace(t, blocks=m.blocks, error=m.failure)
        if (m := t.plan and measured.get(t.plan))
        else t
        for t in trials
    ]


def _trial(run: Run, result: str) -> Trial:
    record = run.results[result]
    own = {"kv_cache": record.plan.kv_cache or "none", "export": record.targets}
    return unscored(run, record.plan, shown_options(run_options(run) | own))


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
