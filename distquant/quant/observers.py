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

_STAND_IN_MARGIN = 2.0  # tokens that are routed to an expert excite it more than others do


@dataclass(frozen=True)
class Positions:
    """A batch's padding and sampled tokens, on the device, so that observing never waits."""

    padding: Tensor | None  # [sequences, positions] bool
    sampled: Tensor  # as `Batch.sampled`
    skipped: Tensor  # where first tokens and padding are in the flat batch
    kinds: Tensor  # [tokens, 2] bool: whether each of the flat batch is a later token; a first one
    length: int

    @classmethod
    def of(cls, batch: Batch, device: torch.device) -> "Positions":
        length = batch.tokens.shape[1]
        padding = torch.arange(length) >= torch.tensor(batch.lengths)[:, None]
        first = (torch.arange(length) == 0).expand_as(padding)
        kinds = torch.stack([~(padding | first), first], -1).flatten(0, 1)
        return cls(
            padding.to(device, non_blocking=True) if batch.padded else None,
            torch.tensor(batch.sampled).to(device, non_blocking=True),
            (~kinds[:, 0]).nonzero()[:, 0].to(device, non_blocking=True),
            kinds.to(device, non_blocking=True),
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
        if fused.enabled_on(inputs.device):
            from distquant.quant.fused.statistics import add_statistics

            figures = (self._absmax, self._first_absmax, self._square_sum)
            add_statistics(inputs.flatten(0, 1)[None], positions.kinds[None], None, *figures)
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
    """The same for the site inside the experts, each of which sees only its own tokens."""

    def __init__(self, batches: list[Batch], experts: int, channels: int, like: Tensor) -> None:
        self._first_slots = min(sum(len(batch.lengths) for batch in batches), SAMPLED_FIRST_TOKENS)
        slots = sum(batch.sampled.shape[1] for batch in batches)
        self._rows = like.new_zeros(experts, slots, channels)
        self._filled = like.new_zeros(experts, slots, dtype=torch.bool)
        self._absmax = like.new_zeros(experts, channels, dtype=torch.float32)
        self._first_absmax = torch.zeros_like(self._absmax)
        self._square_sum = torch.zeros_like(self._absmax, dtype=torch.float64)
        self._tokens = like.new_zeros(experts, dtype=torch.int64)

    def observe(self, inputs: Tensor, routed: Routed, positions: Positions) -> None:
        """`inputs` is [experts, rows, channels]."""
        (slots, sequences, places), tokens, some = positions.sampled, routed.tokens, routed.some
        wanted = (sequences * positions.length + places).repeat(len(tokens), 1)
        rows = torch.searchsorted(tokens, wanted).clamp_(max=tokens.shape[1] - 1)
        self._rows[routed.experts[:, None], slots] = inputs.take_along_dim(rows[..., None], 1)
        self._filled[routed.experts[:, None], slots] = tokens.gather(1, rows) == wanted
        kinds = positions.kinds[tokens] & routed.real[..., None]
        later, first = kinds.split(1, -1)
        self._tokens[some] += later.sum((1, 2))
        if fused.enabled_on(inputs.device):
            from distquant.quant.fused.statistics import add_statistics

            figures = (self._absmax, self._first_absmax, self._square_sum)
            add_statistics(inputs, kinds, routed.experts, *figures)
            return
        magnitudes = inputs.abs().float()
        self._first_absmax[some] = self._first_absmax[some].maximum((magnitudes * first).amax(1))
        self._absmax[some] = self._absmax[some].maximum(magnitudes.mul_(later).amax(1))
        self._square_sum[some] += magnitudes.square_().sum(1)

    def starved(self) -> Tensor:
        """The experts that saw too few tokens to show their range."""
        return (self._tokens < FEW_TOKENS).nonzero()[:, 0]

    def result(self, starved: Tensor, stand_ins: Tensor) -> SiteStatistics:
        """`stand_ins` are what the `starved` experts make of tokens that went elsewhere."""
        first_rows, first = self._packed(slice(self._first_slots))
        rows, later = self._packed(slice(self._first_slots, None))
        mean_square = (self._square_sum / self._tokens.clamp(min=1)[:, None]).float()
        if len(starved):
            added, longest = stand_ins.shape[1], int(later[starved].max())
            rows = pad(rows, (0, 0, 0, max(0, longest + added - rows.shape[1])))
            places = later[starved, None] + torch.arange(added, device=rows.device)
            rows[starved[:, None], places] = stand_ins
            later[starved] += added
            norms = torch.linalg.vector_norm(rows[starved], dim=1, dtype=torch.float32)
            mean_square[starved] = norms.square_() / later[starved, None]
            peaks = _STAND_IN_MARGIN * absmax(stand_ins, 1)
            self._absmax[starved] = self._absmax[starved].maximum(peaks)
        counts = torch.stack([later, first], 1)
        return SiteStatistics(
            self._absmax, mean_square, rows, self._first_absmax, first_rows, self._tokens, counts
        )

    def _packed(self, slots: slice) -> tuple[Tensor, Tensor]:
        """Each expert's own rows, then zeros; and how many it has."""
        filled, order = self._filled[:, slots].byte().sort(dim=1, descending=True, stable=True)
        longest, counts = int(filled.any(0).sum()), filled.sum(1)
        experts = torch.arange(len(order), device=order.device)[:, None]
        rows = self._rows[:, slots][experts, order[:, :longest]]
        return rows.masked_fill_(filled[:, :longest, None] == 0, 0), counts


def cache_absmax(states: Tensor, positions: Positions) -> Tensor:
    """Keys or values [sequences, heads, positions, head size] -> [heads, head size]."""
    if positions.padding is not None:
        states = states.masked_fill(positions.padding[:, None, :, None], 0)
    return absmax(states, 2).amax(0)
