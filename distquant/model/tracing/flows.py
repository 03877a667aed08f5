"""Finding a model's blocks, and what passes between them, in one pass over the whole model."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from distquant.errors import UserError
from distquant.model.states import Flow, flat
from distquant.model.stepping import Call, named_call


@dataclass
class Step:
    """One call of a block."""

    name: str
    call: Call
    before: dict[str, dict[str, int]]  # what the mappings among its arguments held
    output: Any = None
    filled: list[str] = field(default_factory=list)  # the mappings that it changed


@dataclass(frozen=True)
class WholePass:
    blocks: str
    steps: list[Step]
    called: set[str]  # every module that ran
    logits: Tensor


def whole_pass(model: Any, tokens: Tensor) -> WholePass:
    called, steps, stacks = set[str](), list[Step](), _outermost_lists(model)

    def enter(name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        called.add(name)
        if name.rpartition(".")[0] in stacks:
            call = named_call(type(module), args, kwargs)
            steps.append(Step(name, call, _contents(call)))

    def leave(name: str, _: nn.Module, __: Any, output: Any) -> None:
        step = next(step for step in reversed(steps) if step.name == name)
        step.output = output
        step.filled = [n for n, held in _contents(step.call).items() if held != step.before[n]]

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            hook = module.register_forward_pre_hook(partial(enter, name), with_kwargs=True)
            hooks.enter_context(hook)
            if name.rpartition(".")[0] in stacks:
                hooks.enter_context(module.register_forward_hook(partial(leave, name)))
        logits = model(input_ids=tokens, use_cache=False).logits
    if not (ran := {step.name.rpartition(".")[0] for step in steps}):
        raise UserError("it has no list of blocks")
    blocks = max(sorted(ran), key=lambda name: sum(1 for _ in stacks[name].modules()))
    steps = [step for step in steps if step.name.startswith(f"{blocks}.")]
    if [step.name for step in steps] != [f"{blocks}.{n}" for n in range(len(stacks[blocks]))]:
        raise UserError("its blocks don't each run once, in order")
    return WholePass(blocks, steps, called, logits)


def flows_between(steps: list[Step]) -> list[Flow]:
    """What blocks take from earlier ones: their results, and mappings that they fill."""
    shared = {id(step.call[name]): f"shared-{name}" for step in steps for name in step.filled}
    results: dict[int, tuple[int, int]] = {}  # an object -> the block that gave it, and its place
    flows: list[Flow] = []
    for index, step in enumerate(steps):
        takes, shares = {}, []
        for name, value in list(step.call.items())[1:]:
            if id(value) in shared:
                takes[name] = shared[id(value)]
                shares.append(name)
            elif id(value) in results:
                giver, place = results[id(value)]
                takes[name] = f"result-{giver}-{place}"
                flows[giver].gives[takes[name]] = place
        several = isinstance(step.output, tuple | list)
        outputs = step.output if several else [step.output]
        results |= {id(each): (index, n) for n, each in enumerate(outputs) if flat(each, "")}
        returns = tuple(each is not None for each in outputs) if several else None
        flows.append(Flow(returns, takes, shares=tuple(shares)))
    return flows


def with_inputs(flows: list[Flow], steps: list[Step], by_shape: list[Call]) -> list[Flow]:
    """Also with what blocks take from the embeddings: any argument that a pass with no weights
    and no real tokens gave otherwise, in `by_shape`."""
    keys: dict[int, str] = {}
    takes = [dict(flow.takes) for flow in flows]
    for index, (step, guessed) in enumerate(zip(steps, by_shape, strict=True)):
        for name, value in list(step.call.items())[1:]:
            if name not in takes[index] and not _same(value, guessed.get(name)):
                takes[index][name] = keys.setdefault(id(value), f"input-{index}-{name}")
    last = {key: index for index, taken in enumerate(takes) for key in taken.values()}
    return [
        replace(flow, takes=taken, ends=tuple({k: 0 for k in taken.values() if last[k] == index}))
        for index, (flow, taken) in enumerate(zip(flows, takes, strict=True))
    ]


def _same(first: Any, second: Any) -> bool:
    ours, theirs = flat(first, ""), flat(second, "")
    return ours.keys() == theirs.keys() and all(torch.equal(ours[k], theirs[k]) for k in ours)


def _contents(call: Call) -> dict[str, dict[str, int]]:
    mappings = {name: value for name, value in call.items() if isinstance(value, Mapping)}
    return {n: {path: id(t) for path, t in flat(m, "").items()} for n, m in mappings.items()}


def _outermost_lists(module: nn.Module, path: str = "") -> dict[str, nn.ModuleList]:
    if isinstance(module, nn.ModuleList):
        return {path[1:]: module}
    inner = (_outermost_lists(child, f"{path}.{name}") for name, child in module.named_children())
    return {name: found for each in inner for name, found in each.items()}
