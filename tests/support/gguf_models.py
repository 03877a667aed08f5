"""Tiny random models that suit llama.cpp, each with the kind of tokenizer that its family has."""

import functools
import json
from itertools import pairwise

import models
import transformers
from tokenizers import Regex, Tokenizer, decoders, pre_tokenizers, processors, trainers
from tokenizers.models import BPE

VOCABULARY = 1024
AWKWARD_TEXT = (
    "It's THEY'RE we'Ve don't camelCaseWord XMLHttpRequest snake_case_name a.b/c ../x;\n/y "
    "1 22 333 4444 1234567 3.14 1,000 x9  two  blanks   three\ttab \t mixed\r\n\r\n \n  7\n\n\n"
    "(round) [square] {curly}!!\n?? ... $5+%3 'quoted' \"double\" naïve café Жук Ελλάδα "
    "中文abcかなカナ12 한글 नमस्ते ที่ 😀🦙 👩\u200d🔬 →x \u00a0nbsp end  "
)

_WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 8}
_TABLED = {**_WIDE, "num_hidden_layers": 2, "head_dim": 32}
_GEMMA = {**_TABLED, "query_pre_attn_scalar": 32, "num_hidden_layers": 3}
_EXPERTS = {**_WIDE, "moe_intermediate_size": 256}
_ROUTER = {**_EXPERTS, "routed_scaling_factor": 2.5, "num_nextn_predict_layers": 0}
_HYBRID = {"layer_types": ["linear_attention"] * 3 + ["full_attention"]}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 4.0,
    "original_max_position_embeddings": 64,
}
_LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 500.0,
    "short_factor": [1.5] * 16,
    "long_factor": [1.5] * 16,
}

# Each case has a test model, changes to its config, and the kind of its tokenizer.
CASES = {
    "llama": ("llama", {**_TABLED, "rope_parameters": _LLAMA3_ROPE}, "llama3"),
    "llama-biased-tied": ("llama-biased-tied", _TABLED, "smollm"),
    "mistral": ("mistral", {**_TABLED, "sliding_window": None}, "tekken"),
    "mixtral": ("mixtral", {**_TABLED, "num_local_experts": 8}, "sentencepiece"),
    "qwen2": ("qwen2", {**_TABLED, "use_sliding_window": False}, "qwen2"),
    "qwen3": ("qwen3", {**_TABLED, "head_dim": 64, "rope_parameters": _YARN}, "qwen2"),
    "qwen3_moe": ("qwen3_moe", {**_TABLED, **_EXPERTS, "norm_topk_prob": True}, "qwen2"),
    "gemma2": ("gemma2", _GEMMA, "gemma"),
    "gemma3_text": ("gemma3_text", _GEMMA, "gemma"),
    "gemma3": ("gemma3", _GEMMA, "gemma"),
    "phi3": (
        "phi3",
        {**_TABLED, "rope_parameters": _LONG_ROPE, "original_max_position_embeddings": 128},
        "sentencepiece",
    ),
    "granite": ("granite", {**_WIDE, "attention_multiplier": 0.1}, "smollm"),
    "granitemoe": ("granitemoe", _WIDE, "smollm"),
    "granitemoeshared": ("granitemoeshared", _WIDE, "gpt2"),
    "glm4_moe": ("glm4_moe", {**_ROUTER, "attention_bias": True, "use_qk_norm": True}, "glm"),
    "qwen3_5": ("qwen3_5", {**_WIDE, **_HYBRID, "linear_num_value_heads": 8}, "qwen3_5"),
    "qwen3_5_moe": ("qwen3_5_moe", {**_EXPERTS, **_HYBRID}, "qwen3_5"),
    "deepseek_v3": (
        "deepseek_v3",
        {**_ROUTER, "num_key_value_heads": 8, "kv_lora_rank": 64, "n_group": 2},
        "deepseek",
    ),
}

# llama.cpp's mixes go by a block's place, and by whether 256 divides a width.
VARIANTS = {
    "deep": ("llama", {**_TABLED, "num_hidden_layers": 16}, "gpt2"),
    "narrow": ("llama", {"num_hidden_layers": 2}, "gpt2"),
}

