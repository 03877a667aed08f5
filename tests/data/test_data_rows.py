"""Chats, token ids and packed rows give the tokens that transformers makes of their tidy form."""

import copy
import json

import datasets
import models
import numpy as np
import pytest
import torch
from byte_tokens import evaluation_windows
from tokenizers import processors

from distquant.config import DataOptions
from distquant.data import Texts, calibration_rows
from distquant.errors import UserError

TEMPLATE = (
    "{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}[{{ m.role }}]{{ '' + m.content }}"
    "{% if 'tool_calls' in m %}Calls: {% for call in m.tool_calls %}{{ call.function.name }}"
    "{% for key, value in call.function.arguments.items() %} {{ key }}={{ value }}{% endfor %}"
    "{% endfor %}{% endif %}{{ eos_token }}{% endfor %}"
)
TOOLS = [{"name": "weather", "parameters": {"minimum": 0.5}}]
ARGUMENTS = {"city": "Paris", "hours": 1.5}
FUNCTION = {"name": "weather", "arguments": ARGUMENTS}
AS_STRING = FUNCTION | {"arguments": json.dumps(ARGUMENTS)}
TIDY = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Will it rain?"},
    {"role": "assistant", "content": "", "tool_calls": [{"function": FUNCTION}]},
    {"role": "tool", "content": '{"rain": true}'},
    {"role": "assistant", "content": "Yes."},
]
SHAREGPT = [
    {"from": "human", "value": "Will it rain?"},
    {"from": "function_call", "value": json.dumps(FUNCTION)},
    {"from": "observation", "value": '{"rain": true}'},
    {"from": "gpt", "value": "Yes."},
]
PARTS = [{"type": "text", "text": "Will it "}, {"type": "image"}, {"type": "text", "text": "rain?"}]
HELLO = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]


def chat_tokenizer(template=TEMPLATE, adds_bos=True):
    tokenizer = copy.deepcopy(models.tokenizer())
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    if adds_bos:
        tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
            single="<s> $A", special_tokens=[("<s>", tokenizer.bos_token_id)]
        )
    tokenizer.chat_template = template
    return tokenizer


@pytest.fixture(scope="module")
def tokenizer():
    return chat_tokenizer()


@pytest.fixture
def read(tmp_path, tokenizer):
    """`read(*rows)` saves rows as JSON Lines, and returns the token ids that are read back."""

    def read(*rows, tokenizer=tokenizer, reader=calibration_rows, **options):
        file = tmp_path / "rows.jsonl"
        file.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return reader(DataOptions(data=str(file), **options), tokenizer)

    return read


def templated(tokenizer, messages, tools=None):
    return tokenizer.apply_chat_template(messages, tools, return_dict=False)


def in_capitals(message):
    capitalized = {key.title(): value for key, value in message.items()}
    return capitalized | {"Role": message["role"].upper()}


def tidy_except(number, **message):
    """Return the tidy chat with one message replaced, but for its role."""
    return [*TIDY[:number], {"role": TIDY[number]["role"], **message}, *TIDY[number + 1 :]]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": TIDY, "id": "a", "source": "a forum"},
        {"dialog": TIDY, "source": "a forum"},
        {"Messages": [in_capitals(message) for message in TIDY]},
        {"messages": json.dumps(TIDY), "tools": json.dumps(TOOLS)},
        {"messages": tidy_except(2, content=None, tool_calls=[{"function": AS_STRING}])},
        {"messages": tidy_except(2, tool_calls=json.dumps([AS_STRING]))},
        {"messages": tidy_except(2, function_call=AS_STRING)},
        {"messages": tidy_except(1, content=PARTS)},
        {"messages": tidy_except(3, content={"rain": True})},
        {"messages": tidy_except(4, content="Yes.", tool_calls=[], name=None)},
        {"conversations": SHAREGPT, "system": "Be brief.", "tools": json.dumps(TOOLS)},
    ],
)
def test_chats_as_they_are_published(read, tokenizer, row):
    row = {"tools": TOOLS} | row
    expected = templated(tokenizer, TIDY, TOOLS)
    assert "weather city=Paris hours=1.5" in tokenizer.decode(expected)
    assert read(row) == [expected]
    assert read(row, row, seq_len=20) == [expected[:20]] * 2


@pytest.mark.parametrize("way", ["to_parquet", "save_to_disk", "in memory"])
@pytest.mark.parametrize("mixed_types", [False, True])
def test_chats_that_went_through_datasets(tokenizer, tmp_path, way, mixed_types):
    other = tidy_except(
        2, content="", tool_calls=[{"function": {"name": "f", "arguments": {"n": 1}}}]
    )
    table = datasets.Dataset.from_list(
        [{"messages": chat} for chat in (TIDY, other)],
        on_mixed_types="use_json" if mixed_types else None,
    )
    if way == "in memory":
        data = Texts.of(table)
    else:
        data = str(tmp_path / "rows.parquet")
        getattr(table, way)(data)
    expected = [templated(tokenizer, chat) for chat in (TIDY, other)]
    assert calibration_rows(DataOptions(data=data), tokenizer) == expected


