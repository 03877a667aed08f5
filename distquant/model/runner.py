"""Running one part of a model alone, with transformers' own modules."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from accelerate.utils import set_module_tensor_to_device
from torch import Tensor, nn
from transformers import DynamicCache

from distquant.model.architecture import Architecture
from distquant.model.experts import Experts
from distquant.model.kernels import linear
from distquant.model.layout import Tensors, numbered
from distquant.model.skeleton import build_skeleton

# The roles that run between the last block and the head, in order.
FINALE = ("final_norm", "project_out")

Call = tuple[tuple[Any, ...], dict[str, Any]]
CacheHook = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


class _Recorded(Exception):
    """Ends a pass over the skeleton, once every block's arguments are recorded."""


class _CacheTap(DynamicCache):
    """Shows keys and values to a hook as attention would cache them, and keeps nothing."""

    hook: CacheHook | None = None

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return self.hook(keys, values) if self.hook else (keys, values)


class _DecoderOutput(tuple[Tensor]):
    """Stands for any family's: the hidden states, by place or by name, and nothing else."""

    def __getattr__(self, name: str) -> Tensor | None:
        return self[0] if name == "last_hidden_state" else None


class Runner:
    """Builds weighted copies of the skeleton's modules, and calls blocks as the model would.

    A pass over the skeleton with a recorder for each block gives that block's own arguments:
    masks, rotary tables, ALiBi. Without an attention mask they depend only on the input's shape.
    """

    def __init__(
        self,
        config_json: dict[str, Any],
        arch: Architecture,
        device: torch.device,
        *more: torch.device,
    ) -> None:
        """Hidden states live on `device`. Linear layers are spread over it and `more`."""
        self.arch, self.device, self._devices = arch, device, (device, *more)
        self._skeleton = build_skeleton(config_json)
        for name, _ in self._skeleton.named_buffers():
            set_module_tensor_to_device(self._skeleton, name, device, clear_cache=False)
        self._tap = _CacheTap(config=self._skeleton.config)
        self._recorded_for: object = None
        self._calls: list[Call] = []
        self._recording: list[Call] = []

        def recorder(*args: Any, **kwargs: Any) -> Any:
            self._recording.append((args, kwargs))
            if len(self._recording) == arch.blocks:
                raise _Recorded
            # Some families index a block's result, others pass it on. It is never computed with.
            return self._recording[0][0][0]

        for block in self._skeleton.get_submodule(arch.family.blocks):
            block.__dict__["forward"] = recorder

    def block(self, index: int, tensors: Tensors, dtype: torch.dtype) -> nn.Module:
        """Block `index`, holding `tensors`, which are named by role."""
        family, layout = self.arch.family, self.arch.block(index)
        state = layout.by_module(tensors)
        sizes = {name: state[f"{name}.weight"].numel() for name, *_ in layout.stored_modules()}
        places = spread(sizes, self._devices)
        matrices = [
            [state.pop(f"{n}.weight").to(places[n], dtype) for n in numbered(name, layer.experts)]
            for name, (layer, *_) in layout.modules.items()
            if layer.experts
        ]
        block = self._filled(f"{family.blocks}.{index}", state, dtype, places)
        if matrices and (names := family.experts):
            experts = Experts(block.get_submodule(names.module), names, matrices)
            block.set_submodule(names.module, experts)
        for name in layout.modules.keys() & places.keys():  # the layers that aren't stacked
            dense: Any = block.get_submodule(name)
            weight = dense.weight.t().contiguous() if layout.transposed else dense.weight
            dense.forward = partial(linear, weight=weight, bias=dense.bias)
            if places[name] != self.device:
                add_hook_to_module(dense, AlignDevicesHook(places[name], io_same_device=True))
        return block

    def outer(self, role: str, tensors: Tensors, dtype: torch.dtype) -> nn.Module:
        """A module outside the blocks, holding those of `tensors` that are named for its role."""
        own = {n.split(".")[1]: t for n, t in tensors.items() if n.startswith(f"{role}.")}
        return self._filled(self.arch.family.outer[role], own, dtype, {})

    def finale(self, tensors: Tensors, dtype: torch.dtype) -> nn.Module:
        """From the last block's output to the head's input."""
        roles = [role for role in FINALE if role in self.arch.family.outer]
        return nn.Sequential(*(self.outer(role, tensors, dtype) for role in roles))

    def logits(self, rows: Tensor, head: Callable[[Tensor], Tensor]) -> Tensor:
        """From the head's inputs, by the model's own code, which may scale or cap the logits."""
        family, output = self.arch.family, _DecoderOutput((rows[None],))
        decoder = family.blocks.rpartition(".")[0]
        with self._standing_in({decoder: lambda *_, **__: output, family.outer["head"]: head}):
            return self._skeleton(inputs_embeds=output[0]).logits[0]

    def embed(self, modules: dict[str, nn.Module], tokens: Tensor) -> Tensor:
        """The first block's input. `modules` are the embeddings, by role."""
        return self._record(tokens, modules)[0][0][0]

    def run(
        self, block: nn.Module, index: int, hidden: Tensor, cache_hook: CacheHook | None = None
    ) -> Tensor:
        if self._recorded_for != (hidden.shape, hidden.dtype):
            # Only the shape and type of what the embeddings return matter here.
            zeros = hidden.new_zeros(()).expand_as(hidden)
            stand_ins = {role: lambda *_, **__: zeros for role in input_roles(self.arch)}
            self._calls = self._record(hidden.new_zeros(hidden.shape[:2]).long(), stand_ins)
            self._recorded_for = (hidden.shape, hidden.dtype)
        args, kwargs = self._calls[index]
        self._tap.hook = cache_hook
        try:
            output = block(hidden, *args[1:], **kwargs)
        finally:
            self._tap.hook = None
        return output[0] if isinstance(output, tuple) else output

    def _filled(
        self, name: str, state: Tensors, dtype: torch.dtype, places: dict[str, torch.device]
    ) -> nn.Module:
        module = copy.deepcopy(self._skeleton.get_submodule(name)).requires_grad_(False)
        module.__dict__.pop("forward", None)  # a block's recorder
        for key, tensor in state.items():
            device = places.get(key.rpartition(".")[0], self.device)
            set_module_tensor_to_device(module, key, device, tensor, dtype, clear_cache=False)
        return module

    def _record(self, tokens: Tensor, embeddings: dict[str, Any]) -> list[Call]:
        self._recording = []
        modules = {self.arch.family.outer[role]: module for role, module in embeddings.items()}
        with self._standing_in(modules), suppress(_Recorded):
            self._skeleton.base_model(tokens, cache=self._tap, use_cache=True)
        return self._recording

    @contextmanager
    def _standing_in(self, forwards: dict[str, Any]) -> Iterator[None]:
        """With functions in place of some of the skeleton's modules."""
        for name, forward in forwards.items():
            self._skeleton.get_submodule(name).__dict__["forward"] = forward
        try:
            yield
        finally:
            for name in forwards:
                del self._skeleton.get_submodule(name).__dict__["forward"]


def input_roles(arch: Architecture) -> list[str]:
    """The modules that run before the first block."""
    return [role for role in arch.family.outer if role not in (*FINALE, "head")]


def spread(sizes: dict[str, int], devices: tuple[torch.device, ...]) -> dict[str, torch.device]:
    """Place each layer, largest first, on the emptiest device. A tie goes to the last device,
    since the first also holds the activations."""
    loads, places = dict.fromkeys(reversed(devices), 0), {}
    for name in sorted(sizes, key=lambda name: -sizes[name]):
        places[name] = device = min(loads, key=lambda device: loads[device])
        loads[device] += sizes[name]
    return places
