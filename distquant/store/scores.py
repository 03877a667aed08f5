"""The one record of a score. What `eval` prints and returns, a card's rows and a sweep's tables
are all views of it."""

from dataclasses import dataclass, field
from typing import Any

from distquant.quant.diagnosis import SiteDiagnosis
from distquant.quant.figures import Figures, WindowScore


@dataclass(frozen=True)
class ScoredText:
    """What a card says of a text."""

    tokens: str  # a digest of the windows, however they were batched
    settings: dict[str, Any]  # its data options
    windows: int
    seq_len: int


@dataclass(frozen=True)
class Overlap:
    """How much of a test text the model was calibrated on, which makes its score flatter it."""

    shared_rows: int  # of the calibration text
    rows: int
    shared_windows: int  # of the test text, that hold some of those rows
    windows: int

    def describe(self) -> str:
        return (
            f"{self.shared_windows} of its {self.windows} windows hold calibration text "
            f"({self.shared_rows} of {self.rows} rows)"
        )


@dataclass(frozen=True, kw_only=True)
class Score:
    """How far one quantized model is from one float model, on one text."""

    # What was scored. A plan that was never written has no files, and its trial's name stands in.
    files: str | None = None  # a digest of an export's files
    export: str | None = None  # the name of that export's folder
    # The text.
    text: str | None = None  # a digest of its micro-batches
    test: str | None = None  # its name
    scored_text: ScoredText | None = None
    overlap: Overlap | None = None
    # The float model.
    weights: str | None = None
    fingerprint: str | None = None  # it covers the config too
    # The outcome: figures or an error, unless it is yet to be scored.
    figures: Figures | None = None
    decode: Figures | None = None  # with one input scale a call, `figures` are for prefill
    error: str | None = None
    windows: list[WindowScore] = field(default_factory=list)
    blocks: list[dict[str, SiteDiagnosis]] = field(default_factory=list)
    # After each block: a token's squared distance from its float state, over that one's length.
    drifts: list[float] = field(default_factory=list)
    max_kl: float | None = None  # the last gate that it was put through
    facts: dict[str, str] = field(default_factory=dict)  # for the report: see evaluation/facts.py
    scored_at: float = 0.0

    @property
    def worst_kl(self) -> float:
        """The KL of prefill or of decoding, whichever is greater. A gate goes by this."""
        kls = [figures.kl for figures in (self.figures, self.decode) if figures]
        return max(kls, default=float("inf"))

    def fails(self, max_kl: float | None) -> bool:
        return max_kl is not None and self.worst_kl > max_kl


def parse_score(content: dict[str, Any]) -> dict[str, Any]:
    """Turn the records among a stored score's fields back into their classes."""
    kinds: dict[str, Any] = {
        "figures": Figures,
        "decode": Figures,
        "scored_text": ScoredText,
        "overlap": Overlap,
    }
    parsed = {name: kind(**content[name]) for name, kind in kinds.items() if content.get(name)}
    parsed["windows"] = [WindowScore(**window) for window in content.get("windows", ())]
    parsed["blocks"] = [
        {site: SiteDiagnosis(**found) for site, found in block.items()}
        for block in content["blocks"]
    ]
    return content | parsed