def test_one_file_may_hold_rows_of_every_kind(read, tokenizer):
    chat = templated(tokenizer, HELLO)
    text = tokenizer("Hello")["input_ids"]
    rows = [{"text": "Hello"}, {"messages": HELLO}, {"input_ids": [5, 6]}, HELLO]
    rows.append({"conversations": ["Hello", "Hi"]})
    expected = [text, chat, [5, 6], chat, chat]
    assert read(*rows) == expected
    sequence = [token for row in expected for token in row]
    windows = read(*rows, reader=evaluation_windows, samples=4, seq_len=11)
    assert windows == [sequence[start : start + 11] for start in range(0, 44, 11)]


@pytest.mark.parametrize("adds_bos", [False, True])
@pytest.mark.parametrize("opening", ["", "{{ bos_token }}", " {{ bos_token }}"])
def test_a_chat_has_one_bos_if_the_model_uses_one(read, opening, adds_bos):
    tokenizer = chat_tokenizer(opening + TEMPLATE.removeprefix("{{ bos_token }}"), adds_bos)
    (row,) = read({"messages": HELLO}, tokenizer=tokenizer)
    assert row.count(tokenizer.bos_token_id) == bool(opening or adds_bos)
    assert tokenizer.decode(row, skip_special_tokens=True).strip() == "[user]Hello[assistant]Hi"


def test_text_that_was_saved_from_the_template_has_one_bos(read, tokenizer):
    text = tokenizer.apply_chat_template(HELLO, tokenize=False)
    assert read({"text": text}) == [templated(tokenizer, HELLO)]


@pytest.mark.parametrize(
    ("body", "text"),
    [
        ("{{ '' + messages[2].tool_calls[0].function.arguments }}", json.dumps(ARGUMENTS)),
        ("{{ strftime_now('%d %b %Y') }}", "01 Jan 2025"),
    ],
)
def test_templates_that_take_strings_or_the_date(read, body, text):
    tokenizer = chat_tokenizer("{{ messages[1].content }}" + body, adds_bos=False)
    (row,) = read({"messages": TIDY}, tokenizer=tokenizer)
    assert tokenizer.decode(row) == "Will it rain?" + text


def test_a_template_that_reads_only_parts(read):
    template = (
        "{% for m in messages %}<{% for p in m.content %}{{ p.text }}{% endfor %}>{% endfor %}"
    )
    tokenizer = chat_tokenizer(template, adds_bos=False)
    assert tokenizer.decode(read({"messages": HELLO}, tokenizer=tokenizer)[0]) == "<Hello><Hi>"


def nested(depth):
    return [nested(depth - 1)] if depth else []


ONLY_USERS = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"


@pytest.mark.parametrize(
    ("template", "messages", "words"),
    [
        (None, HELLO, "has no chat template.*chat_template.jinja"),
        ("{{ raise_exception('Roles must alternate') }}", HELLO, "Roles must alternate"),
        (ONLY_USERS, [*HELLO, {"role": "client", "content": "Bye"}], "message 3.*`client`"),
        (TEMPLATE, [{"content": "Hello"}], "message 1, has no role"),
        (TEMPLATE, [{"role": "user", "said": "Hello"}], "no `content`, only `said`"),
        (
            TEMPLATE,
            tidy_except(2, tool_calls=[{"name": "f", "arguments": "{cut"}]),
            "not a JSON object",
        ),
        (TEMPLATE, tidy_except(2, tool_calls=[{"arguments": {}}]), "without a `name`"),
        (TEMPLATE, tidy_except(1, content=nested(100)), "nested over 100 deep"),
        (TEMPLATE, tidy_except(1, content="\ud83d"), "half of a Unicode"),
        (TEMPLATE, str(HELLO), "not a list in JSON"),
    ],
    ids=lambda value: str(value)[:16],
)
def test_a_chat_that_cannot_be_rendered_is_named(read, template, messages, words):
    with pytest.raises(UserError, match=f"rows.jsonl: `messages` in row 2.*{words}"):
        read({"messages": None}, {"messages": messages}, tokenizer=chat_tokenizer(template))


@pytest.mark.parametrize("pad", ["<|endoftext|>", "<pad>"])
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("masked", [False, True])
def test_padding_is_taken_off_token_ids(read, pad, side, masked):
    tokenizer = chat_tokenizer()
    tokenizer.add_special_tokens({"pad_token": pad})
    texts = [text + tokenizer.eos_token for text in ("Hi", "Hello to you all")]
    padded = tokenizer(texts, padding=True, padding_side=side, return_attention_mask=masked)
    rows = [dict(zip(padded, row, strict=True)) for row in zip(*padded.values(), strict=True)]
    expected = tokenizer(texts)["input_ids"]
    assert read(*rows, tokenizer=tokenizer) == read(dict(padded), tokenizer=tokenizer) == expected


