"""Copies the source's side files, such as its tokenizer, and its model card into an export."""

import re
import shutil
from functools import partial
from pathlib import Path
from typing import Any

from distquant.base.files import checksum, read_json, write_json
from distquant.base.paths import SOURCE_CARD, is_url
from distquant.model.formats.adapter_settings import ADAPTER_CONFIG
from distquant.model.side_files import LICENCE
from distquant.model.source import Source
from distquant.store.run import content_digest
from distquant.writers import Files

# A copied card has this in place of the path of a local base model.
_LOCAL_BASE = "local-model"
_HUB_ID = r"\w[\w.-]*/\w[\w.-]*"
# This finds a card's `base_model` key or tag. Its group is the value, with any list items below.
_BASE_MODEL_ENTRY = r"(?m)^(?:- )?base_model:(?:adapter:)?(.*(?:\n *- (?!base_model:).*)*)"
# This finds what precedes a base model's name in a card's metadata, or in a link to that model.
_BEFORE_A_BASE = r"base_model:(?:adapter:)?\s*(?:- )?|\[|huggingface\.co/"
_USUAL_TOKENS = {f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")}


def side_file_writers(source: Source, prefix: str = "") -> Files:
    """List the source's side files for an export, with `prefix` on each name.

    Each is copied byte for byte, unless it is a config that names a local path, or that has
    tokenizer settings which transformers 4 would misread.
    """
    paths = source.side_files()
    files: Files = {}
    for name, path in paths.items():
        files[prefix + name] = partial(shutil.copyfile, path)
        if not name.endswith("config.json"):
            continue

        settings = read_json(path)
        portable = without_paths(settings)
        if name == "tokenizer_config.json" and "tokenizer.json" in paths:
            portable = _for_transformers_4(portable, paths["tokenizer.json"])
        if portable != settings:
            files[prefix + name] = partial(write_json, content=portable)
    return files


def licence_writers(source: Source) -> Files:
    """List the source's licence, notices and card, for an export that needs no other side file."""
    files: Files = {
        name: partial(shutil.copyfile, path)
        for name, path in source.side_files().items()
        if LICENCE.fullmatch(name)
    }
    if source.card:
        files[SOURCE_CARD] = partial(copy_card, source)
    return files


def without_paths(settings: dict[str, Any]) -> dict[str, Any]:
    """Return a config without the local paths that transformers noted in it, at any depth.

    Nothing is lost, since transformers sets those keys again when it loads the folder.
    """
    kept = {}
    for key, value in settings.items():
        if isinstance(value, dict):
            kept[key] = without_paths(value)
        elif not (key.endswith(("name_or_path", "_file")) and _is_path(value)):
            kept[key] = value
    return kept


def copy_card(source: Source, path: Path) -> None:
    """Copy the source's model card to `path`, without the path of any local base model.

    PEFT and the trainers write such a path into the card, and an export gets published.
    """
    assert source.card is not None
    card = source.card.read_bytes().decode(errors="surrogateescape")
    # The longest name goes first, since a shorter one may be a part of it.
    for name in sorted(_local_base_names(source, card), key=len, reverse=True):
        # A one-word name may also be an ordinary word, so replace it only where it names the base.
        before = "" if "/" in name else _BEFORE_A_BASE
        card = re.sub(rf"({before}){re.escape(name)}(?![\w-])", rf"\1{_LOCAL_BASE}", card)
    path.write_bytes(card.encode(errors="surrogateescape"))


def _local_base_names(source: Source, card: str) -> set[str]:
    """Return the names by which a model card may refer to a base model that is not on the Hub."""
    names = set()
    for entry in re.findall(_BASE_MODEL_ENTRY, card):
        for line in entry.splitlines():
            name = line.strip(" -'\"")
            if _is_path(name):
                names.add(name)

    # An adapter's base may be local even if its name looks like a Hub id.
    base = source.location.base
    if base and (base.revision is None or is_url(base.name)):
        adapter_config = read_json(source.location.folder / ADAPTER_CONFIG)
        names.add(base.name)
        names.add(adapter_config["base_model_name_or_path"])
    return names


def _is_path(value: object) -> bool:
    """Return whether `value` is text with a folder in it that can't be a Hub id, OWNER/NAME."""
    if not isinstance(value, str) or re.fullmatch(_HUB_ID, value):
        return False
    return "/" in value or "\\" in value


def side_files_digest(source: Source) -> str:
    """Return a digest of the source's side files.

    The digest is the same whether the tokenizer's settings are spelled for transformers 4 or 5.
    """
    paths = source.side_files()
    content: dict[str, Any] = {name: checksum(path) for name, path in paths.items()}
    if "tokenizer_config.json" in paths and "tokenizer.json" in paths:
        settings = read_json(paths["tokenizer_config.json"])
        content["tokenizer_config.json"] = _for_transformers_4(settings, paths["tokenizer.json"])
    return content_digest(content)


def _for_transformers_4(settings: dict[str, Any], tokenizer_file: Path) -> dict[str, Any]:
    """Return a tokenizer_config.json rewritten so that transformers 4.57 and 5 read it alike."""
    settings = dict(settings)
    tokenizer_class = settings.get("tokenizer_class")
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    was_saved_by_5 = "backend" in settings or tokenizer_class == "TokenizersBackend"
    if not was_saved_by_5:
        return settings

    unusual_tokens = _unusual_tokens(settings)
    if unusual_tokens:
        settings["extra_special_tokens"] = unusual_tokens

    tokenizer = read_json(tokenizer_file)
    if tokenizer_class in ("LlamaTokenizer", "GemmaTokenizer"):
        # transformers 4 follows these keys, whereas 5 follows the template in tokenizer.json.
        settings["add_bos_token"], settings["add_eos_token"] = _adds_bos_and_eos(tokenizer)

    if tokenizer_class == "LlamaTokenizer":
        # Given this key, transformers 4 builds the tokenizer anew from a file that 5 doesn't save.
        # True is the default. False is already in tokenizer.json, which the plain class takes as
        # it is.
        add_prefix_space = settings.pop("add_prefix_space", None)
        if add_prefix_space is False:
            tokenizer_class = "TokenizersBackend"
            settings = {"padding_side": "left"} | settings

    if tokenizer_class == "TokenizersBackend":
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
        # Without these keys, transformers 4 adds `token_type_ids`, which `generate` refuses, and
        # drops a prefix space.
        settings.setdefault("model_input_names", ["input_ids", "attention_mask"])
        pre_tokenizer = tokenizer.get("pre_tokenizer") or {}
        if pre_tokenizer.get("add_prefix_space"):
            settings["add_prefix_space"] = True
    return settings


def _unusual_tokens(settings: dict[str, Any]) -> dict[str, str]:
    """Return the named special tokens that not every tokenizer has, such as `image_token`."""
    return {
        key: token
        for key, token in settings.items()
        if key.endswith("_token") and key not in _USUAL_TOKENS and isinstance(token, str)
    }


def _adds_bos_and_eos(tokenizer: dict[str, Any]) -> tuple[bool, bool]:
    """Return whether a tokenizer.json puts a special token before a text, and one after it."""
    post_processor = tokenizer.get("post_processor") or {}
    template = []
    for processor in post_processor.get("processors", [post_processor]):
        template += processor.get("single", [])
    if not template:
        return False, False
    return "SpecialToken" in template[0], "SpecialToken" in template[-1]
