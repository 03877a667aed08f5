"""Running one block of the thin copy under hooks, to see what each module takes and gives."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from distquant.errors import UserError
from distquant.model.families import STAYS_FLOAT, Corrections
from distquant.model.layout import ExpertsForm
from distquant.model.states import States, flatten_tree
from distquant.model.stepping import CacheHook
from distquant.model.tracing.thin import is_plain_linear

_TOLERANCE = 1e-4


@dataclass(frozen=True)
class ThinBlock:
    """One block of the thin copy, with all that is needed to find its layout."""

    module: nn.Module
    skeleton: nn.Module  # the same block as transformers builds it
    forms: list[ExpertsForm]
    run: Callable[[CacheHook | None], States]  # It runs the block, always on the same input.
    token_shape: tuple[int, ...]  # [sequences, positions] of that input
    heads: int
    kv_heads: int
    corrections: Corrections
    float32: set[str]  # the names of the tensors that transformers keeps in float32


@dataclass
class Observation:
    """What hooks saw in one run of a block."""

    # This has the first tensor of each call, by module, in the order of the modules' first calls.
    inputs: dict[str, list[Tensor]] = field(default_factory=dict)
    # This has the block's outputs, and those of each module with weights, under `MODULE/CALL`.
    outputs: States = field(default_factory=dict)
    cached_values: Tensor | None = None  # the values that attention gave its KV cache


class Probe:
    """Runs a thin block on demand, and answers questions about its unchanged run, `baseline`.

    Modules go by their names within the block. `attention` is the one that uses a plain KV cache,
    and `experts_module` is the one that holds the experts. Either may be None.
    """

    def __init__(self, block: ThinBlock) -> None:
        self.block = block
        self.modules: dict[str, Any] = dict(block.module.named_modules())
        self.attention: str | None = None
        with _DirectWeightUses(block.module) as direct_uses:
            self.baseline = self.observe()
        self._used_directly = direct_uses.names

        self.attention = self._find_attention()
        if self.attention:
            self.baseline = self.observe()  # This second run records the cached values too.

        forms = [form for form in block.forms if form.module in self.baseline.inputs]
        if len(forms) > 1:
            raise UserError("a block of it has several sets of experts")
        self.form = forms[0] if forms else None
        self.experts_module = self.form.module if self.form else None

    def observe(self) -> Observation:
        """Run the block as it now is, and record its modules' inputs and outputs."""
        observation = Observation()

        def record_call(name: str, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
            tensors = list(flatten_tree((args, kwargs), "").values())
            if not tensors:
                return
            calls = observation.inputs.setdefault(name, [])
            if list(module.parameters(recurse=False)):
                for key, tensor in flatten_tree(output, f"{name}/{len(calls)}").items():
                    observation.outputs[key] = tensor.clone()
            calls.append(tensors[0].clone())

        def record_cache(keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
            observation.cached_values = values.clone()
            return keys, values

        with ExitStack() as hooks:
            for name, module in self.modules.items():
                # The block itself has no name, and the layers inside the experts have a `*`.
                if name and "*" not in name:
                    hook = partial(record_call, name)
                    hooks.enter_context(module.register_forward_hook(hook, with_kwargs=True))
            block_output = self.block.run(record_cache if self.attention else None)
        observation.outputs.update(flatten_tree(block_output, ""))
        return observation

    def matches_baseline(self, observation: Observation, but_for: str | None = None) -> bool:
        """Return whether the block and its modules, other than `but_for`, gave the same outputs.

        Every module counts, and not just the block's output. Some, such as an indexer, affect that
        output only on longer text.
        """
        if observation.outputs.keys() != self.baseline.outputs.keys():
            return False
        for key, expected in self.baseline.outputs.items():
            module = key.partition("/")[0]
            if module != but_for and not are_close(observation.outputs[key], expected):
                return False
        return True

    def token_input(self, name: str) -> Tensor | None:
        """Return a module's input if it ran once, on one row for each token, and else None."""
        if self.form and self.form.repeated and name == self.experts_module:
            # Such experts are given the tokens several times over, and their parent only once.
            name = name.rpartition(".")[0]
        calls = self.baseline.inputs[name]
        if len(calls) > 1:
            return None
        sequences, positions = self.block.token_shape
        leading_sizes = tuple(size for size in calls[0].shape[:-1] if size > 1)
        if leading_sizes in ((sequences, positions), (sequences * positions,)):
            return calls[0]
        return None

    def is_quantizable(self, name: str) -> bool:
        """Return whether a module is a plain linear layer that nothing keeps in float."""
        if not is_plain_linear(self.modules[name]) or name in self._used_directly:
            return False
        corrections = self.block.corrections
        if matches_any(name, corrections.ignore):
            return False
        if matches_any(name, corrections.quantize):
            return True
        return not (matches_any(name, STAYS_FLOAT) or f"{name}.weight" in self.block.float32)

    def _find_attention(self) -> str | None:
        """Return the name of the one module that caches keys and values of one shape, if any.

        Running with a stand-in cache, which has only `update`, must not change the block's output.
        """
        running: list[str] = []  # the modules that are being called, the innermost last
        updates: list[tuple[str, bool]] = []

        def enter(name: str, *_: Any) -> None:
            running.append(name)

        def leave(*_: Any) -> None:
            running.pop()

        def record_update(keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
            is_plain_cache = keys.shape == values.shape and keys is not values
            updates.append((running[-1], is_plain_cache))
            return keys, values

        with ExitStack() as hooks:
            for name, module in self.modules.items():
                hooks.enter_context(module.register_forward_pre_hook(partial(enter, name)))
                hooks.enter_context(module.register_forward_hook(leave))
            try:
                outputs = flatten_tree(self.block.run(record_update), "")
            except (AttributeError, TypeError):  # The block wants more of a cache than `update`.
                return None

        expected = self.baseline.outputs
        is_unchanged = all(are_close(tensor, expected.get(key)) for key, tensor in outputs.items())
        if not is_unchanged or len(updates) != 1:
            return None
        name, is_plain_cache = updates[0]
        return name if is_plain_cache else None


class _DirectWeightUses(TorchFunctionMode):
    """Collects the `names` of the linear layers whose weight a block computes with directly.

    A thin layer's forward never touches its `weight`, so any use of it bypasses the layer.
    """

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self._name_by_weight_id = {
            id(module.weight): name
            for name, module in block.named_modules()
            if is_plain_linear(module)
        }
        self.names: set[str] = set()

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        # Asking for a weight's type or device gives no tensor, so that doesn't count as a use.
        if flatten_tree(result, ""):
            for tensor in flatten_tree((args, kwargs), "").values():
                if id(tensor) in self._name_by_weight_id:
                    self.names.add(self._name_by_weight_id[id(tensor)])
        return result


def have_same_values(first: Tensor | None, second: Tensor) -> bool:
    """Return whether two tensors hold exactly the same values, whatever their shapes."""
    if first is None or first.numel() != second.numel():
        return False
    return torch.equal(first.reshape(second.shape), second)


def are_close(actual: Tensor | None, expected: Tensor | None) -> bool:
    """Return whether two tensors differ only by rounding, or are both None."""
    if actual is None or expected is None:
        return actual is expected
    if actual.shape != expected.shape:
        return False
    # Masks hold -inf, which would make every norm infinite.
    actual = actual.double().nan_to_num(nan=torch.nan, posinf=0, neginf=0)
    expected = expected.double().nan_to_num(nan=torch.nan, posinf=0, neginf=0)
    return bool((actual - expected).norm() <= _TOLERANCE * expected.norm())


def matches_any(module: str, globs: tuple[str, ...]) -> bool:
    """Return whether a module's name matches any of the globs."""
    return any(fnmatchcase(module, glob) for glob in globs)
