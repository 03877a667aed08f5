"""`distquant eval`: perplexity, KL from the float model and top-1 agreement."""

import logging
import math
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from distquant import data
from distquant.calibration_store import Rows, check_tokens, stored_calibration, within_positions
from distquant.config import DataOptions, EvalConfig, group
from distquant.engine.job import EMBEDDING
from distquant.engine.pool import lazy_pool
from distquant.engine.ring import run_ring
from distquant.engine.scoring import ScoringJob
from distquant.errors import UserError
from distquant.pipeline import source_of
from distquant.quant.batches import make_batches
from distquant.run import TOKENS, Run, read_run, result_file

log = logging.getLogger(__name__)

_SHARED_TOKENS = 24  # a run this long is no coincidence


@dataclass(frozen=True)
class Scores:
    result: str
    recipe: str
    windows: int
    seq_len: int
    float_perplexity: float
    perplexity: float
    kl: float
    top1_agreement: float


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
    if calibrated and _overlap(stored_calibration(run).rows, windows):
        log.warning("This is the calibration text, so the scores flatter. Use other --data.")
    job = ScoringJob(name, plan, make_batches(windows, config.batch_size))
    positions = list(range(EMBEDDING, source.arch.blocks + 1))
    with lazy_pool(config, source.arch.blocks) as pool:
        *_, head = run_ring(pool(), job, source, run.folder, positions, "Scoring")
    float_loss, loss, kl, agreement = (
        fmean(getattr(window, figure) for window in head.report)
        for figure in ("float_loss", "loss", "kl", "agreement")
    )
    if not math.isfinite(float_loss + loss + kl):
        raise UserError(
            f"The logits are non-finite on this text in {source.dtype_name}. Quantize again with "
            "a wider --dtype."
        )
    perplexities = math.exp(float_loss), math.exp(loss)
    return Scores(name, plan.recipe, len(windows), options.seq_len, *perplexities, kl, agreement)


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
