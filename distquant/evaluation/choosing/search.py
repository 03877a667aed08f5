"""Deciding which candidates are worth scoring in full, and in what order.

Screening gives each recipe a KL cheaply, with rounding to nearest and a short text. The candidate's
true KL is lower by some factor, its *gain*. A candidate is dropped only if even the greatest
plausible gain would not save it. Nothing is dropped for good: if a scored candidate shows a greater
gain than was assumed, those that this would save are taken up again.
"""

from dataclasses import dataclass
from math import inf

from distquant.store.decision import Candidate

# `best` about halves the KL of `nearest`, and gains more on a text like the calibration's.
# The greatest gain also allows for a short text's noise.
_USUAL_GAIN = 2.0
_GREATEST_GAIN = 5.0
_MARGIN_OVER_SEEN_GAINS = 1.25


@dataclass
class Search:
    """The candidates and the limits. Each method goes by what the candidates hold at the time."""

    candidates: list[Candidate]
    max_size: int | None
    max_kl: float | None
    rounds_to_nearest: bool = False  # Then only the text's length tells screening from scoring.

    def contenders(self) -> list[Candidate]:
        """Return the candidates that can be served and are small enough, smallest first."""
        max_size = inf if self.max_size is None else self.max_size
        small = [each for each in self._possible() if each.size_bytes <= max_size]
        return sorted(small, key=lambda candidate: candidate.size_bytes)

    def to_screen(self) -> list[Candidate]:
        """Return the contenders to screen. A mix of two recipes is judged by those two."""
        contenders = self.contenders()
        if len(contenders) == 1:
            return []
        return [candidate for candidate in contenders if not candidate.between]

    def next_round(self) -> list[Candidate]:
        """Return the candidates to score next, which share their passes, or none at the end."""
        if self.max_kl is None:
            return self._round_for_accuracy()
        candidates = self._round_for_size(self.max_kl)
        if candidates or self.winner():
            return candidates
        return self._round_for_accuracy()  # This finds the nearest.

    def winner(self) -> Candidate | None:
        """Return the best scored candidate that is within the limits."""
        if self.max_kl is None:
            leader = self._most_accurate()
            return None if leader is None or leader.failure else leader
        within_kl = [each for each in self._scored() if _kl(each) <= self.max_kl]
        return next((candidate for candidate in within_kl if not candidate.failure), None)

    def nearest(self) -> Candidate | None:
        """Return the most accurate candidate within the size, or else the smallest of all."""
        smallest = min(self._possible(), key=lambda candidate: candidate.size_bytes, default=None)
        return self._most_accurate() or smallest

    def outcome(self, candidate: Candidate) -> str:
        """Say why a candidate was taken or left, once the search has ended."""
        winner = self.winner()
        if candidate.refusal:
            return candidate.refusal
        if candidate not in self.contenders():
            return "over --max-size"
        if candidate is winner:
            return "chosen"
        if candidate.kl is not None:
            if candidate.kl > (self.max_kl or inf):
                return "over --max-kl"
            lesser = "not the most accurate" if self.max_kl is None else "larger than the choice"
            return candidate.failure or lesser

        if self.max_kl is not None and winner and candidate.size_bytes >= winner.size_bytes:
            return "dropped: larger than the choice"
        bar = "the best one's" if self.max_kl is None else "--max-kl"
        if candidate.between:
            return f"dropped: no better than {candidate.between[1]}, whose KL is over {bar}"
        return f"dropped: even 1/{self._greatest_gain():.2g} of its screened KL is over {bar}"

    def _round_for_size(self, max_kl: float) -> list[Candidate]:
        """Return the hopeful candidates, from the smallest to the first that is likely to pass."""
        winner = self.winner()
        hopeful = self._hopeful(max_kl)
        if winner:
            hopeful = [each for each in hopeful if each.size_bytes < winner.size_bytes]

        candidates = []
        for candidate in hopeful:
            # A mix can wait for its wider recipe, whose likely failure would rule it out for free.
            wide = self._named(candidate.between[1]) if candidate.between else None
            if wide is not None and wide in hopeful and (self._likely_kl(wide) or 0) > max_kl:
                continue
            candidates.append(candidate)
            likely_kl = self._likely_kl(candidate)
            if likely_kl is not None and likely_kl <= max_kl:
                break
        return candidates

    def _round_for_accuracy(self) -> list[Candidate]:
        """Return the likeliest to be most accurate, and after that all that might beat the best."""
        leader = self._most_accurate()
        if leader is not None:
            return self._hopeful(_kl(leader))

        unscored = self._hopeful(inf)
        unknown = [each for each in unscored if self._likely_kl(each) is None]
        known = [each for each in unscored if each not in unknown]
        known.sort(key=lambda candidate: self._likely_kl(candidate) or 0)
        return known[:1] + unknown

    def _hopeful(self, bar: float) -> list[Candidate]:
        """Return the unscored contenders whose KL might be at most `bar`, smallest first."""
        unscored = [candidate for candidate in self.contenders() if candidate.kl is None]
        return [candidate for candidate in unscored if self._lowest_kl(candidate) <= bar]

    def _lowest_kl(self, candidate: Candidate) -> float:
        """Return the lowest KL that a candidate can plausibly have."""
        if candidate.kl is not None:
            return candidate.kl
        if candidate.between:  # A mix loses more than its wider recipe does alone.
            return self._lowest_kl(self._named(candidate.between[1]))
        return (candidate.screened_kl or 0.0) / self._greatest_gain()

    def _likely_kl(self, candidate: Candidate) -> float | None:
        """Guess a candidate's KL, if anything is known. This orders the work, and drops nothing."""
        if candidate.kl is not None:
            return max(candidate.kl, 0.0)
        if candidate.screened_kl is not None:
            gain = 1.0 if self.rounds_to_nearest else _USUAL_GAIN
            return max(candidate.screened_kl, 0.0) / gain
        if not candidate.between:
            return None

        # KL falls by about the same factor for each added byte.
        narrow, wide = (self._named(name) for name in candidate.between)
        narrow_kl = self._likely_kl(narrow)
        wide_kl = self._likely_kl(wide)
        gap = wide.size_bytes - narrow.size_bytes
        if not narrow_kl or not wide_kl or gap <= 0:
            return None
        share = (candidate.size_bytes - narrow.size_bytes) / gap
        return float(narrow_kl ** (1 - share) * wide_kl**share)

    def _greatest_gain(self) -> float:
        """Return the factor by which a true KL may lie below the screened one, at most."""
        gains = [_GREATEST_GAIN / _USUAL_GAIN if self.rounds_to_nearest else _GREATEST_GAIN]
        for candidate in self.candidates:
            if candidate.screened_kl and candidate.kl:
                gains.append(_MARGIN_OVER_SEEN_GAINS * candidate.screened_kl / candidate.kl)
        return max(gains)

    def _most_accurate(self) -> Candidate | None:
        return min(self._scored(), key=_kl, default=None)

    def _scored(self) -> list[Candidate]:
        return [candidate for candidate in self.contenders() if candidate.kl is not None]

    def _possible(self) -> list[Candidate]:
        return [candidate for candidate in self.candidates if not candidate.refusal]

    def _named(self, name: str) -> Candidate:
        return next(candidate for candidate in self.candidates if candidate.name == name)


def _kl(scored: Candidate) -> float:
    assert scored.kl is not None
    return scored.kl
