"""What a run, a result, an export or a score was made from, and how two of those differ.

Every decision to reuse, refuse or redo stored work is a call of `differences`.
"""

from dataclasses import dataclass, field, replace
from typing import Any

from distquant.model.source import Source
from distquant.quant.plan import Plan
from distquant.store.run import CalibrationRecord, Run
from distquant.store.weights import current_weights_digest

# This is the `calibration` of work that is known to use none. None would leave it open.
NO_CALIBRATION = ""


@dataclass(frozen=True, kw_only=True)
class Provenance:
    """All that some stored bytes depend on. It holds no path, time or worker count.

    A field is None where it doesn't apply, is not known yet, or was never recorded.
    """

    model: str | None = None  # This is a fingerprint of the config and a sample of each tensor.
    weights: str | None = None  # This is a digest of all the model's values.
    # The digest was taken after the work was done, since the release that did it kept none.
    weights_assumed: bool = False
    dtype: str | None = None
    rotation: bool | None = None
    traced_layout: dict[str, Any] | None = None  # This is empty for a family that has a table.
    side_files: str | None = None  # This is a digest of the tokenizer, the templates and the like.
    calibration: str | None = None  # This is a digest of the micro-batches, or NO_CALIBRATION.
    # The data options only explain a difference, since the same tokens may come from another file.
    data_options: dict[str, Any] = field(default_factory=dict)
    plan: Plan | None = None
    target: str | None = None
    layout: dict[str, Any] | None = None  # These are the target's own options, such as `tp`.
    arithmetic: int | None = None  # This is the version of the rules that rounded the weights.

    @classmethod
    def of_source(cls, source: Source, run: Run | None = None) -> "Provenance":
        """Describe a model. With a `run`, also digest its weights, to compare with the run's."""
        weights = None
        if run is not None and _looks_like_model_of_run(run, source):
            weights = current_weights_digest(run, source)
        return cls(
            model=source.fingerprint,
            weights=weights,
            weights_assumed=bool(run and run.weights and run.weights.assumed),
            dtype=source.dtype_name,
            rotation=source.rotated,
            traced_layout=source.arch.to_json() or {},
        )

    @classmethod
    def of_run(cls, run: Run) -> "Provenance":
        """Describe the model that a run holds work on."""
        assert run.model is not None
        return cls(
            model=run.model.fingerprint,
            weights=run.weights.digest if run.weights else None,
            weights_assumed=bool(run.weights and run.weights.assumed),
            dtype=run.model.dtype,
            rotation=run.model.rotated,
            traced_layout=run.layout or {},
        )

    @classmethod
    def of_result(cls, run: Run, plan: Plan) -> "Provenance":
        """Describe what the run gives for this plan, whether or not it has stored the blocks.

        The arithmetic is left open, since finished work by earlier rules stays good.
        """
        calibration = run.calibration if plan.needs_statistics else None
        provenance = cls.of_run(run).with_calibration(calibration)
        return replace(provenance, plan=plan, traced_layout=None)

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> "Provenance":
        """Read an export's record. Earlier releases wrote fewer keys."""
        return cls(
            target=record["target"],
            plan=Plan.from_json(record["plan"]),
            layout=record["layout"],
            model=record["model"],
            dtype=record["dtype"],
            rotation=record.get("rotation", False),
            side_files=record.get("side_files"),
            calibration=record["calibration"] or NO_CALIBRATION,
            weights=record.get("weights"),
            arithmetic=record.get("arithmetic", 1),
        )

    def to_json(self) -> dict[str, Any]:
        """Return the part of an export's record that says what it was made from."""
        assert self.plan is not None
        record: dict[str, Any] = {
            "target": self.target,
            "plan": self.plan.to_json(),
            "layout": self.layout,
            "model": self.model,
            "dtype": self.dtype,
            "rotation": self.rotation,
            "side_files": self.side_files,
            "calibration": self.calibration or None,
        }
        if self.weights is not None:  # A conversion has no run, which is where these come from.
            record["weights"] = self.weights
            record["arithmetic"] = self.arithmetic
        return record

    def with_calibration(self, record: CalibrationRecord | None) -> "Provenance":
        """Return this provenance for work that used the calibration of `record`, or used none."""
        if record is None:
            return replace(self, calibration=NO_CALIBRATION, data_options={})
        return replace(self, calibration=record.digest, data_options=record.settings)


