"""Gathering a site's statistics as the micro-batches pass, without waiting for the device."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from distquant.model.experts import Routed
from distquant.quant import fused
from distquant.quant.batches import SAMPLED_FIRST_TOKENS, Batch
from distquant.quant.rounding import absmax
from distquant.quant.statistics import FEW_TOKENS, SiteStatistics

# The tokens that are routed to an expert excite it more than the tokens that stand in for them.
_STAND_IN_MARGIN = 2.0


@dataclass(frozen=True)
class Positions:
    """Where a micro-batch's padding, first tokens and sampled tokens are.

    The tensors are on the device already, so that observing never waits for it.
    """

    padding: Tensor | None  # [sequences, positions] bool
    sampled: Tensor  # [3, n], as in `Batch.sampled`
    skipped: Tensor  # the indices of first tokens and padding in the flattened micro-batch
    kinds: Tensor  # [tokens, 2] bool: whether each is a later token, and whether a first one
    length: int

    @classmethod
    def of(cls, batch: Batch, device: torch.device) -> "Positions":
        """Work out a micro-batch's positions on the host, and start copying them to `device`."""
        length = batch.tokens.shape[1]
        is_padding = torch.arange(length) >= torch.tensor(batch.lengths)[:, None]
        is_first = (torch.arange(length) == 0).expand_as(is_padding)
        is_later = ~(is_padding | is_first)
        kinds = torch.stack([is_later, is_first], -1).flatten(0, 1)
        return cls(
            padding=is_padding.to(device, non_blocking=True) if batch.padded else None,
            sampled=torch.tensor(batch.sampled).to(device, non_blocking=True),
            skipped=(~is_later).flatten().nonzero()[:, 0].to(device, non_blocking=True),
            kinds=kinds.to(device, non_blocking=True),
            length=length,
        )


class SiteObserver:
    """Accumulates one site's statistics over all of `batches`, on the device of `like`."""

    def __init__(self, batches: list[Batch], channels: int, like: Tensor) -> None:
        sequences = sum(len(batch.lengths) for batch in batches)
        self._later_tokens = sum(int(batch.lengths.sum()) for batch in batches) - sequences
        self._first_slots = min(sequences, SAMPLED_FIRST_TOKENS)
        self._rows = like.new_zeros(sum(batch.sampled.shape[1] for batch in batches), channels)
        self._absmax = like.new_zeros(channels, dtype=torch.float32)
        self._first_absmax = torch.zeros_like(self._absmax)
        self._square_sum = torch.zeros_like(self._absmax, dtype=torch.float64)

    def observe(self, inputs: Tensor, positions: Positions) -> None:
        """Add one micro-batch's `inputs`, which are [sequences, positions, channels]."""
        slots, sequences, places = positions.sampled
        self._rows[slots] = inputs[sequences, places].to(self._rows.dtype)

        if fused.enabled_on(inputs.device):
            from distquant.quant.fused.statistics import add_statistics

            totals = (self._absmax, self._first_absmax, self._square_sum)
            add_statistics(inputs.flatten(0, 1)[None], positions.kinds[None], None, *totals)
            return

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
            tokens=self._absmax.new_full((), self._later_tokens, dtype=torch.int64),
        )


