"""GPTQ: its arithmetic, and its pass over the calibration text."""

import shutil
from itertools import pairwise
from unittest.mock import patch

import models
import pytest
import torch
from helpers import digests, distquant, refusal, relative_error, simulated_logits, stored_result
from ring_case import warned_once_made

from distquant.quant import feedback as feedback_module
from distquant.quant.feedback import ColumnFeedback, RowFeedback
from distquant.quant.formats import INT8_ROWS, MXFP4, NVFP4, WeightFormat
from distquant.quant.gptq import gptq_codes
from distquant.quant.hessian import Hessian
from distquant.quant.rounding import decode, global_scale_for, quantize
from distquant.quant.scales import GLOBAL_ROOM, searched_codes
from distquant.quant.stretch import Grid
from distquant.quant.weight import Weight
from distquant.store.run import read_run

FP8_ROWS = WeightFormat("fp8", "channel")
INT4 = WeightFormat("int4", "group", 32)
ASYMMETRIC_INT4 = WeightFormat("int4", "group", 32, asymmetric=True)
FORMATS = [
    INT8_ROWS,
    WeightFormat("int8", "tensor"),
    WeightFormat("fp8", "fused"),
    FP8_ROWS,
    INT4,
    ASYMMETRIC_INT4,
    WeightFormat("int8", "channel", asymmetric=True),
]
WIDTH = 160  # This is more columns than are rounded at a time.
GPTQ = ("--rounding", "gptq")


@pytest.fixture
def layer():
    """Return a matrix, and 600 correlated inputs whose channels differ in size."""
    torch.manual_seed(0)
    inputs = torch.randn(600, 24) @ torch.randn(24, WIDTH) + torch.randn(600, WIDTH)
    return torch.randn(12, WIDTH), inputs * torch.randn(WIDTH).exp()


def gptq_and_nearest(weight, inputs, fmt, smoothing=None):
    """Return a matrix's values when GPTQ rounds it, and when it is rounded to nearest."""
    nearest_codes, scale, zero_point = quantize(weight, fmt)
    columns = ColumnFeedback.of(inputs.T @ inputs, smoothing)
    codes, *_ = gptq_codes(weight, Grid(fmt, scale, zero_point), columns)
    assert codes.dtype == fmt.codes.dtype
    assert codes.float().min() >= fmt.lowest
    assert codes.float().max() <= fmt.codes.largest
    return decode(codes, scale, zero_point), decode(nearest_codes, scale, zero_point)


def output_error(values, weight, inputs):
    """Return the size of the change in a layer's outputs if `values` replace its weights."""
    return (inputs @ (values - weight).T).norm()


def share_of_equal_rows(first, second):
    """Return the share of rows in which two matrices agree.

    Sums in another order tip a few near ties, and each of those changes the rest of its row.
    """
    return torch.isclose(first, second, rtol=1e-4).all(-1).float().mean()


@pytest.mark.parametrize("fmt", FORMATS, ids=str)
def test_every_format_errs_less_on_new_inputs(layer, fmt):
    weight, inputs = layer
    calibration, new_inputs = inputs.split(500)
    gptq, nearest = gptq_and_nearest(weight, calibration, fmt)
    assert output_error(gptq, weight, new_inputs) < 0.6 * output_error(nearest, weight, new_inputs)


def test_it_is_the_papers_update_with_the_inverse_hessian(layer):
    weight, inputs = layer
    _, scale, _ = quantize(weight, INT4)
    step = decode(torch.ones_like(weight), scale)
    hessian = inputs.double().T @ inputs.double()
    power = hessian.diagonal()
    power.copy_((power + feedback_module._QUIET * power.median()) * (1 + feedback_module._DAMPING))

    expected = weight.double()
    inverse = hessian.inverse()
    for column in power.argsort(descending=True):
        rounded = (expected[:, column] / step[:, column]).round().clamp(-8, 7) * step[:, column]
        shares = inverse[column] / inverse[column, column]
        expected -= torch.outer(expected[:, column] - rounded, shares)
        inverse -= torch.outer(inverse[:, column], shares)

    gptq, _ = gptq_and_nearest(weight, inputs, INT4)
    torch.testing.assert_close(gptq, expected.float())


