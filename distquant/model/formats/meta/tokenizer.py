"""Converting Meta's tokenizer.model to and from transformers' tokenizer files.

For Llama 1 and 2, that file is a SentencePiece model. For Llama 3 it is a list of tiktoken *ranks*:
each line has a token in base64 and its id.
"""

import atexit
import base64
import re
import shutil
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

from sentencepiece import SentencePieceProcessor
from tokenizers import processors
from transformers import LlamaTokenizer, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import (
    SentencePieceExtractor,
    TikTokenConverter,
    bytes_to_unicode,
)

from distquant.base.files import read_json
from distquant.errors import UserError, first_line
from distquant.model.formats.meta.files import is_meta_folder
from distquant.model.side_files import side_files

TOKENIZER = "tokenizer.model"
LLAMA3_VOCAB = 128256
_MAX_PADDING = 1024  # the most rows of an embedding that may have no token
_FIRST_RANK = re.compile(rb"[A-Za-z0-9+/=]+ \d+\s")

# Llama 3's 256 special tokens have the ids after the ranks. Only Meta's code names them.
_BEGIN_TOKEN = "<|begin_of_text|>"
_END_TOKEN = "<|end_of_text|>"
_SPECIAL_TOKENS = [
    _BEGIN_TOKEN,
    _END_TOKEN,
    "<|reserved_special_token_0|>",
    "<|reserved_special_token_1|>",
    "<|finetune_right_pad_id|>",
    "<|step_id|>",
    "<|start_header_id|>",
    "<|end_header_id|>",
    "<|eom_id|>",
    "<|eot_id|>",
    "<|python_tag|>",
    "<|image|>",
    *(f"<|reserved_special_token_{number}|>" for number in range(2, 246)),
]
_STOP_TOKENS = (_END_TOKEN, "<|eom_id|>", "<|eot_id|>")


def is_sentencepiece(path: Path) -> bool:
    """Return whether a tokenizer.model is a SentencePiece model, as opposed to a list of ranks."""
    with path.open("rb") as file:
        return not _FIRST_RANK.match(file.read(64))


def piece_count(path: Path) -> int:
    """Return how many tokens a SentencePiece model has, or 0 for any other file."""
    try:
        return SentencePieceProcessor(str(path)).get_piece_size()
    except (OSError, RuntimeError):
        return 0


def special_ids(folder: Path, vocab_size: int) -> dict[str, Any]:
    """Return config.json's entries for the tokens at which Meta's code starts and stops a text."""
    path = folder / TOKENIZER
    if path.is_file() and not is_sentencepiece(path):
        first_special = len(path.read_bytes().split()) // 2  # Each rank is two words.
    elif vocab_size == LLAMA3_VOCAB:
        first_special = vocab_size - len(_SPECIAL_TOKENS)
    else:
        return {"bos_token_id": 1, "eos_token_id": 2}  # Llama 1 and 2 have these.

    stops = [first_special + _SPECIAL_TOKENS.index(token) for token in _STOP_TOKENS]
    return {"bos_token_id": first_special, "eos_token_id": stops}


def side_file_folder(folder: Path, vocab_size: int) -> Path:
    """Return a folder with a model's side files, including its tokenizer in transformers' format.

    That is the model's own folder, unless it is a Meta folder with only a tokenizer.model. Then the
    files are made in a temporary folder, which lasts as long as the process.
    """
    names = ("tokenizer.json", "tokenizer_config.json")
    if any((folder / name).exists() for name in names) or not is_meta_folder(folder):
        return folder
    path = _find_tokenizer(folder)
    if path is None:
        return folder
    return _converted_folder(folder, path, path.stat().st_mtime_ns, vocab_size)


def derive_ranks(path: Path) -> bytes | None:
    """Return the tokenizer.model that matches a tokenizer.json, or None if there can be none.

    Meta's Llama 3 code fixes how text is split and which tokens are special, and it merges tokens
    in the order of their ids. Only a tokenizer that does the same can be written as ranks.
    """
    tokenizer = read_json(path)
    if not _splits_like_llama_3(tokenizer) or not _merges_in_order_of_ids(tokenizer["model"]):
        return None

    vocabulary = tokenizer["model"]["vocab"]
    byte_by_character = {character: byte for byte, character in bytes_to_unicode().items()}
    lines = []
    for token in sorted(vocabulary, key=vocabulary.get):
        token_bytes = bytes(byte_by_character[character] for character in token)
        lines.append(b"%s %d\n" % (base64.b64encode(token_bytes), vocabulary[token]))
    return b"".join(lines)


