"""The bundles in Google's LiteRT-LM."""

from itertools import product

import models
import pytest
from helpers import SMOL, small_groups
from mediapipe_tools import (
    PIECES,
    TEMPLATES,
    export,
    greedy,
    litert_lm,
    save_sentencepiece_model,
    turns,
)
from transformers import AutoTokenizer

pytestmark = pytest.mark.slow

INSTRUCT = f"{SMOL}-Instruct"
QUESTION = "What is the capital of France?"
CHAT_STYLES = {
    "gemma": "trimming",
    "gemma2": "trimming",
    "gemma3_text": "trimming",
    "phi3": "closing",
}
ANSWER_LENGTH = 12  # Both `greedy` and `litert_lm` generate this many tokens by default.


def chat_ids(tokenizer, messages):
    """Return a chat's ids as the runtime finds them: it encodes what follows the start token."""
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    return tokenizer(text.removeprefix("<s>"))["input_ids"]


def spelled(tokenizer, ids):
    """Return the text of some tokens, with every space kept."""
    return "".join(tokenizer.convert_ids_to_tokens(ids)).replace("▁", " ")


def stripped(texts):
    """Strip leading spaces, which the runtime drops if it uses a SentencePiece file."""
    return [text.lstrip() for text in texts]


def expected_replies(tokenizer, model, chat):
    """Return what `litert_lm` should report for a chat with one message of the user's."""
    ids = chat_ids(tokenizer, chat)
    return [{"text": spelled(tokenizer, greedy(model, ids)), "tokens": len(ids) + ANSWER_LENGTH}]


def test_a_quantized_real_model_answers_a_question(text_file, tmp_path):
    flags = ("--data", text_file, "--samples", 4, "--seq-len", 64, "--dtype", "float32")
    path = export(INSTRUCT, tmp_path, *flags, "--alpha", 0.5, "--context-length", 256)
    assert path.stat().st_size < 145e6, "the tied head must share the embedding's bytes"
    assert not path.with_suffix(".task").exists()
    (answer,) = litert_lm(tmp_path, {"file": path, "chats": [turns(QUESTION)], "length": 40})
    assert answer["chats"][0][0]["text"].startswith("The capital of France is Paris")


def test_a_float_real_model_says_what_transformers_says(tmp_path):
    path = export(INSTRUCT, tmp_path, "--recipe", "float", "--context-length", 256)
    tokenizer = AutoTokenizer.from_pretrained(INSTRUCT)
    model = models.load(INSTRUCT)
    long_ids = tokenizer(" ".join(models.TEXTS[20:40]))["input_ids"][:150]
    prompts = ["Once", "def add(a, b):\n    ", tokenizer.decode(long_ids)]
    follow_up = "And of Italy?"
    chats = [turns(QUESTION) + turns(follow_up), turns("Who are you?", system="You are a pirate.")]
    (answer,) = litert_lm(tmp_path, {"file": path, "prompts": prompts, "chats": chats})
    path.unlink()

    def transformers_answer(ids):
        return tokenizer.decode(greedy(model, ids), skip_special_tokens=True)

    assert (answer["start"], answer["stops"]) == (None, [[tokenizer.eos_token_id]])
    assert answer["texts"] == [
        transformers_answer(tokenizer(prompt)["input_ids"]) for prompt in prompts
    ]
    (first, second), (pirate,) = answer["chats"]
    assert first["text"] == transformers_answer(chat_ids(tokenizer, turns(QUESTION)))
    assert pirate["text"] == transformers_answer(chat_ids(tokenizer, chats[1]))
    history = chat_ids(tokenizer, turns(QUESTION, first["text"], follow_up))
    assert second["text"] == transformers_answer(history)
    assert second["tokens"] == len(history) + len(greedy(model, history))


