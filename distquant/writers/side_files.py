"""The tokenizer and the other small files, as an export carries them."""

import re
import shutil
from functools import partial
from pathlib import Path
from typing import Any

from distquant.base.files import checksum, read_json, write_json
from distquant.base.paths import is_url
from distquant.model.formats.adapter_settings import ADAPTER_CONFIG
from distquant.model.source import Source
from distquant.store.run import content_digest
from distquant.writers import Files

_LOCAL_BASE = "local-model"
_USUAL_TOKENS = {f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")}


def copied_companions(source: Source, prefix: str = "") -> Files:
    """Copy each file byte for byte, unless it is a config that names a path of the machine that
    saved it, or has tokenizer settings that only transformers 5 would read rightly."""
    paths = source.companions()
    files: Files = {name: partial(shutil.copyfile, path) for name, path in paths.items()}
    for name, path in paths.items():
        if not name.endswith("config.json"):
            continue
        settings = read_json(path)
        portable = without_paths(settings)
        if name == "tokenizer_config.json" and "tokenizer.json" in paths:
            portable = _for_transformers_4(portable, paths["tokenizer.json"])
        if portable != settings:
            files[name] = partial(write_json, content=portable)
    return {prefix + name: write for name, write in files.items()}


def without_paths(settings: dict[str, Any]) -> dict[str, Any]:
    """Drop the keys in which transformers notes where it loaded from. It sets them on loading."""
    kept = {}
    for key, value in settings.items():
        if isinstance(value, dict):
            kept[key] = without_paths(value)
        elif not (key.endswith(("name_or_path", "_file")) and _is_path(value)):
            kept[key] = value
    return kept


def copy_card(source: Source, path: Path) -> None:
    """Copy the source's model card. PEFT and the trainers write the path of a local base model
    into it, and an export gets published, so that path is taken out."""
    assert source.card is not None
    card = source.card.read_bytes().decode(errors="surrogateescape")
    for name in sorted(_local_bases(source, card), key=len, reverse=True):
        # A name of one word may be a plain word too, where it is not given as the base.
        before = "" if "/" in name else r"base_model:(?:adapter:)?\s*(?:- )?|\[|huggingface\.co/"
        card = re.sub(rf"({before}){re.escape(name)}(?![\w-])", rf"\1{_LOCAL_BASE}", card)
    path.write_bytes(card.encode(errors="surrogateescape"))


def _local_bases(source: Source, card: str) -> set[str]:
    """The names by which a card may call a base that is not on the hub."""
    listed = r"(?m)^(?:- )?base_model:(?:adapter:)?(.*(?:\n *- (?!base_model:).*)*)"
    lines = "\n".join(re.findall(listed, card)).splitlines()
    names = {line.strip(" -'\"") for line in lines}
    local = {name for name in names if _is_path(name)}
    base = source.location.base
    if base and (base.revision is None or is_url(base.name)):
        named = read_json(source.location.folder / ADAPTER_CONFIG)["base_model_name_or_path"]
        local |= {base.name, named}
    return local


def _is_path(value: object) -> bool:
    """Whether this has a folder in it, and yet can't be a hub id, which is OWNER/NAME."""
    if not isinstance(value, str) or re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", value):
        return False
    return "/" in value or "\\" in value


def side_files_digest(source: Source) -> str:
    """Of what they say, so respelling the tokenizer's settings doesn't change it."""
    paths = source.companions()
    content: dict[str, Any] = {name: checksum(path) for name, path in paths.items()}
    if paths.keys() >= {"tokenizer_config.json", "tokenizer.json"}:
        settings = read_json(paths["tokenizer_config.json"])
        content["tokenizer_config.json"] = _for_transformers_4(settings, paths["tokenizer.json"])
    return content_digest(content)


def _for_transformers_4(settings: dict[str, Any], tokenizer_file: Path) -> dict[str, Any]:
    """The same tokenizer, in the keys that transformers 4.57 and 5 both know."""
    settings, kind = dict(settings), settings.get("tokenizer_class")
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    if "backend" not in settings and kind != "TokenizersBackend":  # transformers 4 saved it
        return settings
    named = {k: v for k, v in settings.items() if k.endswith("_token") and isinstance(v, str)}
    if own := {key: token for key, token in named.items() if key not in _USUAL_TOKENS}:
        settings["extra_special_tokens"] = own  # such as `image_token`
    tokenizer = read_json(tokenizer_file)
    if kind in ("LlamaTokenizer", "GemmaTokenizer"):
        # 4 goes by these keys, where 5 goes by the template in tokenizer.json.
        outer = tokenizer.get("post_processor") or {}
        template = [
            piece for p in outer.get("processors", [outer]) for piece in p.get("single", ())
        ]
        added = ["SpecialToken" in piece for piece in template] or [False]
        settings |= {"add_bos_token": added[0], "add_eos_token": added[-1]}
    # Given this key, 4 builds a Llama's tokenizer anew from a file that 5 doesn't save. True is
    # the default, and False is already in tokenizer.json, which the plain class takes as it is.
    if kind == "LlamaTokenizer" and settings.pop("add_prefix_space", None) is False:
        kind, settings = "TokenizersBackend", {"padding_side": "left"} | settings
    if kind == "TokenizersBackend":
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
        # Or 4 adds `token_type_ids`, which `generate` refuses, and drops a prefix space.
        settings.setdefault("model_input_names", ["input_ids", "attention_mask"])
        if (tokenizer.get("pre_tokenizer") or {}).get("add_prefix_space"):
            settings["add_prefix_space"] = True
    return settings
