"""A model as AMD's flow divides it: INT8 linear layers by module path, and a float remainder."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from distquant.base.tensorfile import NamedTensors
from distquant.model.architecture import Architecture
from distquant.model.layout import Linear, fuse
from distquant.model.vision import language_config
from distquant.quant.plan import FLOAT_PLAN
from distquant.quant.weight import Weight
from distquant.store.result import Result
from distquant.writers.hf.config import model_config


@dataclass(frozen=True)
class Layer:
    path: str  # from the model's root
    block: int | None  # None: the head
    linears: list[Linear]  # those of the block that are fused in it

    def read(self, result: Result) -> Weight:
        """The module's [out, in] codes, its one scale and its float32 bias."""
        join: Callable[[list[torch.Tensor]], torch.Tensor]
        if self.block is None:
            parts, join = list(result.table("head")), torch.cat
        else:
            weights = result.block(self.block).weights
            parts, join = (
                [weights[each.role] for each in self.linears],
                lambda own: fuse(self.linears, *own),
            )
        biases = [part.bias for part in parts if part.bias is not None]
        codes = join([part.values for part in parts]).contiguous()
        return Weight(codes, parts[0].scale, join(biases).float() if biases else None)


def layers_of(arch: Architecture) -> list[Layer]:
    return [layer for block in (*range(arch.blocks), None) for layer in layers_in(arch, block)]


def layers_in(arch: Architecture, block: int | None) -> list[Layer]:
    if block is None:
        return [Layer(arch.family.outer["head"], None, [])]
    modules = arch.block(block).modules.items()
    return [Layer(f"{arch.family.blocks}.{block}.{name}", block, each) for name, each in modules]


def float_config(result: Result) -> dict[str, Any]:
    """The language model's config before its layers are swapped. An INT8 head is not tied."""
    language = replace(result.source, config_json=language_config(result.source.config_json))
    config = model_config(Result(language, FLOAT_PLAN))
    return config | {"tie_word_embeddings": False}


def float_tensors(result: Result) -> NamedTensors:
    """The embeddings and the norms, smoothed, under the model's own names."""
    arch = result.arch
    for role, module in arch.family.outer.items():
        if role != "head":
            yield from result.outer_module(role, module)
    for index in range(arch.blocks):
        for name, tensor in arch.block(index).by_module(result.block(index).others).items():
            yield f"{arch.family.blocks}.{index}.{name}", tensor
