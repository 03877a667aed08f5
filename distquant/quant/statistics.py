"""What one float pass records about a block."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from distquant.model.deferred import Some
from distquant.model.experts import INNER_SITE
from distquant.model.layout import BlockLayout, numbered
from distquant.model.states import HIDDEN, States, within

HEAD_SITE = "head_in"
PROBE, PROBE_TOKENS = "probe", 32
# A first token counts for more than its share of a prompt, since all later tokens attend to it.
FIRST_TOKEN_SHARE = 1 / 128
FEW_TOKENS = 32  # fewer tokens than this can't show a site's range
_STORED = ("absmax", "mean_square", "rows", "first_absmax", "first_rows", "tokens")


@dataclass(frozen=True)
class SiteStatistics:
    """Per channel. First tokens are kept apart: their activations are far the largest.

    A site inside the experts has an axis for them in front, and its rows are padded with zeros.
    """

    absmax: Tensor  # [channels] float32, over later tokens
    mean_square: Tensor  # [channels] float32, over later tokens
    rows: Tensor  # [n, channels], a fixed sample of later tokens
    first_absmax: Tensor  # [channels] float32
    first_rows: Tensor  # [n, channels], the first token of the first few sequences
    tokens: Tensor  # the number of later tokens
    counts: Tensor | None = None  # [experts, 2]: of each one's own `rows` and `first_rows`
    hessian: Tensor | None = None  # [channels, channels]; only for an added rounding method

    @classmethod
    def stack_of(cls, experts: list["SiteStatistics"]) -> "SiteStatistics":
        def stacked(name: str) -> Tensor:
            parts = [getattr(each, name) for each in experts]
            return pad_sequence(parts, True) if name.endswith("rows") else torch.stack(parts)

        counts = torch.tensor([[len(each.rows), len(each.first_rows)] for each in experts])
        return cls(**{name: stacked(name) for name in _STORED}, counts=counts)

    def apart(self) -> Iterator["SiteStatistics"]:
        """The inverse of `stack_of`."""
        assert self.counts is not None
        for number, (later, first) in enumerate(self.counts.tolist()):
            own = self.map(itemgetter(number))
            yield replace(
                own, rows=own.rows[:later], first_rows=own.first_rows[:first], counts=None
            )

    def __getitem__(self, experts: Some) -> "SiteStatistics":
        return self.map(lambda tensor: tensor[experts])

    def map(self, function: Callable[[Tensor], Tensor]) -> "SiteStatistics":
        return replace(self, **{n: function(t) for n, t in vars(self).items() if t is not None})

    @property
    def sampled(self) -> Tensor:
        """[..., 1]: the number of `rows`, or 1 if there are none."""
        return self._count(0, self.rows)

    @property
    def first_sampled(self) -> Tensor:
        return self._count(1, self.first_rows)

    def _count(self, kind: int, rows: Tensor) -> Tensor:
        if self.counts is None:
            return self.tokens.new_full((1,), max(len(rows), 1))
        return self.counts[:, kind, None].clamp(min=1)

    @property
    def peak(self) -> Tensor:
        return torch.maximum(self.absmax, self.first_absmax)

    def with_first_tokens(self, share: float = FIRST_TOKEN_SHARE) -> "SiteStatistics":
        """A first token drives a few channels thousands of times harder than the rest do, and the
        last blocks cancel that again. Those channels' weights must stay precise."""
        first = self.first_rows.float().square().sum(-2) / self.first_sampled
        return replace(self, mean_square=self.mean_square + share * first)


@dataclass(frozen=True)
class Statistics:
    sites: dict[str, SiteStatistics]
    k_absmax: Tensor | None = None  # [KV heads, head size] float32, after rotary
    v_absmax: Tensor | None = None
    probe: States = field(default_factory=dict)  # what the block is given for one short sequence

    def idle_experts(self) -> list[int]:
        """Those that no token reached. Imported maxima, which have no rows, don't tell."""
        if (seen := self.sites.get(INNER_SITE)) is None or not seen.rows.shape[-2]:
            return []
        reached = ((seen.tokens > 0) | seen.first_absmax.any(-1)).tolist()
        return [number for number, each in enumerate(reached) if not each]

    def to(self, device: torch.device | str | None) -> "Statistics":
        def move(tensor: Tensor | None) -> Any:
            return None if tensor is None else tensor.to(device)

        sites = {name: site.map(move) for name, site in self.sites.items()}
        probe = {key: move(tensor) for key, tensor in self.probe.items()}
        return Statistics(sites, move(self.k_absmax), move(self.v_absmax), probe)

    def to_tensors(self) -> dict[str, Tensor]:
        """As files hold them, with a site for each expert."""
        tensors = {n: t for n, t in vars(self).items() if isinstance(t, Tensor)}
        tensors |= {PROBE if k == HIDDEN else f"{PROBE}/{k}": t for k, t in self.probe.items()}
        for name, seen in self.sites.items():
            each = [seen] if seen.counts is None else list(seen.apart())
            for key, own in zip(numbered(name, len(each)), each, strict=True):
                tensors |= {f"{key}.{kind}": getattr(own, kind) for kind in _STORED}
        return tensors

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor], layout: BlockLayout | None) -> "Statistics":
        """With no `layout`, each expert's site stays apart."""
        sites = {
            site: SiteStatistics(*(tensors[f"{site}.{name}"] for name in _STORED))
            for site in sorted({key.split(".")[0] for key in tensors if "." in key})
        }
        keys = numbered(INNER_SITE, layout.experts if layout else 0)
        if keys and sites.keys() >= {*keys}:  # imported maxima may lack them
            sites[INNER_SITE] = SiteStatistics.stack_of([sites.pop(key) for key in keys])
        probe = {HIDDEN: tensors[PROBE]} | within(tensors, PROBE) if PROBE in tensors else {}
        return cls(sites, tensors.get("k_absmax"), tensors.get("v_absmax"), probe)
