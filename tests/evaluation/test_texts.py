"""Several test texts, the replies of chats, and KL's percentile and positions."""

import json
import shutil
from itertools import groupby

import models
import pytest
import torch
from helpers import SMOL, distquant, refusal
from transformers import AutoTokenizer

import distquant as api
from distquant.config import DataOptions
from distquant.data import Texts, evaluation_windows

END = "<|endoftext|>"
TURNS = (
    "{% for m in messages %}<|endoftext|>{{ m.role }}\n{{ m.content | trim }}"
    "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}"
    "<|endoftext|>\n{% endfor %}"
)
# Like Qwen3's, this one drops the reasoning of every reply but the last.
DROPS_REASONING = TURNS.replace(
    "m.content | trim", "m.content if loop.last else m.content.split('</think>')[-1].lstrip()"
)
PLAIN = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"function": {"name": "add", "arguments": {"a": 1}}}],
}


def chat(*turns):
    roles = ["user", "assistant"] * len(turns)
    return [{"role": role, "content": text} for role, text in zip(roles, turns, strict=False)]


def write_rows(path, column, rows):
    path.write_text("".join(json.dumps({column: row}) + "\n" for row in rows))
    return path


@pytest.mark.parametrize(
    ("template", "messages", "expected"),
    [
        (None, chat("Hi", "Hello there", "Who?", "Me"), ["Hello there<|im_end|>", "Me<|im_end|>"]),
        (TURNS, chat("Hello a", " a ", "More", "user"), [f"a{END}", f"user{END}"]),
        (PLAIN, chat("Hi", "Yes", "Sure?", "Quite"), [" Yes", " Quite"]),
        (
            DROPS_REASONING,
            chat("Hi", "<think>Hm</think> One", "And?", "<think>So</think> Two"),
            [f"One{END}", "So", f" Two{END}"],
        ),
        (TURNS, [*chat("Add it"), CALL], [f'add", "arguments": {{"a": 1}}}}{END}']),
        (TURNS, chat("Only a prompt"), [f"{END}user\nOnly a prompt{END}\n"]),
    ],
)
def test_a_chats_replies_are_found(template, messages, expected):
    tokenizer = AutoTokenizer.from_pretrained(f"{SMOL}-Instruct")
    tokenizer.chat_template = template or tokenizer.chat_template
    length = len(tokenizer.apply_chat_template(messages, return_dict=False))
    options = DataOptions(data=Texts.of([messages]), samples=1, seq_len=length)
    (window,) = evaluation_windows(options, tokenizer, replies_only=True)

    runs = groupby(zip(*window, strict=True), lambda pair: pair[1])
    scored = [[token for token, _ in pairs] for flag, pairs in runs if flag]
    assert tokenizer.batch_decode(scored) == expected


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny("llama"), tmp_path_factory.mktemp("model") / "model")
    (folder / "chat_template.jinja").write_text(TURNS)
    return folder


