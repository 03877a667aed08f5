"""Opening a located model as a `Source`, or refusing it with the reason why it can't be one."""

import copy
import logging
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from distquant.base.files import read_json
from distquant.errors import UserError
from distquant.model.adapting import (
    apply_adapter,
    is_merged_already,
    set_vocab_size,
    trained_config,
)
from distquant.model.architecture import Architecture
from distquant.model.formats.adapter import Adapter, check_unwrapped, open_adapter
from distquant.model.formats.checkpoint import (
    ALL_ROWS,
    FLOAT_TYPES,
    Checkpoint,
    equal,
    open_checkpoint,
)
from distquant.model.formats.hub import (
    Location,
    fetch_weights,
    folder_error,
    has_weight_file,
    has_weights,
)
from distquant.model.formats.labels import parse_labels
from distquant.model.formats.labels.records import Labels
from distquant.model.formats.meta.files import is_meta_folder
from distquant.model.formats.meta.source import open_meta_folder
from distquant.model.formats.quantized import (
    check_float,
    check_names,
    coded_read,
    dequantized,
    quantized_error,
)
from distquant.model.formats.stacks import transposed_matrix
from distquant.model.names import DiskNames, check_tensors, expected_tensors, sort_tensors
from distquant.model.own_code import check_own_code, check_own_tensors
from distquant.model.rotation import check_rotatable
from distquant.model.skeleton import build_skeleton, kept_in_float32, read_config
from distquant.model.source import Source
from distquant.model.task import generates
from distquant.model.tracing import load_or_trace_architecture
from distquant.model.vision import LANGUAGE_MODELS, split_checkpoint

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Model:
    """All that is known of a model from its small files, before any weight is downloaded."""

    location: Location
    config_json: dict[str, Any]
    labels: Labels
    adapter: Adapter | None
    skeleton: Any
    arch: Architecture
    meta_tensors: Checkpoint | None  # A Meta folder's config comes partly from its tensors.

    @property
    def head_name(self) -> str:
        return f"{self.arch.family.outer['head']}.weight"

    @property
    def config_ties_head(self) -> bool:
        return self.head_name in self.skeleton.all_tied_weights_keys


@dataclass
class _Tensors:
    """A checkpoint's tensors, sorted as the fields of a `Source` hold them."""

    checkpoint: Checkpoint
    tower_tensors: Checkpoint = field(default_factory=dict)
    unused_tensors: Checkpoint = field(default_factory=dict)
    names: DiskNames = field(default_factory=DiskNames)
    tied: bool = False
    adapter_digest: str | None = None


def open_source(
    location: Location,
    dtype: str = "auto",
    weights: bool = True,
    rotate: bool = False,
    layout: dict[str, Any] | None = None,
    to_quantize: bool = True,
) -> Source:
    """Open a model as a `Source`, whose tensors are listed and checked but not yet read.

    With `weights=False` no weights are downloaded. If they aren't here already, the result is a
    config-only source, whose tensors have the shapes that the config implies. `layout` is one that
    a run has stored, which saves tracing the model again. With `to_quantize`, a model that is
    quantized already gets a warning.
    """
    model = _read_small_files(location, layout)
    if rotate:
        check_rotatable(model.skeleton, model.arch)
    source = _with_tensors(model, dtype, weights, to_quantize)
    return _with_rotation(source) if rotate else source


def _read_small_files(location: Location, layout: dict[str, Any] | None) -> _Model:
    """Read a model's config, labels and adapter, then build its skeleton and find its layout."""
    adapter = open_adapter(location.folder, location.name)
    folder = location.weights.folder
    meta_tensors = None
    if is_meta_folder(folder):
        config_json, meta_tensors = open_meta_folder(folder)
        labels = Labels()
    else:
        config_json, stated_labels = read_config(folder, location.weights.name)
        check_own_code(config_json, folder, location.weights.name)
        labels = parse_labels(stated_labels)
    if adapter:
        config_json = trained_config(adapter, location, config_json)

    skeleton, arch = _build_and_lay_out(config_json, layout)
    embedding_name = f"{arch.family.outer['embedding']}.weight"
    embedding = adapter.replacement(embedding_name) if adapter else None
    if embedding and embedding.shape and embedding.shape[0] != arch.vocab_size:
        set_vocab_size(config_json, embedding.shape[0])  # Training has changed the vocabulary.
        skeleton, arch = _build_and_lay_out(config_json, layout)
    return _Model(location, config_json, labels, adapter, skeleton, arch, meta_tensors)


def _build_and_lay_out(
    config_json: dict[str, Any], layout: dict[str, Any] | None
) -> tuple[Any, Architecture]:
    """Return the model's skeleton, which has no weights, and its architecture."""
    # A 16-bit skeleton shows which tensors transformers keeps in float32.
    skeleton = build_skeleton(config_json, torch.bfloat16)
    return skeleton, load_or_trace_architecture(config_json, skeleton, layout)


