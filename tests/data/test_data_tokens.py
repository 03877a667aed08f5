"""Samples and windows hold the tokens that the tokenizer gives for the whole text."""

import copy
import itertools
import json
import random
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from byte_tokens import evaluation_windows
from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from distquant.config import DataOptions
from distquant.data import Texts, calibration_rows
from distquant.data.shuffling import BUFFER_ROWS
from distquant.errors import UserError

SHARED = Path(__file__).resolve().parents[3] / "shared" / "data"
WORDS = ["the", "there", "other", "café", "=" * 30, "\n", "\n\n", "7", "quantization"]


def prose(seed, words):
    return " ".join(random.Random(seed).choices(WORDS, k=words))


@pytest.fixture(scope="module")
def tokenizer():
    """Train a byte-level BPE with a BOS and an EOS, no pad token, and truncation from the left."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = trainers.BpeTrainer(
        special_tokens=["<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator([prose(0, 500)], trainer)
    core.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=core, truncation_side="left", model_max_length=8
    )


def tokenize_rows(texts, options, tokenizer):
    return calibration_rows(replace(options, data=Texts.of(texts)), tokenizer)


def all_tokens(tokenizer, text):
    return tokenizer(text, verbose=False)["input_ids"]


def windows_of(ids, count, size):
    return [ids[n * size : (n + 1) * size] for n in range(count)]


@pytest.mark.parametrize("seq_len", [2, 50, 1500, 5000])
def test_rows_are_the_start_of_the_whole_tokenization(tokenizer, seq_len):
    texts = [prose(words, words) for words in (3, 49, 1200, 4000, 20_000)]
    rows = tokenize_rows(
        ["", " \n", *texts, "more"], DataOptions(samples=5, seq_len=seq_len), tokenizer
    )
    assert rows == [all_tokens(tokenizer, text)[:seq_len] for text in texts]


def test_the_tokenizer_is_left_as_it_was(tokenizer):
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.backend_tokenizer.enable_truncation(4, direction="left")
    before = tokenizer.backend_tokenizer.to_str()
    rows = tokenize_rows([prose(1, 30)], DataOptions(seq_len=20), tokenizer)
    assert tokenizer.backend_tokenizer.to_str() == before
    assert (tokenizer.pad_token, tokenizer.truncation_side) == (None, "left")
    assert rows == [all_tokens(tokenizer, prose(1, 30))[:20]]


def test_fewer_rows_are_used_with_a_warning(tokenizer, caplog):
    assert len(tokenize_rows(["a", "", "b"], DataOptions(), tokenizer)) == 2
    assert "only 2 of the 512" in caplog.text
    with pytest.raises(UserError, match="has no text"):
        tokenize_rows(["", " "], DataOptions(), tokenizer)


def test_a_seed_shuffles_the_same_way_from_a_bounded_buffer():
    def drawn(seed, texts, samples=4):
        options = DataOptions(samples=samples, seed=seed)
        rows = tokenize_rows(map(str, texts), options, lambda text, **_: {"input_ids": [int(text)]})
        return [row[0] for row in rows]

    endless = itertools.count()
    assert drawn(0, endless) == [8444, 7579, 4205, 2589]
    assert next(endless) <= BUFFER_ROWS + 4
    assert drawn(1, itertools.count()) != drawn(0, itertools.count())
    assert sorted(drawn(0, range(50), samples=50)) == list(range(50))


@pytest.mark.parametrize("reader", [calibration_rows, evaluation_windows])
@pytest.mark.parametrize(
    "row",
    ["a" * 10_000, {"input_ids": [7] * 5_000}],
    ids=["text", "ids"],
)
def test_the_shuffle_holds_only_so_many_bytes(reader, row, tokenizer, monkeypatch):
    monkeypatch.setattr("distquant.data.shuffling.BUFFER_BYTES", 1_500_000)
    taken = itertools.count()
    rows = Texts.of(row for _ in taken)
    assert len(reader(DataOptions(data=rows, samples=2, seq_len=8, seed=0), tokenizer)) == 2
    assert 148 <= next(taken) <= 153


def test_a_programs_tensors_are_shuffled_as_lists_are(tokenizer):
    ids = torch.arange(2, 42).view(10, 4)
    rows = [{"input_ids": row, "attention_mask": torch.tensor([0, 1, 1, 1])} for row in ids]
    options = DataOptions(samples=10, seed=1)
    drawn = tokenize_rows(rows, options, tokenizer)
    assert drawn == tokenize_rows(ids[:, 1:].tolist(), options, tokenizer)
    assert drawn != sorted(drawn)


def test_windows_are_cut_from_one_string(tokenizer, tmp_path):
    rows = [prose(row, row % 40) for row in range(800)]
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"text": row}) for row in rows))
    (tmp_path / "a.txt").write_text("".join(rows), encoding="utf-8")
    for name, text in (("a.jsonl", "\n\n".join(rows)), ("a.txt", "".join(rows))):
        ids = all_tokens(tokenizer, text)
        for count, size in ((1, 2), (7, 100), (20, 512)):
            options = DataOptions(data=str(tmp_path / name), samples=count, seq_len=size)
            assert evaluation_windows(options, tokenizer) == windows_of(ids, count, size)


def test_too_little_text_for_the_windows(tokenizer, tmp_path, caplog):
    file = tmp_path / "a.txt"
    file.write_text("the " * 25)
    windows = evaluation_windows(DataOptions(data=str(file), samples=5, seq_len=10), tokenizer)
    assert windows == windows_of(all_tokens(tokenizer, "the " * 25), 2, 10)
    assert "only 2 of the 5 windows" in caplog.text
    with pytest.raises(UserError, match=r"less than one window of 512.*--seq-len"):
        evaluation_windows(DataOptions(data=str(file)), tokenizer)
    file.write_text(" \n" * 100)
    with pytest.raises(UserError, match="has no text"):
        evaluation_windows(DataOptions(data=str(file), seq_len=2), tokenizer)


@pytest.mark.skipif(not SHARED.is_dir(), reason="needs ../shared")
def test_real_text(tokenizer):
    wiki = SHARED / "wikitext2-test.txt"
    news = SHARED / "cnn_dailymail.jsonl"
    ids = all_tokens(tokenizer, wiki.read_text(encoding="utf-8")[:100_000])
    windows = evaluation_windows(DataOptions(data=str(wiki), samples=8), tokenizer)
    assert windows == windows_of(ids, 8, 512)
    articles = [json.loads(line)["article"] for line in news.read_bytes().splitlines()[:16]]
    rows = calibration_rows(DataOptions(data=str(news), samples=16), tokenizer)
    assert rows == [all_tokens(tokenizer, article)[:512] for article in articles]
