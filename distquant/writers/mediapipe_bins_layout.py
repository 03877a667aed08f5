"""Where each of Falcon-RW's tensors goes in MediaPipe's weight files, and how it is stored."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from distquant.quant.plan import WeightFormat
from distquant.quant.unit import Weight
from distquant.result import CHUNK_VALUES, Result

SCALE = "_quantized_scale"
ZERO_POINT = "_quantized_zp"
_ROOT = "params.lm"
_LINEARS = {
    "q": "self_attention.q",
    "k": "self_attention.k",
    "v": "self_attention.v",
    "o": "self_attention.post",
    "up": "ff_layer.ffn_layer1",
    "down": "ff_layer.ffn_layer2",
}
_MLP_NORM = {"cpu": "ff_layer.pre_layer_norm", "gpu": "post_layer_norm"}
_CPU_UNTRANSPOSED = ("o", "embedding")  # [out, in] for the CPU; all others are [in, out]
_CPU_INT4_OFFSET = 8  # the CPU's 4-bit codes are unsigned, the GPU's two's complement


@dataclass(frozen=True)
class Bin:
    """One file, and its line in layer_info.txt."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    make: Callable[[Result], Tensor]


@dataclass(frozen=True)
class Matrix:
    name: str
    role: str
    block: int | None
    shape: tuple[int, int]  # [out, in]
    fmt: WeightFormat
    backend: str

    @property
    def transposed(self) -> bool:
        return not (self.backend == "cpu" and self.role in _CPU_UNTRANSPOSED)

    @property
    def packed(self) -> bool:
        return self.fmt.number == "int4"

    @property
    def offset(self) -> int:
        return _CPU_INT4_OFFSET if self.packed and self.backend == "cpu" else 0

    @property
    def stored_shape(self) -> tuple[int, int]:
        return self.shape[::-1] if self.transposed else self.shape

    def bins(self) -> Iterator[Bin]:
        rows, columns = self.shape
        listed = (rows * columns // 2, 1) if self.packed else self.stored_shape
        yield Bin(self.name, "int8", listed, self._codes)
        yield Bin(self.name + SCALE, "float32", (rows,), self._scales)
        if self.fmt.asymmetric:
            yield Bin(self.name + ZERO_POINT, "float32", (rows,), self._scaled_zero_points)
        elif self.offset:
            yield Bin(self.name + ZERO_POINT, "int32", (), self._offset)

    def decode(self, read: Callable[[str], Tensor]) -> Iterator[Tensor]:
        """The real [out, in] values, in chunks of rows, from the files that `read` gives."""
        codes, scales = read(self.name), read(self.name + SCALE)
        if self.packed:
            codes = unpack_nibbles(codes, signed=not self.offset)
        if self.offset:
            codes -= int(read(self.name + ZERO_POINT))
        codes = codes.view(self.stored_shape)
        codes = codes.t() if self.transposed else codes
        shifts = read(self.name + ZERO_POINT) if self.fmt.asymmetric else torch.zeros_like(scales)
        step = max(1, CHUNK_VALUES // self.shape[1])
        for rows, scale, shift in zip(
            *(t.split(step) for t in (codes, scales, shifts)), strict=True
        ):
            yield (rows.contiguous() * scale[:, None]).sub_(shift[:, None])

    def _chunks(self, result: Result) -> Iterator[Weight]:
        if self.block is not None:
            return iter([result.block(self.block).weights[self.role]])
        return result.table("head" if self.role == "head" else "embedding")

    def _codes(self, result: Result) -> Tensor:
        chunks = [c.values.t() if self.transposed else c.values for c in self._chunks(result)]
        chunks = [chunk.contiguous() for chunk in chunks]
        codes = chunks[0] if len(chunks) == 1 else torch.cat(chunks, int(self.transposed))
        return pack_nibbles(codes + self.offset) if self.packed else codes

    def _scales(self, result: Result) -> Tensor:
        return torch.cat([c.scale for c in self._chunks(result) if c.scale is not None])

    def _scaled_zero_points(self, result: Result) -> Tensor:
        pairs = ((chunk.zero_point, chunk.scale) for chunk in self._chunks(result))
        return torch.cat([z * s for z, s in pairs if z is not None and s is not None])

    def _offset(self, _: Result) -> Tensor:
        return torch.tensor(self.offset, dtype=torch.int32)


def pack_nibbles(codes: Tensor) -> Tensor:
    """Two 4-bit codes to a byte, the first in the low half."""
    pairs = codes.view(-1, 2)
    return (pairs[:, 0] & 0x0F) | (pairs[:, 1] << 4)


def unpack_nibbles(packed: Tensor, signed: bool) -> Tensor:
    codes = torch.stack([packed << 4, packed], -1).flatten()
    codes >>= 4  # which extends the sign
    return codes if signed else codes.bitwise_and_(0x0F)


def bins_of(shapes: Result, backend: str) -> list[Bin]:
    bins: list[Bin] = []
    for block in (None, *range(shapes.arch.blocks)):
        for matrix in matrices(shapes, backend, block):
            bins += matrix.bins()
        for role, name in vectors(backend, block).items():
            size = shapes.arch.ffn_width if role == "up.bias" else shapes.arch.width
            bins.append(Bin(name, "float32", (size,), partial(_vector, role, block)))
    return bins


def matrices(shapes: Result, backend: str, block: int | None) -> Iterator[Matrix]:
    """A block's, or for None the embedding and the head."""
    arch, plan = shapes.arch, shapes.plan
    if block is None:
        names = {"embedding": "token_embedding.w", "head": "softmax.logits_ffn.w"}
        formats = {"embedding": plan.embedding, "head": plan.head.weight}
    else:
        names = {role: f"{module}.linear.w" for role, module in _LINEARS.items()}
        formats = {role: plan.layer(block, role).weight for role in _LINEARS}
    outputs = {"embedding": arch.vocab, "head": arch.vocab, "up": arch.ffn_width}
    for role, fmt in formats.items():
        assert fmt is not None
        shape = outputs.get(role, arch.width), arch.ffn_width if role == "down" else arch.width
        yield Matrix(f"{_prefix(block)}.{names[role]}", role, block, shape, fmt, backend)


def vectors(backend: str, block: int | None) -> dict[str, str]:
    """Norms and biases: our name -> the file's."""
    if block is None:
        norms, names = {"final_norm": "final_ln"}, {}
    else:
        norms = {"attn_norm": "pre_layer_norm", "mlp_norm": _MLP_NORM[backend]}
        names = {f"{role}.bias": f"{module}.bias.b" for role, module in _LINEARS.items()}
    for role, module in norms.items():
        names |= {f"{role}.weight": f"{module}.scale", f"{role}.bias": f"{module}.bias"}
    return {role: f"{_prefix(block)}.{name}" for role, name in names.items()}


def _prefix(block: int | None) -> str:
    return _ROOT if block is None else f"{_ROOT}.transformer.x_layers_{block}"


def _vector(name: str, index: int | None, result: Result) -> Tensor:
    if index is None:
        tensor = result.outer(name)
    else:
        block = result.block(index)
        tensor = (
            block.norms[name] if name in block.norms else block.weights[name.split(".")[0]].bias
        )
    assert tensor is not None
    return tensor.float()
