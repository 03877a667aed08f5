"""A checkpoint's tensors, which are listed from its files' headers and read only when asked for.

`stored.py` defines such a tensor, `files.py` lists those of one file, and `folder.py` decides which
of a folder's files make up the model.
"""

from distquant.model.formats.checkpoint.files import open_file, read_into, with_copying_reads
from distquant.model.formats.checkpoint.folder import (
    DRAFT_FILES,
    WEIGHT_FILES,
    check_named_weights,
    is_draft,
    open_checkpoint,
    shard_names,
    weight_paths,
)
from distquant.model.formats.checkpoint.stored import (
    ALL_ROWS,
    FLOAT_TYPES,
    Checkpoint,
    CodedRead,
    DerivedRead,
    FileRead,
    Read,
    Stored,
    equal,
    file_reads,
    redirect_reads,
)

__all__ = [
    "ALL_ROWS",
    "DRAFT_FILES",
    "FLOAT_TYPES",
    "WEIGHT_FILES",
    "Checkpoint",
    "CodedRead",
    "DerivedRead",
    "FileRead",
    "Read",
    "Stored",
    "check_named_weights",
    "equal",
    "file_reads",
    "is_draft",
    "open_checkpoint",
    "open_file",
    "read_into",
    "redirect_reads",
    "shard_names",
    "weight_paths",
    "with_copying_reads",
]
