"""Micro-batches for scoring, which say where predictions count and which tokens are asked about.

A window of text asks about each next token. A task's requests ask about their continuations. Those
with the same context can share one row, as *branches* that follow it and don't see each other.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from distquant.quant.batches import BATCH_TOKENS, Batch, make_batches

# A row's branches may together be as long as its context, or this long. Attention's cost grows
# with the square of a row, so more would cost more than a second copy of the context.
_BRANCH_TOKENS = 128


@dataclass(frozen=True)
class ScoredBatch(Batch):
    """A micro-batch, with the places at which the models' predictions are compared."""

    places: np.ndarray  # These ascending indices into the flattened tokens are scored.
    asked_at: np.ndarray  # For each question, this is an index into `places`. They ascend.
    asked_tokens: np.ndarray  # A question is how likely this token is to come next.
    # [sequences, positions]: 0 for a context's tokens, and 1, 2 and so on for each branch's.
    branches: np.ndarray | None = None


@dataclass(frozen=True)
class Request:
    """A continuation whose log-likelihood is wanted, after a context of one token or more."""

    context: tuple[int, ...]
    continuation: tuple[int, ...]


@dataclass
class _Row:
    """One sequence for the model, and the questions on it, as (position, token, request)."""

    tokens: list[int]
    branches: list[int]
    questions: list[tuple[int, int, int]] = field(default_factory=list)


def window_batches(
    windows: list[list[int]], replies: list[list[int]] | None, batch_size: int | None
) -> list[ScoredBatch]:
    """Batch a text's windows. With `replies`, only the tokens that it marks are asked about."""
    batches = []
    start = 0
    for batch in make_batches(windows, batch_size):
        is_asked = np.ones(batch.tokens.shape, bool)
        if replies is not None:
            is_asked = np.roll(np.array(replies[start : start + len(is_asked)], bool), -1, axis=1)
        start += len(is_asked)

        # The last token has no next one. In plain text it still counts for KL and agreement.
        is_asked[:, -1] = False
        places = np.arange(is_asked.size) if replies is None else np.flatnonzero(is_asked)
        asked_places = np.flatnonzero(is_asked)
        questions = {
            "asked_at": np.searchsorted(places, asked_places),
            "asked_tokens": batch.tokens.ravel()[asked_places + 1],
        }
        batches.append(ScoredBatch(**vars(batch), places=places, **questions))
    return batches


def request_batches(
    requests: Sequence[Request], max_length: int, branch_reach: int, batch_size: int | None
) -> tuple[list[ScoredBatch], np.ndarray]:
    """Batch requests, and return the number of the request behind each question, in order.

    The model takes `max_length` tokens, and a longer request loses the start of its context.
    Requests of up to `branch_reach` tokens may be branches.
    """
    rows = _rows(requests, max_length, branch_reach)
    batches = []
    owners = []
    for has_branches in (True, False):
        alike = [row for row in rows if any(row.branches) == has_branches]
        alike.sort(key=lambda row: -len(row.tokens))  # This is the order of `make_batches`.
        token_rows = [row.tokens for row in alike]
        remaining = iter(alike)
        for batch in make_batches(token_rows, batch_size, BATCH_TOKENS) if alike else ():
            members = [next(remaining) for _ in batch.tokens]
            scored, batch_owners = _with_questions(batch, members, has_branches)
            batches.append(scored)
            owners.append(batch_owners)
    return batches, np.concatenate(owners)


def _rows(requests: Sequence[Request], max_length: int, branch_reach: int) -> list[_Row]:
    """Lay the requests out in rows, so that each context is run as few times as it can be."""
    rows = []
    open_rows: dict[tuple[int, ...], _Row] = {}  # The key is the tokens that come before branches.
    for number, request in enumerate(requests):
        whole = (request.context + request.continuation)[-(max_length + 1) :]
        inputs = whole[:-1]
        context_length = len(whole) - len(request.continuation)
        trunk = inputs[:context_length] if len(inputs) <= branch_reach else inputs
        branch = inputs[len(trunk) :]

        row = open_rows.get(trunk)
        longest_row = min(len(trunk) + max(len(trunk), _BRANCH_TOKENS), max_length)
        if row is None or (branch and len(row.tokens) + len(branch) > longest_row):
            row = _Row(list(trunk), [0] * len(trunk))
            open_rows[trunk] = row
            rows.append(row)

        positions = [*range(len(trunk)), *range(len(row.tokens), len(row.tokens) + len(branch))]
        row.tokens += branch
        row.branches += [row.branches[-1] + 1] * len(branch)
        for position, token in zip(
            positions[context_length - 1 :], request.continuation, strict=True
        ):
            row.questions.append((position, token, number))

    for row in rows:
        if row.branches[-1] == 1:  # A single branch is a plain sequence, which needs no mask.
            row.branches = [0] * len(row.tokens)
    return rows


def _with_questions(
    batch: Batch, rows: list[_Row], has_branches: bool
) -> tuple[ScoredBatch, np.ndarray]:
    """Return a micro-batch with its rows' questions, and the request behind each question."""
    width = batch.tokens.shape[1]
    questions = []
    for sequence, row in enumerate(rows):
        questions += [(sequence * width + at, token, owner) for at, token, owner in row.questions]
    asked_places, asked_tokens, owners = np.array(sorted(questions), np.int64).T
    places, asked_at = np.unique(asked_places, return_inverse=True)

    branches = None
    if has_branches:
        # Padding is one more branch, so that its positions stay within the model's.
        padded = [row.branches + [row.branches[-1] + 1] * (width - len(row.tokens)) for row in rows]
        branches = np.array(padded, np.int64)
    scored = ScoredBatch(
        **vars(batch),
        places=places,
        asked_at=asked_at,
        asked_tokens=asked_tokens.copy(),
        branches=branches,
    )
    return scored, owners
