"""The record of a score. `eval`'s output, a card's rows and a sweep's tables are views of it."""

from dataclasses import dataclass, field
from typing import Any

from distquant.quant.diagnosis import SiteDiagnosis
from distquant.quant.figures import Figures, WindowScore


@dataclass(frozen=True)
class ScoredText:
    """A summary of a test text, which is enough for a model card to describe it."""

    tokens: str  # This digest of the windows doesn't depend on how they were batched.
    settings: dict[str, Any]  # These are its data options.
    windows: int
    seq_len: int


@dataclass(frozen=True)
class Overlap:
    """How much of a test text the model was calibrated on. Any overlap flatters the score."""

    shared_rows: int  # This many of the calibration text's `rows` appear in the test text.
    rows: int
    shared_windows: int  # This many of the test text's `windows` hold one of those rows.
    windows: int

    def describe(self) -> str:
        return (
            f"{self.shared_windows} of its {self.windows} windows hold calibration text "
            f"({self.shared_rows} of {self.rows} rows)"
        )


@dataclass(frozen=True, kw_only=True)
class Score:
    """How far one quantized model is from one float model, on one text."""

    # These are a digest of the scored export's files, and the name of its folder. A plan that was
    # never written has neither.
    files: str | None = None
    export: str | None = None

    # These are a digest of the test text's micro-batches, its name in tables, and its details.
    text: str | None = None
    test: str | None = None
    scored_text: ScoredText | None = None
    overlap: Overlap | None = None

    # These identify the float model. The fingerprint samples its weights, and covers its config.
    weights: str | None = None
    fingerprint: str | None = None

    # A score has `figures` or an `error`, unless it is yet to be taken. If inputs have one scale
    # for each call, then `figures` are for prefill, and `decode` for generating token by token.
    figures: Figures | None = None
    decode: Figures | None = None
    error: str | None = None
    windows: list[WindowScore] = field(default_factory=list)
    blocks: list[dict[str, SiteDiagnosis]] = field(default_factory=list)
    # For each block, this is the squared distance of a token's output from the float model's,
    # divided by the float output's squared length, and averaged over tokens.
    drifts: list[float] = field(default_factory=list)

    max_kl: float | None = None  # This is the limit of the last gate that it was put through.
    facts: dict[str, str] = field(default_factory=dict)  # `evaluation/facts.py` gathers these.
    scored_at: float = 0.0

    @property
    def worst_kl(self) -> float:
        """The greater of the KLs of prefill and decoding, or infinity if scoring failed."""
        kls = [figures.kl for figures in (self.figures, self.decode) if figures]
        return max(kls, default=float("inf"))

    def fails(self, max_kl: float | None) -> bool:
        """Tell whether a gate with this limit rejects the score. None means no gate."""
        return max_kl is not None and self.worst_kl > max_kl


def parse_score(content: dict[str, Any]) -> dict[str, Any]:
    """Return a stored score's fields, with the nested records turned back into their classes."""
    record_classes: dict[str, Any] = {
        "figures": Figures,
        "decode": Figures,
        "scored_text": ScoredText,
        "overlap": Overlap,
    }
    parsed = dict(content)
    for name, record_class in record_classes.items():
        if content.get(name):
            parsed[name] = record_class(**content[name])

    parsed["windows"] = [WindowScore(**window) for window in content.get("windows", ())]
    parsed["blocks"] = []
    for block in content["blocks"]:
        parsed["blocks"].append({site: SiteDiagnosis(**values) for site, values in block.items()})
    return parsed