@pytest.fixture(scope="module")
def run(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    distquant("quantize", model, "--out", folder, "--recipe", "w8")
    return folder


@pytest.fixture(scope="module")
def prose(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("prose") / "prose.jsonl", "text", models.TEXTS[100:])


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    """Some prompts are longer than a window."""
    rows = [chat(text[:300], text[:40]) for text in models.TEXTS[150:]]
    return write_rows(tmp_path_factory.mktemp("chats") / "chats.jsonl", "messages", rows)


def by_transformers(model, run, windows):
    """Return each token's KL, and the quantized model's loss on each next token."""
    tokens = torch.tensor([window.tokens for window in windows])
    exact = models.load(model)(tokens).logits.log_softmax(-1)
    predicted = models.load(run / "exports/hf-w8")(tokens).logits.log_softmax(-1)
    losses = -predicted[:, :-1].gather(2, tokens[:, 1:, None])[..., 0]
    return (exact.exp() * (exact - predicted)).sum(-1).double(), losses


def test_the_percentile_and_the_positions_equal_those_by_transformers(model, run, prose):
    options = {"data": str(prose), "samples": 3, "seq_len": 200}
    kls, _ = by_transformers(
        model, run, evaluation_windows(DataOptions(**options), models.tokenizer())
    )
    (text,) = api.evaluate(run, **options).texts
    assert text.kl_p99 == pytest.approx(float(kls.quantile(0.99)), rel=0.02)
    spans = {"0-63": kls[:, :64], "64-127": kls[:, 64:128], "128-199": kls[:, 128:]}
    expected = {name: float(span.mean()) for name, span in spans.items()}
    assert text.kl_by_position == pytest.approx(expected, rel=0.02)


def test_only_replies_are_scored_unless_all_tokens_are_asked_for(model, run, chats):
    options = {"data": str(chats), "samples": 6, "seq_len": 64}
    tokenizer = AutoTokenizer.from_pretrained(model)
    windows = evaluation_windows(DataOptions(**options), tokenizer, replies_only=True)
    is_reply = torch.tensor([window.is_scored for window in windows]).bool()[:, 1:]
    assert len(windows) == 6 and is_reply.any(1).all() and not is_reply.all()
    kls, losses = by_transformers(model, run, windows)

    (text,) = api.evaluate(run, **options).texts
    assert text.replies_only
    assert text.kl == pytest.approx(float(kls[:, :-1][is_reply].mean()), rel=0.02)
    assert text.perplexity == pytest.approx(float(losses[is_reply].mean().exp()), rel=1e-4)

    (whole,) = api.evaluate(run, **options, all_tokens=True).texts
    kls, _ = by_transformers(model, run, evaluation_windows(DataOptions(**options), tokenizer))
    assert not whole.replies_only
    assert whole.kl == pytest.approx(float(kls.mean()), rel=0.02)


def test_each_text_has_its_own_row_and_limits(model, prose, chats, tmp_path):
    texts = [f"text={prose},max_kl=1,seq_len=200", f"text={chats},max_p99_kl=1e-9", "samples=3"]
    flags = [word for key in (*texts, "seq_len=64") for word in ("--eval", key)]
    command = ("quantize", model, "--out", tmp_path, "--recipe", "w8", *flags)
    failed = distquant(*command, "--json", status=3)
    on_prose, on_chats = json.loads(failed.out)["exports"][0]["scores"]["texts"]
    assert (on_prose["text"], on_prose["passed"]) == ("prose.jsonl (3 x 200)", True)
    assert (on_chats["text"], on_chats["passed"]) == ("chats.jsonl (3 x 64, replies)", False)
    assert "On chats.jsonl (3 x 64, replies), hf-w8 has a 99th percentile" in failed.err
    assert "prose.jsonl" not in failed.err

    card = (tmp_path / "exports/hf-w8/README.md").read_text()
    assert "| passed at 1 |" in card and "**failed** at 1e-09 for the percentile" in card
    assert "The replies in 3 windows" in card and "128-199: " in card
    assert "0.0000 " not in card

    # The config that the run has stored gives the same verdict.
    again = distquant("quantize", "--config", tmp_path / "config.yaml", status=3)
    assert again.out.count("KL, 99th percentile") == 2 and "KL by position" in again.out
    distquant("report", tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert "99th percentile" in page and "by position" in page


def test_checkpoints_get_a_table_for_each_text(model, run, prose, chats):
    texts = ("--data", prose, "--text", chats, "--samples", 2, "--seq-len", 64)
    printed = distquant("eval", run / "exports/hf-w8", "--reference", model, *texts).out
    assert "On prose.jsonl (2 x 64)," in printed and "On chats.jsonl (2 x 64, replies)," in printed


def test_a_sweeps_trials_are_scored_on_several_texts(model, prose, chats, tmp_path):
    small = {"samples": 2, "seq_len": 64}
    grid = {"recipe": ["w8", "fp8-dynamic"]}
    api.sweep(
        model=model, out=tmp_path, data=prose, **small, grid=grid, eval={"data": prose, **small}
    )
    rows = api.evaluate(tmp_path, text=[prose, chats], **small)
    assert [[text.replies_only for text in row.texts] for row in rows] == [[False, True]] * 2


def test_one_text_twice_is_refused(run, prose):
    assert "same tokens" in refusal("eval", run, "--data", prose, "--text", prose, "--seq-len", 64)
