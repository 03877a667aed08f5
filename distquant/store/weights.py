"""Noticing that a model's weights changed under a run, without reading them for every command.

Workers take a digest of each block as they read it for the job. Later commands compare only the
sizes and times of the model's files, and read the weights again if those have changed.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path

import xxhash
from torch import Tensor

from distquant.base.progress import progress
from distquant.base.tensorfile import as_bytes
from distquant.model.deferred import Lazy, stored_parts
from distquant.model.formats.checkpoint import ALL_ROWS, Checkpoint, file_reads, weight_paths
from distquant.model.source import Source
from distquant.store.run import Run, WeightsRecord, content_digest

_OUTER = "outer"  # This part is all tensors outside the blocks. Other parts are block numbers.
_CHUNK_ROWS = 4096


def hash_tensors(tensors: Iterable[Lazy]) -> str:
    """Hash the bytes of some tensors, without computing any.

    A `Lazy` is an ordinary tensor or a `Deferred` one. A `Deferred` is hashed by the stored tensors
    that it would be computed from.
    """
    digest = xxhash.xxh3_128()
    for tensor in tensors:
        for part in stored_parts(tensor):
            digest.update(as_bytes(part).data)
    return digest.hexdigest()


def current_weights_digest(run: Run, source: Source) -> str | None:
    """Return a digest that equals the run's only if the source still has the run's weights.

    If a part differs, that part's digest is returned, since reading further would tell nothing.
    A run that has recorded no weights gives None.
    """
    record = run.weights
    if record is None:
        return None
    if record.stamp == _files_stamp(source):
        return record.digest

    with progress("Comparing the model with the run's", len(record.digests)) as advance:
        for part, recorded_digest in record.digests.items():
            current_digest = _part_digest(source, part)
            if current_digest != recorded_digest:
                return current_digest
            advance()
    record.stamp = _files_stamp(source)
    return record.digest


def note_weights(run: Run, source: Source) -> WeightsRecord:
    """Return the run's record of its weights, starting one if it has none."""
    if run.weights is None:
        digests = {_OUTER: _part_digest(source, _OUTER)}
        run.weights = WeightsRecord(_files_stamp(source), digests, assumed=run.has_work)
    return run.weights


def complete_digests(run: Run, source: Source) -> None:
    """Take the digests of blocks that no worker has read, as when the statistics were imported."""
    digests = note_weights(run, source).digests
    for index in range(source.arch.blocks):
        part = str(index)
        if part not in digests:
            digests[part] = _part_digest(source, part)


def _files_stamp(source: Source) -> str:
    """Return a string that changes whenever the model's weight files may have changed."""
    location = source.location.weights
    if location.revision:
        return location.revision  # A hub commit never changes.

    sizes_and_times = {}
    for path in (*weight_paths(location.folder), *location.folder.glob("*.pth")):
        if path.exists():
            status = path.stat()
            # Some tools set a file's modification time back, but none does so to its change time.
            sizes_and_times[str(path)] = [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    return content_digest(sizes_and_times)


def _part_digest(source: Source, part: str) -> str:
    """Hash one block, or all tensors outside the blocks, before any adapter is merged in."""
    source = source.unmerged
    if part == _OUTER:
        return hash_tensors(_outer_chunks(source))
    return hash_tensors(source.block(int(part)).values())


def _outer_chunks(source: Source) -> Iterator[Tensor]:
    """Yield every tensor that no block's digest covers, in chunks of rows to save memory.

    Those are the language model's tensors outside the blocks, any tower's, and the unused ones. An
    unused tensor, such as a draft layer's, counts even if it is named like a block's.
    """
    block_prefix = f"{source.arch.family.blocks}."
    tensors = source.checkpoint | source.tower_tensors | source.unused_tensors
    for name in sorted(tensors):
        is_read_with_a_block = name.startswith(block_prefix) and name in source.checkpoint
        if is_read_with_a_block:
            continue
        stored = tensors[name]
        if not stored.shape:
            yield stored.read(ALL_ROWS)
            continue
        for start in range(0, stored.shape[0], _CHUNK_ROWS):
            yield stored.read(slice(start, start + _CHUNK_ROWS))


def weight_file_bytes(checkpoint: Checkpoint) -> int:
    """Return the total size of the files that these tensors are read from."""
    paths: set[Path] = set()
    for stored in checkpoint.values():
        paths.update(read.path for read in file_reads(stored))
    return sum(path.stat().st_size for path in paths)
