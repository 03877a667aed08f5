"""`quantize` with an `eval` section or a gate: the job, and then each export's scores."""

from dataclasses import replace
from pathlib import Path

from distquant import data
from distquant.config import DataOptions, EvalText, QuantizeConfig
from distquant.config.arguments import as_command
from distquant.engine.pool import Supervisor
from distquant.evaluation import exports
from distquant.evaluation.runs import Scores, score_in_run
from distquant.evaluation.scoring import Reference
from distquant.evaluation.texts import kept_or_read, text_key
from distquant.model.source import Source
from distquant.pipeline import job
from distquant.store.claim import outline_for
from distquant.store.run import Run, is_run, read_run, reading_run
from distquant.store.texts import Text, keep_text


def quantize(config: QuantizeConfig) -> tuple[job.FinishedJob, list[Scores]]:
    """Run the job. If scores were asked for, return one for each of its exports, in order."""
    options = _text_options(config)
    if options is None:
        return job.quantize(config), []
    text, _ = _checked_text(config, options)
    done = job.quantize(config)
    with (
        reading_run(Path(config.out)) as run,
        Supervisor(config, done.source.arch.blocks) as workers,
    ):
        subjects = [exports.subject_of(each.folder, run, done.source) for each in done.written]
        reference = Reference(done.source, run, workers, as_command("quantize", config))
        return done, score_in_run(subjects, text, reference, config.max_kl)


def prepare(config: QuantizeConfig) -> job.FinishedJob:
    """Do all of `quantize` that needs the network, which includes the text that it scores on."""
    options = _text_options(config)
    if options is None:
        return job.prepare(config)
    text, outline = _checked_text(config, options)
    done = job.prepare(config)
    keep_text(done.run.folder, text_key(options, outline), text, data.origins(options))
    return done


def _text_options(config: QuantizeConfig) -> DataOptions | None:
    if not config.eval and config.max_kl is None:
        return None
    options = config.eval or EvalText()
    return replace(options, cache_dir=options.cache_dir or config.cache_dir)


def _checked_text(config: QuantizeConfig, options: DataOptions) -> tuple[Text, Source]:
    """Read the text before the long work, with only the model's small files."""
    folder = Path(config.out)
    outline = outline_for(read_run(folder) if is_run(folder) else Run(folder), config)
    return kept_or_read(folder, options, outline, config.trust_remote_code), outline
