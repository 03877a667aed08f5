"""What a command prints when it is done."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from itertools import zip_longest
from pathlib import Path, PosixPath
from statistics import median
from textwrap import indent
from typing import Any

from rich.filesize import decimal

from distquant.base import folders
from distquant.base.files import folder_bytes
from distquant.base.paths import CALIBRATION
from distquant.evaluation.checkpoints import CheckpointScores
from distquant.evaluation.report.tables import aligned, plus_minus
from distquant.evaluation.runs import Scores
from distquant.model.companions import left_behind
from distquant.pipeline.job import FinishedExport, FinishedJob
from distquant.quant.diagnosis import describe_idle_experts
from distquant.quant.figures import Figures
from distquant.quant.smoothing import site_smoothing, smooths
from distquant.store.result import Result, quantized_share
from distquant.store.run import Run
from distquant.writers import writer_for
from distquant.writers.consumers import support_of
from distquant.writers.servers import servers_of

_LISTED = 12
_UNSMOOTHED = {"all": "nothing to fold a scale into", "norms": "--smooth norms"}


def describe_job(report: FinishedJob, scores: Sequence[Scores] = ()) -> str:
    run = report.run
    lines = [f"Model: {report.source.describe()}", f"Run: {shown(run.folder)}"]
    if not report.written:
        return "\n".join([*lines, "Prepared. The same arguments now run `quantize` offline."])
    if run.calibration and any(item.export.plan.needs_statistics for item in report.written):
        counts = f"{run.calibration.samples} samples, {run.calibration.tokens:,} tokens"
        counts = "from --act-scales" if run.calibration.imported else counts
        lines.append(f"Statistics: {shown(run.folder / CALIBRATION)} ({counts})")
    for item, scored in zip_longest(report.written, scores):
        lines += ["", *describe_export(item, _details(run, item))]
        if scored:
            lines.append(indent(describe_scores(scored), "  "))
    return "\n".join(lines)


def job_json(report: FinishedJob, scores: Sequence[Scores]) -> dict[str, Any]:
    exports = [
        {
            "path": folders.address(item.folder),
            "target": item.export.target,
            "recipe": item.export.plan.name,
            "size_bytes": folder_bytes(item.folder),
            "reused": item.reused,
            "scores": scored and asdict(scored),
        }
        for item, scored in zip_longest(report.written, scores)
    ]
    location = report.source.location
    named = {"model": location.name, "revision": location.revision}
    return named | {"run": folders.address(report.run.folder), "exports": exports}


def describe_checkpoints(rows: list[CheckpointScores], report: Path | None) -> str:
    table = [["folder", "formats", "KL", "KL minus the first's", "perplexity", "top-1", "size"]]
    for row in rows:
        kl = plus_minus(row.kl, row.kl_stderr)
        figures = [f"{row.perplexity:.3f}", f"{row.top1_agreement:.1%}", decimal(row.size_bytes)]
        table.append([row.folder, row.formats, kl, _kl_difference(row), *figures])
    first = rows[0]
    title = f"On {first.windows} windows of {first.seq_len} tokens"
    title += f", where the float perplexity is {first.float_perplexity:.3f}"
    return "\n".join([title, *aligned(table), *([f"Wrote {report}/report.html"] if report else [])])


def _kl_difference(row: CheckpointScores) -> str:
    if row.kl_difference is None:
        return "-"
    sign = "+" if row.kl_difference >= 0 else ""
    return sign + plus_minus(row.kl_difference, row.kl_difference_stderr)


def describe_export(item: FinishedExport, details: list[str]) -> list[str]:
    export = item.export
    folder = shown(item.folder)
    verb = "Kept" if item.reused else "Wrote"
    size = decimal(folder_bytes(item.folder))
    lines = [
        *details,
        *_left_out(item),
        *writer_for(export.target).next_steps(item.result, export.layout, folder),
        *support_of(export.target, export.plan, item.result.source).notes,
    ]
    headline = f"{verb} {folder} ({size}): {export.target}, {export.plan.describe()}"
    return [headline, *(f"  {line}" for line in lines)]


def _left_out(item: FinishedExport) -> list[str]:
    """The source's files and tensors that this export lacks."""
    source = item.result.source
    lines = []
    if left := left_behind(source.location.folder):
        names = ", ".join(left[:_LISTED])
        if len(left) > _LISTED:
            names += f" and {len(left) - _LISTED} more"
        lines.append(f"Not copied from the model's folder, as no loader reads them: {names}")
    if source.extras and not servers_of(item.export.target):
        lines.append(f"Left out, as no block uses it: {next(iter(source.extras))}. hf keeps it.")
    return lines


