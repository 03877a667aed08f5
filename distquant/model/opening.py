"""From a folder or a hub repository to a `Source`, or to the reason why it can't be one."""

import copy
import logging
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from distquant.base.files import read_json
from distquant.base.remote import is_url
from distquant.errors import UserError
from distquant.model.architecture import Architecture, describe
from distquant.model.families import FAMILIES, Family, family_of
from distquant.model.formats.adapter import ADAPTER_FILES, Adapter, merged, open_adapter
from distquant.model.formats.checkpoint import (
    FLOAT_TYPES,
    WEIGHT_FILES,
    Checkpoint,
    FileRead,
    Stored,
    open_checkpoint,
    redirected,
)
from distquant.model.formats.hub import (
    Location,
    fetch_weights,
    folder_error,
    has_weights,
    locate_alone,
    read_downloading,
)
from distquant.model.formats.meta.files import is_meta_folder
from distquant.model.formats.meta.source import open_meta_folder
from distquant.model.formats.quantized import (
    Labels,
    check_float,
    check_names,
    dequantized,
    quantized_error,
    readable_bits,
)
from distquant.model.names import DiskNames, check_tensors, expected_tensors, sort_tensors
from distquant.model.rotation import check_rotatable
from distquant.model.skeleton import build_skeleton, kept_in_float32, read_config, settings_digest
from distquant.model.source import Source
from distquant.model.task import check_own_code, generates
from distquant.model.tracing import find_architecture, proven
from distquant.model.vision import LANGUAGE_MODELS, split_checkpoint

log = logging.getLogger(__name__)


def open_source(
    location: Location,
    dtype: str = "auto",
    weights: bool = True,
    rotate: bool = False,
    layout: dict[str, Any] | None = None,
    to_quantize: bool = True,
) -> Source:
    """Without `weights` none are fetched, and absent ones are taken to match the config. `layout`
    is one that a run has stored."""
    adapter, whole = open_adapter(location.folder, location.name), location.weights
    name, folder, labels = whole.name, whole.folder, Labels()
    if is_meta := is_meta_folder(folder):
        config_json, checkpoint = open_meta_folder(folder)
    else:
        config_json, labels = read_config(folder, name)
        check_own_code(config_json, [], name)
    # In 16 bits, it shows which tensors transformers keeps in float32.
    skeleton = build_skeleton(config_json, torch.bfloat16)
    arch = architecture_of(config_json, skeleton, layout)
    embedding, head = (f"{arch.family.outer[role]}.weight" for role in ("embedding", "head"))
    if adapter and (table := adapter.saved(embedding)) and table.shape[0] != arch.vocab_size:
        config_json.get("text_config", config_json)["vocab_size"] = table.shape[0]
        skeleton = build_skeleton(config_json, torch.bfloat16)
        arch = architecture_of(config_json, skeleton, layout)
    if rotate:  # refuse before any download
        check_rotatable(skeleton, arch)
    carried, extras, names = Checkpoint(), Checkpoint(), DiskNames()
    if not is_meta:
        _check_before_download(whole, labels)
        if weights or has_weights(whole):
            checkpoint = _float_checkpoint(whole, labels, to_quantize)
            if config_json["model_type"] in LANGUAGE_MODELS:
                checkpoint, carried = split_checkpoint(checkpoint)
            found = sort_tensors(checkpoint, skeleton, arch)
            checkpoint, names = found.own, found.names
            carried, extras = (found.others, extras) if arch.towers else (carried, found.others)
            check_own_code(config_json, list(extras), name)
        else:
            checkpoint = expected_tensors(skeleton, arch, _stated_type(config_json, labels))
            if head in skeleton.all_tied_weights_keys:
                del checkpoint[head]
    tied = head in skeleton.all_tied_weights_keys and _tie(checkpoint, arch)
    if adapter and (is_meta or has_weights(whole)):
        checkpoint, carried, tied = _adapted(adapter, checkpoint, carried, arch, names, tied)
    for copied, original in skeleton.all_tied_weights_keys.items():  # such as a head's bias
        if original in checkpoint and copied in arch.outside:
            checkpoint.setdefault(copied, checkpoint[original])
    is_generator = generates(config_json, folder, head in checkpoint)
    if not is_generator and head not in checkpoint:
        tied = _tie(checkpoint, arch)  # the embedding stands in for a head, which no export gets
    if rotate and (extras or not is_generator):
        raise UserError(
            f"--rotate would change the hidden states that {next(iter(extras), 'this model')} "
            "takes or gives. Leave it out."
        )
    checkpoint = check_tensors(checkpoint, skeleton, arch, name)
    own = _own_type(checkpoint, arch)
    source = Source(
        location,
        config_json,
        skeleton.config,
        arch,
        checkpoint,
        own if dtype == "auto" else getattr(torch, dtype),
        tied,
        carried,
        extras,
        is_generator,
        names,
        _float32_tensors(checkpoint | carried | extras, skeleton, arch, own),
        readable_bits(labels),
        adapter_digest=adapter.digest if adapter else None,
    )
    return _rotated(source) if rotate else source


