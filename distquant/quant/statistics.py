"""What one float pass records about a block. Everything stays on the device until it is saved."""

from dataclasses import dataclass, field, fields, replace

import torch
from torch import Tensor

from distquant.model.layout import BlockLayout
from distquant.model.states import HIDDEN, States, within
from distquant.quant.batches import SAMPLED_FIRST_TOKENS, Batch
from distquant.quant.rounding import absmax

HEAD_SITE = "head_in"
PROBE, PROBE_TOKENS = "probe", 32
# A first token counts for more than its share of a prompt, since all later tokens attend to it.
FIRST_TOKEN_SHARE = 1 / 128
FEW_TOKENS = 32  # fewer tokens than this can't show a site's range
_STAND_IN_MARGIN = 2.0  # tokens that are routed to an expert excite it more than others do


@dataclass(frozen=True)
class SiteStatistics:
    """Per channel. First tokens are kept apart: their activations are far the largest."""

    absmax: Tensor  # [channels] float32, over later tokens
    mean_square: Tensor  # [channels] float32, over later tokens
    rows: Tensor  # [n, channels], a fixed sample of later tokens
    first_absmax: Tensor  # [channels] float32
    first_rows: Tensor  # [n, channels], the first token of the first few sequences
    tokens: Tensor  # the number of later tokens

    @property
    def peak(self) -> Tensor:
        return torch.maximum(self.absmax, self.first_absmax)

    def with_first_tokens(self, share: float = FIRST_TOKEN_SHARE) -> "SiteStatistics":
        """A first token drives a few channels thousands of times harder than the rest do, and the
        last blocks cancel that again. Those channels' weights must stay precise."""
        first = self.first_rows.float().square().sum(0) / max(len(self.first_rows), 1)
        return replace(self, mean_square=self.mean_square + share * first)

    def topped_up(self, stand_ins: Tensor) -> "SiteStatistics":
        """For an expert that saw few tokens: add what it makes of tokens that went elsewhere."""
        rows = torch.cat([self.rows, stand_ins])
        peak = torch.maximum(self.absmax, _STAND_IN_MARGIN * absmax(stand_ins, 0))
        return replace(self, absmax=peak, mean_square=rows.float().square().mean(0), rows=rows)


@dataclass(frozen=True)
class Statistics:
    sites: dict[str, SiteStatistics]
    k_absmax: Tensor | None = None  # [KV heads, head size] float32, after rotary
    v_absmax: Tensor | None = None
    probe: States = field(default_factory=dict)  # what the block is given for one short sequence

    def idle_experts(self, layout: BlockLayout) -> list[int]:
        """Those that no token reached. Imported maxima, which have no rows, don't tell."""
        keys = (key for site in layout.sites if site.per_expert for key in layout.site_keys(site))
        inner = enumerate(map(self.sites.get, keys))
        sampled = [(number, seen) for number, seen in inner if seen and len(seen.rows)]
        return [n for n, seen in sampled if not (seen.tokens or seen.first_absmax.any())]

    def to_tensors(self) -> dict[str, Tensor]:
        tensors = {n: t for n, t in vars(self).items() if isinstance(t, Tensor)}
        tensors |= {PROBE if k == HIDDEN else f"{PROBE}/{k}": t for k, t in self.probe.items()}
        for site, statistics in self.sites.items():
            tensors |= {f"{site}.{name}": tensor for name, tensor in vars(statistics).items()}
        return tensors

    @classmethod
    def from_tensors(
        cls, tensors: dict[str, Tensor], device: torch.device | None = None
    ) -> "Statistics":
        tensors = {name: tensor.to(device) for name, tensor in tensors.items()}
        names = [each.name for each in fields(SiteStatistics)]
        sites = {
            site: SiteStatistics(*(tensors[f"{site}.{name}"] for name in names))
            for site in sorted({key.split(".")[0] for key in tensors if "." in key})
        }
        probe = {HIDDEN: tensors[PROBE]} | within(tensors, PROBE) if PROBE in tensors else {}
        return cls(sites, tensors.get("k_absmax"), tensors.get("v_absmax"), probe)


@dataclass(frozen=True)
class Positions:
    """A batch's padding and sampled tokens, on the device, so that observing never waits."""

    padding: Tensor | None  # [sequences, positions] bool
    sampled: Tensor  # as `Batch.sampled`
    skipped: Tensor  # where first tokens and padding are in the flat batch
    length: int

    @classmethod
    def of(cls, batch: Batch, device: torch.device) -> "Positions":
        length = batch.tokens.shape[1]
        padding = torch.arange(length) >= torch.tensor(batch.lengths)[:, None]
        skipped = (padding | (torch.arange(length) == 0)).flatten().nonzero()[:, 0]
        return cls(
            padding.to(device, non_blocking=True) if batch.padded else None,
            torch.tensor(batch.sampled).to(device, non_blocking=True),
            skipped.to(device, non_blocking=True),
            length,
        )


