"""A folder of Meta shards or layer chunks, presented as a Hugging Face model."""

from pathlib import Path
from typing import Any

from distquant.model.checkpoint import Checkpoint


def is_meta_folder(folder: Path) -> bool:
    return (folder / "params.json").is_file() and not (folder / "config.json").exists()


def open_meta_folder(folder: Path) -> tuple[dict[str, Any], Checkpoint]:
    """The config.json that describes it, and its tensors under transformers' names."""
    raise NotImplementedError
