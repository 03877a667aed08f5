"""Noticing that a model's weights changed under a run, without reading them for every command.

Workers take a digest of each block as they read it for the job. Later commands compare only the
sizes and times of the model's files, and read the weights again if those have changed.
"""

from collections.abc import Iterable

import xxhash

from distquant.base.progress import progress
from distquant.base.tensorfile import as_bytes
from distquant.model.deferred import Lazy, held
from distquant.model.formats.checkpoint import ALL_ROWS, weight_paths
from distquant.model.source import Source
from distquant.store.run import Run, WeightsRecord, content_digest

_OUTER = "outer"


def digest_of(tensors: Iterable[Lazy]) -> str:
    digest = xxhash.xxh3_128()
    for tensor in (part for each in tensors for part in held(each)):
        digest.update(as_bytes(tensor).data)
    return digest.hexdigest()


def weights_now(run: Run, source: Source) -> str | None:
    """Return the run's digest if the source has the weights that the run has used. If not, return
    the digest of the first part that differs, since reading further would tell nothing."""
    record = run.weights
    if record is None:
        return None
    if record.stamp != _stamp(source):
        with progress("Comparing the model with the run's", len(record.digests)) as advance:
            for part, digest in record.digests.items():
                if (found := _digest(source, part)) != digest:
                    return found
                advance()
        record.stamp = _stamp(source)
    return record.digest


def note_weights(run: Run, source: Source) -> WeightsRecord:
    """Start the run's record, before it uses any weights."""
    if run.weights is None:
        digests = {_OUTER: _digest(source, _OUTER)}
        run.weights = WeightsRecord(_stamp(source), digests, assumed=run.has_work)
    return run.weights


def complete_digests(run: Run, source: Source) -> None:
    """Of the blocks that no worker has read, as when the statistics were imported."""
    digests = note_weights(run, source).digests
    for part in map(str, range(source.arch.blocks)):
        if part not in digests:
            digests[part] = _digest(source, part)


def _stamp(source: Source) -> str:
    """A hub commit never changes. No tool sets a file's change time back, as some do its date."""
    if (location := source.location.weights).revision:
        return location.revision
    folder = location.folder
    paths = [*weight_paths(folder), *folder.glob("*.pth")]
    found = {str(path): path.stat() for path in paths if path.exists()}
    return content_digest({p: [s.st_size, s.st_mtime_ns, s.st_ctime_ns] for p, s in found.items()})


def _digest(source: Source, part: str) -> str:
    source = source.unmerged
    if part != _OUTER:
        return digest_of(source.block(int(part)).values())
    blocks, tensors = f"{source.arch.family.blocks}.", source.checkpoint | source.carried
    return digest_of(
        stored.read(rows)
        for name, stored in sorted((tensors | source.extras).items())
        if not (name.startswith(blocks) and name in source.checkpoint)
        for rows in _pieces(stored.shape)
    )


def _pieces(shape: tuple[int, ...]) -> list[slice]:
    """So that a whole embedding is never in memory."""
    return [slice(n, n + 4096) for n in range(0, shape[0], 4096)] if shape else [ALL_ROWS]
