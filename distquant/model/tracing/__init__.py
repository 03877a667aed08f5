"""Finding a model's architecture from its config alone, by running a thin random copy of it.

`thin` makes the copy. `proof` checks that it can run block by block, and `flows` finds what passes
between the blocks. `layers` finds one block's layout, with `probe` and `folds`. If the family has a
table, `roles` then gives the layers and sites their usual names.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache, partial
from math import prod
from typing import Any, NamedTuple

import torch
from torch import nn

from distquant.errors import UserError, first_line
from distquant.model.architecture import Architecture
from distquant.model.experts import expert_matrix_names, find_expert_forms
from distquant.model.families import FAMILIES, Corrections, Family, find_family
from distquant.model.layout import BlockLayout
from distquant.model.skeleton import (
    OutOfMemory,
    build_skeleton,
    check_memory,
    kept_in_float32,
    settings_digest,
    settings_text,
)
from distquant.model.tracing.layers import find_layout
from distquant.model.tracing.probe import ThinBlock
from distquant.model.tracing.proof import TOKEN_SHAPE, Proof
from distquant.model.tracing.roles import with_roles


class _FirstBlocks(NamedTuple):
    """A limit on tracing: it takes only the first `depth` blocks of the list called `module`."""

    module: str
    depth: int


def load_or_trace_architecture(
    config_json: dict[str, Any], skeleton: Any, stored: dict[str, Any] | None = None
) -> Architecture:
    """Return the architecture of the model that has this config and this skeleton.

    `stored` is the JSON that a run has kept for a model with no table. It is used in place of
    tracing if it still fits the model, unless the user has registered corrections since.
    """
    family = find_family(skeleton.config)
    if isinstance(family, Family):
        return with_roles(_trace_for_table(config_json, skeleton, family), skeleton, family)

    is_registered = skeleton.config.model_type in FAMILIES
    if stored and not is_registered and stored["found_for"] == settings_digest(config_json):
        arch = Architecture.from_json(stored)
        # Another transformers may have renamed modules. The run then refuses the new layout.
        if _has_every_layer(skeleton, arch):
            return arch

    arch = find_architecture(config_json, family)
    with _refusing_on_error(config_json):
        _check_quantizable_share(arch, skeleton)
    return arch


def find_architecture(config_json: dict[str, Any], corrections: Corrections) -> Architecture:
    """Trace a whole model without any table. Each layer's role is then its module's name."""
    return _trace(settings_text(config_json), corrections, None)


def _trace_for_table(config_json: dict[str, Any], skeleton: Any, family: Family) -> Architecture:
    """Trace a model whose family has a table, taking in every linear layer that the table names.

    The built-in families are tested whole, and their blocks pass on only hidden states. So tracing
    can stop once it has seen one block of each kind, which makes a deep model quick to open.
    """
    corrections = Corrections(quantize=tuple(family.linears), unsmoothed=family.unsmoothed)
    if family.added:
        return find_architecture(config_json, corrections)

    kinds = [_block_kind(block) for block in skeleton.get_submodule(family.blocks)]
    first_of_kind = [kinds.index(kind) for kind in kinds]
    first_blocks = _FirstBlocks(family.blocks, max(first_of_kind) + 1)
    traced = _trace(settings_text(config_json), corrections, first_blocks)
    return replace(
        traced,
        layouts=tuple(traced.layouts[index] for index in first_of_kind),
        flows=tuple(traced.flows[index] for index in first_of_kind),
    )


@lru_cache(maxsize=8)
def _trace(
    settings: str, corrections: Corrections, first_blocks: _FirstBlocks | None
) -> Architecture:
    """Trace a model, or refuse it. `settings` is its config as text, so that it can be cached."""
    config_json = json.loads(settings)

    def build(dtype: torch.dtype) -> Any:
        skeleton = build_skeleton(config_json, dtype)
        if first_blocks:
            del skeleton.get_submodule(first_blocks.module)[first_blocks.depth :]
        return skeleton

    with _refusing_on_error(config_json), torch.no_grad():
        # This runs a thin random copy of the model whole. `_find_layouts` then runs it block by
        # block, which completes `proof.arch`.
        proof = Proof(build)
        # A skeleton in 16 bits shows which tensors transformers keeps in float32.
        skeleton = build(torch.bfloat16)
        layouts = _find_layouts(proof, skeleton, corrections)
        blocks = skeleton.get_submodule(proof.arch.family.blocks)
        layouts = _drop_partial_cache_scales(layouts, blocks)

    transposed = any(layout.transposed for layout in layouts)
    return replace(
        proof.arch,
        family=replace(proof.arch.family, transposed=transposed),
        # Equal layouts become one object.
        layouts=tuple(layouts[layouts.index(layout)] for layout in layouts),
        found_for=settings_digest(config_json),
    )


def _find_layouts(proof: Proof, skeleton: Any, corrections: Corrections) -> list[BlockLayout]:
    """Run the proof block by block, and find the layout of the first block of each kind."""
    expert_names = expert_matrix_names(skeleton)
    float32_tensors = kept_in_float32(skeleton)
    layout_by_kind: dict[tuple[str, bool], BlockLayout] = {}
    layouts = []
    for index, block, states in proof.steps():
        feeds_later_blocks = bool(proof.arch.flows[index].gives)
        kind = (_block_kind(block), feeds_later_blocks)
        if kind not in layout_by_kind:
            prefix = f"{proof.arch.family.blocks}.{index}"
            skeleton_block = skeleton.get_submodule(prefix)
            thin_block = ThinBlock(
                module=block,
                skeleton=skeleton_block,
                forms=find_expert_forms(skeleton_block, expert_names),
                run=partial(proof.stepper.run, block, index, states, torch.float32),
                token_shape=TOKEN_SHAPE,
                heads=proof.heads,
                kv_heads=proof.arch.kv_heads,
                corrections=corrections,
                float32={name.removeprefix(f"{prefix}.") for name in float32_tensors},
            )
            layout_by_kind[kind] = find_layout(thin_block)
        layouts.append(layout_by_kind[kind])
    return layouts


def _block_kind(block: nn.Module) -> str:
    """Describe a block's modules, shapes and settings. Blocks alike in those share a layout."""
    parts: list[object] = [(name, tensor.shape) for name, tensor in block.state_dict().items()]
    for name, module in block.named_modules():
        # Whole numbers are left out, since each block holds its own index.
        settings = {
            key: value
            for key, value in vars(module).items()
            if isinstance(value, bool | float | str)
        }
        parts.append((name, type(module), settings))
    return repr(parts)


