"""Record in the run's manifest what the workers have done."""

import logging

from distquant.base.paths import snapshot_file
from distquant.engine.worker import StageReport
from distquant.errors import UserError
from distquant.store.run import Run

log = logging.getLogger(__name__)


def record_device(run: Run, device: str) -> None:
    """Record the workers' device, and warn if the run began on another kind."""
    # The first release stored only "cuda", without the GPU's model.
    kind = device.split()[0]
    if run.device not in (None, device, kind):
        log.warning(
            "This run began on %s. On %s, the last digits of its results may differ.",
            run.device,
            device,
        )
    run.device = device


def record_stage(run: Run, stage: StageReport) -> None:
    """Add a finished stage's files and notes to the manifest, and commit it.

    Refuse the stage if its weights differ from those that the run read earlier.
    """
    assert run.weights is not None
    key = str(stage.position)
    if stage.weights_digest:
        first_digest = run.weights.digests.setdefault(key, stage.weights_digest)
        if first_digest != stage.weights_digest:
            raise UserError(
                f"The model's block {key} has changed since this run first read it. Restore it, or "
                "pass --overwrite to start again."
            )

    run.files |= stage.checksums
    for result_name, notes in (stage.report or {}).items():
        run.results[result_name].notes[key] = notes
    # Stages finish in order, so every block before a new snapshot has been saved.
    if snapshot_file(stage.position, 0) in stage.checksums:
        run.keep_snapshot(stage.position)
    run.commit()
