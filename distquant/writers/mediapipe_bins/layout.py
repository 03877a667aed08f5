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
# The CPU's 4-bit codes are made unsigned by adding this. The GPU's are in two's complement.
_CPU_INT4_OFFSET = 8


@dataclass(frozen=True)
class Bin:
    """One weight file: what `layer_info.txt` says of it, and the function that gives its tensor."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    make_tensor: Callable[[Result], Tensor]


@dataclass(frozen=True, kw_only=True)
class Matrix:
    """One quantized matrix, which is stored as files of codes, of scales and of any zero points."""

    name: str  # This is the file of codes. The other files add a suffix to its name.
    role: str
    block: int | None  # The embedding and the head have None.
    shape: tuple[int, int]  # This is [out, in].
    weight_format: WeightFormat
    backend: str
    transposed: bool  # The codes are stored as [in, out].

    @property
    def packed(self) -> bool:
        """Whether each byte holds two 4-bit codes."""
        return self.weight_format.codes.bits == 4

    @property
    def code_offset(self) -> int:
        """The number that is added to each code before it is stored."""
        return _CPU_INT4_OFFSET if self.packed and self.backend == "cpu" else 0

    @property
    def stored_shape(self) -> tuple[int, int]:
        """The shape of the codes in the file, before any packing."""
        rows, columns = self.shape
        return (columns, rows) if self.transposed else (rows, columns)

    def bins(self) -> Iterator[Bin]:
        """Yield the files that hold this matrix."""
        rows, columns = self.shape
        listed_shape = (rows * columns // 2, 1) if self.packed else self.stored_shape
        yield Bin(self.name, "int8", listed_shape, self._stored_codes)
        yield Bin(self.name + SCALE, "float32", (rows,), self._scales)
        if self.weight_format.asymmetric:
            yield Bin(self.name + ZERO_POINT, "float32", (rows,), self._scaled_zero_points)
        elif self.code_offset:
            yield Bin(self.name + ZERO_POINT, "int32", (), self._code_offset_tensor)

    def dequantize(self, read_file: Callable[[str], Tensor]) -> Iterator[Tensor]:
        """Yield the real [out, in] values in chunks of rows, from the files that were written."""
        codes = read_file(self.name)
        if self.packed:
            codes = unpack_int4(codes)
        if self.code_offset:
            # `unpack_int4` reads signed codes, and the mask makes them unsigned again.
            codes = (codes & 0x0F) - int(read_file(self.name + ZERO_POINT))
        codes = codes.view(self.stored_shape)
        if self.transposed:
            codes = codes.t()

        scales = read_file(self.name + SCALE)
        if self.weight_format.asymmetric:
            shifts = read_file(self.name + ZERO_POINT)
        else:
            shifts = torch.zeros_like(scales)
        for rows in row_slices(self.shape):
            yield (codes[rows].contiguous() * scales[rows, None]).sub_(shifts[rows, None])

    def _row_chunks(self, result: Result) -> Iterator[Weight]:
        """Yield the matrix from a result: a block's layer whole, or a table in chunks of rows."""
        if self.block is None:
            yield from result.table(self.role)
        else:
            yield result.block(self.block).weights[self.role]

    def _stored_codes(self, result: Result) -> Tensor:
        """Return the codes as the file holds them: transposed, offset and packed as required."""
        chunks = []
        for chunk in self._row_chunks(result):
            values = chunk.values.t() if self.transposed else chunk.values
            chunks.append(values.contiguous())
        output_axis = 1 if self.transposed else 0
        codes = chunks[0] if len(chunks) == 1 else torch.cat(chunks, output_axis)
        if self.packed:
            return pack_int4(codes.flatten() + self.code_offset)
        return codes

    def _scales(self, result: Result) -> Tensor:
        """Return the scale of each output channel, as [out, 1]."""
        scales = [chunk.scale for chunk in self._row_chunks(result)]
        return torch.cat([scale for scale in scales if scale is not None])

    def _scaled_zero_points(self, result: Result) -> Tensor:
        """Return each output channel's zero point times its scale, as [out, 1]."""
        products = []
        for chunk in self._row_chunks(result):
            assert chunk.zero_point is not None and chunk.scale is not None
            products.append(chunk.zero_point * chunk.scale)
        return torch.cat(products)

    def _code_offset_tensor(self, _: Result) -> Tensor:
        return torch.tensor(self.code_offset, dtype=torch.int32)


