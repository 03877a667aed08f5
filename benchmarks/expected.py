"""The estimates of docs/scaling.md, from the models' configs: python -m benchmarks.expected"""

from benchmarks.harness import header, row
from benchmarks.published import METHODS, MODELS, planned_job
from distquant.engine.work import BlockWork, Work
from distquant.pipeline.forecast import duration, forecast
from distquant.pipeline.preflight import DryRun

GPUS = (1, 8, 16)


def job_row(job: DryRun) -> list[str]:
    source = job.forecast.source
    forecasts = (forecast(job.config, source, job.exports, gpus) for gpus in GPUS)
    return [f"{duration(each.seconds)} ({each.workers} x {each.span})" for each in forecasts]


def block_row(job: DryRun) -> list[object]:
    """The counts are the last block's, and the times the average block's."""
    source = job.forecast.source
    plan = job.exports[0].plan
    block = BlockWork(source, source.arch.blocks - 1, job.forecast.work, on_gpu=True)
    work = sum(block.passes([plan]), Work()) + block.finishing(plan)
    time = job.forecast.needs.time
    counts = [f"{round(work.launches, -3):,.0f}", round(work.syncs), work.traffic / 1e12]
    return [*counts, time.running, time.finishing, time.reading, time.saving]


def main() -> None:
    jobs = {
        (model, method): planned_job(settings, options, gpus=1)
        for model, settings in MODELS.items()
        for method, options in METHODS.items()
    }
    header("Model", "Method", *(f"{count} H100" for count in GPUS))
    for names, job in jobs.items():
        row(*names, *job_row(job))
    times = ("Passes, s", "Finishing, s", "Reading, s", "Saving, s")
    header("A block of", "Method", "Launches", "Syncs", "Read and written, TB", *times)
    for names, job in jobs.items():
        row(*names, *block_row(job))


if __name__ == "__main__":
    main()
