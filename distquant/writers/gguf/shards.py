"""Writing a result as one GGUF file, or as shards that are numbered as llama.cpp's are."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path

import torch
from gguf import (
    GGML_QUANT_VERSION,
    MODEL_ARCH_NAMES,
    GGMLQuantizationType,
    GGUFType,
    GGUFWriter,
    Keys,
    LlamaFileType,
)
from torch import Tensor

from distquant.model.layout import fuse
from distquant.model.source import Source
from distquant.quant.layer_groups import weights_by_ggml_type
from distquant.quant.plan import Plan
from distquant.store.result import TABLES, Result
from distquant.writers import Files
from distquant.writers.gguf import container
from distquant.writers.gguf.container import TensorInfo
from distquant.writers.gguf.families import family_of, model_pieces
from distquant.writers.gguf.hyperparameters import rope_tensors
from distquant.writers.gguf.pieces import Piece
from distquant.writers.gguf.vocabulary import add_vocabulary

SHARD_BYTES = 48 * 10**9  # The Hugging Face Hub takes files of up to 50 GB.
_FLOAT_TYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}
_TABLE_ROLES = {f"{role}.weight": role for role in TABLES}
# A file is labelled by the recipe that has its main type, where llama.cpp has several.
_RECIPES_OF_TYPES = {"q5_k": "q5_k_m", "q4_k": "q4_k_m", "q3_k": "q3_k_m"}


@dataclass(frozen=True)
class _Slot:
    """One tensor of the export: a piece of the model, or else values that the config gives."""

    info: TensorInfo
    piece: Piece | None = None
    values: Tensor | None = None


def shard_names(plan: Plan, source: Source) -> list[str]:
    """Return the names of an export's GGUF files."""
    return list(_shards(plan, source.in_type(plan.dtype)))


def shard_writers(result: Result) -> Files:
    """Return the function that writes each of an export's GGUF files."""
    shards = _shards(result.plan, result.source)
    all_slots = list(shards.values())
    return {
        name: partial(_write_shard, result, all_slots, number) for number, name in enumerate(shards)
    }


def _shards(plan: Plan, source: Source) -> dict[str, list[_Slot]]:
    """Divide the export's tensors among files, in order, and return them by the files' names."""
    shards: list[list[_Slot]] = [[]]
    size = 0
    for slot in _slots(plan, source):
        if shards[-1] and size + slot.info.size > SHARD_BYTES:
            shards.append([])
            size = 0
        shards[-1].append(slot)
        size += slot.info.size

    stem = f"model-{'MIX' if plan.has_measured_types else _label(plan, source)}"
    if len(shards) == 1:
        return {f"{stem}.gguf": shards[0]}
    return {
        f"{stem}-{number:05}-of-{len(shards):05}.gguf": slots
        for number, slots in enumerate(shards, start=1)
    }


def _label(plan: Plan, source: Source) -> str:
    """Return llama.cpp's name for the export's recipe, or for the one that is most like a mix."""
    if plan.has_measured_types:
        ((main_type, _),) = weights_by_ggml_type(plan, source.arch).most_common(1)
    else:
        main_type = plan.attention.ggml_type
    if main_type is None:
        return _FLOAT_TYPES[source.dtype_name]
    return _RECIPES_OF_TYPES.get(main_type, main_type).upper()


def _slots(plan: Plan, source: Source) -> Iterator[_Slot]:
    for name, values in rope_tensors(source).items():
        yield _Slot(TensorInfo(name, tuple(values.shape), GGMLQuantizationType.F32), values=values)
    for block in (None, *range(source.arch.blocks)):
        for piece in model_pieces(source, block):
            if not (source.tied and piece.origin == "head.weight"):
                ggml_type = GGMLQuantizationType[_type_name(piece, plan, source).upper()]
                yield _Slot(TensorInfo(str(piece.name), piece.shape, ggml_type), piece)