def differences(stored: Provenance, asked: Provenance) -> list[str]:
    """List, in words, each way in which `stored` work differs from the work that is `asked` for.

    A field that `asked` leaves as None may be anything. A field that it states must be on record.
    Each phrase is a noun phrase, such as "another dtype (float16, not bfloat16)".
    """
    phrases = _model_differences(stored, asked)
    if _differs(stored.side_files, asked.side_files):
        phrases.append("other side files (such as a chat template or generation settings)")
    if _differs(stored.calibration, asked.calibration):
        phrases.append(_describe_other_calibration(stored, asked))
    if _differs(stored.plan, asked.plan):
        phrases.append(_describe_other_plan(stored.plan, asked.plan))
    if _differs(stored.target, asked.target):
        phrases.append(f"another target ({stored.target}, not {asked.target})")
    if _differs(stored.layout, asked.layout):
        phrases.append("another layout")
    if _differs(stored.arithmetic, asked.arithmetic):
        phrases.append("another release's arithmetic")
    return phrases


def _differs(stored: object, asked: object) -> bool:
    return asked is not None and asked != stored


def _model_differences(stored: Provenance, asked: Provenance) -> list[str]:
    """List the `differences` that concern the float model."""
    phrases = []
    if _differs(stored.model, asked.model):
        phrases.append("other weights or another config")
    if _differs(stored.dtype, asked.dtype):
        phrases.append(f"another dtype ({stored.dtype}, not {asked.dtype})")
    if _differs(stored.rotation, asked.rotation):
        with_or_without = "with" if stored.rotation else "without"
        phrases.append(f"a model that was made {with_or_without} --rotate")
    if phrases:  # Each of those changes the weights' digest too, so saying that would add nothing.
        return phrases

    if _differs(stored.traced_layout, asked.traced_layout):
        return [
            "another layout of this model (it needs the `register_family` call that it was made "
            "with, and a transformers that names the model's modules as that one did)"
        ]
    # Work by a release that kept no digests is trusted to have had the weights that its run has.
    is_trusted = stored.weights is None and asked.weights_assumed
    if _differs(stored.weights, asked.weights) and not is_trusted:
        return ["other weights"]
    return []


def _looks_like_model_of_run(run: Run, source: Source) -> bool:
    """Tell whether a model matches the run's in all that is cheap to compare.

    Only then are its weights worth digesting, which may mean reading them all.
    """
    if run.model is None:
        return False
    return not differences(Provenance.of_run(run), Provenance.of_source(source))


def _describe_other_calibration(stored: Provenance, asked: Provenance) -> str:
    """Name the data options in which two calibrations differ, where both are known."""
    if not (stored.data_options and asked.data_options):
        return "another calibration"

    changes = []
    for name, stored_value in stored.data_options.items():
        asked_value = asked.data_options.get(name)
        if stored_value != asked_value:
            changes.append(f"{name} {stored_value}, not {asked_value}")
    return f"another calibration ({'; '.join(changes) or 'the text has changed'})"


def _describe_other_plan(stored: Plan | None, asked: Plan | None) -> str:
    """Summarize two plans, and name the fields in which they differ."""
    if stored is None or asked is None:
        return "another plan"

    stored_fields = stored.to_json()
    asked_fields = asked.to_json()
    all_names = stored_fields | asked_fields
    changed = [name for name in all_names if stored_fields.get(name) != asked_fields.get(name)]
    return f"another plan ({stored.describe()}; not {asked.describe()}: see {', '.join(changed)})"