@pytest.mark.parametrize("fmt", [INT4, NVFP4.weight, MXFP4.weight])
def test_scales_searched_in_turn_beat_those_searched_beforehand(layer, fmt):
    _, inputs = layer
    inputs = inputs / inputs.std(0)
    weight = torch.randn(200, WIDTH)
    global_scale = None
    if fmt.has_global_scale:
        global_scale = global_scale_for(weight.abs().max(), GLOBAL_ROOM)
    # Every grid is rounded in the same order and with the same damping.
    feedback = ColumnFeedback.of(inputs.T @ inputs, None, fmt.group_size)

    def error_on(grid):
        codes, scale, _ = gptq_codes(weight, grid, feedback)
        values = decode(codes, scale)
        assert torch.equal(Weight.of(fmt, codes, scale, None, global_scale).floats(), values)
        return output_error(values, weight, inputs)

    scale_beforehand = searched_codes(weight, fmt, None, global_scale)[1]
    beforehand = error_on(Grid(fmt, scale_beforehand))
    in_turn = error_on(Grid(fmt, global_scale=global_scale))
    with_negative_scales = error_on(Grid(fmt, global_scale=global_scale, signed=True))
    assert in_turn < beforehand
    if fmt.number == "int4":  # Only its codes reach further on one side of zero.
        assert with_negative_scales < in_turn
    else:
        assert with_negative_scales == in_turn


@pytest.mark.parametrize("rows", [3, 100])
@pytest.mark.parametrize("fmt", [FP8_ROWS, INT4, ASYMMETRIC_INT4], ids=str)
def test_rows_make_up_for_each_other_where_their_gradients_agree(layer, fmt, rows):
    _, inputs = layer
    weight = torch.randn(rows, WIDTH)
    gradients = torch.randn(600, 1) @ torch.randn(1, rows).sign() + 0.1 * torch.randn(600, rows)
    columns = ColumnFeedback.of(inputs.T @ inputs)

    def rounded(matrix, row_feedback):
        _, scale, zero_point = quantize(matrix, fmt)
        return decode(*gptq_codes(matrix, Grid(fmt, scale, zero_point), columns, row_feedback))

    def cost(values):
        return (gradients @ (values - weight) @ inputs.T).norm()

    gradient_hessian = gradients.T @ gradients
    row_power = weight.square().mean(1)
    with_rows = rounded(weight, RowFeedback.of(gradient_hessian, row_power))
    assert cost(with_rows) < 0.9 * cost(rounded(weight, None))

    # Smoothing divides a producer's rows after the gradients are taken, which must change no code.
    divisor = 2.0 ** torch.randint(-2, 3, (rows,))
    row_feedback = RowFeedback.of(gradient_hessian, row_power, divisor)
    divided = rounded(weight / divisor[:, None], row_feedback)
    assert torch.equal(divided * divisor[:, None], with_rows)


@pytest.mark.parametrize("fmt", [INT4, MXFP4.weight], ids=str)
def test_the_wavefront_equals_rounding_one_chunk_of_rows_after_another(layer, fmt):
    _, inputs = layer
    weight = torch.randn(128, WIDTH)
    gradients = torch.randn(600, 8) @ torch.randn(8, 128) + torch.randn(600, 128)
    columns = ColumnFeedback.of(inputs.T @ inputs, None, fmt.group_size)
    rows = RowFeedback.of(gradients.T @ gradients, weight.square().mean(1))
    together = decode(*gptq_codes(weight, Grid(fmt), columns, rows))[rows.order[0]]

    sorted_weight = weight[rows.order[0]]
    errors = sorted_weight - together
    tile_rows = len(weight) // rows.edges[-1]
    for first_tile, end_tile in pairwise(rows.edges):
        chunk = slice(tile_rows * first_tile, tile_rows * end_tile)
        later = slice(chunk.stop, None)
        targets = sorted_weight[chunk] + rows.shares[0, chunk, later] @ errors[later]
        alone = decode(*gptq_codes(targets, Grid(fmt), columns))
        assert share_of_equal_rows(alone, together[chunk]) > 0.9


@pytest.mark.parametrize("shared", ["columns", "rows"])
@pytest.mark.parametrize("fmt", [NVFP4.weight, INT8_ROWS], ids=str)
def test_experts_that_step_together_get_the_codes_that_they_would_alone(fmt, shared):
    weights = torch.randn(3, 20, 96) * torch.tensor([1.0, 5.0, 0.1])[:, None, None]
    inputs = torch.randn(3, 50, 96)
    gradients = torch.randn(3, 50, 20)
    input_hessians = inputs.mT @ inputs
    gradient_hessians = gradients.mT @ gradients

    def rounded(experts):
        """Round one expert or all. On the `shared` side, all take the first expert's Hessian."""
        weight = weights[experts]
        input_hessian = input_hessians[0 if shared == "columns" else experts]
        gradient_hessian = gradient_hessians[0 if shared == "rows" else experts]
        columns = ColumnFeedback.of(input_hessian, None, fmt.group_size)
        rows = RowFeedback.of(gradient_hessian, torch.ones(20))
        if fmt.searched:
            peaks = weight.abs().amax((-2, -1))
            grid = Grid(fmt, global_scale=global_scale_for(peaks, GLOBAL_ROOM))
        else:
            _, scale, _ = quantize(weight, fmt)
            grid = Grid(fmt, scale)
        return decode(*gptq_codes(weight, grid, columns, rows))

    alone = torch.stack([rounded(expert) for expert in range(3)])
    assert share_of_equal_rows(rounded(...), alone) > 0.9