def _adapted(
    adapter: Adapter,
    own: Checkpoint,
    carried: Checkpoint,
    arch: Architecture,
    names: DiskNames,
    tied: bool,
) -> tuple[Checkpoint, Checkpoint, bool]:
    log.info("Merging the LoRA adapter in %s, a tensor at a time", adapter.name)
    spelt = names.of if arch.family.added else arch.family.stored_name
    embedding, head = (arch.family.outer[role] for role in ("embedding", "head"))
    if tied and not adapter.saved(f"{head}.weight") and not adapter.unties(embedding, head):
        own = {name: stored for name, stored in own.items() if name != f"{head}.weight"}
    tensors = merged(adapter, own | carried, spelt, arch.family.transposed)
    own = {name: stored for name, stored in tensors.items() if name not in carried}
    tied = tied and not adapter.unties(embedding, head) and _tie(own, arch)
    return own, {name: tensors[name] for name in carried}, tied


def architecture_of(
    config_json: dict[str, Any], skeleton: Any, stored: dict[str, Any] | None = None
) -> Architecture:
    family = family_of(skeleton.config)
    if isinstance(family, Family):
        arch = describe(skeleton, family)
        return proven(config_json, arch) if family.added else arch
    registered = skeleton.config.model_type in FAMILIES
    if registered or not stored or stored["found_for"] != settings_digest(config_json):
        return find_architecture(config_json, family)
    arch = Architecture.from_json(stored)
    modules = dict(skeleton.named_modules())
    own = (f"{arch.family.blocks}.{i}.{e.module.partition('.*')[0]}" for i, e in arch.linears())
    # Another transformers may have renamed modules, and the run then refuses the new layout.
    return arch if modules.keys() >= {*own} else find_architecture(config_json, family)


def _stated_type(config_json: dict[str, Any], labels: Labels) -> torch.dtype:
    parts = (config_json, config_json.get("text_config") or {})
    stated = (part.get(key) for part in parts for key in ("dtype", "torch_dtype"))
    return getattr(torch, next(filter(None, stated), "bfloat16" if labels else "float32"))


def _own_type(checkpoint: Checkpoint, arch: Architecture) -> torch.dtype:
    """That of a linear layer, since norms are sometimes kept in float32."""
    index, linear = arch.linears()[0]
    own = checkpoint[f"{arch.family.blocks}.{index}.{linear.module.replace('*', '0')}.weight"].dtype
    return own if own in FLOAT_TYPES else torch.float32


def _float32_tensors(
    tensors: Checkpoint, skeleton: Any, arch: Architecture, own: torch.dtype
) -> frozenset[str]:
    """Those that stay in float32 whatever the job's type, such as a router's bias: their makers
    stored them wider than the rest, or transformers loads them so."""
    if not arch.found:
        return frozenset()
    wide = {name for name, stored in tensors.items() if stored.dtype == torch.float32}
    return frozenset(wide & kept_in_float32(skeleton) if own == torch.float32 else wide)


