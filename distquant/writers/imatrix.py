"""The `imatrix` target: the importance matrix that llama.cpp's own quantizer takes.

It holds no weights, only the sum of each linear layer's squared inputs. So it serves the types and
the families that the gguf target doesn't write.
"""

import shlex
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from torch import Tensor

from distquant.base.tensorfile import NamedTensors
from distquant.config import LayoutOptions
from distquant.errors import UserError
from distquant.model.layout import BlockLayout
from distquant.model.source import Source
from distquant.quant.importance import importance_keys
from distquant.quant.plan import FLOAT_PLAN, Plan
from distquant.store.result import Result
from distquant.writers import BlockReader, Files, Writer
from distquant.writers.gguf import contents, require_extra

if TYPE_CHECKING:
    from distquant.writers.gguf.pieces import Piece

FILE = "imatrix.gguf"
# llama.cpp calls these families otherwise than transformers does, beyond dropping underscores.
_ARCHITECTURES = {
    "gpt_bigcode": "starcoder",
    "cohere": "commandr",
    "deepseek_v2": "deepseek2",
    "ministral": "llama",
    "phi": "phi2",
}


def resolve(plan: Plan, source: Source, layout: LayoutOptions) -> Plan:
    """Return the plan that only stores the inputs' sizes, whatever recipe other exports have."""
    require_extra()
    if source.rotated:
        raise UserError("An imatrix is for the model as llama.cpp converts it. Drop --rotate.")
    for block in range(source.arch.blocks):
        _pieces_by_site(source, block)
    return replace(FLOAT_PLAN, stores_importance=True)


def files(result: Result, layout: LayoutOptions) -> Files:
    """List the export's one file."""
    return {FILE: partial(_write, result)}


def next_steps(result: Result, layout: LayoutOptions, folder: Path) -> list[str]:
    """Return the command that quantizes with the matrix."""
    words = ["llama-quantize", "--imatrix", str(folder / FILE), "FLOAT.gguf", "OUT.gguf", "IQ3_M"]
    return [f"llama.cpp: {shlex.join(words)}  # or any other type"]


def read_back(folder: Path, shapes: Result, layout: LayoutOptions) -> BlockReader:
    """Return a function that reads a block's sums and counts, under the names that a result has."""
    require_extra()
    from distquant.writers.gguf.container import open_file
    from distquant.writers.gguf.pieces import with_heads_in_order

    stored = {tensor.name: tensor.data for tensor in open_file(folder / FILE).tensors}

    def read(block: int | None) -> NamedTensors:
        if block is None:
            return
        for site, (piece, *_) in _pieces_by_site(shapes.source, block).items():
            if f"{piece.name}.in_sum2" not in stored:
                continue
            matrices = piece.experts if "*" in site else 1
            sums = Tensor(stored[f"{piece.name}.in_sum2"][:matrices].copy())
            if piece.head_order is not None:
                sums = with_heads_in_order(sums, piece.head_order.argsort())
            sums_key, counts_key = importance_keys(site)
            yield sums_key, sums
            yield counts_key, Tensor(stored[f"{piece.name}.counts"][:matrices].copy())

    return read


def _write(result: Result, path: Path) -> None:
    from gguf import GGMLQuantizationType, GGUFType, GGUFWriter, Keys

    from distquant.writers.gguf import container

    tensors = dict(_entries(result))
    tokens = max(int(tensor.max()) for name, tensor in tensors.items() if name.endswith(".counts"))
    writer = GGUFWriter(path=None, arch=GGUFType.IMATRIX)
    writer.add_type(GGUFType.IMATRIX)
    # llama-quantize copies these into its output, which gets published, so no data is named.
    metadata = {
        Keys.IMatrix.DATASETS: ["distquant"],
        Keys.IMatrix.CHUNK_COUNT: 1,
        Keys.IMatrix.CHUNK_SIZE: tokens,
    }
    container.add_metadata(writer, metadata)
    infos = [
        container.TensorInfo(name, tuple(tensor.shape), GGMLQuantizationType.F32)
        for name, tensor in tensors.items()
    ]
    container.write_file(path, writer, infos, tensors.values())


def _entries(result: Result) -> Iterator[tuple[str, Tensor]]:
    """Yield each weight's sums, [matrices, inputs], and its counts of tokens, [matrices, 1]."""
    from distquant.writers.gguf.pieces import with_heads_in_order

    for block in range(result.arch.blocks):
        stored = result.stored_block(block)
        for site, pieces in _pieces_by_site(result.source, block).items():
            sums, counts = (stored[key] for key in importance_keys(site))
            for piece in pieces:
                matrices = piece.experts or piece.heads or 1
                ordered = sums
                if piece.head_order is not None:
                    ordered = with_heads_in_order(sums, piece.head_order)
                yield f"{piece.name}.in_sum2", ordered.expand(matrices, -1)
                yield f"{piece.name}.counts", counts.expand(matrices, -1)


def _pieces_by_site(source: Source, block: int) -> dict[str, list["Piece"]]:
    """Return the weights of a GGUF file that read each of a block's sites.

    Refuse a model with a linear layer that the `gguf` package has no name for.
    """
    layout = source.arch.block(block)
    pieces = _block_pieces(source, block)
    for piece in pieces:
        if piece.linears and piece.name is None:
            raise UserError(
                f"The `gguf` package has no name for {piece.origin} in `{source.arch.model_type}`. "
                "Use llama-imatrix on the converted model."
            )

    by_site = {}
    for site in layout.sites:
        origins = [f"{module}.weight" for module in _modules_reading(layout, site.name)]
        # A transposed weight multiplies other inputs than the model's layer does.
        readers = [p for p in pieces if p.origin in origins and p.name and not p.transposed]
        if readers:
            by_site[site.name] = readers
    return by_site


def _modules_reading(layout: BlockLayout, site_name: str) -> list[str]:
    """Return the modules that take a site's input, with those that distquant leaves in float."""
    site = next(site for site in layout.sites if site.name == site_name)
    quantized = [linear.module for linear in layout.consumers(site)]
    return quantized + [layout.norms[role] for role in site.readers]


def _block_pieces(source: Source, block: int) -> list["Piece"]:
    """List a block's tensors by llama.cpp's names, with the transforms of a family that has any."""
    from gguf import MODEL_ARCH_NAMES

    from distquant.writers.gguf.families import FAMILIES
    from distquant.writers.gguf.pieces import cut_into_pieces

    model_type = source.arch.model_type
    if model_type in FAMILIES:
        family = FAMILIES[model_type]
        return cut_into_pieces(source, block, family.arch, family.transforms)

    by_bare_name = {_bare(name): arch for arch, name in MODEL_ARCH_NAMES.items()}
    arch = by_bare_name.get(_ARCHITECTURES.get(model_type) or _bare(model_type))
    if arch is None:
        raise UserError(
            f"The `gguf` package knows no architecture `{model_type}`, so can't name its tensors."
        )
    return cut_into_pieces(source, block, arch, {})


def _bare(name: str) -> str:
    return name.removesuffix("_text").replace("_", "").replace("-", "")


WRITER = Writer(
    resolve=resolve,
    files=files,
    next_steps=next_steps,
    contents=contents,
    read_back=read_back,
    takes_any_model=True,
    holds_weights=False,
)
