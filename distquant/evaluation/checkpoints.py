"""`distquant eval FOLDER... --reference MODEL`: scoring any tool's checkpoints side by side."""

from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

from distquant.base.files import folder_bytes
from distquant.config import EvalConfig, LayoutOptions
from distquant.config.arguments import as_command
from distquant.engine.jobs.readers import Checkpoint, Written
from distquant.engine.pool import Supervisor
from distquant.errors import UserError
from distquant.evaluation import facts, gate
from distquant.evaluation.report import check_report_folder, write_report
from distquant.evaluation.scoring import Reference, Subject, score
from distquant.evaluation.suite import Test, read_tests
from distquant.evaluation.views import ModelScores, model_fields, refuse_failed
from distquant.model.formats.hub import locate
from distquant.model.opening import open_source
from distquant.model.source import Source
from distquant.quant.figures import error_over_windows
from distquant.quant.plan import FLOAT_PLAN
from distquant.quant.third_party import read_third_party
from distquant.store.run import is_run
from distquant.store.scores import Score
from distquant.store.trials import Trial
from distquant.store.weights import weight_file_bytes
from distquant.writers.gguf import is_gguf, require_extra

REPORT_FOLDER = "distquant-eval"
MAX_FOLDERS = 100


@dataclass(frozen=True, kw_only=True)
class CheckpointScores(ModelScores):
    """A checkpoint's score, as `eval --json` prints it and `distquant.evaluate` returns it."""

    folder: str
    formats: str
    # On the first text, this is its KL minus the first folder's, with the standard error of that
    # difference over the windows. The first folder has neither.
    kl_difference: float | None
    kl_difference_stderr: float | None


@dataclass(frozen=True)
class _Model:
    """A checkpoint or a GGUF file, opened for scoring."""

    subject: Subject
    formats: str
    source: Source  # Its modules have this source's names.


def compare(config: EvalConfig) -> list[CheckpointScores]:
    """Score each folder against the --reference model, and write a report if one is due."""
    names = [config.run, *config.others]
    _check_options(config, names)

    # The text is read with only the model's small files, so bad text fails before any download.
    location = locate(str(config.reference), config.cache_dir)
    dtype = config.dtype or "float32"
    config_only = open_source(location, dtype, weights=False, to_quantize=False)
    tests = read_tests(config, config, config_only, config.trust_remote_code)
    source = open_source(location, dtype, to_quantize=False)

    models = [_open_model(name, source, config) for name in names]
    subjects = [model.subject for model in models]
    with Supervisor(config, source.arch.blocks) as workers:
        reference = Reference(source, None, workers, as_command("eval", config))
        all_scores = list(score(subjects, [test.text for test in tests], reference))

    rows: list[CheckpointScores] = []
    trials = []
    for name, model, scores in zip(names, models, all_scores, strict=True):
        refuse_failed(name, scores)
        baseline = all_scores[0][0] if rows else None
        rows.append(_checkpoint_scores(name, model, scores, tests, baseline))
        trial = Trial(name=name, options={"model": location.name, "recipe": model.formats})
        for test_score, test in zip(scores, tests, strict=True):
            all_facts = facts.of_source(source) | test_score.facts
            trials.append(
                trial.with_score(replace(test_score, facts=all_facts, **vars(test.limits)))
            )

    folder = report_folder(config)
    if folder is not None:
        write_report(folder, trials)
    return rows


def _checkpoint_scores(
    name: str,
    model: _Model,
    scores: list[Score],
    tests: list[Test],
    baseline: Score | None,
) -> CheckpointScores:
    """Build what `eval` shows for one folder, with its KL compared to the `baseline` folder's."""
    kl_difference = None
    kl_difference_stderr = None
    if baseline is not None:
        window_pairs = zip(scores[0].windows, baseline.windows, strict=True)
        differences = [window.kl - baseline_window.kl for window, baseline_window in window_pairs]
        kl_difference = fmean(differences, [window.weight for window in baseline.windows])
        kl_difference_stderr = error_over_windows(differences, baseline.windows)
    return CheckpointScores(
        **model_fields(scores, tests, gate.verdict(name, scores, tests, model.source)),
        folder=name,
        formats=model.formats,
        kl_difference=kl_difference,
        kl_difference_stderr=kl_difference_stderr,
    )


def report_folder(config: EvalConfig) -> Path | None:
    """Return the folder for this comparison's report. One folder with no --out gets no report."""
    if config.out:
        return Path(config.out)
    return Path(REPORT_FOLDER) if config.others else None


def _check_options(config: EvalConfig, names: list[str]) -> None:
    """Refuse options and folders that don't go with --reference, before anything is opened."""
    if config.recipe or config.model:
        raise UserError("--recipe and --model are for a run. With --reference, leave them out.")
    if len(names) > MAX_FOLDERS:
        raise UserError(f"`eval` takes {MAX_FOLDERS} folders at most. Split them.")
    for name in names:
        if is_run(Path(name)):
            raise UserError(f"{name} is a run. With --reference, give a folder in {name}/exports.")
    folder = report_folder(config)
    if folder is not None:
        check_report_folder(folder)


def _open_model(name: str, reference: Source, config: EvalConfig) -> _Model:
    """Open what the user has named, as a server would run it."""
    if is_gguf(Path(name)):
        return _open_gguf(Path(name), reference)
    checkpoint = read_third_party(_open_checkpoint(name, reference, config))
    subject = Subject(Checkpoint(checkpoint.plan, checkpoint), _checkpoint_bytes(checkpoint.source))
    return _Model(subject, checkpoint.formats, checkpoint.source)


def _open_gguf(path: Path, reference: Source) -> _Model:
    """Open a GGUF model, and refuse it unless it holds just the reference model's tensors."""
    require_extra()
    from distquant.writers.gguf.reader import ModelReader, shard_paths

    reader = ModelReader(path, reference)
    reader.check()
    size = sum(shard.stat().st_size for shard in shard_paths(path))
    # The path isn't resolved, since a link in the hub's cache leads to a file with no name.
    written = Written(FLOAT_PLAN, "gguf", LayoutOptions(), path.absolute())
    return _Model(Subject(written, size), reader.describe_types(), reference)


def _open_checkpoint(name: str, reference: Source, config: EvalConfig) -> Source:
    """Open a checkpoint to be scored, and refuse it unless it has the reference model's shape.

    The checkpoint computes in the reference's dtype, so that bfloat16's noise is no part of its
    score. But a float16 checkpoint stays in float16 unless --dtype is given, since that type adds
    little noise, and the score should show any overflow in it.
    """
    source = open_source(locate(name, config.cache_dir), "auto", to_quantize=False)
    if config.dtype or source.dtype_name != "float16":
        source = replace(source, dtype=reference.dtype)

    reference_shape = _model_shape(reference)
    for key, value in _model_shape(source).items():
        if value != reference_shape[key]:
            raise UserError(
                f"{name} has {key} {value}, and {config.reference} has {reference_shape[key]}. "
                "Give as --reference the model that it was made from."
            )
    return source


def _model_shape(source: Source) -> dict[str, object]:
    arch = source.arch
    return {
        "model_type": arch.model_type,
        "blocks": arch.blocks,
        "hidden_size": arch.hidden_size,
        "vocab_size": arch.vocab_size,
    }


def _checkpoint_bytes(source: Source) -> int:
    """Return a folder's size. For a hub model count only its weights, since the cache may vary."""
    if source.location.revision is None:
        return folder_bytes(source.location.folder)
    return weight_file_bytes(source.checkpoint)
