"""How the model's KL depends on each layer's rounding errors, as two Hessians.

They are the Kronecker factors of the layer's Fisher matrix. One is of the layer's inputs, and the
other of the gradients at its output.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from distquant.model.deferred import LazyTensors, map_by_chunks
from distquant.model.experts import DOWN
from distquant.model.families import Site
from distquant.model.gradients import Tap, Taps
from distquant.model.kernels import add_rows
from distquant.model.layout import BlockLayout, Linear, Tensors
from distquant.quant.hessian import Hessian, capping_weights
from distquant.quant.statistics import FEW_TOKENS

_CAP = 8.0  # A token's input times its gradient counts as at most this many median ones.
# This share of an input's Hessian weighs all tokens alike, which steadies the estimate.
_PLAIN_SHARE = 0.4


def gradients_key(layer: Linear) -> str:
    """Return the name under which `Fisher.result` gives the Hessian of a layer's gradients."""
    return f"{layer.role}.gradients"


def fisher_values(layout: BlockLayout) -> int:
    """Count the values in all the Hessians of a block's gradients."""
    layers = layout.linears.values()
    return sum(max(_separate_hessians(layer), 1) * layer.shape[-2] ** 2 for layer in layers)


def _separate_hessians(layer: Linear) -> int:
    """Return how many experts have a gradient Hessian of their own, or 0 if the layer has one.

    A block's experts all add to the residual stream, so their `down` layers share one Hessian.
    """
    return 0 if layer.role == DOWN else layer.experts


class Fisher:
    """Sums both Hessians for every layer that reads one of `sites`, over the backward pass."""

    def __init__(
        self, layout: BlockLayout, sites: Iterable[Site], tensors: LazyTensors, device: torch.device
    ) -> None:
        self._consumers = {site: layout.consumers(site) for site in sites}
        self._inputs: dict[Site, Hessian] = {}
        self._gradients: dict[Linear, _GradientHessian] = {}
        for site in self._consumers:
            experts = layout.experts if site.per_expert else 0
            self._inputs[site] = Hessian(layout.channels(site), device, experts)
        for layers in self._consumers.values():
            for layer in layers:
                self._gradients[layer] = _GradientHessian(layer, tensors, device)

    def observe(self, taps: Taps, tokens: int) -> None:
        """Add one micro-batch's inputs and gradients. `tokens` is its size, padding included."""
        for site, layers in self._consumers.items():
            taps_with_effects = []
            for layer in layers:
                for tap in taps.get(layer.role, ()):
                    taps_with_effects.append((tap, self._gradients[layer].observe(tap)))
            if taps_with_effects and not site.per_expert:
                taps_with_effects = [_merge_taps(taps_with_effects, tokens)]

            for tap, effects in taps_with_effects:
                weights = _token_weights(_norms(tap.inputs), effects.sqrt())
                self._inputs[site].add(tap.inputs, weights, tap.stack_index)

    def result(self) -> Tensors:
        """Return the inputs' Hessians by site name, and the gradients' by `gradients_key`.

        The mean square of each row of a layer's weight is under that key plus `.power`.
        """
        hessians = {site.name: hessian.result() for site, hessian in self._inputs.items()}
        for layer, gradients in self._gradients.items():
            key = gradients_key(layer)
            hessians[key] = gradients.result()
            hessians[f"{key}.power"] = gradients.row_power
        return hessians


class _GradientHessian:
    """Sums g g^T over the gradients g at one layer's output."""

    def __init__(self, layer: Linear, tensors: LazyTensors, device: torch.device) -> None:
        self._experts = _separate_hessians(layer)
        # A row's squared rounding errors are in proportion to its mean square.
        weight = tensors[f"{layer.role}.weight"]
        row_power = map_by_chunks(
            lambda chunk: chunk.float().square().mean(-1), weight, layer.shape
        )
        row_power = row_power.to(device)
        self.row_power = row_power.amax(0) if layer.role == DOWN else row_power
        self._hessian = Hessian(layer.shape[-2], device, self._experts)
        # The count stays on the host, so that reading it never waits for the device.
        self._tokens = torch.zeros(self.row_power.shape[:-1], dtype=torch.float64)

    def observe(self, tap: Tap) -> Tensor:
        """Add one call's gradients, and return how much an error in each token affects the KL."""
        input_norms = _norms(tap.inputs)
        gradient_norms = _norms(tap.gradients)
        weights = input_norms * _capping_weights(input_norms * gradient_norms)

        if tap.routed and self._experts:
            self._hessian.add(tap.gradients, weights, tap.stack_index)
            self._tokens[tap.routed.numbers] += torch.tensor(tap.routed.counts)
            return gradient_norms.square() * self.row_power[tap.stack_index].mean(-1)[:, None, None]

        self._hessian.add(tap.gradients.flatten(0, -2), weights.flatten(0, -2))
        self._tokens += sum(tap.routed.counts) if tap.routed else len(weights)
        return gradient_norms.square() * self.row_power.mean()

    def result(self) -> Tensor:
        hessian = self._hessian.result()
        # Few tokens show correlations that aren't there. Raising the diagonal weakens those, so
        # that a rare expert gets plain GPTQ.
        distrust = 1 + hessian.shape[-1] / self._tokens.clamp(min=1)[..., None]
        hessian.diagonal(0, -2, -1).mul_(distrust.float().to(hessian.device, non_blocking=True))
        return hessian


def _merge_taps(taps_with_effects: list[tuple[Tap, Tensor]], tokens: int) -> tuple[Tap, Tensor]:
    """Return the one input that several layers read, and each token's effect summed over them.

    If all those layers are experts, the input is put together from the tokens that each one saw.
    """
    taps = [tap for tap, _ in taps_with_effects]
    whole = next((tap for tap in taps if not tap.routed), None)
    if whole is None:
        inputs = taps[0].inputs.new_zeros(tokens, taps[0].inputs.shape[-1])
        for tap in taps:
            assert tap.routed
            inputs[tap.routed.tokens] = tap.inputs
        whole = Tap(inputs, inputs[:, :0])

    total_effects = whole.inputs.new_zeros(len(whole.inputs), 1, dtype=torch.float32)
    for tap, effects in taps_with_effects:
        if tap.routed:
            add_rows(total_effects, tap.routed.tokens, effects)
        else:
            total_effects += effects
    return whole, total_effects


def _token_weights(input_norms: Tensor, effects: Tensor) -> Tensor:
    """Return each token's weight in an input's Hessian, as [..., tokens, 1].

    It blends GPTQ's plain weights with weights by the token's effect on the KL, once the two are
    scaled to the same total. Padding has no effect, and gets no weight.
    """
    plain = capping_weights(input_norms.where(effects > 0, torch.nan))
    by_effect = effects * _capping_weights(input_norms * effects)
    to_same_total = _norms(plain * input_norms, -2) / _norms(by_effect * input_norms, -2)
    by_effect *= to_same_total.nan_to_num(0.0, 0.0)
    blend = torch.lerp(by_effect.square(), plain.square(), _PLAIN_SHARE).sqrt()
    has_enough_tokens = (effects > 0).sum(-2, keepdim=True) >= FEW_TOKENS
    return blend.where(has_enough_tokens, plain)


def _capping_weights(sizes: Tensor) -> Tensor:
    """Return weights that hold each token to `_CAP` medians. Tokens of size zero don't count."""
    return capping_weights(sizes.where(sizes > 0, torch.nan), _CAP)


def _norms(rows: Tensor, dim: int = -1) -> Tensor:
    return torch.linalg.vector_norm(rows, dim=dim, keepdim=True, dtype=torch.float32)
