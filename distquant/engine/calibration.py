"""Observing a block, or the final norm, while the calibration text passes through it."""

from collections.abc import Container
from functools import partial

import torch
from torch import Tensor, nn

from distquant.engine.job import Context
from distquant.errors import UserError
from distquant.model.architecture import Tensors
from distquant.quant.batches import Batch
from distquant.quant.gptq import Hessian
from distquant.quant.statistics import Positions, SiteObserver, Statistics, cache_absmax

PROBE_TOKENS = 32
HEAD_SITE = "head_in"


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
        self._hessians: dict[str, Hessian] = {}
        self._observed: Tensors = {}
        family = context.source.arch.family
        self._hooked = {}
        for site in family.sites:
            channels = tensors[f"{site.consumers[0]}.weight"].shape[1]
            if observing:
                self._sites[site.name] = SiteObserver(batches, channels, _like(context))
            if site.name in hessian_sites:
                self._hessians[site.name] = Hessian(channels, context.runner.device)
            self._hooked[site.name] = self._module.get_submodule(
                family.module_of(site.consumers[0])
            )

    def step(self, batch: Batch, hidden: Tensor) -> Tensor:
        positions = Positions.of(batch, hidden.device)
        if "probe" not in self._observed:
            self._observed["probe"] = hidden[:1, :PROBE_TOKENS].clone()
        hooks = [
            layer.register_forward_pre_hook(partial(self._observe, site, positions))
            for site, layer in self._hooked.items()
        ]
        cache_hook = partial(self._observe_cache, positions) if self._sites else None
        output = self._runner.run(self._module, self._index, hidden, cache_hook)
        for hook in hooks:
            hook.remove()
        return output

    def statistics(self) -> Statistics:
        sites = {name: observer.result() for name, observer in self._sites.items()}
        return _checked(Statistics(sites, **self._observed), f"Block {self._index}", self._dtype)

    def hessians(self) -> Tensors:
        return {name: hessian.result() for name, hessian in self._hessians.items()}

    def _observe(self, site: str, positions: Positions, _: nn.Module, args: tuple[Tensor]) -> None:
        if site in self._sites:
            self._sites[site].observe(args[0], positions)
        if site in self._hessians:
            self._hessians[site].observe(args[0], positions.padding)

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
        self._norm = context.runner.outer("final_norm", tensors, self._dtype)
        self._site = SiteObserver(batches, context.source.arch.width, _like(context))

    def step(self, batch: Batch, hidden: Tensor) -> None:
        self._site.observe(self._norm(hidden), Positions.of(batch, hidden.device))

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