def test_both_bundles_of_a_sentencepiece_model(tmp_path):
    folder = save_sentencepiece_model(tmp_path / "model", TEMPLATES["brackets"])
    path = export(folder, tmp_path / "run", "--recipe", "float")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = models.load(folder)
    prompts = [text[:200] for text in models.TEXTS[:4]]
    question = "What is a class?"
    # A session encodes the suffix on its own, once it is asked to answer.
    encoded = ["a</s>b<|end|>", f"[INST] {question}", " [/INST]"]
    case = {"prompts": prompts, "framed": [question], "tokenize": encoded, "context": 256}
    cases = [case | {"file": file} for file in (path, path.with_suffix(".task"))]

    texts = [spelled(tokenizer, greedy(model, ids)) for ids in tokenizer(prompts)["input_ids"]]
    assert " " in "".join(texts)
    for answer in litert_lm(tmp_path, *cases):
        assert (answer["start"], answer["stops"]) == (1, [[2]])
        assert {2, PIECES + 1} <= set(answer["ids"][0])
        assert stripped(answer["texts"]) == stripped(texts)
        reply = spelled(tokenizer, greedy(model, [1, *answer["ids"][1], *answer["ids"][2]]))
        assert stripped(answer["framed"]) == stripped([reply])


def test_conversations_follow_the_template(tmp_path):
    chats = [turns("Hello\n"), turns("Hello", system="Be kind.")]
    cases = []
    expected = []
    for name, template in TEMPLATES.items():
        folder = save_sentencepiece_model(tmp_path / name, template)
        path = export(folder, tmp_path / f"{name}-run", "--recipe", "float")
        cases.append({"file": path, "chats": chats})
        tokenizer = AutoTokenizer.from_pretrained(folder)
        model = models.load(folder)
        expected.append([expected_replies(tokenizer, model, chat) for chat in chats])
    assert [answer["chats"] for answer in litert_lm(tmp_path, *cases)] == expected


def test_the_runtime_rejects_a_tools_turn(tmp_path):
    folder = save_sentencepiece_model(tmp_path / "model", TEMPLATES["markers"])
    path = export(folder, tmp_path / "run", "--recipe", "float")
    chat = [*turns("Hello"), {"role": "tool", "content": "21"}]
    with pytest.raises(AssertionError, match="no format for the role tool"):
        litert_lm(tmp_path, {"file": path, "chats": [chat]})


def test_gemma_and_phi_say_what_transformers_says(tmp_path):
    """The prompts are longer than the sliding windows."""
    prompts = [text[:100] for text in models.TEXTS[:3]]
    chat = turns(" Hello ", system="Be kind.")
    cases = []
    expected = []
    for name, style in CHAT_STYLES.items():
        folder = save_sentencepiece_model(tmp_path / name, TEMPLATES[style], name)
        path = export(folder, tmp_path / f"{name}-run", "--recipe", "float")
        cases.append({"file": path, "prompts": prompts, "chats": [chat]})
        cases.append({"file": path.with_suffix(".task"), "prompts": prompts, "context": 256})
        tokenizer = AutoTokenizer.from_pretrained(folder)
        model = models.load(folder)
        texts = [spelled(tokenizer, greedy(model, ids)) for ids in tokenizer(prompts)["input_ids"]]
        # A model that only repeats one token would prove little.
        assert any(len(set(text)) > 2 for text in texts)
        expected.append((stripped(texts), [expected_replies(tokenizer, model, chat)]))
        expected.append((stripped(texts), []))
    answers = litert_lm(tmp_path, *cases)
    assert [(stripped(answer["texts"]), answer["chats"]) for answer in answers] == expected
    assert all((answer["start"], answer["stops"]) == (1, [[2], [PIECES + 1]]) for answer in answers)


def test_every_recipe_generates(data, tmp_path):
    llama_recipes = ("int8", "w8 --context-length 16", "w4", "w4 --embedding-bits 4")
    other_recipes = ("int8", "w8", "w4 --rounding nearest")
    jobs = [*product(CHAT_STYLES, other_recipes), *product(["llama"], llama_recipes)]
    for name in (*CHAT_STYLES, "llama"):
        save_sentencepiece_model(tmp_path / name, name=name)

    cases = []
    for number, (name, recipe) in enumerate(jobs):
        flags = (*data, *small_groups(recipe), "--recipe", *recipe.split())
        path = export(tmp_path / name, tmp_path / f"{number}", *flags)
        for bundle in (path, path.with_suffix(".task")):
            cases.append({"file": bundle, "prompts": ["The"], "length": 4})

    texts = stripped(answer["texts"][0] for answer in litert_lm(tmp_path, *cases))
    assert all(len(text) >= 3 for text in texts)
    litertlm_texts = texts[::2]
    task_texts = texts[1::2]
    assert litertlm_texts == task_texts
