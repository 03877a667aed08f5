"""Cut SmolLM2's first blocks into a small model, for tests that need a trained model's outliers.

The whole embedding would be larger than the blocks, so the model keeps only the rows that two texts
need. Those texts are stored as SmolLM2's own tokens with spaces between them, and the small model's
tokenizer splits at spaces. The blocks therefore see just what they would see in the whole model.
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
    """The paths of the small model and its two texts. Each text is jsonl, with a `text` column."""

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
        """Write both texts to a new folder as ordinary words, which any tokenizer can take."""
        folder.mkdir()
        decoder = decoders.ByteLevel()
        for path in (self.calibration, self.held_out):
            texts = []
            for line in path.read_text().splitlines():
                tokens = json.loads(line)["text"].split()
                texts.append(decoder.decode(tokens))
            (folder / path.name).write_text(_jsonl(texts))
        return RealBlocks(folder)


PACKED = RealBlocks(PACK / "smollm2")


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    """Return a temporary folder that lasts until the process ends."""
    return tempfile.TemporaryDirectory(prefix="smollm2-blocks-")


@cache
def real_blocks(blocks: int = BLOCKS) -> RealBlocks:
    """Return a model of SmolLM2's first `blocks` blocks, cut from the pack or else from the hub."""
    target = RealBlocks(Path(_scratch().name, str(blocks)))
    if PACKED.folder.is_dir():
        _copy_first_blocks(PACKED, target, blocks)
    else:
        cut_from_the_hub(target, blocks)
    return target


def cut_from_the_hub(target: RealBlocks, blocks: int = BLOCKS) -> None:
    """Download SmolLM2, and write its first blocks and two texts to `target`.

    The texts come from Python's own documentation, which needs no download.
    """
    whole = locate(SMOL).folder
    tokenizer = Tokenizer.from_file(str(whole / "tokenizer.json"))
    documentation = " ".join(topics[name] for name in sorted(topics))
    single_spaced = " ".join(documentation.split())
    token_count = (CALIBRATION_ROWS + HELD_OUT_ROWS) * ROW_TOKENS
    tokens = tokenizer.encode(single_spaced).tokens[:token_count]
    vocabulary = [_END, *sorted(set(tokens))]

    tensors = load_file(whole / "model.safetensors")
    kept_rows = [tokenizer.token_to_id(token) for token in vocabulary]
    tensors[_EMBEDDING] = tensors[_EMBEDDING][kept_rows]
    config = json.loads((whole / "config.json").read_text())
    config["vocab_size"] = len(vocabulary)
    _save_model(target.model, config, tensors, blocks)
    _save_tokenizer(target.model, vocabulary)

    starts = range(0, len(tokens), ROW_TOKENS)
    rows = [" ".join(tokens[start : start + ROW_TOKENS]) for start in starts]
    target.calibration.write_text(_jsonl(rows[:CALIBRATION_ROWS]))
    target.held_out.write_text(_jsonl(rows[CALIBRATION_ROWS:]))


def _jsonl(texts: Iterable[str]) -> str:
    return "".join(json.dumps({"text": text}) + "\n" for text in texts)


def _copy_first_blocks(source: RealBlocks, target: RealBlocks, blocks: int) -> None:
    """Copy a small model and its texts, keeping only the model's first `blocks` blocks."""
    shutil.copytree(source.folder, target.folder, ignore=shutil.ignore_patterns("*.safetensors"))
    config = json.loads((source.model / "config.json").read_text())
    _save_model(target.model, config, load_file(source.model / "model.safetensors"), blocks)


def _save_model(folder: Path, config: dict[str, Any], tensors: Tensors, blocks: int) -> None:
    """Save a model's config and tensors, leaving out all blocks but the first `blocks`."""
    dropped_blocks = range(blocks, config["num_hidden_layers"])
    prefixes = tuple(f"model.layers.{index}." for index in dropped_blocks)
    kept = {name: tensor for name, tensor in tensors.items() if not name.startswith(prefixes)}
    folder.mkdir(parents=True, exist_ok=True)
    save_file(kept, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": blocks}))


def _save_tokenizer(folder: Path, vocabulary: list[str]) -> None:
    """Save a tokenizer that splits at spaces, and looks each word up in `vocabulary`."""
    token_ids = {token: token_id for token_id, token in enumerate(vocabulary)}
    tokenizer = Tokenizer(models.WordLevel(token_ids, _END))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=_END).save_pretrained(folder)
