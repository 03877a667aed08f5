"""The small files of a model that is an adapter: its own, laid over those of its base."""

from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from distquant.base.files import read_json, write_json
from distquant.errors import UserError
from distquant.model.companions import companions, is_tokenizers

_GENERATION = "generation_config.json"
_TOKENIZER_CONFIG = "tokenizer_config.json"
# These say how a vocabulary is used. A tokenizer's other files hold one.
_WITHOUT_VOCABULARY = (_TOKENIZER_CONFIG, "special_tokens_map.json", "added_tokens.json")


def trained_files(adapter: Path, base: Path) -> Path:
    """Make a folder with the trained model's small files. It lasts as long as the process."""
    added = companions(adapter)
    inherited = companions(base)
    files = {name: path for name, path in inherited.items() if not _is_outdated(name, added)}
    files |= added
    stops = _new_stop_tokens(adapter, base, files, inherited)
    generation = _generation_settings(files, base)
    known = _token_ids(generation.get("eos_token_id"))
    stops = [token for token in dict.fromkeys(stops) if token not in known]
    if not stops:
        return Path(_linked(tuple(files.items()), ()).name)
    files.pop(_GENERATION, None)
    generation["eos_token_id"] = [*stops, *known]
    generation.pop("_from_model_config", None)  # it would send loaders back to config.json
    folder = Path(_linked(tuple(files.items()), repr(generation)).name)
    if not (folder / _GENERATION).exists():
        write_json(folder / _GENERATION, generation)
    return folder


@cache
def _linked(files: tuple[tuple[str, Path], ...], variant: object) -> TemporaryDirectory[str]:
    """The cache keeps the folder alive. Each `variant` gets one of its own."""
    folder = TemporaryDirectory(prefix="distquant-")
    for name, path in files:
        link = Path(folder.name, name)
        link.parent.mkdir(exist_ok=True)
        link.symlink_to(path)
    return folder


def _is_outdated(name: str, added: dict[str, Path]) -> bool:
    """Whether a file of the base would contradict the adapter's, though none of those has its name.

    A whole tokenizer replaces all of the base's, and a chat template replaces the base's.
    """
    if _TOKENIZER_CONFIG not in added:
        return False
    vocabulary = [each for each in added if is_tokenizers(each) and "chat_template" not in each]
    if set(vocabulary).difference(_WITHOUT_VOCABULARY):
        return is_tokenizers(name)
    if "chat_template" in name:
        return "chat_template" in read_json(added[_TOKENIZER_CONFIG])
    return name == "special_tokens_map.json"


def _new_stop_tokens(
    adapter: Path, base: Path, files: dict[str, Path], inherited: dict[str, Path]
) -> list[int]:
    """List the tokens at which training taught the model to end. `generate` reads them from neither
    place where a trainer records them, so it would run on past them."""
    stops = []
    token = _end_token(files)
    if token is not None and token != _end_token(inherited):
        stops.append(_token_id(token, files, adapter))
    before = _stated_ids(base).get("eos_token_id", [])
    return stops + [n for n in _stated_ids(adapter).get("eos_token_id", []) if n not in before]


def _end_token(files: dict[str, Path]) -> str | None:
    for name in (_TOKENIZER_CONFIG, "special_tokens_map.json"):
        token = read_json(files[name]).get("eos_token") if name in files else None
        if token:
            return token["content"] if isinstance(token, dict) else token
    return None


def _token_id(token: str, files: dict[str, Path], adapter: Path) -> int:
    def content(name: str) -> dict[str, Any]:
        return read_json(files[name]) if name in files else {}

    tokenizer = content("tokenizer.json")
    vocabulary = (tokenizer.get("model") or {}).get("vocab") or content("vocab.json")
    if isinstance(vocabulary, list):  # a unigram model lists its pieces with their scores
        vocabulary = {piece: number for number, (piece, _) in enumerate(vocabulary)}
    ids = vocabulary | content("added_tokens.json")
    for number, added in content(_TOKENIZER_CONFIG).get("added_tokens_decoder", {}).items():
        ids[added["content"]] = int(number)
    for added in tokenizer.get("added_tokens") or ():
        ids[added["content"]] = added["id"]
    if token not in ids:
        raise UserError(
            f"The tokenizer of the adapter in {adapter} ends a text with {token!r}, which is not "
            "in its vocabulary. Save the whole tokenizer that it was trained with beside it."
        )
    return ids[token]


def _generation_settings(files: dict[str, Path], base: Path) -> dict[str, Any]:
    """Without a file of them, loaders take the tokens from config.json."""
    if _GENERATION in files:
        return read_json(files[_GENERATION])
    stated = _stated_ids(base)
    return {key: ids if key == "eos_token_id" else ids[0] for key, ids in stated.items()}


def _stated_ids(folder: Path) -> dict[str, list[int]]:
    """Read the special tokens that the folder's config.json names, if it has one."""
    config = read_json(folder / "config.json") if (folder / "config.json").is_file() else {}
    text = config.get("text_config") or {}
    keys = ("bos_token_id", "eos_token_id", "pad_token_id")
    ids = {key: _token_ids(config.get(key)) or _token_ids(text.get(key)) for key in keys}
    return {key: found for key, found in ids.items() if found}


def _token_ids(stated: Any) -> list[int]:
    if stated is None:
        return []
    return stated if isinstance(stated, list) else [stated]
