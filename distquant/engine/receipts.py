"""Entering what the workers have done in the run's manifest."""

import logging

from distquant.base.paths import snapshot_file
from distquant.engine.worker import StageReceipt
from distquant.errors import UserError
from distquant.store.run import Run

log = logging.getLogger(__name__)


def note_device(run: Run, device: str) -> None:
    if run.device not in (None, device, device.split()[0]):  # the first release named no model
        log.warning("This run began on %s. On %s, its last digits may differ.", run.device, device)
    run.device = device


def record(run: Run, stage: StageReceipt) -> None:
    assert run.weights is not None
    place = str(stage.position)
    if stage.weights and run.weights.digests.setdefault(place, stage.weights) != stage.weights:
        raise UserError(
            f"The model's block {place} has changed since this run first read it. Restore it, or "
            "pass --overwrite to start again."
        )
    run.files |= stage.checksums
    for name, notes in (stage.report or {}).items():
        run.results[name].notes[place] = notes
    # Stages finish in order, so every block before a new snapshot is saved.
    if snapshot_file(stage.position, 0) in stage.checksums:
        run.keep_snapshot(stage.position)
    run.commit()
