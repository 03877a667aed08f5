"""SmoothQuant's own statistics file: each linear module's path -> its input channels' maxima."""

from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from distquant.errors import UserError
from distquant.model.architecture import Architecture, Tensors
from distquant.model.formats.checkpoint import open_file
from distquant.model.source import ALL_ROWS
from distquant.quant.plan import Plan
from distquant.quant.smoothing import smooths
from distquant.quant.statistics import HEAD_SITE, PROBE_TOKENS, SiteStatistics, Statistics
from distquant.store.run import statistics_file


def from_statistics(run_folder: Path, arch: Architecture) -> Tensors:
    family = arch.family
    scales: Tensors = {}
    for index in range(arch.blocks):
        for site in family.sites:
            peak = _stored_peak(run_folder, index, site.name)
            modules = [family.watched_at(site), *map(family.module_of, site.consumers)]
            scales |= {_path(arch, index, module): peak for module in modules}
    return scales | {family.outer["head"]: _stored_peak(run_folder, arch.blocks, HEAD_SITE)}


def read_act_scales(path: Path, arch: Architecture, plans: list[Plan]) -> Tensors:
    """Refuse a file that doesn't fit the model, or lacks what the plans need."""
    if not path.is_file():
        raise UserError(f"There is no file {path}. Check --act-scales.")
    if any(plan.kv_cache for plan in plans):
        raise UserError(
            "--act-scales holds no K and V ranges. For --kv-cache, calibrate on --data."
        )
    if any(plan.rounding == "gptq" for plan in plans):
        raise UserError(
            "--act-scales holds only maxima, and GPTQ needs text. Calibrate on --data, or use "
            "--rounding nearest."
        )
    scales = {
        name: stored.read(ALL_ROWS).float().clone() for name, stored in open_file(path).items()
    }
    for index in range(arch.blocks):
        for site in arch.family.sites:
            role = site.consumers[0]
            module = _path(arch, index, arch.family.watched_at(site))
            inputs = [plan.layer(index, role).input for plan in plans]
            needed = any(smooths(site, plan) for plan in plans)
            if module in scales:
                _check_vector(scales[module], arch.input_width(role), f"{path}: {module}")
            elif needed or any(fmt and fmt.per == "static" for fmt in inputs):
                raise UserError(f"{path} has no entry for {module}. Use this model's own file.")
    return scales


def to_statistics(scales: Tensors, arch: Architecture, index: int) -> Statistics:
    """Maxima alone, which serve a fixed alpha. Any input will do to check a fold."""
    sites = {}
    for site in arch.family.sites:
        if (peak := scales.get(_path(arch, index, arch.family.watched_at(site)))) is not None:
            zeros, no_rows = torch.zeros_like(peak), torch.empty(0, len(peak))
            sites[site.name] = SiteStatistics(peak, zeros, no_rows, zeros, no_rows, torch.tensor(0))
    generator = torch.Generator().manual_seed(index)
    return Statistics(sites, probe=torch.randn(1, PROBE_TOKENS, arch.width, generator=generator))


def _check_vector(vector: Tensor, width: int, where: str) -> None:
    if vector.shape != (width,):
        raise UserError(
            f"{where} has shape {list(vector.shape)}, not [{width}]. Use this model's own file."
        )
    if not (vector.isfinite() & (vector >= 0)).all():
        raise UserError(
            f"{where} has a negative or non-finite maximum. Calibrate on --data instead."
        )


def _path(arch: Architecture, index: int, module: str) -> str:
    return arch.family.stored_name(f"{arch.family.blocks}.{index}.{module}")


def _stored_peak(run_folder: Path, position: int, site: str) -> Tensor:
    with safe_open(run_folder / statistics_file(position), "pt") as file:
        return torch.maximum(*(file.get_tensor(f"{site}.{n}") for n in ("absmax", "first_absmax")))
