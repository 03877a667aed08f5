"""Where each tensor goes in MediaPipe's weight files, and how it is stored."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from distquant.model.architecture import Architecture
from distquant.model.formats.packing import pack_int4, unpack_int4
from distquant.quant.formats import WeightFormat
from distquant.quant.weight import Weight
from distquant.store.result import Result
from distquant.writers.common import row_slices

SCALE = "_quantized_scale"
ZERO_POINT = "_quantized_zp"
_ROOT = "params.lm"
_LINEARS = {
    "q": "self_attention.q",
    "k": "self_attention.k",
    "v": "self_attention.v",
    "o": "self_attention.post",
    "gate": "ff_layer.ffn_layer1_gate",
    "up": "ff_layer.ffn_layer1",
    "down": "ff_layer.ffn_layer2",
}
_NORMS = {
    "attn_norm": "pre_layer_norm",
    "attn_out_norm": "post_layer_norm",
    "mlp_norm": "ff_layer.pre_layer_norm",
    "mlp_out_norm": "ff_layer.post_layer_norm",
}
_HEAD = "softmax.logits_ffn.w"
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
    transposed: bool  # stored [in, out]

    @property
    def packed(self) -> bool:
        return self.fmt.codes.bits == 4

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
        if self.offset:
            codes = (unpack_int4(codes) & 0x0F) - int(read(self.name + ZERO_POINT))
        elif self.packed:
            codes = unpack_int4(codes)
        codes = codes.view(self.stored_shape)
        codes = codes.t() if self.transposed else codes
        shifts = read(self.name + ZERO_POINT) if self.fmt.asymmetric else torch.zeros_like(scales)
        for rows in row_slices(self.shape):
            yield (codes[rows].contiguous() * scales[rows, None]).sub_(shifts[rows, None])

    def _chunks(self, result: Result) -> Iterator[Weight]:
        if self.block is not None:
            return iter([result.block(self.block).weights[self.role]])
        return result.table(self.role)

    def _codes(self, result: Result) -> Tensor:
        chunks = [c.values.t() if self.transposed else c.values for c in self._chunks(result)]
        chunks = [chunk.contiguous() for chunk in chunks]
        codes = chunks[0] if len(chunks) == 1 else torch.cat(chunks, int(self.transposed))
        return pack_int4(codes.flatten() + self.offset) if self.packed else codes

    def _scales(self, result: Result) -> Tensor:
        return torch.cat([c.scale for c in self._chunks(result) if c.scale is not None])

    def _scaled_zero_points(self, result: Result) -> Tensor:
        pairs = ((chunk.zero_point, chunk.scale) for chunk in self._chunks(result))
        return torch.cat([z * s for z, s in pairs if z is not None and s is not None])

    def _offset(self, _: Result) -> Tensor:
        return torch.tensor(self.offset, dtype=torch.int32)


def bins_of(shapes: Result, backend: str) -> list[Bin]:
    bins: list[Bin] = []
    for block in (None, *range(shapes.arch.blocks)):
        # A head that is the embedding too has one file.
        for matrix in {m.name: m for m in matrices(shapes, backend, block)}.values():
            bins += matrix.bins()
        for role, name in vectors(shapes.arch, backend, block).items():
            size = shapes.arch.intermediate_size if role == "up.bias" else shapes.arch.hidden_size
            bins.append(Bin(name, "float32", (size,), partial(_vector, role, block)))
    return bins


def matrices(shapes: Result, backend: str, block: int | None) -> Iterator[Matrix]:
    """A block's, or for None the embedding and the head."""
    arch, plan, falcon = shapes.arch, shapes.plan, shapes.arch.model_type == "falcon"
    if block is None:
        names = {"embedding": "token_embedding.w" if falcon else _HEAD, "head": _HEAD}
        formats = {"embedding": plan.embedding, "head": plan.head.weight}
    else:
        names = {
            role: _LINEARS[role] + (".linear.w" if falcon else ".w")
            for role in arch.block(block).linears
        }
        formats = {role: shapes.format(block, role).weight for role in names}
    untransposed = {"cpu": ("o", "embedding"), "gpu": ()}[backend] if falcon else ("o",)
    for role, fmt in formats.items():
        assert fmt is not None
        name, table = f"{_prefix(block)}.{names[role]}", (arch.vocab_size, arch.hidden_size)
        rows, columns = table if block is None else arch.block(block).linears[role].shape
        yield Matrix(name, role, block, (rows, columns), fmt, backend, role not in untransposed)


def vectors(arch: Architecture, backend: str, block: int | None) -> dict[str, str]:
    """Norms, and Falcon's biases: our name -> the file's."""
    falcon = arch.model_type == "falcon"
    norms = {"final_norm": "final_ln"}
    if block is not None:
        norms = {role: _NORMS[role] for role in arch.family.norms}
        if falcon and backend == "gpu":
            norms["mlp_norm"] = "post_layer_norm"
    names = {f"{role}.weight": f"{module}.scale" for role, module in norms.items()}
    if falcon:
        names |= {f"{role}.bias": f"{module}.bias" for role, module in norms.items()}
    if falcon and block is not None:
        names |= {f"{role}.bias": f"{_LINEARS[role]}.bias.b" for role in arch.block(block).linears}
    return {role: f"{_prefix(block)}.{name}" for role, name in names.items()}


def _prefix(block: int | None) -> str:
    return _ROOT if block is None else f"{_ROOT}.transformer.x_layers_{block}"


def _vector(name: str, index: int | None, result: Result) -> Tensor:
    if index is None:
        tensor = result.outer(name)
    else:
        block = result.block(index)
        biases = {f"{role}.bias": weight.bias for role, weight in block.weights.items()}
        tensor = (block.others | biases)[name]
    assert tensor is not None
    return tensor.float()
