"""The float model's gradients, one block at a time.

They are those of a random function of the logits, chosen so that the square of its change under a
small error is, on average, twice the KL that the error causes.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from distquant.model.deferred import Some
from distquant.model.determinism import deterministic_attention
from distquant.model.experts import Routed
from distquant.model.kernels import linear
from distquant.model.layout import Linear, unfuse
from distquant.model.runner import Runner
from distquant.model.states import States

_LOGIT_ROWS = 128  # logits exist for this many tokens at a time
_SHIFTS = 1 << 16  # each token's random signs are one of this many windows on a longer row


@dataclass(frozen=True)
class Tap:
    """What one layer was given in a micro-batch, and the gradients at its output. Each batch of
    experts has a tap of its own, whose repeated rows have no gradients."""

    inputs: Tensor  # [n, in], or [experts, n, in]
    gradients: Tensor
    routed: Routed | None = None

    @property
    def some(self) -> Some:
        return self.routed.some if self.routed else ...


Taps = dict[str, list[Tap]]  # by role


class RandomSigns:
    """A sign for each token and each logit. They depend on the micro-batch's number alone."""

    def __init__(self, number: int, tokens: int, vocabulary: int, device: torch.device) -> None:
        random = np.random.RandomState(number)  # its stream never changes
        signs = torch.tensor(random.randint(0, 2, vocabulary + _SHIFTS) * 2.0 - 1)
        self._windows = signs.to(device, torch.float32).unfold(0, vocabulary, 1)
        self._shifts = torch.tensor(random.randint(0, _SHIFTS, tokens), device=device)

    def logit_gradients(self, logits: Tensor, rows: slice) -> Tensor:
        """Their covariance is the Fisher matrix, diag(p) - p p^T. So is that of a sampled label's
        gradient, but one label says nothing on most tokens and far too much on a few."""
        p = logits.float().softmax(-1)
        noise = p.sqrt().mul_(self._windows[self._shifts[rows], : p.shape[1]])
        return noise.addcmul_(p, noise.sum(-1, keepdim=True), value=-1)


def head_gradients(
    runner: Runner, outside: dict[str, Tensor], states: States, lengths: np.ndarray, number: int
) -> States:
    """At the last block's output, for micro-batch `number`. Padding gets none."""
    head = runner.arch.family.outer["head"]
    weight, bias = outside[f"{head}.weight"], outside.get(f"{head}.bias")
    with torch.enable_grad():
        leaves = _leaves(states)
        inputs = runner.finale(outside, states | leaves)
    flat = inputs.detach().flatten(0, 1).to(weight.dtype)
    signs, slopes = RandomSigns(number, len(flat), len(weight), flat.device), []
    for rows in (slice(start, start + _LOGIT_ROWS) for start in range(0, len(flat), _LOGIT_ROWS)):
        scores = linear(flat[rows], weight, bias).requires_grad_()
        with torch.enable_grad():
            logits = runner.logits(scores.clone())
        given = signs.logit_gradients(logits.detach(), rows).to(logits.dtype)
        slopes.append(linear(torch.autograd.grad(logits, scores, given)[0], weight.mT))
    real = torch.arange(inputs.shape[1]) < torch.tensor(lengths)[:, None]
    given = torch.cat(slopes).view_as(inputs).to(inputs.dtype) * real.to(inputs.device)[..., None]
    return _gradients([inputs], [given], leaves)


def block_gradients(
    runner: Runner, block: nn.Module, index: int, states: States, after: States, dtype: torch.dtype
) -> tuple[States, Taps]:
    """From a block's input and the gradients `after` it: those before it, and each layer's taps."""
    taps: Taps = {}

    def watch(linears: list[Linear], _: nn.Module, args: tuple[Any, ...], output: Tensor) -> None:
        inputs, *routed = args[0].detach(), *args[1:]

        def record(gradients: Tensor) -> None:
            if routed:
                found = [Tap(inputs, gradients, *routed)]
            else:
                parts = unfuse(linears, gradients.flatten(0, -2).t())
                found = [Tap(inputs.flatten(0, -2), part.t()) for part in parts]
            for layer, tap in zip(linears, found, strict=True):
                taps.setdefault(layer.role, []).append(tap)

        if output.requires_grad:
            output.register_hook(record)

    with ExitStack() as hooks, torch.enable_grad():
        for name, linears in runner.arch.block(index).modules.items():
            hook: Callable[..., None] = partial(watch, linears)
            hooks.enter_context(block.get_submodule(name).register_forward_hook(hook))
        leaves = _leaves(states)
        # Copies, since a block may write into its input.
        outputs = runner.run(
            block, index, states | {k: t.clone() for k, t in leaves.items()}, dtype
        )
    keys = [key for key in after if outputs[key].requires_grad]
    return _gradients([outputs[key] for key in keys], [after[key] for key in keys], leaves), taps


def _leaves(states: States) -> States:
    return {key: t.detach().requires_grad_() for key, t in states.items() if t.is_floating_point()}


def _gradients(outputs: list[Tensor], given: list[Tensor], leaves: States) -> States:
    with deterministic_attention(outputs):
        found = torch.autograd.grad(outputs, list(leaves.values()), given, allow_unused=True)
    return {key: each for key, each in zip(leaves, found, strict=True) if each is not None}
