"""MediaPipe's classic weight files: one raw file per tensor, and `layer_info.txt`.

Google's library combines them into the file that its LLM Inference API loads.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from distquant.base.tensorfile import NamedTensors, as_bytes
from distquant.config import LayoutOptions
from distquant.errors import UserError
from distquant.model.source import Source
from distquant.quant.formats import INT8_ROWS, W4, W8, LayerFormat, WeightFormat
from distquant.quant.plan import Plan
from distquant.store.result import Result
from distquant.writers import BlockReader, Files, Writer
from distquant.writers.bits import BITS_OPTIONS, with_bits
from distquant.writers.common import check_scheme, refuse_kv_cache
from distquant.writers.listing import Entry
from distquant.writers.mediapipe_bins.layout import SCALE, Bin, all_bins, matrices, vector_files
from distquant.writers.mediapipe_bins.models import (
    KNOWN_FAMILIES,
    check_model,
    check_sizes,
    nearest_model,
)
from distquant.writers.side_files import side_file_writers

INFO = "layer_info.txt"
TOKENIZER = "tokenizer"
_INFO_PREFIX = "mdl_vars."
_INT4_ROWS = WeightFormat("int4", "channel")
# These are the last releases of MediaPipe that can combine the files, for each backend.
_RELEASES = {"cpu": "0.10.35", "gpu": "0.10.21"}

# `layer_info.txt` gives each file's numpy type and shape, by the file's name.
_LayerInfo = dict[str, tuple[str, tuple[int, ...]]]


def resolve(plan: Plan, source: Source, layout: LayoutOptions) -> Plan:
    """Refuse what Google's library can't combine, and plan a scale for each row of each matrix."""
    check_model(source)
    _check_plan(plan, layout)
    check_sizes(source.arch)

    layer_format = LayerFormat(_INT4_ROWS if plan.attention.scheme == W4 else INT8_ROWS)
    plan = replace(
        plan,
        attention=layer_format,
        feed_forward=layer_format,
        embedding=INT8_ROWS,
        head=LayerFormat(INT8_ROWS),
    )
    plan = with_bits(plan, layout, _INT4_ROWS)
    return _with_zero_points(plan) if layout.asymmetric else plan


def _check_plan(plan: Plan, layout: LayoutOptions) -> None:
    """Refuse a recipe or an option that the weight files can't express."""
    check_scheme("mediapipe-bins", plan, (W8, W4))
    refuse_kv_cache("mediapipe-bins", plan)
    if plan.float_layers:
        raise UserError(
            "Google's converter quantizes every linear layer. In place of --keep-float, use w8, "
            "or set --attention-bits and --feed-forward-bits apart."
        )
    if layout.asymmetric and layout.backend == "cpu":
        raise UserError(
            "MediaPipe's CPU engine reads no zero points, so it would misread asymmetric weights. "
            "Leave out --asymmetric, or use --backend gpu."
        )
    # A `w4` format differs from the recipe's default only if the user has set its group size.
    if plan.attention.scheme == W4 and plan.attention != W4:
        raise UserError(
            "MediaPipe's weight files have one scale for each row, and no groups. Leave out "
            "--group-size, or use the mediapipe target."
        )


def _with_zero_points(plan: Plan) -> Plan:
    """Return the plan with every weight format made asymmetric, the embedding's included."""

    def asymmetric(weight_format: WeightFormat | None) -> WeightFormat | None:
        return None if weight_format is None else replace(weight_format, asymmetric=True)

    plan = plan.with_formats(lambda layer_format: LayerFormat(asymmetric(layer_format.weight)))
    return replace(plan, embedding=asymmetric(plan.embedding))


def files(result: Result, layout: LayoutOptions) -> Files:
    """Return the export's files: one for each tensor, `layer_info.txt` and the tokenizer."""
    bins = all_bins(result.shapes(), layout.backend)
    file_writers: Files = {file.name: partial(_write_bin, file, result) for file in bins}
    file_writers[INFO] = partial(_write_layer_info, bins)
    return file_writers | side_file_writers(result.source, f"{TOKENIZER}/")


