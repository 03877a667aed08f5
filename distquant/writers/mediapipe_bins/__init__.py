"""MediaPipe's classic weight files: one raw file per tensor, and `layer_info.txt`.

Google's library combines them into the file that its LLM Inference API loads.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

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
from distquant.writers.mediapipe_bins.layout import SCALE, Bin, bins_of, matrices, vectors
from distquant.writers.mediapipe_bins.models import KNOWN, check_model, check_sizes, nearest_model
from distquant.writers.side_files import copied_companions

INFO = "layer_info.txt"
TOKENIZER = "tokenizer"
_INFO_PREFIX = "mdl_vars."
_INT4_ROWS = WeightFormat("int4", "channel")
# The last releases whose combining step works.
_RELEASES = {"cpu": "0.10.35", "gpu": "0.10.21"}


def resolve(plan: Plan, source: Source, layout: LayoutOptions) -> Plan:
    check_model(source)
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
    if plan.attention.scheme == W4 and plan.attention != W4:
        raise UserError(
            "MediaPipe's weight files have one scale for each row, and no groups. Leave out "
            "--group-size, or use the mediapipe target."
        )
    check_sizes(source.arch)
    layer = LayerFormat(_INT4_ROWS if plan.attention.scheme == W4 else INT8_ROWS)
    plan = replace(plan, attention=layer, feed_forward=layer)
    plan = replace(plan, embedding=INT8_ROWS, head=LayerFormat(INT8_ROWS))
    plan = with_bits(plan, layout, _INT4_ROWS)
    return _asymmetric(plan) if layout.asymmetric else plan


def files(result: Result, layout: LayoutOptions) -> Files:
    bins = bins_of(result.shapes(), layout.backend)
    written: Files = {item.name: partial(_write_bin, item, result) for item in bins}
    written[INFO] = partial(_write_info, bins)
    return written | copied_companions(result.source, f"{TOKENIZER}/")


def next_steps(result: Result, layout: LayoutOptions, folder: Path) -> list[str]:
    model, _ = nearest_model(result.arch)
    vocabulary = folder / TOKENIZER / KNOWN[result.arch.model_type].vocabulary
    lines = [
        f"Combine them in Python, with mediapipe=={_RELEASES[layout.backend]}, jax, torch and "
        "sentencepiece in an environment of their own:",
        *(f"  {line}" for line in _combining_script(model, folder, vocabulary, layout.backend)),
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
    return [
        "from mediapipe.tasks.python.genai import converter",
        "converter.convert_checkpoint(converter.ConversionConfig(",
        f"    '', '', {model!r}, {backend!r}, {str(folder)!r},",
        f"    vocab_model_file={str(vocabulary)!r},",
        f"    combine_file_only=True, output_tflite_file='./{model.lower()}_{backend}.bin'))",
    ]


def contents(folder: Path) -> Iterator[Entry]:
    for name, (dtype, shape) in _read_info(folder).items():
        scales = None
        if name.endswith(SCALE):
            values = np.fromfile(folder / name, dtype)
            scales = float(values.min()), float(values.max())
        # Only packed codes are listed as a single column.
        kind = "packed int4" if shape[1:] == (1,) else dtype
        yield Entry(name, name, kind, shape, (folder / name).stat().st_size, scales)


def read_back(folder: Path, shapes: Result, layout: LayoutOptions) -> BlockReader:
    return partial(_read, folder, _read_info(folder), shapes, layout)


def _read(
    folder: Path, info: dict[str, Any], shapes: Result, layout: LayoutOptions, block: int | None
) -> NamedTensors:
    def read(name: str) -> Tensor:
        dtype, shape = info[name]
        return torch.from_numpy(np.memmap(folder / name, dtype, "c", shape=shape or (1,)))

    for role, name in vectors(shapes.arch, layout.backend, block).items():
        yield role, read(name)
    for matrix in matrices(shapes, layout.backend, block):
        yield from ((f"{matrix.role}.weight", rows) for rows in matrix.decode(read))


def _asymmetric(plan: Plan) -> Plan:
    def weight(fmt: WeightFormat | None) -> WeightFormat | None:
        return fmt and replace(fmt, asymmetric=True)

    plan = plan.with_formats(lambda layer: LayerFormat(weight(layer.weight)))
    return replace(plan, embedding=weight(plan.embedding))


def _write_bin(item: Bin, result: Result, path: Path) -> None:
    path.write_bytes(as_bytes(item.make(result)).data)


def _write_info(bins: list[Bin], path: Path) -> None:
    lines = [f"{_INFO_PREFIX}{b.name}.{b.dtype}.{'_'.join(map(str, b.shape))}" for b in bins]
    path.write_bytes("".join(f"{line}\n\n" for line in sorted(lines)).encode())


def _read_info(folder: Path) -> dict[str, tuple[str, tuple[int, ...]]]:
    """Each file's numpy type and shape."""
    info = {}
    for line in (folder / INFO).read_text(encoding="utf-8").split():
        name, dtype, sizes = line.removeprefix(_INFO_PREFIX).rsplit(".", 2)
        info[name] = dtype, tuple(int(size) for size in sizes.split("_") if size)
    return info


WRITER = Writer(
    resolve=resolve,
    files=files,
    next_steps=next_steps,
    contents=contents,
    read_back=read_back,
    layout_options=("backend", *BITS_OPTIONS, "asymmetric"),
)
