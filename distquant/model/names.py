"""Matching a checkpoint's tensors, as they were published, to the model's own names and shapes."""

import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    MergeModulelist,
    PrefixChange,
    Transpose,
    WeightRenaming,
    rename_source_key,
)

from distquant.errors import UserError
from distquant.model.architecture import Architecture
from distquant.model.formats.checkpoint import Checkpoint, Stored, equal, file_reads
from distquant.model.formats.stacks import split_stack, stacked_names
from distquant.model.layout import ExpertsForm

# Older checkpoints store these buffers, which transformers now computes.
_OBSOLETE_BUFFERS = (".inv_freq", ".attn.bias", ".masked_bias", ".attention.bias")
# These families are published with no `model.` before their names. `save_pretrained` adds that
# prefix, and servers don't take it.
_PUBLISHED_WITHOUT_PREFIX = ("deepseek_v4",)
# `save_pretrained` undoes its renamings in more names than it applied them to. For each family,
# these map the parts of names that it gets wrong to the published parts.
_MISSPELT_IN_HY_V4 = {
    ".hc_pre.hc_attn_layer.": ".hc_attn_layer.hc_pre.",
    ".hc_pre.hc_mlp_layer.": ".hc_mlp_layer.hc_pre.",
    ".hc_pre.hc_head.": ".hc_head.",
    ".hc_head.hc_pre.": ".hc_head.",
    ".mlp.linear_gate.": ".mlp.gate_proj.",
    ".shared_experts.linear_gate.": ".shared_experts.gate_proj.",
}
_MISSPELT_ON_SAVING = {
    "deepseek_v4": {".attn.norm.": ".attn.kv_norm."},
    "hy_v4": _MISSPELT_IN_HY_V4,
    "hy_v4_vl": _MISSPELT_IN_HY_V4,
    "kimi_k25": {"language_model.model.blocks.": "language_model.model.layers."},
}


@dataclass(frozen=True)
class DiskNames:
    """How a checkpoint spells the model's names. Exports do the same, since servers load that."""

    # This maps the model's names for tensors, and for the modules above them, to those on disk.
    renamed: dict[str, str] = field(default_factory=dict)
    # These stacks of experts, such as `down_proj`, are published as the transposes of the model's.
    transposed_stacks: frozenset[str] = frozenset()

    def of(self, name: str) -> str:
        """Return a model's name as it is on disk, by replacing its longest renamed prefix."""
        prefix = name
        while prefix and prefix not in self.renamed:
            prefix = prefix.rpartition(".")[0]
        return self.renamed.get(prefix, "") + name[len(prefix) :]

    def is_transposed(self, form: ExpertsForm, stack: str) -> bool:
        """Return whether a stack of experts is [experts, in, out] on disk."""
        return form.transposed != (stack.rpartition(".")[2] in self.transposed_stacks)


@dataclass(frozen=True)
class SortedTensors:
    """A checkpoint's tensors, divided into those of the language model and the others."""

    language_model: Checkpoint  # by its own names, with a matrix for each expert
    others: Checkpoint  # those that the language model has no use for, by their names on disk
    names: DiskNames


class _Stack(NamedTuple):
    """One of the model's tensors that holds some layers of all the experts in a block."""

    block: str  # the block's full name
    form: ExpertsForm
    layers: Any  # the names of those layers
    kind: str  # `weight` or `bias`


def sort_tensors(checkpoint: Checkpoint, skeleton: Any, arch: Architecture) -> SortedTensors:
    """Rename a checkpoint's tensors as transformers would, and set aside those that it drops."""
    conversions = get_model_conversion_mapping(skeleton)
    renamings = [step for step in conversions if isinstance(step, WeightRenaming)]
    converters = [step for step in conversions if not isinstance(step, WeightRenaming)]
    skeleton_tensors = skeleton.state_dict()
    known_names = skeleton_tensors | dict.fromkeys(_names_in_blocks(arch), True)
    outside = set(arch.outside)
    stacks = _stacks_by_name(arch)

    language: Checkpoint = {}
    others: Checkpoint = {}
    disk_names = {}  # the model's name -> the name on disk
    transposed_stacks = set()
    for disk_name, stored in checkpoint.items():
        name = _model_name(disk_name, renamings, skeleton, known_names)
        is_known = name in known_names
        if not is_known and disk_name.endswith(_OBSOLETE_BUFFERS):
            continue
        if _lies_in_blocks(name, skeleton, arch):
            is_used = is_known or not _is_dropped_on_purpose(name, skeleton, arch)
        else:
            is_used = name in outside
        if not is_used:
            others[disk_name] = stored
            continue

        disk_names[name] = disk_name
        shape = stored.shape
        if _may_be_transposed(name, converters, arch.model_type):
            if name in skeleton_tensors:
                shape = tuple(skeleton_tensors[name].shape)
            if shape[-1] != shape[-2]:  # transformers tells the orientation by the shape alone.
                transposed_stacks.add(name.rpartition(".")[2])
        parts = _split_experts(name, stored, stacks, is_transposed=stored.shape != shape)
        _add_tensors(language, parts, disk_name)

    if not arch.family.added:  # A built-in table has the published names.
        return SortedTensors(language, others, DiskNames())
    published = _published_names(disk_names, renamings, arch)
    if not arch.towers:
        published = published | _names_of_absent_stacks(published, stacks, renamings)
    renamed = _with_module_names(published, arch)
    return SortedTensors(language, others, DiskNames(renamed, frozenset(transposed_stacks)))


