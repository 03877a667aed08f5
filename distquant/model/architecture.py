"""A model's sizes and each block's layout, from its family's table and its skeleton."""

from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from distquant.errors import UserError
from distquant.model.experts import STACKED, expert_layers, holds_experts
from distquant.model.families import QKV, Family, family_of
from distquant.model.layout import BlockLayout, Linear

_NO_LIMIT = 1 << 30  # of positions, where ALiBi takes the place of a table


@dataclass(frozen=True, kw_only=True)
class Architecture:
    model_type: str
    family: Family
    layouts: tuple[BlockLayout, ...]
    hidden_size: int
    intermediate_size: int  # in the first block; of one expert, where it has experts
    embedding_size: int  # which differs from the hidden size in OPT-350M
    heads: int
    kv_heads: int
    head_dim: int
    vocab_size: int
    max_positions: int
    logit_cap: float | None = None

    @property
    def blocks(self) -> int:
        return len(self.layouts)

    @property
    def experts(self) -> int:
        """In the blocks that have any."""
        return max(layout.experts for layout in self.layouts)

    def block(self, index: int) -> BlockLayout:
        return self.layouts[index]

    def linears(self) -> list[tuple[int, Linear]]:
        """Every linear layer of every block, with that block's index."""
        return [(i, each) for i in range(self.blocks) for each in self.block(i).linears.values()]

    def stored_name(self, index: int, module: str) -> str:
        """A module of a block, as checkpoints name it."""
        return self.family.stored_name(f"{self.family.blocks}.{index}.{module}")


def describe(skeleton: Any) -> Architecture:
    """Sizes come from the built modules: each family's config spells them its own way."""
    config, family = skeleton.config, family_of(skeleton.config)
    blocks, heads = _module(skeleton, family.blocks), config.num_attention_heads
    hidden_size, attention_size = _shape(blocks[0], family.module_of("o"), family)
    qkv_size = sum(_shape(blocks[0], name, family)[0] for name in set(map(family.module_of, QKV)))
    head_dim = attention_size // heads
    kv_heads = (qkv_size - attention_size) // (2 * head_dim)
    layouts = [_layout(block, family, heads, kv_heads) for block in blocks]
    feed_forward = [each for each in layouts[0].linears.values() if each.kind == "feed_forward"]
    return Architecture(
        model_type=config.model_type,
        family=family,
        layouts=tuple(layouts[layouts.index(layout)] for layout in layouts),  # alike ones are one
        hidden_size=hidden_size,
        intermediate_size=feed_forward[-1].shape[-1] if feed_forward else 0,
        embedding_size=_module(skeleton, family.outer["head"]).in_features,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        vocab_size=config.vocab_size,
        max_positions=getattr(config, "max_position_embeddings", _NO_LIMIT),
        logit_cap=getattr(config, "final_logit_softcapping", None),
    )


def _layout(block: nn.Module, family: Family, heads: int, kv_heads: int) -> BlockLayout:
    experts = family.experts if holds_experts(block, family) else None
    # A fused attention module's rows are shared out by heads, and any other's equally.
    shares = dict(zip(QKV, (heads, kv_heads, kv_heads), strict=True))
    linears: dict[str, Linear] = {}
    for module, roles in family.linears.items():
        in_attention = module.startswith(f"{family.attention}.")
        if experts and not in_attention:
            continue
        rows, columns = _shape(block, module, family)
        for role in roles:
            shape = rows * shares.get(role, 1) // sum(shares.get(r, 1) for r in roles), columns
            group = next((group for group in family.fused_groups if role in group), (role,))
            kind: Any = "attention" if in_attention else "feed_forward"
            linears[role] = Linear(role, module, shape, kind, group)
    sites, norms = family.sites, family.norms
    if experts:
        stacked, inner_sites = expert_layers(block, experts)
        sites = (*(site for site in sites if linears.keys() >= {*site.consumers}), *inner_sites)
        linears, norms = linears | stacked, norms | {"router": experts.router}
    layout = BlockLayout(linears, sites, norms, transposed=family.transposed)
    named = {*layout.modules, *norms.values()}
    others = [n for n, m in block.named_modules() if isinstance(m, nn.Linear) and n not in named]
    known = {f"{module}.{kind}" for module in named for kind in ("weight", "bias")}
    known |= {f"{experts.module}.{name}" for name in STACKED} if experts else set()
    return replace(
        layout,
        ignore=(*([experts.router] if experts else []), *others),
        unnamed=tuple(name for name in block.state_dict() if name not in known),
        interleaved=kv_heads if family.fused_by_kv_head else 1,
    )


def _shape(block: nn.Module, name: str, family: Family) -> tuple[int, ...]:
    weight = _module(block, name).weight
    return tuple((weight.t() if family.transposed else weight).shape)


def _module(parent: nn.Module, name: str) -> Any:
    try:
        return parent.get_submodule(name)
    except AttributeError:
        raise UserError(
            f"The model has no module `{name}`. Give `register_family` this model's own names."
        ) from None
