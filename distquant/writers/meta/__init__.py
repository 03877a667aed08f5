"""Meta's model-parallel shards, in float or in the FP8 layout of Llama 3.1 405B."""

from collections import ChainMap
from collections.abc import Iterable
from dataclasses import replace
from functools import cache, partial
from math import gcd
from pathlib import Path

from distquant.base.tensorfile import NamedTensors
from distquant.config import LayoutOptions
from distquant.errors import UserError
from distquant.model.architecture import Architecture
from distquant.model.formats.checkpoint import ALL_ROWS, Checkpoint, Stored, open_file
from distquant.model.formats.meta.checklist import CHECKLIST, write_checklist
from distquant.model.formats.meta.files import open_ranks, shard_name
from distquant.model.formats.meta.params import LLAMA2_THETA, META_ROPE_FACTOR, PARAMS
from distquant.model.formats.meta.tensors import BLOCK
from distquant.model.formats.meta.tokenizer import (
    LLAMA3_VOCAB,
    TOKENIZER,
    is_sentencepiece,
    piece_count,
)
from distquant.model.source import Source
from distquant.quant.formats import FLOAT, FP8_DYNAMIC, InputFormat
from distquant.quant.plan import Plan
from distquant.quant.rounding import decode
from distquant.store.result import Result
from distquant.writers import BlockReader, Files, Writer
from distquant.writers.common import check_scheme
from distquant.writers.listing import Entry, list_tensor_files
from distquant.writers.meta.common import (
    block_tensors,
    check_model,
    outer_tensors,
    read_joined,
    shard_slice,
    small_files,
)

_FP8_ROLES = ("gate", "down", "up")
_INPUT_CEILING = 1200.0  # Meta's FP8 loader saturates activations at this value.
_MOST_SHARDS = 100  # A shard's file name has two digits.


def resolve(plan: Plan, source: Source, layout: LayoutOptions) -> Plan:
    """Refuse what Meta's format can't hold, and adapt an FP8 plan to what its loader expects."""
    check_model("meta", plan, source)
    _check_shards(source.arch, layout.shards)
    remedy = "For smoothed weights, give meta:float --smooth all."
    check_scheme("meta", plan, (FP8_DYNAMIC, FLOAT), remedy)

    if plan.attention.scheme == FP8_DYNAMIC:
        plan = _fp8_plan(plan, source.arch)
    if layout.meta_layout == "llama2":
        feature = _feature_beyond_llama2(plan, source)
        if feature:
            raise UserError(f"Meta's Llama 2 code has no {feature}. Use --meta-layout llama3.")
    return plan


def _check_shards(arch: Architecture, shards: int) -> None:
    """Refuse a number of shards that doesn't divide every size that Meta's code splits."""
    sizes = {
        "heads": arch.heads,
        "feed-forward width": arch.intermediate_size,
        "vocabulary": arch.vocab_size,
    }
    indivisible = [f"{name} ({size})" for name, size in sizes.items() if size % shards]
    if indivisible:
        common_divisor = gcd(*sizes.values())
        valid = [count for count in range(1, _MOST_SHARDS + 1) if common_divisor % count == 0]
        raise UserError(
            f"--shards {shards} doesn't divide this model's {' or '.join(indivisible)}. Use one of "
            f"{', '.join(map(str, valid))}."
        )


def _fp8_plan(plan: Plan, arch: Architecture) -> Plan:
    """Return the plan with FP8 only in the feed-forward layers of the middle blocks.

    Meta's loader expects exactly that: attention and the first and last block stay in float.
    """
    if arch.blocks < 3:
        raise UserError(
            "Meta's FP8 layout keeps the first and last block in float, and this model has no "
            "others. Use meta:float."
        )
    float_blocks = (0, arch.blocks - 1)
    for block, linear in arch.linears():
        must_be_fp8 = block not in float_blocks and linear.kind == "feed_forward"
        if must_be_fp8 and plan.spares(block, linear):
            raise UserError(
                "Meta's loader takes the feed-forward of every block but the first and last as "
                "FP8. Leave out --keep-float, or use hf:fp8-dynamic."
            )

    saturated_input = InputFormat("fp8", "token", ceiling=_INPUT_CEILING)
    return replace(
        plan,
        attention=FLOAT,
        feed_forward=replace(FP8_DYNAMIC, input=saturated_input),
        float_blocks=float_blocks,
        float_layers=(),  # Any that the user named are in float anyway.
    )


def _feature_beyond_llama2(plan: Plan, source: Source) -> str | None:
    """Return a feature of this export that Llama 2's code lacks, or None if it lacks none."""
    rope = source.config.rope_parameters
    if rope["rope_type"] != "default":
        return "rope scaling"
    if rope["rope_theta"] != LLAMA2_THETA:
        return f"rope theta but {LLAMA2_THETA:.0f}, and this model's is {rope['rope_theta']:.0f}"
    if plan.feed_forward.weight:
        return "FP8"
    return None


def _uses_llama2_layout(result: Result, layout: LayoutOptions) -> bool:
    """Return whether the export is in Llama 2's layout rather than Llama 3's.

    `auto` picks Llama 2's if that code can run this model, its tokenizer included.
    """
    if layout.meta_layout != "auto":
        return layout.meta_layout == "llama2"
    tokenizer = result.source.side_files().get(TOKENIZER)
    if tokenizer is None or not is_sentencepiece(tokenizer):
        return False
    return _feature_beyond_llama2(result.plan, result.source) is None


