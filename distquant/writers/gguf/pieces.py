"""The tensors of a GGUF file, each as a piece of one of the model's tensors.

Writing cuts the pieces from the model, and reading puts them together again. Both work alike on
floats and on packed bytes, since a piece moves only whole rows, and whole heads within a row.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cache

import torch
from gguf import MODEL_ARCH, MODEL_TENSOR, TENSOR_NAMES, TensorNameMap
from torch import Tensor

from distquant.model.experts import DOWN, GATE, UP
from distquant.model.layout import Linear
from distquant.model.source import Source

_EXPERT_TENSORS = {
    GATE: MODEL_TENSOR.FFN_GATE_EXP,
    UP: MODEL_TENSOR.FFN_UP_EXP,
    DOWN: MODEL_TENSOR.FFN_DOWN_EXP,
}


@dataclass(frozen=True, eq=False)
class Piece:
    """One tensor of a GGUF file, and how it is made from a tensor of the model."""

    name: str | None  # This is its name in the file, or None if llama.cpp has no such tensor.
    block: int | None  # It is None outside the blocks.
    # This is the model's tensor: its name within a block, or outside the blocks its key.
    origin: str
    origin_shape: tuple[int, ...]  # For a stack, this is the shape of one expert's matrix.
    linears: tuple[Linear, ...] = ()  # These are the layers whose weights that tensor holds.

    rows: Tensor | None = None  # The piece has these rows, in this order.
    head_order: Tensor | None = None  # A row consists of equal heads, which go in this order.
    heads: int = 0  # The rows are stored as one matrix for each of so many heads.
    transposed: bool = False  # Each of those matrices is transposed.
    offset: float = 0.0  # This is added to each value.
    is_log_decay: bool = False  # Each value is stored as its negated exponential.

    @property
    def kind(self) -> str:
        """The name without its block and its suffix, such as `attn_q`."""
        return str(self.name).removeprefix(f"blk.{self.block}.").partition(".")[0]

    @property
    def experts(self) -> int:
        """The number of experts whose matrices it stacks. It is 0 for any other tensor."""
        return self.linears[0].experts if self.linears else 0

    @property
    def shape(self) -> tuple[int, ...]:
        """Its shape in the file, with the slowest axis first."""
        matrix = self.cut(torch.empty(self.origin_shape, device="meta")).shape
        return (self.experts, *matrix) if self.experts else tuple(matrix)

    @property
    def unbroken_columns(self) -> int:
        """How many neighbouring columns of the origin are neighbours in the file too."""
        if self.transposed:
            return 1
        heads = 1 if self.head_order is None else len(self.head_order)
        return self.origin_shape[-1] // heads

    def cut(self, origin: Tensor) -> Tensor:
        """Return this piece of its origin, or of one expert's matrix."""
        tensor = origin.squeeze(1) if origin.dim() == 3 else origin  # A convolution has this axis.
        if self.rows is not None:
            tensor = tensor[self.rows.to(tensor.device)]
        if self.head_order is not None:
            tensor = with_heads_in_order(tensor, self.head_order)
        if self.heads:
            tensor = tensor.unflatten(0, (self.heads, -1))
        if self.transposed:
            tensor = tensor.mT
        if self.offset:
            tensor = tensor.float() + self.offset
        return -tensor.float().exp() if self.is_log_decay else tensor

    def restored(self, stored: Tensor) -> Tensor:
        """Undo `cut`, except for its choice of rows."""
        tensor = (-stored).log() if self.is_log_decay else stored
        if self.offset:
            tensor = tensor - self.offset
        if self.transposed:
            tensor = tensor.mT
        if self.heads:
            tensor = tensor.flatten(0, 1)
        if self.head_order is not None:
            tensor = with_heads_in_order(tensor, self.head_order.argsort())
        return tensor.unsqueeze(1) if len(self.origin_shape) == 3 else tensor

    def renamed(self, tensor: MODEL_TENSOR, suffix: str = ".weight") -> "Piece":
        """Return this piece under the name of another of llama.cpp's tensors."""
        return replace(self, name=TENSOR_NAMES[tensor].format(bid=self.block) + suffix)


# A transform takes the piece that is all of a tensor, and returns the pieces to store instead.
Transform = Callable[[Piece, Source], list[Piece]]
# The keys are globs for a piece's `origin`. Each transform that matches applies, in order.
Transforms = Mapping[str, Transform]


def with_heads_in_order(tensor: Tensor, order: Tensor) -> Tensor:
    """Cut each row into as many equal heads as `order` has, and return them in that order."""
    heads = tensor.unflatten(-1, (len(order), -1))
    return heads[..., order.to(tensor.device), :].flatten(-2)


def join(pieces: list[Piece], stored: list[Tensor]) -> Tensor:
    """Put one tensor of the model together from all its pieces, as the file holds them."""
    parts = [piece.restored(tensor) for piece, tensor in zip(pieces, stored, strict=True)]
    rows = [piece.rows for piece in pieces if piece.rows is not None]
    if not rows:
        return parts[0]
    return torch.cat(parts)[torch.cat(rows).argsort().to(parts[0].device)]


def cut_into_pieces(
    source: Source, block: int | None, arch: MODEL_ARCH, transforms: Transforms
) -> list[Piece]:
    """Describe the GGUF tensors of one block, or those outside the blocks, after `transforms`.

    No weight is read.
    """
    pieces = _outer_pieces(source, arch) if block is None else _block_pieces(source, block, arch)
    for pattern, transform in transforms.items():
        transformed = []
        for piece in pieces:
            matches = fnmatchcase(piece.origin, pattern)
            transformed += transform(piece, source) if matches else [piece]
        pieces = transformed
    return pieces


def _outer_pieces(source: Source, arch: MODEL_ARCH) -> list[Piece]:
    known = {"embedding.weight": "token_embd.weight", "head.weight": "output.weight"}
    pieces = []
    for key, name in source.arch.outer.items():
        in_file = known.get(key) or _name_in_file(name, source, arch)
        pieces.append(Piece(in_file, None, key, source.checkpoint[name].shape))
    return pieces


def _block_pieces(source: Source, block: int, arch: MODEL_ARCH) -> list[Piece]:
    layout = source.arch.block(block)
    full_names = source.block_names(block)
    pieces = []
    for module, linears in layout.modules.items():
        origin = f"{module}.weight"
        shape = (sum(linear.shape[-2] for linear in linears), linears[0].shape[-1])
        full_name = f"{source.arch.family.blocks}.{block}.{origin}"
        piece = Piece(_name_in_file(full_name, source, arch), block, origin, shape, tuple(linears))
        is_stack = linears[0].role in _EXPERT_TENSORS
        pieces.append(piece.renamed(_EXPERT_TENSORS[linears[0].role]) if is_stack else piece)

    matrices = {f"{module}.weight" for module, _, _ in layout.stored_modules()}
    for origin, full_name in full_names.items():
        if origin not in matrices:
            name = _name_in_file(full_name, source, arch)
            pieces.append(Piece(name, block, origin, source.checkpoint[full_name].shape))
    return pieces


def _name_in_file(name: str, source: Source, arch: MODEL_ARCH) -> str | None:
    """Return llama.cpp's name for a tensor, by either spelling that its checkpoints have."""
    names = _name_map(arch, source.arch.blocks)
    for spelling in (name, source.stored_name(name)):
        found = names.get_name(spelling.replace("language_model.", ""), (".weight", ".bias"))
        if found:
            return found
    return None


@cache
def _name_map(arch: MODEL_ARCH, blocks: int) -> TensorNameMap:
    return TensorNameMap(arch, blocks)
