"""What users bring in place of a model, and what they can do about it."""

from pathlib import Path

from distquant.base.files import read_json
from distquant.errors import UserError

ADAPTER_CONFIG = "adapter_config.json"
_FROM_GGUF = (
    "Pass the Hugging Face model that it was made from. If there is none, load it with "
    "transformers' `from_pretrained(FOLDER, gguf_file=NAME)` and `save_pretrained` the result."
)


def file_error(path: Path) -> UserError:
    if path.suffix.lower() == ".gguf":
        return UserError(f"{path} is a GGUF file, which distquant doesn't read. {_FROM_GGUF}")
    return UserError(f"{path} is a file. Pass the folder with config.json and the weights.")


def folder_error(folder: Path, name: str, lacks: str) -> UserError:
    """For a model that `lacks` its config or its weights."""
    if (folder / ADAPTER_CONFIG).is_file():
        base = read_json(folder / ADAPTER_CONFIG).get("base_model_name_or_path") or "its base model"
        return UserError(
            f"{name} is an adapter (LoRA), not a whole model. Merge it into {base} with PEFT's "
            "`merge_and_unload()`, `save_pretrained` the result and its tokenizer, and pass that "
            "folder."
        )
    # Of a hub repository only the small files are here, so its name must tell.
    if "gguf" in Path(name).name.lower() or any(folder.glob("*.[gG][gG][uU][fF]")):
        return UserError(f"{name} holds GGUF files, which distquant doesn't read. {_FROM_GGUF}")
    return UserError(
        f"{name} has no {lacks}. Pass a Hugging Face model's folder or hub id, with config.json "
        "and safetensors or .bin weights."
    )
