"""Micro-batches. They depend on the data and the config alone, never on the workers."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil

import numpy as np
import torch

BATCH_TOKENS = 2048
_MOST_BATCH_TOKENS = 16384
_EXPERT_ROWS = 512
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
    """The size of a calibration in tokens. All fields are zero if the job needs none."""

    tokens: int = 0
    batch_tokens: int = 0
    length: int = 0  # of the longest sample

    @classmethod
    def of(cls, batches: Sequence[Batch]) -> "TokenCounts":
        """Count the tokens in these micro-batches, padding included."""
        if not batches:
            return cls()
        sizes = [batch.tokens.size for batch in batches]
        return cls(sum(sizes), max(sizes), max(batch.tokens.shape[1] for batch in batches))

    @classmethod
    def at_most(
        cls, samples: int, length: int, batch_size: int | None, share: float
    ) -> "TokenCounts":
        """Return the counts if every sample had the full `length`, for use before text is read.

        `share` is the part of the tokens that one expert gets, and is 1 for a dense model.
        """
        rows = min(samples, batch_size or max(1, usual_batch_tokens(share) // length))
        return cls(samples * length, rows * length, length)

    @property
    def batches(self) -> int:
        return ceil(self.tokens / self.batch_tokens) if self.batch_tokens else 0


def usual_batch_tokens(expert_share: float) -> int:
    """Return the default size of a micro-batch, given the share of tokens that one expert gets.

    An expert that gets few rows takes longer to fetch than to run, so sparser models get more.
    """
    return min(max(BATCH_TOKENS, round(_EXPERT_ROWS / expert_share)), _MOST_BATCH_TOKENS)


def make_batches(
    rows: list[list[int]], batch_size: int | None = None, batch_tokens: int = BATCH_TOKENS
) -> list[Batch]:
    """Cut token rows into micro-batches of `batch_size` rows, or else of about `batch_tokens`.

    The longest rows go first, so that little is padding and running out of memory happens at once.
    """
    order = sorted(range(len(rows)), key=lambda number: -len(rows[number]))
    sampled = _sample_positions([len(row) for row in rows])
    batches = []
    start = 0
    while start < len(order):
        longest = len(rows[order[start]])
        count = batch_size or max(1, batch_tokens // longest)
        members = order[start : start + count]
        start += count

        padded_rows = []
        kept = []
        for sequence, number in enumerate(members):
            row = rows[number]
            # Repeating a real token keeps the padding's activations in the usual range.
            padded_rows.append(row + [row[-1]] * (longest - len(row)))
            kept += [(slot, sequence, position) for slot, position in sampled.get(number, [])]
        batch = Batch(
            tokens=np.array(padded_rows, np.int64),
            lengths=np.array([len(rows[number]) for number in members], np.int64),
            sampled=np.array(kept, np.int64).reshape(-1, 3).T.copy(),
        )
        batches.append(batch)
    return batches


def digest(batches: Sequence[Batch]) -> str:
    """Return a hash of everything about the text that the statistics depend on."""
    hasher = hashlib.sha256()
    for batch in batches:
        for array in (np.array(batch.tokens.shape), batch.lengths, batch.tokens, batch.sampled):
            hasher.update(array.astype("<i8").tobytes())
    return hasher.hexdigest()


def _sample_positions(lengths: list[int]) -> dict[int, list[tuple[int, int]]]:
    """Choose the tokens whose activations are kept, by their position in the data alone.

    Return, for each row that has any, their slots in the sample and their positions in the row.
    """
    picks = [(row, 0) for row in range(min(len(lengths), SAMPLED_FIRST_TOKENS))]

    # All later tokens are cut into equal parts, and one is drawn from each. RandomState is used
    # because its stream never changes between releases of numpy.
    row_ends = np.cumsum([length - 1 for length in lengths])
    later_tokens = int(row_ends[-1])
    count = min(later_tokens, SAMPLED_ROWS)
    edges = np.arange(count + 1) * later_tokens // max(count, 1)
    for token in np.random.RandomState(0).randint(edges[:-1], edges[1:]):
        row = int(np.searchsorted(row_ends, token, side="right"))
        picks.append((row, int(token - row_ends[row]) + lengths[row]))

    sampled: dict[int, list[tuple[int, int]]] = {}
    for slot, (row, position) in enumerate(picks):
        sampled.setdefault(row, []).append((slot, position))
    return sampled
