"""Finding a model's files: in a folder, a bucket or the hub, or saying what is there instead."""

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
from distquant.model.companions import HUB_PATTERNS, module_folders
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

_META_FILES = ("params.json", "consolidated.*.pth", "checklist.chk")
_FROM_GGUF = (
    "Pass the Hugging Face model that it was made from. If there is none, load it with "
    "transformers' `from_pretrained(FOLDER, gguf_file=NAME)` and `save_pretrained` the result."
)


@dataclass(frozen=True)
class Location:
    name: str  # a hub id, a URL or an absolute path
    folder: Path
    revision: str | None = None  # the hub commit, or a digest of a URL's objects; None for a folder
    cache_dir: str | None = None
    base: "Location | None" = None  # if this holds only an adapter

    @property
    def weights(self) -> "Location":
        """Where the config and the whole weights are."""
        return self.base or self


def locate(model: str, cache_dir: str | None = None, revision: str | None = None) -> Location:
    """Find a model and its small files. Weights come later, once the job is known to be sound."""
    location = locate_alone(model, cache_dir, revision)
    if not (location.folder / ADAPTER_CONFIG).is_file():
        return location
    read_settings(location.folder, model)  # an adapter of another kind needs no download
    # A trainer may leave a config.json beside its adapter, with or without whole weights.
    if (location.folder / "config.json").is_file():
        fetch_weights(location)
        if any((location.folder / name).exists() for name in WEIGHT_FILES):
            return location
    try:
        base = locate_base(location)
        if (base.folder / ADAPTER_CONFIG).is_file():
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
    named = settings.base_model_name_or_path
    if not named:
        raise UserError("The adapter names none.")
    revision = None if Path(named).is_dir() else settings.revision
    return locate_alone(named, adapter.cache_dir, revision)


def locate_alone(model: str, cache_dir: str | None, revision: str | None) -> Location:
    cache_dir = cache_dir and str(Path(cache_dir).resolve())
    if Path(model).is_dir():
        if revision:
            raise UserError(f"{model} is a folder, so it has no revisions. Leave out --revision.")
        folder = Path(model).resolve()
        is_adapter = (folder / ADAPTER_CONFIG).is_file()  # its base may have to be downloaded
        return Location(str(folder), folder, None, cache_dir if is_adapter else None)
    if Path(model).exists() or model.lower().endswith(".gguf"):
        raise _file_error(Path(model))
    location = Location(model, Path(), revision, cache_dir)
    patterns = [
        "config.json",
        "hf_quant_config.json",
        *(ADAPTER_CONFIG, *ADAPTER_FILES),
        "*.index.json",
        *HUB_PATTERNS,
    ]
    # For a commit whose listing and files are cached, the library asks the hub nothing.
    with disable_progress_bars():
        folder = _download(location, patterns)
        location = replace(location, folder=folder, revision=folder.name)
        if subfolders := module_folders(folder):
            _download(location, [f"{glob.escape(name)}/*" for name in subfolders])
        with suppress(UserError):  # an offline cache may lack it
            _download(location, [CARD, "config.json", ADAPTER_CONFIG])
    return location


def read_downloading(location: Location, name: str, read: FileRead, rows: slice) -> Tensor:
    """Read from this machine's copy of the shard `name`, which is fetched on first use."""
    if not (location.folder / name).exists():
        _download_weights(location, [name])
    return replace(read, path=location.folder / name)(rows)


def fetch_weights(location: Location) -> None:
    """Download one kind of weight file, though a repository may hold several."""
    if location.revision is None:
        return
    # Weights that are already here come first, so that a prepared run asks the hub nothing.
    whole = [name for name in WEIGHT_FILES if _is_here(location.folder / name)]
    for name in whole or WEIGHT_FILES:
        path = location.folder / name
        if not path.exists() and path.suffix != ".json":
            # Ask for the config too, since the library warns when no file matches.
            _download_weights(location, [name, "config.json"], required=False)
        if path.exists():
            missing = [n for n in shard_names(path) if not (location.folder / n).exists()]
            if missing:
                _download_weights(location, missing)
            _download_weights(location, [DRAFT_FILES, "config.json"], required=False)
            return


