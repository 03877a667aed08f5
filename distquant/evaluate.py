"""`distquant eval`: perplexity, KL from the float model and top-1 agreement."""

import logging
import math
from dataclasses import astuple, dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean

from distquant import data
from distquant.calibration_store import Rows, check_tokens, stored_calibration, within_positions
from distquant.claim import source_of
from distquant.config import DataOptions, EvalConfig, group
from distquant.engine.job import EMBEDDING
from distquant.engine.pool import Pool, Workers
from distquant.engine.ring import run_ring
from distquant.engine.scoring import ScoringJob
from distquant.errors import UserError
from distquant.model.source import Source
from distquant.quant.batches import make_batches
from distquant.quant.plan import LayerFormat, Plan
from distquant.run import TOKENS, Run, read_run, result_file

log = logging.getLogger(__name__)

_SHARED_TOKENS = 24  # a run this long is no coincidence


@dataclass(frozen=True)
class Figures:
    float_perplexity: float
    perplexity: float
    kl: float
    top1_agreement: float


@dataclass(frozen=True)
class Scores(Figures):
    result: str
    recipe: str
    windows: int
    seq_len: int
    decode: Figures | None  # with one input scale a call, the figures above are for prefill


def evaluate(config: EvalConfig) -> Scores:
    run = read_run(Path(config.run))
    name = choose_result(run, config.recipe)
    plan, source = run.results[name].plan, source_of(run, config.model)
    if lacking := run.lacks([result_file(name, index) for index in range(source.arch.blocks)]):
        raise UserError(f"{run.folder / lacking[0]} is damaged. Run `distquant quantize` again.")
    options = within_positions(group(config, DataOptions), source)
    windows = data.evaluation_windows(options, source.tokenizer(config.trust_remote_code))
    check_tokens(windows, source)
    calibrated = plan.needs_statistics and not run.lacks([TOKENS])
    if calibrated and _overlap(stored_calibration(run, source, []).rows, windows):
        log.warning("This is the calibration text, so the scores flatter. Use other --data.")
    job, decode = ScoringJob(name, plan, make_batches(windows, config.batch_size)), None
    with Workers(config, source.arch.blocks) as workers:
        figures = workers.attempt(partial(_score, job, source, run.folder))
        if _decoding(plan) != plan:
            decode = workers.attempt(
                partial(_score, replace(job, plan=_decoding(plan)), source, run.folder)
            )
    return Scores(*astuple(figures), name, plan.recipe, len(windows), options.seq_len, decode)


def _score(job: ScoringJob, source: Source, folder: Path, pool: Pool) -> Figures:
    positions = list(range(EMBEDDING, source.arch.blocks + 1))
    *_, head = run_ring(pool, job, source, folder, positions, "Scoring")
    float_loss, loss, kl, agreement = map(fmean, zip(*map(astuple, head.report), strict=True))
    if not math.isfinite(float_loss + loss + kl):
        raise UserError(
            f"The logits are non-finite on this text in {source.dtype_name}. Quantize again with "
            "a wider --dtype."
        )
    return Figures(math.exp(float_loss), math.exp(loss), kl, agreement)


def _decoding(plan: Plan) -> Plan:
    """While it generates, each call is one token."""

    def per_token(layer: LayerFormat) -> LayerFormat:
        if layer.input is None or layer.input.per != "call":
            return layer
        return replace(layer, input=replace(layer.input, per="token"))

    layers = {
        name: per_token(getattr(plan, name)) for name in ("attention", "feed_forward", "head")
    }
    return replace(plan, **layers)  # type: ignore[arg-type]


def choose_result(run: Run, wanted: str | None) -> str:
    """By recipe, by TARGET:RECIPE or by a result's own name, as long as that is clear."""
    finished = run.finished_results()
    if not finished:
        raise UserError(f"{run.folder} has no finished result. Run `distquant quantize` again.")

    def spellings(name: str) -> list[str | None]:
        recipe, targets = run.results[name].plan.recipe, run.results[name].targets
        return [None, name, recipe, *(f"{target}:{recipe}" for target in targets)]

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


def _overlap(calibration: Rows, windows: Rows) -> bool:
    """Compares tokens, so it sees the same text under another name or in another format."""
    # A row's first token may change when rows are joined.
    openings = {tuple(row[2 : 2 + _SHARED_TOKENS]) for row in calibration}
    return any(
        tuple(window[start : start + _SHARED_TOKENS]) in openings
        for window in windows
        for start in range(len(window) - _SHARED_TOKENS + 1)
    )
