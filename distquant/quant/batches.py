"""Micro-batches. They depend on the data and the config alone, never on the workers."""

import hashlib
from dataclasses import dataclass

import numpy as np
import torch

BATCH_TOKENS, _MOST_BATCH_TOKENS, _EXPERT_ROWS = 2048, 16384, 512
SAMPLED_ROWS = 256
SAMPLED_FIRST_TOKENS = 8


@dataclass(frozen=True)
class Batch:
    """Sequences padded on the right, where causal attention hides the padding with no mask."""

    tokens: np.ndarray  # [sequences, positions]
    lengths: np.ndarray  # [sequences]
    # [3, n]: for each token whose activations are kept, its slot in the sample, its sequence
    # here and its position. First tokens take the first slots.
    sampled: np.ndarray

    @property
    def padded(self) -> bool:
        return bool(self.lengths.min() < self.tokens.shape[1])

    def tokens_on(self, device: torch.device) -> torch.Tensor:
        return torch.tensor(self.tokens).to(device, non_blocking=True)


@dataclass(frozen=True)
class TokenCounts:
    """The size of a calibration. Zero where none is needed."""

    tokens: int = 0
    batch_tokens: int = 0
    length: int = 0  # of the longest sample

    @classmethod
    def of(cls, batches: list[Batch]) -> "TokenCounts":
        sizes = [batch.tokens.size for batch in batches]
        return cls(sum(sizes), max(sizes), batches[0].tokens.shape[1]) if batches else cls()

    @classmethod
    def at_most(
        cls, samples: int, length: int, batch_size: int | None, share: float
    ) -> "TokenCounts":
        rows = min(samples, batch_size or max(1, usual_batch_tokens(share) // length))
        return cls(samples * length, rows * length, length)

    @property
    def batches(self) -> int:
        return -(-self.tokens // self.batch_tokens) if self.batch_tokens else 0


def usual_batch_tokens(expert_share: float) -> int:
    """An expert that gets few rows of a micro-batch takes longer to fetch than to run."""
    return min(max(BATCH_TOKENS, round(_EXPERT_ROWS / expert_share)), _MOST_BATCH_TOKENS)


def make_batches(
    rows: list[list[int]], batch_size: int | None = None, batch_tokens: int = BATCH_TOKENS
) -> list[Batch]:
    """Longest first, so that little is padding, and running out of memory happens at once."""
    order = sorted(range(len(rows)), key=lambda row: -len(rows[row]))
    sampled = _sample_positions([len(row) for row in rows])
    batches, start = [], 0
    while start < len(order):
        longest = len(rows[order[start]])
        members = order[start : start + (batch_size or max(1, batch_tokens // longest))]
        start += len(members)
        # Repeating a real token keeps the padding's activations in the usual range.
        tokens = [rows[row] + rows[row][-1:] * (longest - len(rows[row])) for row in members]
        kept = [(slot, i, at) for i, row in enumerate(members) for slot, at in sampled.get(row, [])]
        batches.append(
            Batch(
                np.array(tokens, np.int64),
                np.array([len(rows[row]) for row in members], np.int64),
                np.array(kept, np.int64).reshape(-1, 3).T.copy(),
            )
        )
    return batches


def digest(batches: list[Batch]) -> str:
    """Everything about the data that the statistics depend on."""
    hasher = hashlib.sha256()
    for batch in batches:
        for array in (np.array(batch.tokens.shape), batch.lengths, batch.tokens, batch.sampled):
            hasher.update(array.astype("<i8").tobytes())
    return hasher.hexdigest()


def _sample_positions(lengths: list[int]) -> dict[int, list[tuple[int, int]]]:
    """Row -> (slot, position) of its sampled tokens, chosen by position in the data alone."""
    picks = [(row, 0) for row in range(min(len(lengths), SAMPLED_FIRST_TOKENS))]
    ends = np.cumsum([length - 1 for length in lengths])
    total = int(ends[-1])
    count = min(total, SAMPLED_ROWS)
    # One token from each of `count` equal stretches. RandomState's stream never changes.
    edges = np.arange(count + 1) * total // max(count, 1)
    for flat in np.random.RandomState(0).randint(edges[:-1], edges[1:]):
        row = int(np.searchsorted(ends, flat, side="right"))
        picks.append((row, int(flat - ends[row]) + lengths[row]))
    sampled: dict[int, list[tuple[int, int]]] = {}
    for slot, (row, position) in enumerate(picks):
        sampled.setdefault(row, []).append((slot, position))
    return sampled