def _type_name(piece: Piece, plan: Plan, source: Source) -> str:
    """Return the type of a piece. llama.cpp needs all but the large matrices in float32."""
    if piece.block is not None and piece.linears:
        weight_format = plan.layer(piece.block, piece.linears[0]).weight
    elif piece.origin in _TABLE_ROLES:
        weight_format = plan.head.weight if piece.origin == "head.weight" else plan.embedding
    else:
        return "F32"
    return str(weight_format.ggml_type) if weight_format else _FLOAT_TYPES[source.dtype_name]


def _write_shard(result: Result, shards: list[list[_Slot]], number: int, path: Path) -> int:
    """Write one shard, and return its size. A result that has only shapes writes nothing."""
    source = result.source
    writer = GGUFWriter(None, MODEL_ARCH_NAMES[family_of(source).arch])
    if number == 0:  # llama.cpp reads the model's metadata from the first shard alone.
        _add_model_metadata(writer, result)
    if len(shards) > 1:
        writer.add_uint16(Keys.Split.LLM_KV_SPLIT_NO, number)
        writer.add_uint16(Keys.Split.LLM_KV_SPLIT_COUNT, len(shards))
        writer.add_int32(Keys.Split.LLM_KV_SPLIT_TENSORS_COUNT, sum(map(len, shards)))

    infos = [slot.info for slot in shards[number]]
    if source.shapes_only:
        return container.file_bytes(writer, infos)
    container.write_file(path, writer, infos, _chunks(result, shards[number]))
    return path.stat().st_size


def _add_model_metadata(writer: GGUFWriter, result: Result) -> None:
    source = result.source
    label = _label(result.plan, source)
    writer.add_type(GGUFType.MODEL)
    writer.add_quantized_by("distquant")
    writer.add_file_type(LlamaFileType["ALL_F32" if label == "F32" else f"MOSTLY_{label}"])
    writer.add_quantization_version(GGML_QUANT_VERSION)
    container.add_metadata(writer, family_of(source).hyperparameters(source))
    add_vocabulary(writer, source)


def _chunks(result: Result, slots: list[_Slot]) -> Iterator[Tensor]:
    """Yield these tensors' data in order, holding one block of the result at a time."""
    for block, block_slots in groupby(slots, lambda slot: slot.piece.block if slot.piece else None):
        read: Callable[[_Slot], Iterator[Tensor]]
        read = partial(_outer_chunks, result) if block is None else _BlockChunks(result, block)
        for slot in block_slots:
            float_type = torch.float32 if slot.info.ggml_type.name == "F32" else result.source.dtype
            for chunk in read(slot):
                yield chunk.to(float_type) if chunk.is_floating_point() else chunk


def _outer_chunks(result: Result, slot: _Slot) -> Iterator[Tensor]:
    """Yield a tensor that lies outside the blocks. The two tables come in chunks of rows."""
    if slot.piece is None:
        assert slot.values is not None
        yield slot.values
    elif slot.piece.origin in _TABLE_ROLES:
        for chunk in result.table(_TABLE_ROLES[slot.piece.origin]):
            yield chunk.stored
    else:
        tensor = result.outer(slot.piece.origin)
        assert tensor is not None
        yield slot.piece.cut(tensor)


class _BlockChunks:
    """Yields the tensors of one block, and a stack one expert at a time."""

    def __init__(self, result: Result, index: int) -> None:
        block = result.block(index)
        self._weights = block.weights
        small_tensors = dict(block.others)
        for key, weight in block.weights.items():
            if weight.bias is not None:
                small_tensors[f"{key}.bias"] = weight.bias
        self._small_tensors = result.arch.block(index).by_module(small_tensors)

    def __call__(self, slot: _Slot) -> Iterator[Tensor]:
        piece = slot.piece
        assert piece is not None
        if not piece.linears:
            yield piece.cut(self._small_tensors[piece.origin])
            return
        for keys in zip(*(linear.keys for linear in piece.linears), strict=True):
            layers = [self._weights[key].stored for key in keys]
            yield piece.cut(fuse(list(piece.linears), *layers))
