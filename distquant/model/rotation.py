"""An orthogonal rotation, folded into a checkpoint's tensors so that the model computes the same.

Rotating spreads a few huge channels over all of them. Once an RMSNorm's weight has moved into the
layers that it feeds, the norm only divides by a length, which a rotation keeps. So one rotation
goes into every layer that reads or writes the residual stream, and another into each V/O head.
These are the two offline rotations of QuaRot (Ashkboos et al., 2024, arXiv 2404.00456).
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.func import functional_call

from distquant.errors import UserError
from distquant.model.architecture import Architecture
from distquant.model.deferred import values_at_once
from distquant.model.families import FAMILIES, QWEN3, Family
from distquant.model.formats.checkpoint import ALL_ROWS, Stored

_RESIDUAL_WRITERS = ("o", "down")
_FEWEST_VECTORS = 32  # At least this many vectors are rotated at a time.
# Llama's data flow: the consumers of each site, with the norm or the producer that feeds them.
_LLAMA_SITES = [
    (("q", "k", "v"), "attn_norm", None),
    (("o",), None, "v"),
    (("gate", "up"), "mlp_norm", None),
    (("down",), None, "up"),
]


def check_rotatable(skeleton: Any, arch: Architecture) -> None:
    """Refuse to rotate a model unless it has Llama's layers, data flow and plain RMSNorm."""
    if _has_llama_roles(arch.family) and _has_llama_flow(arch) and _has_rms_norm(skeleton, arch):
        return
    rotatable = [
        model_type
        for model_type, family in FAMILIES.items()
        if isinstance(family, Family) and _has_llama_roles(family)
    ]
    raise UserError(
        f"--rotate needs Llama's layers and its plain RMSNorm, as in {', '.join(rotatable)}, and "
        f"`{arch.model_type}` differs. Leave it out: smoothing, "
        "--rounding gptq and --keep-float work on every family."
    )


def read_rotated(
    find: Callable[[str], Stored], arch: Architecture, name: str, rows: slice, dtype: torch.dtype
) -> Tensor:
    """Return some rows of one tensor of the rotated model, rounded once to `dtype`.

    `find` gives the original model's tensors by name. The work is done on the device that they are
    read to.
    """
    module, _, kind = name.rpartition(".")
    role, input_norm = _role_and_input_norm(arch, module)
    stored = find(name)
    if role == "norm":  # Its weight has moved into the layers that it feeds.
        return torch.ones(stored.shape, dtype=dtype)[rows]
    if kind == "bias" and role == "v":
        by_head = stored.read(ALL_ROWS).view(-1, arch.head_dim)
        return rotate(by_head.t()).t().flatten().to(dtype)[rows]
    if role is None or (kind == "bias" and role not in _RESIDUAL_WRITERS):
        return stored.read(rows).to(dtype)

    mixes_rows = role in _RESIDUAL_WRITERS or role == "v"
    original = stored.read(ALL_ROWS if mixes_rows else rows)
    rotated = original.new_empty(original.shape, dtype=dtype)
    gain = find(f"{input_norm}.weight").read(ALL_ROWS).float()[:, None] if input_norm else None
    head_dim = arch.head_dim if role in ("v", "o") and kind == "weight" else 1
    _rotate_into(_residual_first(rotated, role), _residual_first(original, role), gain, head_dim)
    return rotated[rows] if mixes_rows else rotated


def _residual_first(tensor: Tensor, role: str) -> Tensor:
    """View a layer's weight or bias as a matrix with a row for each residual channel."""
    return tensor.view(len(tensor), -1) if role in _RESIDUAL_WRITERS else tensor.t()