def _splits_like_llama_3(tokenizer: dict[str, Any]) -> bool:
    """Return whether a tokenizer.json splits text, and numbers special tokens, as Llama 3 does."""
    model = tokenizer.get("model") or {}
    if tokenizer.get("normalizer") or not model.get("ignore_merges"):
        return False

    pre_tokenizer = tokenizer.get("pre_tokenizer") or {}
    steps = pre_tokenizer.get("pretokenizers") or [{}]
    if steps[0].get("pattern") != {"Regex": TikTokenConverter().pattern}:
        return False

    added_ids = {token["content"]: token["id"] for token in tokenizer.get("added_tokens") or []}
    return added_ids.get(_BEGIN_TOKEN) == len(model["vocab"])


def _merges_in_order_of_ids(model: dict[str, Any]) -> bool:
    """Return whether a BPE model's merges are sorted by the ids of the tokens that they make."""
    merged_ids = []
    for merge in model["merges"]:
        pair = merge.split(" ") if isinstance(merge, str) else merge
        merged_ids.append(model["vocab"]["".join(pair)])
    return merged_ids == sorted(merged_ids)


def _find_tokenizer(folder: Path) -> Path | None:
    """Return a Meta folder's tokenizer.model. Llama 1 and 2 keep theirs in the parent folder."""
    if (folder / TOKENIZER).is_file():
        return folder / TOKENIZER
    in_parent = folder.parent / TOKENIZER
    return in_parent if in_parent.is_file() and is_sentencepiece(in_parent) else None


@cache
def _converted_folder(folder: Path, path: Path, modified: int, vocab_size: int) -> Path:
    """Convert the tokenizer.model at `path` into a temporary folder, with `folder`'s side files.

    The file's time of change, `modified`, keeps the cache from going stale.
    """
    try:
        tokenizer = _from_sentencepiece(path) if is_sentencepiece(path) else _from_ranks(path)
    except Exception as error:  # protobuf and tokenizers have errors of their own.
        raise UserError(
            f"{path} is neither a SentencePiece model nor a list of tiktoken ranks "
            f"({first_line(error)}). Download it again."
        ) from None

    # Llama 3's special tokens follow the ranks, so a list that is cut short would move them.
    allowed_padding = 0 if vocab_size == LLAMA3_VOCAB else min(_MAX_PADDING, vocab_size // 8)
    if not 0 <= vocab_size - len(tokenizer) <= allowed_padding:
        raise UserError(
            f"{path} has {len(tokenizer)} tokens and the model {vocab_size}, so it is another "
            f"model's, or cut short. Put the model's own {TOKENIZER} or tokenizer.json in {folder}."
        )

    converted = Path(tempfile.mkdtemp(prefix="distquant-tokenizer-"))
    atexit.register(shutil.rmtree, converted, ignore_errors=True)
    tokenizer.save_pretrained(converted)
    for name, side_file in (side_files(folder) | {TOKENIZER: path}).items():
        (converted / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(side_file, converted / name)

    # transformers 4, which TensorRT-LLM pins, doesn't know the class that 5 writes.
    config_file = converted / "tokenizer_config.json"
    config = config_file.read_bytes()
    config_file.write_bytes(config.replace(b'"TokenizersBackend"', b'"PreTrainedTokenizerFast"'))
    return converted


def _from_sentencepiece(path: Path) -> Any:
    """Build transformers' tokenizer from Llama 1 or 2's SentencePiece model."""
    extracted = SentencePieceExtractor(str(path)).extract(LlamaTokenizer.model)
    if not extracted["vocab"]:
        raise ValueError("it is empty")
    return LlamaTokenizer(extracted["vocab"], extracted["merges"], add_bos_token=True)


def _from_ranks(path: Path) -> Any:
    """Build transformers' tokenizer from Llama 3's ranks. It starts each text as Meta's does."""
    backend = _RanksConverter(path, extra_special_tokens=_SPECIAL_TOKENS).converted()
    add_begin_token = processors.TemplateProcessing(
        single=f"{_BEGIN_TOKEN} $A",
        pair=f"{_BEGIN_TOKEN} $A {_BEGIN_TOKEN}:1 $B:1",
        special_tokens=[(_BEGIN_TOKEN, backend.token_to_id(_BEGIN_TOKEN))],
    )
    backend.post_processor = processors.Sequence([backend.post_processor, add_begin_token])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=_BEGIN_TOKEN, eos_token=_END_TOKEN
    )


class _RanksConverter(TikTokenConverter):
    """A converter that reads the ranks itself, since tiktoken may return a stale cached copy."""

    @staticmethod
    def load_tiktoken_bpe(path: Path) -> dict[bytes, int]:
        words = path.read_bytes().split()
        pairs = zip(words[::2], words[1::2], strict=True)
        return {base64.b64decode(token): int(rank) for token, rank in pairs}
