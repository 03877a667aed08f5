"""The float model's gradients, computed one block at a time.

They are the gradients of a random linear function of the logits. It is chosen so that the square of
its change under a small error is, on average, twice the KL that the error causes.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from distquant.model.deferred import ExpertIndex
from distquant.model.determinism import deterministic_attention
from distquant.model.experts import Routed
from distquant.model.kernels import linear
from distquant.model.layout import Linear, unfuse
from distquant.model.runner import Runner
from distquant.model.states import States

_LOGIT_ROWS = 128  # Logits are computed for this many tokens at a time.
_SHIFTS = 1 << 16  # Each token's random signs are one of this many windows on one long vector.


@dataclass(frozen=True)
class Tap:
    """One layer's inputs in a micro-batch, and the gradients at its output.

    Each chunk of experts has a tap of its own, in which the padding rows have zero gradients.
    """

    inputs: Tensor  # [tokens, in], or [experts, rows, in]
    gradients: Tensor  # [tokens, out], or [experts, rows, out]
    routed: Routed | None = None

    @property
    def stack_index(self) -> ExpertIndex:
        """An index of this tap's experts in a stack. For a dense layer it selects everything."""
        return self.routed.stack_index if self.routed else ...


Taps = dict[str, list[Tap]]  # by the layer's role


class RandomSigns:
    """A random sign for each token and each logit, seeded by the micro-batch's `number` alone."""

    def __init__(self, number: int, tokens: int, vocabulary: int, device: torch.device) -> None:
        random = np.random.RandomState(number)  # numpy promises never to change this stream.
        signs = torch.tensor(random.randint(0, 2, vocabulary + _SHIFTS) * 2.0 - 1)
        self._windows = signs.to(device, torch.float32).unfold(0, vocabulary, 1)
        self._shifts = torch.tensor(random.randint(0, _SHIFTS, tokens), device=device)

    def logit_gradients(self, logits: Tensor, rows: slice) -> Tensor:
        """Return random gradients for the [tokens, vocabulary] logits of the tokens in `rows`.

        With p the probabilities, their covariance is the Fisher matrix, diag(p) - p p^T. A sampled
        label's gradient has that too, but it says nothing on most tokens and far too much on a few.
        """
        p = logits.float().softmax(-1)
        noise = p.sqrt().mul_(self._windows[self._shifts[rows], : p.shape[1]])
        return noise.addcmul_(p, noise.sum(-1, keepdim=True), value=-1)


def head_gradients(
    runner: Runner, outside: dict[str, Tensor], states: States, lengths: np.ndarray, number: int
) -> States:
    """Return the gradients at `states`, the last block's output for micro-batch `number`.

    `lengths` gives each sequence's length. The padding after it gets zero gradients.
    """
    head = runner.arch.family.outer["head"]
    weight = outside[f"{head}.weight"]
    bias = outside.get(f"{head}.bias")
    with torch.enable_grad():
        leaves = _as_leaves(states)
        head_inputs = runner.head_input(outside, states | leaves)

    token_rows = head_inputs.detach().flatten(0, 1).to(weight.dtype)
    signs = RandomSigns(number, len(token_rows), len(weight), token_rows.device)
    chunks = []
    for start in range(0, len(token_rows), _LOGIT_ROWS):
        rows = slice(start, start + _LOGIT_ROWS)
        scores = linear(token_rows[rows], weight, bias).requires_grad_()
        with torch.enable_grad():
            logits = runner.logits(scores.clone())
        at_logits = signs.logit_gradients(logits.detach(), rows).to(logits.dtype)
        chunks.append(linear(torch.autograd.grad(logits, scores, at_logits)[0], weight.mT))

    is_text = torch.arange(head_inputs.shape[1]) < torch.tensor(lengths)[:, None]
    at_head_inputs = torch.cat(chunks).view_as(head_inputs).to(head_inputs.dtype)
    at_head_inputs = at_head_inputs * is_text.to(head_inputs.device)[..., None]
    return _backpropagate([head_inputs], [at_head_inputs], leaves)


def block_gradients(
    runner: Runner,
    block: nn.Module,
    index: int,
    states: States,
    output_gradients: States,
    dtype: torch.dtype,
) -> tuple[States, Taps]:
    """Run a block forward on `states`, and then backward from the gradients at its output.

    Return the gradients at the block's input, and the taps of each of its linear layers.
    """
    taps: Taps = {}
    with ExitStack() as hooks, torch.enable_grad():
        for name, linears in runner.arch.block(index).modules.items():
            hook: Callable[..., None] = partial(_tap_when_gradients_arrive, taps, linears)
            hooks.enter_context(block.get_submodule(name).register_forward_hook(hook))
        leaves = _as_leaves(states)
        # The block gets copies, since it may write into its input.
        copies = {key: leaf.clone() for key, leaf in leaves.items()}
        outputs = runner.run(block, index, states | copies, dtype)
        del copies  # Autograd keeps the copies that it needs, and the rest are freed.

    keys = [key for key in output_gradients if outputs[key].requires_grad]
    before = _backpropagate(
        [outputs[key] for key in keys], [output_gradients[key] for key in keys], leaves
    )
    return before, taps


def _tap_when_gradients_arrive(
    taps: Taps, linears: list[Linear], _module: nn.Module, args: tuple[Any, ...], output: Tensor
) -> None:
    """Make the backward pass add a tap for each of a module's layers. This is a forward hook."""
    inputs = args[0].detach()
    routed = args[1] if len(args) > 1 else None  # Only a stacked layer has this argument.

    def add_taps(gradients: Tensor) -> None:
        if routed:
            new_taps = [Tap(inputs, gradients, routed)]
        else:
            parts = unfuse(linears, gradients.flatten(0, -2).t())
            new_taps = [Tap(inputs.flatten(0, -2), part.t()) for part in parts]
        for layer, tap in zip(linears, new_taps, strict=True):
            taps.setdefault(layer.role, []).append(tap)

    if output.requires_grad:
        output.register_hook(add_taps)


def _as_leaves(states: States) -> States:
    """Return the float tensors among the states, as autograd leaves that want gradients."""
    return {
        key: tensor.detach().requires_grad_()
        for key, tensor in states.items()
        if tensor.is_floating_point()
    }


def _backpropagate(outputs: list[Tensor], output_gradients: list[Tensor], leaves: States) -> States:
    """Return the gradient at each leaf that the outputs depend on."""
    with deterministic_attention(outputs):
        gradients = torch.autograd.grad(
            outputs, list(leaves.values()), output_gradients, allow_unused=True
        )
    return {
        key: gradient
        for key, gradient in zip(leaves, gradients, strict=True)
        if gradient is not None
    }