def _drop_partial_cache_scales(layouts: list[BlockLayout], blocks: Any) -> list[BlockLayout]:
    """Clear `attention` in every layout, if only some attention modules can take cache scales.

    KV cache scales are for all of a model's attention, or for none. Blocks that have no attention,
    such as a hybrid's Mamba blocks, don't count.
    """
    scalable_classes = set()
    classes_in_other_blocks: set[type] = set()
    for block, layout in zip(blocks, layouts, strict=True):
        if layout.attention:
            scalable_classes.add(type(block.get_submodule(layout.attention)))
        else:
            classes_in_other_blocks.update(type(module) for module in block.modules())

    if scalable_classes.isdisjoint(classes_in_other_blocks):
        return layouts
    return [replace(layout, attention=None) for layout in layouts]


def _has_every_layer(skeleton: Any, arch: Architecture) -> bool:
    """Return whether the skeleton has a module for each of the architecture's linear layers."""
    modules = dict(skeleton.named_modules())
    for index, linear in arch.linears():
        module = linear.module.partition(".*")[0]  # One module holds all the experts.
        if f"{arch.family.blocks}.{index}.{module}" not in modules:
            return False
    return True


def _check_quantizable_share(arch: Architecture, skeleton: Any) -> None:
    """Refuse a model if under half of its blocks' weights, embeddings aside, can be quantized."""
    total = 0
    for module in skeleton.get_submodule(arch.family.blocks).modules():
        if not isinstance(module, nn.Embedding):
            total += sum(parameter.numel() for parameter in module.parameters(recurse=False))

    quantizable = sum(prod(linear.shape) for _, linear in arch.linears())
    if 2 * quantizable < total:
        raise UserError(
            f"only {quantizable / total:.0%} of its blocks' weights are in plain linear layers "
            "that see every token, or in transformers' common interface for experts"
        )


@contextmanager
def _refusing_on_error(config_json: dict[str, Any]) -> Iterator[None]:
    """Turn any failure but a lack of memory into a refusal of the model, with the reason."""
    try:
        yield
    except OutOfMemory:
        raise
    except Exception as error:  # Each architecture fails in its own way.
        check_memory(error)
        reason = error if isinstance(error, UserError) else f"tracing fails ({first_line(error)})"
        raise UserError(
            f"distquant can't run this `{config_json['model_type']}` block by block: {reason}."
        ) from error
