"""The first blocks of SmolLM2, as a small model of their own. Random weights have no outliers.

The whole embedding would be larger than the blocks, so it keeps only the rows that two texts need.
Those texts are stored as SmolLM2's own tokens with spaces between them, and the small model's
tokenizer splits at spaces. So the blocks see just what they would see in the whole model.
"""

import json
import shutil
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from distquant.model.formats.hub import locate
from distquant.model.layout import Tensors
from tools.bare_node import PACK

SMOL = "HuggingFaceTB/SmolLM2-135M"
BLOCKS = 3
CALIBRATION_ROWS = 32
HELD_OUT_ROWS = 8
ROW_TOKENS = 512
_END = "<|endoftext|>"
_EMBEDDING = "model.embed_tokens.weight"


@dataclass(frozen=True)
class RealBlocks:
    """Where the model and its two texts are. Each text is jsonl, with a `text` column."""

    folder: Path

    @property
    def model(self) -> Path:
        return self.folder / "model"

    @property
    def calibration(self) -> Path:
        return self.folder / "calibration.jsonl"

    @property
    def held_out(self) -> Path:
        return self.folder / "held-out.jsonl"

    def with_plain_text(self, folder: Path) -> "RealBlocks":
        """Write the same texts there as ordinary words, for a model with its own tokenizer."""
        plain = RealBlocks(folder)
        folder.mkdir()
        for path in (self.calibration, self.held_out):
            rows = (json.loads(line)["text"].split() for line in path.read_text().splitlines())
            texts = map(decoders.ByteLevel().decode, rows)
            (folder / path.name).write_text(_jsonl(texts))
        return plain


PACKED = RealBlocks(PACK / "smollm2")


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    """A folder that lasts until the process ends."""
    return tempfile.TemporaryDirectory(prefix="smollm2-blocks-")


@cache
def real_blocks(blocks: int = BLOCKS) -> RealBlocks:
    """Return that many blocks, from the pack if there is one, and otherwise from the hub."""
    wanted = RealBlocks(Path(_scratch().name, str(blocks)))
    if PACKED.folder.is_dir():
        _shorten(PACKED, wanted, blocks)
    else:
        cut_from_the_hub(wanted, blocks)
    return wanted


def cut_from_the_hub(target: RealBlocks, blocks: int = BLOCKS) -> None:
    whole = locate(SMOL).folder
    tokenizer = Tokenizer.from_file(str(whole / "tokenizer.json"))
    text = " ".join(word for name in sorted(topics) for word in topics[name].split())
    tokens = tokenizer.encode(text).tokens[: (CALIBRATION_ROWS + HELD_OUT_ROWS) * ROW_TOKENS]
    vocabulary = [_END, *sorted(set(tokens))]

    tensors = load_file(whole / "model.safetensors")
    tensors[_EMBEDDING] = tensors[_EMBEDDING][list(map(tokenizer.token_to_id, vocabulary))]
    config = json.loads((whole / "config.json").read_text()) | {"vocab_size": len(vocabulary)}
    _save_model(target.model, config, tensors, blocks)
    _save_tokenizer(target.model, vocabulary)

    starts = range(0, len(tokens), ROW_TOKENS)
    rows = [" ".join(tokens[start : start + ROW_TOKENS]) for start in starts]
    target.calibration.write_text(_jsonl(rows[:CALIBRATION_ROWS]))
    target.held_out.write_text(_jsonl(rows[CALIBRATION_ROWS:]))


def _jsonl(texts: Iterable[str]) -> str:
    return "".join(json.dumps({"text": text}) + "\n" for text in texts)


def _shorten(source: RealBlocks, target: RealBlocks, blocks: int) -> None:
    shutil.copytree(source.folder, target.folder, ignore=shutil.ignore_patterns("*.safetensors"))
    config = json.loads((source.model / "config.json").read_text())
    _save_model(target.model, config, load_file(source.model / "model.safetensors"), blocks)


def _save_model(folder: Path, config: dict[str, Any], tensors: Tensors, blocks: int) -> None:
    later = tuple(f"model.layers.{index}." for index in range(blocks, config["num_hidden_layers"]))
    kept = {name: tensor for name, tensor in tensors.items() if not name.startswith(later)}
    folder.mkdir(parents=True, exist_ok=True)
    save_file(kept, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": blocks}))


def _save_tokenizer(folder: Path, vocabulary: list[str]) -> None:
    numbers = {token: number for number, token in enumerate(vocabulary)}
    tokenizer = Tokenizer(models.WordLevel(numbers, _END))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=_END).save_pretrained(folder)
