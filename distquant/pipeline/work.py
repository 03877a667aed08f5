"""The long steps that a checked job asks of its workers. Each does only what the run lacks."""

from dataclasses import dataclass
from functools import partial

from distquant.engine.estimate import Workload, needs_of
from distquant.engine.jobs.sensitivity import harm_file, score_harm, stored_harm
from distquant.engine.pool import Pool, Workers
from distquant.model.source import Source
from distquant.pipeline import preflight
from distquant.pipeline.passes import Passes
from distquant.quant.keep_float import most_harmful
from distquant.store.calibration import Calibration
from distquant.store.run import Run
from distquant.writers.request import Export


@dataclass(frozen=True)
class Work:
    run: Run
    source: Source
    calibration: Calibration | None
    workers: Workers
    checkpoint_every: float | None

    def store_results(self, exports: list[Export]) -> list[str]:
        """Make the statistics, and each export's blocks. Returns the names of their results."""
        run, source, calibration = self.run, self.source, self.calibration
        names = [run.add_result(export.plan, export.target or "sweep") for export in exports]
        plans = {name: run.results[name].plan for name in names}
        batches = calibration.batches() if calibration else []
        needs = needs_of(source, list(plans.values()), Workload.of(batches))
        check = partial(preflight.check_memory, needs)
        Passes(run, source, calibration, self.checkpoint_every, check).complete(plans, self.workers)
        return names

    def score(self, exports: list[Export]) -> None:
        """The harm of each layer, for `auto:N`. The statistics must be there."""
        run, source = self.run, self.source
        run.forget_damaged([harm_file(export.plan) for export in exports])
        plans = [export.plan for export in exports if harm_file(export.plan) not in run.files]

        def on(pool: Pool) -> None:
            preflight.check_memory(needs_of(source, plans, Workload()), pool.workers)
            score_harm(pool, run, source, plans)

        if plans:
            self.workers.attempt(on)

    def decided(self, export: Export) -> Export:
        """With the layers that `auto:N` chooses, once they are scored."""
        if not export.to_spare:
            return export
        harm = stored_harm(self.run, export.plan)
        layers = most_harmful(export.plan, self.source.arch, harm, export.to_spare)
        return export.sparing(layers, self.source)
