"""Recognizing how a quantized checkpoint stores one weight: its packing, and its scales' tiles."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import ceil, prod

import torch
from torch import Tensor

from distquant.errors import UserError
from distquant.model.formats.checkpoint import ALL_ROWS, Checkpoint, Stored
from distquant.model.formats.codes import E8M0_TYPES
from distquant.model.formats.labels.records import Labels, Tile
from distquant.model.formats.packing import unpack_fp4, unpack_words

FP8_TYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
_MX_TILE = (1, 32)
_NVFP4_TILE = (1, 16)
_MODELOPT_FP8_TILE = (128, 128)
# A row of under 32 codes may fit its words in several widths, so the usual ones come first.
_PACKED_BITS = (4, 8, 2, 3, 5, 6, 7)


@dataclass(frozen=True)
class CodeLayout:
    """How a tensor of codes stands for a float weight."""

    weight_name: str  # the float weight's name
    shape: tuple[int, ...]  # of the unpacked codes: [out, in], or [experts, out, in]
    number: str  # the codes' type, such as `fp4`
    unpack: Callable[[Tensor], Tensor]
    scale_names: tuple[str, ...]  # the names that different tools give to its scale
    transposed: bool = False  # the model has each matrix as [in, out]


def find_code_layout(name: str, checkpoint: Checkpoint, labels: Labels) -> CodeLayout | None:
    """Return the layout of the tensor `name`, or None if it holds no codes that can be decoded."""
    dtype = checkpoint[name].dtype
    shape = checkpoint[name].shape
    module = name.rpartition(".")[0]
    unpacked_name = name.removesuffix("_packed")
    scale_names = (f"{unpacked_name}_scale", f"{name}_scale_inv", f"{module}.scale")

    if dtype in FP8_TYPES and len(shape) in (2, 3):
        number = "fp8" if dtype == torch.float8_e4m3fn else "e5m2"
        return CodeLayout(name, shape, number, Tensor.float, scale_names)

    # FP4 has two codes in a byte. DeepSeek V4, whose labels say `fp8`, stores the bytes as signed.
    fp4_dtype = torch.int8 if labels.method == "fp8" else torch.uint8
    if dtype == fp4_dtype and len(shape) == 2:
        return CodeLayout(unpacked_name, (shape[0], 2 * shape[1]), "fp4", unpack_fp4, scale_names)

    if dtype == torch.int8 and name.endswith(".weight") and len(shape) == 2:
        return CodeLayout(name, shape, "int8", Tensor.float, scale_names)

    if labels.method == "mxfp4" and name.endswith("_proj_blocks") and len(shape) == 4:
        return _gpt_oss_layout(name, shape)

    if dtype == torch.int32 and name.endswith(".weight_packed") and len(shape) == 2:
        return _packed_words_layout(module, shape[1], checkpoint, scale_names)
    return None


def _gpt_oss_layout(name: str, shape: tuple[int, ...]) -> CodeLayout:
    """Return the layout of gpt-oss's experts, which are stored as [experts, out, groups, bytes]."""
    experts, rows, groups, group_bytes = shape
    weight_name = name.removesuffix("_blocks")
    unpacked_shape = (experts, rows, 2 * groups * group_bytes)
    scale_names = (f"{weight_name}_scales",)
    return CodeLayout(weight_name, unpacked_shape, "fp4", unpack_fp4, scale_names, transposed=True)


def _packed_words_layout(
    module: str, words_in_a_row: int, checkpoint: Checkpoint, scale_names: tuple[str, ...]
) -> CodeLayout | None:
    """Return the layout of compressed-tensors' integer codes, packed in int32 words.

    A row's last word may be padded, so the layout is unknown without the tensor `weight_shape`.
    """
    stated_shape = checkpoint.get(f"{module}.weight_shape")
    if stated_shape is None:
        return None
    rows, columns = stated_shape.read(ALL_ROWS).tolist()
    fitting = [bits for bits in _PACKED_BITS if words_in_a_row == ceil(columns * bits / 32)]
    if not fitting:
        return None
    bits = fitting[0]
    unpack = partial(unpack_words, bits=bits, columns=columns)
    return CodeLayout(f"{module}.weight", (rows, columns), f"int{bits}", unpack, scale_names)


def find_tile(layout: CodeLayout, scale: Stored, labels: Labels) -> Tile:
    """Return the rows and columns of a weight that share one scale, judging by `scale`'s shape."""
    *experts, rows, columns = layout.shape
    grid_shape = scale.shape[len(experts) :]
    grid = (prod(grid_shape[:1]), prod(grid_shape[1:]))  # A scalar or a vector counts as 2-D.

    for height, width in _candidate_tiles(layout, scale, labels):
        if grid == (ceil(rows / height), ceil(columns / width)):
            return height, width
    raise UserError(
        f"The scales of {layout.weight_name} have shape {list(scale.shape)}, which fits no layout "
        "that its config.json names. Start from the float model that it was made from."
    )


def _candidate_tiles(layout: CodeLayout, scale: Stored, labels: Labels) -> list[Tile]:
    """List the tiles that a weight's scales may have, in order of preference."""
    has_exponents = scale.dtype in E8M0_TYPES
    if layout.number == "fp4":
        return [_MX_TILE if has_exponents else _NVFP4_TILE]

    tiles = list(labels.block_tiles)
    if labels.is_modelopt and layout.number == "fp8":  # ModelOpt may state no size.
        tiles.append(_MX_TILE if has_exponents else _MODELOPT_FP8_TILE)
    tiles += [(1, size) for size in labels.group_sizes]

    # These come last, so that a matrix no larger than one stated tile counts as tiled.
    rows, columns = layout.shape[-2:]
    return [*tiles, (rows, columns), (1, columns)]
