"""tokenizer.model in both directions, against SentencePiece and Meta's own tokenizer."""

import io
import json
import shutil
from importlib.util import find_spec
from pathlib import Path

import models
import pytest
import sentencepiece
from helpers import distquant, refusal
from test_meta_source import as_meta_ships_it, convert
from transformers import AutoConfig, AutoTokenizer

from distquant.model.formats.meta.tokenizer import derive_ranks, side_file_folder

TEXTS = [*models.TEXTS[:40], "Größe: 12345 €\n\n\tdéjà  vu 😀 你好", "I'LL  go"]
METAS_RANKS = Path(find_spec("llama_models").origin).parent / "llama3/tokenizer.model"


@pytest.fixture(scope="module")
def pieces():
    """Return the bytes of a small SentencePiece model, trained with Llama 2's settings."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(models.TEXTS),
        model_writer=model,
        model_type="bpe",
        vocab_size=576,
        byte_fallback=True,
        split_digits=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    return model.getvalue()


@pytest.fixture
def meta_folder(tiny, tmp_path):
    """Return a Meta folder that has no tokenizer yet."""
    return as_meta_ships_it(convert(tiny(vocab_size=576), tmp_path / "llama/7B", "meta"))


@pytest.mark.parametrize("place", [".", ".."])
def test_a_sentencepiece_model_gives_the_same_tokens_once_converted(
    place, pieces, meta_folder, data, tmp_path
):
    (meta_folder / place / "tokenizer.model").write_bytes(pieces)
    distquant("quantize", meta_folder, "--out", tmp_path / "run", "--recipe", "int8", *data)
    folder = tmp_path / "run/exports/hf-int8"
    ours = AutoTokenizer.from_pretrained(folder)
    theirs = sentencepiece.SentencePieceProcessor(model_proto=pieces)
    assert ours(TEXTS)["input_ids"] == theirs.encode(TEXTS, add_bos=True)
    assert AutoConfig.from_pretrained(folder).eos_token_id == theirs.eos_id()
    assert (folder / "tokenizer.model").read_bytes() == pieces


def test_auto_picks_the_llama_2_layout_for_sentencepiece(pieces, meta_folder, tmp_path):
    (meta_folder / "tokenizer.model").write_bytes(pieces)
    auto = tmp_path / "auto"
    output = distquant("convert", meta_folder, "--to", "meta", "--shards", 2, "--out", auto)
    assert "load it with `Llama.build`" in output.out
    named = convert(
        meta_folder, tmp_path / "named", "meta", "--shards", 2, "--meta-layout", "llama2"
    )
    assert (auto / "checklist.chk").read_text() == (named / "checklist.chk").read_text()
    assert "rope_theta" not in json.loads((auto / "params.json").read_text())


def test_ranks_survive_a_trip_through_tokenizer_json(meta_folder, data, tmp_path):
    ranks = b"".join(METAS_RANKS.read_bytes().splitlines(keepends=True)[:320])
    (meta_folder / "tokenizer.model").write_bytes(ranks)
    distquant("quantize", meta_folder, "--out", tmp_path / "run", "--recipe", "int8", *data)
    folder = convert(meta_folder, tmp_path / "hf", "hf")
    config = AutoConfig.from_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    assert tokenizer("a")["input_ids"][0] == config.bos_token_id == 320
    assert tokenizer.decode(config.eos_token_id) == "<|end_of_text|><|eom_id|><|eot_id|>"
    (folder / "tokenizer.model").unlink()
    assert (convert(folder, tmp_path / "back", "meta") / "tokenizer.model").read_bytes() == ranks


@pytest.mark.slow
def test_llama_3s_real_tokenizer(tmp_path):
    from llama_models.llama3.tokenizer import Tokenizer

    shutil.copy(METAS_RANKS, tmp_path)
    (tmp_path / "params.json").touch()
    folder = side_file_folder(tmp_path, 128256)
    ours = AutoTokenizer.from_pretrained(folder)
    theirs = Tokenizer(METAS_RANKS)
    assert ours(TEXTS)["input_ids"] == [theirs.encode(t, bos=True, eos=False) for t in TEXTS]
    assert ours.get_added_vocab() == theirs.special_tokens
    assert derive_ranks(folder / "tokenizer.json") == METAS_RANKS.read_bytes()


def test_another_tokenizer_is_not_passed_off_as_llama_3s(tiny, tmp_path):
    output = distquant("convert", tiny(), "--to", "meta", "--out", tmp_path / "meta")
    assert not (tmp_path / "meta/tokenizer.model").exists()
    assert "no tokenizer.model" in output.out


@pytest.mark.parametrize("content", [None, b"", b"<html>403</html>", b"IQ== 0\nIg=="])
def test_a_missing_or_damaged_tokenizer_is_refused(content, meta_folder, data, tmp_path):
    if content is not None:
        (meta_folder / "tokenizer.model").write_bytes(content)
    message = refusal("quantize", meta_folder, "--out", tmp_path / "run", "--recipe", "int8", *data)
    words = "tokenizer" if content is None else "neither a SentencePiece model"
    assert words in message


@pytest.mark.parametrize(("vocab", "fits"), [(320, False), (640, True), (1024, False)])
def test_a_tokenizer_must_fit_but_for_padding(vocab, fits, pieces, tiny, tmp_path):
    folder = as_meta_ships_it(convert(tiny(vocab_size=vocab), tmp_path / "meta", "meta"))
    (folder / "tokenizer.model").write_bytes(pieces)
    command = ("quantize", folder, "--out", tmp_path / "run", "--export", "hf:w8")
    if fits:
        output = distquant(*command, "--export", "meta")
        assert "load it into `Transformer` of meta-llama/llama" in output.out
    else:
        assert f"has 576 tokens and the model {vocab}" in refusal(*command)
