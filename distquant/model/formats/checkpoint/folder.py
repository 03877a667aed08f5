"""Deciding which files of a Hugging Face folder hold the model, and listing their tensors."""

import re
from pathlib import Path
from typing import Any

from distquant.base.files import read_json
from distquant.errors import UserError
from distquant.model.formats.checkpoint.files import open_file
from distquant.model.formats.checkpoint.stored import Checkpoint, equal

# A model's weight file is the first of these that exists, as in transformers. It holds either all
# the tensors, or an index of the shards that do.
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)

# A draft layer predicts further tokens for speculative decoding. Only servers run it.
DRAFT_FILES = "*mtp*.safetensors"
_DRAFT_TENSOR = re.compile(r"(.*\.)?(?P<layer>mtp[._]|layers\.\d+\.)")
# Such a file is a shard left from an earlier save, or belongs to another format.
_NEVER_DRAFT_FILE = re.compile(r"model-\d+-of-\d+\.|adapter_model|consolidated")


def open_checkpoint(folder: Path) -> Checkpoint:
    """List the tensors of the model in a folder, with any draft layers that lie beside it."""
    weight_file = _find_weight_file(folder)
    if weight_file is None:
        raise UserError(f"{folder} has no weights. It needs one of {', '.join(WEIGHT_FILES)}.")

    checkpoint = _open_shards(weight_file)
    _check_one_model(weight_file, checkpoint)
    for path in _draft_files(folder, checkpoint):
        checkpoint = open_file(path) | checkpoint
    return checkpoint


def weight_paths(folder: Path) -> list[Path]:
    """List the files that `open_checkpoint` may read, without opening any but the indexes."""
    return [*_listed_files(folder), *_unlisted_files(folder)]


def shard_names(weight_file: Path) -> list[str]:
    """Return the names of the shards that an index lists. Any other file is its own only shard."""
    if weight_file.suffix != ".json":
        return [weight_file.name]

    names = sorted(set(read_json(weight_file).get("weight_map", {}).values()))
    leaves_folder = any(Path(name).is_absolute() or ".." in Path(name).parts for name in names)
    if not names or leaves_folder:
        raise UserError(f"{weight_file} must map tensors to files in its folder. Copy it again.")
    return names


def is_draft(name: str) -> bool:
    """Return whether a tensor that the model doesn't use may belong to a draft layer."""
    return _DRAFT_TENSOR.match(name) is not None


def check_named_weights(config: dict[str, Any], folder: Path, name: str) -> None:
    """Refuse a model whose config.json names another weight file than the usual one.

    transformers would read the named file and servers would not, so they would run two models.
    """
    named_file = config.get("transformers_weights")
    weight_file = _find_weight_file(folder)
    usual_names = (weight_file.name,) if weight_file else WEIGHT_FILES
    if named_file and named_file not in usual_names:
        raise UserError(
            f"The config.json of {name} says that its weights are in {named_file}, and servers "
            "would not look there. Give that file the usual name, and remove "
            "`transformers_weights`."
        )


def _find_weight_file(folder: Path) -> Path | None:
    return next((folder / name for name in WEIGHT_FILES if (folder / name).is_file()), None)


def _open_shards(weight_file: Path) -> Checkpoint:
    """List the tensors of a weight file, or of the shards that it indexes.

    If several shards hold one tensor, the shard that the index names for it wins.
    """
    shard_by_tensor = read_json(weight_file)["weight_map"] if weight_file.suffix == ".json" else {}
    checkpoint: Checkpoint = {}
    for shard in shard_names(weight_file):
        for name, stored in open_file(weight_file.parent / shard).items():
            if name not in checkpoint or shard_by_tensor.get(name) == shard:
                checkpoint[name] = stored
    return checkpoint


def _check_one_model(weight_file: Path, checkpoint: Checkpoint) -> None:
    """Refuse a folder that holds both a single weight file and the shards of a different model.

    Saving shards over a single file, or the reverse, can leave both. transformers then reads the
    single file, and vLLM reads the shards.
    """
    index = weight_file.with_name(f"{weight_file.name}.index.json")
    if not index.is_file():
        return
    shards = shard_names(index)
    has_all_shards = all((index.parent / shard).is_file() for shard in shards)
    if weight_file.name in shards or not has_all_shards:
        return

    sharded = _open_shards(index)
    for name in sorted(checkpoint.keys() | sharded.keys()):
        in_both = name in checkpoint and name in sharded
        if not in_both or not equal(checkpoint[name], sharded[name]):
            raise UserError(
                f"{index.parent} holds two models, which differ in {name}: {weight_file.name}, and "
                f"the shards of {index.name}. Remove the one that you don't mean."
            )


def _listed_files(folder: Path) -> list[Path]:
    """List each of `WEIGHT_FILES` that the folder has, and the shards that those index."""
    names = []
    for name in WEIGHT_FILES:
        if (folder / name).is_file():
            names += [name, *shard_names(folder / name)]
    return [folder / name for name in dict.fromkeys(names)]


def _unlisted_files(folder: Path) -> list[Path]:
    """List the safetensors files that no index names, and that may hold a draft layer."""
    listed = _listed_files(folder)
    paths = sorted(folder.glob("[!.]*.safetensors"))
    return [path for path in paths if path not in listed and not _NEVER_DRAFT_FILE.match(path.name)]


def _draft_files(folder: Path, checkpoint: Checkpoint) -> list[Path]:
    """List the files of draft layers that were added beside the model and left out of its index.

    Servers read those. No loader reads any other unlisted file, such as a trainer's value head.
    """
    return [
        path
        for path in _unlisted_files(folder)
        if path.match(DRAFT_FILES) or _holds_only_new_layers(path, checkpoint)
    ]


def _holds_only_new_layers(path: Path, checkpoint: Checkpoint) -> bool:
    """Return whether all the tensors in a file belong to layers that the model lacks altogether.

    That is what marks a draft layer, whose names may look like those of the model's own blocks.
    """
    try:
        names = list(open_file(path))
    except UserError:  # A file that no loader reads needn't be sound.
        return False

    for name in names:
        match = _DRAFT_TENSOR.match(name)
        if match is None or any(match["layer"] in existing for existing in checkpoint):
            return False
    return bool(names)
