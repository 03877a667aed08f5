"""What one float pass records about a block."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from operator import itemgetter

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from distquant.model.deferred import ExpertIndex
from distquant.model.experts import INNER_SITE
from distquant.model.layout import BlockLayout, expert_names
from distquant.model.states import HIDDEN, States, subtree_tensors

HEAD_SITE = "head_in"
PROBE = "probe"
PROBE_TOKENS = 32
# A first token counts for more than its share of a prompt, since all later tokens attend to it.
FIRST_TOKEN_SHARE = 1 / 128
FEW_TOKENS = 32  # Fewer tokens than this can't show a site's range.
_STORED_FIELDS = ("absmax", "mean_square", "rows", "first_absmax", "first_rows", "tokens")


@dataclass(frozen=True)
class SiteStatistics:
    """The size of each channel of one site's input, and a sample of its rows.

    Each sequence's first token is kept apart from the *later* ones, because its activations are by
    far the largest. A site inside the experts has an axis of experts in front, and its rows are
    padded with zeros.
    """

    absmax: Tensor  # [channels] float32, over later tokens
    mean_square: Tensor  # [channels] float32, over later tokens
    rows: Tensor  # [n, channels], a fixed sample of later tokens
    first_absmax: Tensor  # [channels] float32
    first_rows: Tensor  # [n, channels], the first token of the first few sequences
    tokens: Tensor  # the number of later tokens
    counts: Tensor | None = None  # [experts, 2]: how many real `rows` and `first_rows` each has
    hessian: Tensor | None = None  # [channels, channels], only for a user's rounding method

    @classmethod
    def from_experts(cls, experts: list["SiteStatistics"]) -> "SiteStatistics":
        """Join the statistics of single experts into one record with an axis of experts."""
        stacks = {}
        for name in _STORED_FIELDS:
            parts = [getattr(expert, name) for expert in experts]
            if name.endswith("rows"):
                stacks[name] = pad_sequence(parts, batch_first=True)
            else:
                stacks[name] = torch.stack(parts)
        counts = torch.tensor([[len(expert.rows), len(expert.first_rows)] for expert in experts])
        return cls(**stacks, counts=counts)

    def unstacked(self) -> Iterator["SiteStatistics"]:
        """Yield each expert's statistics, without padding. This undoes `from_experts`."""
        assert self.counts is not None
        for number, (later_count, first_count) in enumerate(self.counts.tolist()):
            expert = self.map(itemgetter(number))
            rows = expert.rows[:later_count]
            first_rows = expert.first_rows[:first_count]
            yield replace(expert, rows=rows, first_rows=first_rows, counts=None)

    def __getitem__(self, experts: ExpertIndex) -> "SiteStatistics":
        return self.map(lambda tensor: tensor[experts])

    def map(self, function: Callable[[Tensor], Tensor]) -> "SiteStatistics":
        """Return a copy with `function` applied to every tensor."""
        tensors = {name: tensor for name, tensor in vars(self).items() if tensor is not None}
        return replace(self, **{name: function(tensor) for name, tensor in tensors.items()})

    @property
    def sampled(self) -> Tensor:
        """The number of real `rows`, or 1 if there are none, with the shape [..., 1]."""
        return self._row_count(self.rows, column=0)

    @property
    def first_sampled(self) -> Tensor:
        """The number of real `first_rows`, or 1 if there are none, with the shape [..., 1]."""
        return self._row_count(self.first_rows, column=1)

    def _row_count(self, rows: Tensor, column: int) -> Tensor:
        if self.counts is None:
            return self.tokens.new_full((1,), max(len(rows), 1))
        return self.counts[:, column, None].clamp(min=1)

    @property
    def peak(self) -> Tensor:
        """Each channel's largest magnitude over all tokens, first and later."""
        return torch.maximum(self.absmax, self.first_absmax)

    def with_first_tokens(self, share: float = FIRST_TOKEN_SHARE) -> "SiteStatistics":
        """Return a copy whose mean squares also count first tokens, with the weight `share`.

        A first token drives a few channels thousands of times harder than other tokens do, and the
        last blocks cancel that again. So those channels' weights must stay precise.
        """
        first_mean_square = self.first_rows.float().square().sum(-2) / self.first_sampled
        return replace(self, mean_square=self.mean_square + share * first_mean_square)


@dataclass(frozen=True)
class Statistics:
    """One block's calibration: its sites, the ranges of its keys and values, and a probe."""

    sites: dict[str, SiteStatistics]
    k_absmax: Tensor | None = None  # [KV heads, head size] float32, after the rotary embedding
    v_absmax: Tensor | None = None
    probe: States = field(default_factory=dict)  # the block's input for one short sequence

    def idle_experts(self) -> list[int]:
        """Return the numbers of the experts that no calibration token reached."""
        experts = self.sites.get(INNER_SITE)
        # Maxima that were imported have no rows, and don't say how many tokens they are of.
        if experts is None or not experts.rows.shape[-2]:
            return []
        reached = (experts.tokens > 0) | experts.first_absmax.any(-1)
        return [number for number, is_reached in enumerate(reached.tolist()) if not is_reached]

    def to(self, device: torch.device | str | None) -> "Statistics":
        def move(tensor: Tensor) -> Tensor:
            return tensor.to(device)

        return Statistics(
            sites={name: site.map(move) for name, site in self.sites.items()},
            k_absmax=None if self.k_absmax is None else move(self.k_absmax),
            v_absmax=None if self.v_absmax is None else move(self.v_absmax),
            probe={key: move(tensor) for key, tensor in self.probe.items()},
        )

    def to_tensors(self) -> dict[str, Tensor]:
        """Return the named tensors of a statistics file, which has a site for each expert."""
        tensors = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        for key, tensor in self.probe.items():
            tensors[PROBE if key == HIDDEN else f"{PROBE}/{key}"] = tensor
        for name, site in self.sites.items():
            parts = [site] if site.counts is None else list(site.unstacked())
            for key, part in zip(expert_names(name, len(parts)), parts, strict=True):
                for field_name in _STORED_FIELDS:
                    tensors[f"{key}.{field_name}"] = getattr(part, field_name)
        return tensors

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor], layout: BlockLayout | None) -> "Statistics":
        """Read a statistics file's tensors. Experts' sites are stacked if `layout` is given."""
        sites = {}
        for name in sorted({key.split(".")[0] for key in tensors if "." in key}):
            sites[name] = SiteStatistics(*(tensors[f"{name}.{kind}"] for kind in _STORED_FIELDS))

        # Maxima that were imported may lack the experts' sites.
        expert_keys = expert_names(INNER_SITE, layout.experts if layout else 0)
        if expert_keys and all(key in sites for key in expert_keys):
            sites[INNER_SITE] = SiteStatistics.from_experts([sites.pop(key) for key in expert_keys])

        probe = {}
        if PROBE in tensors:
            probe = {HIDDEN: tensors[PROBE], **subtree_tensors(tensors, PROBE)}
        return cls(sites, tensors.get("k_absmax"), tensors.get("v_absmax"), probe)