def _with_tensors(model: _Model, dtype: str, download: bool, to_quantize: bool) -> Source:
    """List the model's tensors, merge its adapter, check them all, and return the `Source`."""
    location = model.location
    tensors = _list_tensors(model, download, to_quantize)
    if model.config_ties_head:
        tensors.tied = _tie_head(tensors.checkpoint, model.arch)
    if model.adapter:
        tensors = _merge_if_needed(model, model.adapter, tensors)

    # transformers may tie other tensors too, such as a head's bias.
    for duplicate, original in model.skeleton.all_tied_weights_keys.items():
        if original in tensors.checkpoint and duplicate in model.arch.outside:
            tensors.checkpoint.setdefault(duplicate, tensors.checkpoint[original])

    has_head = model.head_name in tensors.checkpoint
    is_generator = generates(model.config_json, location.weights.folder, has_head)
    if not is_generator and not has_head:
        # The embedding stands in for the missing head, which no export gets.
        tensors.tied = _tie_head(tensors.checkpoint, model.arch)

    name = location.weights.name
    checkpoint = check_tensors(tensors.checkpoint, model.skeleton, model.arch, name)
    stored_dtype = _stored_dtype(checkpoint, model.arch)
    all_tensors = checkpoint | tensors.tower_tensors | tensors.unused_tensors
    return Source(
        location=location,
        config_json=model.config_json,
        config=model.skeleton.config,
        arch=model.arch,
        checkpoint=checkpoint,
        dtype=stored_dtype if dtype == "auto" else getattr(torch, dtype),
        tied=tensors.tied,
        tower_tensors=tensors.tower_tensors,
        unused_tensors=tensors.unused_tensors,
        generates=is_generator,
        names=tensors.names,
        float32=_float32_tensors(model, all_tensors, stored_dtype),
        stored_bits=model.labels.bits,
        adapter_digest=tensors.adapter_digest,
    )


def _list_tensors(model: _Model, download: bool, to_quantize: bool) -> _Tensors:
    """List the base model's tensors from its files, or from its config if it has no files here."""
    if model.meta_tensors is not None:
        return _Tensors(model.meta_tensors)

    location = model.location.weights
    _check_decodable(location, model.labels)
    if not download and not has_weights(location):
        checkpoint = expected_tensors(model.skeleton, model.arch, _config_dtype(model))
        if model.config_ties_head:
            del checkpoint[model.head_name]
        return _Tensors(checkpoint)

    checkpoint = _open_as_float(location, model.labels)
    if to_quantize and any(coded_read(stored) for stored in checkpoint.values()):
        log.warning(
            "%s is quantized already, so weights that change their format are dequantized and "
            "rounded a second time. A float original would give those a better result.",
            location.name,
        )
    tensors = _sort_by_use(model, checkpoint)
    if model.labels.packing:
        _fit_packed_layers(model, tensors.checkpoint)
    check_own_tensors(model.config_json, tensors.unused_tensors, location.name)
    return tensors


def _check_decodable(location: Location, labels: Labels) -> None:
    """Refuse, before its weights are downloaded, a model in a format that can't be decoded.

    Labels alone are weak evidence, since a float merge may keep them. So the names in an index of
    shards decide, unless the model is a folder with only a config.
    """
    if not labels.is_quantized or labels.bits is not None or has_weights(location):
        return
    if location.revision is None:
        raise quantized_error(location.name, labels.undecodable or "its config.json says so")
    for index in location.folder.glob("*.index.json"):
        check_names(read_json(index).get("weight_map", ()), location.name)


def _open_as_float(location: Location, labels: Labels) -> Checkpoint:
    """Download a model's weights if need be, and list them with any quantized ones decoded."""
    fetch_weights(location)
    if not has_weight_file(location.folder):
        raise folder_error(location.folder, location.name, "weights")

    on_disk = open_checkpoint(location.folder)
    check_unwrapped(on_disk, location.name)
    checkpoint = dequantized(on_disk, labels)
    check_float(checkpoint, labels, location.name)
    return checkpoint


def _sort_by_use(model: _Model, checkpoint: Checkpoint) -> _Tensors:
    """Sort tensors into the language model's, under transformers' names, a tower's, and others."""
    tower = Checkpoint()
    if model.config_json["model_type"] in LANGUAGE_MODELS:
        checkpoint, tower = split_checkpoint(checkpoint)

    by_use = sort_tensors(checkpoint, model.skeleton, model.arch)
    if model.arch.towers:
        return _Tensors(by_use.language_model, tower_tensors=by_use.others, names=by_use.names)
    return _Tensors(
        by_use.language_model, tower_tensors=tower, unused_tensors=by_use.others, names=by_use.names
    )


