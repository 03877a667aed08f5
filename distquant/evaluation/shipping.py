"""`quantize` and `prepare` with their test text: the job first, and then each export's score.

A config asks for scores with an `eval` section, or with `max_kl`. The test text is read before the
long work, so that a wrong one is refused at once.
"""

from dataclasses import replace
from pathlib import Path

from distquant import data
from distquant.config import DataOptions, EvalText, QuantizeConfig
from distquant.config.arguments import as_command
from distquant.engine.pool import Supervisor
from distquant.evaluation import exports
from distquant.evaluation.runs import Scores, score_in_run
from distquant.evaluation.scoring import Reference
from distquant.evaluation.texts import stored_or_read_text, text_key
from distquant.pipeline import job
from distquant.store.claim import open_for_run
from distquant.store.run import reading_run, writing_run
from distquant.store.texts import save_text


def quantize(config: QuantizeConfig) -> tuple[job.FinishedJob, list[Scores]]:
    """Run the job. If scores were asked for, also return one for each exported model, in order."""
    options = _test_text_options(config)
    if options is None:
        return job.quantize(config), []

    folder = Path(config.out)
    with writing_run(folder) as run:
        source = open_for_run(run, config)
        text = stored_or_read_text(run.folder, options, source, config.trust_remote_code)
        finished = job.quantize_into(run, source, config)

    source = finished.source  # The job's source has the weights, even if they had to be downloaded.
    with reading_run(folder) as run, Supervisor(config, source.arch.blocks) as workers:
        subjects = [
            exports.export_as_subject(written.folder, run, source)
            for written in finished.written
            if not written.export.plan.stores_importance
        ]
        reference = Reference(source, run, workers, as_command("quantize", config))
        return finished, score_in_run(subjects, text, reference, config.max_kl)


def prepare(config: QuantizeConfig) -> job.FinishedJob:
    """Do all of `quantize` that needs the network, which includes keeping its test text."""
    options = _test_text_options(config)
    with writing_run(Path(config.out)) as run:
        source = open_for_run(run, config)
        if options is None:
            return job.prepare_into(run, source, config)

        text = stored_or_read_text(run.folder, options, source, config.trust_remote_code)
        finished = job.prepare_into(run, source, config)
        save_text(run.folder, text_key(options, source), text, data.origins(options))
        return finished


def _test_text_options(config: QuantizeConfig) -> DataOptions | None:
    """Return the options of the text to score on, or None if no score was asked for."""
    if not config.eval and config.max_kl is None:
        return None
    options = config.eval or EvalText()
    return replace(options, cache_dir=options.cache_dir or config.cache_dir)
