"""SmoothQuant's own statistics file: each linear module's path -> its input channels' maxima."""

from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from distquant.base.paths import statistics_file
from distquant.errors import UserError
from distquant.model.architecture import Architecture
from distquant.model.families import Site
from distquant.model.formats.checkpoint import ALL_ROWS, open_file
from distquant.model.layout import Tensors, numbered
from distquant.model.states import HIDDEN
from distquant.quant.plan import Plan
from distquant.quant.smoothing import smooths
from distquant.quant.statistics import HEAD_SITE, PROBE_TOKENS, SiteStatistics, Statistics


def from_statistics(run_folder: Path, arch: Architecture) -> Tensors:
    scales: Tensors = {}
    for index, layout in enumerate(arch.layouts):
        for site in layout.sites:
            watched = numbered(layout.watched_at(site), layout.experts)
            fed = [numbered(each.module, each.experts) for each in layout.consumers(site)]
            for number, peak in enumerate(_stored_peaks(run_folder, index, layout.site_keys(site))):
                own = (each[number : number + 1] if site.per_expert else each for each in fed)
                modules = (watched[number], *chain(*own))
                scales |= {arch.stored_name(index, module): peak for module in modules}
    (head,) = _stored_peaks(run_folder, arch.blocks, [HEAD_SITE])
    return scales | {arch.family.outer["head"]: head}


def read_act_scales(path: Path, arch: Architecture, plans: list[Plan]) -> Tensors:
    """Refuse a file that doesn't fit the model, or lacks what the plans need."""
    if not path.is_file():
        raise UserError(f"There is no file {path}. Check --act-scales.")
    if arch.hands_on_a_tree:
        raise UserError(
            f"The blocks of `{arch.model_type}` take more than hidden states, so checking a fold "
            "needs text, and --act-scales holds none. Calibrate on --data."
        )
    if any(plan.kv_cache for plan in plans):
        raise UserError(
            "--act-scales holds no K and V ranges. For --kv-cache, calibrate on --data."
        )
    if any(plan.max_size for plan in plans):
        raise UserError("--act-scales holds only maxima, and --promote-to needs text. Use --data.")
    if any(plan.method.needs_text for plan in plans):
        raise UserError(
            "--act-scales holds only maxima, and GPTQ needs text. Calibrate on --data, or use "
            "--rounding nearest."
        )
    scales = {
        name: stored.read(ALL_ROWS).float().clone() for name, stored in open_file(path).items()
    }
    for index, layout in enumerate(arch.layouts):
        for site, _, module in _inputs(arch, index):
            inputs = [plan.layer(index, layout.consumers(site)[0]).input for plan in plans]
            needed = any(smooths(site, layout, plan, index) for plan in plans)
            if module in scales:
                _check_vector(scales[module], layout.channels(site), f"{path}: {module}")
            elif needed or any(fmt and fmt.calibrated for fmt in inputs):
                raise UserError(f"{path} has no entry for {module}. Use this model's own file.")
    return scales


def to_statistics(scales: Tensors, arch: Architecture, index: int) -> Statistics:
    """Statistics of maxima alone, which is all that a fixed alpha needs. The probe is random,
    since any input will do to check a fold."""
    sites = {}
    for _, key, module in _inputs(arch, index) if index < arch.blocks else ():
        if (peak := scales.get(module)) is not None:
            zeros, no_rows = torch.zeros_like(peak), torch.empty(0, len(peak))
            sites[key] = SiteStatistics(peak, zeros, no_rows, zeros, no_rows, torch.tensor(0))
    generator = torch.Generator().manual_seed(index)
    probe = torch.randn(1, PROBE_TOKENS, arch.hidden_size, generator=generator)
    return Statistics(sites, probe={HIDDEN: probe})


def _check_vector(vector: Tensor, width: int, where: str) -> None:
    if vector.shape != (width,):
        raise UserError(
            f"{where} has shape {list(vector.shape)}, not [{width}]. Use this model's own file."
        )
    if not (vector.isfinite() & (vector >= 0)).all():
        raise UserError(
            f"{where} has a negative or non-finite maximum. Calibrate on --data instead."
        )


def _stored_peaks(run_folder: Path, position: int, keys: Iterable[str]) -> list[Tensor]:
    with safe_open(run_folder / statistics_file(position), "pt") as file:
        read = file.get_tensor
        return [read(f"{key}.absmax").maximum(read(f"{key}.first_absmax")) for key in keys]


def _inputs(arch: Architecture, index: int) -> Iterator[tuple[Site, str, str]]:
    """Each site, the name of its statistics, and the module that the file lists them under."""
    layout = arch.block(index)
    for site in layout.sites:
        modules = numbered(layout.watched_at(site), layout.experts)
        for key, module in zip(layout.site_keys(site), modules, strict=True):
            yield site, key, arch.stored_name(index, module)
