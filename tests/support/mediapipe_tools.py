"""A SentencePiece model, chat templates in the common styles, and a call to LiteRT-LM."""

import functools
import io
import itertools
import json
import subprocess
import sys
from unittest.mock import patch

import models
import sentencepiece
import torch
from helpers import ROOT, distquant
from transformers import AutoTokenizer

from distquant.writers import mediapipe_bins

PIECES = 200
ADDED = ("<|turn|>", "<|end|>")

TEMPLATES = {
    # A default system prompt, text after the stop token, and characters that need escaping.
    "markers": (
        "{{ bos_token }}{% if messages[0].role != 'system' %}"
        '<|turn|>system\nBe "brief" \\ {{ "{{ é }}" }} 100%s<|end|>\n{% endif %}'
        "{% for m in messages %}{{ '<|turn|>' + m.role + '\n' + m.content + '<|end|>\n' }}"
        "{% endfor %}{% if add_generation_prompt %}{{ '<|turn|>assistant\n' }}{% endif %}"
    ),
    # The system prompt is inside the first turn, and every turn has a start token.
    "brackets": (
        "{% for m in messages %}{% if m.role == 'system' %}"
        "{{ bos_token + '[INST] <<SYS>>\n' + m.content + '\n<</SYS>>\n\n' }}"
        "{% elif m.role == 'user' %}{% if loop.first or loop.previtem.role != 'system' %}"
        "{{ bos_token + '[INST] ' }}{% endif %}{{ m.content + ' [/INST]' }}"
        "{% else %}{{ ' ' + m.content + ' ' + eos_token }}{% endif %}{% endfor %}"
    ),
    # The last answer alone gets a reasoning block, and the answer to come is opened unasked.
    "thinking": (
        "{{ bos_token }}{% for m in messages %}{{ '<|turn|>' + m.role + '\n' }}"
        "{% if m.role == 'assistant' and loop.last %}<think></think>{% endif %}"
        "{{ m.content + '<|end|>' }}{% endfor %}{{ '<|turn|>assistant\n' }}"
    ),
    # As in Gemma 3: turns are trimmed, and the system prompt, which is not, leads the first one.
    "trimming": (
        "{{ bos_token }}{% for m in messages %}{% if m.role == 'system' %}"
        "{{ '<|turn|>user\n' + m.content + '\n\n' }}{% else %}"
        "{% if loop.first or loop.previtem.role != 'system' %}"
        "{{ '<|turn|>' + m.role.replace('assistant', 'model') + '\n' }}{% endif %}"
        "{{ m.content | trim + '<|end|>\n' }}{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|turn|>model\n' }}{% endif %}"
    ),
    # As in Phi-3: a finished chat ends in a token that begins as the next turn's marker does.
    "closing": (
        "{{ bos_token }}{% for m in messages %}"
        "{{ '<|turn|>' + m.role + '\n' + m.content + '<|end|>\n' }}{% endfor %}"
        "{{ '<|turn|>assistant\n' if add_generation_prompt else eos_token }}"
    ),
}


@functools.cache
def _train_sentencepiece(is_gemma):
    """Return a small SentencePiece file. Gemma's kind puts no space before a text."""
    trained = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*models.TEXTS, *TEMPLATES.values()]),
        model_writer=trained,
        model_type="bpe",
        vocab_size=PIECES,
        character_coverage=1.0,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        num_threads=1,
        minloglevel=2,
        add_dummy_prefix=not is_gemma,
    )
    return trained.getvalue()


def save_sentencepiece_model(folder, template=None, name="llama"):
    """Save a model whose tokenizer is a `tokenizer.model`, with two tokens added later."""
    is_gemma = name.startswith("gemma")
    sizes = {"vocab_size": PIECES + len(ADDED), "bos_token_id": 1, "eos_token_id": 2}
    model = models.random_model(name, **sizes)
    special_tokens = [0, 1, 2, PIECES, PIECES + 1]
    model.lm_head.weight[special_tokens] *= 0.01  # The model then never generates one.
    if is_gemma:  # Otherwise its tied head sees its own scaled row, and repeats the last token.
        model.lm_head.weight *= 0.02
    model.save_pretrained(folder)

    (folder / "tokenizer.model").write_bytes(_train_sentencepiece(is_gemma))
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
    if is_gemma:
        settings.update(
            tokenizer_class="GemmaTokenizer",
            bos_token="<s>",
            eos_token="</s>",
            pad_token="<unk>",
            mask_token="<unk>",
        )
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(list(ADDED), special_tokens=True)
    if name == "gemma3_text":  # As in the published model, this token has no embedding row.
        tokenizer.add_tokens(["<image_soft_token>"], special_tokens=True)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return folder


def any_size_combines():
    """Return a context in which mediapipe-bins takes tiny models, unlike Google's library."""
    return patch.object(mediapipe_bins, "check_sizes", lambda arch: None)


def export(model, run, *flags):
    """Export a model to the mediapipe target, and return the path of its `.litertlm`."""
    distquant("quantize", model, "--out", run, "--export", "mediapipe", *flags)
    (path,) = run.glob("exports/*/model.litertlm")
    return path


def litert_lm(folder, *cases):
    """Return LiteRT-LM's answer to each case. `oracles/litert_lm_answers.py` describes both."""
    answers = folder / "answers.json"
    command = [sys.executable, ROOT / "tests/support/oracles/litert_lm_answers.py", answers]
    request = json.dumps(cases, default=str)
    done = subprocess.run(command, input=request, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(answers.read_text())


def greedy(model, ids, length=12):
    """Return the tokens that transformers generates greedily after `ids`."""
    output = model.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=length)
    return output[0, len(ids) :].tolist()


def turns(*texts, system=None):
    """Return messages that alternate between the user and the model, after any system prompt."""
    messages = []
    if system is not None:
        messages.append({"role": "system", "content": system})
    for role, text in zip(itertools.cycle(("user", "assistant")), texts):
        messages.append({"role": role, "content": text})
    return messages
