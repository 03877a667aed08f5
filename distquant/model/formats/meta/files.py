"""The weight files of a Meta folder: a shard for each rank, or Tenstorrent's chunks of layers."""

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
    """Return the file name of a tensor-parallel rank's shard."""
    return f"consolidated.{rank:02}.pth"


def chunk_name(blocks: range) -> str:
    """Return the file name of the chunk that holds these blocks."""
    return f"layers_{blocks[0]}-{blocks[-1]}.pth"


def is_meta_folder(folder: Path) -> bool:
    """Return whether a folder has Meta's params.json, shards or chunks, and no config.json."""
    if (folder / "config.json").exists():
        return False
    if (folder / PARAMS).is_file():
        return True
    names = [path.name for path in folder.glob("*.pth")]
    return any(_SHARD.fullmatch(name) or _CHUNK.fullmatch(name) for name in names)


def open_ranks(folder: Path, blocks: int) -> list[Checkpoint]:
    """List each rank's tensors under Meta's names. A folder of chunks counts as one rank."""
    paths = sorted(folder.glob("[!.]*.pth"))
    shards = [path for path in paths if _SHARD.fullmatch(path.name)]
    chunks = [path for path in paths if _CHUNK.fullmatch(path.name)]
    weight_files = shards or chunks
    if not weight_files:
        raise UserError(
            f"{folder} has no weights. Beside {PARAMS} it needs {shard_name(0)} and any further "
            "shards, or layers_A-B.pth chunks."
        )

    strays = [path for path in paths if path not in weight_files]
    if strays:
        raise UserError(
            f"{folder} holds {strays[0].name} beside {weight_files[0].name}, and Meta's loaders "
            "take every .pth file for part of the model. Move the one that doesn't belong."
        )

    if shards:
        return [_list_tensors(path) for path in _sort_by_rank(shards)]
    return [_merge_chunks(chunks, blocks)]


def _list_tensors(path: Path) -> Checkpoint:
    """List a file's tensors, less the rotary frequencies that old files have and no model reads."""
    tensors = open_file(path)
    return {name: stored for name, stored in tensors.items() if not name.endswith("rope.freqs")}


def _sort_by_rank(shards: list[Path]) -> list[Path]:
    """Sort shards by the numbers in their names. Refuse them if a rank is missing or repeated."""
    by_rank: dict[int, Path] = {}
    for path in shards:
        digits = "".join(filter(str.isdigit, path.name))
        rank = int(digits or 0)
        if rank in by_rank:
            raise UserError(
                f"{by_rank[rank]} and {path.name} are both shard {rank}. Move one away."
            )
        by_rank[rank] = path

    ranks = range(len(by_rank))
    for rank in ranks:
        if rank not in by_rank:
            raise UserError(f"{shards[0].parent} lacks {shard_name(rank)}. Copy every shard.")
    return [by_rank[rank] for rank in ranks]


def _merge_chunks(chunks: list[Path], blocks: int) -> Checkpoint:
    """List the tensors of all chunks together. Refuse chunks that overlap, or that leave a gap.

    Only the chunks' contents count, since Tenstorrent's script can give them false names.
    """
    merged: Checkpoint = {}
    chunk_by_tensor: dict[str, Path] = {}
    for path in chunks:
        for name, stored in _list_tensors(path).items():
            if name in merged:
                raise UserError(
                    f"{chunk_by_tensor[name]} and {path.name} overlap: both hold {name}. Keep the "
                    "chunks of one conversion only."
                )
            merged[name] = stored
            chunk_by_tensor[name] = path

    def is_present(block: int) -> bool:
        return BLOCK["q"].name(block) in merged

    for present, consecutive_blocks in groupby(range(blocks), is_present):
        if not present:
            gap = list(consecutive_blocks)
            raise UserError(
                f"The chunks in {chunks[0].parent} lack layers {gap[0]}-{gap[-1]} of the {blocks} "
                f"that {PARAMS} declares. Copy every chunk."
            )
    return merged
