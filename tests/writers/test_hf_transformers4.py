"""transformers 4.57, which some servers pin, reads from an export what 5 reads from its source."""

import json
import os
import subprocess
from pathlib import Path

import models
import pytest
import torch
import transformers
from environments import python_of
from helpers import digests, distquant, relative_error
from mediapipe_tools import any_size_combines
from oracles import transformers4
from tokenizers import Tokenizer, pre_tokenizers, processors

pytestmark = pytest.mark.slow

FACTORS = {"short_factor": [1.0, 1.1, 1.2, 1.3], "long_factor": [2.0, 3.0, 4.0, 5.0]}
TRAINED = {"original_max_position_embeddings": 32}
LONGROPE = {"rope_type": "longrope", "rope_theta": 500.0, **FACTORS, **TRAINED}
HALF_ROTATED = {"short_factor": [1.0, 1.1], "long_factor": [2.0, 3.0], "partial_rotary_factor": 0.5}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ROPES = {
    "phi3-long": ("phi3", LONGROPE),
    "phi3-long-factor": ("phi3", LONGROPE | {"factor": 8.0}),
    "phi3-long-partial": ("phi3", LONGROPE | HALF_ROTATED),
    "llama-long": ("llama", LONGROPE | {"factor": 3.0}),
    "llama-llama3": ("llama", LLAMA3 | TRAINED),
    "mistral-dynamic": ("mistral", {"rope_type": "dynamic", "factor": 2.0}),
    "qwen3-yarn": ("qwen3", {"rope_type": "yarn", "factor": 8.0, **TRAINED}),
    "qwen2-yarn-no-factor": ("qwen2", {"rope_type": "yarn", "factor": None, **TRAINED}),
    "falcon-linear": ("falcon-7b", {"rope_type": "linear", "factor": 2.0}),
    "mixtral-theta": ("mixtral", {"rope_type": "default"}),
}
TEXTS = ["the value of a name", " a <tool> is<|end|> in <image>"]


@pytest.fixture(scope="module")
def in_4():
    """`in_4(function, folder, input)` runs a function of oracles/transformers4.py in 4.57."""
    command = [python_of("transformers4"), transformers4.__file__, Path(torch.__file__).parents[1]]
    env = os.environ | {"HF_HUB_OFFLINE": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=env, **pipes) as oracle:

        def call(function, folder, argument=None):
            print(json.dumps([function, str(folder), argument]), file=oracle.stdin, flush=True)
            answer = json.loads(oracle.stdout.readline())
            assert "value" in answer, answer["error"]
            return answer["value"]

        yield call


def export(model, out, target="hf:float"):
    distquant("quantize", model, "--out", out, "--export", target, "--smooth", "none")
    (folder,) = (out / "exports").iterdir()
    return folder


def save_with_rope(name, rope, folder):
    trained = TRAINED if name == "phi3" else {}
    return models.save_model(name, folder, rope_parameters={"rope_theta": 500.0} | rope, **trained)


def logits_in_5(folder, tokens):
    model = models.load(folder)
    if model.config.model_type == "gemma2":  # Other kernels leave out its cap on attention scores.
        model.set_attn_implementation("eager")
    return model(tokens).logits


def check_logits(model, folder, in_4):
    """Assert that an export gives its source's logits in both versions of transformers."""
    for length in (24, 48):  # One is within the trained length, and one is past it.
        tokens = models.some_tokens(length)
        want = logits_in_5(model, tokens)
        assert relative_error(torch.tensor(in_4("logits", folder, tokens.tolist())), want) < 1e-5
        assert relative_error(logits_in_5(folder, tokens), want) < 1e-6


@pytest.mark.parametrize("name", models.CONFIGS)
def test_every_family_gives_the_same_logits(name, in_4, tiny, tmp_path):
    check_logits(tiny(name), export(tiny(name), tmp_path), in_4)


@pytest.mark.parametrize("case", ROPES)
def test_every_kind_of_rope_gives_the_same_logits(case, in_4, tmp_path):
    model = save_with_rope(*ROPES[case], tmp_path / "model")
    check_logits(model, export(model, tmp_path / "run"), in_4)


def test_new_rope_settings_under_the_old_key(in_4, tmp_path):
    model = save_with_rope("llama", LLAMA3 | TRAINED, tmp_path / "model")
    rope = json.loads((model / "config.json").read_text())["rope_parameters"]
    models.edit_config(model, rope_parameters=None, rope_scaling=rope)
    check_logits(model, export(model, tmp_path / "run"), in_4)


@pytest.mark.parametrize("setting", [{"factor": 3.0}, {"attention_factor": 1.5}])
def test_a_phi3_that_4_cannot_express_is_refused_there_and_right_in_5(setting, in_4, tmp_path):
    model = save_with_rope("phi3", LONGROPE | setting, tmp_path / "model")
    folder = export(model, tmp_path / "run")
    tokens = models.some_tokens()
    assert relative_error(logits_in_5(folder, tokens), logits_in_5(model, tokens)) < 1e-6
    with pytest.raises(AssertionError, match="three fields"):
        in_4("rope", folder)


