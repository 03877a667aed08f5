"""Observing a block, or the final norm, while the calibration text passes through it."""

from collections.abc import Container
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from distquant.engine.job import Context
from distquant.errors import UserError
from distquant.model.deferred import LazyTensors, at_once, runs_of
from distquant.model.experts import INNER_SITE, UP, Experts, Routed
from distquant.model.families import Site
from distquant.model.layout import Tensors, numbered
from distquant.model.states import HIDDEN, States, flat, within, without
from distquant.quant.batches import Batch
from distquant.quant.hessian import Hessian
from distquant.quant.observers import ExpertObserver, Positions, SiteObserver, cache_absmax
from distquant.quant.statistics import HEAD_SITE, PROBE, PROBE_TOKENS, SiteStatistics, Statistics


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
        self._inner: ExpertObserver | None = None
        self._hessians: dict[str, Hessian] = {}
        self._observed: Tensors = {}
        self._probe: States = {}
        self._layout, like = context.source.arch.block(index), _like(context)
        for site in self._layout.sites:
            channels, experts = self._layout.channels(site), self._layout.experts * site.per_expert
            if observing and experts:
                self._inner = ExpertObserver(batches, experts, channels, like)
            elif observing:
                self._sites[site.name] = SiteObserver(batches, channels, like)
            if site in hessian_sites:
                self._hessians[site.name] = Hessian(channels, context.runner.device, experts)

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
        sites = {name: seen.result() for name, seen in self._sites.items()}
        if self._inner:
            starved = self._inner.starved()
            sites[INNER_SITE] = self._inner.result(starved, self._stand_ins(sites, starved))
        statistics = Statistics(sites, probe=self._probe, **self._observed)
        return _checked(statistics, f"Block {self._index}", self._dtype)

    def hessians(self) -> Tensors:
        return {name: hessian.result() for name, hessian in self._hessians.items()}

    def _stand_ins(self, sites: dict[str, SiteStatistics], starved: Tensor) -> Tensor:
        """Experts' inner values for the block's sampled tokens, wherever those were routed."""
        (seen,) = (sites[site.name] for site in self._layout.sites if UP in site.consumers)
        (experts,) = (module for module in self._module.modules() if isinstance(module, Experts))
        rows = seen.rows if len(seen.rows) else seen.first_rows
        shape = (len(starved), *self._layout.linears[UP].shape[1:])
        runs = (starved[run] for run in runs_of(shape, at_once(rows.device)))
        inner = [experts.inner(rows.expand(len(run), -1, -1), run) for run in runs]
        return torch.cat(inner) if inner else rows[:0]

    def _watched_at(self, site: Site) -> str:
        name, form = self._layout.watched_at(site), self._layout.form
        return name.rpartition(".")[0] if form and form.repeated and name == form.module else name

    def _observe(
        self, site: Site, positions: Positions, _: nn.Module, args: Any, kwargs: Any
    ) -> None:
        inputs, hessian = (*args, *kwargs.values())[0], self._hessians.get(site.name)
        if site.per_expert:
            routed: Routed = args[1]
            if self._inner:
                self._inner.observe(inputs, routed, positions)
            if hessian:
                counted = routed.real & positions.kinds[routed.tokens].any(-1)
                hessian.observe(inputs, ~counted, routed.some)
            return
        # Some families flatten the sequences.
        inputs = inputs.reshape(-1, positions.length, inputs.shape[-1])
        if site.name in self._sites:
            self._sites[site.name].observe(inputs, positions)
        if hessian:
            hessian.observe(inputs.flatten(0, 1), positions.padding)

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
            if "*" in name:
                name = numbered(name, len(values))[int(values.isfinite().all(1).int().argmin())]
            remedy = (
                "float16 ends at 65,504: use --dtype bfloat16 or float32."
                if dtype == torch.float16
                else "The model's weights overflow or are damaged: check the checkpoint."
            )
            raise UserError(f"{where} has a non-finite activation at {name}. {remedy}")
    return statistics
