"""Renaming a traced layout's layers and sites by the roles in a family's table.

Tracing names each after its module, such as `self_attn/q_proj`. With a table they become `q` and
`attn_in`, which is what the targets ask for and what stored runs hold. Which layers share an input,
and where its smoothing scales fold, is still what tracing found.
"""

from dataclasses import replace
from typing import Any, NamedTuple

from torch import nn

from distquant.errors import UserError
from distquant.model import experts
from distquant.model.architecture import Architecture
from distquant.model.families import QKV, Family, Site
from distquant.model.layout import BlockLayout, Linear

# Servers run each of these groups as one matrix product.
_FUSED_GROUPS = (QKV, ("gate", "up"))
# A site is named for the role of its first consumer.
_SITE_NAMES = {
    "q": "attn_in",
    "o": "attn_out",
    "gate": "mlp_in",
    "up": "mlp_in",
    "down": "mlp_out",
    experts.GATE: "mlp_in",
    experts.UP: "mlp_in",
    experts.DOWN: experts.INNER_SITE,
}


class _Heads(NamedTuple):
    """The numbers of query heads and of KV heads in a block's attention, and the size of each."""

    queries: int
    kv: int
    size: int


def with_roles(traced: Architecture, skeleton: Any, family: Family) -> Architecture:
    """Return a traced architecture with a table's roles, and with the sizes that those reveal."""
    family = replace(family, transposed=traced.family.transposed)
    config = skeleton.config
    blocks = _submodule(skeleton, family.blocks)
    head = _submodule(skeleton, family.outer["head"])
    heads = _measure_heads(blocks[0], family, config.num_attention_heads)

    # Blocks that share a traced layout share the renamed one too.
    renamed: dict[int, BlockLayout] = {}
    for block, layout in zip(blocks, traced.layouts, strict=True):
        if id(layout) not in renamed:
            renamed[id(layout)] = _rename_layout(layout, block, family, heads)
    layouts = tuple(renamed[id(layout)] for layout in traced.layouts)

    feed_forward = [layer for layer in layouts[0].linears.values() if layer.kind == "feed_forward"]
    return replace(
        traced,
        family=family,
        layouts=layouts,
        found_for=None,
        embedding_size=head.in_features,
        intermediate_size=feed_forward[-1].shape[-1] if feed_forward else 0,
        heads=heads.queries,
        kv_heads=heads.kv,
        head_dim=heads.size,
        logit_cap=getattr(config, "final_logit_softcapping", None),
    )


def _measure_heads(block: nn.Module, family: Family, query_heads: int) -> _Heads:
    """Work out the heads from the layers' shapes, since each family's config has its own keys."""
    _, query_width = _weight_shape(block, family.module_with_role("o"), family)
    qkv_modules = {family.module_with_role(role) for role in QKV}
    qkv_width = sum(_weight_shape(block, module, family)[0] for module in qkv_modules)
    head_size = query_width // query_heads
    kv_heads = (qkv_width - query_width) // (2 * head_size)
    return _Heads(query_heads, kv_heads, head_size)


def _rename_layout(
    traced: BlockLayout, block: nn.Module, family: Family, heads: _Heads
) -> BlockLayout:
    """Return one block's layout under the table's roles. What the table omits stays in float."""
    form = traced.form if family.router else None
    norms = family.norms
    linears: dict[str, Linear] = {}
    for module in family.linears:
        # Experts take the place of the table's feed-forward layers.
        if form is None or _is_in_attention(module, family):
            for linear in _layers_in_module(module, traced, block, family, heads):
                linears[linear.role] = linear
    if form and family.router:
        linears.update(experts.expert_layers(block, form))
        norms = norms | {"router": family.router}

    layout = BlockLayout(linears, (), norms, family.attention, form, transposed=family.transposed)
    if family.sites:
        sites = _stated_sites(traced, layout, family)
    else:
        _check_every_layer_was_traced(traced, layout)
        sites = _renamed_sites(traced, layout)
    sites = [_with_head_sharing(site, layout, heads) for site in sites]
    return replace(layout, sites=tuple(sites)).with_leftovers(block)