def _rotate_into(target: Tensor, source: Tensor, gain: Tensor | None, head_dim: int) -> None:
    """Rotate each column of `source`, [hidden size, n], into `target`, a chunk at a time.

    `gain` is a norm's weight, [hidden size, 1], to multiply by first. If `head_dim` is above 1, the
    columns form heads of that size, and each head is rotated too.
    """
    columns_at_once = max(values_at_once(source.device) // len(source), _FEWEST_VECTORS)
    step = math.ceil(columns_at_once / head_dim) * head_dim
    for chunk, target_chunk in zip(source.split(step, 1), target.split(step, 1), strict=True):
        chunk = rotate(chunk if gain is None else chunk.float() * gain)
        if head_dim > 1:
            head_channels_first = chunk.unflatten(1, (-1, head_dim)).permute(2, 1, 0)
            chunk = rotate(head_channels_first).permute(2, 1, 0).flatten(1)
        target_chunk.copy_(chunk)


def rotate(tensor: Tensor) -> Tensor:
    """Apply a fixed orthogonal map to a tensor's first axis, and return the result in float32.

    The map is random signs and then a Hadamard transform. That needs a power of two, so any other
    size gets it twice: on its first channels and on its last. No matrix product is used, since its
    order of sums would depend on the machine and the shape.
    """
    size = len(tensor)
    power_of_two = 1 << (size.bit_length() - 1)
    result = tensor.new_empty(tensor.shape, dtype=torch.float32).copy_(tensor)
    for start in sorted({0, size - power_of_two}):
        channels = result[start : start + power_of_two].view(power_of_two, -1)
        _hadamard_in_place(channels, _scaled_signs(power_of_two, start, tensor.device))
    return result


def _hadamard_in_place(values: Tensor, signs: Tensor) -> None:
    """Multiply contiguous [a power of two, n] values by `signs`, and transform each column."""
    current = values.mul_(signs)
    spare = torch.empty_like(values)
    for level in range(len(values).bit_length() - 1):
        pairs = current.view(1 << level, 2, -1)
        results = spare.view(1 << level, 2, -1)
        torch.add(pairs[:, 0], pairs[:, 1], out=results[:, 0])
        torch.sub(pairs[:, 0], pairs[:, 1], out=results[:, 1])
        current, spare = spare, current
    values.copy_(current)


@cache
def _scaled_signs(size: int, seed: int, device: torch.device) -> Tensor:
    """Return [size, 1] random signs, scaled so that the Hadamard transform keeps lengths."""
    random = np.random.RandomState(seed)  # numpy promises never to change this stream.
    signs = random.randint(2, size=(size, 1), dtype=np.int64) * 2 - 1
    return torch.tensor(signs / math.sqrt(size), dtype=torch.float32).to(device)


def _role_and_input_norm(arch: Architecture, module: str) -> tuple[str | None, str | None]:
    """Return a module's role, and the full name of the norm that feeds it, if any.

    The role is `norm` for every norm on the residual stream, and None for a module that rotation
    leaves as it is.
    """
    family = arch.family
    if module == family.outer["head"]:
        return "head", family.outer["final_norm"]
    if module == family.outer["embedding"]:
        return "embedding", None
    if module == family.outer["final_norm"]:
        return "norm", None

    index, _, name_in_block = module.removeprefix(f"{family.blocks}.").partition(".")
    for consumers, norm_role, _ in _LLAMA_SITES:
        norm = family.norms[norm_role] if norm_role else None
        if name_in_block == norm:
            return "norm", None
        for role in consumers:
            if name_in_block == family.module_with_role(role):
                return role, f"{family.blocks}.{index}.{norm}" if norm else None
    return None, None


def _has_llama_roles(family: Family) -> bool:
    """Return whether a table names only Llama's layers and norms, with nothing fused.

    Qwen3's norms of queries and keys may be there too, since they are not on the residual stream.
    """
    return (
        family.outer.keys() == QWEN3.outer.keys()
        and sorted(family.linears.values()) == sorted(QWEN3.linears.values())
        and family.norms.keys() <= QWEN3.norms.keys()
        and not (family.transposed or family.norm_offset or family.router)
    )


def _has_llama_flow(arch: Architecture) -> bool:
    """Return whether every block has Llama's sites, and nothing else that could touch them."""
    if arch.hands_on_a_tree:
        return False
    for layout in arch.layouts:
        sites = [(site.consumers, site.norm, site.producer) for site in layout.sites]
        has_norm_offset = any(site.norm_offset for site in layout.sites)
        if sites != _LLAMA_SITES or has_norm_offset or layout.unnamed:
            return False
    return True


def _has_rms_norm(skeleton: Any, arch: Architecture) -> bool:
    """Return whether the final norm is a plain RMSNorm, judging by its output.

    Some norms of that name subtract the mean, and some add one to the weight.
    """
    norm = skeleton.get_submodule(arch.family.outer["final_norm"])
    if [name for name, _ in norm.named_parameters()] != ["weight"]:
        return False
    weight = torch.linspace(1, 2, arch.hidden_size)
    inputs = 100 * weight[None]
    expected = inputs * weight / inputs.square().mean().sqrt()
    actual = functional_call(norm, {"weight": weight}, inputs)
    return torch.allclose(actual, expected, rtol=1e-3)
