"""Tenstorrent's layer chunks: Meta's tensors, unsharded, a few layers to a file."""

import shlex
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from distquant.base.tensorfile import NamedTensors
from distquant.config import LayoutOptions
from distquant.model.formats.meta.files import chunk_name, open_ranks
from distquant.model.source import Source
from distquant.quant.formats import FLOAT
from distquant.quant.plan import Plan
from distquant.store.result import Result
from distquant.writers import BlockReader, Files, Writer
from distquant.writers.common import check_scheme
from distquant.writers.listing import Entry, list_tensor_files
from distquant.writers.meta.common import (
    block_tensors,
    check_model,
    outer_tensors,
    read_joined,
    small_files,
)


def resolve(plan: Plan, source: Source, layout: LayoutOptions) -> Plan:
    """Refuse anything but a plain Llama in float. The plan needs no change."""
    check_model("meta-chunks", plan, source)
    remedy = "Tenstorrent's loader takes floats, which --smooth all smooths."
    check_scheme("meta-chunks", plan, [FLOAT], remedy)
    return plan


def files(result: Result, layout: LayoutOptions) -> Files:
    """Return the export's files: one for each `--chunk-size` blocks, and Meta's small files."""
    block_count = result.arch.blocks
    file_writers: Files = {}
    for start in range(0, block_count, layout.chunk_size):
        blocks = range(start, min(start + layout.chunk_size, block_count))
        tensors = partial(_chunk_tensors, blocks=blocks)
        file_writers[chunk_name(blocks)] = partial(result.write_pth, tensors=tensors)
    return file_writers | small_files(result.source)


def next_steps(result: Result, layout: LayoutOptions, folder: Path) -> list[str]:
    """Return lines for the user on how to load the chunks in tt-metal."""
    return [
        f"For tt-metal's 70B demo: export LLAMA_CKPT_DIR={shlex.quote(str(folder))}",
        "Add no other .pth file to this folder: Tenstorrent's loader takes them all.",
    ]


def contents(folder: Path) -> Iterable[Entry]:
    """List the tensors in every chunk."""
    return list_tensor_files(folder.glob("*.pth"))


def read_back(folder: Path, shapes: Result, layout: LayoutOptions) -> BlockReader:
    """Return a function that reads one block of the export, or the tensors outside the blocks."""
    return partial(read_joined, open_ranks(folder, shapes.arch.blocks), shapes.arch)


def _chunk_tensors(result: Result, blocks: range) -> NamedTensors:
    """Yield one chunk's tensors. The first chunk also holds those outside the blocks."""
    if blocks.start == 0:
        yield from outer_tensors(result)
    yield from block_tensors(result, blocks)


WRITER = Writer(
    resolve=resolve,
    files=files,
    next_steps=next_steps,
    contents=contents,
    read_back=read_back,
    layout_options=("chunk_size",),
)
