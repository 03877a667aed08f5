"""A model as AMD's flow divides it: INT8 linear layers by module path, and a float remainder."""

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
    """One linear module of the model, which becomes one npz file."""

    path: str  # This is the module's name from the model's root.
    block: int | None  # The head has None.
    linears: list[Linear]  # These layers of the block are fused in the module.

    def read(self, result: Result) -> Weight:
        """Return the module's [out, in] codes, its one scale and any bias in float32."""
        if self.block is None:
            parts = list(result.table("head"))
        else:
            weights = result.block(self.block).weights
            parts = [weights[linear.role] for linear in self.linears]

        codes = self._join([part.values for part in parts]).contiguous()
        biases = [part.bias for part in parts if part.bias is not None]
        bias = self._join(biases).float() if biases else None
        return Weight(codes, parts[0].scale, bias)

    def _join(self, parts: list[torch.Tensor]) -> torch.Tensor:
        """Join the head's chunks of rows, or fuse a block's layers as the model's module does."""
        if self.block is None:
            return torch.cat(parts)
        return fuse(self.linears, *parts)


def all_layers(arch: Architecture) -> list[Layer]:
    """Return the linear modules of every block in order, and then the head."""
    layers = []
    for block in (*range(arch.blocks), None):
        layers += block_layers(arch, block)
    return layers


def block_layers(arch: Architecture, block: int | None) -> list[Layer]:
    """Return the linear modules of one block, or for None just the head."""
    if block is None:
        return [Layer(arch.family.outer["head"], block=None, linears=[])]
    return [
        Layer(f"{arch.family.blocks}.{block}.{module}", block, linears)
        for module, linears in arch.block(block).modules.items()
    ]


def float_config(result: Result) -> dict[str, Any]:
    """Return the float language model's `config.json`, with the head untied, since it is INT8."""
    language_model = replace(result.source, config_json=language_config(result.source.config_json))
    config = model_config(Result(language_model, FLOAT_PLAN))
    return {**config, "tie_word_embeddings": False}


def float_tensors(result: Result) -> NamedTensors:
    """Yield the embeddings and the norms, after any smoothing, under the model's own names."""
    arch = result.arch
    for role, module in arch.family.outer.items():
        if role != "head":
            yield from result.outer_module(role, module)
    for index in range(arch.blocks):
        norms = arch.block(index).by_module(result.block(index).others)
        for name, tensor in norms.items():
            yield f"{arch.family.blocks}.{index}.{name}", tensor