def fetch_tensor(location: Location, name: str) -> Stored:
    """Return one of a model's tensors. Of a sharded one, download only the shard that has it."""
    for kind in WEIGHT_FILES:
        path = location.folder / kind
        if path.suffix == ".json":
            shard = read_json(path).get("weight_map", {}).get(name) if path.exists() else None
            if shard is None or shard not in shard_names(path):
                continue
            path = location.folder / shard
        if location.revision is not None and not path.exists():
            wanted = str(path.relative_to(location.folder))
            _download_weights(location, [wanted, "config.json"], required=False)
        if path.exists() and name in (tensors := open_file(path)):
            return tensors[name]
    raise UserError(f"{location.name} has no {name}.")


def _is_here(weight_file: Path) -> bool:
    return weight_file.exists() and all(
        (weight_file.parent / n).exists() for n in shard_names(weight_file)
    )


def has_weights(location: Location) -> bool:
    return any(_is_here(location.folder / name) for name in WEIGHT_FILES)


def _download_weights(location: Location, names: list[str], required: bool = True) -> None:
    # The hub's bars would fill a log file with carriage returns.
    with nullcontext() if sys.stderr.isatty() else disable_progress_bars():
        _download(location, names, required)


def _download(location: Location, patterns: list[str], required: bool = True) -> Path:
    if is_url(name := location.name):
        return _download_objects(location, patterns)
    try:
        return Path(
            hub.snapshot_download(
                name,
                revision=location.revision,
                cache_dir=location.cache_dir,
                allow_patterns=patterns,
                # A `*` matches slashes too, and subfolders may hold other forms of the model.
                ignore_patterns=[f"*/{pattern}" for pattern in patterns],
            )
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
            return location.folder  # offline: another kind of weight file may be in the cache
        if hub.is_offline_mode():
            raise UserError(
                f"{name} is not a folder, nor whole in the cache, and HF_HUB_OFFLINE is set. Run "
                "`distquant prepare` with the same arguments where the hub can be reached."
            ) from None
        raise UserError(
            f"No such model: {name} is not a folder, and the hub did not supply it "
            f"({first_line(error)}). Check the spelling, set HF_TOKEN for a private model, or "
            "pass a folder."
        ) from None


def _download_objects(location: Location, patterns: list[str]) -> Path:
    """Meta's shards can't be listed without being read, so they come with the small files."""

    def wanted(name: str) -> bool:
        own = (p for p in (*patterns, *_META_FILES) if p.count("/") == name.count("/"))
        return any(fnmatchcase(name, pattern) for pattern in own)

    folder = remote.snapshot(location.name, location.cache_dir, wanted)
    if location.folder not in (Path(), folder):
        raise UserError(f"{location.name} has changed while it was read. Run the command again.")
    return folder


def _file_error(path: Path) -> UserError:
    if path.suffix.lower() == ".gguf":
        return UserError(f"{path} is a GGUF file, which distquant doesn't read. {_FROM_GGUF}")
    return UserError(f"{path} is a file. Pass the folder with config.json and the weights.")


def folder_error(folder: Path, name: str, lacks: str) -> UserError:
    """For a model that `lacks` its config or its weights."""
    # Of a hub repository only the small files are here, so its name must tell.
    if "gguf" in Path(name).name.lower() or any(folder.glob("*.[gG][gG][uU][fF]")):
        return UserError(f"{name} holds GGUF files, which distquant doesn't read. {_FROM_GGUF}")
    return UserError(
        f"{name} has no {lacks}. Pass a Hugging Face model's folder or hub id, with config.json "
        "and safetensors or .bin weights."
    )
