"""`quantize` and `prepare` with their tests: the job first, and then each export's score.

A config asks for scores with an `eval` section, or with a limit. The texts and tasks are read
before the long work, so that a wrong one is refused at once.
"""

from dataclasses import replace
from pathlib import Path

from distquant.config import EvalOptions, GateOptions, QuantizeConfig, group
from distquant.config.arguments import as_command
from distquant.engine.pool import Supervisor
from distquant.errors import UserError
from distquant.evaluation import exports
from distquant.evaluation.runs import Scores, score_in_run
from distquant.evaluation.scoring import Reference
from distquant.evaluation.suite import keep_texts, read_tests
from distquant.pipeline import job
from distquant.store.claim import open_for_run
from distquant.store.run import reading_run, writing_run
from distquant.writers import writer_for


def quantize(config: QuantizeConfig) -> tuple[job.FinishedJob, list[Scores]]:
    """Run the job. If scores were asked for, also return one for each exported model, in order."""
    options = _test_options(config)
    if options is None:
        return job.quantize(config), []

    folder = Path(config.out)
    with writing_run(folder) as run:
        source = open_for_run(run, config)
        tests = read_tests(options, config, source, config.trust_remote_code, run.folder)
        finished = job.quantize_into(run, source, config)

    source = finished.source  # The job's source has the weights, even if they had to be downloaded.
    with reading_run(folder) as run, Supervisor(config, source.arch.blocks) as workers:
        subjects = [
            exports.export_as_subject(written.folder, run, source)
            for written in finished.written
            if not written.export.plan.stores_importance
        ]
        reference = Reference(source, run, workers, as_command("quantize", config))
        return finished, score_in_run(subjects, tests, reference)


def prepare(config: QuantizeConfig) -> job.FinishedJob:
    """Do all of `quantize` that needs the network, which includes fetching its texts and tasks."""
    options = _test_options(config)
    with writing_run(Path(config.out)) as run:
        source = open_for_run(run, config)
        if options is None:
            return job.prepare_into(run, source, config)

        tests = read_tests(options, config, source, config.trust_remote_code, run.folder)
        finished = job.prepare_into(run, source, config)
        keep_texts(run.folder, tests, source)
        return finished


def _test_options(config: QuantizeConfig) -> EvalOptions | None:
    """Return the options of the texts and tasks to score on, or None if no score was asked for."""
    if not config.eval and group(config, GateOptions) == GateOptions():
        return None
    targets = [export.partition(":")[0] for export in config.export]
    if targets and not any(writer_for(target).holds_weights for target in targets):
        raise UserError("An imatrix is no model, so it can't be scored. Drop --eval and any limit.")
    options = config.eval or EvalOptions()
    return replace(options, cache_dir=options.cache_dir or config.cache_dir)
