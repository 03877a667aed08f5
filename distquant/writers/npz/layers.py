"""A model as AMD's flow divides it: INT8 linear layers by module path, and a float remainder."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from distquant.base.tensorfile import NamedTensors
from distquant.model.architecture import Architecture
from distquant.model.vision import language_config
from distquant.quant.block import Weight
from distquant.quant.plan import recipe_plan
from distquant.store.result import Result
from distquant.writers.hf.labels import model_config


@dataclass(frozen=True)
class Layer:
    path: str  # from the model's root
    block: int | None  # None: the head
    roles: tuple[str, ...]

    def read(self, result: Result) -> Weight:
        """The module's [out, in] codes, its one scale and its float32 bias."""
        join: Callable[[list[torch.Tensor]], torch.Tensor]
        if self.block is None:
            parts, join = list(result.table("head")), torch.cat
        else:
            weights = result.block(self.block).weights
            parts, join = [weights[role] for role in self.roles], result.arch.fuse
        biases = [part.bias for part in parts if part.bias is not None]
        codes = join([part.values for part in parts]).contiguous()
        return Weight(codes, parts[0].scale, join(biases).float() if biases else None)


def layers_of(arch: Architecture) -> list[Layer]:
    layers = [
        Layer(f"{arch.family.blocks}.{block}.{module}", block, roles)
        for block in range(arch.blocks)
        for module, roles in arch.family.linears.items()
    ]
    return [*layers, Layer(arch.family.outer["head"], None, ("head",))]


def float_config(result: Result) -> dict[str, Any]:
    """The language model's config before its layers are swapped. An INT8 head is not tied."""
    language = replace(result.source, config_json=language_config(result.source.config_json))
    config = model_config(Result(language, recipe_plan("float")))
    return config | {"tie_word_embeddings": False}


def float_tensors(result: Result) -> NamedTensors:
    """The embeddings and the norms, smoothed, under the model's own names."""
    arch = result.arch
    for role, module in arch.family.outer.items():
        if role == "embedding":
            yield from ((f"{module}.weight", chunk.values) for chunk in result.table("embedding"))
        elif role != "head":
            for kind in ("weight", "bias"):
                if (tensor := result.outer(f"{role}.{kind}")) is not None:
                    yield f"{module}.{kind}", tensor
    for index in range(arch.blocks):
        for name, tensor in arch.by_module(result.block(index).norms).items():
            yield f"{arch.family.blocks}.{index}.{name}", tensor
