"""Making a `Source` that the driver opened readable on a node that may lack its files."""

import os
import socket
from dataclasses import replace
from functools import partial
from pathlib import Path

from distquant.base.paths import is_url
from distquant.errors import UserError
from distquant.model.formats.adapter import ADAPTER_FILES
from distquant.model.formats.checkpoint import Checkpoint, FileRead, Read, redirect_reads
from distquant.model.formats.hub import Location, has_weights, locate_alone, read_downloading
from distquant.model.formats.meta.files import is_meta_folder
from distquant.model.source import Source


def source_on_this_node(source: Source) -> Source:
    """Return the source as this node can read it.

    A node that sees the driver's files reads those. Any other node downloads each shard when it
    first reads from it. An adapter and its base are two locations, and each is treated separately.
    """
    location = source.location
    base = location.base
    if base is None:
        if _sees_weights(location):
            return source
        source, here = _download_on_read(source, location)
        return replace(source, location=here)

    if not _sees_weights(base):
        source, base = _download_on_read(source, base)
    sees_adapter = any((location.folder / name).exists() for name in ADAPTER_FILES)
    if not sees_adapter and not is_meta_folder(location.folder):
        source, location = _download_on_read(source, location)
    return replace(source, location=replace(location, base=base))


def _sees_weights(location: Location) -> bool:
    return has_weights(location) or is_meta_folder(location.folder)


def _download_on_read(source: Source, location: Location) -> tuple[Source, Location]:
    """Point a source's reads from `location` at this node's own cache, which fills as they happen.

    Return that source, and the location in this node's cache.
    """
    if location.revision is None:
        raise UserError(
            f"The node {socket.gethostname()} can't see the model in {location.folder}. Put it on "
            "a disk that all nodes share, or pass a hub id."
        )
    here = locate_alone(location.name, _writable_cache(location), location.revision)
    if is_url(location.name) and here.revision != location.revision:
        raise UserError(f"{location.name} has changed since the job began. Run it again.")

    def downloading(read: Read) -> Read:
        if not isinstance(read, FileRead) or not read.path.is_relative_to(location.folder):
            return read
        shard = str(read.path.relative_to(location.folder))
        return partial(read_downloading, here, shard, read)

    def redirect(tensors: Checkpoint) -> Checkpoint:
        return {name: redirect_reads(stored, downloading) for name, stored in tensors.items()}

    source = replace(
        source,
        checkpoint=redirect(source.checkpoint),
        tower_tensors=redirect(source.tower_tensors),
        unused_tensors=redirect(source.unused_tensors),
    )
    return source, here


def _writable_cache(location: Location) -> str | None:
    """Return the job's --cache-dir if this node can write there, or else None for its own cache."""
    if not location.cache_dir:
        return None
    try:
        Path(location.cache_dir).mkdir(parents=True, exist_ok=True)
    except OSError:
        return None
    return location.cache_dir if os.access(location.cache_dir, os.W_OK) else None
