"""From a checkpoint's tensors, as they were published, to the model's own names and shapes."""

import re
from dataclasses import dataclass, field
from typing import Any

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
from distquant.model.formats.checkpoint import Checkpoint, Stored, equal, files_of
from distquant.model.formats.stacks import stacked_names, taken_apart
from distquant.model.layout import ExpertsForm

# Buffers that older checkpoints store and that transformers now computes.
_OBSOLETE = (".inv_freq", ".attn.bias", ".masked_bias", ".attention.bias")
# Published with no `model.` before the names, which `save_pretrained` adds and servers don't take.
_PUBLISHED_BARE = ("deepseek_v4",)
# `save_pretrained` undoes its renamings in more names than it applied them to.
_RESPELT = {
    "deepseek_v4": (".attn.norm.", ".attn.kv_norm."),
    "kimi_k25": ("language_model.model.blocks.", "language_model.model.layers."),
}


@dataclass(frozen=True)
class DiskNames:
    """How a checkpoint spells the model's names. Its exports do the same, since it is the spelling
    that servers load."""

    renamed: dict[str, str] = field(default_factory=dict)  # tensors, and the modules above them
    turned: frozenset[str] = frozenset()  # stacks that are published as the model's transposes

    def of(self, name: str) -> str:
        own = name
        while own and own not in self.renamed:
            own = own.rpartition(".")[0]
        return self.renamed.get(own, "") + name[len(own) :]

    def is_transposed(self, form: ExpertsForm, stack: str) -> bool:
        """Whether this stack is [experts, in, out] on disk."""
        return form.transposed != (stack.rpartition(".")[2] in self.turned)


@dataclass(frozen=True)
class Sorted:
    own: Checkpoint  # by the model's names, with a matrix for each expert
    others: Checkpoint  # what the language model has no use for, by the names on disk
    names: DiskNames


def sort_tensors(checkpoint: Checkpoint, skeleton: Any, arch: Architecture) -> Sorted:
    conversions = get_model_conversion_mapping(skeleton)
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    converters = [each for each in conversions if not isinstance(each, WeightRenaming)]
    state, prefix, blocks = skeleton.state_dict(), skeleton.base_model_prefix, arch.family.blocks
    stacks, outside = _stacks(arch), set(arch.outside)
    known = state | dict.fromkeys(_block_names(arch), True)
    own: Checkpoint = {}
    others: Checkpoint = {}
    on_disk, turned = {}, set()
    for name, stored in checkpoint.items():
        new = rename_source_key(name, renamings, [], prefix, known)[0]
        new = name if new not in known and name in known else new  # as transformers does
        in_blocks = any(each.startswith(f"{blocks}.") for each in (new, f"{prefix}.{new}"))
        if new not in known and name.endswith(_OBSOLETE):
            continue
        spare = in_blocks and new not in known and _is_spare(new, skeleton, arch)
        if spare or not (in_blocks or new in outside):
            others[name] = stored
            continue
        on_disk[new] = name
        flips = _is_turned(new, converters, arch.model_type)
        shape = tuple(state[new].shape) if flips and new in state else stored.shape
        if flips and shape[-1] != shape[-2]:  # transformers tells by the shape alone
            turned.add(new.rpartition(".")[2])
        for key, part in _apart(new, stored, stacks, stored.shape != shape).items():
            if key in own and not equal(part, own[key]):
                raise _held_twice(files_of(own[key])[0].key.name, name)
            own[key] = part
    if not arch.family.added:  # its table has its published names
        return Sorted(own, others, DiskNames())
    names = _with_modules(_as_published(on_disk, renamings, arch), arch)
    return Sorted(own, others, DiskNames(names, frozenset(turned)))


def _held_twice(first: str, second: str) -> UserError:
    return UserError(
        f"The model holds one tensor twice, with different values: as {first}, and as {second}. "
        "Remove the one that you don't mean."
    )


def expected_tensors(skeleton: Any, arch: Architecture, dtype: torch.dtype | None) -> Checkpoint:
    """A checkpoint of the right names and shapes, which reads as meta tensors."""
    stacks, outside, expected = _stacks(arch), set(arch.outside), Checkpoint()
    for name, tensor in skeleton.state_dict().items():
        if name in outside or name.startswith(f"{arch.family.blocks}."):
            own = dtype if tensor.is_floating_point() else tensor.dtype
            expected |= _apart(name, Stored.of(tensor.to("meta", own)), stacks, False)
    return expected


