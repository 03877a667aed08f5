"""Tasks on the ring, against lm-evaluation-harness with its own Hugging Face backend."""

import json
import socket

import local_tasks
import models
import numpy as np
import pytest
import torch
import yaml
from helpers import SMOL, distquant, distquant_process, refusal
from hub_standin import parquet, serve

import distquant as api
from distquant.engine.job import EMBEDDING, read_stage
from distquant.evaluation.tasks import Tasks
from distquant.model.branches import FAMILIES_WITH_BRANCHES, branch_reach
from distquant.model.formats.hub import locate
from distquant.model.opening import open_source
from distquant.model.runner import Runner
from distquant.quant.figures import TaskScore
from distquant.quant.questions import Request, request_batches

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def no_download_counts(monkeypatch):
    """lm-eval's own loading would report each data set's format to a server."""
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    texts = models.TEXTS[40:]
    return [
        local_tasks.endings_task(folder, texts, 12),
        local_tasks.next_word_task(folder, texts, 8),
    ]


@pytest.fixture(scope="module")
def run(tiny, data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    flags = ("--recipe", "w2", "--group-size", 32, "--rounding", "nearest")
    distquant("quantize", tiny("llama"), "--out", folder, *data, *flags)
    return folder


@pytest.fixture
def answers(monkeypatch):
    """Collect both models' answers to the requests, each time that tasks are marked."""
    collected = []
    original = Tasks.answers

    def recording(tasks, measured):
        collected.append(original(tasks, measured))
        return collected[-1]

    monkeypatch.setattr(Tasks, "answers", recording)
    return collected


def assert_agrees_with_lm_eval(model, export, tasks, scores, answers, **options):
    import lm_eval_hf

    for folder, ours, accuracy in zip(
        (model, export), answers, ("float_accuracy", "accuracy"), strict=True
    ):
        theirs = lm_eval_hf.evaluate(folder, tasks, **options)
        expected = []
        for task in scores.tasks:
            expected += [
                r for sample in theirs["samples"][task.task] for r in sample["filtered_resps"]
            ]
            assert getattr(task, accuracy) == theirs["results"][task.task][f"{task.metric},none"]
        assert np.abs(np.array(ours, float) - np.array(expected, float)).max() < 1e-3


def test_smollm2s_log_likelihoods_equal_lm_evals(tasks, answers, tmp_path):
    text = {"data": models.TEXTS, "samples": 8, "seq_len": 64}
    plain = {"recipe": "w4", "rounding": "nearest", "smooth": "none", "scales": "max"}
    job = api.quantize(SMOL, out=tmp_path, dtype="float32", **plain, **text, eval={"tasks": tasks})
    (scores,) = job.scores
    assert [(task.metric, task.questions) for task in scores.tasks] == [
        ("acc_norm", 12),
        ("acc", 8),
    ]
    assert scores.tasks[0].float_accuracy > 0.5
    assert_agrees_with_lm_eval(SMOL, job.exports[0], tasks, scores, answers[0])


def test_shots_and_contexts_that_are_cut_equal_lm_evals(tiny, run, answers, tmp_path):
    """With three shots, a prompt is longer than the model's 256 positions."""
    task = local_tasks.endings_task(tmp_path, models.TEXTS, 10, fewshot_split="test")
    scores = api.evaluate(run, tasks=[task], shots=3, task_samples=5)
    assert scores.tasks[0].questions == 5 and scores.seq_len == 256
    export = run / "exports/hf-w2"
    assert_agrees_with_lm_eval(
        tiny("llama"), export, [task], scores, answers[0], num_fewshot=3, limit=5
    )


def log_likelihoods(source, requests, reach):
    """Run requests through the float model's steps, and count the tokens that this took."""
    runner = Runner(source, torch.device("cpu"))
    arch = source.arch
    outside = runner.place_outer(
        read_stage(source, EMBEDDING) | read_stage(source, arch.blocks, True), source.dtype
    )
    blocks = [
        runner.block(index, source.block(index), source.dtype) for index in range(arch.blocks)
    ]
    batches, owners = request_batches(requests, arch.max_positions, reach, None)
    answers = []
    for batch in batches:
        branches = None if batch.branches is None else torch.tensor(batch.branches)
        states = runner.embed(outside, torch.tensor(batch.tokens), branches)
        for index, block in enumerate(blocks):
            states = runner.run(block, index, states, source.dtype)
        rows = runner.head_input(outside, states).flatten(0, 1)[batch.places]
        log_probs = runner.logits(rows @ source.outer("head.weight").T).log_softmax(-1)
        answers.append(log_probs[batch.asked_at, batch.asked_tokens])
    return np.bincount(owners, torch.cat(answers)), sum(batch.lengths.sum() for batch in batches)


@pytest.mark.parametrize("family", sorted(FAMILIES_WITH_BRANCHES))
@torch.no_grad()
def test_branches_share_a_context_and_change_no_answer(family, tiny):
    """The longer context is beyond the sliding window of each family that has one."""
    tokens = tuple(models.some_tokens(64)[0].tolist())
    endings = [tokens[50:54], tokens[54:55], tokens[55:60], tokens[60:63]]
    requests = [Request(tokens[:length], ending) for length in (10, 7, 40) for ending in endings]
    source = open_source(locate(str(tiny(family))))

    plain, plain_tokens = log_likelihoods(source, requests, reach=0)
    shared, shared_tokens = log_likelihoods(
        source, requests, branch_reach(source.arch, source.config)
    )
    np.testing.assert_allclose(shared, plain, atol=2e-4)
    assert plain_tokens - shared_tokens >= 3 * (10 + 7)


def test_recovery_has_a_paired_error_and_flips_count_both_ways():
    float_marks = [1] * 60 + [0] * 40
    marks = [0] * 5 + [1] * 55 + [1] * 2 + [0] * 38
    score = TaskScore.of("task", "acc", float_marks, marks)
    assert (score.recovery, score.flipped) == pytest.approx((0.95, 0.07))

    draws = np.random.default_rng(0).integers(100, size=(4000, 100))
    ratios = np.array(marks)[draws].mean(1) / np.array(float_marks)[draws].mean(1)
    assert score.recovery_stderr == pytest.approx(ratios.std(), rel=0.05)
    assert TaskScore.of("task", "acc", [0, 0], [0, 1]).recovery is None


@pytest.fixture(scope="module")
def own_answers(tiny, tmp_path_factory):
    """Return a task whose right answers are the float model's, so that any flip is a loss."""
    folder = tmp_path_factory.mktemp("own")
    import lm_eval_hf

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
        choices = {
            "doc_to_choice": list("XYZQJKW"),
            "doc_to_target": "label",
            "target_delimiter": "",
        }
        rows = [{"start": text[:40].strip(), "label": 0} for text in models.TEXTS[:40]]
        task = local_tasks.write_task(folder, "own", rows, output_type="multiple_choice", **choices)
        samples = lm_eval_hf.evaluate(tiny("llama"), [task])["samples"]["own"]
    for row, sample in zip(rows, samples, strict=True):
        row["label"] = int(np.argmax([answer for answer, _ in sample["filtered_resps"]]))
    return local_tasks.write_task(folder, "its_own", rows, output_type="multiple_choice", **choices)


def test_the_gate_the_json_the_card_and_the_report_have_tasks(run, own_answers, monkeypatch):
    def no_network(*_):
        raise AssertionError("a local task needs no network")

    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", True)
    monkeypatch.setattr(socket.socket, "connect", no_network)
    monkeypatch.setattr(socket, "getaddrinfo", no_network)
    command = ("eval", run, "--tasks", own_answers)
    failed = distquant(*command, "--min-recovery", "99%", "--json", status=3)
    printed = json.loads(failed.out)
    (task,) = printed["tasks"]
    assert printed["texts"] == [] and task["float_accuracy"] == 1
    assert task["recovery"] == task["accuracy"] == pytest.approx(1 - task["flipped"])
    assert "of the float model's accuracy in its_own, under --min-recovery 0.99" in failed.err

    card = (run / "exports/hf-w2/README.md").read_text()
    assert "| `its_own` | acc | 40 | 100.0% |" in card and "**failed** at 0.99" in card
    assert "its_own" in distquant(*command, "--min-recovery", 0.05).out
    distquant("report", run)
    assert f"{task['recovery']:.1%} ±" in (run / "report.html").read_text()


def test_the_float_model_runs_once_for_several_checkpoints(tiny, run, tasks, answers, tmp_path):
    folders = (run / "exports/hf-w2", tiny("llama"))
    command = ("eval", *folders, "--reference", tiny("llama"), "--out", tmp_path)
    output = distquant(*command, "--tasks", *tasks)
    assert output.err.count("Scoring: 5/5") == 1
    assert output.out.count("next_word") == 2
    (float_answers, quantized), (same_float_answers, unquantized) = answers
    assert float_answers == same_float_answers == unquantized != quantized


def test_a_group_is_one_row(run, tasks, tmp_path):
    members = [yaml.safe_load(task.read_text()) for task in tasks]
    (tmp_path / "both.yaml").write_text(yaml.safe_dump({"group": "both", "task": members}))
    (row,) = api.evaluate(run, tasks=[tmp_path / "both.yaml"]).tasks
    assert (row.task, row.metric, row.questions) == ("both", "acc", 20)


def test_what_is_refused_before_any_scoring(run, tiny, data, tmp_path):
    rows = [{"start": "One", "word": "two"}]
    generating = {"output_type": "generate_until", "doc_to_target": "word"}
    task = local_tasks.write_task(
        tmp_path, "talk", rows, **generating, metric_list=[{"metric": "exact_match"}]
    )
    message = refusal(
        "quantize", tiny("llama"), "--out", tmp_path / "run", *data, "--eval", f"tasks={task}"
    )
    assert f"lm_eval --model vllm --model_args pretrained=EXPORT --tasks {task}" in message

    broken = local_tasks.write_task(
        tmp_path, "broken", rows, output_type="loglikelihood", doc_to_target="{{nothing}}"
    )
    assert "Can't load the task" in refusal("eval", run, "--tasks", broken)
    assert "Add --tasks" in refusal("eval", run, *data, "--min-recovery", 0.9)
    assert "give a share" in refusal("eval", run, "--min-recovery", 99)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no `task`"),
        ("task: t\n", "has no `dataset_path`"),
        ("task: t\ndataset_path: json\n", "has no `test_split`"),
        ("task: [a, b]\n", "has no `group`"),
        ("task: t\n```\n", "line 2"),
    ],
)
def test_a_faulty_task_file_is_refused_with_its_cause(text, message, run, tmp_path):
    (tmp_path / "task.yaml").write_text(text)
    assert message in refusal("eval", run, "--tasks", tmp_path / "task.yaml")


