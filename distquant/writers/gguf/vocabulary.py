"""A model's tokenizer, chat template and stop tokens, as llama.cpp reads them from a file.

llama.cpp has two tokenizers that these families use: SentencePiece's, and byte-level BPE. For BPE
it has the rules that split a text into words built in, and a file only names one of them.
"""

import json
import re
from typing import Any

from gguf import GGUFWriter, SpecialVocab, TokenType
from tokenizers import Regex, Tokenizer, pre_tokenizers

from distquant.base.files import read_json
from distquant.errors import UserError, first_line
from distquant.model.source import Source

SENTENCEPIECE = "default"  # This is what a file with that tokenizer calls its pre-tokenizer.
_SPACE = "▁"  # SentencePiece's tokens have this in place of a space.
_BYTE_TOKEN = re.compile(r"<0x[0-9A-Fa-f]{2}>")
_CONTROL_TOKEN = re.compile(r"<[|\uff5c].*[|\uff5c]>|<unused\d+>|<pad>|<mask>")
_UNMERGED_SCORE = -1e9
# llama.cpp drops the blanks after special tokens only if the model's name has `phi3` in it, and
# then fails unless it finds these tokens.
_PHI3_TOKENS = {"<s>", "</s>", "<unk>", "<|endoftext|>"}

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_NO_LETTER = r"[^\r\n\p{L}\p{N}]?"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _either(*patterns: str) -> str:
    return "|".join(patterns)


def _words(letters: str, digits: str, symbols: str = _SYMBOLS) -> str:
    return _either(_CONTRACTION, _NO_LETTER + letters, digits, symbols + r"[\r\n]*", _BLANKS)


def _cased_words(ending: str, digits: str) -> str:
    lower_case = f"{_NO_LETTER}{_UPPER}*{_LOWER}+{ending}"
    upper_case = f"{_NO_LETTER}{_UPPER}+{_LOWER}*{ending}"
    return _either(lower_case, upper_case, digits, _SYMBOLS + r"[\r\n/]*", _BLANKS)


# These are llama.cpp's names for pre-tokenizers, with the patterns that each splits by, in turn.
PRE_TOKENIZERS = {
    "gpt-2": (_GPT2,),
    "smollm": (r"\p{N}", _GPT2),
    "llama-bpe": (_words(r"\p{L}+", r"\p{N}{1,3}"),),
    "qwen2": (_words(r"\p{L}+", r"\p{N}"),),
    "qwen35": (_words(r"[\p{L}\p{M}]+", r"\p{N}", r" ?[^\s\p{L}\p{M}\p{N}]+"),),
    "tekken": (_cased_words("", r"\p{N}"),),
    "gpt-4o": (_cased_words(f"{_CONTRACTION}?", r"\p{N}{1,3}"),),
    "deepseek-v3": (
        r"\p{N}{1,3}",
        "[\u4e00-\u9fa5\u3040-\u30ff]+",
        _either(
            r"[!-/:-@\[-`{-~][A-Za-z]+",
            r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
            r" ?[\p{P}\p{S}]+[\r\n]*",
            _BLANKS,
        ),
    ),
}
# Tokenizers spell one rule in many ways, so they are compared by how they split this text.
_PROBE = (
    "It's THEY'RE camelCase XMLHttp snake_case a.b/c ../x;\n/y 1 22 333 4444 1234567 3.14 x9 "
    "  two\tblanks \r\n\r\n \n  7\n\n(end)!!\n'd 'LL \u4e2d\u6587abc\u304b\u306a\u30ab\u30ca12 "
    "\u0928\u092e\u0938\u094d\u0924\u0947 \u0e17\u0e35\u0e48 \u0416\u0443\u043a \ud55c\uae00 "
    "\U0001f600\u2192x $5+%  "
)


def tokenizer_kind(source: Source) -> str:
    """Return llama.cpp's name for the model's pre-tokenizer, or refuse one that it lacks."""
    return _kind_of(_definition(source), source)


def add_vocabulary(writer: GGUFWriter, source: Source) -> None:
    """Add the tokens, their merges or scores, the special tokens and the chat template."""
    definition = _definition(source)
    kind = _kind_of(definition, source)
    tokenizer = source.tokenizer()
    tokens, types = _tokens(tokenizer, source.arch.vocab_size, kind)

    writer.add_name(_model_name(tokenizer, source))
    writer.add_tokenizer_model("llama" if kind == SENTENCEPIECE else "gpt2")
    writer.add_tokenizer_pre(kind)
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    merges = [_pair(merge) for merge in definition["model"]["merges"]]
    if kind == SENTENCEPIECE:
        writer.add_token_scores(_scores(tokens, merges))
        writer.add_add_space_prefix(tokenizer.tokenize("a")[0].startswith(_SPACE))
    else:
        writer.add_token_merges([" ".join(pair) for pair in merges])
    _special_tokens(tokenizer, source).add_to_gguf(writer, quiet=True)


def _definition(source: Source) -> dict[str, Any]:
    """Return the model's tokenizer.json, or the one that transformers makes from older files."""
    path = source.side_files().get("tokenizer.json")
    if path:
        return read_json(path)
    backend = getattr(source.tokenizer(), "backend_tokenizer", None)
    if backend is None:
        raise _refusal(source, "it has no tokenizer.json")
    return json.loads(backend.to_str())


