"""The bundles in Google's LiteRT-LM."""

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
CHAT_STYLES = dict.fromkeys(("gemma", "gemma2", "gemma3_text"), "trimming")
CHAT_STYLES["phi3"] = "closing"


def chat_ids(tokenizer, messages):
    """The runtime encodes what follows the start token as a text of its own, as Meta does."""
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    return tokenizer(text.removeprefix("<s>"))["input_ids"]


def spelled(tokenizer, ids):
    return "".join(tokenizer.convert_ids_to_tokens(ids)).replace("▁", " ")


def stripped(texts):
    """With a SentencePiece file, the runtime drops an answer's leading space."""
    return [text.lstrip() for text in texts]


def test_a_quantized_real_model_answers_a_question(text_file, tmp_path):
    flags = ("--data", text_file, "--samples", 4, "--seq-len", 64, "--dtype", "float32")
    path = export(INSTRUCT, tmp_path, *flags, "--alpha", 0.5, "--context-length", 256)
    assert path.stat().st_size < 145e6, "the tied head must share the embedding's bytes"
    assert not path.with_suffix(".task").exists()
    (answer,) = litert_lm(tmp_path, {"file": path, "chats": [turns(QUESTION)], "length": 40})
    assert answer["chats"][0][0]["text"].startswith("The capital of France is Paris")


def test_a_float_real_model_says_what_transformers_says(tmp_path):
    path = export(INSTRUCT, tmp_path, "--recipe", "float", "--context-length", 256)
    tokenizer, model = AutoTokenizer.from_pretrained(INSTRUCT), models.load(INSTRUCT)
    long = tokenizer.decode(tokenizer(" ".join(models.TEXTS[20:40]))["input_ids"][:150])
    prompts, follow_up = ["Once", "def add(a, b):\n    ", long], "And of Italy?"
    chats = [turns(QUESTION) + turns(follow_up), turns("Who are you?", system="You are a pirate.")]
    (answer,) = litert_lm(tmp_path, {"file": path, "prompts": prompts, "chats": chats})
    path.unlink()

    def said(ids):
        return tokenizer.decode(greedy(model, ids), skip_special_tokens=True)

    assert (answer["start"], answer["stops"]) == (None, [[tokenizer.eos_token_id]])
    assert answer["texts"] == [said(tokenizer(prompt)["input_ids"]) for prompt in prompts]
    (first, second), (pirate,) = answer["chats"]
    assert first["text"] == said(chat_ids(tokenizer, turns(QUESTION)))
    assert pirate["text"] == said(chat_ids(tokenizer, chats[1]))
    history = chat_ids(tokenizer, turns(QUESTION, first["text"], follow_up))
    assert second["text"] == said(history)
    assert second["tokens"] == len(history) + len(greedy(model, history))


def test_both_bundles_of_a_sentencepiece_model(tmp_path):
    folder = save_sentencepiece_model(tmp_path / "model", TEMPLATES["brackets"])
    path = export(folder, tmp_path / "run", "--recipe", "float")
    tokenizer, model = AutoTokenizer.from_pretrained(folder), models.load(folder)
    prompts, question = [text[:200] for text in models.TEXTS[:4]], "What is a class?"
    # A session encodes the suffix on its own, once it is asked to answer.
    encoded = ["a</s>b<|end|>", f"[INST] {question}", " [/INST]"]
    case = {"prompts": prompts, "framed": [question], "tokenize": encoded, "context": 256}
    cases = [case | {"file": file} for file in (path, path.with_suffix(".task"))]

    texts = [spelled(tokenizer, greedy(model, tokenizer(p)["input_ids"])) for p in prompts]
    assert " " in "".join(texts)
    for answer in litert_lm(tmp_path, *cases):
        assert (answer["start"], answer["stops"]) == (1, [[2]])
        assert {2, PIECES + 1} <= set(answer["ids"][0])
        assert stripped(answer["texts"]) == stripped(texts)
        reply = spelled(tokenizer, greedy(model, [1, *answer["ids"][1], *answer["ids"][2]]))
        assert stripped(answer["framed"]) == stripped([reply])