def expected_tensors(skeleton: Any, arch: Architecture, dtype: torch.dtype | None) -> Checkpoint:
    """Return a checkpoint with the language model's names and shapes, which reads as meta tensors.

    Its float tensors have `dtype` or, if that is None, the skeleton's types.
    """
    stacks = _stacks_by_name(arch)
    outside = set(arch.outside)
    expected: Checkpoint = {}
    for name, tensor in skeleton.state_dict().items():
        if name in outside or name.startswith(f"{arch.family.blocks}."):
            tensor_type = dtype if tensor.is_floating_point() else tensor.dtype
            stored = Stored.of(tensor.to("meta", tensor_type))
            expected.update(_split_experts(name, stored, stacks, is_transposed=False))
    return expected


def check_tensors(
    checkpoint: Checkpoint, skeleton: Any, arch: Architecture, name: str
) -> Checkpoint:
    """Return the tensors in the model's order. Refuse any that is missing, misshapen or extra."""
    expected = expected_tensors(skeleton, arch, None)
    for key, parameter in expected.items():
        stored = checkpoint.get(key)
        if stored is None:
            raise UserError(
                f"{name} lacks the tensor {key}. It must be a whole causal language model that "
                "matches its config.json."
            )
        if stored.shape != parameter.shape:
            raise UserError(
                f"{key} has shape {list(stored.shape)}, but config.json implies "
                f"{list(parameter.shape)}. Use the config.json that belongs to these weights."
            )
    for key in checkpoint:
        if key not in expected:
            raise UserError(
                f"{name} holds {key}, though its config.json has {arch.blocks} "
                "blocks with no such tensor. Use the config.json that belongs to these weights."
            )
    return {key: checkpoint[key] for key in expected}


def _model_name(disk_name: str, renamings: list[Any], skeleton: Any, known: dict[str, Any]) -> str:
    """Return the name that transformers gives a stored tensor as it loads the checkpoint."""
    name = rename_source_key(disk_name, renamings, [], skeleton.base_model_prefix, known)[0]
    if name not in known and disk_name in known:
        return disk_name
    return name


def _lies_in_blocks(name: str, skeleton: Any, arch: Architecture) -> bool:
    """Return whether a name is within the list of blocks, with or without the base's prefix."""
    spellings = (name, f"{skeleton.base_model_prefix}.{name}")
    return any(spelling.startswith(f"{arch.family.blocks}.") for spelling in spellings)


def _add_tensors(checkpoint: Checkpoint, tensors: Checkpoint, disk_name: str) -> None:
    """Add the parts of the tensor `disk_name` to a checkpoint. Refuse any that contradicts it."""
    for name, stored in tensors.items():
        if name in checkpoint and not equal(stored, checkpoint[name]):
            first_name = file_reads(checkpoint[name])[0].key.name
            raise UserError(
                f"The model holds one tensor twice, with different values: as {first_name}, and as "
                f"{disk_name}. Remove the one that you don't mean."
            )
        checkpoint[name] = stored


def _stacks_by_name(arch: Architecture) -> dict[str, _Stack]:
    """Return every stack of experts that the model may have, by the tensor's full name."""
    stacks = {}
    for index, layout in enumerate(arch.layouts):
        if layout.form:
            block = f"{arch.family.blocks}.{index}"
            for name, layers, kind in stacked_names(layout.form):
                stacks[f"{block}.{name}"] = _Stack(block, layout.form, layers, kind)
    return stacks


def _split_experts(
    name: str, stored: Stored, stacks: dict[str, _Stack], is_transposed: bool
) -> Checkpoint:
    """Return a stack of experts as a tensor for each expert and layer, and any other as it is.

    `is_transposed` says that the stack is stored as the transpose of the model's parameter.
    """
    if name not in stacks or len(stored.shape) < 2:
        return {name: stored}
    block, form, layers, kind = stacks[name]
    parts = split_stack(stored, form, layers, kind, form.transposed != is_transposed)
    return {f"{block}.{name_in_block}": part for name_in_block, part in parts.items()}


def _names_in_blocks(arch: Architecture) -> list[str]:
    """Return the full name of every tensor that the blocks may hold, each expert's included."""
    names = []
    for index, layout in enumerate(arch.layouts):
        names += [f"{arch.family.blocks}.{index}.{name}" for name in layout.tensor_names]
    return names


