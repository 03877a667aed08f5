"""Meta's model-parallel shards, in float or in the FP8 layout of Llama 3.1 405B."""

from collections import ChainMap
from collections.abc import Iterable
from dataclasses import replace
from functools import cache, partial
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
    share,
    small_files,
)

_FP8_ROLES = ("gate", "down", "up")
_INPUT_CEILING = 1200.0  # Meta's loader saturates activations here


def resolve(plan: Plan, source: Source, layout: LayoutOptions) -> Plan:
    check_model("meta", plan, source)
    _check_shards(source, layout.shards)
    remedy = "For smoothed weights, give meta:float --smooth all."
    check_scheme("meta", plan, (FP8_DYNAMIC, FLOAT), remedy)
    if plan.attention.scheme == FP8_DYNAMIC:
        plan = _fp8_plan(plan, source.arch)
    if layout.meta_layout == "llama2" and (lack := _llama2_lacks(plan, source)):
        raise UserError(f"Meta's Llama 2 code has no {lack}. Use --meta-layout llama3.")
    return plan


def _check_shards(source: Source, shards: int) -> None:
    arch = source.arch
    sizes = {
        "heads": arch.heads,
        "feed-forward width": arch.intermediate_size,
        "vocabulary": arch.vocab_size,
    }
    if odd := [f"{name} ({size})" for name, size in sizes.items() if size % shards]:
        valid = [n for n in range(1, 101) if not any(size % n for size in sizes.values())]
        raise UserError(
            f"--shards {shards} doesn't divide this model's {' or '.join(odd)}. Use one of "
            f"{', '.join(map(str, valid))}."
        )


def _fp8_plan(plan: Plan, arch: Architecture) -> Plan:
    """Meta's loader expects FP8 in the feed-forward of all but the first and last block."""
    if (blocks := arch.blocks) < 3:
        raise UserError(
            "Meta's FP8 layout keeps the first and last block in float, and this model has no "
            "others. Use meta:float."
        )
    layer = replace(FP8_DYNAMIC, input=InputFormat("fp8", "token", ceiling=_INPUT_CEILING))
    middle = ((i, linear) for i, linear in arch.linears() if 0 < i < blocks - 1)
    if any(linear.kind == "feed_forward" and plan.spares(i, linear) for i, linear in middle):
        raise UserError(
            "Meta's loader takes the feed-forward of every block but the first and last as FP8. "
            "Leave out --keep-float, or use hf:fp8-dynamic."
        )
    plan = replace(plan, attention=FLOAT, feed_forward=layer)
    return replace(plan, float_blocks=(0, blocks - 1), float_layers=())  # those named are float


def _llama2_lacks(plan: Plan, source: Source) -> str | None:
    rope = source.config.rope_parameters
    if rope["rope_type"] != "default":
        return "rope scaling"
    if rope["rope_theta"] != LLAMA2_THETA:
        return f"rope theta but {LLAMA2_THETA:.0f}, and this model's is {rope['rope_theta']:.0f}"
    return "FP8" if plan.feed_forward.weight else None


def _is_llama2(result: Result, layout: LayoutOptions) -> bool:
    """`auto` picks Llama 2's layout if its code can run this model, tokenizer included."""
    if layout.meta_layout != "auto":
        return layout.meta_layout == "llama2"
    path = result.source.companions().get(TOKENIZER)
    return bool(path and is_sentencepiece(path)) and not _llama2_lacks(result.plan, result.source)


def files(result: Result, layout: LayoutOptions) -> Files:
    shards, llama2 = layout.shards, _is_llama2(result, layout)
    weights: Files = {}
    for rank in range(shards):
        weights[shard_name(rank)] = partial(_write_shard, result, rank, shards, llama2)
        if result.plan.feed_forward.weight:
            weights[_scales_name(rank)] = partial(
                result.write_pth, tensors=partial(_scales, rank=rank, shards=shards)
            )
    small = small_files(result.source, shards, llama2)
    listed = sorted([*weights, *(name for name in (PARAMS, TOKENIZER) if name in small)])
    return weights | small | {CHECKLIST: partial(write_checklist, listed)}


