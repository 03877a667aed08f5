"""Finding a model's files in a folder, in a bucket or on the hub, and downloading them in stages.

The small files come first, such as the config and the tokenizer. The weights come only once the job
is known to be sound.
"""

import glob
import sys
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils import disable_progress_bars
from torch import Tensor

from distquant.base import remote
from distquant.base.files import read_json
from distquant.base.paths import CARD, is_url
from distquant.errors import UserError, first_line
from distquant.model.formats.adapter import ADAPTER_FILES
from distquant.model.formats.adapter_settings import ADAPTER_CONFIG, read_settings
from distquant.model.formats.checkpoint import (
    DRAFT_FILES,
    WEIGHT_FILES,
    FileRead,
    Stored,
    open_file,
    shard_names,
)
from distquant.model.side_files import HUB_PATTERNS, module_folders

_SMALL_FILES = (
    "config.json",
    "hf_quant_config.json",
    "quantize_config.json",
    "quant_config.json",
    ADAPTER_CONFIG,
    *ADAPTER_FILES,
    "*.index.json",
    *HUB_PATTERNS,
)
_META_FILES = ("params.json", "consolidated.*.pth", "checklist.chk")
_GGUF_REMEDY = (
    "Pass the Hugging Face model that it was made from. If there is none, load it with "
    "transformers' `from_pretrained(FOLDER, gguf_file=NAME)` and `save_pretrained` the result."
)


@dataclass(frozen=True)
class Location:
    """Where a model comes from, and the local folder that holds or will hold its files."""

    name: str  # a hub id, a URL or an absolute path
    folder: Path
    revision: str | None = None  # the hub commit, or a digest of a URL's objects; None for a folder
    cache_dir: str | None = None
    base: "Location | None" = None  # the base model, if this location holds only an adapter

    @property
    def weights(self) -> "Location":
        """The location of the config and the full weights: an adapter's base, or else this one."""
        return self.base or self


def locate(model: str, cache_dir: str | None = None, revision: str | None = None) -> Location:
    """Find a model and fetch its small files. For an adapter, find its base model too."""
    location = locate_alone(model, cache_dir, revision)
    if not _has_adapter(location.folder):
        return location
    read_settings(location.folder, model)  # This refuses other kinds of adapter before a download.

    # A trainer may leave a config.json beside its adapter, with or without the full weights.
    if (location.folder / "config.json").is_file():
        fetch_weights(location)
        if has_weight_file(location.folder):
            return location

    try:
        base = locate_base(location)
        if _has_adapter(base.folder):
            raise UserError(f"{base.name} is an adapter too.")
    except UserError as error:
        raise UserError(
            f"Can't find the base of the adapter {model}. {error} Correct "
            f"`base_model_name_or_path` in its {ADAPTER_CONFIG}."
        ) from None
    return replace(location, base=base)


def locate_base(adapter: Location) -> Location:
    """Find the model that an adapter names as its base."""
    settings = read_settings(adapter.folder, adapter.name)
    base_name = settings.base_model_name_or_path
    if not base_name:
        raise UserError("The adapter names none.")
    revision = None if Path(base_name).is_dir() else settings.revision
    return locate_alone(base_name, adapter.cache_dir, revision)


def locate_alone(model: str, cache_dir: str | None, revision: str | None) -> Location:
    """Find a folder, hub id or URL and fetch its small files, without looking for a base model."""
    if cache_dir:
        cache_dir = str(Path(cache_dir).resolve())

    if Path(model).is_dir():
        if revision:
            raise UserError(f"{model} is a folder, so it has no revisions. Leave out --revision.")
        folder = Path(model).resolve()
        # Only an adapter's folder needs the cache, since its base may have to be downloaded.
        return Location(str(folder), folder, cache_dir=cache_dir if _has_adapter(folder) else None)

    if Path(model).exists() or model.lower().endswith(".gguf"):
        raise _file_error(Path(model))
    return _fetch_small_files(Location(model, Path(), revision, cache_dir))


def fetch_weights(location: Location) -> None:
    """Download a model's weights and draft layers, in only one of the formats that it may offer."""
    if location.revision is None:
        return

    # Weights that are already here come first, so that a prepared job asks the hub nothing.
    complete = [name for name in WEIGHT_FILES if _is_complete(location.folder / name)]
    for name in complete or WEIGHT_FILES:
        path = location.folder / name
        if not path.exists() and path.suffix != ".json":  # Any index came with the small files.
            _download_if_offered(location, name)
        if not path.exists():
            continue

        missing = [shard for shard in shard_names(path) if not (location.folder / shard).exists()]
        if missing:
            _download_weights(location, missing)
        _download_if_offered(location, DRAFT_FILES)
        return


def fetch_tensor(location: Location, name: str) -> Stored:
    """Return one tensor of a model. If the model is sharded, download only that tensor's shard."""
    for weight_file in WEIGHT_FILES:
        path = _file_for_tensor(location.folder / weight_file, name)
        if path is None:
            continue
        if location.revision is not None and not path.exists():
            _download_if_offered(location, str(path.relative_to(location.folder)))
        tensors = open_file(path) if path.exists() else {}
        if name in tensors:
            return tensors[name]
    raise UserError(f"{location.name} has no {name}.")


def read_downloading(location: Location, shard: str, read: FileRead, rows: slice) -> Tensor:
    """Do a file read on this machine's copy of a shard, which is downloaded on first use."""
    path = location.folder / shard
    if not path.exists():
        _download_weights(location, [shard])
    return replace(read, path=path)(rows)


def has_weights(location: Location) -> bool:
    """Return whether all of a model's weights are on this machine."""
    return any(_is_complete(location.folder / name) for name in WEIGHT_FILES)


