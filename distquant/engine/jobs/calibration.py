"""Gather the statistics of a block, or of the head's input, while the calibration text passes."""

from collections.abc import Container
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from distquant.engine.job import Context
from distquant.errors import UserError
from distquant.model.deferred import LazyTensors, expert_chunks, values_at_once
from distquant.model.experts import INNER_SITE, UP, Experts, Routed
from distquant.model.families import Site
from distquant.model.layout import Tensors, expert_names
from distquant.model.states import HIDDEN, States, drop_subtrees, flatten_tree, subtree_tensors
from distquant.quant.batches import Batch
from distquant.quant.hessian import Hessian
from distquant.quant.observers import ExpertObserver, Positions, SiteObserver, cache_absmax
from distquant.quant.statistics import HEAD_SITE, PROBE, PROBE_TOKENS, SiteStatistics, Statistics


class BlockCalibration:
    """Runs micro-batches through one block, and observes the inputs of its linear layers.

    Each input that layers share is a site. The block also keeps a probe: its own input for a few
    tokens, on which smoothing is checked later.
    """

    def __init__(
        self,
        context: Context,
        index: int,
        tensors: LazyTensors,
        batches: list[Batch],
        observing: bool = True,
        hessian_sites: Container[Site] = (),
    ) -> None:
        """Sum a Hessian for each of the `hessian_sites` and, if `observing`, gather statistics."""
        self._runner = context.runner
        self._index = index
        self._dtype = context.source.dtype
        self._layout = context.source.arch.block(index)
        self._module = context.runner.block(index, tensors, self._dtype)

        self._site_observers: dict[str, SiteObserver] = {}
        self._expert_observer: ExpertObserver | None = None  # For the site inside the experts.
        self._hessians: dict[str, Hessian] = {}
        self._cache_maxima: Tensors = {}
        self._probe: States = {}

        template = _activation_template(context)
        for site in self._layout.sites:
            channels = self._layout.channels(site)
            experts = self._layout.experts if site.per_expert else 0
            if observing and experts:
                self._expert_observer = ExpertObserver(batches, experts, channels, template)
            elif observing:
                self._site_observers[site.name] = SiteObserver(batches, channels, template)
            if site in hessian_sites:
                self._hessians[site.name] = Hessian(channels, context.runner.device, experts)

    def step(self, batch: Batch, states: States) -> States:
        """Run one micro-batch through the block while observing it, and return the output."""
        positions = Positions.of(batch, states[HIDDEN].device)
        # Where the states are a tree of tensors, a probe travels with the first micro-batch.
        travelling_probe = subtree_tensors(states, PROBE)
        if not self._probe:
            self._probe = travelling_probe or {HIDDEN: states[HIDDEN][:1, :PROBE_TOKENS].clone()}

        cache_hook = None
        if self._site_observers and self._layout.attention:
            cache_hook = partial(self._observe_cache, positions)
        run_block = partial(self._runner.run, self._module, self._index, dtype=self._dtype)
        with ExitStack() as hooks:
            for site in self._layout.sites:
                module = self._module.get_submodule(self._hooked_module_name(site))
                hook = partial(self._observe_site, site, positions)
                hooks.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
            output = run_block(drop_subtrees(states, PROBE), cache_hook=cache_hook)

        if travelling_probe:
            return output | flatten_tree(run_block(travelling_probe), PROBE)
        return output

    def statistics(self) -> Statistics:
        """Return the statistics of all the micro-batches. Refuse any that are not finite."""
        sites = {name: observer.result() for name, observer in self._site_observers.items()}
        if self._expert_observer:
            starved = self._expert_observer.starved()
            substitutes = self._rows_for_starved_experts(sites, starved)
            sites[INNER_SITE] = self._expert_observer.result(starved, substitutes)
        statistics = Statistics(sites, probe=self._probe, **self._cache_maxima)
        _check_finite(statistics, f"Block {self._index}", self._dtype)
        return statistics

    def hessians(self) -> Tensors:
        """Return the Hessians that were asked for, by their sites' names."""
        return {name: hessian.result() for name, hessian in self._hessians.items()}

    def _rows_for_starved_experts(
        self, sites: dict[str, SiteStatistics], starved: Tensor
    ) -> Tensor:
        """Return substitute activations for the experts that too few tokens were routed to.

        `starved` holds those experts' numbers. Each of them is run on all the block's sampled
        tokens, up to the input of its down projection. The result is [starved, rows, channels].
        """
        (input_site,) = [site for site in self._layout.sites if UP in site.consumers]
        (experts,) = [module for module in self._module.modules() if isinstance(module, Experts)]
        inputs = sites[input_site.name]
        rows = inputs.rows if len(inputs.rows) else inputs.first_rows

        stack_shape = (len(starved), *self._layout.linears[UP].shape[1:])
        activations = []
        for chunk in expert_chunks(stack_shape, values_at_once(rows.device)):
            numbers = starved[chunk]
            activations.append(experts.inner(rows.expand(len(numbers), -1, -1), numbers))
        return torch.cat(activations) if activations else rows[:0]

    def _hooked_module_name(self, site: Site) -> str:
        """Return the name of the module whose first argument is the site's input."""
        name = self._layout.module_to_hook(site)
        form = self._layout.form
        if form and form.repeated and name == form.module:
            # These experts get a copy of every token for each expert, so hook their parent, which
            # gets each token once.
            return name.rpartition(".")[0]
        return name

    def _observe_site(
        self, site: Site, positions: Positions, _: nn.Module, args: Any, kwargs: Any
    ) -> None:
        """Add a module's input to its site's statistics and Hessian, as a forward pre-hook."""
        inputs = args[0] if args else next(iter(kwargs.values()))
        hessian = self._hessians.get(site.name)

        if site.per_expert:
            routed: Routed = args[1]
            if self._expert_observer:
                self._expert_observer.observe(inputs, routed, positions)
            if hessian:
                # Leave out the rows that only fill up an expert's batch, and padding tokens.
                counted = routed.real & positions.kinds[routed.tokens].any(-1)
                hessian.observe(inputs, ~counted, routed.stack_index)
            return

        # Some families flatten the sequences, so restore [sequences, positions, channels].
        inputs = inputs.reshape(-1, positions.length, inputs.shape[-1])
        if site.name in self._site_observers:
            self._site_observers[site.name].observe(inputs, positions)
        if hessian:
            hessian.observe(inputs.flatten(0, 1), positions.padding)

    def _observe_cache(
        self, positions: Positions, keys: Tensor, values: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Track the largest magnitudes of attention's keys and values. Return both unchanged."""
        for name, tensor in (("k_absmax", keys), ("v_absmax", values)):
            maxima = cache_absmax(tensor, positions)
            earlier_maxima = self._cache_maxima.get(name, maxima)
            self._cache_maxima[name] = torch.maximum(earlier_maxima, maxima)
        return keys, values


class HeadCalibration:
    """Observes the head's input, which is the final norm's output. The head itself is not run."""

    def __init__(self, context: Context, tensors: LazyTensors, batches: list[Batch]) -> None:
        self._runner = context.runner
        self._dtype = context.source.dtype
        self._outer_tensors = context.runner.place_outer(tensors, self._dtype)
        channels = context.source.arch.embedding_size
        self._observer = SiteObserver(batches, channels, _activation_template(context))

    def step(self, batch: Batch, states: States) -> None:
        """Observe the head's input for one micro-batch, given the last block's output."""
        inputs = self._runner.head_input(self._outer_tensors, drop_subtrees(states, PROBE))
        self._observer.observe(inputs, Positions.of(batch, inputs.device))

    def statistics(self) -> Statistics:
        """Return the statistics of all the micro-batches. Refuse any that are not finite."""
        statistics = Statistics({HEAD_SITE: self._observer.result()})
        _check_finite(statistics, "The last block's output", self._dtype)
        return statistics


def _activation_template(context: Context) -> Tensor:
    """Return an empty tensor that tells an observer the type and device of the activations."""
    return torch.empty(0, dtype=context.source.dtype, device=context.runner.device)


def _check_finite(statistics: Statistics, subject: str, dtype: torch.dtype) -> None:
    """Refuse statistics that hold an infinity or a NaN, and name the first site that has one."""
    peaks_by_name = {name: site.peak for name, site in statistics.sites.items()}
    if statistics.k_absmax is not None:
        peaks_by_name["keys"] = statistics.k_absmax

    for name, peaks in peaks_by_name.items():
        if peaks.isfinite().all():
            continue
        if "*" in name:  # The peaks are [experts, channels], and the star stands for an expert.
            first_bad_expert = int(peaks.isfinite().all(1).int().argmin())
            name = expert_names(name, len(peaks))[first_bad_expert]
        if dtype == torch.float16:
            remedy = "float16 ends at 65,504: use --dtype bfloat16 or float32."
        else:
            remedy = "The model's weights overflow or are damaged: check the checkpoint."
        raise UserError(f"{subject} has a non-finite activation at {name}. {remedy}")
