"""Splitting a model for ranks and merging it again, at sizes that Hypothesis chooses."""

from pathlib import Path
from tempfile import TemporaryDirectory

import models
import pytest
import torch
from helpers import relative_error
from hypothesis import given, settings
from hypothesis import strategies as st
from tensorrt_llm_runner import engine_logits

from distquant.config import LayoutOptions
from distquant.model.architecture import Architecture
from distquant.model.families import LLAMA
from distquant.model.formats.checkpoint import Stored
from distquant.model.formats.hub import locate
from distquant.model.formats.meta.tensors import join, to_meta_order
from distquant.model.opening import open_source
from distquant.quant.plan import recipe_plan
from distquant.store.result import Result
from distquant.writers import writer_for
from distquant.writers.tensorrt_llm import names
from distquant.writers.verification import check_units


def divisors(number):
    return st.sampled_from([n for n in range(1, number + 1) if number % n == 0])


@st.composite
def heads_and_ranks(draw, nested):
    """Draw numbers of heads, KV heads and ranks.

    With `nested`, the ranks divide the KV heads or are a multiple of them.
    """
    heads = draw(st.sampled_from([12, 6, 4, 1]))
    kv_heads = draw(divisors(heads))
    ranks = draw(divisors(heads))
    if nested and max(kv_heads, ranks) % min(kv_heads, ranks):
        ranks = heads
    return heads, kv_heads, ranks


def architecture(heads=1, kv_heads=1, ffn_width=1, vocab=1):
    """Return the sizes of a Llama with no blocks, whose heads have two channels each."""
    return Architecture(
        model_type="llama",
        family=LLAMA,
        layouts=(),
        flows=(),
        outside=(),
        tables=(),
        hidden_size=2 * heads,
        embedding_size=2 * heads,
        state_size=2 * heads,
        intermediate_size=ffn_width,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=2,
        vocab_size=vocab,
        max_positions=1,
    )


