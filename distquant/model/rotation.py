"""An orthogonal rotation, folded into a checkpoint's tensors so that the model computes the same.

Rotating spreads a few huge channels over all of them. Once an RMSNorm's weight has moved into the
layers that it feeds, it only divides by a length, which a rotation keeps. So one rotation goes
into all that writes to the residual stream and all that reads it, and another into each V/O head.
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
from distquant.model.deferred import at_once
from distquant.model.families import FAMILIES, QWEN3, Family
from distquant.model.formats.checkpoint import ALL_ROWS, Stored

_WRITERS = ("o", "down")


def check_rotatable(skeleton: Any, arch: Architecture) -> None:
    family = arch.family
    plain = not (arch.block(0).unnamed or arch.hands_on_a_tree)
    if _is_llama_like(family) and plain and _is_rms_norm(skeleton, arch):
        return
    able = [name for name, f in FAMILIES.items() if isinstance(f, Family) and _is_llama_like(f)]
    raise UserError(
        f"--rotate needs Llama's layers and its plain RMSNorm, as in {', '.join(able)}, and "
        f"`{arch.model_type}` differs. Leave it out: smoothing, "
        "--rounding gptq and --keep-float work on every family."
    )


def read_rotated(
    find: Callable[[str], Stored], arch: Architecture, name: str, rows: slice, dtype: torch.dtype
) -> Tensor:
    """Rows of one tensor of the rotated model. They are rounded once, to `dtype`, on the device
    that they are read to."""
    module, _, kind = name.rpartition(".")
    role, norm = _role_and_norm(arch.family, module)
    stored = find(name)
    if role == "norm":
        return torch.ones(stored.shape, dtype=dtype)[rows]
    if kind == "bias" and role == "v":
        heads = stored.read(ALL_ROWS).view(-1, arch.head_dim)
        return rotate(heads.t()).t().flatten().to(dtype)[rows]
    if role is None or (kind == "bias" and role not in _WRITERS):
        return stored.read(rows).to(dtype)
    mixes_rows = role in (*_WRITERS, "v")
    tensor = stored.read(ALL_ROWS if mixes_rows else rows)
    output = tensor.new_empty(tensor.shape, dtype=dtype)
    # View the input and the output with the residual stream's channels on the first axis.
    before, after = (t.view(len(t), -1) if role in _WRITERS else t.t() for t in (tensor, output))
    gain = find(f"{norm}.weight").read(ALL_ROWS).float()[:, None] if norm else None
    head_dim = arch.head_dim if role in ("v", "o") and kind == "weight" else 1
    step = math.ceil(max(at_once(tensor.device) // arch.hidden_size, 32) / head_dim) * head_dim
    for piece, place in zip(before.split(step, 1), after.split(step, 1), strict=True):
        piece = rotate(piece if gain is None else piece.float() * gain)
        if head_dim > 1:
            heads = piece.unflatten(1, (-1, head_dim)).permute(2, 1, 0)
            piece = rotate(heads).permute(2, 1, 0).flatten(1)
        place.copy_(piece)
    return output[rows] if mixes_rows else output


def rotate(tensor: Tensor) -> Tensor:
    """A fixed orthogonal map of the first axis, in float32: random signs, then Hadamard's.

    Any other size than a power of two gets that twice, on its first and on its last channels.
    There is no matrix product, whose order of sums would depend on the machine and the shape.
    """
    size = len(tensor)
    span = 1 << (size.bit_length() - 1)
    result = tensor.new_empty(tensor.shape, dtype=torch.float32).copy_(tensor)
    for start in sorted({0, size - span}):
        _hadamard(result[start : start + span].view(span, -1), _signs(span, start, tensor.device))
    return result


def _hadamard(values: Tensor, signs: Tensor) -> None:
    """In place, on contiguous [a power of two, n]."""
    current, spare = values.mul_(signs), torch.empty_like(values)
    for level in range(len(values).bit_length() - 1):
        pairs, sums = (t.view(1 << level, 2, -1) for t in (current, spare))
        torch.add(pairs[:, 0], pairs[:, 1], out=sums[:, 0])
        torch.sub(pairs[:, 0], pairs[:, 1], out=sums[:, 1])
        current, spare = spare, current
    values.copy_(current)


@cache
def _signs(size: int, seed: int, device: torch.device) -> Tensor:
    """Scaled so that the transform keeps lengths. RandomState's stream never changes."""
    signs = np.random.RandomState(seed).randint(2, size=(size, 1), dtype=np.int64) * 2 - 1
    return torch.tensor(signs / math.sqrt(size), dtype=torch.float32).to(device)


def _role_and_norm(family: Family, module: str) -> tuple[str | None, str | None]:
    """A module's role (`norm` for any on the residual stream), and the norm that feeds it."""
    if module == family.outer["head"]:
        return "head", family.outer["final_norm"]
    if module == family.outer["embedding"]:
        return "embedding", None
    if module == family.outer["final_norm"]:
        return "norm", None
    index, _, inner = module.removeprefix(f"{family.blocks}.").partition(".")
    for site in family.sites:
        norm = family.norms[site.norm] if site.norm else None
        if inner == norm:
            return "norm", None
        for role in site.consumers:
            if inner == family.module_of(role):
                return role, norm and f"{family.blocks}.{index}.{norm}"
    return None, None


def _is_llama_like(family: Family) -> bool:
    """Nothing is fused or turned, and nothing else touches the residual stream."""
    return (
        family.outer.keys() == QWEN3.outer.keys()
        and family.sites == QWEN3.sites
        and family.norms.keys() <= QWEN3.norms.keys()
        and len(family.linears) == len(QWEN3.linears)
        and not (family.transposed or family.norm_offset or family.router)
    )


def _is_rms_norm(skeleton: Any, arch: Architecture) -> bool:
    """Judge the norm by running it: some subtract the mean, and some add one to the weight."""
    norm = skeleton.get_submodule(arch.family.outer["final_norm"])
    if [name for name, _ in norm.named_parameters()] != ["weight"]:
        return False
    weight = torch.linspace(1, 2, arch.hidden_size)
    inputs = 100 * weight[None]
    expected = inputs * weight / inputs.square().mean().sqrt()
    return torch.allclose(functional_call(norm, {"weight": weight}, inputs), expected, 1e-3)
