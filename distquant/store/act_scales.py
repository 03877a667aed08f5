"""Reading and writing `act_scales.pt`, the statistics file of the original SmoothQuant code.

The file maps each linear module's name to the largest magnitude of each of its input channels.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from distquant.base.paths import statistics_file
from distquant.errors import UserError
from distquant.model.architecture import Architecture
from distquant.model.families import Site
from distquant.model.formats.checkpoint import ALL_ROWS, open_file
from distquant.model.layout import BlockLayout, Tensors, expert_names
from distquant.model.states import HIDDEN
from distquant.quant.plan import Plan
from distquant.quant.smoothing import smooths
from distquant.quant.statistics import HEAD_SITE, PROBE_TOKENS, SiteStatistics, Statistics


def from_statistics(run_folder: Path, arch: Architecture) -> Tensors:
    """Build the content of `act_scales.pt` from the statistics that a run has stored."""
    scales: Tensors = {}
    for index, layout in enumerate(arch.layouts):
        for site in layout.sites:
            # A site inside the experts has statistics for each expert. Any other has one set.
            site_maxima = _stored_maxima(run_folder, index, layout.site_keys(site))
            for expert, maxima in enumerate(site_maxima):
                for module in _modules_fed_by(site, layout, expert):
                    scales[arch.stored_name(index, module)] = maxima

    (head_maxima,) = _stored_maxima(run_folder, arch.blocks, [HEAD_SITE])
    scales[arch.family.outer["head"]] = head_maxima
    return scales


def _modules_fed_by(site: Site, layout: BlockLayout, expert: int) -> list[str]:
    """List the modules that take a site's input. For a site in the experts, list one expert's."""
    watched_modules = expert_names(layout.module_to_hook(site), layout.experts)
    modules = [watched_modules[expert]]
    for linear in layout.consumers(site):
        names = expert_names(linear.module, linear.experts)
        if site.per_expert:
            names = names[expert : expert + 1]
        modules.extend(names)
    return modules


def _stored_maxima(run_folder: Path, position: int, site_keys: Iterable[str]) -> list[Tensor]:
    """Read each site's channel maxima over all tokens, including each row's first token."""
    maxima = []
    with safe_open(run_folder / statistics_file(position), "pt") as file:
        for key in site_keys:
            later_tokens = file.get_tensor(f"{key}.absmax")
            first_tokens = file.get_tensor(f"{key}.first_absmax")
            maxima.append(later_tokens.maximum(first_tokens))
    return maxima


def read_act_scales(path: Path, arch: Architecture, plans: list[Plan]) -> Tensors:
    """Read an `act_scales.pt`. Refuse it if it doesn't fit the model, or the plans need more."""
    if not path.is_file():
        raise UserError(f"There is no file {path}. Check --act-scales.")
    _check_maxima_suffice(arch, plans)

    scales = {}
    for name, stored in open_file(path).items():
        scales[name] = stored.read(ALL_ROWS).float().clone()

    for index, layout in enumerate(arch.layouts):
        for site, _, module in _site_entries(arch, index):
            if module in scales:
                _check_maxima(scales[module], layout.channels(site), f"{path}: {module}")
            elif any(_needs_maxima(plan, site, layout, index) for plan in plans):
                raise UserError(f"{path} has no entry for {module}. Use this model's own file.")
    return scales


def _check_maxima_suffice(arch: Architecture, plans: list[Plan]) -> None:
    """Refuse a model or a plan that needs calibration text, which channel maxima can't replace."""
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
        raise UserError("--act-scales holds only maxima, and --max-size needs text. Use --data.")
    if any(plan.stores_importance for plan in plans):
        raise UserError("--act-scales holds only maxima, and an imatrix needs text. Use --data.")
    if any(plan.method.needs_text for plan in plans):
        raise UserError(
            "--act-scales holds only maxima, and GPTQ needs text. Calibrate on --data, or use "
            "--rounding nearest."
        )


def _needs_maxima(plan: Plan, site: Site, layout: BlockLayout, index: int) -> bool:
    """Tell whether the plan smooths this site, or gives its input a calibrated scale."""
    if smooths(site, layout, plan, index):
        return True
    input_format = plan.layer(index, layout.consumers(site)[0]).input
    return input_format is not None and input_format.calibrated


def _check_maxima(maxima: Tensor, channels: int, entry_name: str) -> None:
    """Refuse an entry unless it has one finite, non-negative value for each channel."""
    if maxima.shape != (channels,):
        raise UserError(
            f"{entry_name} has shape {list(maxima.shape)}, not [{channels}]. Use this model's own "
            "file."
        )
    if not (maxima.isfinite() & (maxima >= 0)).all():
        raise UserError(
            f"{entry_name} has a negative or non-finite maximum. Calibrate on --data instead."
        )


def to_statistics(scales: Tensors, arch: Architecture, index: int) -> Statistics:
    """Build one block's statistics from channel maxima, which are all that a fixed alpha needs.

    The position after the last block stands for the head, which gets no sites.
    """
    sites = {}
    if index < arch.blocks:
        for _, key, module in _site_entries(arch, index):
            if module not in scales:
                continue
            maxima = scales[module]
            zeros = torch.zeros_like(maxima)
            no_rows = torch.empty(0, len(maxima))
            sites[key] = SiteStatistics(maxima, zeros, no_rows, zeros, no_rows, torch.tensor(0))

    # The probe only checks that smoothing leaves the block's output alone, so any input will do.
    generator = torch.Generator().manual_seed(index)
    probe = torch.randn(1, PROBE_TOKENS, arch.hidden_size, generator=generator)
    return Statistics(sites, probe={HIDDEN: probe})


def _site_entries(arch: Architecture, index: int) -> Iterator[tuple[Site, str, str]]:
    """Yield each site of a block, with its key in our statistics and its key in `act_scales.pt`."""
    layout = arch.block(index)
    for site in layout.sites:
        modules = expert_names(layout.module_to_hook(site), layout.experts)
        for key, module in zip(layout.site_keys(site), modules, strict=True):
            yield site, key, arch.stored_name(index, module)
