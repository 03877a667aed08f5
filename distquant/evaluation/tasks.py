"""Tasks from lm-evaluation-harness: their requests as micro-batches, and their marks as scores.

lm-eval writes the prompts and marks the answers. Only the log-likelihoods come from the ring.
"""

import random
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from itertools import groupby
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from distquant.config import EvalOptions
from distquant.errors import UserError, first_line
from distquant.evaluation.texts import check_generates
from distquant.model.branches import branch_reach
from distquant.model.source import Source
from distquant.quant.batches import digest
from distquant.quant.figures import TaskScore, TokenScores
from distquant.quant.questions import Request, ScoredBatch, request_batches
from distquant.store.calibration import check_tokens
from distquant.store.run import content_digest
from distquant.store.scores import ScoredText

# This is a request's log-likelihood, and whether it is the greedy continuation.
Answer = tuple[float, bool]

_BY_LIKELIHOOD = ("loglikelihood", "multiple_choice")
_ACCURACIES = ("acc_norm", "acc", "exact_match")  # A task is judged by the first that it has.
# A task's file needs one key from each of these sets, unless it includes another file.
_KEYS_OF_A_TASK: list[tuple[str, ...]] = [
    ("task",),
    ("dataset_path", "custom_dataset", "class"),
    ("test_split", "validation_split", "class"),
    ("doc_to_text", "use_prompt", "class"),
]
_FEW_SHOT_SEED = 1234  # This and the next are lm-eval's defaults, so its prompts are the same.
_PYTHON_SEED = 0


@dataclass(frozen=True)
class _Question:
    """One of a task's documents, whose requests lie at `requests` among all the tasks'."""

    task: Any
    document: Any
    requests: slice

    def marks(self, answers: list[Answer]) -> dict[str, Any]:
        return self.task.process_results(self.document, answers[self.requests])


@dataclass(frozen=True)
class Tasks:
    """Some tasks, ready to go round the ring together as a test text does."""

    questions: dict[str, list[_Question]]  # by a task's name; a group's tasks are pooled
    metrics: dict[str, str]
    requests: list[Request]
    batches: list[ScoredBatch]
    owners: np.ndarray  # For each question of the micro-batches, this is its request's number.
    settings: dict[str, Any]

    @property
    def name(self) -> str:
        return f"tasks {', '.join(self.questions)}"

    @cached_property
    def digest(self) -> str:
        asked = [batch.asked_tokens.tolist() for batch in self.batches]
        return content_digest([digest(self.batches), asked, self.metrics])

    @cached_property
    def summary(self) -> ScoredText:
        longest = max(batch.tokens.shape[1] for batch in self.batches)
        tokens = content_digest([vars(request) for request in self.requests])
        return ScoredText(tokens, self.settings, len(self.batches), longest)

    def answers(self, measured: list[TokenScores]) -> tuple[list[Answer], list[Answer]]:
        """Return the float model's answer to each request, and the quantized model's."""

        def by_request(losses: list[np.ndarray], is_first: list[np.ndarray]) -> list[Answer]:
            count = len(self.requests)
            sums = np.bincount(self.owners, np.concatenate(losses), count)
            misses = np.bincount(self.owners, ~np.concatenate(is_first), count)
            return list(zip((-sums).tolist(), (misses == 0).tolist(), strict=True))

        float_answers = by_request(
            [batch.float_loss for batch in measured], [batch.float_is_first for batch in measured]
        )
        answers = by_request([batch.loss for batch in measured], [b.is_first for b in measured])
        return float_answers, answers

    def scores(self, measured: list[TokenScores]) -> list[TaskScore]:
        """Have lm-eval mark both models' answers, and compare them on each task."""
        float_answers, answers = self.answers(measured)
        scores = []
        for name, questions in self.questions.items():
            metric = self.metrics[name]
            float_marks = [float(question.marks(float_answers)[metric]) for question in questions]
            marks = [float(question.marks(answers)[metric]) for question in questions]
            scores.append(TaskScore.of(name, metric, float_marks, marks))
        return scores


