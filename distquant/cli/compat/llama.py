"""The flags of Meta's `convert_hf_weights_to_llama.py` and of Tenstorrent's `repack_weights.py`."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from distquant.cli.compat.common import (
    AddArgument,
    announce_command,
    open_config_only,
    path_argument,
)
from distquant.config import LayoutOptions
from distquant.errors import UserError

if TYPE_CHECKING:
    from distquant.model.source import Source

_SHARDS_BY_MODEL_SIZE = {
    "7B": 1,
    "7Bf": 1,
    "13B": 2,
    "13Bf": 2,
    "30B": 4,
    "34B": 4,
    "65B": 8,
    "70B": 8,
    "70Bf": 8,
}


def meta_flags(add: AddArgument) -> None:
    """Add the flags of Meta's script to a parser."""
    add("--model-path", "--model_path", required=True, help="the model, as a folder or a hub id")
    add(
        "--model-size",
        "--model_size",
        default="7Bf",
        type=_normalize_model_size,
        choices=_SHARDS_BY_MODEL_SIZE,
        help="the model's size, which sets the number of shards (default: %(default)s)",
    )
    add(
        "--output-dir",
        "--output_dir",
        required=True,
        help="the folder to write; a params.json that is already there is kept",
    )


def tenstorrent_flags(add: AddArgument) -> None:
    """Add the arguments of Tenstorrent's script to a parser."""
    add("in_dir", metavar="IN", help="a folder of Meta shards")
    add("out_dir", metavar="OUT", help="the folder for the chunks")
    add("chunk_size", metavar="CHUNK_SIZE", type=int, help="the number of layers in each file")
    add(
        "-n",
        "--num_layers",
        type=int,
        metavar="LAYERS",
        help="the number of layers, which is only checked against the model",
    )
    add(
        "-hs",
        "--hidden_size",
        type=int,
        metavar="WIDTH",
        help="the hidden size, which is only checked against the model",
    )


def _normalize_model_size(text: str) -> str:
    """Return a size such as `13bf` in Meta's own spelling, `13Bf`."""
    return text.lower().replace("b", "B")


def run_meta(flags: argparse.Namespace) -> str:
    """Convert a model to bf16 shards, as Meta's convert_hf_weights_to_llama.py does."""
    from distquant.cli.compat.merging import convert_among_user_files

    source = open_config_only(flags.model_path, "bfloat16")
    shards = _SHARDS_BY_MODEL_SIZE[flags.model_size]
    words: list[object] = ["convert", path_argument(flags.model_path), "--to", "meta"]
    words += ["--out", path_argument(flags.output_dir), "--shards", shards]
    words += ["--meta-layout", _choose_meta_layout(source, shards), "--dtype", "bfloat16"]
    config = announce_command(words, flags.overwrite)
    return convert_among_user_files(config, source)


def _choose_meta_layout(source: Source, shards: int) -> str:
    """Return `llama2`, the script's own layout, or `llama3` if that can't express the model."""
    from distquant.writers.request import plan_conversion

    try:
        plan_conversion("meta", LayoutOptions(shards=shards, meta_layout="llama2"), source)
    except UserError:
        return "llama3"
    return "llama2"


def run_tenstorrent(flags: argparse.Namespace) -> str:
    """Repack Meta's shards into chunks of layers, as Tenstorrent's repack_weights.py does."""
    from distquant.cli.compat.merging import convert_among_user_files

    words: list[object] = ["convert", path_argument(flags.in_dir), "--to", "meta-chunks"]
    words += ["--out", path_argument(flags.out_dir), "--chunk-size", flags.chunk_size]
    config = announce_command(words, flags.overwrite)
    if not Path(config.source).is_dir():
        raise UserError(f"There is no folder {config.source}. Pass the one with Meta's shards.")

    source = open_config_only(config.source)
    _check_size_flag("-n", flags.num_layers, source.arch.blocks)
    _check_size_flag("-hs", flags.hidden_size, source.arch.hidden_size)
    return convert_among_user_files(config, source)


def _check_size_flag(flag: str, given: int | None, actual: int) -> None:
    """Refuse a size on the command line that differs from the model's."""
    if given is not None and given != actual:
        raise UserError(f"{flag} is {given}, but this model's is {actual}. Leave {flag} out.")
