"""A model's sizes and each block's layout, and how a family's table gives them.

`tracing/` finds the same for a model that has no table.
"""

from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

from torch import nn

from distquant.errors import UserError
from distquant.model import experts
from distquant.model.families import QKV, Family, Site
from distquant.model.layout import BlockLayout, ExpertsForm, Linear
from distquant.model.states import Flow

NO_LIMIT = 1 << 30  # of positions, where ALiBi or a recurrence takes the place of a table


@dataclass(frozen=True, kw_only=True)
class Architecture:
    model_type: str
    family: Family
    layouts: tuple[BlockLayout, ...]
    flows: tuple[Flow, ...]
    outside: tuple[str, ...]  # the language model's tensors before and after the blocks
    tables: tuple[str, ...]  # those of them that are embeddings
    hidden_size: int
    embedding_size: int  # the head's input, which differs from the hidden size in OPT-350M
    state_size: int  # the most values that pass between two blocks, for each token
    vocab_size: int
    max_positions: int
    kv_heads: int
    hands_on_a_tree: bool = False  # and not just [sequences, positions, width] hidden states
    towers: tuple[str, ...] = ()  # the modules that text never reaches, such as a vision tower
    found_for: str | None = None  # a digest of the config, if this was found by tracing
    # Only a table gives these, for the targets that define a model's arithmetic themselves.
    intermediate_size: int = 0  # in the first block; of one expert, where it has experts
    heads: int = 0
    head_dim: int = 0
    logit_cap: float | None = None

    @property
    def blocks(self) -> int:
        return len(self.flows)

    @property
    def experts(self) -> int:
        """In the blocks that have any."""
        return max(layout.experts for layout in self.layouts)

    @property
    def found(self) -> bool:
        return self.found_for is not None

    @cached_property
    def outer(self) -> dict[str, str]:
        """Our key for each tensor `outside`, such as `final_norm.bias` -> its name in the model."""
        roles = {module: role for role, module in self.family.outer.items()}
        parts = {name: name.rpartition(".") for name in self.outside}
        return {f"{roles[m]}.{kind}" if m in roles else n: n for n, (m, _, kind) in parts.items()}

    def block(self, index: int) -> BlockLayout:
        return self.layouts[index]

    def linears(self) -> list[tuple[int, Linear]]:
        """Every linear layer of every block, with that block's index."""
        return [(i, each) for i in range(self.blocks) for each in self.block(i).linears.values()]

    def stored_name(self, index: int, module: str) -> str:
        """A module of a block, as checkpoints name it; in a found layout, as transformers does."""
        return self.family.stored_name(f"{self.family.blocks}.{index}.{module}")

    def to_json(self) -> dict[str, Any] | None:
        """A found layout, for a run to keep: its files go by these roles and sites."""
        if not self.found:
            return None
        kinds = list({id(layout): layout for layout in self.layouts}.values())
        return _sequences_as(
            list,
            asdict(replace(self, layouts=tuple(kinds)))
            | {"family": {"outer": self.family.outer, "blocks": self.family.blocks}}
            | {"order": [kinds.index(layout) for layout in self.layouts]},
        )

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Architecture":
        fields = _sequences_as(tuple, stored)
        kinds = [
            BlockLayout(
                **each
                | {
                    "linears": {role: Linear(**own) for role, own in each["linears"].items()},
                    "sites": tuple(Site(**site) for site in each["sites"]),
                    "form": each["form"] and ExpertsForm(**each["form"]),
                }
            )
            for each in fields["layouts"]
        ]
        fields["layouts"] = tuple(kinds[kind] for kind in fields.pop("order"))
        fields["flows"] = tuple(Flow(**flow) for flow in fields["flows"])
        return cls(**fields | {"family": Family(**fields["family"], added=True)})