def files(result: Result, layout: LayoutOptions) -> Files:
    """Return the export's files: the shards, any FP8 scales, the small files and the checklist."""
    shards = layout.shards
    llama2 = _uses_llama2_layout(result, layout)

    weight_files: Files = {}
    for rank in range(shards):
        tensors = partial(_shard_tensors, rank=rank, shards=shards, llama2=llama2)
        weight_files[shard_name(rank)] = partial(result.write_pth, tensors=tensors)
        if result.plan.feed_forward.weight:
            scales = partial(_fp8_scales, rank=rank, shards=shards)
            weight_files[_scales_file(rank)] = partial(result.write_pth, tensors=scales)

    other_files = small_files(result.source, shards, llama2)
    checked = [*weight_files, *(name for name in (PARAMS, TOKENIZER) if name in other_files)]
    return {**weight_files, **other_files, CHECKLIST: partial(write_checklist, sorted(checked))}


def next_steps(result: Result, layout: LayoutOptions, folder: Path) -> list[str]:
    """Return lines for the user on how to load the shards in Meta's code."""
    lines = [_loading_advice(result, layout, folder)]
    if result.plan.feed_forward.weight:
        lines.append(
            "Ask for the quantization mode `fp8_mixed`, with one process per shard. Without it, "
            "Meta's code takes the FP8 codes for weights and reports no error."
        )
    if result.source.config.rope_parameters.get("factor", META_ROPE_FACTOR) != META_ROPE_FACTOR:
        lines.append(
            f"{PARAMS} is as Meta ships it for Llama 3.2: `use_scaled_rope` stands for a factor of "
            f"32 at this size, though llama-models takes {META_ROPE_FACTOR:g} for every model."
        )
    if not (folder / TOKENIZER).exists():
        lines.append(f"This model has no {TOKENIZER}. Tokenize with transformers.")
    return lines


def _loading_advice(result: Result, layout: LayoutOptions, folder: Path) -> str:
    """Return a line that names the entry point of Meta's code that can load this export."""
    launch = f"under `torchrun --nproc_per_node {layout.shards}`"
    if _uses_llama2_layout(result, layout):
        if piece_count(folder / TOKENIZER) == result.arch.vocab_size:
            return f"Llama 2 layout: load it with `Llama.build` of meta-llama/llama, {launch}."
        return (
            f"Llama 2 layout: load it into `Transformer` of meta-llama/llama, {launch}. "
            f"`Llama.build` needs a SentencePiece {TOKENIZER} of the vocabulary's size."
        )
    if result.arch.vocab_size == LLAMA3_VOCAB:
        return f"Llama 3 layout: load it with `Llama3.build` of llama-models, {launch}."
    return (
        f"Llama 3 layout: load it into `llama_models.llama3.model.Transformer`, {launch}. "
        "`Llama3.build` takes only Llama 3's own vocabulary."
    )


def contents(folder: Path) -> Iterable[Entry]:
    """List the tensors in the shards and in the files of FP8 scales."""
    return list_tensor_files([*folder.glob("*.pth"), *folder.glob("fp8_scales_*.pt")])


def read_back(folder: Path, shapes: Result, layout: LayoutOptions) -> BlockReader:
    """Return a function that reads one block from all the shards, dequantized and joined."""
    ranks = open_ranks(folder, shapes.arch.blocks)

    @cache
    def open_scales(rank: int) -> Checkpoint:
        return open_file(folder / _scales_file(rank))

    def read(block: int | None) -> NamedTensors:
        if block is None or not shapes.format(block, "down").weight:
            return read_joined(ranks, shapes.arch, block)
        float_ranks = []
        for rank, shard in enumerate(ranks):
            dequantized = _dequantize_feed_forward(shard, open_scales(rank), block, rank)
            float_ranks.append(ChainMap(dequantized, shard))
        return read_joined(float_ranks, shapes.arch, block)

    return read


def _dequantize_feed_forward(
    shard: Checkpoint, scales: Checkpoint, block: int, rank: int
) -> Checkpoint:
    """Return the real values of one block's three FP8 matrices in a shard, under Meta's names."""
    dequantized = {}
    for role in _FP8_ROLES:
        name = BLOCK[role].name(block)
        row_scales = scales[_scale_key(block, role, rank)].read(ALL_ROWS)
        values = decode(shard[name].read(ALL_ROWS), row_scales[:, None])
        dequantized[name] = Stored(tuple(values.shape), values.dtype, values.__getitem__)
    return dequantized


def _shard_tensors(result: Result, rank: int, shards: int, llama2: bool) -> NamedTensors:
    """Yield all the tensors of one rank's shard."""
    yield from outer_tensors(result, rank, shards, llama2)
    yield from block_tensors(result, range(result.arch.blocks), rank, shards)


def _fp8_scales(result: Result, rank: int, shards: int) -> NamedTensors:
    """Yield the scale of each row of one rank's FP8 matrices.

    Every rank holds a part of each row of the down projection, and Meta's script scales those parts
    separately. We give all ranks the whole row's scale, so the weights don't depend on `shards`.
    """
    for index in range(1, result.arch.blocks - 1):
        weights = result.block(index).weights
        for role in _FP8_ROLES:
            scale = weights[role].scale
            assert scale is not None
            rows = shard_slice(len(scale), rank, shards) if BLOCK[role].axis == 0 else ALL_ROWS
            yield _scale_key(index, role, rank), scale[rows, 0]


def _scales_file(rank: int) -> str:
    return f"fp8_scales_{rank}.pt"


def _scale_key(block: int, role: str, rank: int) -> str:
    return f"{block}_{BLOCK[role].module}_{rank}"


WRITER = Writer(
    resolve=resolve,
    files=files,
    next_steps=next_steps,
    contents=contents,
    read_back=read_back,
    layout_options=("shards", "meta_layout"),
    written_last=(CHECKLIST,),
)
