"""A command's tests: each text and its tasks, with the limits that the gate holds them to."""

from dataclasses import dataclass, replace
from pathlib import Path

from distquant import data
from distquant.config import EvalOptions, EvalText, GateOptions, group
from distquant.errors import UserError
from distquant.evaluation.tasks import Tasks, read_tasks
from distquant.evaluation.texts import read_text, stored_or_read_text, text_key
from distquant.model.source import Source
from distquant.store.scores import Limits
from distquant.store.texts import Text, save_text


@dataclass(frozen=True)
class Test:
    """One row of a model's scores."""

    text: Text | Tasks
    limits: Limits
    options: EvalText | None = None  # These chose the text. Tasks have none.


def read_tests(
    options: EvalOptions,
    gate: GateOptions,
    source: Source,
    trust_remote_code: bool,
    folder: Path | None = None,
) -> list[Test]:
    """Read each text, and then the tasks. A run's or a sweep's `folder` may hold texts already."""
    _check_task_options(options, gate)
    tests: list[Test] = []
    for text_options, limits in _texts_with_limits(options, gate):
        if folder is None:
            text = read_text(text_options, source, trust_remote_code)
        else:
            text = stored_or_read_text(folder, text_options, source, trust_remote_code)
        if any(test.text.digest == text.digest for test in tests):
            raise UserError(f"{text.name} has the same tokens as an earlier text. Leave one out.")
        tests.append(Test(text, limits, text_options))

    if options.tasks:
        tasks = read_tasks(options, source, trust_remote_code)
        tests.append(Test(tasks, Limits(min_recovery=gate.min_recovery)))
    return tests


def _check_task_options(options: EvalOptions, gate: GateOptions) -> None:
    """Refuse the options for tasks if there are none, since a gate would then pass unchecked."""
    has_task_options = gate.min_recovery or options.task_samples or options.shots is not None
    if has_task_options and not options.tasks:
        raise UserError("--min-recovery, --task-samples and --shots are for tasks. Add --tasks.")


def keep_texts(folder: Path, tests: list[Test], source: Source) -> None:
    """Store the tests' texts in a run or a sweep, so that nodes with no network can score."""
    for test in tests:
        if isinstance(test.text, Text) and test.options:
            key = text_key(test.options, source)
            save_text(folder, key, test.text, data.origins(test.options))


def _texts_with_limits(options: EvalOptions, gate: GateOptions) -> list[tuple[EvalText, Limits]]:
    """List the text of --data, and then each --text. The default text serves if there is no other.

    Tasks alone need no text, unless the gate has a limit on KL.
    """
    limits = Limits(gate.max_kl, gate.max_p99_kl)
    all_limits = [limits] if options.data else []
    for text in options.text:
        all_limits.append(Limits(text.max_kl or gate.max_kl, text.max_p99_kl or gate.max_p99_kl))
    if all_limits or (options.tasks and not limits):
        return list(zip(options.named_texts(), all_limits, strict=True))
    return [(replace(group(options, EvalText), data=EvalText.data), limits)]