def next_steps(result: Result, layout: LayoutOptions, folder: Path) -> list[str]:
    """Return lines for the user, with the script that combines the files by Google's library."""
    model, _ = nearest_model(result.arch)
    vocabulary = folder / TOKENIZER / KNOWN_FAMILIES[result.arch.model_type].vocabulary
    script = _combining_script(model, folder, vocabulary, layout.backend)
    lines = [
        f"Combine the files in Python, with mediapipe=={_RELEASES[layout.backend]}, jax, torch and "
        "sentencepiece in an environment of their own:",
        *(f"  {line}" for line in script),
    ]
    if not vocabulary.exists():
        lines.append(
            f"This model came without Gemma's {vocabulary.name}. Give the path of a copy as "
            "vocab_model_file."
        )
    if result.arch.model_type == "gemma2":
        lines.append(
            "MediaPipe's Gemma 2 has no sliding window. Keep its maximum tokens at "
            f"{result.source.config.sliding_window} or less."
        )
    return lines


def _combining_script(model: str, folder: Path, vocabulary: Path, backend: str) -> list[str]:
    """Return the lines of Python that make Google's library combine the files in `folder`."""
    return [
        "from mediapipe.tasks.python.genai import converter",
        "converter.convert_checkpoint(converter.ConversionConfig(",
        f"    '', '', {model!r}, {backend!r}, {str(folder)!r},",
        f"    vocab_model_file={str(vocabulary)!r},",
        f"    combine_file_only=True, output_tflite_file='./{model.lower()}_{backend}.bin'))",
    ]


def contents(folder: Path) -> Iterator[Entry]:
    """List the tensor in each weight file, with the range of the values in a file of scales."""
    for name, (dtype, shape) in _read_layer_info(folder).items():
        scale_range = None
        if name.endswith(SCALE):
            scales = np.fromfile(folder / name, dtype)
            scale_range = (float(scales.min()), float(scales.max()))
        # Only packed codes are listed as a single column.
        is_packed = len(shape) == 2 and shape[1] == 1
        shown_type = "packed int4" if is_packed else dtype
        yield Entry(name, name, shown_type, shape, (folder / name).stat().st_size, scale_range)


def read_back(folder: Path, shapes: Result, layout: LayoutOptions) -> BlockReader:
    """Return a function that reads one block of the export, or the tensors outside the blocks."""
    return partial(_read_block, folder, _read_layer_info(folder), shapes, layout.backend)


def _read_block(
    folder: Path, info: _LayerInfo, shapes: Result, backend: str, block: int | None
) -> NamedTensors:
    """Yield a block's vectors and dequantized matrices, or for None those outside the blocks."""

    def map_file(name: str) -> Tensor:
        dtype, shape = info[name]
        # torch wants writable memory, so the map is copy-on-write. A scalar gets one element.
        return torch.from_numpy(np.memmap(folder / name, dtype, mode="c", shape=shape or (1,)))

    for key, file_name in vector_files(shapes.arch, backend, block).items():
        yield key, map_file(file_name)
    for matrix in matrices(shapes, backend, block):
        for rows in matrix.dequantize(map_file):
            yield f"{matrix.role}.weight", rows


def _write_bin(file: Bin, result: Result, path: Path) -> None:
    path.write_bytes(as_bytes(file.make_tensor(result)).data)


def _write_layer_info(bins: list[Bin], path: Path) -> None:
    """Write `layer_info.txt`, which has a line `mdl_vars.NAME.TYPE.ROWS_COLUMNS` for each file."""
    lines = []
    for file in bins:
        sizes = "_".join(map(str, file.shape))
        lines.append(f"{_INFO_PREFIX}{file.name}.{file.dtype}.{sizes}")
    path.write_bytes("".join(f"{line}\n\n" for line in sorted(lines)).encode())


def _read_layer_info(folder: Path) -> _LayerInfo:
    """Return each weight file's numpy type and shape, from the export's `layer_info.txt`."""
    info = {}
    for line in (folder / INFO).read_text(encoding="utf-8").split():
        name, dtype, sizes = line.removeprefix(_INFO_PREFIX).rsplit(".", 2)
        shape = tuple(int(size) for size in sizes.split("_") if size)
        info[name] = (dtype, shape)
    return info


WRITER = Writer(
    resolve=resolve,
    files=files,
    next_steps=next_steps,
    contents=contents,
    read_back=read_back,
    layout_options=("backend", *BITS_OPTIONS, "asymmetric"),
)
