"""Tasks for lm-evaluation-harness, written from local text."""

import json
import random

import yaml


def write_task(folder, name, rows, **settings):
    """Write a task's questions and its YAML file, and return the path of that file."""
    questions = folder / f"{name}.jsonl"
    questions.write_text("".join(json.dumps(row) + "\n" for row in rows))
    config = {
        "task": name,
        "dataset_path": "json",
        "dataset_kwargs": {
            "data_files": {"test": str(questions)},
            "cache_dir": str(folder / "cache"),
        },
        "test_split": "test",
        "doc_to_text": "{{start}}",
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
        **settings,
    }
    (folder / f"{name}.yaml").write_text(yaml.safe_dump(config))
    return folder / f"{name}.yaml"


def _split_texts(texts, count, start_words, ending_words):
    """Cut the first long enough texts into a start, and an ending that follows it."""
    long_enough = [
        text.split() for text in texts if len(text.split()) >= start_words + ending_words
    ]
    assert len(long_enough) >= count
    return [
        (" ".join(words[:start_words]), " ".join(words[start_words:][:ending_words]))
        for words in long_enough[:count]
    ]


def endings_task(folder, texts, count, start_words=12, ending_words=4, name="endings", **settings):
    """Write a task like HellaSwag: which of four endings of several words follows a start?"""
    pairs = _split_texts(texts, count, start_words, ending_words)
    generator = random.Random(0)
    rows = []
    for number, (start, ending) in enumerate(pairs):
        others = [other for _, other in pairs[:number] + pairs[number + 1 :]]
        choices = generator.sample(others, 3)
        choices.insert(number % 4, ending)
        rows.append({"start": start, "choices": choices, "label": number % 4})
    metrics = [
        {"metric": metric, "aggregation": "mean", "higher_is_better": True}
        for metric in ("acc", "acc_norm")
    ]
    choosing = {"doc_to_choice": "choices", "doc_to_target": "label", "metric_list": metrics}
    return write_task(folder, name, rows, output_type="multiple_choice", **choosing, **settings)


def next_word_task(folder, texts, count):
    """Write a task like LAMBADA: is the word that follows a start the most likely one?"""
    rows = [{"start": start, "word": word} for start, word in _split_texts(texts, count, 14, 1)]
    return write_task(
        folder, "next_word", rows, output_type="loglikelihood", doc_to_target=" {{word}}"
    )
