"""Taking a model's forward pass apart into steps, each of which runs transformers' own code.

The skeleton's blocks are replaced by stubs. A pass over it then gives the first block's input,
each block's other arguments, and what follows the last block.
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
from distquant.model.deferred import LazyTensors, real
from distquant.model.skeleton import kept_in_float32
from distquant.model.states import HIDDEN, TOKENS, States, flat, nested, without

Call = dict[str, Any]  # a block's arguments by name, the hidden states first
CacheHook = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]

_CACHE_ARGUMENTS = ("cache", "layer_past", "past_key_values")
_RECORDED_BYTES = 1 << 28  # of masks and rotary tables, which are kept for each shape of batch


class _Reached(Exception):
    """Ends a pass over the skeleton early."""


class _CacheTap:
    """Shows keys and values to a hook as attention would cache them, and keeps nothing."""

    def __init__(self, hook: CacheHook) -> None:
        self._hook = hook

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return self._hook(keys, values)


class Stepper:
    def __init__(self, skeleton: Any, arch: Architecture, device: torch.device) -> None:
        """Takes the skeleton over."""
        self.skeleton, self.arch, self.device = skeleton, arch, device
        self._float32 = kept_in_float32(skeleton)
        for name, _ in skeleton.named_buffers():
            set_module_tensor_to_device(skeleton, name, device, clear_cache=False)
        # A model takes its device from its first parameter, which may lie in a tower.
        towers = tuple(f"{tower}." for tower in arch.towers)
        for name, like in skeleton.named_parameters():
            if f"{name}.".startswith(towers):
                path, _, kind = name.rpartition(".")
                zeros = nn.Parameter(like.new_zeros((), device=device).expand_as(like), False)
                setattr(skeleton.get_submodule(path), kind, zeros)
        state = skeleton.state_dict()
        self._outside = {name: state[name] for name in arch.outside}
        self._blocks = skeleton.get_submodule(arch.family.blocks)
        self._recorded: dict[object, list[Call]] = {}
        self._recorded_bytes: list[int] = []
        self._seen: list[Call] = []
        self._last_output: Callable[[Tensor], Tensor] = _stop
        for index, block in enumerate(self._blocks):
            block.__dict__["forward"] = self._stub(index)

    def type_of(self, name: str, dtype: torch.dtype) -> torch.dtype:
        """A float tensor's type in a model of `dtype`, as transformers would load it."""
        return torch.float32 if name in self._float32 else dtype

    def placed(self, tensors: LazyTensors, dtype: torch.dtype) -> dict[str, Tensor]:
        """Tensors outside the blocks, from our keys to what `embed` and `finale` take. Any other
        is zero, and takes no memory."""
        given = {self.arch.outer[key]: real(tensor) for key, tensor in tensors.items()}
        placed = {}
        for name, like in self._outside.items():
            own = self.type_of(name, dtype) if like.is_floating_point() else like.dtype
            zeros = torch.zeros((), dtype=own, device=self.device).expand(like.shape)
            placed[name] = given[name].to(self.device, own) if name in given else zeros
        return placed

    def embed(self, outside: dict[str, Tensor], tokens: Tensor) -> States:
        """What the first block takes, and what later ones take straight from the embeddings."""
        calls = self._pass(outside, tokens)
        states = {HIDDEN: next(iter(calls[0].values()))}
        later = {key for flow in self.arch.flows for key in flow.gives}
        for call, flow in zip(calls, self.arch.flows, strict=True):
            for argument, key in flow.takes.items():
                states |= {} if key in later else flat(call[argument], key)
        return states | {TOKENS: tokens} if self.arch.hands_on_a_tree else states

    def calls(self, shape: tuple[int, ...], dtype: torch.dtype) -> list[Call]:
        """Each block's arguments, as far as they depend only on the tokens' shape."""
        if (shape, dtype) not in self._recorded:
            if sum(self._recorded_bytes) > _RECORDED_BYTES:  # shapes come round in turn
                self._recorded.popitem(), self._recorded_bytes.pop()
            calls = self._pass(self.placed({}, dtype), self._zeros(shape))
            calls = [call | {next(iter(call)): None} for call in calls]  # the hidden states
            self._recorded[shape, dtype] = calls
            self._recorded_bytes.append(
                sum({id(t): t.nbytes for t in flat(calls, "").values()}.values())
            )
        return self._recorded[shape, dtype]

    def run(
        self,
        block: nn.Module,
        index: int,
        states: States,
        dtype: torch.dtype,
        cache_hook: CacheHook | None = None,
    ) -> States:
        flow = self.arch.flows[index]
        _, *others = self.calls(token_shape(states), dtype)[index].items()
        call = dict(others)
        for argument, key in flow.takes.items():
            if argument in flow.shares:
                call[argument] = copy.copy(call[argument])
                call[argument].update(nested(states, key))
            else:
                call[argument] = nested(states, key)
        if cache_hook:
            names = _argument_names(type(block).forward)
            call[next((n for n in _CACHE_ARGUMENTS if n in names), "cache")] = _CacheTap(cache_hook)
        output = block(states[HIDDEN], **call)
        results = output if isinstance(output, tuple | list) else (output,)
        new = {HIDDEN: results[0]}
        for key, place in flow.gives.items():
            new |= flat(results[place], key)
        for argument in flow.shares:
            new |= flat(call[argument], flow.takes[argument])
        return without(states | new, *flow.ends)

    def finale(self, outside: dict[str, Tensor], states: States) -> Tensor:
        """From the last block's output to the head's input."""
        taken: list[Tensor] = []

        def head(rows: Tensor) -> Tensor:
            taken.append(rows)
            raise _Reached

        with self._ending(lambda _: states[HIDDEN], head):
            self._pass(outside, states.get(TOKENS, self._zeros(token_shape(states))))
        return taken[0]

    def logits(self, scores: Tensor) -> Tensor:
        """From the head's output, [tokens, vocabulary]: the model may still scale or cap that."""
        with self._ending(lambda hidden: hidden, lambda _: scores[None]):
            return self._forward(self.placed({}, scores.dtype), self._zeros((1, 1))).logits[0]

    def _zeros(self, shape: tuple[int, ...]) -> Tensor:
        return torch.zeros(shape, dtype=torch.long, device=self.device)

    def _forward(self, outside: dict[str, Tensor], tokens: Tensor) -> Any:
        self._seen = []
        inputs = {"input_ids": tokens, "use_cache": False}
        return functional_call(self.skeleton, outside, (), inputs, tie_weights=False)

    def _pass(self, outside: dict[str, Tensor], tokens: Tensor) -> list[Call]:
        with suppress(_Reached):
            self._forward(outside, tokens)
        calls, self._seen = self._seen, []
        return calls

    def _stub(self, index: int) -> Callable[..., Any]:
        kind = type(self._blocks[index])

        def stub(*args: Any, **kwargs: Any) -> Any:
            self._seen.append(call := named_call(kind, args, kwargs))
            hidden, returns = next(iter(call.values())), self.arch.flows[index].returns
            hidden = self._last_output(hidden) if index + 1 == self.arch.blocks else hidden
            return hidden if returns is None else tuple(hidden if r else None for r in returns)

        return stub

    @contextmanager
    def _ending(self, last_output: Callable[[Tensor], Tensor], head: Any) -> Iterator[None]:
        """With the pass going on past the last block, and a function in place of the head."""
        module = self.skeleton.get_submodule(self.arch.family.outer["head"])
        self._last_output, module.__dict__["forward"] = last_output, head
        try:
            yield
        finally:
            self._last_output = _stop
            del module.__dict__["forward"]


def token_shape(states: States) -> tuple[int, ...]:
    return tuple(states.get(TOKENS, states[HIDDEN]).shape[:2])


def named_call(kind: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    names = _argument_names(kind.forward)
    call = dict(zip(names, args, strict=False)) | kwargs
    return {names[0]: call[names[0]]} | call


@cache
def _argument_names(forward: Any) -> list[str]:
    return list(inspect.signature(forward).parameters)[1:]


def _stop(_: object) -> Tensor:
    raise _Reached
