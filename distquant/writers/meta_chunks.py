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
    check_model("meta-chunks", plan, source)
    remedy = "Tenstorrent's loader takes floats, which --smooth all smooths."
    check_scheme("meta-chunks", plan, [FLOAT], remedy)
    return plan


def files(result: Result, layout: LayoutOptions) -> Files:
    blocks, size = range(result.arch.blocks), layout.chunk_size
    chunks = [blocks[start : start + size] for start in blocks[::size]]
    written: Files = {
        chunk_name(chunk): partial(result.write_pth, tensors=partial(_chunk, blocks=chunk))
        for chunk in chunks
    }
    return written | small_files(result.source)


def next_steps(result: Result, layout: LayoutOptions, folder: Path) -> list[str]:
    return [
        f"For tt-metal's 70B demo: export LLAMA_CKPT_DIR={shlex.quote(str(folder))}",
        "Add no other .pth file to this folder: Tenstorrent's loader takes them all.",
    ]


def contents(folder: Path) -> Iterable[Entry]:
    return list_tensor_files(folder.glob("*.pth"))


def read_back(folder: Path, shapes: Result, layout: LayoutOptions) -> BlockReader:
    return partial(read_joined, open_ranks(folder, shapes.arch.blocks), shapes.arch)


def _chunk(result: Result, blocks: range) -> NamedTensors:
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