def _is_dropped_on_purpose(name: str, skeleton: Any, arch: Architecture) -> bool:
    """Return whether transformers knowingly ignores this tensor, which lies among the blocks.

    It ignores the extra blocks that predict further tokens, and layers that a block doesn't use.
    """
    text_config = skeleton.config.get_text_config()
    extra_blocks = getattr(text_config, "num_nextn_predict_layers", 0) or 0
    for index in range(arch.blocks, arch.blocks + extra_blocks):
        if name.startswith(f"{arch.family.blocks}.{index}."):
            return True
    ignored = getattr(skeleton, "_keys_to_ignore_on_load_unexpected", None) or ()
    return arch.family.added and any(re.search(pattern, name) for pattern in ignored)


def _may_be_transposed(name: str, converters: list[Any], model_type: str) -> bool:
    """Return whether transformers transposes this stack of experts if its shape asks for that.

    Refuse a tensor that it converts in any other way than that, or than by stacking experts.
    """
    matching = (converter for converter in converters if converter.rename_source_key(name)[1])
    converter = next(matching, None)
    if converter is None:
        return False
    operation = converter.operations[0]
    if isinstance(operation, Transpose) and operation.check_dims and ".experts." in name:
        return True
    if isinstance(operation, MergeModulelist):
        return False
    raise UserError(
        f"This `{model_type}` checkpoint holds {name} in a form that transformers rearranges "
        f"as it loads ({type(operation).__name__}), and distquant can't write that form back."
    )


def _published_names(
    disk_names: dict[str, str], renamings: list[Any], arch: Architecture
) -> dict[str, str]:
    """Map the model's name for each tensor to the name that the family is published with.

    That is usually the name on disk. But a trainer may have saved transformers' inner names, which
    servers don't know.
    """
    has_inner_names = not arch.towers and _are_all_unchanged(disk_names)
    unwanted_prefix = ""
    if arch.model_type in _PUBLISHED_WITHOUT_PREFIX:
        unwanted_prefix = "model."
        if any(name.startswith(unwanted_prefix) for name in disk_names.values()):
            has_inner_names = True

    published = disk_names
    if has_inner_names:
        inner_names = {name: name.removeprefix(unwanted_prefix) for name in disk_names}
        published = _undo_renamings(inner_names, renamings) or disk_names

    for wrong, right in _MISSPELT_ON_SAVING.get(arch.model_type, {}).items():
        published = {name: spelling.replace(wrong, right) for name, spelling in published.items()}
    return published


def _names_of_absent_stacks(
    disk_names: dict[str, str], stacks: dict[str, _Stack], renamings: list[Any]
) -> dict[str, str]:
    """Return the published name of each stack that an export may need and the checkpoint lacks.

    A quantized Granite has a matrix for each expert, but is exported in float with stacks.
    """
    absent = {}
    for name, stack in stacks.items():
        if stack.kind == "weight" and not stack.form.loads_apart and name not in disk_names:
            absent[name] = name
    published = _undo_renamings(absent, renamings) or {}
    return {name: spelling for name, spelling in published.items() if spelling != name}


def _undo_renamings(names: dict[str, str], renamings: list[Any]) -> dict[str, str] | None:
    """Apply transformers' renamings backwards to each value of `names`.

    Return None unless loading the results would give those values back.
    """
    reverse_renamings = []
    for renaming in reversed(renamings):
        # These two kinds are for checkpoints of another task, and for those of BERT's first years.
        if isinstance(renaming, PrefixChange) or "LayerNorm" in renaming.source_patterns[0]:
            continue
        reverse_renamings.append(renaming.reverse_transform())

    undone = {key: rename_source_key(name, reverse_renamings, [])[0] for key, name in names.items()}
    for key, name in names.items():
        if rename_source_key(undone[key], renamings, [])[0] != name:
            return None
    return undone


def _with_module_names(disk_names: dict[str, str], arch: Architecture) -> dict[str, str]:
    """Extend a map from tensors' names to their names on disk with the modules above the layers.

    An export adds tensors that the checkpoint lacks. Scales and codes are named after their layer,
    and single experts after the module that holds them. The map is empty if nothing is renamed.
    """
    if _are_all_unchanged(disk_names):
        return {}
    renamed = dict(disk_names)
    for index, layout in enumerate(arch.layouts):
        names_in_block = [f"{module}.weight" for module, *_ in layout.stored_modules()]
        if layout.form:
            names_in_block += [name for name, *_ in stacked_names(layout.form)]

        for name_in_block in names_in_block:
            name = f"{arch.family.blocks}.{index}.{name_in_block}"
            disk_name = disk_names.get(name, "")
            if name.rpartition(".")[2] != disk_name.rpartition(".")[2]:
                continue
            # The tensor's own module always corresponds. The modules above it, as far as the block,
            # correspond only if both names have as many levels within the block.
            depth = name_in_block.count(".") + 1
            has_same_depth = disk_name.rsplit(".", depth)[0].endswith(f".{index}")
            levels = depth if has_same_depth else 1
            for level in range(1, levels + 1):
                renamed.setdefault(name.rsplit(".", level)[0], disk_name.rsplit(".", level)[0])
    return renamed


def _are_all_unchanged(disk_names: dict[str, str]) -> bool:
    return all(name == disk_name for name, disk_name in disk_names.items())
