"""Meta's tokenizer.model, to and from transformers' files.

It is a SentencePiece model for Llama 1 and 2, and a list of tiktoken ranks for Llama 3.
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
from distquant.model.companions import companions
from distquant.model.formats.meta.files import is_meta_folder

TOKENIZER = "tokenizer.model"
LLAMA3_VOCAB = 128256
_MAX_PADDING = 1024  # rows of an embedding that no token has
_BEGIN = "<|begin_of_text|>"
# These follow the ranks, and only Meta's code names them.
_NAMED = (
    "begin_of_text end_of_text reserved_special_token_0 reserved_special_token_1 "
    "finetune_right_pad_id step_id start_header_id end_header_id eom_id eot_id python_tag image"
)
_SPECIAL = [f"<|{name}|>" for name in _NAMED.split()]
_SPECIAL += [f"<|reserved_special_token_{n + 2}|>" for n in range(256 - len(_SPECIAL))]
_STOPS = ("<|end_of_text|>", "<|eom_id|>", "<|eot_id|>")


def is_sentencepiece(path: Path) -> bool:
    """A list of ranks starts with a token in base64 and its number."""
    with path.open("rb") as file:
        return not re.match(rb"[A-Za-z0-9+/=]+ \d+\s", file.read(64))


def piece_count(path: Path) -> int:
    """How many tokens a SentencePiece model has. For any other file, none."""
    try:
        return SentencePieceProcessor(str(path)).get_piece_size()
    except (OSError, RuntimeError):
        return 0


def find_tokenizer(folder: Path) -> Path | None:
    """Llama 1 and 2 keep theirs above the folders of the sizes."""
    if (folder / TOKENIZER).is_file():
        return folder / TOKENIZER
    above = folder.parent / TOKENIZER
    return above if above.is_file() and is_sentencepiece(above) else None


def special_ids(folder: Path, vocab: int) -> dict[str, Any]:
    """For config.json: the tokens that Meta's code starts and stops with."""
    path = folder / TOKENIZER
    if path.is_file() and not is_sentencepiece(path):
        first = len(path.read_bytes().split()) // 2
    elif vocab == LLAMA3_VOCAB:
        first = vocab - len(_SPECIAL)
    else:
        return {"bos_token_id": 1, "eos_token_id": 2}
    return {"bos_token_id": first, "eos_token_id": [first + _SPECIAL.index(t) for t in _STOPS]}


def companion_folder(folder: Path, vocab: int) -> Path:
    """Where a model's tokenizer is, as transformers' files. For a Meta folder with none, they
    are made in a temporary folder that lasts as long as the process."""
    ready = any((folder / name).exists() for name in ("tokenizer.json", "tokenizer_config.json"))
    if ready or not is_meta_folder(folder) or (path := find_tokenizer(folder)) is None:
        return folder
    return _convert(folder, path, path.stat().st_mtime_ns, vocab)


@cache
def _convert(folder: Path, path: Path, modified: int, vocab: int) -> Path:
    try:
        tokenizer = _from_sentencepiece(path) if is_sentencepiece(path) else _from_ranks(path)
    except Exception as error:  # protobuf and tokenizers have errors of their own
        raise UserError(
            f"{path} is neither a SentencePiece model nor a list of tiktoken ranks "
            f"({first_line(error)}). Download it again."
        ) from None
    # Llama 3's special tokens follow the ranks, so a list that is cut short would move them.
    padding = 0 if vocab == LLAMA3_VOCAB else min(_MAX_PADDING, vocab // 8)
    if not 0 <= vocab - len(tokenizer) <= padding:
        raise UserError(
            f"{path} has {len(tokenizer)} tokens and the model {vocab}, so it is another model's, "
            f"or cut short. Put the model's own {TOKENIZER} or tokenizer.json in {folder}."
        )
    made = Path(tempfile.mkdtemp(prefix="distquant-tokenizer-"))
    atexit.register(shutil.rmtree, made, ignore_errors=True)
    tokenizer.save_pretrained(made)
    for name, companion in (companions(folder) | {TOKENIZER: path}).items():
        (made / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(companion, made / name)
    # transformers 4, which TensorRT-LLM pins, doesn't know the class that 5 writes.
    settings = made / "tokenizer_config.json"
    settings.write_bytes(
        settings.read_bytes().replace(b'"TokenizersBackend"', b'"PreTrainedTokenizerFast"')
    )
    return made


def _from_sentencepiece(path: Path) -> Any:
    found = SentencePieceExtractor(str(path)).extract(LlamaTokenizer.model)
    if not found["vocab"]:
        raise ValueError("it is empty")
    return LlamaTokenizer(found["vocab"], found["merges"], add_bos_token=True)


class _RanksConverter(TikTokenConverter):
    @staticmethod
    def load_tiktoken_bpe(path: Path) -> dict[bytes, int]:
        """tiktoken's own loader would cache the file by its path, and return it stale."""
        words = path.read_bytes().split()
        return {base64.b64decode(t): int(n) for t, n in zip(words[::2], words[1::2], strict=True)}


def _from_ranks(path: Path) -> Any:
    backend = _RanksConverter(path, extra_special_tokens=_SPECIAL).converted()
    begin = processors.TemplateProcessing(
        single=f"{_BEGIN} $A",
        pair=f"{_BEGIN} $A {_BEGIN}:1 $B:1",
        special_tokens=[(_BEGIN, backend.token_to_id(_BEGIN))],
    )
    backend.post_processor = processors.Sequence([backend.post_processor, begin])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=_BEGIN, eos_token=_STOPS[0])


def derive_ranks(path: Path) -> bytes | None:
    """tokenizer.model from a tokenizer.json of Llama 3's kind. For any other, None: Meta's code
    fixes how text is split and which tokens are special, and merges in the order of the ids."""
    content = read_json(path)
    model = content.get("model") or {}
    steps = (content.get("pre_tokenizer") or {}).get("pretokenizers") or [{}]
    added = {token["content"]: token["id"] for token in content.get("added_tokens") or []}
    if (
        content.get("normalizer")
        or not model.get("ignore_merges")
        or steps[0].get("pattern") != {"Regex": TikTokenConverter().pattern}
        or added.get(_BEGIN) != len(model["vocab"])
    ):
        return None
    vocab = model["vocab"]
    pairs = (pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"])
    merged = [vocab["".join(pair)] for pair in pairs]
    if merged != sorted(merged):
        return None
    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    return b"".join(
        b"%s %d\n" % (base64.b64encode(bytes(byte_of[c] for c in token)), vocab[token])
        for token in sorted(vocab, key=vocab.get)
    )
