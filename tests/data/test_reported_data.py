"""distquant is free of the faults in data and tokenizers that other quantizers' users reported."""

import json
import shutil

import models
import pytest
import torch
from helpers import distquant, refusal
from safetensors.torch import load_file
from transformers import AutoTokenizer

from distquant.base.paths import statistics_file
from distquant.store.calibration import stored_calibration
from distquant.store.run import read_run

pytestmark = pytest.mark.usefixtures("any_text")
SLOW = pytest.mark.slow
UNEQUAL = ["Hi there", models.TEXTS[0][:150], "a"]


def save_rows(folder, rows):
    file = folder / "rows.jsonl"
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def calibrated_on(run):
    return stored_calibration(read_run(run), None, []).rows


def test_a_tokenizer_needs_no_pad_token_and_gets_none(tiny, tmp_path):
    distquant("quantize", tiny(), "--out", tmp_path / "run", "--data", save_rows(tmp_path, UNEQUAL))
    export = tmp_path / "run/exports/hf-fp8"
    assert calibrated_on(tmp_path / "run") == models.tokenizer()(UNEQUAL)["input_ids"]
    assert AutoTokenizer.from_pretrained(export).pad_token is None
    assert (export / "tokenizer.json").read_bytes() == (tiny() / "tokenizer.json").read_bytes()
    exported = json.loads((export / "tokenizer_config.json").read_text())
    original = json.loads((tiny() / "tokenizer_config.json").read_text())
    # An export respells these two keys, so that transformers 4 can load it.
    ignored = dict.fromkeys(("tokenizer_class", "model_input_names"))
    assert exported | ignored == original | ignored


@pytest.mark.parametrize(
    ("batch_size", "padded_rows"),
    [pytest.param(1, False, marks=SLOW), pytest.param(3, False, marks=SLOW), (3, True)],
)
def test_padding_is_no_part_of_the_statistics(tiny, tmp_path, batch_size, padded_rows):
    rows = models.tokenizer()(UNEQUAL)["input_ids"]
    padded = [
        {"input_ids": [319] * 9 + row, "attention_mask": [0] * 9 + [1] * len(row)} for row in rows
    ]
    flags = ("--data", save_rows(tmp_path, padded if padded_rows else UNEQUAL))
    distquant("quantize", tiny(), "--out", tmp_path / "run", *flags, "--batch-size", batch_size)

    model = models.load(tiny())
    layer_inputs = []
    last_layer = model.model.layers[2].mlp.down_proj
    last_layer.register_forward_pre_hook(lambda _, inputs: layer_inputs.append(inputs[0][0]))
    values = [model(torch.tensor([row])).past_key_values.layers[2].values[0] for row in rows]
    # The statistics leave out each row's first token.
    later = torch.cat([inputs[1:] for inputs in layer_inputs])

    stored = load_file(tmp_path / "run" / statistics_file(2))
    torch.testing.assert_close(stored["mlp_out.absmax"], later.abs().amax(0))
    torch.testing.assert_close(stored["mlp_out.mean_square"], later.square().mean(0))
    torch.testing.assert_close(stored["v_absmax"], torch.cat(values, 1).abs().amax(1))


@pytest.mark.parametrize(
    "texts", [pytest.param(models.TEXTS[:10], marks=SLOW), ["a"]], ids=["ten rows", "one token"]
)
def test_fewer_rows_than_asked_for_are_used_and_counted(tiny, tmp_path, texts):
    flags = ("--data", save_rows(tmp_path, texts), "--seq-len", 32, "--recipe", "int8-static")
    output = distquant("quantize", tiny(), "--out", tmp_path / "run", *flags)
    assert f"only {len(texts)} of the 512" in output.err
    assert f"{len(texts)} samples" in output.out
    record = read_run(tmp_path / "run").calibration
    lengths = [min(len(row), 32) for row in models.tokenizer()(texts)["input_ids"]]
    assert (record.samples, record.tokens) == (len(texts), sum(lengths))


BLANK = [
    *({"text": text} for text in ("", " \n", None)),
    {"messages": []},
    {"messages": [{"role": "user", "content": " "}]},
    {"input_ids": []},
    {"input_ids": [5, 5], "attention_mask": [0, 0]},
]


@pytest.mark.parametrize("rows", [[], BLANK], ids=["no rows", "blank rows"])
def test_empty_data_is_refused_before_the_work(tiny, tmp_path, rows):
    flags = ("--out", tmp_path / "run", "--data", save_rows(tmp_path, rows))
    assert "rows.jsonl has no text" in refusal("quantize", tiny(), *flags)
    assert not (tmp_path / "run").exists()


def test_blank_rows_do_not_count_as_samples(tiny, tmp_path):
    file = save_rows(tmp_path, [*BLANK, "One", *BLANK, "Two", "Three"])
    distquant("prepare", tiny(), "--out", tmp_path / "run", "--data", file, "--samples", 2)
    assert calibrated_on(tmp_path / "run") == models.tokenizer()(["One", "Two"])["input_ids"]


def test_tool_arguments_in_a_string_reach_the_template_as_a_mapping(tiny, tmp_path):
    def chat(arguments):
        call = {"type": "function", "function": {"name": "add", "arguments": arguments}}
        answer = {"role": "assistant", "content": None, "tool_calls": [call]}
        return {"messages": [{"role": "user", "content": "Sum"}, answer]}

    model = shutil.copytree(tiny(), tmp_path / "model")
    tokenizer = AutoTokenizer.from_pretrained(model, bos_token="<s>", add_bos_token=True)
    tokenizer.chat_template = (
        "{{ bos_token }}{% for m in messages %}{{ m.content }}{% for call in m.tool_calls %}"
        "{% for key, value in call.function.arguments | items %} {{ key }}={{ value }}"
        "{% endfor %}{% endfor %}{% endfor %}"
    )
    tokenizer.save_pretrained(model)
    assert tokenizer.decode(tokenizer("Sum")["input_ids"]) == "<s>Sum"
    job = ("quantize", model, "--out", tmp_path / "run", "--data")
    message = refusal(*job, save_rows(tmp_path, [chat("{}"), chat("a is 1")]))
    assert "row 2" in message
    assert "`arguments` are not a JSON object" in message
    distquant(*job, save_rows(tmp_path, [chat('{"a": 1, "b": 2}')]))
    assert tokenizer.batch_decode(calibrated_on(tmp_path / "run")) == ["<s>Sum a=1 b=2"]
