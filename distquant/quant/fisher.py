"""How the model's KL depends on each layer's errors, as two Hessians: the Kronecker factors of the
layer's Fisher matrix. One is of a site's inputs, and one of the gradients at a matrix's output."""

from collections import Counter
from collections.abc import Iterable

import torch
from torch import Tensor

from distquant.model.deferred import LazyTensors, real
from distquant.model.experts import DOWN
from distquant.model.families import Site
from distquant.model.gradients import Tap
from distquant.model.layout import BlockLayout, Linear, Tensors, keyed
from distquant.quant.gptq import Hessian, capped
from distquant.quant.statistics import FEW_TOKENS

_LOUDEST = 8.0  # a token's input times its gradient counts as at most this many median ones
_PLAIN_SHARE = 0.4  # of an input's Hessian weighs all tokens alike, which steadies the estimate


def gradients_key(key: str, linear: Linear) -> str:
    """A block's experts all add to the residual stream, so their `down` share one Hessian."""
    return f"{linear.role if linear.role == DOWN else key}.gradients"


def fisher_values(layout: BlockLayout) -> int:
    """In a block's Hessians of gradients."""
    matrices = keyed(layout.linears.values()).items()
    return sum({gradients_key(key, each): each.shape[-2] ** 2 for key, each in matrices}.values())


class Fisher:
    def __init__(
        self, layout: BlockLayout, sites: Iterable[Site], tensors: LazyTensors, device: torch.device
    ) -> None:
        self._fed = [(site, *each) for site in sites for each in layout.fed_by(site).items()]
        self._hessians: dict[str, Hessian] = {}
        self._tokens: Counter[str] = Counter()
        self._powers: Tensors = {}  # of each row: its rounding errors are in proportion
        matrices = layout.unstacked(tensors)
        for site, key, fed in self._fed:
            self._hessians[key] = Hessian(layout.channels(site), device)
            for name, linear in fed.items():
                power = real(matrices[f"{name}.weight"]).float().square().mean(1).to(device)
                if (own := gradients_key(name, linear)) not in self._hessians:
                    self._hessians[own], self._powers[own] = Hessian(len(power), device), power
                self._powers[own] = torch.maximum(self._powers[own], power)

    def observe(self, taps: dict[str, Tap], tokens: int) -> None:
        """`taps` go by matrix, for a micro-batch of this many tokens, padding included."""
        for site, key, fed in self._fed:
            if not (reached := [name for name in fed if name in taps]):
                continue
            # Before the experts, one Hessian serves them all, so their tokens are put together.
            first = next((taps[n] for n in reached if site.per_expert or not fed[n].experts), None)
            inputs = first.inputs if first else _gathered([taps[n] for n in reached], tokens)
            effects = inputs.new_zeros(len(inputs), 1, dtype=torch.float32)
            for name in reached:
                tap, own = taps[name], gradients_key(name, fed[name])
                sizes, slopes = _norms(tap.inputs), _norms(tap.gradients)
                self._hessians[own].add(tap.gradients * (sizes * _capped(sizes * slopes)))
                self._tokens[own] += len(sizes)
                rows = slice(None) if site.per_expert or tap.tokens is None else tap.tokens
                effects[rows] += slopes.square() * self._powers[own].mean()
            self._hessians[key].add(inputs * _token_weights(_norms(inputs), effects.sqrt()))

    def result(self) -> Tensors:
        """By the sites' keys, and by `gradients_key`, with those rows' powers under `KEY.power`."""
        hessians = {key: hessian.result() for key, hessian in self._hessians.items()}
        for key, tokens in self._tokens.items():
            # Few tokens show correlations that aren't there, so a rare expert gets plain GPTQ.
            hessians[key].diagonal().mul_(1 + len(hessians[key]) / tokens)
        return hessians | {f"{key}.power": power for key, power in self._powers.items()}


def _token_weights(sizes: Tensor, effects: Tensor) -> Tensor:
    """A blend of GPTQ's weights, and of those by the tokens' effects on the KL, of equal mass."""
    plain = capped(sizes.where(effects > 0, torch.nan))  # padding has no effect
    if len(sizes) < FEW_TOKENS:
        return plain
    weighted = effects * _capped(sizes * effects)
    weighted *= ((plain * sizes).norm() / (weighted * sizes).norm()).nan_to_num(0.0, 0.0)
    return torch.lerp(weighted.square(), plain.square(), _PLAIN_SHARE).sqrt()


def _capped(sizes: Tensor) -> Tensor:
    return capped(sizes.where(sizes > 0, torch.nan), _LOUDEST)


def _norms(rows: Tensor) -> Tensor:
    return torch.linalg.vector_norm(rows, dim=1, keepdim=True, dtype=torch.float32)


def _gathered(taps: list[Tap], tokens: int) -> Tensor:
    inputs = taps[0].inputs.new_zeros(tokens, taps[0].inputs.shape[1])
    for tap in taps:
        inputs[tap.tokens] = tap.inputs
    return inputs