def next_steps(result: Result, layout: LayoutOptions, folder: Path) -> list[str]:
    launch = f"under `torchrun --nproc_per_node {layout.shards}`"
    llama2 = _is_llama2(result, layout)
    if llama2 and piece_count(folder / TOKENIZER) == result.arch.vocab_size:
        lines = [f"Llama 2 layout: load it with `Llama.build` of meta-llama/llama, {launch}."]
    elif llama2:
        lines = [
            f"Llama 2 layout: load it into `Transformer` of meta-llama/llama, {launch}. "
            f"`Llama.build` needs a SentencePiece {TOKENIZER} of the vocabulary's size."
        ]
    elif result.arch.vocab_size == LLAMA3_VOCAB:
        lines = [f"Llama 3 layout: load it with `Llama3.build` of llama-models, {launch}."]
    else:
        lines = [
            f"Llama 3 layout: load it into `llama_models.llama3.model.Transformer`, {launch}. "
            "`Llama3.build` takes only Llama 3's own vocabulary."
        ]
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


def contents(folder: Path) -> Iterable[Entry]:
    return list_tensor_files([*folder.glob("*.pth"), *folder.glob("fp8_scales_*.pt")])


def read_back(folder: Path, shapes: Result, layout: LayoutOptions) -> BlockReader:
    ranks = open_ranks(folder, shapes.arch.blocks)
    scales = cache(lambda rank: open_file(folder / _scales_name(rank)))

    def read(block: int | None) -> NamedTensors:
        if block is None or not shapes.format(block, "down").weight:
            return read_joined(ranks, shapes.arch, block)
        decoded = [
            ChainMap(_decoded(tensors, scales(rank), block, rank), tensors)
            for rank, tensors in enumerate(ranks)
        ]
        return read_joined(decoded, shapes.arch, block)

    return read


def _decoded(tensors: Checkpoint, scales: Checkpoint, block: int, rank: int) -> Checkpoint:
    decoded = {}
    for role in _FP8_ROLES:
        name = BLOCK[role].name(block)
        scale = scales[_scale_key(block, role, rank)].read(ALL_ROWS)
        values = decode(tensors[name].read(ALL_ROWS), scale[:, None])
        decoded[name] = Stored(tuple(values.shape), values.dtype, values.__getitem__)
    return decoded


def _write_shard(result: Result, rank: int, shards: int, llama2: bool, path: Path) -> None:
    def tensors(view: Result) -> NamedTensors:
        yield from outer_tensors(view, rank, shards, llama2)
        yield from block_tensors(view, range(view.arch.blocks), rank, shards)

    result.write_pth(path, tensors)


def _scales_name(rank: int) -> str:
    return f"fp8_scales_{rank}.pt"


def _scale_key(block: int, role: str, rank: int) -> str:
    return f"{block}_{BLOCK[role].module}_{rank}"


def _scales(result: Result, rank: int, shards: int) -> NamedTensors:
    """Each rank has its own scales for w2, whose rows are cut across ranks. We give all the same
    ones, so that the weights don't depend on the shard count."""
    for index in range(1, result.arch.blocks - 1):
        weights = result.block(index).weights
        for role in _FP8_ROLES:
            scale = weights[role].scale
            assert scale is not None
            rows = share(len(scale), rank, shards) if BLOCK[role].axis == 0 else ALL_ROWS
            yield _scale_key(index, role, rank), scale[rows, 0]


WRITER = Writer(
    resolve=resolve,
    files=files,
    next_steps=next_steps,
    contents=contents,
    read_back=read_back,
    layout_options=("shards", "meta_layout"),
    written_last=(CHECKLIST,),
)
