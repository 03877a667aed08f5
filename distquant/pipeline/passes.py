"""Making whatever statistics and blocks a run lacks. Starting, resuming, repairing a lost worker
and rebuilding a damaged file are all this one thing."""

import logging
from collections.abc import Callable

from distquant.engine import memory
from distquant.engine.job import EMBEDDING
from distquant.engine.jobs.quantization import QuantizationJob
from distquant.engine.pool import Pool, Workers
from distquant.engine.ring import run_ring
from distquant.engine.snapshots import Schedule
from distquant.engine.worker import WorkerInfo
from distquant.model.source import Source
from distquant.quant.block import gptq_sites
from distquant.quant.plan import Plan
from distquant.store import calibration as store
from distquant.store.calibration import Calibration
from distquant.store.run import (
    ACT_SCALES,
    SNAPSHOTS,
    Run,
    result_file,
    snapshot_file,
    statistics_file,
)

log = logging.getLogger(__name__)


class Passes:
    def __init__(
        self,
        run: Run,
        source: Source,
        calibration: Calibration | None,
        checkpoint_every: float | None,
        check_workers: Callable[[list[WorkerInfo]], None],
    ) -> None:
        self._run, self._source, self._calibration = run, source, calibration
        self._checkpoint_every, self._check_workers = checkpoint_every, check_workers
        self._statistics = [statistics_file(p) for p in range(source.arch.blocks + 1)]

    def complete(self, plans: dict[str, Plan], workers: Workers) -> None:
        run, blocks = self._run, range(self._source.arch.blocks)
        # From here on, the manifest alone says what is done.
        run.forget_damaged([result_file(name, index) for name in plans for index in blocks])
        if self._calibration is not None:
            store.save_inputs(run, self._calibration, self._source)
            run.forget_damaged([*self._statistics, ACT_SCALES])
            run.commit()
            self._pass_text(plans, workers)
            # A rotated model's maxima would be wrong for anyone who imported them.
            if ACT_SCALES not in run.files and not self._source.rotated:
                store.save_act_scales(run, self._calibration, self._source)
        run.commit()
        if self._lacking(plans):
            workers.attempt(lambda pool: self._quantize(pool, plans))

    def _pass_text(self, plans: dict[str, Plan], workers: Workers) -> None:
        assert self._calibration is not None
        run, needed = self._run, self._needing_text(plans)
        if not self._needing_text({}) and not self._calibration.record.imported:
            own_pass = ". GPTQ needs another pass over the run's tokens" if needed else ""
            log.info("Reusing the run's statistics%s", own_pass)
        if needed:
            workers.attempt(lambda pool: self._calibrate(pool, plans))
        # A GPTQ pass that was interrupted keeps its snapshot while other recipes are made.
        if needed or not self._needing_text({n: r.plan for n, r in run.results.items()}):
            run.keep_snapshot(None)

    def _calibrate(self, pool: Pool, plans: dict[str, Plan]) -> None:
        assert self._calibration is not None
        batches, source = self._calibration.batches(), self._source
        if not (needed := self._needing_text(plans)):  # a worker was lost at the very end
            return
        restored = self._usable_snapshot(len(batches), min(needed))
        if restored is not None:
            log.info("Resuming at block %d", restored + 1)
        store.guard(self._run, SNAPSHOTS, self._calibration)
        positions = range(EMBEDDING if restored is None else restored, max(needed) + 1)
        size = memory.hidden_bytes(source, sum(batch.tokens.size for batch in batches))
        stored = frozenset(p for p, name in enumerate(self._statistics) if name in self._run.files)
        job = QuantizationJob(self._lacking(plans), batches, restored, stored)
        self._ring(
            pool, job, list(positions), "Calibrating", Schedule(self._checkpoint_every, size)
        )

    def _quantize(self, pool: Pool, plans: dict[str, Plan]) -> None:
        lacking = self._lacking(plans)
        self._ring(pool, QuantizationJob(lacking, []), list(lacking), "Quantizing", None)

    def _ring(
        self,
        pool: Pool,
        job: QuantizationJob,
        positions: list[int],
        label: str,
        snapshots: Schedule | None,
    ) -> None:
        run, device = self._run, pool.workers[0].device
        self._check_workers(pool.workers)
        if run.device not in (None, device):
            log.warning(
                "This run began on %s. On %s, its last digits may differ.", run.device, device
            )
        run.device = device
        for stage in run_ring(pool, job, self._source, run.folder, positions, label, snapshots):
            run.files |= stage.checksums
            for name, notes in (stage.report or {}).items():
                run.results[name].notes[str(stage.position)] = notes
            # Stages finish in order, so every block before a new snapshot is saved.
            if snapshot_file(stage.position, 0) in stage.checksums:
                run.keep_snapshot(stage.position)
            run.commit()

    def _lacking(self, plans: dict[str, Plan]) -> dict[int, dict[str, Plan]]:
        """Block -> the results that don't have it."""
        lacking: dict[int, dict[str, Plan]] = {}
        for index in range(self._source.arch.blocks):
            for name, plan in plans.items():
                if result_file(name, index) not in self._run.files:
                    lacking.setdefault(index, {})[name] = plan
        return lacking

    def _needing_text(self, plans: dict[str, Plan]) -> set[int]:
        """The stages that lack statistics, or a result that takes Hessians."""
        needed = {p for p, name in enumerate(self._statistics) if name not in self._run.files}
        for index, lacking in self._lacking(plans).items():
            if any(gptq_sites(self._source.arch, plan, index) for plan in lacking.values()):
                needed.add(index)
        return needed

    def _usable_snapshot(self, batches: int, first_needed: int) -> int | None:
        run = self._run
        if run.snapshot is None:
            return None
        if run.lacks([snapshot_file(run.snapshot, number) for number in range(batches)]):
            log.warning("The snapshot is damaged, so calibration starts over.")
            run.keep_snapshot(None)
        elif first_needed <= run.snapshot:
            log.info("Block %d is needed, before the snapshot: starting over", first_needed)
            run.keep_snapshot(None)
        return run.snapshot