def describe_scores(scores: Scores, is_trial: bool = False) -> str:
    def lines(figures: Figures) -> list[str]:
        change = figures.perplexity / figures.float_perplexity - 1
        return [
            f"  Perplexity, float      {figures.float_perplexity:.3f}",
            f"  Perplexity, quantized  {figures.perplexity:.3f} ({change:+.2%})",
            f"  KL from float          {figures.kl:.4f}",
            f"  Top-1 agreement        {figures.top1_agreement:.1%}",
        ]

    name = scores.result if is_trial else scores.recipe
    title = f"{name}, on {scores.windows} windows of {scores.seq_len} tokens"
    if scores.export:
        title += f", from the files of {scores.export}"
    if scores.calibration_overlap:
        title += f". Not held out: {scores.calibration_overlap.describe()}"
    if scores.decode is None:
        return "\n".join([title, *lines(scores)])
    prefill = ["Prefill, with one input scale for a whole window:", *lines(scores)]
    return "\n".join([title, *prefill, "Decode, with one for each token:", *lines(scores.decode)])


class _Typed(PosixPath):
    """A path that no command takes for a flag."""

    def __str__(self) -> str:
        text = super().__str__()
        return f"./{text}" if text.startswith("-") else text


def shown(path: Path) -> Path:
    return _Typed(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def _details(run: Run, item: FinishedExport) -> list[str]:
    plan = item.export.plan
    notes = next(record for record in run.results.values() if record.plan == plan).notes
    idle = {block: notes[str(block)].get("idle_experts", []) for block in sorted(map(int, notes))}
    smoothing = _smoothing(item, list(notes.values())) if plan.is_smoothed else []
    return _share(item.result) + _mix(item.result) + smoothing + describe_idle_experts(idle)


def _share(result: Result) -> list[str]:
    source = result.source
    plan = result.plan
    if not (share := quantized_share(source, plan)):
        return []
    tables = {"the embedding": plan.embedding, "the head": plan.head.weight}
    kept = [name for name, fmt in tables.items() if fmt is None]
    kept += dict.fromkeys(name for layout in result.arch.layouts for name in layout.ignore)
    if plan.float_layers:
        kept.append("the layers of --keep-float")
    if source.carried or source.extras:
        kept.append("all outside the language model")
    rest = f" In float: {', '.join(kept)}." if kept else ""
    return [f"Quantized {share:.1%} of the weights.{rest}"]


def _mix(result: Result) -> list[str]:
    plan = result.plan
    lines = [f"In {part.describe()}." for part in plan.mix]
    if plan.max_size:
        lines[-1] = f"To fit {decimal(plan.max_size)}, promoted to {plan.mix[-1].describe()}."
    if plan.published:
        lines.append(f"Kept the source's codes in {len(plan.published)} layers.")
    return lines


def _smoothing(item: FinishedExport, notes: list[dict[str, Any]]) -> list[str]:
    plan, layouts = item.export.plan, item.result.arch.layouts
    kinds = {key: site.title for b in layouts for site in b.sites for key in b.site_keys(site)}
    chosen = [(kinds[site], alpha) for note in notes for site, alpha in note["alphas"].items()]
    lines = []
    if alphas := [alpha for _, alpha in chosen if alpha is not None]:
        lines.append(
            f"Smoothed {len(alphas)} sites, alpha {min(alphas):g} to {max(alphas):g} (median "
            f"{median(alphas):g}); no block's output moved by more than "
            f"{max(note['drift'] for note in notes):.0e}."
        )
    left = (
        (site.title, site_smoothing(site, layout, plan, index))
        for index, layout in enumerate(layouts)
        for site in layout.sites
        if not smooths(site, layout, plan, index)
    )
    skipped = [f"{site} ({_UNSMOOTHED[how]})" for site, how in dict.fromkeys(left) if how != "none"]
    tried = Counter(kind for kind, _ in chosen)
    declined = Counter(kind for kind, alpha in chosen if alpha is None)
    skipped += [f"{kind} in {n} of {tried[kind]} places (no gain)" for kind, n in declined.items()]
    return lines + ([f"Not smoothed: {', '.join(skipped)}."] if skipped else [])