def _kind_of(definition: dict[str, Any], source: Source) -> str:
    model = definition.get("model") or {}
    if "merges" not in model:
        raise _refusal(source, f"it is {model.get('type')}, and not BPE")

    # Without its vocabulary, the tokenizer is built at once.
    steps = {key: definition.get(key) for key in ("normalizer", "pre_tokenizer")}
    empty_model = {"type": "BPE", "vocab": {}, "merges": []}
    try:
        bare = Tokenizer.from_str(json.dumps(steps | {"model": empty_model}))
    except Exception as error:  # The library raises nothing more specific.
        raise _refusal(source, f"its tokenizer.json is damaged ({first_line(error)})") from None
    normalized = bare.normalizer.normalize_str(_PROBE) if bare.normalizer else _PROBE
    words = _split(bare.pre_tokenizer, normalized)

    # SentencePiece merges across the whole text, whose spaces it has replaced.
    if model.get("byte_fallback"):
        if [word.removeprefix(_SPACE) for word in words] == [_PROBE.replace(" ", _SPACE)]:
            return SENTENCEPIECE
        raise _refusal(source, "it splits or changes a text before SentencePiece's merges")

    for name, patterns in PRE_TOKENIZERS.items():
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        if words == _split(pre_tokenizers.Sequence([*splits, as_bytes]), _PROBE):
            # Llama 3 takes a word that is a token as it is. DBRX splits alike, and always merges.
            return "dbrx" if name == "llama-bpe" and not model.get("ignore_merges") else name
    raise _refusal(source, f"its pre-tokenizer is none of {', '.join(PRE_TOKENIZERS)}")


def _split(pre_tokenizer: Any, text: str) -> list[str]:
    if pre_tokenizer is None:
        return [text]
    return [word for word, _ in pre_tokenizer.pre_tokenize_str(text)]


def _pair(merge: str | list[str]) -> list[str]:
    """Return a merge's two tokens, which older files hold as one string."""
    return merge.split(" ") if isinstance(merge, str) else merge


def _tokens(tokenizer: Any, rows: int, kind: str) -> tuple[list[str], list[int]]:
    """Return a token and its type for each row of the embedding."""
    tokens = [f"[PAD{number}]" for number in range(rows)]
    types: list[int] = [TokenType.UNUSED] * rows
    added_tokens = tokenizer.added_tokens_decoder
    for token, number in tokenizer.get_vocab().items():
        if number >= rows:  # The model can neither read nor write this token.
            continue
        tokens[number] = token
        if kind == SENTENCEPIECE and _BYTE_TOKEN.fullmatch(token):
            types[number] = TokenType.BYTE
        elif number not in added_tokens:
            types[number] = TokenType.NORMAL
        elif added_tokens[number].special or _CONTROL_TOKEN.fullmatch(token):
            types[number] = TokenType.CONTROL
        else:
            types[number] = TokenType.USER_DEFINED
            # llama.cpp looks for such a token in the text before it replaces the spaces.
            tokens[number] = token.replace(_SPACE, " ") if kind == SENTENCEPIECE else token
    return tokens, types


def _scores(tokens: list[str], merges: list[list[str]]) -> list[float]:
    """Return scores under which SentencePiece merges in the order of a tokenizer.json.

    transformers no longer saves SentencePiece's own file, so most fine-tunes have no scores.
    """
    ranks: dict[str, int] = {}
    for left, right in merges:
        ranks.setdefault(left + right, len(ranks))
    return [-float(ranks[token]) if token in ranks else _UNMERGED_SCORE for token in tokens]


def _special_tokens(tokenizer: Any, source: Source) -> SpecialVocab:
    """Return the special tokens and the chat template, as the loaded tokenizer really uses them."""
    rows = source.arch.vocab_size
    special = SpecialVocab(source.side_file_folder, n_vocab=rows)
    ids = special.special_token_ids
    for kind in ("bos", "eos", "unk", "pad"):
        number = getattr(tokenizer, f"{kind}_token_id")
        if number is not None and number < rows:
            ids[kind] = number

    # llama.cpp has keys for two more tokens that end a reply, and knows others by their text.
    stop_tokens = [number for number in _stop_tokens(source) if number != ids.get("eos")]
    ids.update(zip(("eot", "eom"), stop_tokens, strict=False))

    plain = tokenizer.encode("a", add_special_tokens=False)
    marked = tokenizer.encode("a")
    special.add_special_token = {"bos": marked[0] != plain[0], "eos": marked[-1] != plain[-1]}
    if special.add_special_token["bos"]:
        ids["bos"] = marked[0]
    return special


def _stop_tokens(source: Source) -> list[int]:
    """Return the tokens at which transformers would stop generating."""
    path = source.side_files().get("generation_config.json")
    stated = read_json(path).get("eos_token_id") if path else None
    if stated is None:
        stated = source.config.get_text_config().eos_token_id
    numbers = stated if isinstance(stated, list) else [stated]
    return [n for n in numbers if isinstance(n, int) and 0 <= n < source.arch.vocab_size]


def _model_name(tokenizer: Any, source: Source) -> str:
    """Return a name under which llama.cpp treats blanks after special tokens as it should."""
    added_tokens = tokenizer.added_tokens_decoder.values()
    strips_blanks = any(token.rstrip for token in added_tokens)
    if strips_blanks and {token.content for token in added_tokens} >= _PHI3_TOKENS:
        return "phi3"
    return source.arch.model_type.replace("phi3", "phi")


def _refusal(source: Source, reason: str) -> UserError:
    return UserError(
        f"llama.cpp would not tokenize as {source.location.name} does: {reason}. Export it as hf."
    )
