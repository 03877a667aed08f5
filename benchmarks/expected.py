"""Print the estimates of docs/scaling.md from the models' configs: python -m benchmarks.expected"""

from benchmarks.harness import header, row
from benchmarks.published import METHODS, MODELS, planned_job
from distquant.engine.work import BlockWork, Work
from distquant.pipeline.forecast import duration, forecast
from distquant.pipeline.preflight import DryRun

GPU_COUNTS = (1, 8, 16)


def job_cells(job: DryRun) -> list[str]:
    """Return a job's estimated time on each number of GPUs, with its workers and their span."""
    cells = []
    for gpus in GPU_COUNTS:
        estimate = forecast(job.config, job.forecast.source, job.exports, gpus)
        cells.append(f"{duration(estimate.seconds)} ({estimate.workers} x {estimate.span})")
    return cells


def block_cells(job: DryRun) -> list[object]:
    """Return the last block's launches, syncs and traffic, and then the average block's times."""
    source = job.forecast.source
    plan = job.exports[0].plan
    block = BlockWork(source, source.arch.blocks - 1, job.forecast.work, on_gpu=True)
    work = sum(block.passes([plan]), Work()) + block.finishing(plan)
    counts = [f"{round(work.launches, -3):,.0f}", round(work.syncs), work.traffic / 1e12]

    seconds = job.forecast.needs.time
    return [*counts, seconds.running, seconds.finishing, seconds.reading, seconds.saving]


def main() -> None:
    jobs = {}
    for model, model_config in MODELS.items():
        for method, options in METHODS.items():
            jobs[model, method] = planned_job(model_config, options, gpus=1)

    header("Model", "Method", *(f"{gpus} H100" for gpus in GPU_COUNTS))
    for (model, method), job in jobs.items():
        row(model, method, *job_cells(job))

    steps = ("in passes", "finishing", "reading from disk", "saving to disk")
    times = [f"Time {step} (s)" for step in steps]
    header("A block of", "Method", "Launches", "Syncs", "GPU traffic (TB)", *times)
    for (model, method), job in jobs.items():
        row(model, method, *block_cells(job))


if __name__ == "__main__":
    main()