def test_the_config_beside_an_engines_tokenizer(in_4, tmp_path):
    model = save_with_rope("phi3", LONGROPE, tmp_path / "model")
    folder = export(model, tmp_path / "run", "tensorrt-llm:float")
    assert in_4("rope", folder / "tokenizer") == [500.0, {"type": "longrope", **FACTORS}]


def byte_level(kind, **settings):
    """Build a tokenizer of this class on the tests' byte-level vocabulary."""
    model = json.loads(models.tokenizer().backend_tokenizer.to_str())["model"]
    return kind(vocab=model["vocab"], merges=list(map(tuple, model["merges"])), **settings)


def by_pieces(kind, **settings):
    """Build a tokenizer of this class on a small vocabulary in SentencePiece's style."""
    pieces = ["<pad>", "<unk>", "<s>", "</s>", *"▁abcdefghijklmnopqrstuvwxyz<|>", "▁a", "th"]
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    vocab = {piece: number for number, piece in enumerate(pieces)}
    return kind(vocab=vocab, merges=[("▁", "a"), ("t", "h")], **special, **settings)


def plain(prefix_space=False, **settings):
    """Build a tokenizer of no model's own class, which starts each text with a special token."""
    backend = Tokenizer.from_str(models.tokenizer().backend_tokenizer.to_str())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=prefix_space)
    first = "<|endoftext|>"
    backend.post_processor = processors.TemplateProcessing(f"{first} $A", None, [(first, 0)])
    return transformers.TokenizersBackend(tokenizer_object=backend, bos_token=first, **settings)


LISTED = {"extra_special_tokens": ["<tool>", "<|end|>"]}
NAMED = {"extra_special_tokens": {"image_token": "<image>"}}
Llama = transformers.LlamaTokenizer
Gemma = transformers.GemmaTokenizer
TOKENIZERS = {
    "plain": ("llama", lambda: plain(chat_template="{{ bos_token }}{{ messages[0].content }}")),
    "plain-prefix-space": ("bloom", lambda: plain(prefix_space=True)),
    "plain-listed-and-named": ("llama", lambda: plain(image_token="<image>", **LISTED)),
    "qwen": ("qwen2", lambda: byte_level(transformers.Qwen2Tokenizer, **LISTED)),
    "gpt2": ("gpt2", lambda: byte_level(transformers.GPT2Tokenizer)),
    "opt": ("opt", lambda: byte_level(transformers.GPT2Tokenizer, add_bos_token=True)),
    "llama": ("llama", lambda: by_pieces(Llama, add_bos_token=True, add_prefix_space=True)),
    "llama-no-bos": ("llama", lambda: by_pieces(Llama, add_eos_token=True)),
    "llama-no-prefix-space": ("llama", lambda: by_pieces(Llama, add_prefix_space=False)),
    "mistral": ("mistral", lambda: by_pieces(Llama, add_bos_token=True, padding_side="right")),
    "phi3": ("phi3", lambda: by_pieces(Llama, padding_side="left", **LISTED)),
    "gemma": ("gemma3_text", lambda: by_pieces(Gemma, add_bos_token=True, **NAMED)),
}


@pytest.mark.parametrize("case", TOKENIZERS)
def test_a_tokenizer_saved_by_5_is_the_same_in_both(case, in_4, tmp_path):
    name, make_tokenizer = TOKENIZERS[case]
    model = models.save_model(name, tmp_path / "model")
    make_tokenizer().save_pretrained(model)
    folder = export(model, tmp_path / "run")
    want = transformers4.tokenized(model, TEXTS)
    assert transformers4.tokenized(folder, TEXTS) == want
    assert in_4("tokenized", folder, TEXTS) == want


@pytest.mark.parametrize(
    ("target", "name", "place"),
    [
        ("tensorrt-llm:float", "llama", "tokenizer"),
        ("mediapipe-bins:w8", "falcon-rw", "tokenizer"),
        ("npz", "llama", "."),
        ("meta:float", "llama", "."),
        ("meta-chunks:float", "llama", "."),
    ],
)
def test_every_targets_tokenizer_loads(target, name, place, in_4, tiny, tmp_path):
    with any_size_combines():
        folder = export(tiny(name), tmp_path, target) / place
    assert in_4("tokenized", folder, TEXTS) == transformers4.tokenized(tiny(name), TEXTS)


def test_a_tokenizer_saved_by_4_is_copied_unchanged(tmp_path):
    model = models.save_model("llama", tmp_path / "model")
    settings = '{"tokenizer_class": "LlamaTokenizer",  "extra_special_tokens": {}, "legacy": true}'
    (model / "tokenizer_config.json").write_text(settings)
    copied = digests(export(model, tmp_path / "run"))
    assert copied["tokenizer_config.json"] == digests(model)["tokenizer_config.json"]