def all_bins(shapes: Result, backend: str) -> list[Bin]:
    """Return every weight file of the export, for the `cpu` or the `gpu` backend."""
    arch = shapes.arch
    bins: list[Bin] = []
    for block in (None, *range(arch.blocks)):
        # Gemma's embedding and head have the same name, and are written once.
        matrices_by_name = {matrix.name: matrix for matrix in matrices(shapes, backend, block)}
        for matrix in matrices_by_name.values():
            bins += matrix.bins()
        for key, file_name in vector_files(arch, backend, block).items():
            size = arch.intermediate_size if key == "up.bias" else arch.hidden_size
            bins.append(Bin(file_name, "float32", (size,), partial(_read_vector, key, block)))
    return bins


def matrices(shapes: Result, backend: str, block: int | None) -> Iterator[Matrix]:
    """Yield a block's quantized matrices, or for None the embedding and the head."""
    arch = shapes.arch
    is_falcon = arch.model_type == "falcon"

    def matrix(
        role: str, name: str, shape: tuple[int, ...], weight_format: WeightFormat | None
    ) -> Matrix:
        assert weight_format is not None
        return Matrix(
            name=f"{_name_prefix(block)}.{name}",
            role=role,
            block=block,
            shape=(shape[0], shape[1]),
            weight_format=weight_format,
            backend=backend,
            transposed=_is_transposed(role, is_falcon, backend),
        )

    if block is None:
        table_shape = (arch.vocab_size, arch.hidden_size)
        embedding_name = "token_embedding.w" if is_falcon else _HEAD
        yield matrix("embedding", embedding_name, table_shape, shapes.plan.embedding)
        yield matrix("head", _HEAD, table_shape, shapes.plan.head.weight)
        return

    suffix = ".linear.w" if is_falcon else ".w"
    for role, linear in arch.block(block).linears.items():
        yield matrix(role, _LINEARS[role] + suffix, linear.shape, shapes.format(block, role).weight)


def _is_transposed(role: str, is_falcon: bool, backend: str) -> bool:
    """Return whether Google's converter stores the matrix of this role as [in, out]."""
    if not is_falcon:
        return role != "o"
    if backend == "cpu":
        return role not in ("o", "embedding")
    return True


def vector_files(arch: Architecture, backend: str, block: int | None) -> dict[str, str]:
    """Map our name of each norm and bias of a block, such as `attn_norm.weight`, to its file.

    A `block` of None gives the final norm. Only Falcon has biases.
    """
    is_falcon = arch.model_type == "falcon"
    if block is None:
        norms = {"final_norm": "final_ln"}
    else:
        norms = {role: _NORMS[role] for role in arch.family.norms}
        if is_falcon and backend == "gpu":
            norms["mlp_norm"] = "post_layer_norm"

    prefix = _name_prefix(block)
    files = {f"{role}.weight": f"{prefix}.{module}.scale" for role, module in norms.items()}
    if is_falcon:
        for role, module in norms.items():
            files[f"{role}.bias"] = f"{prefix}.{module}.bias"
    if is_falcon and block is not None:
        for role in arch.block(block).linears:
            files[f"{role}.bias"] = f"{prefix}.{_LINEARS[role]}.bias.b"
    return files


def _name_prefix(block: int | None) -> str:
    return _ROOT if block is None else f"{_ROOT}.transformer.x_layers_{block}"


def _read_vector(key: str, index: int | None, result: Result) -> Tensor:
    """Return a norm or a bias in float32, from the block `index`, or for None from outside them."""
    if index is None:
        tensor = result.outer(key)
    else:
        block = result.block(index)
        if key in block.others:
            tensor = block.others[key]
        else:
            tensor = block.weights[key.removesuffix(".bias")].bias
    assert tensor is not None
    return tensor.float()