def test_token_ids_in_every_container(read, tokenizer, tmp_path):
    expected = [[5, 6, 7], [8, 9]]
    file = tmp_path / "rows.csv"
    file.write_text('Input_IDs;Attention_Mask\n"[5, 6, 7]";[1,1,1]\n[8, 9, 9];[1, 1, 0]\n')
    in_memory = [
        expected,
        [np.array(row) for row in expected],
        [
            {"input_ids": torch.tensor([row]), "attention_mask": torch.ones(1, len(row))}
            for row in expected
        ],
    ]
    for data in (str(file), *map(Texts.of, in_memory)):
        assert calibration_rows(DataOptions(data=data), tokenizer) == expected
    assert (
        read(*({"tokens": row, "labels": [-100]} for row in expected), column="tokens") == expected
    )


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"input_ids": [5, 301]}, "holds 301.*from 0 to 300"),
        ({"input_ids": [5, -100]}, "holds -100"),
        ({"input_ids": [5, 1.5]}, "holds 1.5"),
        ({"input_ids": ["a", "b"]}, "holds a,"),
        ({"input_ids": "[5 6]"}, "not a list in JSON"),
        ({"input_ids": [5, 6], "attention_mask": [1]}, "2 tokens.*`attention_mask`"),
        ({"input_ids": [5, 6], "attention_mask": [1, 2]}, "zeros and ones"),
    ],
)
def test_wrong_token_ids_are_named(read, row, words):
    with pytest.raises(UserError, match=f"`input_ids` in row 2.*{words}"):
        read({"input_ids": [5]}, row)


def test_packing_fills_samples_and_starts_each_with_a_row(read, tokenizer, caplog):
    eos = tokenizer.eos_token_id
    rows = [[1, 2], [3, eos], [4, 5, 6], [7] * 9, [8]]
    assert read(*({"input_ids": row} for row in rows), pack=True, seq_len=7) == [
        [1, 2, eos, 3, eos, 4, 5],
        [7] * 7,
        [8, eos],
    ]
    assert "only 3 of the 512 packed samples" in caplog.text
    packs = read(*models.TEXTS, pack=True, samples=6, seq_len=400)
    assert [(len(pack), pack[0]) for pack in packs] == [(400, tokenizer.bos_token_id)] * 6
    joined = []
    for text in models.TEXTS:
        joined += [*tokenizer(text).input_ids, eos]
    assert packs[0] == joined[:400]


ASKED = [{"role": "user", "content": "Add\n\n1 and 2"}, {"role": "assistant", "content": "3"}]
SYSTEM = [{"role": "system", "content": "Be brief."}]


@pytest.mark.parametrize(
    ("row", "messages"),
    [
        ({"instruction": "Add", "input": "1 and 2", "output": "3"}, ASKED),
        ({"Instruction": "Add", "Context": "1 and 2", "Response": 3, "category": "sums"}, ASKED),
        ({"instruction": "Hello", "input": "", "output": "Hi"}, HELLO),
        ({"instruction": "Hello", "input": None, "output": "Hi"}, HELLO),
        ({"input": "Hello", "output": "Hi"}, HELLO),
        ({"prompt": "Hello", "completion": "Hi"}, HELLO),
        ({"prompt": HELLO[:1], "completion": HELLO[1:]}, HELLO),
        ({"prompt": HELLO[:1], "completion": "Hi"}, HELLO),
        ({"prompt": "Hello", "chosen": HELLO, "rejected": ASKED}, HELLO),
        ({"system_prompt": "Be brief.", "question": "Hello", "answer": "Hi"}, SYSTEM + HELLO),
        ({"query": "Hello", "response": "Hi", "history": [["Hello", "Hi"]]}, HELLO * 2),
        ({"prompt": "Hello", "completion": "Hi", "dialog": ASKED}, ASKED),
    ],
)
def test_a_prompt_and_its_reply_are_a_chat(read, tokenizer, row, messages):
    assert read(row) == [templated(tokenizer, messages)]
    assert read(row, row, seed=0) == [templated(tokenizer, messages)] * 2


def test_a_prompt_and_its_reply_give_way_to_text(read, tokenizer):
    row = {"prompt": "Hello", "completion": "Hi"}
    assert read(row, column="prompt") == [tokenizer("Hello").input_ids]
    assert read(row | {"text": "a"}, row) == [tokenizer("a").input_ids, templated(tokenizer, HELLO)]
    assert read(row, tokenizer=chat_tokenizer(None)) == [tokenizer("Hello\n\nHi").input_ids]
