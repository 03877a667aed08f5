"""Spans: the same bytes, and a default that no further GPU makes slower."""

import gc
import json
import weakref
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from helpers import digests, distquant
from hypothesis import given
from hypothesis import strategies as st
from ring_case import evaluate, quantize

from distquant.config import WorkerOptions
from distquant.engine.memory import Capacity, check_memory, needs_of
from distquant.engine.pool import check_workers, plan_ring, pool_size
from distquant.engine.saving import Saver
from distquant.engine.timing import BlockTime, quickest, ring_seconds
from distquant.errors import UserError
from distquant.model.formats.hub import locate
from distquant.model.opening import open_source
from distquant.model.runner import Runner
from distquant.model.stepping import Stepper
from distquant.quant.batches import TokenCounts
from distquant.quant.plan import recipe_plan
from distquant.store.run import read_run

H100 = Capacity(host=120 * 10**9, gpus=80 * 10**9)
LLAMA_8B = {"model_type": "llama", "dtype": "bfloat16", "intermediate_size": 14336}
LLAMA_8B |= {"num_key_value_heads": 8, "vocab_size": 128256}


@pytest.mark.parametrize("flags", [(), ("--rounding", "best")], ids=["nearest", "best"])
def test_no_byte_changes_with_the_span(flags, tiny, text_file, tmp_path):
    scores = set()
    for span in (1, 2, 9):
        out = tmp_path / str(span)
        distquant(*quantize(tiny(), text_file, out, "--samples", 8, "--span", span, *flags))
        assert all(digests(out / n) == digests(tmp_path / "1" / n) for n in ("results", "exports"))
        scores.add(distquant(*evaluate(out, text_file, "--span", span)).out)
    assert len(scores) == 1


seconds = st.floats(0.01, 10)


@given(st.builds(BlockTime, *[seconds] * 5, st.integers(1, 200)), st.integers(1, 80))
def test_another_gpu_never_makes_the_estimate_longer(time, blocks):
    shapes = (quickest(time, blocks, range(1, gpus + 1), range(1, 5)) for gpus in range(1, 10))
    estimates = [ring_seconds(time, blocks, *shape) for shape in shapes]
    assert all(more <= fewer for fewer, more in pairwise(estimates))


@pytest.fixture(scope="module")
def needs_for(tmp_path_factory):
    folder = tmp_path_factory.mktemp("8b")
    (folder / "config.json").write_text(json.dumps(LLAMA_8B))
    source = open_source(locate(str(folder)), weights=False)
    return lambda plan: needs_of(source, [plan], TokenCounts(512 * 512, 2048, 512))


@pytest.fixture(scope="module")
def needs(needs_for):
    return needs_for(recipe_plan("fp8"))


def test_the_default_span_comes_from_depth_and_memory(needs):
    def shape(gpus, has=H100, **options):
        return plan_ring(WorkerOptions(**options), [has] * gpus, needs, 32)

    assert shape(1) == (1, 1) and shape(2, Capacity(10**11)) == (2, 1)
    assert ring_seconds(needs.time, 32, *shape(2)) < ring_seconds(needs.time, 32, 1, 1)
    assert ring_seconds(needs.time, 32, 2, 1) > ring_seconds(needs.time, 32, 1, 1)
    small = replace(H100, gpus=needs.gpu(2) * 5 // 4 + 1)
    assert shape(8)[1] > shape(8, small)[1] == 2
    assert shape(2, small)[0] == 1 and shape(2, small, workers=2, span=3) == (2, 3)


def test_a_short_job_starts_no_ray_for_a_second_gpu(needs_for):
    def size(most, plan, **options):
        return pool_size(WorkerOptions(**options), most, needs_for(plan), 32)

    quick, slow = recipe_plan("fp8"), recipe_plan("fp8", rounding="best")
    assert (size(2, quick), size(2, quick, workers=2), size(8, slow)) == (1, 2, 8)


def test_the_memory_check_counts_the_span_and_the_states(needs, caplog):
    check_memory(needs, small := replace(H100, gpus=needs.gpu()), 1, "n1")
    assert needs.home(H100, 1) == "device" and needs.home(small, 1) == "host"
    with pytest.raises(UserError, match=r"of GPU memory.*Lower --span"):
        check_memory(needs, small, 8, "n1")
    workers = [SimpleNamespace(capacity=H100, host="n1")] * 2
    check_workers(SimpleNamespace(workers=workers, options=WorkerOptions(), store_bytes=1), needs)
    assert "larger /dev/shm" in caplog.text


@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_a_block_is_freed_without_the_collector(name, tiny, data, tmp_path):
    def block(runner, index, tensors, *args, original=Runner.block, **options):
        assert all(weight() is None for at, weight in held if at != index)
        held.extend((index, weakref.ref(t)) for t in tensors.values())
        return original(runner, index, tensors, *args, **options)

    def save(saver, *args, original=Saver.save):
        """A block's norms go into its file as they are, so they live until that is written."""
        original(saver, *args)
        saver._thread.submit(int).result()

    held, flags = [], ("--recipe", "int8", "--rounding", "gptq", "--kv-cache", "fp8")
    gc.disable()
    try:
        with patch.object(Runner, "block", block), patch.object(Saver, "save", save):
            distquant("quantize", tiny(name), "--out", tmp_path, *data, *flags)
    finally:
        gc.enable()
    assert {at for at, _ in held} == {0, 1, 2}


def test_the_skeleton_runs_once_for_each_shape(tiny, data, tmp_path):
    counts = []
    for blocks in (2, 4):
        with patch.object(Stepper, "_pass", autospec=True, side_effect=Stepper._pass) as passes:
            flags = ("--out", tmp_path / str(blocks), *data, "--seq-len", 200, "--batch-size", 1)
            distquant("quantize", tiny(num_hidden_layers=blocks), *flags)
        counts.append(passes.call_count)
    assert counts[0] == counts[1]


def test_many_experts_get_larger_micro_batches(tiny, data, tmp_path):
    model = tiny("qwen3_moe", num_experts=32, num_hidden_layers=1)
    distquant("quantize", model, "--out", tmp_path, *data)
    assert read_run(tmp_path).calibration.batch_tokens == 512 * 32 // 2