def _fit_packed_layers(model: _Model, checkpoint: Checkpoint) -> None:
    """Give the layers that were in GPTQ's or AWQ's layout the model's own tensors, in place."""
    # Those layouts store a `Conv1D` as they store a linear layer, which is its transpose.
    for module_name, module in model.skeleton.named_modules():
        name = f"{module_name}.weight"
        if isinstance(module, Conv1D) and name in checkpoint and coded_read(checkpoint[name]):
            checkpoint[name] = transposed_matrix(checkpoint[name])

    # AutoGPTQ stores a bias of zeros for each layer that has none.
    expected = expected_tensors(model.skeleton, model.arch, None)
    for name in checkpoint.keys() - expected.keys():
        if name.endswith(".bias") and not checkpoint[name].read(ALL_ROWS).any():
            del checkpoint[name]


def _merge_if_needed(model: _Model, adapter: Adapter, base: _Tensors) -> _Tensors:
    """Merge the adapter into the tensors, unless they lie in its folder and include it already."""
    location = model.location
    if model.meta_tensors is None and not has_weights(location.weights):
        return replace(base, adapter_digest=adapter.digest)  # A config-only source has no values.

    trained = _merge_adapter(model, adapter, base)
    if location.base is None and is_merged_already(
        location, trained.checkpoint | trained.tower_tensors
    ):
        log.info("The weights in %s hold its adapter already", location.name)
        return base
    log.info("Merging the LoRA adapter in %s, a tensor at a time", location.name)
    return trained


def _merge_adapter(model: _Model, adapter: Adapter, base: _Tensors) -> _Tensors:
    """Return the base's tensors with an adapter merged in, which may untie the head."""
    family = model.arch.family
    embedding = family.outer["embedding"]
    head = family.outer["head"]
    stays_tied = base.tied and not adapter.unties(embedding, head)
    if base.tied and not stays_tied:
        adapter = adapter.with_grown_head(embedding, head, base.checkpoint[model.head_name])

    name_on_disk = base.names.of if family.added else family.stored_name
    unmerged = base.checkpoint | base.tower_tensors
    merged = apply_adapter(adapter, unmerged, name_on_disk, model.skeleton, model.arch)
    checkpoint = {name: merged[name] for name in base.checkpoint}
    tower_tensors = {name: merged[name] for name in base.tower_tensors}

    if stays_tied:
        if checkpoint[model.head_name] is base.checkpoint[model.head_name]:
            # The head must follow the embedding, which may have changed.
            del checkpoint[model.head_name]
        stays_tied = _tie_head(checkpoint, model.arch)
    return replace(
        base,
        checkpoint=checkpoint,
        tower_tensors=tower_tensors,
        tied=stays_tied,
        adapter_digest=adapter.digest,
    )


def _tie_head(checkpoint: Checkpoint, arch: Architecture) -> bool:
    """List one tensor as both the embedding and the head, in place, and return True.

    If the checkpoint holds both and they differ, keep both as transformers does, and return False.
    """
    names = [f"{arch.family.outer[role]}.weight" for role in ("embedding", "head")]
    tensors = [checkpoint[name] for name in names if name in checkpoint]
    if len(tensors) == 2 and not equal(*tensors):
        return False
    if tensors:
        checkpoint.update(dict.fromkeys(names, tensors[0]))
    return True


def _config_dtype(model: _Model) -> torch.dtype:
    """Return the float type that the model's config states, or else the likeliest one."""
    for config in (model.config_json, model.config_json.get("text_config") or {}):
        name = config.get("dtype") or config.get("torch_dtype")
        if name:
            return getattr(torch, name)
    return torch.bfloat16 if model.labels.is_quantized else torch.float32


def _stored_dtype(checkpoint: Checkpoint, arch: Architecture) -> torch.dtype:
    """Return the model's float type, judged by a linear layer, since norms may be kept wider."""
    index, linear = arch.linears()[0]
    module = linear.module.replace("*", "0")  # Of a layer of experts, take the first expert's.
    dtype = checkpoint[f"{arch.family.blocks}.{index}.{module}.weight"].dtype
    return dtype if dtype in FLOAT_TYPES else torch.float32


def _float32_tensors(
    model: _Model, tensors: Checkpoint, stored_dtype: torch.dtype
) -> frozenset[str]:
    """Return the names of the tensors that stay in float32 in any job, such as a router's bias.

    In a 16-bit model they are those that its makers stored in float32. In a float32 model they are
    those that transformers always loads in float32. A family that has a table has no such tensors.
    """
    if not model.arch.has_no_table:
        return frozenset()
    names = {name for name, stored in tensors.items() if stored.dtype == torch.float32}
    if stored_dtype == torch.float32:
        names &= kept_in_float32(model.skeleton)
    return frozenset(names)


def _with_rotation(source: Source) -> Source:
    """Return a source whose reads give rotated weights.

    Its head is no longer tied, since rotation folds the final norm's weight into the head but not
    into the embedding.
    """
    if source.unused_tensors or not source.generates:
        affected = next(iter(source.unused_tensors), "this model")
        raise UserError(
            f"--rotate would change the hidden states that {affected} takes or gives. Leave it out."
        )
    config = copy.deepcopy(source.config)
    config.tie_word_embeddings = False
    config_json = source.config_json | {"tie_word_embeddings": False}
    return replace(source, config_json=config_json, config=config, tied=False, rotated_from=source)