def _sequences_as(kind: type, value: Any) -> Any:
    """JSON has lists where these records have tuples, and the two never compare equal."""
    if isinstance(value, dict):
        return {key: _sequences_as(kind, each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return kind(_sequences_as(kind, each) for each in value)
    return value


def describe(skeleton: Any, family: Family) -> Architecture:
    """Sizes come from the built modules: each family's config spells them its own way."""
    config = skeleton.config
    blocks, heads = _module(skeleton, family.blocks), config.num_attention_heads
    hidden_size, attention_size = _shape(blocks[0], family.module_of("o"), family)
    qkv_size = sum(_shape(blocks[0], name, family)[0] for name in set(map(family.module_of, QKV)))
    head_dim = attention_size // heads
    kv_heads = (qkv_size - attention_size) // (2 * head_dim)
    apart = experts.names_apart(skeleton) if family.router else None
    layouts = [_layout(block, family, (heads, kv_heads, head_dim), apart) for block in blocks]
    feed_forward = [each for each in layouts[0].linears.values() if each.kind == "feed_forward"]
    return Architecture(
        model_type=config.model_type,
        family=family,
        layouts=tuple(layouts[layouts.index(layout)] for layout in layouts),  # alike ones are one
        flows=(Flow((True, False) if family.returns_pair else None),) * len(blocks),
        outside=tuple(n for n in skeleton.state_dict() if not n.startswith(f"{family.blocks}.")),
        tables=tables_outside(skeleton, family.blocks),
        hidden_size=hidden_size,
        state_size=hidden_size,
        intermediate_size=feed_forward[-1].shape[-1] if feed_forward else 0,
        embedding_size=_module(skeleton, family.outer["head"]).in_features,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        vocab_size=config.vocab_size,
        max_positions=getattr(config, "max_position_embeddings", NO_LIMIT),
        logit_cap=getattr(config, "final_logit_softcapping", None),
    )


def tables_outside(skeleton: Any, blocks: str) -> tuple[str, ...]:
    tables = (name for name, m in skeleton.named_modules() if isinstance(m, nn.Embedding))
    return tuple(f"{name}.weight" for name in tables if not name.startswith(f"{blocks}."))


def _layout(
    block: nn.Module,
    family: Family,
    sizes: tuple[int, int, int],
    apart: dict[str, list[str]] | None,
) -> BlockLayout:
    form = None if apart is None else next(iter(experts.forms_in(block, apart)), None)
    heads, kv_heads, head_dim = sizes
    # A fused attention module's rows are shared out by heads, and any other's equally.
    shares = dict(zip(QKV, (heads, kv_heads, kv_heads), strict=True))
    linears: dict[str, Linear] = {}
    for module, roles in family.linears.items():
        in_attention = module.startswith(f"{family.attention}.")
        if form and not in_attention:
            continue
        rows, columns = _shape(block, module, family)
        for role in roles:
            shape = rows * shares.get(role, 1) // sum(shares.get(r, 1) for r in roles), columns
            group = next((group for group in family.fused_groups if role in group), (role,))
            kind: Any = "attention" if in_attention else "feed_forward"
            turns = kv_heads if family.fused_by_kv_head else 1
            linears[role] = Linear(role, module, shape, kind, group, turns)
    sites, norms = family.sites, family.norms
    if form and family.router:
        sites = (
            *(site for site in sites if linears.keys() >= {*site.consumers}),
            Site("mlp_in", (experts.GATE, experts.UP), norm="mlp_norm", readers=("router",)),
            Site(experts.INNER_SITE, (experts.DOWN,), producer=experts.UP, per_expert=True),
        )
        linears |= experts.expert_layers(block, form)
        norms = norms | {"router": family.router}

    def completed(site: Site) -> Site:
        attended = site.producer and linears[site.producer].kind == "attention"
        sharing = (kv_heads, heads // kv_heads, head_dim) if attended else None
        return replace(site, sharing=sharing, norm_offset=family.norm_offset)

    layout = BlockLayout(linears, tuple(map(completed, sites)), norms, family.attention, form)
    return replace(layout, transposed=family.transposed).with_the_rest(block)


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
