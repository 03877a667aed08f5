"""The files beside a model's weights that travel into its exports.

A model's folder often holds private things too, such as training data. So a file travels only if
a loader looks for it by name, if the tokenizer's config or code names it, or if it is a licence.
"""

import re
from pathlib import Path

from distquant.base.files import read_json
from distquant.model.formats.checkpoint import WEIGHT_FILES

# The names under which transformers, sentence-transformers, vLLM and Meta's code look, and those
# of the plugins that a model brings for a server.
_READ_BY_LOADERS = re.compile(
    r"(generation|tokenizer|processor|(video_)?preprocessor|audio_tokenizer)_config\.json"
    r"|(tokenizer|special_tokens_map|added_tokens|vocab|tekken|chat_template)\.json"
    r"|(tokenizer|tiktoken|spiece|spm|sentencepiece(\.bpe)?)\.model|tokenizer\.model\.v\w+"
    r"|(vocab|merges)\.txt|([\w.-]*chat_template[\w.-]*|additional_chat_templates/[^/]+)\.jinja"
    r"|(modules|sentence_bert_config|config_sentence_transformers)\.json"
    r"|\w*(tool|reasoning)\w*_parser\w*\.py|custom_generate/(\w+\.py|requirements\.txt)"
)
# Such as `LICENSE`, `Notice.txt` and `LICENSE-MODEL`, but not `license_keys.txt`.
_LICENCE = re.compile(r"(?i:licen[cs]e|notice|use_policy)([-_.][A-Z\d.]+)*(\.txt|\.md)?")
# What an export replaces with files of its own.
_REPLACED = re.compile(
    r"README\.md|adapter_(config\.json|model\.\w+)|"
    r"(source_|hf_quant_)?config\.json|(params|distquant)\.json|checklist\.chk"
    r"|[\w.-]*mtp[\w.-]*\.safetensors"
    r"|(model|pytorch_model|consolidated|layers_)[-.\dof]*\.(safetensors|bin|pth)(\.index\.json)?"
)
# What to fetch from the hub. Which of it travels is decided once it is here.
HUB_PATTERNS = (
    *("generation_config.json", "*processor_config.json", "special_tokens_map.json"),
    *("added_tokens.json", "tokeniz*", "vocab.*", "merges.txt", "*.model", "*.tiktoken"),
    *(
        "chat_template.*",
        "*chat_template.jinja",
        "*chat_template_*.jinja",
        "additional_chat_templates/*.jinja",
    ),
    *("LICENSE*", "NOTICE*", "USE_POLICY*", "tekken.json", "*.py", "custom_generate/*"),
    *("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"),
)


def companions(folder: Path) -> dict[str, Path]:
    """By their paths within the folder."""
    modules = module_folders(folder)
    subfolders = ("", "additional_chat_templates", "custom_generate", *modules)
    paths = sorted(path for name in subfolders for path in (folder / name).glob("*"))
    files = {str(path.relative_to(folder)): path for path in paths if path.is_file()}
    named = _named_by_tokenizer(files)
    named |= {f"{module}/{name}" for module in modules for name in ("config.json", *WEIGHT_FILES)}
    return {
        name: path
        for name, path in files.items()
        if name in named or _READ_BY_LOADERS.fullmatch(name) or _LICENCE.fullmatch(name)
    }


def is_tokenizers(name: str) -> bool:
    """Of the companions: one that belongs to the tokenizer."""
    return not (_LICENCE.fullmatch(name) or re.search("generat|processor|_parser", name))


def module_folders(folder: Path) -> list[str]:
    """Where an embedding model keeps the steps after the blocks, such as `1_Pooling`."""
    path = folder / "modules.json"
    text = path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
    return re.findall(r'"path"\s*:\s*"(\w[\w.-]*)"', text)


def left_behind(folder: Path) -> list[str]:
    """What no export takes, at the folder's top. Hidden files go without saying."""
    taken = {Path(name).parts[0] for name in companions(folder)}
    names = sorted(path.name for path in folder.glob("[!.]*"))
    return [name for name in names if name not in taken and not _REPLACED.fullmatch(name)]


def _named_by_tokenizer(files: dict[str, Path]) -> set[str]:
    """The files in tokenizer_config.json, and those that a tokenizer's or a processor's own code
    imports or names as its vocabulary."""
    config = read_json(files["tokenizer_config.json"]) if "tokenizer_config.json" in files else {}
    stated = [value for key, value in config.items() if key.endswith(("_file", "_files"))]
    named = {Path(name).name for name in re.findall(r"'([^']+)'", repr(stated))}
    processors = (read_json(p) for n, p in files.items() if n.endswith("processor_config.json"))
    own_code = [each.get("auto_map") for each in (config, *processors)]
    modules = re.findall(r"(\w+)\.\w+'", repr(own_code))
    while modules:
        if (name := f"{modules.pop()}.py") in files and name not in named:
            code = files[name].read_text(encoding="utf-8", errors="replace")
            modules += re.findall(r"^\s*from \.\s*(?:import )?(\w+)", code, re.MULTILINE)
            named |= {name, *re.findall(r"""_file["']\s*:\s*["']([^"']+)""", code)}
    return named
