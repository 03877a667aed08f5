"""Observing a block, or the final norm, while the calibration text passes through it."""

from collections.abc import Container
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

from distquant.engine.job import Context
from distquant.errors import UserError
from distquant.model.architecture import Tensors
from distquant.model.experts import Expert
from distquant.model.families import Site
from distquant.quant.batches import Batch
from distquant.quant.gptq import Hessian
from distquant.quant.statistics import (
    FEW_TOKENS,
    HEAD_SITE,
    PROBE_TOKENS,
    ExpertObserver,
    Positions,
    SiteObserver,
    Statistics,
    cache_absmax,
)


class BlockCalibration:
    def __init__(
        self,
        context: Context,
        index: int,
        tensors: Tensors,
        batches: list[Batch],
        observing: bool = True,
        hessian_sites: Container[str] = (),
    ) -> None:
        """A block that is not `observing` records no statistics, and at most Hessians."""
        self._runner, self._index, self._dtype = context.runner, index, context.source.dtype
        self._module = context.runner.block(index, tensors, self._dtype)
        self._sites: dict[str, SiteObserver] = {}
        self._expert_sites: dict[str, ExpertObserver] = {}
        self._hessians: dict[str, Hessian] = {}
        self._observed: Tensors = {}
        self._family, like = context.source.arch.family, _like(context)
        for site in self._family.sites:
            channels = context.source.arch.input_width(site.consumers[0])
            if observing and site.expert is None:
                self._sites[site.name] = SiteObserver(batches, channels, like)
            elif observing:
                self._expert_sites[site.name] = ExpertObserver(batches, channels, like)
            if site.name in hessian_sites:
                self._hessians[site.name] = Hessian(channels, context.runner.device)

    def step(self, batch: Batch, hidden: Tensor) -> Tensor:
        positions = Positions.of(batch, hidden.device)
        if "probe" not in self._observed:
            self._observed["probe"] = hidden[:1, :PROBE_TOKENS].clone()
        hooks = [
            self._module.get_submodule(self._family.watched_at(site)).register_forward_pre_hook(
                partial(self._observe, site, positions)
            )
            for site in self._family.sites
        ]
        cache_hook = partial(self._observe_cache, positions) if self._sites else None
        output = self._runner.run(self._module, self._index, hidden, cache_hook)
        for hook in hooks:
            hook.remove()
        return output

    def statistics(self) -> Statistics:
        sites = {name: seen.result() for name, seen in (self._sites | self._expert_sites).items()}
        for site in self._family.sites:
            if site.expert is not None and sites[site.name].tokens < FEW_TOKENS:
                fed = sites["mlp_in"]
                stand_ins = self._expert(site).inner(fed.rows if len(fed.rows) else fed.first_rows)
                sites[site.name] = sites[site.name].topped_up(stand_ins)
        return _checked(Statistics(sites, **self._observed), f"Block {self._index}", self._dtype)

    def hessians(self) -> Tensors:
        return {name: hessian.result() for name, hessian in self._hessians.items()}

    def _expert(self, site: Site) -> Expert:
        name = self._family.watched_at(site).rpartition(".")[0]
        return cast(Expert, self._module.get_submodule(name))

    def _observe(self, site: Site, positions: Positions, _: nn.Module, args: tuple[Tensor]) -> None:
        (inputs,), padding = args, positions.padding
        if site.expert is None:  # some families flatten the sequences
            inputs = inputs.reshape(-1, positions.length, inputs.shape[-1])
            if site.name in self._sites:
                self._sites[site.name].observe(inputs, positions)
        else:
            tokens = self._expert(site).tokens
            if site.name in self._expert_sites:
                self._expert_sites[site.name].observe(inputs, tokens, positions)
            inputs, padding = (
                inputs[None],
                None if padding is None else padding.view(1, -1)[:, tokens],
            )
        if site.name in self._hessians:
            self._hessians[site.name].observe(inputs, padding)

    def _observe_cache(
        self, positions: Positions, keys: Tensor, values: Tensor
    ) -> tuple[Tensor, Tensor]:
        for name, states in (("k_absmax", keys), ("v_absmax", values)):
            seen = cache_absmax(states, positions)
            self._observed[name] = torch.maximum(self._observed.get(name, seen), seen)
        return keys, values


class HeadCalibration:
    """The head's input. The head itself is not run."""

    def __init__(self, context: Context, tensors: Tensors, batches: list[Batch]) -> None:
        self._dtype = context.source.dtype
        self._finale = context.runner.finale(tensors, self._dtype)
        self._site = SiteObserver(batches, context.source.arch.table_width, _like(context))

    def step(self, batch: Batch, hidden: Tensor) -> None:
        self._site.observe(self._finale(hidden), Positions.of(batch, hidden.device))

    def statistics(self) -> Statistics:
        statistics = Statistics({HEAD_SITE: self._site.result()})
        return _checked(statistics, "The last block's output", self._dtype)


def _like(context: Context) -> Tensor:
    return torch.empty(0, dtype=context.source.dtype, device=context.runner.device)


def _checked(statistics: Statistics, where: str, dtype: torch.dtype) -> Statistics:
    ranges = {name: site.peak for name, site in statistics.sites.items()}
    if statistics.k_absmax is not None:
        ranges["keys"] = statistics.k_absmax
    for name, values in ranges.items():
        if not values.isfinite().all():
            remedy = (
                "float16 ends at 65,504: use --dtype bfloat16 or float32."
                if dtype == torch.float16
                else "The model's weights overflow or are damaged: check the checkpoint."
            )
            raise UserError(f"{where} has a non-finite activation at {name}. {remedy}")
    return statistics
