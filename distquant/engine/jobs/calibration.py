"""Observing a block, or the final norm, while the calibration text passes through it."""

from collections.abc import Container
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from distquant.engine.job import Context
from distquant.errors import UserError
from distquant.model.experts import Experts
from distquant.model.families import Site
from distquant.model.layout import Tensors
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
        hessian_sites: Container[Site] = (),
    ) -> None:
        """A block that is not `observing` records no statistics, and at most Hessians."""
        self._runner, self._index, self._dtype = context.runner, index, context.source.dtype
        self._module = context.runner.block(index, tensors, self._dtype)
        self._sites: dict[str, SiteObserver] = {}
        self._expert_sites: dict[str, ExpertObserver] = {}
        self._hessians: dict[str, Hessian] = {}
        self._observed: Tensors = {}
        self._layout, like = context.source.arch.block(index), _like(context)
        for site in self._layout.sites:
            channels = self._layout.channels(site)
            for key in self._layout.site_keys(site):
                if observing and site.per_expert:
                    self._expert_sites[key] = ExpertObserver(batches, channels, like)
                elif observing:
                    self._sites[key] = SiteObserver(batches, channels, like)
                if site in hessian_sites:
                    self._hessians[key] = Hessian(channels, context.runner.device)

    def step(self, batch: Batch, hidden: Tensor) -> Tensor:
        positions = Positions.of(batch, hidden.device)
        if "probe" not in self._observed:
            self._observed["probe"] = hidden[:1, :PROBE_TOKENS].clone()
        hooks = [
            self._module.get_submodule(self._layout.watched_at(site)).register_forward_pre_hook(
                partial(self._observe, site, positions)
            )
            for site in self._layout.sites
        ]
        cache_hook = partial(self._observe_cache, positions) if self._sites else None
        output = self._runner.run(self._module, self._index, hidden, cache_hook)
        for hook in hooks:
            hook.remove()
        return output

    def statistics(self) -> Statistics:
        sites = {name: seen.result() for name, seen in (self._sites | self._expert_sites).items()}
        routed = [sites[site.name] for site in self._layout.sites if site.router]
        for expert, key in enumerate(self._expert_sites):
            if sites[key].tokens < FEW_TOKENS:
                rows = routed[0].rows if len(routed[0].rows) else routed[0].first_rows
                sites[key] = sites[key].topped_up(self._experts.inner(rows, expert))
        return _checked(Statistics(sites, **self._observed), f"Block {self._index}", self._dtype)

    def hessians(self) -> Tensors:
        return {name: hessian.result() for name, hessian in self._hessians.items()}

    @cached_property
    def _experts(self) -> Experts:
        return next(module for module in self._module.modules() if isinstance(module, Experts))

    def _observe(
        self, site: Site, positions: Positions, _: nn.Module, args: tuple[Any, ...]
    ) -> None:
        inputs, padding, key = args[0], positions.padding, site.name
        if site.per_expert:
            key, tokens = self._layout.site_keys(site)[args[1]], self._experts.tokens
            if key in self._expert_sites:
                self._expert_sites[key].observe(inputs, tokens, positions)
            inputs = inputs[None]
            padding = None if padding is None else padding.view(1, -1)[:, tokens]
        else:  # some families flatten the sequences
            inputs = inputs.reshape(-1, positions.length, inputs.shape[-1])
            if key in self._sites:
                self._sites[key].observe(inputs, positions)
        if key in self._hessians:
            self._hessians[key].observe(inputs, padding)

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
        self._site = SiteObserver(batches, context.source.arch.embedding_size, _like(context))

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
