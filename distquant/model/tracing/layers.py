"""Finding one block's linear layers, sites and folds, by running its thin copy.

Layers that are given the same tensor form a site. Each fold that might serve a site is tried, and
is kept only if it changes nothing else that the block computes.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from distquant.errors import UserError
from distquant.model import experts
from distquant.model.families import STAYS_FLOAT, Corrections, Site
from distquant.model.layout import BlockLayout, ExpertsForm, Linear
from distquant.model.states import States, flat
from distquant.model.stepping import CacheHook
from distquant.model.tracing.thin import is_plain_linear

_TOLERANCE = 1e-4
_MIXES_TOKENS = re.compile("Att|Mixer|Mamba|Delta|Conv|Recurrent")
# Scales to try a fold with, as powers of two, which round nothing. A producer's are extreme, so
# that any clamp on the way is reached. A norm that adds 1 to its weight couldn't hold those.
_NORM_POWERS, _PRODUCER_POWERS = 3, 14
_VALUES = "cached values"


@dataclass(frozen=True)
class Subject:
    """One block of the thin copy."""

    thin: nn.Module
    skeleton: nn.Module  # the same block as transformers builds it
    forms: list[ExpertsForm]
    run: Callable[[CacheHook | None], States]
    tokens: tuple[int, ...]  # the shape of its tokens
    heads: tuple[int, int]  # of queries, and of keys and values
    corrections: Corrections
    float32: set[str]  # the tensors that transformers keeps in float32


@dataclass(frozen=True)
class _Tail:
    """The rows of a producer that make a site's input: the last ones in each of `turns` runs."""

    module: str
    rows: int
    turns: int
    heads: int  # each head of these rows serves `copies` heads of the site
    copies: int


@dataclass
class _Seen:
    inputs: dict[str, list[Tensor]]  # by module, in the order of their first calls
    outputs: States  # of each module that has weights, and of the block


def find_layout(subject: Subject) -> BlockLayout:
    finder = _Finder(subject)
    groups = finder.groups()
    folds = [finder.fold(group) for group in groups]
    tails = {tail.module: tail for _, tail in folds if tail}
    layers: dict[str, list[Linear]] = {}
    for group in groups:
        layers |= {name: finder.linears(name, tails.get(name)) for name in group}
        for parent in {name.rpartition(".")[0] for name in group}:
            # A server may fuse those of one parent, so they share any scale for a whole matrix.
            fused = [n for n in group if n.rpartition(".")[0] == parent and n != finder.holder]
            roles = tuple(each.role for name in fused for each in layers[name])
            layers |= {n: [replace(e, fused_group=roles) for e in layers[n]] for n in fused}
    sites, norms = [], dict[str, str]()
    for group, (site, tail) in zip(groups, folds, strict=True):
        consumers = tuple(e.role for n in group for e in layers[n] if e.role != experts.DOWN)
        norms |= {_role(name): name for name in filter(None, (site.norm, *site.readers))}
        sites.append(
            replace(
                site,
                name=_role(group[0]),
                consumers=consumers,
                norm=site.norm and _role(site.norm),
                producer=layers[tail.module][-1].role if tail else None,
                readers=tuple(map(_role, site.readers)),
            )
        )
    if finder.form:
        producer = experts.UP if finder.experts_fold() else None
        sites.append(Site(experts.INNER_SITE, (experts.DOWN,), None, producer, per_expert=True))
    linears = {each.role: each for own in layers.values() for each in own}
    layout = BlockLayout(linears, tuple(sites), norms, finder.attention, finder.form)
    return layout.with_the_rest(subject.skeleton)