class ExpertObserver:
    """Accumulates the statistics of the site inside a block's experts, separately for each expert.

    An expert sees only the tokens that are routed to it, so it fills only some of its sample's
    slots.
    """

    def __init__(self, batches: list[Batch], experts: int, channels: int, like: Tensor) -> None:
        sequences = sum(len(batch.lengths) for batch in batches)
        slots = sum(batch.sampled.shape[1] for batch in batches)
        self._first_slots = min(sequences, SAMPLED_FIRST_TOKENS)
        self._rows = like.new_zeros(experts, slots, channels)
        self._filled = like.new_zeros(experts, slots, dtype=torch.bool)
        self._absmax = like.new_zeros(experts, channels, dtype=torch.float32)
        self._first_absmax = torch.zeros_like(self._absmax)
        self._square_sum = torch.zeros_like(self._absmax, dtype=torch.float64)
        self._tokens = like.new_zeros(experts, dtype=torch.int64)

    def observe(self, inputs: Tensor, routed: Routed, positions: Positions) -> None:
        """Add the `inputs` of the experts in `routed`, which are [experts, rows, channels]."""
        self._keep_sampled_rows(inputs, routed, positions)
        experts = routed.stack_index
        kinds = positions.kinds[routed.tokens] & routed.real[..., None]
        is_later, is_first = kinds.split(1, -1)
        self._tokens[experts] += is_later.sum((1, 2))

        if fused.enabled_on(inputs.device):
            from distquant.quant.fused.statistics import add_statistics

            totals = (self._absmax, self._first_absmax, self._square_sum)
            add_statistics(inputs, kinds, routed.experts, *totals)
            return

        magnitudes = inputs.abs().float()
        first_peaks = (magnitudes * is_first).amax(1)
        self._first_absmax[experts] = self._first_absmax[experts].maximum(first_peaks)
        magnitudes.mul_(is_later)
        self._absmax[experts] = self._absmax[experts].maximum(magnitudes.amax(1))
        self._square_sum[experts] += magnitudes.square_().sum(1)

    def _keep_sampled_rows(self, inputs: Tensor, routed: Routed, positions: Positions) -> None:
        """Look up each sampled token among each expert's tokens, and keep the rows that match."""
        slots, sequences, places = positions.sampled
        tokens = routed.tokens
        sampled_tokens = (sequences * positions.length + places).repeat(len(tokens), 1)
        rows = torch.searchsorted(tokens, sampled_tokens).clamp_(max=tokens.shape[1] - 1)
        self._rows[routed.experts[:, None], slots] = inputs.take_along_dim(rows[..., None], 1)
        self._filled[routed.experts[:, None], slots] = tokens.gather(1, rows) == sampled_tokens

    def starved(self) -> Tensor:
        """Return the numbers of the experts that saw too few tokens to show their range."""
        return (self._tokens < FEW_TOKENS).nonzero()[:, 0]

    def result(self, starved: Tensor, stand_ins: Tensor) -> SiteStatistics:
        """Return the statistics, with those of the `starved` experts filled out by `stand_ins`.

        `stand_ins` are [starved experts, tokens, channels]: what those experts compute for tokens
        that were routed elsewhere.
        """
        first_rows, first_counts = self._filled_rows(slice(self._first_slots))
        rows, later_counts = self._filled_rows(slice(self._first_slots, None))
        mean_square = (self._square_sum / self._tokens.clamp(min=1)[:, None]).float()

        if len(starved):
            added = stand_ins.shape[1]
            needed = int(later_counts[starved].max()) + added
            rows = pad(rows, (0, 0, 0, max(0, needed - rows.shape[1])))
            places = later_counts[starved, None] + torch.arange(added, device=rows.device)
            rows[starved[:, None], places] = stand_ins
            later_counts[starved] += added

            norms = torch.linalg.vector_norm(rows[starved], dim=1, dtype=torch.float32)
            mean_square[starved] = norms.square_() / later_counts[starved, None]
            peaks = _STAND_IN_MARGIN * absmax(stand_ins, 1)
            self._absmax[starved] = self._absmax[starved].maximum(peaks)

        return SiteStatistics(
            absmax=self._absmax,
            mean_square=mean_square,
            rows=rows,
            first_absmax=self._first_absmax,
            first_rows=first_rows,
            tokens=self._tokens,
            counts=torch.stack([later_counts, first_counts], 1),
        )

    def _filled_rows(self, slots: slice) -> tuple[Tensor, Tensor]:
        """Return each expert's filled rows among `slots`, followed by zeros, and their number."""
        filled, order = self._filled[:, slots].byte().sort(dim=1, descending=True, stable=True)
        longest = int(filled.any(0).sum())
        counts = filled.sum(1)
        experts = torch.arange(len(order), device=order.device)[:, None]
        rows = self._rows[:, slots][experts, order[:, :longest]]
        return rows.masked_fill_(filled[:, :longest, None] == 0, 0), counts


def cache_absmax(states: Tensor, positions: Positions) -> Tensor:
    """Return the largest magnitude in each channel of some keys or values, ignoring padding.

    `states` are [sequences, heads, positions, head size], and the result is [heads, head size].
    """
    if positions.padding is not None:
        states = states.masked_fill(positions.padding[:, None, :, None], 0)
    return absmax(states, 2).amax(0)