def has_weight_file(folder: Path) -> bool:
    """Return whether a folder has a weight file or an index, even if some shards are missing."""
    return any((folder / name).exists() for name in WEIGHT_FILES)


def folder_error(folder: Path, name: str, lacks: str) -> UserError:
    """Return the error for a model that `lacks` its config or its weights."""
    # Only a hub repository's small files are here, so its name must show whether it holds GGUF.
    if "gguf" in Path(name).name.lower() or any(folder.glob("*.[gG][gG][uU][fF]")):
        return UserError(f"{name} holds GGUF files, which distquant doesn't read. {_GGUF_REMEDY}")
    return UserError(
        f"{name} has no {lacks}. Pass a Hugging Face model's folder or hub id, with config.json "
        "and safetensors or .bin weights."
    )


def _file_error(path: Path) -> UserError:
    """Return the error for a single file that was given in place of a model's folder."""
    if path.suffix.lower() == ".gguf":
        return UserError(f"{path} is a GGUF file, which distquant doesn't read. {_GGUF_REMEDY}")
    return UserError(f"{path} is a file. Pass the folder with config.json and the weights.")


def _has_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).is_file()


def _is_complete(weight_file: Path) -> bool:
    """Return whether a weight file exists, along with every shard that it may index."""
    if not weight_file.exists():
        return False
    return all((weight_file.parent / shard).exists() for shard in shard_names(weight_file))


def _file_for_tensor(weight_file: Path, name: str) -> Path | None:
    """Return the shard that an index names for a tensor, if any. Any other file returns itself."""
    if weight_file.suffix != ".json":
        return weight_file
    if not weight_file.exists():
        return None
    shard = read_json(weight_file).get("weight_map", {}).get(name)
    # `shard_names` refuses an index that points outside its folder.
    if shard is None or shard not in shard_names(weight_file):
        return None
    return weight_file.parent / shard


def _fetch_small_files(location: Location) -> Location:
    """Download a remote model's small files. Return the location with its folder and revision."""
    # If a commit's listing and files are cached, the library asks the hub nothing.
    with disable_progress_bars():
        folder = _download(location, list(_SMALL_FILES))
        location = replace(location, folder=folder, revision=folder.name)

        subfolders = module_folders(folder)
        if subfolders:
            _download(location, [f"{glob.escape(name)}/*" for name in subfolders])
        with suppress(UserError):  # An offline cache may lack the model card.
            _download(location, [CARD, "config.json", ADAPTER_CONFIG])
    return location


def _download_if_offered(location: Location, pattern: str) -> None:
    """Download the weight files that match a pattern, if the model has any."""
    # Ask for the config too, since the library warns when no file matches.
    _download_weights(location, [pattern, "config.json"], required=False)


def _download_weights(location: Location, patterns: list[str], required: bool = True) -> None:
    """Download large files, with progress bars only on a terminal, as they would clutter a log."""
    with nullcontext() if sys.stderr.isatty() else disable_progress_bars():
        _download(location, patterns, required)


def _download(location: Location, patterns: list[str], required: bool = True) -> Path:
    """Download the files that match `patterns` into the cache, and return the model's folder there.

    Unless the files are `required`, it is no error that an offline cache lacks them.
    """
    name = location.name
    if is_url(name):
        return _download_objects(location, patterns)

    try:
        folder = hub.snapshot_download(
            name,
            revision=location.revision,
            cache_dir=location.cache_dir,
            allow_patterns=patterns,
            # A `*` matches slashes too, and subfolders may hold other forms of the model.
            ignore_patterns=[f"*/{pattern}" for pattern in patterns],
        )
    except errors.GatedRepoError:
        raise UserError(
            f"{name} is gated. Accept its terms on the hub, then set HF_TOKEN or run "
            "`hf auth login`."
        ) from None
    except errors.RevisionNotFoundError:
        raise UserError(
            f"{name} has no branch, tag or commit `{location.revision}`. Check --revision."
        ) from None
    except errors.HFValidationError:
        raise UserError(f"No such model: there is no folder {name}. Check the path.") from None
    except (errors.HfHubHTTPError, OSError) as error:
        if not required and isinstance(error, errors.LocalEntryNotFoundError):
            return location.folder  # The cache may hold another kind of weight file.
        raise _unavailable_error(name, error) from None
    return Path(folder)


def _unavailable_error(name: str, error: Exception) -> UserError:
    """Return the error for a model that neither the hub nor the cache could supply."""
    if hub.is_offline_mode():
        return UserError(
            f"{name} is not a folder, nor whole in the cache, and HF_HUB_OFFLINE is set. Run "
            "`distquant prepare` with the same arguments where the hub can be reached."
        )
    return UserError(
        f"No such model: {name} is not a folder, and the hub did not supply it "
        f"({first_line(error)}). Check the spelling, set HF_TOKEN for a private model, or "
        "pass a folder."
    )


def _download_objects(location: Location, patterns: list[str]) -> Path:
    """Download a bucket's objects that match `patterns`, and return their folder in the cache.

    Meta's shards always come too, since their tensors can't be listed without them.
    """

    def is_wanted(name: str) -> bool:
        # A `*` matches slashes too, so a pattern counts only for names at its own depth.
        return any(
            pattern.count("/") == name.count("/") and fnmatchcase(name, pattern)
            for pattern in (*patterns, *_META_FILES)
        )

    folder = remote.download_model(location.name, location.cache_dir, is_wanted)
    is_first_download = location.folder == Path()
    if not is_first_download and folder != location.folder:
        raise UserError(f"{location.name} has changed while it was read. Run the command again.")
    return folder
