"""How the model's KL depends on each layer's errors, as two Hessians: the Kronecker factors of the
layer's Fisher matrix. One is of a site's inputs, and one of the gradients at a matrix's output."""

from collections.abc import Iterable

import torch
from torch import Tensor

from distquant.model.deferred import LazyTensors, mapped
from distquant.model.experts import DOWN
from distquant.model.families import Site
from distquant.model.gradients import Tap, Taps
from distquant.model.kernels import add_rows
from distquant.model.layout import BlockLayout, Linear, Tensors
from distquant.quant.hessian import Hessian, capped
from distquant.quant.statistics import FEW_TOKENS

_LOUDEST = 8.0  # a token's input times its gradient counts as at most this many median ones
_PLAIN_SHARE = 0.4  # of an input's Hessian weighs all tokens alike, which steadies the estimate


def gradients_key(layer: Linear) -> str:
    return f"{layer.role}.gradients"


def fisher_values(layout: BlockLayout) -> int:
    """In a block's Hessians of gradients."""
    return sum((_apart(each) or 1) * each.shape[-2] ** 2 for each in layout.linears.values())


def _apart(layer: Linear) -> int:
    """A block's experts all add to the residual stream, so their `down` share one Hessian."""
    return 0 if layer.role == DOWN else layer.experts


class Fisher:
    def __init__(
        self, layout: BlockLayout, sites: Iterable[Site], tensors: LazyTensors, device: torch.device
    ) -> None:
        self._fed = {site: layout.consumers(site) for site in sites}
        self._inputs = {
            site: Hessian(layout.channels(site), device, layout.experts * site.per_expert)
            for site in self._fed
        }
        self._gradients = {
            layer: _Gradients(layer, tensors, device) for fed in self._fed.values() for layer in fed
        }

    def observe(self, taps: Taps, tokens: int) -> None:
        """For a micro-batch of this many tokens, padding included."""
        for site, fed in self._fed.items():
            seen = [(t, self._gradients[e].observe(t)) for e in fed for t in taps.get(e.role, ())]
            if seen and not site.per_expert:
                seen = [_joined(seen, tokens)]
            for tap, effects in seen:
                weights = _token_weights(_norms(tap.inputs), effects.sqrt())
                self._inputs[site].add(tap.inputs, weights, tap.some)

    def result(self) -> Tensors:
        """By the sites' names, and by `gradients_key`, with the rows' powers under `KEY.power`."""
        found = {site.name: hessian.result() for site, hessian in self._inputs.items()}
        for layer, own in self._gradients.items():
            found |= {
                gradients_key(layer): own.result(),
                f"{gradients_key(layer)}.power": own.power,
            }
        return found


class _Gradients:
    """Those at one layer's output."""

    def __init__(self, layer: Linear, tensors: LazyTensors, device: torch.device) -> None:
        weight, self._apart = tensors[f"{layer.role}.weight"], _apart(layer)
        # Of each row: its rounding errors are in proportion.
        power = mapped(lambda own: own.float().square().mean(-1), weight, layer.shape).to(device)
        self.power = power.amax(0) if layer.role == DOWN else power
        self._hessian = Hessian(layer.shape[-2], device, self._apart)
        self._tokens = torch.zeros(self.power.shape[:-1], dtype=torch.float64)  # on the host

    def observe(self, tap: Tap) -> Tensor:
        """Returns each token's effect on the KL."""
        sizes, slopes = _norms(tap.inputs), _norms(tap.gradients)
        weights = sizes * _capped(sizes * slopes)
        if tap.routed and self._apart:
            self._hessian.add(tap.gradients, weights, tap.some)
            self._tokens[tap.routed.numbers] += torch.tensor(tap.routed.counts)
            return slopes.square() * self.power[tap.some].mean(-1)[:, None, None]
        self._hessian.add(tap.gradients.flatten(0, -2), weights.flatten(0, -2))
        self._tokens += sum(tap.routed.counts) if tap.routed else len(weights)
        return slopes.square() * self.power.mean()

    def result(self) -> Tensor:
        hessian = self._hessian.result()
        # Few tokens show correlations that aren't there, so a rare expert gets plain GPTQ.
        distrust = 1 + hessian.shape[-1] / self._tokens.clamp(min=1)[..., None]
        hessian.diagonal(0, -2, -1).mul_(distrust.float().to(hessian.device, non_blocking=True))
        return hessian


def _joined(seen: list[tuple[Tap, Tensor]], tokens: int) -> tuple[Tap, Tensor]:
    """One input feeds all these layers, and each of their experts sees some of its tokens."""
    if not (whole := next((tap for tap, _ in seen if not tap.routed), None)):
        inputs = seen[0][0].inputs.new_zeros(tokens, seen[0][0].inputs.shape[-1])
        for tap, _ in seen:
            assert tap.routed
            inputs[tap.routed.tokens] = tap.inputs
        whole = Tap(inputs, inputs[:, :0])
    total = whole.inputs.new_zeros(len(whole.inputs), 1, dtype=torch.float32)
    for tap, effects in seen:
        if tap.routed:
            add_rows(total, tap.routed.tokens, effects)
        else:
            total += effects
    return whole, total


def _token_weights(sizes: Tensor, effects: Tensor) -> Tensor:
    """A blend of GPTQ's weights, and of those by the tokens' effects on the KL, of equal mass."""
    plain = capped(sizes.where(effects > 0, torch.nan))  # padding has no effect
    weighted = effects * _capped(sizes * effects)
    weighted *= (_norms(plain * sizes, -2) / _norms(weighted * sizes, -2)).nan_to_num(0.0, 0.0)
    blend = torch.lerp(weighted.square(), plain.square(), _PLAIN_SHARE).sqrt()
    return blend.where((effects > 0).sum(-2, True) >= FEW_TOKENS, plain)


def _capped(sizes: Tensor) -> Tensor:
    return capped(sizes.where(sizes > 0, torch.nan), _LOUDEST)


def _norms(rows: Tensor, dim: int = -1) -> Tensor:
    return torch.linalg.vector_norm(rows, dim=dim, keepdim=True, dtype=torch.float32)