def read_tasks(options: EvalOptions, source: Source, trust_remote_code: bool) -> Tasks:
    """Load the tasks, fetching their data if need be, and tokenize all their requests."""
    _require_extra()
    check_generates(source)
    questions: dict[str, list[_Question]] = {}
    instances: list[Any] = []
    with _lm_evals_settings(options.cache_dir):
        for name, tasks in _load(options.tasks).items():
            questions[name] = []
            for task in tasks:
                for document_instances in _instances_by_document(name, task, options):
                    requests = slice(len(instances), len(instances) + len(document_instances))
                    questions[name].append(_Question(task, document_instances[0].doc, requests))
                    instances += document_instances
    metrics = {
        name: _accuracy_metric(name, asked, len(instances)) for name, asked in questions.items()
    }

    requests_as_tokens = _tokenize(instances, source, trust_remote_code)
    reach = branch_reach(source.arch, source.config)
    batches, owners = request_batches(
        requests_as_tokens, source.arch.max_positions, reach, options.batch_size
    )
    settings = {"tasks": ", ".join(questions), "shots": options.shots}
    return Tasks(questions, metrics, requests_as_tokens, batches, owners, settings)


def _require_extra() -> None:
    """Refuse to go on if lm-evaluation-harness is not installed."""
    if not find_spec("lm_eval"):
        raise UserError(
            "--tasks needs lm-evaluation-harness. Install it with `pip install 'distquant[tasks]'`."
        )


@contextmanager
def _lm_evals_settings(cache_dir: str | None) -> Iterator[None]:
    """Seed Python's generator as lm-eval does, and keep `datasets` from reporting what it loads."""
    from datasets import config

    saved = (config.HF_UPDATE_DOWNLOAD_COUNTS, config.HF_DATASETS_CACHE, random.getstate())
    config.HF_UPDATE_DOWNLOAD_COUNTS = False
    if cache_dir:
        config.HF_DATASETS_CACHE = Path(cache_dir, "datasets")
    random.seed(_PYTHON_SEED)
    try:
        yield
    finally:
        config.HF_UPDATE_DOWNLOAD_COUNTS, config.HF_DATASETS_CACHE, state = saved
        random.setstate(state)


def _load(names: tuple[str, ...]) -> dict[str, list[Any]]:
    """Return lm-eval's tasks by the name of their row: a group's together, and others singly."""
    from lm_eval.tasks import TaskManager

    files = [name for name in names if Path(name).is_file()]
    # lm-eval finds a group and its members only by their names, so it is given the file's folder.
    group_names = {file: group for file in files if (group := _group_in(file))}
    folders = [Path(file).parent for file in group_names]
    # Listing lm-eval's own tasks takes some seconds, and a task's file needs none of them.
    needs_list = len(files) < len(names) or bool(folders)
    manager = TaskManager(include_path=folders, include_defaults=needs_list)
    for name in names:
        entry = manager.task_index.get(name)
        if entry is None and name not in files:
            raise UserError(
                f"`{name}` is no task's YAML file, and lm-eval has no such task. "
                "`lm_eval ls tasks` lists those that it has."
            )
        if entry and entry.cfg:  # This refuses most tasks before their data is fetched.
            _check_output_type(name, entry.cfg.get("output_type", _BY_LIKELIHOOD[0]))

    rows: dict[str, list[Any]] = {}
    for name in names:
        with _explaining_failure(name):
            loaded = manager.load([group_names.get(name, name)])
        for task in loaded["tasks"].values():
            _check_output_type(name, task.OUTPUT_TYPE)
        if loaded["groups"]:
            rows[next(iter(loaded["groups"]))] = list(loaded["tasks"].values())
        else:
            rows.update({task_name: [task] for task_name, task in loaded["tasks"].items()})
    return rows


