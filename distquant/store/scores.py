"""The record of a score. `eval`'s output, a card's rows and a sweep's tables are views of it."""

from dataclasses import dataclass, field
from math import inf
from typing import Any

from distquant.quant.diagnosis import SiteDiagnosis
from distquant.quant.figures import Figures, TaskScore, WindowScore


@dataclass(frozen=True)
class ScoredText:
    """A summary of a test text, which is enough for a model card to describe it."""

    tokens: str  # This digest of the windows doesn't depend on how they were batched.
    settings: dict[str, Any]  # These are its data options.
    windows: int
    seq_len: int
    replies_only: bool = False


@dataclass(frozen=True)
class Limits:
    """What a gate asks of a score. With no limit at all, it is false."""

    max_kl: float | None = None
    max_p99_kl: float | None = None
    min_recovery: float | None = None

    def __bool__(self) -> bool:
        return any(vars(self).values())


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
    kl_by_position: dict[str, float] = field(default_factory=dict)
    # A score on tasks has these. Its figures are then those of the answers' tokens.
    tasks: list[TaskScore] = field(default_factory=list)
    blocks: list[dict[str, SiteDiagnosis]] = field(default_factory=list)
    # For each block, this is the squared distance of a token's output from the float model's,
    # divided by the float output's squared length, and averaged over tokens.
    drifts: list[float] = field(default_factory=list)

    # These are the limits of the last gate that it was put through.
    max_kl: float | None = None
    max_p99_kl: float | None = None
    min_recovery: float | None = None
    facts: dict[str, str] = field(default_factory=dict)  # `evaluation/facts.py` gathers these.
    scored_at: float = 0.0

    @property
    def worst_kl(self) -> float:
        """The greater of the KLs of prefill and decoding, or infinity if scoring failed."""
        kls = [figures.kl for figures in (self.figures, self.decode) if figures]
        return max(kls, default=inf)

    @property
    def limits(self) -> Limits:
        return Limits(self.max_kl, self.max_p99_kl, self.min_recovery)

    def failures(self, limits: Limits) -> list[str]:
        """Say what the score has beyond each limit, as in `a KL of 0.1, over --max-kl 0.05`."""
        failures = []
        if limits.max_kl and self.worst_kl > limits.max_kl:
            failures.append(f"a KL of {self.worst_kl:.4g}, over --max-kl {limits.max_kl:g}")

        percentiles = [figures.kl_p99 for figures in (self.figures, self.decode) if figures]
        worst_p99 = max((value for value in percentiles if value is not None), default=inf)
        if limits.max_p99_kl and worst_p99 > limits.max_p99_kl:
            failures.append(
                f"a 99th percentile of KL of {worst_p99:.4g}, over --max-p99-kl "
                f"{limits.max_p99_kl:g}"
            )

        for task in self.tasks:
            if limits.min_recovery and task.accuracy < limits.min_recovery * task.float_accuracy:
                failures.append(
                    f"{task.recovery:.2%} of the float model's accuracy in {task.task}, under "
                    f"--min-recovery {limits.min_recovery:g}"
                )
        return failures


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
    parsed["tasks"] = [TaskScore(**task) for task in content.get("tasks", ())]
    parsed["blocks"] = []
    for block in content["blocks"]:
        parsed["blocks"].append({site: SiteDiagnosis(**values) for site, values in block.items()})
    return parsed