def test_a_hessian_of_few_tokens_is_trusted_less():
    weight = torch.randn(200, WIDTH)
    inputs = torch.randn(2000, 4) @ torch.randn(4, WIDTH) / 2 + torch.randn(2000, WIDTH)
    few = inputs[:100]
    grid = Grid(INT8_ROWS, quantize(weight, INT8_ROWS)[1])

    def error_on_new_inputs(tokens):
        feedback = ColumnFeedback.of(few.T @ few, tokens=tokens)
        values = decode(*gptq_codes(weight, grid, feedback))
        return (inputs[100:] @ (values - weight).T).norm()

    assert error_on_new_inputs(torch.tensor(len(few))) < 0.85 * error_on_new_inputs(None)


def test_smoothing_rescales_the_hessian(layer):
    weight, inputs = layer
    smoothing = 2.0 ** torch.randint(-3, 4, (WIDTH,))
    with patch.object(feedback_module, "_QUIET", 0.0):
        by_rescaled_hessian, _ = gptq_and_nearest(weight, inputs, INT8_ROWS, smoothing)
        by_smoothed_inputs, _ = gptq_and_nearest(weight, inputs / smoothing, INT8_ROWS)
    assert torch.equal(by_rescaled_hessian, by_smoothed_inputs)


def test_dead_channels_keep_their_weights(layer):
    weight, inputs = layer
    inputs[:, ::3] = 0
    gptq, nearest = gptq_and_nearest(weight, inputs, INT8_ROWS)
    assert torch.equal(gptq[:, ::3], nearest[:, ::3])
    assert not torch.equal(gptq, nearest)


@pytest.mark.parametrize("size", [0.0, 1e30])
def test_useless_hessians_give_nearest_rounding(layer, size):
    weight, inputs = layer
    gptq, nearest = gptq_and_nearest(weight, inputs * size, INT8_ROWS)
    assert torch.equal(gptq, nearest)


@pytest.mark.parametrize("tokens", [1, 5])
def test_a_singular_hessian_moves_no_weight_far(layer, tokens):
    weight, inputs = layer
    inputs = inputs[:tokens]
    gptq, nearest = gptq_and_nearest(weight, inputs, INT8_ROWS)
    assert output_error(gptq, weight, inputs) < output_error(nearest, weight, inputs)
    assert (gptq - weight).norm() < 3 * (nearest - weight).norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_the_hessian_leaves_out_padding(layer, dtype):
    _, inputs = layer
    inputs = inputs.to(dtype).view(6, 100, WIDTH)
    inputs[4:, 50:] = 1e3
    full_batch, padded_batch = inputs.split(3)
    lengths = torch.tensor([80, 3, 1])
    padding = torch.arange(100) >= lengths[:, None]

    hessian = Hessian(WIDTH, inputs.device)
    hessian.observe(full_batch.flatten(0, 1), None)
    hessian.observe(padded_batch.flatten(0, 1), padding)
    real_tokens = torch.cat([full_batch.flatten(0, 1), padded_batch[~padding]]).double()
    assert relative_error(hessian.result(), real_tokens.T @ real_tokens) < 1e-6


def test_a_huge_first_token_does_not_spoil_the_rest(layer):
    weight, inputs = layer
    inputs[0] = torch.randn(WIDTH) * 1e5
    hessian = Hessian(WIDTH, inputs.device)
    hessian.observe(inputs, None)
    nearest_codes, scale, _ = quantize(weight, INT4)
    codes, *_ = gptq_codes(weight, Grid(INT4, scale), ColumnFeedback.of(hessian.result()))

    gptq_error = output_error(decode(codes, scale), weight, inputs[1:])
    nearest_error = output_error(decode(nearest_codes, scale), weight, inputs[1:])
    assert gptq_error < 0.6 * nearest_error