def _group_in(file: str) -> str | None:
    """Return the name of the group that a YAML file defines, or None if it defines one task.

    Refuse a file that lacks a key, since lm-eval's own error would not name it.
    """
    try:
        # This loader builds no object, so it takes lm-eval's `!function` for plain text.
        settings = yaml.load(Path(file).read_bytes(), yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise UserError(f"The task {file} is not valid YAML: {error}") from None
    if not isinstance(settings, dict):
        settings = {}

    is_group = isinstance(settings.get("task"), list)
    needed = _KEYS_OF_A_TASK
    if is_group:
        needed = [("group",)]
    elif "include" in settings:
        needed = [("task",)]
    for alternatives in needed:
        if settings.keys().isdisjoint(alternatives):
            raise UserError(f"The task {file} has no `{'` or `'.join(alternatives)}`. Add one.")
    return settings["group"] if is_group else None


def _check_output_type(name: str, output_type: str) -> None:
    """Refuse a task that log-likelihoods can't answer."""
    if output_type == "loglikelihood_rolling":
        raise UserError(f"`{name}` has a perplexity, and no accuracy. Give its text as --text.")
    if output_type not in _BY_LIKELIHOOD:
        command = f"lm_eval --model vllm --model_args pretrained=EXPORT --tasks {shlex.quote(name)}"
        raise UserError(
            f"`{name}` generates text, and distquant scores only by likelihood. Run it in a "
            f"server, with the export's folder as EXPORT: {command}"
        )


@contextmanager
def _explaining_failure(name: str) -> Iterator[None]:
    """Turn a failure in a task's data, templates or code into a message that names the task."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # A task is a program, and may raise anything.
        is_local = Path(name).is_file()
        advice = "Check its file" if is_local else "With no network, run `distquant prepare` first"
        raise UserError(
            f"Can't load the task `{name}` ({type(error).__name__}: {first_line(error)}). {advice}."
        ) from None


def _instances_by_document(name: str, task: Any, options: EvalOptions) -> list[list[Any]]:
    """Have lm-eval write a task's prompts, and return its requests for each document."""
    own_shots = task.get_config("num_fewshot")
    # As in lm-eval, a task that states 0 shots keeps to that.
    shots = own_shots if options.shots is None or own_shots == 0 else options.shots
    with _explaining_failure(name):
        task.set_config(key="num_fewshot", value=shots or 0)
        task.set_fewshot_seed(seed=_FEW_SHOT_SEED)
        task.build_all_requests(limit=options.task_samples)
    by_document = groupby(task.instances, lambda instance: instance.doc_id)
    return [sorted(instances, key=lambda instance: instance.idx) for _, instances in by_document]


def _accuracy_metric(name: str, questions: list[_Question], request_count: int) -> str:
    """Return the accuracy that all of a row's tasks have, found by marking made-up answers."""
    any_answers = [(-1.0, False)] * request_count
    one_of_each_task = {id(question.task): question for question in questions}.values()
    with _explaining_failure(name):
        all_marks = [question.marks(any_answers) for question in one_of_each_task]
    for metric in _ACCURACIES:
        if all_marks and all(isinstance(marks.get(metric), Real) for marks in all_marks):
            return metric
    raise UserError(f"`{name}` has none of {', '.join(_ACCURACIES)} for each of its questions.")


def _tokenize(instances: list[Any], source: Source, trust_remote_code: bool) -> list[Request]:
    """Tokenize requests by lm-eval's own rules, as its Hugging Face backend does."""
    from lm_eval.api.model import TemplateLM

    tokenizer = source.tokenizer(trust_remote_code)
    prefix = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    prefix_text = tokenizer.decode(prefix)

    class Tokenizing(TemplateLM):
        """A model that answers each request with its tokens."""

        eot_token_id = prefix
        generate_until = None
        loglikelihood_rolling = None

        def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
            if add_special_tokens is None:
                add_special_tokens = not string.startswith(prefix_text)
            return tokenizer.encode(string, add_special_tokens=add_special_tokens, verbose=False)

        def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[Request]:
            return [Request(tuple(context), tuple(rest)) for _, context, rest in requests]

    requests = Tokenizing().loglikelihood(instances, disable_tqdm=True)
    for instance, request in zip(instances, requests, strict=True):
        if not request.context or not 0 < len(request.continuation) <= source.arch.max_positions:
            raise UserError(
                f"Question {instance.doc_id + 1} of `{instance.task_name}` has a prompt or an "
                "answer with no tokens, or an answer that is longer than the model's context."
            )
    check_tokens([[*request.context, *request.continuation] for request in requests], source)
    return requests
