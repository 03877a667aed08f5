"""Describe a finished job, its exports and their scores, as a command prints them at its end."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path, PosixPath
from statistics import median
from textwrap import indent
from typing import Any

from rich.filesize import decimal

from distquant.base import folders
from distquant.base.files import folder_bytes
from distquant.base.paths import CALIBRATION
from distquant.cli.scores import describe_scores
from distquant.evaluation.runs import Scores
from distquant.model.side_files import uncopied_entries
from distquant.pipeline.job import FinishedExport, FinishedJob
from distquant.quant.diagnosis import describe_idle_experts
from distquant.quant.layer_groups import weights_by_ggml_type
from distquant.quant.smoothing import site_smoothing, smooths
from distquant.store.result import Result, quantized_share
from distquant.store.run import Run
from distquant.writers import writer_for
from distquant.writers.consumers import assess_support
from distquant.writers.servers import server_rules

BlockNotes = dict[str, Any]  # A run records this for each block that it has quantized.

_FILES_LISTED = 12
# Each setting of --smooth maps to the reason that it can leave a site unsmoothed.
_WHY_NOT_SMOOTHED = {"all": "nothing to fold a scale into", "norms": "--smooth norms"}


def describe_job(job: FinishedJob, scores: Sequence[Scores] = ()) -> str:
    """Describe a job's model, run folder and exports. `scores` has one item for each export."""
    run = job.run
    lines = [f"Model: {job.source.describe()}", f"Run: {path_as_typed(run.folder)}"]
    if not job.written:
        lines.append("Prepared. `quantize` can now run offline with the same arguments.")
        return "\n".join(lines)

    calibration = run.calibration
    if calibration and any(written.export.plan.needs_statistics for written in job.written):
        if calibration.imported:
            origin = "from --act-scales"
        else:
            origin = f"{calibration.samples} samples, {calibration.tokens:,} tokens"
        lines.append(f"Statistics: {path_as_typed(run.folder / CALIBRATION)} ({origin})")

    for written, export_scores in _with_scores(job, scores):
        lines.append("")
        lines += describe_export(written, _describe_quantization(run, written))
        if export_scores:
            lines.append(indent(describe_scores(export_scores), "  "))
    return "\n".join(lines)


def job_json(job: FinishedJob, scores: Sequence[Scores]) -> dict[str, Any]:
    """Return the object that `quantize --json` prints."""
    exports = [
        {
            "path": folders.address(written.folder),
            "target": written.export.target,
            "recipe": written.export.plan.name,
            "size_bytes": folder_bytes(written.folder),
            "reused": written.reused,
            "scores": asdict(export_scores) if export_scores else None,
        }
        for written, export_scores in _with_scores(job, scores)
    ]
    return {
        "model": job.source.location.name,
        "revision": job.source.location.revision,
        "run": folders.address(job.run.folder),
        "exports": exports,
    }


def _with_scores(
    job: FinishedJob, scores: Sequence[Scores]
) -> list[tuple[FinishedExport, Scores | None]]:
    """Pair each of a job's exports with its scores, if it has any."""
    by_export = {export_scores.export: export_scores for export_scores in scores}
    return [(written, by_export.get(written.folder.name)) for written in job.written]


def describe_export(written: FinishedExport, details: list[str]) -> list[str]:
    """Return an export's headline, followed by `details`, its omissions, and how to load it."""
    export = written.export
    folder = path_as_typed(written.folder)
    verb = "Kept" if written.reused else "Wrote"
    size = decimal(folder_bytes(written.folder))
    headline = f"{verb} {folder} ({size}): {export.target}, {export.plan.describe()}"
    lines = [
        *details,
        *_describe_omissions(written),
        *writer_for(export.target).next_steps(written.result, export.layout, folder),
        *assess_support(export.target, export.plan, written.result.source).notes,
    ]
    return [headline, *(f"  {line}" for line in lines)]


def _describe_omissions(written: FinishedExport) -> list[str]:
    """Name the source model's files and tensors that an export lacks."""
    source = written.result.source
    lines = []
    files = uncopied_entries(source.location.folder)
    if files:
        names = ", ".join(files[:_FILES_LISTED])
        if len(files) > _FILES_LISTED:
            names += f" and {len(files) - _FILES_LISTED} more"
        lines.append(f"Not copied from the model's folder, as no loader reads them: {names}")

    # Only the targets that servers load carry over the tensors that no block uses.
    target = written.export.target
    keeps_them = server_rules(target) and target != "gguf"
    if source.unused_tensors and not keeps_them and writer_for(target).holds_weights:
        tensor = next(iter(source.unused_tensors))
        lines.append(f"Left out, as no block uses it: {tensor}. The hf target keeps it.")
    return lines


