"""Spans change no byte, and their default length comes from the estimates of time and memory."""

import gc
import json
import weakref
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from helpers import digests, distquant
from ring_case import evaluate, quantize

from distquant.config import WorkerOptions
from distquant.engine import work
from distquant.engine.memory import Capacity, check_memory, estimate_needs
from distquant.engine.pool import check_workers, plan_ring, pool_size
from distquant.engine.saving import Saver
from distquant.engine.timing import BlockTime, quickest_shape, ring_seconds
from distquant.errors import UserError
from distquant.model.formats.hub import locate
from distquant.model.opening import open_source
from distquant.model.runner import Runner
from distquant.model.stepping import Stepper
from distquant.quant.batches import TokenCounts
from distquant.quant.feedback import STRETCH_COLUMNS, panel_columns
from distquant.quant.plan import recipe_plan
from distquant.store.run import read_run

H100 = Capacity(host=120 * 10**9, gpus=80 * 10**9)
LLAMA_8B = {
    "model_type": "llama",
    "dtype": "bfloat16",
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
LLAMA_8B_BLOCKS = 32
DEFAULT_TEXT = TokenCounts(512 * 512, 2048, 512)


@pytest.fixture(scope="module")
def llama_8b(tmp_path_factory):
    folder = tmp_path_factory.mktemp("8b")
    (folder / "config.json").write_text(json.dumps(LLAMA_8B))
    return open_source(locate(str(folder)), weights=False)


@pytest.fixture(scope="module")
def needs(llama_8b):
    return estimate_needs(llama_8b, [recipe_plan("fp8")], DEFAULT_TEXT)


@pytest.mark.parametrize("flags", [(), ("--rounding", "best")], ids=["nearest", "best"])
def test_no_byte_changes_with_the_span(flags, tiny, text_file, tmp_path):
    def outcome(span):
        run = tmp_path / str(span)
        distquant(*quantize(tiny(), text_file, run, "--samples", 8, "--span", span, *flags))
        scores = distquant(*evaluate(run, text_file, "--span", span)).out
        return digests(run / "results"), digests(run / "exports"), scores

    assert outcome(1) == outcome(2) == outcome(9)


def test_a_rings_time_is_what_its_schedule_adds_up_to():
    time = BlockTime(running=10, finishing=2, reading=3, saving=4, hand_off=5, batches=100)
    # One worker reads the first block, computes all eight, and saves the last.
    assert ring_seconds(time, blocks=8, workers=1, span=1) == 3 + 8 * 12 + 4
    # Each of two workers computes two spans of two, and hands each on. The second worker follows
    # the first by two of the 100 micro-batches.
    expected = 6 + 2 * (24 + 5) + 25 * 2 / 100 + 8
    assert ring_seconds(time, blocks=8, workers=2, span=2) == pytest.approx(expected)
    # Reading a block now takes longer than computing one, so it sets the pace.
    slow_disk = replace(time, reading=30)
    assert ring_seconds(slow_disk, blocks=8, workers=1, span=1) == 8 * 30 + 12 + 4


@pytest.mark.parametrize(
    ("hand_off", "expected_shape"),
    [(0, (4, 1)), (20, (4, 2)), (1000, (1, 1))],
    ids=["free", "slow", "slower than computing alone"],
)
def test_the_cost_of_handing_on_decides_the_workers_and_the_span(hand_off, expected_shape):
    time = BlockTime(running=10, finishing=2, reading=1, saving=1, hand_off=hand_off, batches=100)
    assert quickest_shape(time, 8, range(1, 5), range(1, 5)) == expected_shape


def test_the_default_span_comes_from_depth_and_memory(needs):
    def shape(available, capacity=H100, **options):
        return plan_ring(WorkerOptions(**options), [capacity] * available, needs, LLAMA_8B_BLOCKS)

    def seconds(workers, span):
        return ring_seconds(needs.time, LLAMA_8B_BLOCKS, workers, span)

    assert shape(1) == (1, 1)
    assert shape(2, Capacity(host=10**11)) == (2, 1)
    # A second GPU helps only with spans longer than one block.
    assert seconds(*shape(2)) < seconds(1, 1) < seconds(2, 1)

    fits_two_blocks = replace(H100, gpus=needs.gpu_bytes(span=2) * 5 // 4 + 1)
    _, roomy_span = shape(8)
    _, tight_span = shape(8, fits_two_blocks)
    assert roomy_span > tight_span == 2
    workers, _ = shape(2, fits_two_blocks)
    assert workers == 1
    assert shape(2, fits_two_blocks, workers=2, span=3) == (2, 3)


def test_a_short_job_starts_no_ray_for_a_second_gpu(llama_8b):
    def workers_started(gpus, plan, **options):
        needs = estimate_needs(llama_8b, [plan], DEFAULT_TEXT)
        return pool_size(WorkerOptions(**options), gpus, needs, LLAMA_8B_BLOCKS)

    assert workers_started(2, recipe_plan("fp8")) == 1
    assert workers_started(2, recipe_plan("fp8"), workers=2) == 2
    assert workers_started(8, recipe_plan("fp8", rounding="best")) == 8


def test_measuring_the_layers_costs_counts_as_a_backward_pass(llama_8b, needs):
    measuring = estimate_needs(llama_8b, [recipe_plan("fp8")], DEFAULT_TEXT, measures_costs=True)
    assert needs.kept == 0 < measuring.kept
    assert measuring.running > 3 * needs.running
    assert measuring.time.batches == 2 * needs.time.batches
    assert measuring.time.reading > 3 * needs.time.reading


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_estimate_of_gptq_takes_its_own_devices_panel(device, llama_8b):
    block = work.BlockWork(llama_8b, 0, DEFAULT_TEXT, on_gpu=device == "cuda")
    with patch.object(work, "panel_columns", wraps=panel_columns) as asked:
        block.finishing(recipe_plan("fp8", rounding="gptq"))
    asked.assert_called_with(STRETCH_COLUMNS, torch.device(device))


def test_the_memory_check_counts_the_span_and_the_states(needs, caplog):
    fits_one_block = replace(H100, gpus=needs.gpu_bytes(span=1))
    check_memory(needs, fits_one_block, 1, "n1")
    with pytest.raises(UserError, match=r"of GPU memory.*Lower --span"):
        check_memory(needs, fits_one_block, 8, "n1")
    assert needs.home(H100, 1) == "device"
    assert needs.home(fits_one_block, 1) == "host"

    workers = [SimpleNamespace(capacity=H100, host="n1")] * 2
    check_workers(SimpleNamespace(workers=workers, options=WorkerOptions(), store_bytes=1), needs)
    assert "larger /dev/shm" in caplog.text


@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_a_block_is_freed_without_the_garbage_collector(name, tiny, data, tmp_path):
    weights = []  # Each entry is a block's index, and a weak reference to one of its tensors.

    def build_block(runner, index, tensors, *args, original=Runner.block, **options):
        assert all(reference() is None for block, reference in weights if block != index)
        weights.extend((index, weakref.ref(tensor)) for tensor in tensors.values())
        return original(runner, index, tensors, *args, **options)

    def save_and_wait(saver, *args, original=Saver.save):
        """A block's norms go into its file as they are, so they live until that is written."""
        original(saver, *args)
        saver._thread.submit(int).result()

    flags = ("--recipe", "int8", "--rounding", "gptq", "--kv-cache", "fp8")
    gc.disable()
    try:
        with patch.object(Runner, "block", build_block), patch.object(Saver, "save", save_and_wait):
            distquant("quantize", tiny(name), "--out", tmp_path, *data, *flags)
    finally:
        gc.enable()
    assert {block for block, _ in weights} == {0, 1, 2}


def test_the_skeleton_runs_once_for_each_shape(tiny, data, tmp_path):
    def skeleton_passes(blocks):
        flags = ("--out", tmp_path / str(blocks), *data, "--seq-len", 200, "--batch-size", 1)
        with patch.object(Runner, "_pass", autospec=True, side_effect=Stepper._pass) as passes:
            distquant("quantize", tiny(num_hidden_layers=blocks), *flags)
        return passes.call_count

    assert 0 < skeleton_passes(2) == skeleton_passes(4)


def test_many_experts_get_larger_micro_batches(tiny, data, tmp_path):
    model = tiny("qwen3_moe", num_experts=32, num_hidden_layers=1)
    distquant("quantize", model, "--out", tmp_path, *data)
    assert read_run(tmp_path).calibration.batch_tokens == 512 * 32 // 2