def test_conversations_follow_the_template(tmp_path):
    chats, cases, expected = [turns("Hello\n"), turns("Hello", system="Be kind.")], [], []
    for name, template in TEMPLATES.items():
        folder = save_sentencepiece_model(tmp_path / name, template)
        path = export(folder, tmp_path / f"{name}-run", "--recipe", "float")
        cases.append({"file": path, "chats": chats})
        tokenizer, model = AutoTokenizer.from_pretrained(folder), models.load(folder)
        prompts = [chat_ids(tokenizer, chat) for chat in chats]
        expected.append(
            [
                [{"text": spelled(tokenizer, greedy(model, p)), "tokens": len(p) + 12}]
                for p in prompts
            ]
        )
    assert [answer["chats"] for answer in litert_lm(tmp_path, *cases)] == expected


def test_the_runtime_rejects_a_tools_turn(tmp_path):
    folder = save_sentencepiece_model(tmp_path / "model", TEMPLATES["markers"])
    path = export(folder, tmp_path / "run", "--recipe", "float")
    chat = [*turns("Hello"), {"role": "tool", "content": "21"}]
    with pytest.raises(AssertionError, match="no format for the role tool"):
        litert_lm(tmp_path, {"file": path, "chats": [chat]})


def test_gemma_and_phi_say_what_transformers_says(tmp_path):
    """The prompts are longer than the sliding windows."""
    prompts, chat = [text[:100] for text in models.TEXTS[:3]], turns(" Hello ", system="Be kind.")
    cases, expected = [], []
    for name, style in CHAT_STYLES.items():
        folder = save_sentencepiece_model(tmp_path / name, TEMPLATES[style], name)
        path = export(folder, tmp_path / f"{name}-run", "--recipe", "float")
        cases.append({"file": path, "prompts": prompts, "chats": [chat]})
        cases.append({"file": path.with_suffix(".task"), "prompts": prompts, "context": 256})
        tokenizer, model = AutoTokenizer.from_pretrained(folder), models.load(folder)
        asked = [*tokenizer(prompts)["input_ids"], chat_ids(tokenizer, chat)]
        *texts, reply = (spelled(tokenizer, greedy(model, ids)) for ids in asked)
        assert any(len(set(text)) > 2 for text in texts), (
            "a model that repeats one token proves little"
        )
        expected.append((stripped(texts), [[{"text": reply, "tokens": len(asked[-1]) + 12}]]))
        expected.append((stripped(texts), []))
    answers = litert_lm(tmp_path, *cases)
    assert [(stripped(answer["texts"]), answer["chats"]) for answer in answers] == expected
    assert all((answer["start"], answer["stops"]) == (1, [[2], [PIECES + 1]]) for answer in answers)


def test_every_recipe_generates(data, tmp_path):
    asked = [(name, recipe) for name in CHAT_STYLES for recipe in ("int8", "w8", "w4")]
    asked += [
        ("llama", r) for r in ("int8", "w8 --context-length 16", "w4", "w4 --embedding-bits 4")
    ]
    cases = []
    for number, (name, recipe) in enumerate(asked):
        if not (folder := tmp_path / name).exists():
            save_sentencepiece_model(folder, name=name)
        flags = (*data, *small_groups(recipe), "--recipe", *recipe.split())
        path = export(folder, tmp_path / f"{number}", *flags)
        cases.append({"file": path, "prompts": ["The"], "length": 4})
        cases.append(cases[-1] | {"file": path.with_suffix(".task")})
    texts = stripped(answer["texts"][0] for answer in litert_lm(tmp_path, *cases))
    assert all(len(text) >= 3 for text in texts) and texts[::2] == texts[1::2]