def source_on_this_node(source: Source) -> Source:
    """A worker uses the driver's files where it sees them, and else fetches the shards it reads."""
    location = source.location
    if location.base is None:
        return _seen_from_here(source, location, has_weights(location))
    has_adapter = any((location.folder / name).exists() for name in ADAPTER_FILES)
    base = _seen_from_here(source, location.base, has_weights(location.base))
    both = _seen_from_here(replace(base, location=location), location, has_adapter)
    here = base.location if base is not source else location.base
    return replace(both, location=replace(both.location, base=here))


def _seen_from_here(source: Source, location: Location, is_here: bool) -> Source:
    if is_here or is_meta_folder(location.folder):
        return source
    if location.revision is None:
        raise UserError(
            f"The node {socket.gethostname()} can't see the model in {location.folder}. Put it on "
            "a disk that all nodes share, or pass a hub id."
        )
    here = locate_alone(location.name, _cache_here(location), location.revision)
    if is_url(location.name) and here.revision != location.revision:
        raise UserError(f"{location.name} has changed since the job began. Run it again.")

    def fetching(read: Any) -> Callable[[slice], Tensor]:
        if not (isinstance(read, FileRead) and read.path.is_relative_to(location.folder)):
            return read
        return partial(read_downloading, here, str(read.path.relative_to(location.folder)), read)

    checkpoint, carried, extras = (
        {name: redirected(stored, fetching) for name, stored in tensors.items()}
        for tensors in (source.checkpoint, source.carried, source.extras)
    )
    return replace(source, location=here, checkpoint=checkpoint, carried=carried, extras=extras)


def _cache_here(location: Location) -> str | None:
    """The job's --cache-dir, if this node can write there too; or else the node's own cache."""
    with suppress(OSError):
        if location.cache_dir:
            Path(location.cache_dir).mkdir(parents=True, exist_ok=True)
            return location.cache_dir if os.access(location.cache_dir, os.W_OK) else None
    return None


def _check_before_download(location: Location, labels: Labels) -> None:
    folder, name = location.folder, location.name
    if labels and not readable_bits(labels) and not has_weights(location):
        if location.revision is None:  # a config alone, whose labels are all that there is
            raise quantized_error(name, "its config.json says so")
        for index in folder.glob("*.index.json"):
            check_names(read_json(index).get("weight_map", ()), name)


def _float_checkpoint(location: Location, labels: Labels, to_quantize: bool) -> Checkpoint:
    fetch_weights(location)
    if not any((location.folder / name).exists() for name in WEIGHT_FILES):
        raise folder_error(location.folder, location.name, "weights")
    stored = open_checkpoint(location.folder)
    checkpoint = dequantized(stored, labels)
    check_float(checkpoint, labels, location.name)
    if to_quantize and checkpoint.keys() != stored.keys():
        log.warning(
            "%s is quantized already, so weights that change their format are dequantized and "
            "rounded a second time. A float original would give those a better result.",
            location.name,
        )
    return checkpoint


def _rotated(source: Source) -> Source:
    """Rotation unties the head, since it takes in the final norm's weight and the embedding
    doesn't."""
    config = copy.deepcopy(source.config)
    config.tie_word_embeddings = False
    config_json = source.config_json | {"tie_word_embeddings": False}
    return replace(source, config_json=config_json, config=config, tied=False, rotated_from=source)


def _tie(checkpoint: Checkpoint, arch: Architecture) -> bool:
    """List one tensor under both names. Like transformers, keep two that differ apart."""
    names = [f"{arch.family.outer[role]}.weight" for role in ("embedding", "head")]
    found = [checkpoint[name] for name in names if name in checkpoint]
    if len(found) == 2 and not _equal(*found):
        return False
    checkpoint.update({name: found[0] for name in names if found})
    return True


def _equal(first: Stored, second: Stored) -> bool:
    chunks = (slice(start, start + 1024) for start in range(0, first.shape[0], 1024))
    return all(torch.equal(first.read(rows), second.read(rows)) for rows in chunks)
