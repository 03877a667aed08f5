"""From a folder or a hub repository to a `Source`, or to the reason why it can't be one."""

import copy
import logging
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from distquant.base.files import read_json
from distquant.base.paths import is_url
from distquant.errors import UserError
from distquant.model.adapting import adapted, is_merged_already, set_vocabulary, trained_config
from distquant.model.architecture import Architecture
from distquant.model.formats.adapter import ADAPTER_FILES, Adapter, check_unwrapped, open_adapter
from distquant.model.formats.checkpoint import (
    FLOAT_TYPES,
    WEIGHT_FILES,
    Checkpoint,
    FileRead,
    equal,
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
    coded_read,
    dequantized,
    quantized_error,
    readable_bits,
)
from distquant.model.names import DiskNames, check_tensors, expected_tensors, sort_tensors
from distquant.model.own_code import check_own_code, check_own_tensors
from distquant.model.rotation import check_rotatable
from distquant.model.skeleton import build_skeleton, kept_in_float32, read_config
from distquant.model.source import Source
from distquant.model.task import generates
from distquant.model.tracing import architecture_of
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
    adapter = open_adapter(location.folder, location.name)
    whole = location.weights
    is_meta = is_meta_folder(whole.folder)
    if is_meta:
        config_json, checkpoint = open_meta_folder(whole.folder)
        labels = Labels()
    else:
        config_json, labels = read_config(whole.folder, whole.name)
        check_own_code(config_json, whole.folder, whole.name)
    if adapter:
        config_json = trained_config(adapter, location, config_json)
    skeleton, arch = _laid_out(config_json, layout, adapter)
    if rotate:  # refuse before any download
        check_rotatable(skeleton, arch)
    head = f"{arch.family.outer['head']}.weight"
    if is_meta:
        tensors = _Tensors(checkpoint)
    else:
        _check_before_download(whole, labels)
        if weights or has_weights(whole):
            tensors = _sorted(
                _float_checkpoint(whole, labels, to_quantize), config_json, skeleton, arch
            )
            check_own_tensors(config_json, tensors.extras, whole.name)
        else:
            tensors = _Tensors(expected_tensors(skeleton, arch, _stated_type(config_json, labels)))
            if head in skeleton.all_tied_weights_keys:
                del tensors.model[head]
    tensors.tied = head in skeleton.all_tied_weights_keys and _tie(tensors.model, arch)
    if adapter and (is_meta or has_weights(whole)):
        trained = _adapted(adapter, tensors, skeleton, arch)
        if location.base is None and is_merged_already(location, trained.model | trained.carried):
            log.info("The weights in %s hold its adapter already", location.name)
            adapter = None
        else:
            log.info("Merging the LoRA adapter in %s, a tensor at a time", location.name)
            tensors = trained
    for copied, original in skeleton.all_tied_weights_keys.items():  # such as a head's bias
        if original in tensors.model and copied in arch.outside:
            tensors.model.setdefault(copied, tensors.model[original])
    is_generator = generates(config_json, whole.folder, head in tensors.model)
    if not is_generator and head not in tensors.model:
        # The embedding stands in for a head, which no export gets.
        tensors.tied = _tie(tensors.model, arch)
    if rotate and (tensors.extras or not is_generator):
        raise UserError(
            "--rotate would change the hidden states that "
            f"{next(iter(tensors.extras), 'this model')} takes or gives. Leave it out."
        )
    checkpoint = check_tensors(tensors.model, skeleton, arch, whole.name)
    stored_type = _own_type(checkpoint, arch)
    source = Source(
        location,
        config_json,
        skeleton.config,
        arch,
        checkpoint,
        stored_type if dtype == "auto" else getattr(torch, dtype),
        tensors.tied,
        tensors.carried,
        tensors.extras,
        is_generator,
        tensors.names,
        _float32_tensors(
            checkpoint | tensors.carried | tensors.extras, skeleton, arch, stored_type
        ),
        readable_bits(labels),
        adapter_digest=adapter.digest if adapter else None,
    )
    return _rotated(source) if rotate else source


@dataclass
class _Tensors:
    """A checkpoint's tensors, sorted as a `Source` holds them."""

    model: Checkpoint
    carried: Checkpoint = field(default_factory=dict)
    extras: Checkpoint = field(default_factory=dict)
    names: DiskNames = field(default_factory=DiskNames)
    tied: bool = False


def _laid_out(
    config_json: dict[str, Any], layout: dict[str, Any] | None, adapter: Adapter | None
) -> tuple[Any, Architecture]:
    """Build the skeleton, and find its layout. An adapter's embedding may grow the config."""
    # In 16 bits, it shows which tensors transformers keeps in float32.
    skeleton = build_skeleton(config_json, torch.bfloat16)
    arch = architecture_of(config_json, skeleton, layout)
    table = adapter.saved(f"{arch.family.outer['embedding']}.weight") if adapter else None
    if table and table.shape and table.shape[0] != arch.vocab_size:
        set_vocabulary(config_json, table.shape[0])
        return _laid_out(config_json, layout, None)
    return skeleton, arch


def _sorted(
    checkpoint: Checkpoint, config_json: dict[str, Any], skeleton: Any, arch: Architecture
) -> _Tensors:
    tower = Checkpoint()
    if config_json["model_type"] in LANGUAGE_MODELS:
        checkpoint, tower = split_checkpoint(checkpoint)
    found = sort_tensors(checkpoint, skeleton, arch)
    if arch.towers:
        return _Tensors(found.own, carried=found.others, names=found.names)
    return _Tensors(found.own, carried=tower, extras=found.others, names=found.names)


def _adapted(adapter: Adapter, base: _Tensors, skeleton: Any, arch: Architecture) -> _Tensors:
    spelt = base.names.of if arch.family.added else arch.family.stored_name
    embedding = arch.family.outer["embedding"]
    head = arch.family.outer["head"]
    stays_tied = base.tied and not adapter.unties(embedding, head)
    if base.tied and not stays_tied:
        adapter = adapter.with_grown_head(embedding, head, base.model[f"{head}.weight"])
    tensors = adapted(adapter, base.model | base.carried, spelt, skeleton, arch)
    model = {name: tensors[name] for name in base.model}
    if stays_tied and model[f"{head}.weight"] is base.model[f"{head}.weight"]:
        del model[f"{head}.weight"]  # it follows the embedding, which may have changed
    carried = {name: tensors[name] for name in base.carried}
    return replace(base, model=model, carried=carried, tied=stays_tied and _tie(model, arch))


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
    check_unwrapped(stored, location.name)
    checkpoint = dequantized(stored, labels)
    check_float(checkpoint, labels, location.name)
    if to_quantize and any(map(coded_read, checkpoint.values())):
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
    if len(found) == 2 and not equal(*found):
        return False
    checkpoint.update({name: found[0] for name in names if found})
    return True
