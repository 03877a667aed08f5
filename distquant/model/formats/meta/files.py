"""The weight files of a Meta folder: shards, or Tenstorrent's layer chunks."""

import re
from itertools import groupby
from pathlib import Path

from distquant.errors import UserError
from distquant.model.formats.checkpoint import Checkpoint, open_file
from distquant.model.formats.meta.params import PARAMS
from distquant.model.formats.meta.tensors import BLOCK

_SHARD = re.compile(r"consolidated(?:\.(\d+))?\.pth")
_CHUNK = re.compile(r"layers_\d+-\d+\.pth")


def shard_name(rank: int) -> str:
    return f"consolidated.{rank:02}.pth"


def chunk_name(blocks: range) -> str:
    return f"layers_{blocks[0]}-{blocks[-1]}.pth"


def is_meta_folder(folder: Path) -> bool:
    if (folder / "config.json").exists():
        return False
    names = (path.name for path in folder.glob("*.pth"))
    return (folder / PARAMS).is_file() or any(
        _SHARD.fullmatch(name) or _CHUNK.fullmatch(name) for name in names
    )


def open_ranks(folder: Path, blocks: int) -> list[Checkpoint]:
    """Each rank's tensors, under Meta's names. Chunks together make one rank."""
    paths = sorted(folder.glob("[!.]*.pth"))
    shards = [path for path in paths if _SHARD.fullmatch(path.name)]
    own = shards or [path for path in paths if _CHUNK.fullmatch(path.name)]
    if not own:
        raise UserError(
            f"{folder} has no weights. Beside {PARAMS} it needs {shard_name(0)} and any further "
            "shards, or layers_A-B.pth chunks."
        )
    if stray := [path.name for path in paths if path not in own]:
        raise UserError(
            f"{folder} holds {stray[0]} beside {own[0].name}, and Meta's loaders take every .pth "
            "file for part of the model. Move the one that doesn't belong."
        )
    if shards:
        return [_open(path) for path in _by_rank(shards)]
    return [_merge_chunks(own, blocks)]


def _open(path: Path) -> Checkpoint:
    # Older folders store the rotary frequencies, which no model reads.
    return {name: t for name, t in open_file(path).items() if not name.endswith("rope.freqs")}


def _by_rank(paths: list[Path]) -> list[Path]:
    ranks: dict[int, Path] = {}
    for path in paths:
        rank = int("".join(filter(str.isdigit, path.name)) or 0)
        if ranks.setdefault(rank, path) != path:
            raise UserError(f"{ranks[rank]} and {path.name} are both shard {rank}. Move one away.")
    if missing := [rank for rank in range(len(ranks)) if rank not in ranks]:
        raise UserError(f"{paths[0].parent} lacks {shard_name(missing[0])}. Copy every shard.")
    return [ranks[rank] for rank in sorted(ranks)]


def _merge_chunks(paths: list[Path], blocks: int) -> Checkpoint:
    """Go by what the chunks hold, since Tenstorrent's script can give them false names."""
    merged: Checkpoint = {}
    holders: dict[str, Path] = {}
    for path in paths:
        for name, stored in _open(path).items():
            if holders.setdefault(name, path) != path:
                raise UserError(
                    f"{holders[name]} and {path.name} overlap: both hold {name}. Keep the chunks "
                    "of one conversion only."
                )
            merged[name] = stored
    for present, run in groupby(range(blocks), lambda block: BLOCK["q"].name(block) in merged):
        if not present:
            gap = list(run)
            raise UserError(
                f"The chunks in {paths[0].parent} lack layers {gap[0]}-{gap[-1]} of the {blocks} "
                f"that {PARAMS} declares. Copy every chunk."
            )
    return merged