def _layers_in_module(
    module: str, traced: BlockLayout, block: nn.Module, family: Family, heads: _Heads
) -> list[Linear]:
    """Return a layer for each role that the table gives one module, dividing the module's rows."""
    roles = family.linears[module]
    rows, columns = _weight_shape(block, module, family)
    # q, k and v divide the rows by their numbers of heads. Any other roles divide them equally.
    head_counts = {"q": heads.queries, "k": heads.kv, "v": heads.kv}
    shares = [head_counts.get(role, 1) for role in roles]
    # Tracing learns whether fused rows alternate by head when it looks for the rows of v.
    interleaved = traced.modules[module][0].interleaved if module in traced.modules else 1

    return [
        Linear(
            role=role,
            module=module,
            shape=(rows * share // sum(shares), columns),
            kind="attention" if _is_in_attention(module, family) else "feed_forward",
            fused_group=_fused_group(role),
            interleaved=interleaved,
        )
        for role, share in zip(roles, shares, strict=True)
    ]


def _fused_group(role: str) -> tuple[str, ...]:
    return next((group for group in _FUSED_GROUPS if role in group), (role,))


def _is_in_attention(module: str, family: Family) -> bool:
    return module.startswith(f"{family.attention}.")


def _check_every_layer_was_traced(traced: BlockLayout, layout: BlockLayout) -> None:
    """Refuse a table that names a layer for whose input tracing found no site."""
    for module in layout.modules:
        if module not in traced.modules:
            raise UserError(
                f"Tracing can't find the input of `{module}`, which is not a plain linear layer "
                "that sees each token once. In `register_family`, leave it out of `linears`, or "
                "state the `sites`."
            )


def _renamed_sites(traced: BlockLayout, layout: BlockLayout) -> list[Site]:
    """Return the traced sites that feed any layer of `layout`, in terms of its roles."""
    sites: list[Site] = []
    for traced_site in traced.sites:
        modules = {linear.module for linear in traced.consumers(traced_site)}
        consumers = [role for role, linear in layout.linears.items() if linear.module in modules]
        if not consumers:
            continue

        name = _SITE_NAMES.get(consumers[0])
        if name is None or any(site.name == name for site in sites):
            name = f"{consumers[0]}_in"
        site = Site(name, tuple(consumers), per_expert=traced_site.per_expert)
        sites.append(_with_traced_fold(site, layout, traced_site, traced))
    return sites


def _with_traced_fold(
    site: Site, layout: BlockLayout, traced_site: Site, traced: BlockLayout
) -> Site:
    """Give a renamed site the readers, and the norm or producer, of the traced site.

    A module with no role must stay as it is. So a fold that would change one is dropped.
    """
    role_by_module = {module: role for role, module in layout.norms.items()}
    reader_modules = [traced.norms[role] for role in traced_site.readers]
    readers = tuple(role_by_module[module] for module in reader_modules if module in role_by_module)
    site = replace(site, readers=readers)

    consumer_modules = {linear.module for linear in traced.consumers(traced_site)}
    if len(readers) < len(reader_modules) or not consumer_modules <= layout.modules.keys():
        return site

    if traced_site.norm:
        norm = role_by_module.get(traced.norms[traced_site.norm])
        return replace(site, norm=norm, norm_offset=traced_site.norm_offset)

    if traced_site.producer:
        traced_producer = traced.linears[traced_site.producer]
        # In a fused module, tracing's producer is the last rows, which are those of v or of up.
        layers = layout.modules.get(traced_producer.module)
        if layers and layers[-1].shape == traced_producer.shape:
            return replace(site, producer=layers[-1].role)
    return site


def _stated_sites(traced: BlockLayout, layout: BlockLayout, family: Family) -> list[Site]:
    """Return the sites that a user's table states. The sites of experts are still traced."""
    sites = [replace(site, norm_offset=family.norm_offset) for site in family.sites]
    if layout.form is None:
        return sites

    attention_sites = [site for site in sites if set(site.consumers) <= layout.linears.keys()]
    expert_sites = [
        site for site in _renamed_sites(traced, layout) if site.consumers[0] in experts.ROLES
    ]
    return attention_sites + expert_sites


def _with_head_sharing(site: Site, layout: BlockLayout, heads: _Heads) -> Site:
    """Set a site's `sharing` if its producer makes attention's values, and else clear it."""
    if site.producer and layout.linears[site.producer].kind == "attention":
        return replace(site, sharing=(heads.kv, heads.queries // heads.kv, heads.size))
    return replace(site, sharing=None)


def _weight_shape(block: nn.Module, module: str, family: Family) -> tuple[int, ...]:
    """Return a linear module's shape as [out, in], whichever way the model stores it."""
    weight = _submodule(block, module).weight
    return tuple(weight.t().shape if family.transposed else weight.shape)


def _submodule(parent: nn.Module, name: str) -> Any:
    """Return the module that a table names, or refuse the table."""
    try:
        return parent.get_submodule(name)
    except AttributeError:
        raise UserError(
            f"The model has no module `{name}`. Give `register_family` this model's own names."
        ) from None
