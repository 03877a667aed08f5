"""Finding one block's layout, by running its thin copy.

Linear layers that are given the same tensor form a site. Each layer and norm takes its role from
its module's name, and each site its name from its first layer.
"""

import re
from dataclasses import replace
from typing import Literal

from distquant.errors import UserError
from distquant.model import experts
from distquant.model.families import Site
from distquant.model.layout import BlockLayout, Linear
from distquant.model.tracing.folds import Fold, ProducerRows, can_fold_inside_experts, find_fold
from distquant.model.tracing.probe import Probe, ThinBlock, have_same_values
from distquant.model.tracing.thin import is_transposed_linear, weight_shape

# A layer counts as attention if it lies in a module whose class name says that it mixes tokens.
_MIXES_TOKENS = re.compile("Att|Mixer|Mamba|Delta|Conv|Recurrent")


def find_layout(block: ThinBlock) -> BlockLayout:
    """Find a block's linear layers, the sites that they form, and each site's fold."""
    probe = Probe(block)
    modules_by_site = _modules_by_shared_input(probe)
    folds = [find_fold(probe, modules) for modules in modules_by_site]
    producers = {fold.producer.module: fold.producer for fold in folds if fold.producer}

    layers_by_module: dict[str, list[Linear]] = {}
    for modules in modules_by_site:
        layers_by_module.update(_layers_of_site(probe, modules, producers))
    linears = {}
    for layers in layers_by_module.values():
        linears.update({layer.role: layer for layer in layers})

    sites = []
    norms = {}
    for modules, fold in zip(modules_by_site, folds, strict=True):
        sites.append(_make_site(modules, fold, layers_by_module))
        for module in (fold.norm, *fold.readers):
            if module:
                norms[_role_for(module)] = module
    if probe.form:
        producer = experts.UP if can_fold_inside_experts(probe) else None
        sites.append(Site(experts.INNER_SITE, (experts.DOWN,), producer=producer, per_expert=True))

    transposed = _stores_weights_transposed(probe, list(layers_by_module))
    layout = BlockLayout(
        linears, tuple(sites), norms, probe.attention, probe.form, transposed=transposed
    )
    return layout.with_leftovers(block.skeleton)


def _modules_by_shared_input(probe: Probe) -> list[list[str]]:
    """Return the names of the modules to quantize, with a list for each distinct input."""
    modules_by_site: list[list[str]] = []
    for name in probe.baseline.inputs:
        token_input = probe.token_input(name)
        holds_experts = name == probe.experts_module
        if holds_experts and token_input is None:
            raise UserError("its experts aren't given each token once")
        if token_input is None or not (holds_experts or probe.is_quantizable(name)):
            continue

        for modules in modules_by_site:
            if have_same_values(probe.token_input(modules[0]), token_input):
                modules.append(name)
                break
        else:
            modules_by_site.append([name])
    return modules_by_site


def _layers_of_site(
    probe: Probe, modules: list[str], producers: dict[str, ProducerRows]
) -> dict[str, list[Linear]]:
    """Return the layers in each of the modules that share one input, with their fused groups.

    A server may fuse the dense layers that have one parent module. So those form a fused group,
    which shares any scale for a whole matrix.
    """
    layers: dict[str, list[Linear]] = {}
    siblings_by_parent: dict[str, list[str]] = {}
    for name in modules:
        if probe.form and name == probe.experts_module:
            layers[name] = list(experts.expert_layers(probe.block.skeleton, probe.form).values())
        else:
            layers[name] = _dense_layers(probe, name, producers.get(name))
            siblings_by_parent.setdefault(name.rpartition(".")[0], []).append(name)

    for siblings in siblings_by_parent.values():
        fused_group = tuple(layer.role for name in siblings for layer in layers[name])
        for name in siblings:
            layers[name] = [replace(layer, fused_group=fused_group) for layer in layers[name]]
    return layers


def _dense_layers(probe: Probe, name: str, producer: ProducerRows | None) -> list[Linear]:
    """Return a linear module as one layer, or as two if only some of its rows are a producer."""
    rows, columns = weight_shape(probe.modules[name])
    whole = Linear(_role_for(name), name, (rows, columns), _layer_kind(probe, name), ())
    if producer is None or producer.rows == rows:
        return [whole]

    part = replace(whole, interleaved=producer.chunks)
    other_rows = replace(part, role=f"{whole.role}:0", shape=(rows - producer.rows, columns))
    producer_rows = replace(part, role=f"{whole.role}:1", shape=(producer.rows, columns))
    return [other_rows, producer_rows]


def _layer_kind(probe: Probe, name: str) -> Literal["attention", "feed_forward"]:
    """Tell attention from feed-forward, by the classes of the modules that hold a layer."""
    parent = name.rpartition(".")[0]
    while parent:
        if _MIXES_TOKENS.search(type(probe.modules[parent]).__name__):
            return "attention"
        parent = parent.rpartition(".")[0]
    return "feed_forward"


def _make_site(modules: list[str], fold: Fold, layers_by_module: dict[str, list[Linear]]) -> Site:
    """Return the site of the modules that share one input, with roles for the fold's modules."""
    consumers = []
    for name in modules:
        # The experts' `down` has a site of its own, inside the experts.
        consumers += [layer.role for layer in layers_by_module[name] if layer.role != experts.DOWN]
    return Site(
        name=_role_for(modules[0]),
        consumers=tuple(consumers),
        norm=_role_for(fold.norm) if fold.norm else None,
        producer=layers_by_module[fold.producer.module][-1].role if fold.producer else None,
        readers=tuple(_role_for(reader) for reader in fold.readers),
        norm_offset=fold.norm_offset,
        sharing=fold.sharing,
    )


def _stores_weights_transposed(probe: Probe, modules: list[str]) -> bool:
    """Return whether these modules keep their weights as [in, out]. Refuse a mix of both ways."""
    orientations = {is_transposed_linear(probe.modules[name]) for name in modules}
    if len(orientations) > 1:
        raise UserError("only some of a block's linear layers store their weights transposed")
    return True in orientations


def _role_for(module: str) -> str:
    """Make a role of a module's name. It has no dot, which in our files ends the role."""
    return module.replace(".", "/")
