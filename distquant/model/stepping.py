"""Taking a model's forward pass apart into steps, each of which runs transformers' own code.

The skeleton's blocks are replaced by stubs, which record their arguments. A forward pass over it
then gives the first block's input, each block's masks and rotary tables, and what follows the last
block.
"""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import torch
from accelerate.utils import set_module_tensor_to_device
from torch import Tensor, nn
from torch.func import functional_call

from distquant.model.architecture import Architecture
from distquant.model.branches import branch_inputs
from distquant.model.deferred import LazyTensors, materialize
from distquant.model.skeleton import kept_in_float32
from distquant.model.states import (
    BRANCHES,
    HIDDEN,
    TOKENS,
    States,
    drop_subtrees,
    flatten_tree,
    unflatten_tree,
)

Call = dict[str, Any]  # a block's arguments by name, the hidden states first
CacheHook = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]  # It maps keys and values.

_CACHE_ARGUMENTS = ("cache", "layer_past", "past_key_values")
# Masks and rotary tables are kept for each shape of micro-batch, up to about this many bytes.
_RECORDED_BYTES = 1 << 28


class _StopPass(Exception):
    """Raised to end a forward pass over the skeleton early."""


class _CacheTap:
    """A stand-in for a KV cache, which passes keys and values through a hook and keeps nothing."""

    def __init__(self, hook: CacheHook) -> None:
        self._hook = hook

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return self._hook(keys, values)


class Stepper:
    """Runs a model in steps: `embed`, then `run` for each block, then `head_input` and `logits`.

    It changes the skeleton that it is given, which is of no other use afterwards.
    """

    def __init__(self, skeleton: Any, arch: Architecture, device: torch.device) -> None:
        self.skeleton = skeleton
        self.arch = arch
        self.device = device
        self._float32 = kept_in_float32(skeleton)

        for name, _ in skeleton.named_buffers():
            set_module_tensor_to_device(skeleton, name, device, clear_cache=False)
        _zero_towers(skeleton, arch.towers, device)
        skeleton_tensors = skeleton.state_dict()
        self._outside = {name: skeleton_tensors[name] for name in arch.outside}

        self._recorded: dict[object, list[Call]] = {}  # by the tokens' shape and the model's type
        self._recorded_bytes: list[int] = []
        self._calls_in_pass: list[Call] = []
        self._after_last_block: Callable[[Tensor], Tensor] = _stop_pass
        for index, block in enumerate(skeleton.get_submodule(arch.family.blocks)):
            block.__dict__["forward"] = self._make_stub(index, type(block))

    def loaded_dtype(self, name: str, dtype: torch.dtype) -> torch.dtype:
        """Return the type in which transformers would load a float tensor of a `dtype` model."""
        return torch.float32 if name in self._float32 else dtype

    def place_outer(self, tensors: LazyTensors, dtype: torch.dtype) -> dict[str, Tensor]:
        """Put the tensors outside the blocks on the device, as `embed` and `head_input` take them.

        `tensors` is keyed by our keys, and the result by the model's names. A tensor that is not
        given becomes zeros that take no memory.
        """
        given = {self.arch.outer[key]: materialize(tensor) for key, tensor in tensors.items()}
        placed = {}
        for name, template in self._outside.items():
            is_float = template.is_floating_point()
            tensor_type = self.loaded_dtype(name, dtype) if is_float else template.dtype
            if name in given:
                placed[name] = given[name].to(self.device, tensor_type)
            else:
                zero = torch.zeros((), dtype=tensor_type, device=self.device)
                placed[name] = zero.expand(template.shape)
        return placed

    def embed(
        self, outside: dict[str, Tensor], tokens: Tensor, branches: Tensor | None = None
    ) -> States:
        """Return the states that enter the first block, for [sequences, positions] tokens.

        They include whatever later blocks take straight from the embeddings.
        """
        calls = self._pass(outside, tokens, branches)
        states = {HIDDEN: hidden_states_in(calls[0])}
        if branches is not None:
            states[BRANCHES] = branches
        made_by_blocks = {key for flow in self.arch.flows for key in flow.gives}
        for call, flow in zip(calls, self.arch.flows, strict=True):
            for argument, key in flow.takes.items():
                if key not in made_by_blocks:
                    states.update(flatten_tree(call[argument], key))
        if self.arch.hands_on_a_tree:
            states[TOKENS] = tokens
        return states

    def calls(
        self, shape: tuple[int, ...], dtype: torch.dtype, branches: Tensor | None = None
    ) -> list[Call]:
        """Return each block's arguments, except the hidden states, for tokens of this shape.

        They come from a pass with zeros for weights and tokens. So they are right only where they
        depend on the shape and any `branches` alone, as masks and rotary tables do. `branches`
        numbers the answers that share one prompt.
        """
        key = (shape, dtype, None if branches is None else branches.cpu().numpy().tobytes())
        if key in self._recorded:
            return self._recorded[key]

        if sum(self._recorded_bytes) > _RECORDED_BYTES:
            # The shapes recur in a cycle, so the newest entry is needed last, and is the one to
            # drop.
            self._recorded.popitem()
            self._recorded_bytes.pop()

        calls = self._pass(self.place_outer({}, dtype), self._zero_tokens(shape), branches)
        for call in calls:
            del call[next(iter(call))]  # The hidden states come first.
        bytes_by_tensor = {id(tensor): tensor.nbytes for tensor in flatten_tree(calls, "").values()}
        self._recorded[key] = calls
        self._recorded_bytes.append(sum(bytes_by_tensor.values()))
        return calls

    def run(
        self,
        block: nn.Module,
        index: int,
        states: States,
        dtype: torch.dtype,
        cache_hook: CacheHook | None = None,
    ) -> States:
        """Run `block` as the model's block `index`, and return the states for the next one.

        `cache_hook` is given the keys and values that attention would cache, and may replace them.
        """
        flow = self.arch.flows[index]
        call = dict(self.calls(token_shape(states), dtype, states.get(BRANCHES))[index])
        for argument, key in flow.takes.items():
            if argument in flow.shares:
                # The block adds to this dict, so it gets a copy of the recorded one.
                call[argument] = copy.copy(call[argument])
                call[argument].update(unflatten_tree(states, key))
            else:
                call[argument] = unflatten_tree(states, key)
        if cache_hook:
            call[_cache_argument(type(block))] = _CacheTap(cache_hook)

        output = block(states[HIDDEN], **call)

        results = output if isinstance(output, tuple | list) else (output,)
        next_states = states | {HIDDEN: results[0]}
        for key, position in flow.gives.items():
            next_states.update(flatten_tree(results[position], key))
        for argument in flow.shares:
            next_states.update(flatten_tree(call[argument], flow.takes[argument]))
        return drop_subtrees(next_states, *flow.ends)

    def head_input(self, outside: dict[str, Tensor], states: States) -> Tensor:
        """Run what follows the last block, such as the final norm, and return the head's input."""
        head_inputs: list[Tensor] = []

        def record_and_stop(head_input: Tensor) -> Tensor:
            head_inputs.append(head_input)
            raise _StopPass

        tokens = states.get(TOKENS, self._zero_tokens(token_shape(states)))
        with self._past_the_blocks(lambda _: states[HIDDEN], head=record_and_stop):
            self._pass(outside, tokens)
        return head_inputs[0]

    def logits(self, scores: Tensor) -> Tensor:
        """Turn the head's output, [tokens, vocabulary], into logits, with any scale or cap."""
        with self._past_the_blocks(lambda hidden: hidden, head=lambda _: scores[None]):
            output = self._forward(self.place_outer({}, scores.dtype), self._zero_tokens((1, 1)))
        return output.logits[0]

    def _zero_tokens(self, shape: tuple[int, ...]) -> Tensor:
        return torch.zeros(shape, dtype=torch.long, device=self.device)

    def _forward(
        self, outside: dict[str, Tensor], tokens: Tensor, branches: Tensor | None = None
    ) -> Any:
        """Call the skeleton, with `outside` for its tensors outside the blocks."""
        self._calls_in_pass = []
        inputs = {"input_ids": tokens, "use_cache": False}
        if branches is not None:
            inputs |= branch_inputs(branches, outside[self.arch.outer["embedding.weight"]].dtype)
        return functional_call(self.skeleton, outside, (), inputs, tie_weights=False)

    def _pass(
        self, outside: dict[str, Tensor], tokens: Tensor, branches: Tensor | None = None
    ) -> list[Call]:
        """Run the skeleton until it is stopped, and return the arguments of each block."""
        with suppress(_StopPass):
            self._forward(outside, tokens, branches)
        calls = self._calls_in_pass
        self._calls_in_pass = []
        return calls

    def _make_stub(self, index: int, block_class: type) -> Callable[..., Any]:
        """Return a forward for block `index` that records its arguments and computes nothing."""

        def stub(*args: Any, **kwargs: Any) -> Any:
            call = named_call(block_class, args, kwargs)
            self._calls_in_pass.append(call)
            hidden = hidden_states_in(call)
            if index == self.arch.blocks - 1:
                hidden = self._after_last_block(hidden)

            returns = self.arch.flows[index].returns
            if returns is None:
                return hidden
            return tuple(hidden if is_set else None for is_set in returns)

        return stub

    @contextmanager
    def _past_the_blocks(
        self, last_block: Callable[[Tensor], Tensor], head: Callable[[Tensor], Tensor]
    ) -> Iterator[None]:
        """Let passes go on to the end, with these functions for the last block and the head."""
        head_module = self.skeleton.get_submodule(self.arch.family.outer["head"])
        self._after_last_block = last_block
        head_module.__dict__["forward"] = head
        try:
            yield
        finally:
            self._after_last_block = _stop_pass
            del head_module.__dict__["forward"]


