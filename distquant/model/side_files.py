"""A model's *side files*: the files beside its weights that are copied into its exports.

A model's folder often holds private things too, such as training data. So a file is copied only if
a loader looks for it by name, if the tokenizer's config or code names it, or if it is a licence.
"""

import re
from pathlib import Path

from distquant.base.files import read_json
from distquant.model.formats.checkpoint import WEIGHT_FILES

# transformers, sentence-transformers, vLLM and Meta's code look for files under these names. The
# last line matches the plugins that a model brings for a server.
_READ_BY_LOADERS = re.compile(
    r"(generation|tokenizer|processor|(video_)?preprocessor|audio_tokenizer)_config\.json"
    r"|(tokenizer|special_tokens_map|added_tokens|vocab|tekken|chat_template)\.json"
    r"|(tokenizer|tiktoken|spiece|spm|sentencepiece(\.bpe)?)\.model|tokenizer\.model\.v\w+"
    r"|(vocab|merges)\.txt|([\w.-]*chat_template[\w.-]*|additional_chat_templates/[^/]+)\.jinja"
    r"|(modules|sentence_bert_config|config_sentence_transformers)\.json"
    r"|\w*(tool|reasoning)\w*_parser\w*\.py|custom_generate/(\w+\.py|requirements\.txt)"
)
# This matches `LICENSE`, `Notice.txt` and `LICENSE-MODEL`, but not `license_keys.txt`.
LICENCE = re.compile(r"(?i:licen[cs]e|notice|use_policy)([-_.][A-Z\d.]+)*(\.txt|\.md)?")
# An export replaces these files with its own.
_REPLACED = re.compile(
    r"README\.md|adapter_(config\.json|model\.\w+)|"
    r"(source_|hf_quant_)?config\.json|(params|distquant)\.json|checklist\.chk"
    r"|[\w.-]*mtp[\w.-]*\.safetensors"
    r"|(model|pytorch_model|consolidated|layers_)[-.\dof]*\.(safetensors|bin|pth)(\.index\.json)?"
)
# These files are fetched from the hub. `side_files` decides among them once they are here.
HUB_PATTERNS = (
    "generation_config.json",
    "*processor_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "tokeniz*",
    "vocab.*",
    "merges.txt",
    "*.model",
    "*.tiktoken",
    "chat_template.*",
    "*chat_template.jinja",
    "*chat_template_*.jinja",
    "additional_chat_templates/*.jinja",
    "LICENSE*",
    "NOTICE*",
    "USE_POLICY*",
    "tekken.json",
    "*.py",
    "custom_generate/*",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
)

_QUOTED_TEXT = re.compile(r"'([^']+)'")
_MODULE_OF_CLASS = re.compile(r"(\w+)\.\w+'")  # as in `'tokenization_own.OwnTokenizer'`
_RELATIVE_IMPORT = re.compile(r"^\s*from \.\s*(?:import )?(\w+)", re.MULTILINE)
_VOCABULARY_FILE = re.compile(r"""_file["']\s*:\s*["']([^"']+)""")  # as in `"vocab_file": "x"`


def side_files(folder: Path) -> dict[str, Path]:
    """Return the files in a model's folder that exports copy, by their paths within the folder."""
    modules = module_folders(folder)
    paths: list[Path] = []
    for subfolder in ("", "additional_chat_templates", "custom_generate", *modules):
        paths += (folder / subfolder).glob("*")
    files = {str(path.relative_to(folder)): path for path in sorted(paths) if path.is_file()}

    named = _files_named_by_tokenizer(files)
    for module in modules:
        named.update(f"{module}/{name}" for name in ("config.json", *WEIGHT_FILES))
    return {
        name: path
        for name, path in files.items()
        if name in named or _READ_BY_LOADERS.fullmatch(name) or LICENCE.fullmatch(name)
    }


def belongs_to_tokenizer(name: str) -> bool:
    """Return whether a side file is the tokenizer's, and not a licence or another part's file."""
    return not (LICENCE.fullmatch(name) or re.search("generat|processor|_parser", name))


def module_folders(folder: Path) -> list[str]:
    """List the subfolders in which an embedding model keeps its last steps, such as `1_Pooling`."""
    path = folder / "modules.json"
    if not path.is_file():
        return []
    text = path.read_text(encoding="utf-8", errors="replace")
    return re.findall(r'"path"\s*:\s*"(\w[\w.-]*)"', text)


def uncopied_entries(folder: Path) -> list[str]:
    """List the visible entries of a model's folder that exports neither copy nor replace."""
    copied = {Path(name).parts[0] for name in side_files(folder)}
    names = sorted(path.name for path in folder.glob("[!.]*"))
    return [name for name in names if name not in copied and not _REPLACED.fullmatch(name)]


def _files_named_by_tokenizer(files: dict[str, Path]) -> set[str]:
    """Return the files that tokenizer_config.json names, and those that custom code needs.

    That code is a tokenizer's or a processor's, which its config names under `auto_map`.
    """
    config = read_json(files["tokenizer_config.json"]) if "tokenizer_config.json" in files else {}
    # Searching the values' `repr` finds the strings in them, however those are nested.
    file_values = [value for key, value in config.items() if key.endswith(("_file", "_files"))]
    named = {Path(path).name for path in _QUOTED_TEXT.findall(repr(file_values))}

    auto_maps = [config.get("auto_map")]
    for name, path in files.items():
        if name.endswith("processor_config.json"):
            auto_maps.append(read_json(path).get("auto_map"))

    pending_modules = _MODULE_OF_CLASS.findall(repr(auto_maps))
    while pending_modules:
        name = f"{pending_modules.pop()}.py"
        if name in files and name not in named:
            code = files[name].read_text(encoding="utf-8", errors="replace")
            named.add(name)
            named.update(_VOCABULARY_FILE.findall(code))
            pending_modules += _RELATIVE_IMPORT.findall(code)
    return named
