"""The side files of a model that is an adapter: the adapter's own, laid over those of its base."""

from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from distquant.base.files import read_json, write_json
from distquant.errors import UserError
from distquant.model.side_files import belongs_to_tokenizer, side_files

_GENERATION_CONFIG = "generation_config.json"
_TOKENIZER_CONFIG = "tokenizer_config.json"
_SPECIAL_TOKENS = "special_tokens_map.json"
# These files only say how a vocabulary is used. A tokenizer's other files hold the vocabulary.
_TOKENIZER_SETTINGS = (_TOKENIZER_CONFIG, _SPECIAL_TOKENS, "added_tokens.json")

Files = dict[str, Path]  # by their paths within a model's folder


def trained_files(adapter: Path, base: Path) -> Path:
    """Return a temporary folder with the trained model's tokenizer and other side files.

    The adapter's files replace the base's. If training added tokens that end a text, the generation
    settings list those too. The folder lasts as long as the process.
    """
    adapter_files = side_files(adapter)
    base_files = side_files(base)
    files = {
        name: path for name, path in base_files.items() if not _is_superseded(name, adapter_files)
    }
    files.update(adapter_files)

    trained_stops = _trained_stop_tokens(adapter, base, files, base_files)
    generation = _generation_settings(files, base)
    known_stops = _as_token_ids(generation.get("eos_token_id"))
    new_stops = [token for token in dict.fromkeys(trained_stops) if token not in known_stops]
    if not new_stops:
        return Path(_folder_of_links(tuple(files.items()), None).name)

    generation["eos_token_id"] = [*new_stops, *known_stops]
    generation.pop("_from_model_config", None)  # This key would send loaders back to config.json.
    files.pop(_GENERATION_CONFIG, None)
    folder = Path(_folder_of_links(tuple(files.items()), repr(generation)).name)
    if not (folder / _GENERATION_CONFIG).exists():
        write_json(folder / _GENERATION_CONFIG, generation)
    return folder


@cache
def _folder_of_links(
    files: tuple[tuple[str, Path], ...], variant: str | None
) -> TemporaryDirectory[str]:
    """Make a temporary folder with a link to each of `files`, which are pairs of name and path.

    The cache keeps the folder alive. Each `variant` gets a folder of its own, to add files to.
    """
    folder = TemporaryDirectory(prefix="distquant-")
    for name, path in files:
        link = Path(folder.name, name)
        link.parent.mkdir(exist_ok=True)
        link.symlink_to(path)
    return folder


def _is_superseded(name: str, adapter_files: Files) -> bool:
    """Return whether a file of the base would contradict the adapter's files of other names.

    A whole tokenizer supersedes all of the base's tokenizer files. A tokenizer's config alone
    supersedes the base's special tokens, and also its chat template if it includes one.
    """
    if _TOKENIZER_CONFIG not in adapter_files:
        return False
    if any(_holds_vocabulary(adapter_file) for adapter_file in adapter_files):
        return belongs_to_tokenizer(name)
    if "chat_template" in name:
        return "chat_template" in read_json(adapter_files[_TOKENIZER_CONFIG])
    return name == _SPECIAL_TOKENS


def _holds_vocabulary(name: str) -> bool:
    is_settings = name in _TOKENIZER_SETTINGS or "chat_template" in name
    return belongs_to_tokenizer(name) and not is_settings


def _trained_stop_tokens(adapter: Path, base: Path, files: Files, base_files: Files) -> list[int]:
    """List the ids of the tokens that training made into ends of a text.

    A trainer records those ids in the tokenizer or in config.json. `generate` reads neither, so it
    would not stop at such a token.
    """
    stops = []
    end_token = _end_token(files)
    if end_token is not None and end_token != _end_token(base_files):
        stops.append(_token_id(end_token, files, adapter))

    base_stops = _config_token_ids(base).get("eos_token_id", [])
    adapter_stops = _config_token_ids(adapter).get("eos_token_id", [])
    stops += [token for token in adapter_stops if token not in base_stops]
    return stops


def _end_token(files: Files) -> str | None:
    """Return the text of a tokenizer's `eos_token`, if its files name one."""
    for name in (_TOKENIZER_CONFIG, _SPECIAL_TOKENS):
        token = _read_if_present(files, name).get("eos_token")
        if token:
            return token["content"] if isinstance(token, dict) else token
    return None


def _token_id(token: str, files: Files, adapter: Path) -> int:
    """Look up the id of an adapter's end token in its tokenizer's files, without loading it."""
    tokenizer = _read_if_present(files, "tokenizer.json")
    tokenizer_model = tokenizer.get("model") or {}
    vocabulary = tokenizer_model.get("vocab") or _read_if_present(files, "vocab.json")
    if isinstance(vocabulary, list):  # A unigram model lists its pieces with their scores.
        vocabulary = {piece: number for number, (piece, _) in enumerate(vocabulary)}

    # Added tokens may be listed in any of three files.
    ids = vocabulary | _read_if_present(files, "added_tokens.json")
    tokenizer_config = _read_if_present(files, _TOKENIZER_CONFIG)
    for number, added in tokenizer_config.get("added_tokens_decoder", {}).items():
        ids[added["content"]] = int(number)
    for added in tokenizer.get("added_tokens") or ():
        ids[added["content"]] = added["id"]

    if token not in ids:
        raise UserError(
            f"The tokenizer of the adapter in {adapter} ends a text with {token!r}, which is not "
            "in its vocabulary. Save the whole tokenizer that it was trained with beside it."
        )
    return ids[token]


def _generation_settings(files: Files, base: Path) -> dict[str, Any]:
    """Return generation_config.json's content, or else what loaders would take from config.json."""
    if _GENERATION_CONFIG in files:
        return read_json(files[_GENERATION_CONFIG])
    # Only the end of a text may have several tokens.
    token_ids = _config_token_ids(base)
    return {key: ids if key == "eos_token_id" else ids[0] for key, ids in token_ids.items()}


def _config_token_ids(folder: Path) -> dict[str, list[int]]:
    """Return the ids of the special tokens that a folder's config.json names, by their keys."""
    if not (folder / "config.json").is_file():
        return {}
    config = read_json(folder / "config.json")
    text_config = config.get("text_config") or {}

    token_ids = {}
    for key in ("bos_token_id", "eos_token_id", "pad_token_id"):
        ids = _as_token_ids(config.get(key)) or _as_token_ids(text_config.get(key))
        if ids:
            token_ids[key] = ids
    return token_ids


def _as_token_ids(stated: Any) -> list[int]:
    """Return a config's value for a special token as a list. It may be null, an id or a list."""
    if stated is None:
        return []
    return stated if isinstance(stated, list) else [stated]


def _read_if_present(files: Files, name: str) -> dict[str, Any]:
    return read_json(files[name]) if name in files else {}
