"""Finding the layout of an architecture that has no table, from its config alone."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache, partial
from math import prod
from typing import Any

import torch
from torch import nn

from distquant.errors import UserError, first_line
from distquant.model.architecture import Architecture, describe
from distquant.model.experts import forms_in, names_apart
from distquant.model.families import FAMILIES, Corrections, Family, family_of
from distquant.model.layout import BlockLayout
from distquant.model.skeleton import (
    OutOfMemory,
    build_skeleton,
    check_memory,
    kept_in_float32,
    settings_digest,
    settings_text,
)
from distquant.model.tracing.layers import Subject, find_layout
from distquant.model.tracing.proof import SHAPE, Proof


def architecture_of(
    config_json: dict[str, Any], skeleton: Any, stored: dict[str, Any] | None = None
) -> Architecture:
    """Return a model's architecture. `stored` is a traced one that a run has kept, as JSON."""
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


def find_architecture(config_json: dict[str, Any], corrections: Corrections) -> Architecture:
    return _found(settings_text(config_json), corrections)


def proven(config_json: dict[str, Any], table: Architecture) -> Architecture:
    """For a table that a user wrote."""
    with _refusing(config_json):
        proof = Proof(config_json)
        list(proof.steps())
    fields = ("flows", "outside", "towers", "state_size", "hands_on_a_tree")
    return replace(table, **{name: getattr(proof.arch, name) for name in fields})


@lru_cache(maxsize=8)
def _found(settings: str, corrections: Corrections) -> Architecture:
    config_json = json.loads(settings)
    with _refusing(config_json):
        proof, skeleton = Proof(config_json), build_skeleton(config_json, torch.bfloat16)
        layouts = _layouts(proof, skeleton, corrections)
        arch = replace(proof.arch, found_for=settings_digest(config_json))
        layouts = _without_partial_caches(layouts, skeleton.get_submodule(arch.family.blocks))
        arch = replace(arch, layouts=tuple(layouts[layouts.index(each)] for each in layouts))
        _check_share(arch, skeleton)
    return arch


def _layouts(proof: Proof, skeleton: Any, corrections: Corrections) -> list[BlockLayout]:
    apart, float32, layouts = names_apart(skeleton), kept_in_float32(skeleton), []
    kinds: dict[str, BlockLayout] = {}
    for index, block, states in proof.steps():
        if (kind := _kind(block, bool(proof.arch.flows[index].gives))) not in kinds:
            prefix = f"{proof.arch.family.blocks}.{index}"
            own = skeleton.get_submodule(prefix)
            subject = Subject(
                thin=block,
                skeleton=own,
                forms=forms_in(own, apart),
                run=partial(proof.stepper.run, block, index, states, torch.float32),
                tokens=SHAPE,
                heads=proof.heads,
                corrections=corrections,
                float32={name.removeprefix(f"{prefix}.") for name in float32},
            )
            kinds[kind] = find_layout(subject)
        layouts.append(kinds[kind])
    return layouts


def _kind(block: nn.Module, hands_on: bool) -> str:
    """Blocks of one kind have the same modules, shapes and settings, and so the same layout."""
    parts: list[object] = [hands_on, [(n, t.shape) for n, t in block.state_dict().items()]]
    for name, module in block.named_modules():
        # Whole numbers are left out, since each block has its own index.
        own = vars(module).items()
        parts += [name, type(module), [p for p in own if isinstance(p[1], bool | float | str)]]
    return repr(parts)


def _check_share(arch: Architecture, skeleton: Any) -> None:
    modules = skeleton.get_submodule(arch.family.blocks).modules()
    own = (m.parameters(recurse=False) for m in modules if not isinstance(m, nn.Embedding))
    total = sum(parameter.numel() for each in own for parameter in each)
    if 2 * (taken := sum(prod(linear.shape) for _, linear in arch.linears())) < total:
        raise UserError(
            f"only {taken / total:.0%} of its blocks' weights are in plain linear layers that see "
            "every token, or in transformers' common interface for experts"
        )


def _without_partial_caches(layouts: list[BlockLayout], blocks: Any) -> list[BlockLayout]:
    """Cache scales are for all of a model's attention, or for none."""
    pairs = list(zip(blocks, layouts, strict=True))
    kinds = {type(block.get_submodule(own.attention)) for block, own in pairs if own.attention}
    others = (module for block, own in pairs if not own.attention for module in block.modules())
    if kinds.isdisjoint(map(type, others)):
        return layouts
    return [replace(layout, attention=None) for layout in layouts]


@contextmanager
def _refusing(config_json: dict[str, Any]) -> Iterator[None]:
    try:
        with torch.no_grad():
            yield
    except OutOfMemory:
        raise
    except Exception as error:  # each architecture fails in its own way
        check_memory(error)
        reason = error if isinstance(error, UserError) else f"tracing fails ({first_line(error)})"
        raise UserError(
            f"distquant can't run this `{config_json['model_type']}` block by block: {reason}."
        ) from error
