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
from distquant.writers.side_files import side_file_writers

# Families are listed by name, since others have the same tensors and compute something else.
_MODEL_TYPES = ("llama", "mistral", "qwen2")


def check_model(target: str, plan: Plan, source: Source) -> None:
    """Refuse a model that is not a plain Llama, and a plan that quantizes the KV cache."""
    feature = next(_unsupported_features(source), None)
    if feature:
        raise UserError(
            f"The {target} target can't express this model: Meta's format has no {feature}. Export "
            "it as hf, or use a plain Llama."
        )
    refuse_kv_cache(target, plan)


def _unsupported_features(source: Source) -> Iterator[str]:
    """Yield each feature of the model that Meta's format lacks, as a phrase to follow "has no"."""
    arch = source.arch
    config = source.config
    if arch.model_type not in _MODEL_TYPES:
        yield f"`{arch.model_type}` blocks"
        return

    if any(name.endswith(".bias") for name in source.checkpoint):
        yield "biases"
    if arch.heads * arch.head_dim != arch.hidden_size:
        yield f"head size other than width / heads (this one's is {arch.head_dim})"
    if config.hidden_act not in ("silu", "swish"):
        yield f"`{config.hidden_act}` activation"
    # Llama's code ignores a window, even if its config has one.
    window = None if arch.model_type == "llama" else config.sliding_window
    if window and window < arch.max_positions:
        yield "sliding window"

    rope = config.rope_parameters
    if rope.get("partial_rotary_factor", 1) != 1:
        yield "partial rotary embedding"
    if rope["rope_type"] != "default":
        for key, meta_value in scaled_rope(arch.hidden_size, arch.blocks).items():
            allowed = (meta_value, META_ROPE_FACTOR) if key == "factor" else (meta_value,)
            if rope.get(key) not in allowed:
                yield f"rope scaling with {key} {rope.get(key)}, only {allowed[-1]}"


def small_files(source: Source, shards: int = 1, llama2: bool = False) -> Files:
    """Return `params.json`, the tokenizer, and the files needed to convert the folder back."""
    stored_kv_heads = lcm(source.arch.kv_heads, shards)
    params = make_params(source.arch, source.config, stored_kv_heads, llama2)
    source_config = {"params": params, "config": portable_config(source)}
    file_writers: Files = {
        PARAMS: partial(write_json, content=params),
        SOURCE_CONFIG: partial(write_json, content=source_config),
        **side_file_writers(source),
    }

    # Meta's code reads only `tokenizer.model`, which can be made from a tokenizer like Llama 3's.
    side_files = source.side_files()
    if TOKENIZER not in side_files and "tokenizer.json" in side_files:
        token_ranks = derive_ranks(side_files["tokenizer.json"])
        if token_ranks:
            file_writers[TOKENIZER] = partial(Path.write_bytes, data=token_ranks)
    return file_writers


def outer_tensors(
    result: Result, rank: int = 0, shards: int = 1, llama2: bool = False
) -> NamedTensors:
    """Yield one rank's part of the embedding and the head, and the final norm.

    A tied head is written too, since the loaders need it.
    """
    arch = result.arch
    for role in TABLES:
        if llama2 and role == "embedding":
            columns = shard_slice(arch.hidden_size, rank, shards)
            chunks = (chunk.values[:, columns] for chunk in result.table(role))
        else:
            rows = range(arch.vocab_size)[shard_slice(arch.vocab_size, rank, shards)]
            chunks = (chunk.values for chunk in result.table(role, rows))
        yield from ((OUTER[role].name(), chunk) for chunk in chunks)
    yield from result.outer_module("final_norm", OUTER["final_norm"].module)


def block_tensors(
    result: Result, blocks: Iterable[int], rank: int = 0, shards: int = 1
) -> NamedTensors:
    """Yield one rank's part of these blocks under Meta's names, as floats or FP8 codes."""
    arch = result.arch
    for index in blocks:
        # If the run stores nothing, the source is asked for this rank's rows alone, since it may
        # have to join or cast all that it reads.
        block = None if result.folder is None else result.block(index)
        for role, place in BLOCK.items():
            for rows in _shard_rows(arch, role, rank, shards):
                if block is None:
                    module = LLAMA.norms.get(role) or LLAMA.module_with_role(role)
                    values = result.source.read(f"{LLAMA.blocks}.{index}.{module}.weight", rows)
                elif place.axis is None:
                    values = block.others[f"{role}.weight"]
                else:
                    values = block.weights[role].values[rows]

                if place.axis == 1:
                    values = values[:, shard_slice(values.shape[1], rank, shards)]
                if role in ROTATED:
                    values = to_meta_order(values, arch.head_dim)
                yield place.name(index), values


def shard_slice(size: int, rank: int, shards: int) -> slice:
    """Return one rank's part of an axis of this size, when `shards` ranks split it equally."""
    return slice(size * rank // shards, size * (rank + 1) // shards)


def _shard_rows(arch: Architecture, role: str, rank: int, shards: int) -> list[slice]:
    """Return the rows of a block's tensor that one rank holds, as one or more slices in order."""
    if BLOCK[role].axis != 0:
        return [ALL_ROWS]
    if role not in KV:
        total_rows = arch.hidden_size if role == "q" else arch.intermediate_size
        return [shard_slice(total_rows, rank, shards)]
    if arch.kv_heads % shards == 0:
        return [shard_slice(arch.kv_heads * arch.head_dim, rank, shards)]

    # The KV heads are repeated until the shards divide them. They repeat in place (0, 0, 1, 1), so
    # that each query head still meets its own.
    stored_heads = lcm(arch.kv_heads, shards)
    copies = stored_heads // arch.kv_heads
    slices = []
    for stored_head in range(stored_heads)[shard_slice(stored_heads, rank, shards)]:
        head = stored_head // copies
        slices.append(slice(head * arch.head_dim, (head + 1) * arch.head_dim))
    return slices


def read_joined(
    ranks: Sequence[Mapping[str, Stored]], arch: Architecture, block: int | None
) -> NamedTensors:
    """Yield a block's whole tensors by role, from each rank's part of them.

    A `block` of None gives the tensors outside the blocks, with the tables in chunks of rows.
    """
    kv_head_copies = lcm(arch.kv_heads, len(ranks)) // arch.kv_heads
    roles = OUTER if block is None else BLOCK
    for role in roles:
        parts = [shard[PLACES[role].name(block)] for shard in ranks]
        whole = join(role, parts, arch.hidden_size, arch.head_dim, kv_head_copies)
        chunks = row_slices(whole.shape) if role in TABLES else [ALL_ROWS]
        for rows in chunks:
            yield f"{role}.weight", whole.read(rows)