def _describe_quantization(run: Run, written: FinishedExport) -> list[str]:
    """Say how much of a model was quantized, in what mix of recipes, and how it was smoothed."""
    result = written.result
    plan = written.export.plan
    notes = next(record.notes for record in run.results.values() if record.plan == plan)

    lines = _describe_share(result) + _describe_mix(result)
    if plan.is_smoothed:
        lines += _describe_smoothing(result, list(notes.values()))
    blocks = sorted(map(int, notes))
    idle_experts = {block: notes[str(block)].get("idle_experts", []) for block in blocks}
    return lines + describe_idle_experts(idle_experts)


def _describe_share(result: Result) -> list[str]:
    """Say what share of the weights is quantized, and which parts stay in float."""
    source = result.source
    plan = result.plan
    share = quantized_share(source, plan)
    if not share:
        return []

    in_float = []
    if plan.embedding is None:
        in_float.append("the embedding")
    if plan.head.weight is None:
        in_float.append("the head")
    ignored = [name for layout in result.arch.layouts for name in layout.ignore]
    in_float += dict.fromkeys(ignored)
    if plan.float_layers:
        in_float.append("the layers of --keep-float")
    if (source.tower_tensors or source.unused_tensors) and not plan.attention.ggml_type:
        in_float.append("all outside the language model")

    line = f"Quantized {share:.1%} of the weights."
    if in_float:
        line += f" In float: {', '.join(in_float)}."
    return [line]


def _describe_mix(result: Result) -> list[str]:
    """Name the layers that have another recipe, and count those that keep their published codes."""
    plan = result.plan
    lines = [f"In {part.describe()}." for part in plan.mix]
    if plan.attention.ggml_type:
        lines.append(_describe_types(result))
    elif plan.max_size:
        # The layers that --promote-to chose are the last part of the mix.
        lines[-1] = f"To fit {decimal(plan.max_size)}, promoted to {plan.mix[-1].describe()}."
    if plan.published:
        lines.append(f"Kept the source's codes in {len(plan.published)} layers.")
    return lines


def _describe_types(result: Result) -> str:
    """Say what share of the blocks' weights has each of llama.cpp's types."""
    weights = weights_by_ggml_type(result.plan, result.arch)
    shares = []
    for ggml_type, count in weights.most_common():
        name = ggml_type.upper() if ggml_type else "float"
        shares.append(f"{count / weights.total():.1%} {name}")
    return f"The blocks' weights are {', '.join(shares)}."


def _describe_smoothing(result: Result, notes: list[BlockNotes]) -> list[str]:
    """Say how many sites were smoothed and how strongly, and why any others were not."""
    titles = {}
    for layout in result.arch.layouts:
        for site in layout.sites:
            titles.update(dict.fromkeys(layout.site_keys(site), site.title))

    # A site's alpha is None where the search found that smoothing gains nothing.
    alphas = []
    searched: Counter[str] = Counter()
    declined: Counter[str] = Counter()
    for note in notes:
        for site_key, alpha in note["alphas"].items():
            searched[titles[site_key]] += 1
            if alpha is None:
                declined[titles[site_key]] += 1
            else:
                alphas.append(alpha)

    lines = []
    if alphas:
        drift = max(note["drift"] for note in notes)
        lines.append(
            f"Smoothed {len(alphas)} sites, alpha {min(alphas):g} to {max(alphas):g} (median "
            f"{median(alphas):g}); no block's output moved by more than {drift:.0e}."
        )
    skipped = _sites_never_smoothed(result)
    for title, count in declined.items():
        skipped.append(f"{title} in {count} of {searched[title]} places (no gain)")
    if skipped:
        lines.append(f"Not smoothed: {', '.join(skipped)}.")
    return lines


def _sites_never_smoothed(result: Result) -> list[str]:
    """Name each kind of site that the plan's smoothing does not reach, with the reason."""
    descriptions = []
    for index, layout in enumerate(result.arch.layouts):
        for site in layout.sites:
            smoothing = site_smoothing(site, layout, result.plan, index)
            if smoothing != "none" and not smooths(site, layout, result.plan, index):
                descriptions.append(f"{site.title} ({_WHY_NOT_SMOOTHED[smoothing]})")
    return list(dict.fromkeys(descriptions))


class _ArgumentPath(PosixPath):
    """A path that prints `./` before a leading dash, so that no command takes it for a flag."""

    def __str__(self) -> str:
        text = super().__str__()
        return f"./{text}" if text.startswith("-") else text


def path_as_typed(path: Path) -> Path:
    """Return a path as a user would type it: relative to the working folder, if it is in there."""
    if path.is_relative_to(Path.cwd()):
        path = path.relative_to(Path.cwd())
    return _ArgumentPath(path)