class SiteObserver:
    """Accumulates one site's statistics over all of `batches`."""

    def __init__(self, batches: list[Batch], channels: int, like: Tensor) -> None:
        sequences = sum(len(batch.lengths) for batch in batches)
        self._later_tokens = sum(int(batch.lengths.sum()) for batch in batches) - sequences
        self._first_slots = min(sequences, SAMPLED_FIRST_TOKENS)
        self._rows = like.new_zeros(sum(batch.sampled.shape[1] for batch in batches), channels)
        self._absmax = like.new_zeros(channels, dtype=torch.float32)
        self._first_absmax = torch.zeros_like(self._absmax)
        self._square_sum = torch.zeros_like(self._absmax, dtype=torch.float64)

    def observe(self, inputs: Tensor, positions: Positions) -> None:
        """`inputs` is [sequences, positions, channels]."""
        slots, sequences, places = positions.sampled
        self._rows[slots] = inputs[sequences, places].to(self._rows.dtype)
        self._first_absmax = torch.maximum(self._first_absmax, absmax(inputs[:, 0], 0))
        # One float32 copy serves both reductions. Reducing each sequence first lets threads
        # read memory in order.
        magnitudes = inputs.flatten(0, 1).abs().float().index_fill_(0, positions.skipped, 0)
        magnitudes = magnitudes.unflatten(0, inputs.shape[:2])
        self._absmax = torch.maximum(self._absmax, magnitudes.amax(1).amax(0))
        self._square_sum += magnitudes.square_().sum(1).sum(0)

    def result(self) -> SiteStatistics:
        return SiteStatistics(
            absmax=self._absmax,
            mean_square=(self._square_sum / max(self._later_tokens, 1)).float(),
            rows=self._rows[self._first_slots :].clone(),
            first_absmax=self._first_absmax,
            first_rows=self._rows[: self._first_slots].clone(),
            tokens=torch.tensor(self._later_tokens),
        )


class ExpertObserver:
    """The same for a site inside an expert, which sees only the tokens that are routed to it."""

    def __init__(self, batches: list[Batch], channels: int, like: Tensor) -> None:
        self._first_slots = min(sum(len(batch.lengths) for batch in batches), SAMPLED_FIRST_TOKENS)
        self._rows = like.new_zeros(sum(batch.sampled.shape[1] for batch in batches), channels)
        self._filled = like.new_zeros(len(self._rows), dtype=torch.bool)
        self._peaks = like.new_zeros(2, channels, dtype=torch.float32)  # later tokens, first ones
        self._square_sum = like.new_zeros(channels, dtype=torch.float64)
        self._tokens = like.new_zeros((), dtype=torch.int64)

    def observe(self, inputs: Tensor, tokens: Tensor, positions: Positions) -> None:
        """`inputs` is [n, channels]; `tokens`, ascending, are their places in the flat batch."""
        slots, sequences, places = positions.sampled
        wanted = sequences * positions.length + places
        rows = torch.searchsorted(tokens, wanted).clamp_(max=len(tokens) - 1)
        self._rows[slots], self._filled[slots] = inputs[rows], tokens[rows] == wanted
        first = tokens % positions.length == 0
        later = (
            ~first if positions.padding is None else ~(first | positions.padding.view(-1)[tokens])
        )
        magnitudes = inputs.abs().float()
        seen = torch.stack([magnitudes.where(kind[:, None], 0).amax(0) for kind in (later, first)])
        self._peaks = torch.maximum(self._peaks, seen)
        self._square_sum += magnitudes.square_().where(later[:, None], 0).sum(0)
        self._tokens += later.sum()

    def result(self) -> SiteStatistics:
        first, later = slice(self._first_slots), slice(self._first_slots, None)
        return SiteStatistics(
            absmax=self._peaks[0],
            mean_square=(self._square_sum / self._tokens.clamp(min=1)).float(),
            rows=self._rows[later][self._filled[later]],
            first_absmax=self._peaks[1],
            first_rows=self._rows[first][self._filled[first]],
            tokens=self._tokens,
        )


def cache_absmax(states: Tensor, positions: Positions) -> Tensor:
    """Keys or values [sequences, heads, positions, head size] -> [heads, head size]."""
    if positions.padding is not None:
        states = states.masked_fill(positions.padding[:, None, :, None], 0)
    return absmax(states, 2).amax(0)