def check_tensors(
    checkpoint: Checkpoint, skeleton: Any, arch: Architecture, name: str
) -> Checkpoint:
    """Return just the model's tensors, after checking each one's shape."""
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
    if extra := [key for key in checkpoint if key not in expected]:
        raise UserError(
            f"{name} holds {extra[0]}, though its config.json has {arch.blocks} "
            "blocks with no such tensor. Use the config.json that belongs to these weights."
        )
    return {key: checkpoint[key] for key in expected}


def _stacks(arch: Architecture) -> dict[str, Any]:
    return {
        f"{arch.family.blocks}.{index}.{name}": (f"{arch.family.blocks}.{index}", form, *rest)
        for index, form in enumerate(layout.form for layout in arch.layouts)
        if form
        for name, *rest in stacked_names(form)
    }


def _apart(name: str, stored: Stored, stacks: dict[str, Any], flipped: bool) -> Checkpoint:
    if name not in stacks or len(stored.shape) < 2:
        return {name: stored}
    block, form, layers, kind = stacks[name]
    parts = taken_apart(stored, form, layers, kind, form.transposed != flipped)
    return {f"{block}.{own}": part for own, part in parts.items()}


def _block_names(arch: Architecture) -> list[str]:
    layouts = enumerate(arch.layouts)
    return [f"{arch.family.blocks}.{i}.{n}" for i, layout in layouts for n in layout.tensor_names]


def _is_spare(name: str, skeleton: Any, arch: Architecture) -> bool:
    """A tensor among the blocks that transformers drops on purpose: those of a further block that
    predicts several tokens, or of a layer that its block doesn't use."""
    text = skeleton.config.get_text_config()
    further = range(arch.blocks, arch.blocks + (getattr(text, "num_nextn_predict_layers", 0) or 0))
    dropped = getattr(skeleton, "_keys_to_ignore_on_load_unexpected", None) or ()
    if name.startswith(tuple(f"{arch.family.blocks}.{index}." for index in further)):
        return True
    return arch.family.added and any(re.search(pattern, name) for pattern in dropped)


def _is_turned(name: str, converters: list[Any], model_type: str) -> bool:
    """Whether transformers would transpose this tensor if its shape asked for that. Besides that,
    we can follow only its stacking of experts."""
    converter = next((each for each in converters if each.rename_source_key(name)[1]), None)
    first = converter and converter.operations[0]
    if isinstance(first, Transpose) and first.check_dims and ".experts." in name:
        return True
    if converter and not isinstance(first, MergeModulelist):
        raise UserError(
            f"This `{model_type}` checkpoint holds {name} in a form that transformers rearranges "
            f"as it loads ({type(first).__name__}), and distquant can't write that form back."
        )
    return False


def _as_published(
    on_disk: dict[str, str], renamings: list[Any], arch: Architecture
) -> dict[str, str]:
    """A trainer may have saved transformers' inner names, which servers don't know."""
    prefix = "model." * (arch.model_type in _PUBLISHED_BARE)
    inner = not arch.towers and all(own == name for own, name in on_disk.items())
    if inner or (prefix and any(name.startswith(prefix) for name in on_disk.values())):
        # The others are for checkpoints of another task, or of BERT's first years.
        usual = (each for each in renamings if not isinstance(each, PrefixChange))
        back = [e.reverse_transform() for e in usual if "LayerNorm" not in e.source_patterns[0]]
        bare = {own: own.removeprefix(prefix) for own in on_disk}
        undone = {own: rename_source_key(name, back[::-1], [])[0] for own, name in bare.items()}
        if all(rename_source_key(undone[own], renamings, [])[0] == bare[own] for own in bare):
            on_disk = undone
    saved, published = _RESPELT.get(arch.model_type, ("", ""))
    return {own: name.replace(saved, published) for own, name in on_disk.items()}


def _with_modules(on_disk: dict[str, str], arch: Architecture) -> dict[str, str]:
    """Scales and codes take their names from their layer's, and experts from their holder's."""
    if all(own == name for own, name in on_disk.items()):
        return {}
    names = dict(on_disk)
    for index, layout in enumerate(arch.layouts):
        tensors = [f"{module}.weight" for module, *_ in layout.stored_modules()]
        tensors += [name for name, *_ in stacked_names(layout.form)] if layout.form else []
        for inner in tensors:
            own = f"{arch.family.blocks}.{index}.{inner}"
            name, depth = on_disk.get(own, ""), inner.count(".") + 1
            if own.rpartition(".")[2] == name.rpartition(".")[2]:
                # Further up, modules match only if both names have as many within the block.
                aligned = name.rsplit(".", depth)[0].endswith(f".{index}")
                for up in range(1, depth + 1 if aligned else 2):
                    names.setdefault(own.rsplit(".", up)[0], name.rsplit(".", up)[0])
    return names
