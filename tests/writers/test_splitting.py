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
    """With `nested`, the ranks divide the KV heads or are a multiple of them."""
    heads = draw(st.sampled_from([12, 6, 4, 1]))
    kv_heads, ranks = draw(divisors(heads)), draw(divisors(heads))
    if nested and max(kv_heads, ranks) % min(kv_heads, ranks):
        ranks = heads
    return heads, kv_heads, ranks


def architecture(heads=1, kv_heads=1, ffn_width=1, vocab=1):
    sizes = {"hidden_size": 2 * heads, "embedding_size": 2 * heads, "max_positions": 1}
    sizes |= {"heads": heads, "kv_heads": kv_heads, "intermediate_size": ffn_width}
    sizes |= {"flows": (), "outside": (), "tables": (), "state_size": 2 * heads}
    return Architecture(
        model_type="llama", family=LLAMA, layouts=(), head_dim=2, vocab_size=vocab, **sizes
    )


@given(heads_and_ranks(nested=True), st.integers(1, 50))
def test_each_query_head_is_on_one_rank_with_its_kv_head(sizes, ffn_share):
    heads, kv_heads, tp = sizes
    arch = architecture(heads, kv_heads, ffn_share * tp)
    for role, width in (("q", 2 * heads), ("o", 2 * heads), ("down", ffn_share * tp)):
        held = [
            n for part in range(tp) for n in range(width)[names.rank_channels(arch, role, tp, part)]
        ]
        assert held == list(range(width))
    for part in range(tp):
        queries = range(2 * heads)[names.rank_channels(arch, "q", tp, part)]
        needed = sorted({channel // 2 // (heads // kv_heads) for channel in queries})
        keys = range(2 * kv_heads)[names.rank_channels(arch, "k", tp, part)]
        assert list(keys) == [2 * head + channel for head in needed for channel in (0, 1)]


@given(st.integers(1, 3000), st.integers(1, 64))
def test_ranks_share_a_table_equally_and_pad_only_its_end(vocab, tp):
    parts = [names.table_rows(architecture(vocab=vocab), "head", tp, part) for part in range(tp)]
    slots = [slot for rows, padding in parts for slot in (*rows, *[None] * padding)]
    assert slots == [*range(vocab), *[None] * (-vocab % tp)]
    assert len({len(rows) + padding for rows, padding in parts}) == 1


@given(
    st.sampled_from(["q", "k", "v", "o", "up", "down"]),
    st.tuples(st.integers(1, 4), st.integers(1, 3), st.integers(1, 3)),
    st.data(),
)
def test_any_rows_of_joined_shards_are_the_wholes(role, sizes, data):
    shards, heads_each, half_head = sizes
    width = shards * heads_each * 2 * half_head
    whole = torch.arange(width * width).view(width, width)
    stored = to_meta_order(whole, 2 * half_head) if role in "qk" else whole
    parts = stored.chunk(shards, 1 if role in ("o", "down") else 0)
    parts = [Stored(tuple(part.shape), part.dtype, part.__getitem__) for part in parts]
    start, stop = sorted(data.draw(st.tuples(st.integers(0, width), st.integers(0, width))))
    rows = slice(start, stop, data.draw(st.integers(1, 5)))
    assert torch.equal(join(role, parts, width, 2 * half_head).read(rows), whole[rows])


def split_model(scratch, target, layout, name, heads, kv_heads, **sizes):
    """Save a model, write it in float, and check that the writer's reader merges it again."""
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    model = models.random_model(name, hidden_size=4 * heads, **sizes)
    model.save_pretrained(scratch / "model")
    source, writer = open_source(locate(str(scratch / "model"))), writer_for(target)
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
def test_any_ranks_compute_what_the_model_does(name, heads, sizes):
    (*heads, tp), (pp, depth, ffn_share, vocab) = heads, sizes
    layout = LayoutOptions(tp=tp, pp=1 if name == "phi3" else pp)
    sizes = {"num_hidden_layers": pp * depth, "intermediate_size": 4 * ffn_share * tp}
    tokens = torch.arange(9)[None] * 7 % vocab
    with TemporaryDirectory() as name_of_scratch:
        scratch = Path(name_of_scratch)
        model = split_model(
            scratch, "tensorrt-llm", layout, name, *heads, vocab_size=vocab, **sizes
        )
        assert relative_error(engine_logits(scratch / "out", tokens), model(tokens).logits) < 1e-4


@settings(max_examples=20)
@given(heads_and_ranks(nested=False), st.integers(1, 5), st.sampled_from(["llama3", "llama2"]))
@pytest.mark.slow
def test_any_shards_merge_into_the_model(heads, share, meta_layout):
    heads, kv_heads, shards = heads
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
    # Meta's code gives each of a shard's KV heads an equal run of that shard's query heads.
    held = torch.cat([file["layers.0.attention.wv.weight"] for file in files]).view(
        -1, 4, 4 * heads
    )
    own = model.model.layers[0].self_attn.v_proj.weight.view(kv_heads, 4, -1)
    assert len(held) % shards == 0
    assert torch.equal(*(v.repeat_interleave(heads // len(v), 0) for v in (held, own)))
