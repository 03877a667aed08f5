"""A model's sizes, and the translation between its own tensors and our [out, in] ones by role."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from distquant.model.families import Family, family_of

Tensors = dict[str, Tensor]

_NO_LIMIT = 1 << 30  # of positions, where ALiBi takes the place of a table


@dataclass(frozen=True, kw_only=True)
class Architecture:
    model_type: str
    family: Family
    blocks: int
    width: int
    ffn_width: int  # of one expert, where there are experts
    table_width: int  # of the embedding and the head
    heads: int
    kv_heads: int
    head_size: int
    vocab: int
    max_positions: int
    logit_cap: float | None = None

    def input_width(self, role: str) -> int:
        widths = {"o": self.heads * self.head_size, "down": self.ffn_width}
        return widths.get(role.rpartition("_")[2], self.width)

    def fuse(self, parts: list[Tensor]) -> Tensor:
        """Join a fused module's rows of weights, biases or scales, in the family's order."""
        if len(parts) == 1:
            return parts[0]
        groups = self.kv_heads if self.family.fused_by_kv_head else 1
        return torch.cat([part.unflatten(0, (groups, -1)) for part in parts], 1).flatten(0, 1)

    def unfuse(self, fused: Tensor, roles: tuple[str, ...]) -> list[Tensor]:
        if len(roles) == 1:
            return [fused]
        if "q" not in roles:
            return list(fused.chunk(len(roles)))
        groups = self.kv_heads if self.family.fused_by_kv_head else 1
        heads = {"q": self.heads, "k": self.kv_heads, "v": self.kv_heads}
        rows = [heads[role] * self.head_size // groups for role in roles]
        return [part.flatten(0, 1) for part in fused.unflatten(0, (groups, -1)).split(rows, 1)]

    def by_role(self, state: Tensors) -> Tensors:
        """A block's own tensors, renamed to `q.weight`, `attn_norm.bias` and so on."""
        tensors: Tensors = {}
        for module, roles, kind in self._parameters():
            if (tensor := state.get(f"{module}.{kind}")) is not None:
                parts = self.unfuse(self._turned(tensor), roles)
                tensors |= {f"{r}.{kind}": part for r, part in zip(roles, parts, strict=True)}
        return tensors

    def by_module(self, tensors: Tensors) -> Tensors:
        """The inverse of `by_role`."""
        return {
            f"{module}.{kind}": self._turned(self.fuse([tensors[f"{r}.{kind}"] for r in roles]))
            for module, roles, kind in self._parameters()
            if f"{roles[0]}.{kind}" in tensors
        }

    def _parameters(self) -> Iterator[tuple[str, tuple[str, ...], str]]:
        norms = {module: (role,) for role, module in self.family.norms.items()}
        for module, roles in (self.family.linears | norms).items():
            for kind in ("weight", "bias"):
                yield module, roles, kind

    def _turned(self, tensor: Tensor) -> Tensor:
        return tensor.t() if self.family.transposed else tensor


def describe(skeleton: Any) -> Architecture:
    """Sizes come from the built modules: each family's config spells them its own way."""
    config = skeleton.config
    family = family_of(config)
    blocks = skeleton.get_submodule(family.blocks)

    def shape(module: str) -> torch.Size:
        weight = blocks[0].get_submodule(module).weight
        return (weight.t() if family.transposed else weight).shape

    heads = config.num_attention_heads
    width, attention_width = shape(family.module_of("o"))
    qkv_width = sum(shape(module)[0] for module in {family.module_of(role) for role in "qkv"})
    head_size = attention_width // heads
    return Architecture(
        model_type=config.model_type,
        family=family,
        blocks=len(blocks),
        width=width,
        ffn_width=shape(family.module_of("expert0_down" if family.experts else "down"))[1],
        table_width=skeleton.get_submodule(family.outer["head"]).in_features,
        heads=heads,
        kv_heads=(qkv_width - attention_width) // (2 * head_size),
        head_size=head_size,
        vocab=config.vocab_size,
        max_positions=getattr(config, "max_position_embeddings", _NO_LIMIT),
        logit_cap=getattr(config, "final_logit_softcapping", None),
    )
