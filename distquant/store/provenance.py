"""What a run, a result, an export or a score was made from, and how two of those differ.

Every decision to reuse, refuse or redo stored work is a call of `differences`.
"""

from dataclasses import dataclass, field, replace
from typing import Any

from distquant.model.source import Source
from distquant.quant.plan import Plan
from distquant.store.run import CalibrationRecord, Run
from distquant.store.weights import weights_now

NO_CALIBRATION = ""


@dataclass(frozen=True, kw_only=True)
class Provenance:
    """All that some stored bytes depend on. It holds no path, time or worker count.

    A part is None where it doesn't apply, is not known yet, or was never recorded.
    """

    model: str | None = None  # the fingerprint: the config, and a sample of each tensor
    weights: str | None = None  # a digest of all the model's values
    # The digest was taken after the work was done, by a release that kept none at the time.
    weights_assumed: bool = False
    dtype: str | None = None
    rotation: bool | None = None
    traced_layout: dict[str, Any] | None = None  # empty for a family that has a table
    side_files: str | None = None  # a digest of the tokenizer, the templates and the like
    calibration: str | None = None  # a digest of its micro-batches, or NO_CALIBRATION
    # The data options only explain a difference: the same tokens may come from another file.
    data_options: dict[str, Any] = field(default_factory=dict)
    plan: Plan | None = None
    groups_to_spare: int = 0  # that `--keep-float auto:N` has yet to add to the plan
    target: str | None = None
    layout: dict[str, Any] | None = None  # the target's own options, such as `tp`
    arithmetic: int | None = None  # the version of our rules

    @classmethod
    def of_source(cls, source: Source, run: Run | None = None) -> "Provenance":
        """Describe a model. With a `run`, its weights are compared with those that the run read."""
        return cls(
            model=source.fingerprint,
            weights=weights_now(run, source) if run and _could_be(run, source) else None,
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
        made = cls.of_run(run).with_calibration(calibration)
        return replace(made, plan=plan, traced_layout=None)

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> "Provenance":
        """Read an export's record."""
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
        """Return the keys of an export's record. A conversion has no run, so it lacks two."""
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
        if self.weights is not None:
            record |= {"weights": self.weights, "arithmetic": self.arithmetic}
        return record

    def with_calibration(self, record: CalibrationRecord | None) -> "Provenance":
        if record is None:
            return replace(self, calibration=NO_CALIBRATION, data_options={})
        return replace(self, calibration=record.digest, data_options=record.settings)


def differences(held: Provenance, wanted: Provenance) -> list[str]:
    """Say what the `held` work was made from, wherever that is not what is `wanted`.

    A part that `wanted` leaves open may be anything. A part that it states must be on record.
    """

    def differs(part: str) -> bool:
        return getattr(wanted, part) not in (None, getattr(held, part))

    found = []
    if differs("model"):
        found.append("other weights or another config")
    if differs("dtype"):
        found.append(f"another dtype ({held.dtype}, not {wanted.dtype})")
    if differs("rotation"):
        how = "with" if held.rotation else "without"
        found.append(f"a model that was made {how} --rotate")
    # Each of those changes the digest of the weights too, so naming that would add nothing.
    if not found and differs("traced_layout"):
        found.append(
            "another layout of this model (it needs the `register_family` call that it was made "
            "with, and a transformers that names the model's modules as that one did)"
        )
    is_trusted = held.weights is None and wanted.weights_assumed
    if not found and differs("weights") and not is_trusted:
        found.append("other weights")
    if differs("side_files"):
        found.append("other side files (such as a chat template or generation settings)")
    if differs("calibration"):
        found.append(_other_calibration(held, wanted))
    if differs("plan") or wanted.groups_to_spare:
        found.append(_other_plan(held, wanted))
    if differs("target"):
        found.append(f"another target ({held.target}, not {wanted.target})")
    if differs("layout"):
        found.append("another layout")
    if differs("arithmetic"):
        found.append("another release's arithmetic")
    return found


def _could_be(run: Run, source: Source) -> bool:
    """Tell whether the run's digests are worth comparing, which may mean reading the model."""
    return run.model is not None and not differences(
        Provenance.of_run(run), Provenance.of_source(source)
    )


def _other_calibration(held: Provenance, wanted: Provenance) -> str:
    if not (held.data_options and wanted.data_options):
        return "another calibration"
    changes = [
        f"{name} {value}, not {wanted.data_options.get(name)}"
        for name, value in held.data_options.items()
        if value != wanted.data_options.get(name)
    ]
    return f"another calibration ({'; '.join(changes) or 'the text has changed'})"


def _other_plan(held: Provenance, wanted: Provenance) -> str:
    if held.plan is None or wanted.plan is None:
        return "another plan"
    before = held.plan.to_json()
    after = wanted.plan.to_json()
    names = [name for name in before | after if before.get(name) != after.get(name)]
    asked = wanted.plan.describe()
    if wanted.groups_to_spare:
        asked += f" with --keep-float auto:{wanted.groups_to_spare}"
        names = names or ["float_layers"]
    return f"another plan ({held.plan.describe()}; not {asked}: see {', '.join(names)})"