@given(heads_and_ranks(nested=True), st.integers(1, 50))
def test_each_query_head_is_on_one_rank_with_its_kv_head(sizes, ffn_share):
    heads, kv_heads, tp = sizes
    arch = architecture(heads, kv_heads, ffn_share * tp)
    for role, width in (("q", 2 * heads), ("o", 2 * heads), ("down", ffn_share * tp)):
        channels = []
        for tp_rank in range(tp):
            channels += range(width)[names.rank_channels(arch, role, tp, tp_rank)]
        assert channels == list(range(width))

    for tp_rank in range(tp):
        query_channels = range(2 * heads)[names.rank_channels(arch, "q", tp, tp_rank)]
        needed_heads = {channel // 2 // (heads // kv_heads) for channel in query_channels}
        needed_channels = [
            channel for channel in range(2 * kv_heads) if channel // 2 in needed_heads
        ]
        key_channels = range(2 * kv_heads)[names.rank_channels(arch, "k", tp, tp_rank)]
        assert list(key_channels) == needed_channels


@given(st.integers(1, 3000), st.integers(1, 64))
def test_ranks_share_a_table_equally_and_pad_only_its_end(vocab, tp):
    arch = architecture(vocab=vocab)
    stored_rows = []  # None stands for a row of padding.
    rank_sizes = set()
    for tp_rank in range(tp):
        rows, padding = names.table_rows(arch, "head", tp, tp_rank)
        stored_rows += list(rows) + [None] * padding
        rank_sizes.add(len(rows) + padding)
    total_padding = -vocab % tp
    assert stored_rows == list(range(vocab)) + [None] * total_padding
    assert len(rank_sizes) == 1


@given(
    st.sampled_from(["q", "k", "v", "o", "up", "down"]),
    st.tuples(st.integers(1, 4), st.integers(1, 3), st.integers(1, 3)),
    st.data(),
)
def test_any_rows_of_joined_shards_are_the_wholes(role, sizes, data):
    shards, heads_per_shard, half_head = sizes
    width = shards * heads_per_shard * 2 * half_head
    whole = torch.arange(width * width).view(width, width)
    stored = to_meta_order(whole, 2 * half_head) if role in ("q", "k") else whole
    parts = stored.chunk(shards, 1 if role in ("o", "down") else 0)
    parts = [Stored(tuple(part.shape), part.dtype, part.__getitem__) for part in parts]
    start, stop = sorted(data.draw(st.tuples(st.integers(0, width), st.integers(0, width))))
    rows = slice(start, stop, data.draw(st.integers(1, 5)))
    assert torch.equal(join(role, parts, width, 2 * half_head).read(rows), whole[rows])


def split_model(scratch, target, layout, name, heads, kv_heads, **sizes):
    """Save a model, write it in float, and check that the writer's reader merges it again."""
    model = models.random_model(
        name,
        hidden_size=4 * heads,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        **sizes,
    )
    model.save_pretrained(scratch / "model")
    source = open_source(locate(str(scratch / "model")))
    writer = writer_for(target)
    result = Result(source, writer.resolve(recipe_plan("float"), source, layout))
    for file, write in writer.files(result, layout).items():
        (scratch / "out" / file).parent.mkdir(parents=True, exist_ok=True)
        write(scratch / "out" / file)
    assert check_units(target, result, layout, scratch / "out", [None, *range(source.arch.blocks)])
    return model


@settings(max_examples=20)
@given(
    st.sampled_from(["mixtral", "llama-biased-tied", "gemma", "phi3"]),
    heads_and_ranks(nested=True),
    st.tuples(st.integers(1, 2), st.integers(1, 2), st.integers(1, 5), st.integers(2, 40)),
)
@pytest.mark.slow
def test_any_ranks_compute_what_the_model_does(name, counts, sizes):
    heads, kv_heads, tp = counts
    pp, depth, ffn_share, vocab = sizes
    layout = LayoutOptions(tp=tp, pp=1 if name == "phi3" else pp)
    sizes = {"num_hidden_layers": pp * depth, "intermediate_size": 4 * ffn_share * tp}
    tokens = torch.arange(9)[None] * 7 % vocab
    with TemporaryDirectory() as name_of_scratch:
        scratch = Path(name_of_scratch)
        model = split_model(
            scratch, "tensorrt-llm", layout, name, heads, kv_heads, vocab_size=vocab, **sizes
        )
        assert relative_error(engine_logits(scratch / "out", tokens), model(tokens).logits) < 1e-4


@settings(max_examples=20)
@given(heads_and_ranks(nested=False), st.integers(1, 5), st.sampled_from(["llama3", "llama2"]))
@pytest.mark.slow
def test_any_shards_merge_into_the_model(counts, share, meta_layout):
    heads, kv_heads, shards = counts
    layout = LayoutOptions(shards=shards, meta_layout=meta_layout)
    sizes = {"intermediate_size": share * shards, "vocab_size": (share + 1) * shards}
    with TemporaryDirectory() as name_of_scratch:
        scratch = Path(name_of_scratch)
        model = split_model(
            scratch, "meta", layout, "llama", heads, kv_heads, num_hidden_layers=1, **sizes
        )
        files = [torch.load(path) for path in sorted(scratch.glob("out/*.pth"))]
        merged = open_source(locate(str(scratch / "out")))
        assert len(files) == shards and merged.arch.kv_heads == kv_heads
        for name, tensor in model.state_dict().items():
            assert torch.equal(merged.read(name), tensor), name

    # Meta's code gives each of a shard's KV heads an equal share of that shard's query heads.
    stored_values = torch.cat([file["layers.0.attention.wv.weight"] for file in files])
    stored_heads = stored_values.view(-1, 4, 4 * heads)
    models_heads = model.model.layers[0].self_attn.v_proj.weight.view(kv_heads, 4, -1)
    assert len(stored_heads) % shards == 0
    stored_by_query = stored_heads.repeat_interleave(heads // len(stored_heads), 0)
    models_by_query = models_heads.repeat_interleave(heads // kv_heads, 0)
    assert torch.equal(stored_by_query, models_by_query)
