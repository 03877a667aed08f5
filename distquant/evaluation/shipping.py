"""`quantize` with an `eval` section or a gate: the job, and then each export's scores."""

from dataclasses import replace
from pathlib import Path

from distquant.config import EvalText, QuantizeConfig
from distquant.config.arguments import as_command
from distquant.engine.pool import Supervisor
from distquant.evaluation.runs import Scores, Test, score_result
from distquant.evaluation.texts import read_text
from distquant.pipeline import job
from distquant.store.claim import outline_for
from distquant.store.run import Run, is_run, read_run, reading_run


def quantize(config: QuantizeConfig) -> tuple[job.FinishedJob, list[Scores]]:
    """The scores go with the job's exports, in order. There are none unless they were asked for."""
    if not (config.eval or config.max_kl):
        return job.quantize(config), []
    # The text is checked before the long work, from the model's small files.
    options, folder = config.eval or EvalText(), Path(config.out)
    options = replace(options, cache_dir=options.cache_dir or config.cache_dir)
    outline = outline_for(read_run(folder) if is_run(folder) else Run(folder), config)
    text = read_text(options, outline, config.trust_remote_code)
    test = Test(text, config.max_kl, as_command("quantize", config))
    done = job.quantize(config)
    with reading_run(folder) as run, Supervisor(config, done.source.arch.blocks) as workers:
        scores = []
        for export in (written.export for written in done.written):
            name, wanted = run.result_named(export.plan) or "", f"{export.target}:"
            scores.append(score_result(run, done.source, name, wanted, test, workers))
    return done, scores
