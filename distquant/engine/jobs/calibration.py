"""Observing a block, or the final norm, while the calibration text passes through it."""

from collections.abc import Container
from contextlib import ExitStack
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from distquant.engine.job import Context
from distquant.errors import UserError
from distquant.model.deferred import LazyTensors
from distquant.model.experts import UP, Experts
from distquant.model.families import Site
from distquant.model.layout import Tensors
from distquant.model.states import HIDDEN, States, flat, within, without
from distquant.quant.batches import Batch
from distquant.quant.gptq import Hessian
from distquant.quant.statistics import (
    FEW_TOKENS,
    HEAD_SITE,
    PROBE,
    PROBE_TOKENS,
    ExpertObserver,
    Positions,
    SiteObserver,
    SiteStatistics,
    Statistics,
    cache_absmax,
)


class BlockCalibration:
    def __init__(
        self,
        context: Context,
        index: int,
        tensors: LazyTensors,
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
        self._probe: States = {}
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

    def step(self, batch: Batch, states: States) -> States:
        positions, probe = Positions.of(batch, states[HIDDEN].device), within(states, PROBE)
        self._probe = self._probe or probe or {HIDDEN: states[HIDDEN][:1, :PROBE_TOKENS].clone()}
        run = partial(self._runner.run, self._module, self._index, dtype=self._dtype)
        taps = self._sites and self._layout.attention
        cache_hook = partial(self._observe_cache, positions) if taps else None
        with ExitStack() as hooks:
            for site in self._layout.sites:
                module = self._module.get_submodule(self._watched_at(site))
                hook = partial(self._observe, site, positions)
                hooks.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
            output = run(without(states, PROBE), cache_hook=cache_hook)
        return output | flat(run(probe), PROBE) if probe else output

    def statistics(self) -> Statistics:
        sites = {name: seen.result() for name, seen in (self._sites | self._expert_sites).items()}
        for expert, key in enumerate(self._expert_sites):
            if sites[key].tokens < FEW_TOKENS:
                sites[key] = sites[key].topped_up(self._stand_ins(sites, expert))
        statistics = Statistics(sites, probe=self._probe, **self._observed)
        return _checked(statistics, f"Block {self._index}", self._dtype)

    def hessians(self) -> Tensors:
        return {name: hessian.result() for name, hessian in self._hessians.items()}

    def _stand_ins(self, sites: dict[str, SiteStatistics], expert: int) -> Tensor:
        """An expert's inner values for the block's sampled tokens, wherever those were routed."""
        (seen,) = (sites[site.name] for site in self._layout.sites if UP in site.consumers)
        return self._experts.inner(seen.rows if len(seen.rows) else seen.first_rows, expert)

    def _watched_at(self, site: Site) -> str:
        name, form = self._layout.watched_at(site), self._layout.form
        return name.rpartition(".")[0] if form and form.repeated and name == form.module else name

    @cached_property
    def _experts(self) -> Experts:
        return next(module for module in self._module.modules() if isinstance(module, Experts))

    def _observe(
        self, site: Site, positions: Positions, _: nn.Module, args: Any, kwargs: Any
    ) -> None:
        inputs, padding, key = (*args, *kwargs.values())[0], positions.padding, site.name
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

    def __init__(self, context: Context, tensors: LazyTensors, batches: list[Batch]) -> None:
        self._dtype = context.source.dtype
        self._finale = partial(context.runner.finale, context.runner.placed(tensors, self._dtype))
        self._site = SiteObserver(batches, context.source.arch.embedding_size, _like(context))

    def step(self, batch: Batch, states: States) -> None:
        inputs = self._finale(without(states, PROBE))
        self._site.observe(inputs, Positions.of(batch, inputs.device))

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