@pytest.mark.parametrize(
    ("family", "export"),
    [("llama", "hf:w8"), ("falcon-7b", "npz"), ("gptj", "tensorrt-llm:int8")],
)
def test_a_model_comes_closer_to_float(tiny, data, tmp_path, family, export):
    tokens = models.some_tokens()
    float_logits = models.load(tiny(family))(tokens).logits
    errors = {}
    for rounding in ("nearest", "gptq"):
        flags = ("--export", export, "--rounding", rounding, "--samples", 40)
        distquant("quantize", tiny(family), "--out", tmp_path / rounding, *data, *flags)
        logits = simulated_logits(stored_result(tmp_path / rounding), tokens)
        errors[rounding] = relative_error(logits, float_logits)
    assert errors["gptq"] < errors["nearest"]


@pytest.fixture(scope="module")
def command(tiny, data):
    """`command(out, *flags)` gives the arguments that quantize a tiny Llama in two recipes."""
    recipes = ("--export", "hf:int8", "--export", "hf:fp8")
    return lambda out, *flags: ("quantize", tiny(), "--out", out, *data, *recipes, *flags)


@pytest.fixture(scope="module")
def finished(command, tmp_path_factory):
    """Return a run that has rounded both recipes by GPTQ, and exported them."""
    folder = tmp_path_factory.mktemp("gptq")
    with patch.object(Hessian, "result", autospec=True, side_effect=Hessian.result) as result:
        distquant(*command(folder, *GPTQ))
    # The recipes share one Hessian for each of three blocks and four sites.
    assert result.call_count == 3 * 4
    return folder


@pytest.fixture(scope="module")
def calibrated(command, tmp_path_factory):
    """Return a run that has rounded both recipes to nearest, and has no exports."""
    folder = tmp_path_factory.mktemp("nearest")
    distquant(*command(folder))
    shutil.rmtree(folder / "exports")
    return folder


def test_no_hessian_is_stored(finished, calibrated):
    assert digests(finished / "calibration") == digests(calibrated / "calibration")
    assert len(digests(finished / "results")) == len(digests(calibrated / "results"))


def test_a_later_export_makes_its_own_pass(finished, calibrated, tmp_path):
    run = shutil.copytree(calibrated, tmp_path / "run")
    write_times = {path: path.stat().st_mtime_ns for path in run.glob("calibration/block-*")}
    assert "GPTQ needs another pass" in distquant("export", run, "--to", "hf:int8", *GPTQ).err
    assert digests(run / "exports/hf-int8") == digests(finished / "exports/hf-int8")
    assert write_times == {path: path.stat().st_mtime_ns for path in write_times}
    assert "GPTQ needs" not in distquant("export", run, "--to", "hf:int8", *GPTQ).err


@pytest.mark.parametrize(("recipe", "resumes"), [("int8", True), ("fp8", False)])
def test_a_stopped_pass_resumes_only_its_own_plans(finished, calibrated, tmp_path, recipe, resumes):
    run = shutil.copytree(calibrated, tmp_path / "run")
    with warned_once_made("block-0000"):
        distquant("export", run, "--to", "hf:int8", *GPTQ, status=75)
    distquant("export", run, "--to", "hf:w8", "--smooth", "all")
    assert read_run(run).snapshot == 1
    err = distquant("export", run, "--to", f"hf:{recipe}", *GPTQ).err
    assert ("Resuming at block 2" in err) == resumes
    assert digests(run / f"exports/hf-{recipe}") == digests(finished / f"exports/hf-{recipe}")
    assert not (run / "snapshots").exists()


def test_a_damaged_block_is_made_again(command, finished, tmp_path):
    run = shutil.copytree(finished, tmp_path / "run")
    block_file = min(run.glob("results/*/block-0001.*"))
    block_file.write_bytes(b"")
    assert "GPTQ needs another pass" in distquant(*command(run, *GPTQ)).err
    assert digests(run / "results") == digests(finished / "results")


def test_imported_maxima_are_refused(tiny, calibrated, tmp_path):
    flags = ("--recipe", "int8", "--act-scales", calibrated / "calibration/act_scales.pt")
    assert "GPTQ needs text" in refusal("quantize", tiny(), "--out", tmp_path, *flags, *GPTQ)


def test_a_target_that_rounds_by_itself_refuses_gptq(tiny, data, tmp_path):
    flags = ("--export", "tensorrt-llm:w8", "--rounding", "gptq")
    model = tiny(intermediate_size=128, head_dim=32)
    assert "GPTQ would be lost" in refusal("quantize", model, "--out", tmp_path, *data, *flags)