def test_lm_evals_own_tasks_are_known_by_name(run):
    """This one is refused before its data is fetched."""
    assert "`gsm8k` generates text" in refusal("eval", run, "--tasks", "gsm8k")


def test_prepare_fetches_a_task_from_the_hub_for_a_job_with_no_network(tiny, tmp_path):
    starts = [text[:40].strip() for text in models.TEXTS[:6]]
    files = {"test.parquet": parquet(start=starts, word=["the"] * len(starts))}
    from_hub = {"dataset_path": "org/questions", "dataset_kwargs": None}
    task = local_tasks.write_task(
        tmp_path, "far", [], output_type="loglikelihood", doc_to_target="word", **from_hub
    )
    job = (tiny("llama"), "--out", tmp_path / "run", "--recipe", "w8", "--eval", f"tasks={task}")
    with serve({"org/questions": files}) as hub:
        variables = hub.environment(tmp_path / "cache")
        distquant_process("prepare", *job, **variables)
    printed = distquant_process("quantize", *job, "--json", **variables | {"HF_HUB_OFFLINE": "1"})
    (export,) = json.loads(printed.out)["exports"]
    assert export["scores"]["tasks"][0]["questions"] == len(starts)


def test_two_workers_give_the_scores_of_one(run, tiny, tasks):
    command = ("eval", run / "exports/hf-w2", "--reference", tiny("llama"), "--tasks", *tasks)
    one, two = (distquant_process(*command, "--json", "--workers", n).out for n in (1, 2))
    assert json.loads(two) == json.loads(one)
