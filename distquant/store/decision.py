"""The record of what `choose` tried and took, which a sweep's index keeps for its report."""

from dataclasses import dataclass, field
from typing import Any

from rich.filesize import decimal

from distquant.base.figures import figure


@dataclass(kw_only=True, eq=False)
class Candidate:
    """A recipe or a mix, and all that has been found out about it so far."""

    name: str
    settings: dict[str, Any]  # These options of `quantize` give it.
    servers: list[str] = field(default_factory=list)  # These run it on the GPU.
    size_bytes: int = 0  # It counts all the export's files.
    # A mix of two recipes names them here, the narrower one first.
    between: list[str] = field(default_factory=list)

    screened_kl: float | None = None  # This is for rounding to nearest, on the short text.
    kl: float | None = None  # This is the greatest of its KLs on the whole test texts.
    trial: str | None = None  # The sweep's trial of this name has those KLs.
    failure: str | None = None  # This says which limit of the gate its scores are beyond.
    refusal: str | None = None  # This says why it can't be exported or served, whatever its KL.
    outcome: str = ""  # This says why it was taken or left.


@dataclass(frozen=True, kw_only=True)
class Decision:
    """The limits that `choose` was given, its candidates, and which of them it took."""

    gpu: str | None
    target: str
    max_size: int | None
    max_kl: float | None  # If the texts have limits of their own, this is the greatest.
    candidates: list[Candidate]
    chosen: str | None = None  # This is a candidate's name.
    nearest: str | None = None  # If none was chosen, this one came nearest.

    def named(self, name: str | None) -> Candidate | None:
        """Return the candidate with this name, if there is one."""
        return next((candidate for candidate in self.candidates if candidate.name == name), None)

    def describe_limits(self) -> str:
        """Put the limits into words, as in `45.0 GB and a KL of 0.05`."""
        limits = []
        if self.max_size is not None:
            limits.append(decimal(self.max_size))
        if self.max_kl is not None:
            limits.append(f"a KL of {self.max_kl:g}")
        return " and ".join(limits)

    def describe(self) -> str:
        """Say what was chosen and why, or else what came nearest."""
        limits = self.describe_limits()
        chosen = self.named(self.chosen)
        if chosen is not None:
            merit = "most accurate" if self.max_kl is None else "smallest"
            return f"The {merit} candidate within {limits} is {_describe(chosen)}."
        nearest = self.named(self.nearest)
        if nearest is None:
            return f"No candidate is within {limits}."
        if nearest.failure and (self.max_kl is None or (nearest.kl or 0) <= self.max_kl):
            return (
                f"No candidate passes the gate. The nearest is {_describe(nearest)}: "
                f"{nearest.failure}."
            )
        return f"No candidate is within {limits}. The nearest is {_describe(nearest)}."


def _describe(candidate: Candidate) -> str:
    text = f"{candidate.name}, with {decimal(candidate.size_bytes)}"
    if candidate.kl is None:
        return text
    return f"{text} and a KL of {figure(candidate.kl)}"


def parse_decision(stored: dict[str, Any]) -> Decision:
    """Read a decision that `dataclasses.asdict` gave."""
    parsed = dict(stored)
    parsed["candidates"] = [Candidate(**candidate) for candidate in stored["candidates"]]
    return Decision(**parsed)
