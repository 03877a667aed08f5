"""What Meta's shards and Tenstorrent's chunks share: the model, its tensors and small files."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from math import lcm
from pathlib import Path

from distquant.base.files import write_json
from distquant.base.tensorfile import NamedTensors
from distquant.errors import UserError
from distquant.model.architecture import Architecture
from distquant.model.families import LLAMA
from distquant.model.formats.checkpoint import ALL_ROWS, Stored
from distquant.model.formats.meta.params import (
    META_ROPE_FACTOR,
    PARAMS,
    SOURCE_CONFIG,
    make_params,
    scaled_rope,
)
from distquant.model.formats.meta.tensors import (
    BLOCK,
    KV,
    OUTER,
    PLACES,
    ROTATED,
    join,
    to_meta_order,
)
from distquant.model.formats.meta.tokenizer import TOKENIZER, derive_ranks
from distquant.model.source import Source
from distquant.quant.plan import Plan
from distquant.store.result import TABLES, Result
from distquant.writers import Files
from distquant.writers.common import portable_config, refuse_kv_cache, row_slices
from distquant.writers.side_files import copied_companions

# Families are listed by name, since others have the same tensors and compute something else.
_MODEL_TYPES = ("llama", "mistral", "qwen2")


def check_model(target: str, plan: Plan, source: Source) -> None:
    if lack := next(_inexpressible(source), None):
        raise UserError(
            f"The {target} target can't express this model: Meta's format has no {lack}. Export "
            "it as hf, or use a plain Llama."
        )
    refuse_kv_cache(target, plan)


def _inexpressible(source: Source) -> Iterator[str]:
    arch, config = source.arch, source.config
    if arch.model_type not in _MODEL_TYPES:
        yield f"`{arch.model_type}` blocks"
    if any(name.endswith(".bias") for name in source.checkpoint):
        yield "biases"
    if arch.heads * arch.head_dim != arch.hidden_size:
        yield f"head size other than width / heads (this one's is {arch.head_dim})"
    if config.hidden_act not in ("silu", "swish"):
        yield f"`{config.hidden_act}` activation"
    window = getattr(config, "sliding_window", None)
    if arch.model_type != "llama" and window and window < arch.max_positions:
        yield "sliding window"
    rope = {"partial_rotary_factor": 1.0} | config.rope_parameters
    if rope["partial_rotary_factor"] != 1:
        yield "partial rotary embedding"
    for key, value in scaled_rope(arch.hidden_size, arch.blocks).items():
        allowed = (value, META_ROPE_FACTOR) if key == "factor" else (value,)
        if rope["rope_type"] != "default" and rope.get(key) not in allowed:
            yield f"rope scaling with {key} {rope.get(key)}, only {allowed[-1]}"


def small_files(source: Source, shards: int = 1, llama2: bool = False) -> Files:
    """params.json and the tokenizer, and what it takes to convert the folder back."""
    params = make_params(source.arch, source.config, lcm(source.arch.kv_heads, shards), llama2)
    config = portable_config(source)
    written: Files = {
        PARAMS: partial(write_json, content=params),
        SOURCE_CONFIG: partial(write_json, content={"params": params, "config": config}),
    }
    companions = source.companions()
    written |= copied_companions(source)
    derivable = TOKENIZER not in companions and "tokenizer.json" in companions
    if derivable and (ranks := derive_ranks(companions["tokenizer.json"])):
        written[TOKENIZER] = partial(Path.write_bytes, data=ranks)
    return written


def outer_tensors(
    result: Result, rank: int = 0, shards: int = 1, llama2: bool = False
) -> NamedTensors:
    """One rank's embedding, final norm and head. A tied head is written too: loaders need it."""
    for role in TABLES:
        if llama2 and role == "embedding":
            columns = share(result.arch.hidden_size, rank, shards)
            chunks = (chunk.values[:, columns] for chunk in result.table(role))
        else:
            rows = range(result.arch.vocab_size)[share(result.arch.vocab_size, rank, shards)]
            chunks = (chunk.values for chunk in result.table(role, rows))
        yield from ((OUTER[role].name(), chunk) for chunk in chunks)
    yield from result.outer_module("final_norm", OUTER["final_norm"].module)


def block_tensors(
    result: Result, blocks: Iterable[int], rank: int = 0, shards: int = 1
) -> NamedTensors:
    """One rank's part of these blocks: floats, or FP8 codes."""
    arch = result.arch
    for index in blocks:
        # With nothing stored, ask the source for this rank's rows alone: it may have to join
        # or cast what it reads.
        block = None if result.folder is None else result.block(index)
        for role, place in BLOCK.items():
            for rows in _rows_of(arch, role, rank, shards):
                if block is None:
                    module = LLAMA.norms.get(role) or LLAMA.module_of(role)
                    values = result.source.read(f"{LLAMA.blocks}.{index}.{module}.weight", rows)
                elif place.axis is None:
                    values = block.others[f"{role}.weight"]
                else:
                    values = block.weights[role].values[rows]
                if place.axis == 1:
                    values = values[:, share(values.shape[1], rank, shards)]
                if role in ROTATED:
                    values = to_meta_order(values, arch.head_dim)
                yield place.name(index), values


def share(size: int, rank: int, shards: int) -> slice:
    return slice(size * rank // shards, size * (rank + 1) // shards)


def _rows_of(arch: Architecture, role: str, rank: int, shards: int) -> list[slice]:
    if BLOCK[role].axis != 0:
        return [ALL_ROWS]
    if role not in KV:
        return [share(arch.hidden_size if role == "q" else arch.intermediate_size, rank, shards)]
    stored = lcm(arch.kv_heads, shards)
    if stored == arch.kv_heads:
        return [share(stored * arch.head_dim, rank, shards)]
    # Heads repeat in place (0, 0, 1, 1), so that each query head still meets its own.
    heads = [n * arch.kv_heads // stored for n in range(stored)[share(stored, rank, shards)]]
    return [slice(head * arch.head_dim, (head + 1) * arch.head_dim) for head in heads]


def read_joined(
    ranks: Sequence[Mapping[str, Stored]], arch: Architecture, block: int | None
) -> NamedTensors:
    copies = lcm(arch.kv_heads, len(ranks)) // arch.kv_heads
    for role in OUTER if block is None else BLOCK:
        parts = [tensors[PLACES[role].name(block)] for tensors in ranks]
        whole = join(role, parts, arch.hidden_size, arch.head_dim, copies)
        chunks = row_slices(whole.shape) if role in TABLES else [ALL_ROWS]
        yield from ((f"{role}.weight", whole.read(rows)) for rows in chunks)