# These patterns are as the families' published tokenizers spell them.
_LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_CASED = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+ENDING"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*ENDING"
    r"|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_PATTERNS = {
    "llama3": [_LLAMA3],
    "glm": [_LLAMA3],
    "tekken": [_CASED.replace("ENDING", "").replace("DIGITS", r"\p{N}")],
    "phi4-mini": [
        _CASED.replace("ENDING", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?").replace("DIGITS", r"\p{N}{1,3}")
    ],
    "deepseek": [
        r"\p{N}{1,3}",
        "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
        "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+"
        "|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*"
        "|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
    ],
}
# transformers' own classes build these kinds from a vocabulary and its merges.
_CLASSES = {
    "gpt2": "GPT2Tokenizer",
    "qwen2": "Qwen2Tokenizer",
    "qwen3_5": "Qwen3_5Tokenizer",
    "sentencepiece": "LlamaTokenizer",
    "gemma": "GemmaTokenizer",
}
TOKENIZER_KINDS = (*_PATTERNS, *_CLASSES, "smollm")


def _train(pre_tokenizer, specials, alphabet, size):
    """Train merges on pieces of the awkward text that ignore the bounds of its words.

    A wrong way to split words then gives other tokens.
    """
    tokenizer = Tokenizer(BPE())
    tokenizer.pre_tokenizer = pre_tokenizer
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=specials,
        initial_alphabet=alphabet,
        max_token_length=5,
        show_progress=False,
    )
    pairs = ["".join(pair) for pair in pairwise(AWKWARD_TEXT)]
    tokenizer.train_from_iterator([*pairs * 20, *models.TEXTS[:20]], trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return model["vocab"], [tuple(merge) for merge in model["merges"]]


@functools.cache
def _byte_level_merges():
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    return _train(as_bytes, ["<|endoftext|>", "<|begin|>"], alphabet, VOCABULARY - 24)


@functools.cache
def _sentencepiece_merges():
    specials = ["<unk>", "<s>", "</s>", "<pad>", "<bos>", "<eos>", "<mask>"]
    specials += [f"<0x{byte:02X}>" for byte in range(256)]
    spaces = pre_tokenizers.Metaspace(prepend_scheme="never", split=False)
    vocabulary, merges = _train(spaces, specials, [], VOCABULARY - 24)
    # This character is left to its bytes.
    renamed = {token.replace("🦙", "🦆"): number for token, number in vocabulary.items()}
    return renamed, [merge for merge in merges if "🦙" not in "".join(merge)]


def tokenizer(kind):
    """Return a small tokenizer of one of `TOKENIZER_KINDS`."""
    is_sentencepiece = kind in ("sentencepiece", "gemma")
    vocabulary, merges = _sentencepiece_merges() if is_sentencepiece else _byte_level_merges()
    if kind in _CLASSES:
        options = {"add_bos_token": True} if is_sentencepiece else {}
        return getattr(transformers, _CLASSES[kind])(vocab=vocabulary, merges=merges, **options)

    if kind == "smollm":
        steps = [pre_tokenizers.Digits(individual_digits=True)]
    else:
        steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in _PATTERNS[kind]]
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=kind == "smollm"))
    takes_whole_words = kind in ("llama3", "tekken")
    backend = Tokenizer(BPE(vocabulary, merges, ignore_merges=takes_whole_words))
    backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    backend.decoder = decoders.ByteLevel()
    if kind == "llama3":
        backend.post_processor = processors.TemplateProcessing(
            single="<|begin|> $A", special_tokens=[("<|begin|>", 1)]
        )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<|begin|>", eos_token="<|endoftext|>"
    )


def save_case(case, folder, **changes):
    """Save the model and the tokenizer of one of `CASES` or `VARIANTS`, and return the folder."""
    name, config, kind = (CASES | VARIANTS)[case]
    config = json.loads(json.dumps(config | changes))  # transformers writes into nested settings.
    models.random_model(name, vocab_size=VOCABULARY, **config).save_pretrained(folder)
    tokenizer(kind).save_pretrained(folder)
    return folder
