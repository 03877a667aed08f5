"""A quantized model as writers see it: units that are read one at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import torch
from safetensors.torch import load_file

from distquant.base.tensorfile import NamedTensors, write_safetensors
from distquant.errors import UserError
from distquant.model.architecture import Architecture, Tensors
from distquant.model.source import ALL_ROWS, Source, shapes_of
from distquant.quant.block import Block, Weight
from distquant.quant.plan import Plan
from distquant.quant.rounding import absmax, quantize
from distquant.store.run import block_file

CHUNK_VALUES = 1 << 22


@dataclass(frozen=True)
class Result:
    source: Source
    plan: Plan
    folder: Path | None = None  # the stored blocks; None if the plan changes nothing in them

    @property
    def arch(self) -> Architecture:
        return self.source.arch

    def shapes(self) -> "Result":
        """The same result in meta tensors, which cost nothing to read or rearrange."""
        return replace(self, source=shapes_of(self.source))

    def block(self, index: int) -> Block:
        stored: Tensors = {}
        if self.folder is not None:
            stored = load_file(self.folder / block_file(index))  # mapped, not read
        if self.source.shapes_only:
            stored = {name: tensor.to("meta") for name, tensor in stored.items()}
        # A float weight that has codes is never read.
        family, names = self.arch.family, self.source.block_names(index)
        for module, roles in family.linears.items():
            if all(f"{r}.codes" in stored or f"{r}.weight" in stored for r in roles):
                del names[f"{module}.weight"]
        unchanged = self.arch.by_role({key: self.source.read(name) for key, name in names.items()})
        return Block.from_tensors(unchanged | stored, self.arch)

    def table(
        self, role: Literal["embedding", "head"], rows: range | None = None
    ) -> Iterator[Weight]:
        """The embedding or the head, in chunks of rows. Rounding these needs no statistics, so
        it happens here and they are never stored."""
        fmt = self.plan.embedding if role == "embedding" else self.plan.head.weight
        peak = None
        if fmt is not None and fmt.per in ("tensor", "fused"):
            peak = torch.stack([absmax(chunk.values) for chunk in self._chunks(role, None)]).max()
        for chunk in self._chunks(role, rows):
            if fmt is not None:
                codes, scale, zero_point = quantize(chunk.values, fmt, peak)
                chunk = replace(chunk, values=codes, scale=scale, zero_point=zero_point)
            yield chunk

    def outer(self, name: str, rows: slice = ALL_ROWS) -> torch.Tensor | None:
        """The source's tensor, if it is finite. Blocks are checked as they are quantized."""
        tensor = self.source.outer(name, rows)
        if tensor is None or tensor.is_meta or absmax(tensor).isfinite():
            return tensor
        raise UserError(
            f"The model has a non-finite value in {name}. Check the checkpoint, or use a wider "
            "--dtype."
        )

    def write_safetensors(self, path: Path, tensors: Callable[["Result"], NamedTensors]) -> None:
        """Stream `tensors(self)` into a file. It is first called on `self.shapes()`."""
        write_safetensors(path, tensors(self.shapes()), tensors(self))

    def _chunks(self, role: str, rows: range | None) -> Iterator[Weight]:
        rows = range(self.arch.vocab) if rows is None else rows
        step = max(1, CHUNK_VALUES // self.arch.width)
        for start in range(rows.start, rows.stop, step):
            chunk = slice(start, min(start + step, rows.stop))
            values = self.outer(f"{role}.weight", chunk)
            assert values is not None
            yield Weight(values, bias=self.outer(f"{role}.bias", chunk))
