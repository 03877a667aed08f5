"""One matrix's codes and scales, as compact as the run folder holds them."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from distquant.model.formats.packing import (
    decode_e8m0,
    encode_e8m0,
    pack_fp4,
    pack_int4,
    unpack_fp4,
    unpack_int4,
)
from distquant.model.layout import Tensors
from distquant.quant import ggml_packets
from distquant.quant.formats import GGML_TYPES, WeightFormat
from distquant.quant.rounding import decode, e4m3_by_row
from distquant.quant.scales import SuperScales

# A file calls a matrix's codes `codes` if each has a byte, and `int4` or `fp4` if two share one.
# Under the name of one of llama.cpp's types, the bytes hold the scales too.
CODES = ("codes", "int4", "fp4", *GGML_TYPES)
SCALES = ("scale", "zero_point", "global_scale")
_UNPACK = {"int4": unpack_int4, "fp4": unpack_fp4}


@dataclass(frozen=True)
class Weight:
    """One [out, in] linear layer, a chunk of its rows, or a stack of experts."""

    stored: Tensor  # codes, or floats if there is no scale
    stored_scale: Tensor | None = None  # in float32, or in its format's `scale_dtype`
    bias: Tensor | None = None
    input_scale: Tensor | None = None  # float32 [1], for calibrated inputs
    smoother: Tensor | None = None  # float32 [in]: divides the input before it is rounded
    zero_point: Tensor | None = None  # float32, on the grid of `scale`, for asymmetric formats
    global_scale: Tensor | None = None  # float32 [1]: divides `stored_scale`
    kind: str = "codes"  # one of `CODES`

    @classmethod
    def of(
        cls,
        fmt: WeightFormat,
        codes: Tensor,
        scale: Tensor,
        zero_point: Tensor | None = None,
        global_scale: Tensor | None = None,
        packed: bool = False,
        super_scales: SuperScales | None = None,
    ) -> "Weight":
        """Pack codes and scales, given as `decode` takes them, into their stored types.

        `packed` says that 4-bit codes are two to a byte already.
        """
        if fmt.ggml_type:
            packets = ggml_packets.pack(fmt, codes, scale, zero_point, super_scales)
            return cls(packets, kind=fmt.ggml_type)

        if global_scale is not None:
            scale = scale * global_scale[..., None]
        if fmt.scale == "e8m0":
            scale = encode_e8m0(scale)
        if fmt.scale == "e4m3_by_row":
            scale = e4m3_by_row(scale)
        scale = scale.to(getattr(torch, fmt.scale_dtype))

        plain = cls(codes, scale, zero_point=zero_point, global_scale=global_scale)
        if packed:
            return replace(plain, kind=fmt.number)
        if fmt.codes.bits != 4 or codes.shape[-1] % 2:
            return plain
        pack = pack_fp4 if fmt.codes.label == "float" else pack_int4
        return replace(plain, stored=pack(codes), kind=fmt.number)

    @classmethod
    def taken_from(cls, tensors: dict[str, Any], key: str) -> "Weight":
        """Remove the entries of the layer `key` from `tensors`, and return them as a `Weight`."""
        floats = tensors.pop(f"{key}.weight", None)
        kind = next((kind for kind in CODES if f"{key}.{kind}" in tensors), "codes")
        return cls(
            stored=tensors.pop(f"{key}.{kind}", floats),
            stored_scale=tensors.pop(f"{key}.scale", None),
            bias=tensors.pop(f"{key}.bias", None),
            input_scale=tensors.pop(f"{key}.input_scale", None),
            smoother=tensors.pop(f"{key}.smoother", None),
            zero_point=tensors.pop(f"{key}.zero_point", None),
            global_scale=tensors.pop(f"{key}.global_scale", None),
            kind=kind,
        )

    def to_tensors(self, key: str) -> Tensors:
        """Return the codes, scales and zero points, named as a result's file names them."""
        parts = {
            self.kind: self.stored,
            "scale": self.stored_scale,
            "zero_point": self.zero_point,
            "global_scale": self.global_scale,
        }
        return {f"{key}.{name}": part for name, part in parts.items() if part is not None}

    def rows(self, rows: slice) -> "Weight":
        """Return some rows of one matrix. They keep any scale that serves the whole of it."""

        def rows_of(by_row: Tensor | None) -> Tensor | None:
            if by_row is None or len(by_row) != len(self.stored):
                return by_row
            return by_row[rows]

        return replace(
            self,
            stored=self.stored[rows],
            stored_scale=rows_of(self.stored_scale),
            zero_point=rows_of(self.zero_point),
            bias=rows_of(self.bias),
        )

    @property
    def values(self) -> Tensor:
        """The unpacked codes, INT4's in int8 and FP4's in float32, or a float layer's weights."""
        return _UNPACK[self.kind](self.stored) if self.kind in _UNPACK else self.stored

    @property
    def scale(self) -> Tensor | None:
        """A float32 grid that multiplies the codes: [1, 1], [out, 1] or [out, groups]."""
        scale = self.stored_scale
        if scale is None:
            return None
        scale = decode_e8m0(scale) if scale.dtype == torch.uint8 else scale.float()
        return scale if self.global_scale is None else scale / self.global_scale[..., None]

    def floats(self) -> Tensor:
        """Return the dequantized matrix in float32, or a float layer's weights as they are."""
        if self.kind in GGML_TYPES:
            return ggml_packets.dequantize(self.stored, self.kind)
        scale = self.scale
        return self.stored if scale is None else decode(self.values, scale, self.zero_point)


def empty_weight(rows: int, columns: int, fmt: WeightFormat) -> Weight:
    """Return a matrix of this shape in this format, as meta tensors."""
    if fmt.per in ("tensor", "fused"):
        scale = torch.empty(1, 1, device="meta")
    else:
        scale = torch.empty(rows, columns // (fmt.group_size or columns), device="meta")
    codes = torch.empty(rows, columns, dtype=fmt.codes.dtype, device="meta")
    zero_point = scale if fmt.asymmetric else None
    global_scale = torch.empty(1, device="meta") if fmt.has_global_scale else None
    return Weight.of(fmt, codes, scale, zero_point, global_scale)


def has_codes(stored: Tensors, key: str) -> bool:
    """Return whether `stored` holds quantized codes for the layer `key`."""
    return any(f"{key}.{kind}" in stored for kind in CODES)