class _Finder:
    def __init__(self, subject: Subject) -> None:
        self._subject, self._modules = subject, dict[str, Any](subject.thin.named_modules())
        self.attention: str | None = None
        with _DirectUses(subject.thin) as direct:
            self._seen = self._observe()
        self._direct = direct.names
        self._find_attention()
        forms = [form for form in subject.forms if form.module in self._seen.inputs]
        if forms[1:]:
            raise UserError("a block of it has several sets of experts")
        self.form = forms[0] if forms else None
        self.holder = self.form and self.form.module

    def groups(self) -> list[list[str]]:
        """The modules to quantize, by their shared inputs."""
        groups: list[list[str]] = []
        for name in self._seen.inputs:
            if (inputs := self._input(name)) is None and name == self.holder:
                raise UserError("its experts aren't given each token once")
            if inputs is None or not (name == self.holder or self._is_quantized(name)):
                continue
            if group := next((g for g in groups if _equal(self._input(g[0]), inputs)), None):
                group.append(name)
            else:
                groups.append([name])
        return groups

    def linears(self, name: str, tail: _Tail | None) -> list[Linear]:
        if self.form and name == self.holder:
            return list(experts.expert_layers(self._subject.skeleton, self.form).values())
        parents = [name.rsplit(".", n)[0] for n in range(1, name.count(".") + 1)]
        mixes = any(_MIXES_TOKENS.search(type(self._modules[p]).__name__) for p in parents)
        rows, columns = self._modules[name].weight.shape
        whole = Linear(_role(name), name, (rows, columns), "attention", ())
        whole = whole if mixes else replace(whole, kind="feed_forward")
        if tail is None or tail.rows == rows:
            return [whole]
        return [
            replace(whole, role=f"{whole.role}:{n}", shape=(own, columns), interleaved=tail.turns)
            for n, own in enumerate((rows - tail.rows, tail.rows))
        ]

    def fold(self, group: list[str]) -> tuple[Site, _Tail | None]:
        """The site, with modules in place of roles, and its producer's rows if it has one."""
        inputs = self._input(group[0])
        assert inputs is not None
        channels = inputs.shape[-1]
        readers = tuple(
            name
            for name in self._seen.inputs
            if name not in group
            and self._weight_shape(name)[1:] == (channels,)
            and _equal(self._input(name), inputs)
        )
        site = Site("", (), readers=readers)
        if any(_named(name, self._subject.corrections.unsmoothed) for name in group):
            return site, None
        for name in self._seen.inputs:
            made = self._seen.outputs.get(f"{name}/0")
            if self._weight_shape(name) == (channels,) and _equal(made, inputs):
                for offset in (0.0, 1.0):
                    scales = _scales(channels, _NORM_POWERS)
                    if self._keeps(group, readers, scales, name, self._norm(name, scales, offset)):
                        return replace(site, norm=name, norm_offset=offset), None
        for tail in self._tails(group[0], channels):
            own = _scales(tail.rows, _PRODUCER_POWERS)
            scales = own.view(tail.heads, 1, -1).expand(-1, tail.copies, -1).flatten()
            if seen := self._keeps(group, readers, scales, tail.module, self._rows(tail, own)):
                moved = not _close(seen.outputs.get(_VALUES), self._seen.outputs.get(_VALUES))
                sharing = (tail.heads, tail.copies, tail.rows // tail.heads)
                return replace(site, sharing=sharing if moved or tail.copies > 1 else None), tail
        return site, None

    def experts_fold(self) -> bool:
        """Whether a scale passes from an expert's `up` through its gating."""
        assert self.form is not None
        if _named(self.form.module, self._subject.corrections.unsmoothed):
            return False
        *_, up, down = (self._modules[f"{self.holder}.*.{name}"] for name in self.form.layers)
        width = experts.expert_layers(self._subject.skeleton, self.form)[experts.DOWN].shape[-1]
        scales = _scales(width, _PRODUCER_POWERS)
        with (
            up.register_forward_hook(lambda _, __, output: output / scales),
            down.register_forward_pre_hook(lambda _, args: (args[0] * scales, args[1])),
        ):
            return self._unchanged(self._observe(), None)

    def _is_quantized(self, name: str) -> bool:
        corrections = self._subject.corrections
        spared = _named(name, STAYS_FLOAT) or f"{name}.weight" in self._subject.float32
        spared = _named(name, corrections.ignore) or spared > _named(name, corrections.quantize)
        return is_plain_linear(self._modules[name]) and not (spared or name in self._direct)

    def _input(self, name: str) -> Tensor | None:
        """If the module ran once, on one row for each token."""
        if self.form and self.form.repeated and name == self.holder:
            name = name.rpartition(".")[0]  # its experts get multiples of the parent's rows
        first, *more = self._seen.inputs[name]
        sequences, positions = self._subject.tokens
        rows = tuple(size for size in first.shape[:-1] if size > 1)
        fits = rows in ((sequences, positions), (sequences * positions,))
        return first if fits and not more else None

    def _weight_shape(self, name: str) -> tuple[int, ...]:
        own = dict(self._modules[name].named_parameters(recurse=False))
        return tuple(own["weight"].shape) if "weight" in own else ()

    def _tails(self, consumer: str, channels: int) -> Iterator[_Tail]:
        """Values and `up` come last in every fused layer that we know of: in the whole of it, or
        in each of its heads."""
        order, (heads, kv_heads) = list(self._seen.inputs), self._subject.heads
        parent, copies = consumer.rpartition(".")[0], max(1, heads // kv_heads)
        forms = dict.fromkeys([(1, 1, 1), (1, kv_heads, copies), (heads, 1, 1)])
        forms[kv_heads, kv_heads, copies] = None
        for name in reversed(order[: order.index(consumer)]):
            if name.rpartition(".")[0] != parent or not self._is_quantized(name):
                continue
            rows = self._weight_shape(name)[0] * (self._input(name) is not None)
            for turns, groups, each in forms:
                own, even = channels // each, channels % (turns * each) == rows % turns == 0
                if even and own <= rows and own % groups == 0 and (turns == 1 or own < rows):
                    yield _Tail(name, own, turns, groups, each)

    @contextmanager
    def _norm(self, name: str, scales: Tensor, offset: float) -> Iterator[None]:
        module = self._modules[name]
        changes = {"weight": (module.weight + offset) / scales - offset}
        if getattr(module, "bias", None) is not None:
            changes["bias"] = module.bias / scales
        with _swapped(module, changes):
            yield

    def _rows(self, tail: _Tail, scales: Tensor) -> Any:
        divisors = torch.ones(self._weight_shape(tail.module)[0])
        divisors.view(tail.turns, -1)[:, -(tail.rows // tail.turns) :] = scales.view(tail.turns, -1)
        return self._modules[tail.module].register_forward_hook(lambda _, __, out: out / divisors)

    def _keeps(
        self, group: list[str], readers: tuple[str, ...], scales: Tensor, maker: str, divided: Any
    ) -> _Seen | None:
        """What the block computes with this fold, unless that has changed."""
        with ExitStack() as stack:
            stack.enter_context(divided)
            names = [name for name in (*group, *readers) if name != self.holder]
            if self.form and self.holder in group:
                names += [f"{self.holder}.*.{name}" for name in self.form.layers[:-1]]
            for module in map(self._modules.__getitem__, names):
                if is_plain_linear(module) or isinstance(module, experts.StackedLinear):
                    hook = module.register_forward_pre_hook(lambda _, a: (a[0] * scales, *a[1:]))
                    stack.enter_context(hook)
                else:
                    stack.enter_context(_swapped(module, {"weight": module.weight * scales}))
            seen = self._observe()
        return seen if self._unchanged(seen, maker) else None

    def _unchanged(self, seen: _Seen, maker: str | None) -> bool:
        """Every module counts, since some, such as an indexer, act only on longer text."""
        before = self._seen.outputs
        return seen.outputs.keys() == before.keys() and all(
            _close(seen.outputs[key], before[key])
            for key in before
            if key.partition("/")[0] not in (maker, _VALUES)
        )

    def _observe(self) -> _Seen:
        seen = _Seen({}, {})

        def note(name: str, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
            if given := flat((args, kwargs), ""):
                calls = seen.inputs.setdefault(name, [])
                if next(module.parameters(recurse=False), None) is not None:
                    outputs = flat(output, f"{name}/{len(calls)}").items()
                    seen.outputs |= {key: tensor.clone() for key, tensor in outputs}
                calls.append(next(iter(given.values())).clone())

        def note_values(keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
            seen.outputs[_VALUES] = values.clone()
            return keys, values

        with ExitStack() as stack:
            for name, module in self._modules.items():
                if name and "*" not in name:
                    hook = module.register_forward_hook(partial(note, name), with_kwargs=True)
                    stack.enter_context(hook)
            seen.outputs |= flat(self._subject.run(note_values if self.attention else None), "")
        return seen

    def _find_attention(self) -> None:
        """The one module that hands a cache keys and values, and asks nothing else of it."""
        running, found = list[str](), list[tuple[str, bool]]()

        def cached(keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
            found.append((running[-1], keys.shape == values.shape and keys is not values))
            return keys, values

        with ExitStack() as stack:
            for name, module in self._modules.items():
                enter = module.register_forward_pre_hook(lambda *_, n=name: running.append(n))
                leave = module.register_forward_hook(lambda *_: running.__delitem__(-1))
                stack.enter_context(enter), stack.enter_context(leave)
            try:
                outputs = flat(self._subject.run(cached), "")
            except (AttributeError, TypeError):  # it wants more of a cache than `update`
                return
        unchanged = all(_close(t, self._seen.outputs.get(key)) for key, t in outputs.items())
        if unchanged and [plain for _, plain in found] == [True]:
            self.attention = found[0][0]
            self._seen = self._observe()


class _DirectUses(TorchFunctionMode):
    """Notes the linear layers whose weight the model computes with, instead of calling them."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self._weights = {id(m.weight): n for n, m in block.named_modules() if is_plain_linear(m)}
        self.names: set[str] = set()

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if flat(result, ""):
            used = map(id, flat((args, kwargs), "").values())
            self.names |= {self._weights[each] for each in used if each in self._weights}
        return result


@contextmanager
def _swapped(module: nn.Module, changes: dict[str, Tensor]) -> Iterator[None]:
    before = {name: getattr(module, name) for name in changes}
    for name, tensor in changes.items():
        setattr(module, name, nn.Parameter(tensor, requires_grad=False))
    try:
        yield
    finally:
        for name, tensor in before.items():
            setattr(module, name, tensor)


def _scales(count: int, powers: int) -> Tensor:
    generator = torch.Generator().manual_seed(count)
    return 2.0 ** torch.randint(-powers, powers + 1, (count,), generator=generator)


def _equal(first: Tensor | None, second: Tensor) -> bool:
    alike = first is not None and first.numel() == second.numel()
    return alike and first is not None and torch.equal(first.reshape(second.shape), second)


def _close(got: Tensor | None, want: Tensor | None) -> bool:
    if got is None or want is None or got.shape != want.shape:
        return got is want
    got, want = (t.double().nan_to_num(torch.nan, 0, 0) for t in (got, want))  # masks hold -inf
    return bool((got - want).norm() <= _TOLERANCE * want.norm())


def _role(module: str) -> str:
    """In our files, a dot parts a role from the kind of tensor."""
    return module.replace(".", "/")


def _named(module: str, globs: tuple[str, ...]) -> bool:
    return any(fnmatchcase(module, glob) for glob in globs)