def token_shape(states: States) -> tuple[int, ...]:
    """Return the [sequences, positions] of the micro-batch that these states belong to."""
    return tuple(states.get(TOKENS, states[HIDDEN]).shape[:2])


def named_call(block_class: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    """Return the arguments of a call to a block by name, with the hidden states first."""
    names = _argument_names(block_class.forward)
    arguments = dict(zip(names, args, strict=False)) | kwargs
    return {names[0]: arguments[names[0]]} | arguments


def hidden_states_in(call: Call) -> Tensor:
    """Return the hidden states among a block's arguments."""
    return next(iter(call.values()))


@cache
def _argument_names(forward: Any) -> list[str]:
    """Return the names of a method's parameters after `self`."""
    return list(inspect.signature(forward).parameters)[1:]


def _cache_argument(block_class: Any) -> str:
    """Return the name of the argument by which a block takes its KV cache."""
    names = _argument_names(block_class.forward)
    return next((name for name in _CACHE_ARGUMENTS if name in names), "cache")


def _zero_towers(skeleton: Any, towers: tuple[str, ...], device: torch.device) -> None:
    """Replace the towers' parameters with zeros on `device` that take no memory.

    A model takes its device from its first parameter, which may lie in a tower.
    """
    prefixes = tuple(f"{tower}." for tower in towers)
    for name, parameter in skeleton.named_parameters():
        if f"{name}.".startswith(prefixes):
            path, _, attribute = name.rpartition(".")
            zeros = parameter.new_zeros((), device=device).expand_as(parameter)
            setattr(skeleton.get_submodule(path), attribute, nn.Parameter(zeros, False))


def _stop_pass(_: object) -> Tensor:
    raise _StopPass
