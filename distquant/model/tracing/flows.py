"""Finding a model's blocks, and what passes between them, in one pass over the whole model."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from distquant.errors import UserError
from distquant.model.states import Flow, flatten_tree
from distquant.model.stepping import Call, named_call


@dataclass
class Step:
    """One call of a block, with its arguments and its output."""

    name: str
    call: Call
    contents_before: dict[str, dict[str, int]]  # what `_mapping_contents` gave before the call
    output: Any = None
    filled: list[str] = field(default_factory=list)  # the dict arguments that the block changed

    @property
    def other_arguments(self) -> list[tuple[str, Any]]:
        """The name and value of each argument after the hidden states."""
        return list(self.call.items())[1:]


@dataclass(frozen=True)
class WholePass:
    """What hooks saw in transformers' own forward pass over a whole model."""

    blocks: str  # the name of the list of blocks
    steps: list[Step]
    called: set[str]  # the name of every module that ran
    logits: Tensor


def whole_pass(model: Any, tokens: Tensor) -> WholePass:
    """Run a model on [sequences, positions] tokens, and record each call of a block.

    The blocks are the items of the largest list of modules that runs. The model is refused unless
    each of them runs once, in order.
    """
    module_lists = _outermost_lists(model)
    called: set[str] = set()
    steps: list[Step] = []

    def is_list_item(name: str) -> bool:
        return name.rpartition(".")[0] in module_lists

    def before_call(name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        called.add(name)
        if is_list_item(name):
            call = named_call(type(module), args, kwargs)
            steps.append(Step(name, call, _mapping_contents(call)))

    def after_call(name: str, _module: nn.Module, _args: Any, output: Any) -> None:
        step = next(step for step in reversed(steps) if step.name == name)
        step.output = output
        for argument, contents in _mapping_contents(step.call).items():
            if contents != step.contents_before[argument]:
                step.filled.append(argument)

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            hook = module.register_forward_pre_hook(partial(before_call, name), with_kwargs=True)
            hooks.enter_context(hook)
            if is_list_item(name):
                hooks.enter_context(module.register_forward_hook(partial(after_call, name)))
        logits = model(input_ids=tokens, use_cache=False).logits

    lists_that_ran = sorted({step.name.rpartition(".")[0] for step in steps})
    if not lists_that_ran:
        raise UserError("it has no list of blocks")
    blocks = max(lists_that_ran, key=lambda name: len(list(module_lists[name].modules())))
    block_steps = [step for step in steps if step.name.startswith(f"{blocks}.")]
    in_order = [f"{blocks}.{index}" for index in range(len(module_lists[blocks]))]
    if [step.name for step in block_steps] != in_order:
        raise UserError("its blocks don't each run once, in order")
    return WholePass(blocks, block_steps, called, logits)


def flows_between(steps: list[Step]) -> list[Flow]:
    """Return each block's flow, with what the block takes from earlier blocks.

    An argument comes from an earlier block if it is the very object that this block returned, or if
    it is a dict that some block adds to.
    """
    shared_keys: dict[int, str] = {}  # the id of such a dict -> its key in the states
    for step in steps:
        for argument in step.filled:
            shared_keys[id(step.call[argument])] = f"shared-{argument}"

    origins: dict[int, tuple[int, int]] = {}  # the id of a result -> its block and its position
    flows: list[Flow] = []
    for index, step in enumerate(steps):
        takes = {}
        shares = []
        for argument, value in step.other_arguments:
            if id(value) in shared_keys:
                takes[argument] = shared_keys[id(value)]
                shares.append(argument)
            elif id(value) in origins:
                giver, position = origins[id(value)]
                key = f"result-{giver}-{position}"
                takes[argument] = key
                flows[giver].gives[key] = position

        if isinstance(step.output, tuple | list):
            results = step.output
            returns = tuple(result is not None for result in results)
        else:
            results = [step.output]
            returns = None
        for position, result in enumerate(results):
            if flatten_tree(result, ""):  # It holds a tensor.
                origins[id(result)] = (index, position)
        flows.append(Flow(returns, takes, shares=tuple(shares)))
    return flows


def with_embedding_inputs(
    flows: tuple[Flow, ...], steps: list[Step], calls_from_shape: list[Call]
) -> tuple[Flow, ...]:
    """Add to the flows what blocks take straight from the embeddings, and each key's last use.

    `calls_from_shape` holds each block's arguments in a pass with zeros for weights and tokens. An
    argument that was different in the real `steps` depends on the text, so it must be passed on.
    """
    keys: dict[int, str] = {}  # the id of an argument -> its key in the states
    takes_by_block = []
    for index, step in enumerate(steps):
        takes = dict(flows[index].takes)
        for argument, value in step.other_arguments:
            from_shape = calls_from_shape[index].get(argument)
            if argument not in takes and not _hold_equal_tensors(value, from_shape):
                takes[argument] = keys.setdefault(id(value), f"input-{index}-{argument}")
        takes_by_block.append(takes)

    last_taker = {}
    for index, takes in enumerate(takes_by_block):
        for key in takes.values():
            last_taker[key] = index

    completed = []
    for index, takes in enumerate(takes_by_block):
        ends = tuple(key for key in dict.fromkeys(takes.values()) if last_taker[key] == index)
        completed.append(replace(flows[index], takes=takes, ends=ends))
    return tuple(completed)


def _hold_equal_tensors(first: Any, second: Any) -> bool:
    """Return whether two nested values have equal tensors at the same paths."""
    first_tensors = flatten_tree(first, "")
    second_tensors = flatten_tree(second, "")
    if first_tensors.keys() != second_tensors.keys():
        return False
    return all(torch.equal(tensor, second_tensors[path]) for path, tensor in first_tensors.items())


def _mapping_contents(call: Call) -> dict[str, dict[str, int]]:
    """Return, for each argument that is a dict, the id of each tensor in it by its path."""
    contents = {}
    for argument, value in call.items():
        if isinstance(value, Mapping):
            contents[argument] = {
                path: id(tensor) for path, tensor in flatten_tree(value, "").items()
            }
    return contents


def _outermost_lists(module: nn.Module, path: str = "") -> dict[str, nn.ModuleList]:
    """Return, by name, each `ModuleList` in a module that doesn't lie in another."""
    if isinstance(module, nn.ModuleList):
        return {path: module}
    lists = {}
    for name, child in module.named_children():
        lists.update(_outermost_lists(child, f"{path}.{name}" if path else name))
    return lists
