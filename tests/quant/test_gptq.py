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

FORMATS = [
    INT8_ROWS,
    WeightFormat("int8", "tensor"),
    WeightFormat("fp8", "fused"),
    WeightFormat("fp8", "channel"),
    WeightFormat("int4", "group", 32),
    WeightFormat("int4", "group", 32, asymmetric=True),
    WeightFormat("int8", "channel", asymmetric=True),
]
WIDTH = 160  # more columns than are rounded at a time
GPTQ = ("--rounding", "gptq")


@pytest.fixture
def layer():
    """A matrix, and correlated inputs whose channels differ in size."""
    torch.manual_seed(0)
    inputs = torch.randn(600, 24) @ torch.randn(24, WIDTH) + torch.randn(600, WIDTH)
    return torch.randn(12, WIDTH), inputs * torch.randn(WIDTH).exp()


def both_roundings(weight, inputs, fmt, smoothing=None):
    """GPTQ's values, and the nearest ones."""
    nearest, scale, zero_point = quantize(weight, fmt)
    columns = ColumnFeedback.of(inputs.T @ inputs, smoothing)
    codes, *_ = gptq_codes(weight, Grid(fmt, scale, zero_point), columns)
    lowest, highest = fmt.lowest, fmt.codes.largest
    assert codes.dtype == fmt.codes.dtype
    assert lowest <= codes.float().min() and codes.float().max() <= highest
    return decode(codes, scale, zero_point), decode(nearest, scale, zero_point)


@pytest.mark.parametrize("fmt", FORMATS, ids=str)
def test_every_format_errs_less_on_new_inputs(layer, fmt):
    weight, inputs = layer
    better, nearest = (
        relative_error(inputs[500:] @ values.T, inputs[500:] @ weight.T)
        for values in both_roundings(weight, inputs[:500], fmt)
    )
    assert better < 0.6 * nearest


def test_it_is_the_papers_update_with_the_inverse_hessian(layer):
    weight, inputs = layer
    inputs, fmt = inputs.double(), WeightFormat("int4", "group", 32)
    hessian, step = inputs.T @ inputs, decode(torch.ones_like(weight), quantize(weight, fmt)[1])
    power = hessian.diagonal()
    power.copy_((power + feedback_module._QUIET * power.median()) * (1 + feedback_module._DAMPING))
    wanted, inverse = weight.double(), hessian.inverse()
    for i in power.argsort(descending=True):
        rounded = (wanted[:, i] / step[:, i]).round().clamp(-8, 7) * step[:, i]
        wanted -= torch.global_scale(wanted[:, i] - rounded, inverse[i] / inverse[i, i])
        inverse -= torch.global_scale(inverse[:, i], inverse[i] / inverse[i, i])
    torch.testing.assert_close(both_roundings(weight, inputs.float(), fmt)[0], wanted.float())


@pytest.mark.parametrize("fmt", [WeightFormat("int4", "group", 32), NVFP4.weight, MXFP4.weight])
def test_scales_searched_in_turn_beat_those_searched_beforehand(layer, fmt):
    weight, inputs = torch.randn(200, WIDTH), layer[1] / layer[1].std(0)
    global_scale = (
        global_scale_for(weight.abs().max(), GLOBAL_ROOM) if fmt.has_global_scale else None
    )
    hessian = inputs.T @ inputs

    def error(grid):
        """With the same order and damping for both."""
        feedback = ColumnFeedback.of(hessian, None, fmt.group_size)
        codes, scale, _ = gptq_codes(weight, grid, feedback)
        assert torch.equal(
            Weight.of(fmt, codes, scale, None, global_scale).floats(), decode(codes, scale)
        )
        return (inputs @ (decode(codes, scale) - weight).T).norm()

    fixed = error(Grid(fmt, searched_codes(weight, fmt, None, global_scale)[1]))
    searched, signed = (error(Grid(fmt, None, None, global_scale, s)) for s in (False, True))
    assert searched < fixed and (signed < searched if fmt.number == "int4" else signed == searched)


@pytest.mark.parametrize("rows", [3, 100])
@pytest.mark.parametrize("fmt", FORMATS[3:6], ids=str)
def test_rows_make_up_for_each_other_where_their_gradients_agree(layer, fmt, rows):
    weight, inputs = torch.randn(rows, WIDTH), layer[1]
    gradients = torch.randn(600, 1) @ torch.randn(1, rows).sign() + 0.1 * torch.randn(600, rows)
    columns = ColumnFeedback.of(inputs.T @ inputs)

    def values(with_rows, divisor=None):
        divided = weight if divisor is None else weight / divisor[:, None]
        feedback = RowFeedback.of(gradients.T @ gradients, weight.square().mean(1), divisor)
        grid = Grid(fmt, *quantize(divided, fmt)[1:])
        return decode(*gptq_codes(divided, grid, columns, feedback if with_rows else None))

    both, one = ((gradients @ (values(f) - weight) @ inputs.T).norm() for f in (True, False))
    assert both < 0.9 * one
    divisor = 2.0 ** torch.randint(-2, 3, (rows,))  # as smoothing divides a producer's rows
    assert torch.equal(values(True, divisor) * divisor[:, None], values(True))


def share_of_equal_rows(first, second):
    """Sums in another order tip a few near ties, and each changes the rest of its row."""
    return torch.isclose(first, second, rtol=1e-4).all(-1).float().mean()


@pytest.mark.parametrize("fmt", [WeightFormat("int4", "group", 32), MXFP4.weight], ids=str)
def test_the_wavefront_equals_rounding_one_chunk_of_rows_after_another(layer, fmt):
    weight, inputs = torch.randn(128, WIDTH), layer[1]
    gradients = torch.randn(600, 8) @ torch.randn(8, 128) + torch.randn(600, 128)
    columns = ColumnFeedback.of(inputs.T @ inputs, None, fmt.group_size)
    rows = RowFeedback.of(gradients.T @ gradients, weight.square().mean(1))
    together = decode(*gptq_codes(weight, Grid(fmt), columns, rows))[rows.order[0]]
    ordered = weight[rows.order[0]]
    for first, last in pairwise(rows.edges):
        chunk, later = slice(2 * first, 2 * last), slice(2 * last, None)
        targets = ordered[chunk] + rows.shares[0, chunk, later] @ (ordered - together)[later]
        alone = decode(*gptq_codes(targets, Grid(fmt), columns))
        assert share_of_equal_rows(alone, together[chunk]) > 0.9


@pytest.mark.parametrize("shared", ["columns", "rows"])
@pytest.mark.parametrize("fmt", [NVFP4.weight, INT8_ROWS], ids=str)
def test_experts_that_step_together_get_the_codes_that_they_would_alone(fmt, shared):
    weights = torch.randn(3, 20, 96) * torch.tensor([1.0, 5.0, 0.1])[:, None, None]
    inputs, gradients = torch.randn(3, 50, 96), torch.randn(3, 50, 20)
    hessians = {"columns": inputs.mT @ inputs, "rows": gradients.mT @ gradients}

    def rounded(experts):
        weight = weights[experts]
        picked = {side: each[0 if side == shared else experts] for side, each in hessians.items()}
        columns = ColumnFeedback.of(picked["columns"], None, fmt.group_size)
        rows = RowFeedback.of(picked["rows"], torch.ones(20))
        if fmt.searched:
            grid = Grid(
                fmt, global_scale=global_scale_for(weight.abs().amax((-2, -1)), GLOBAL_ROOM)
            )
        else:
            grid = Grid(fmt, quantize(weight, fmt)[1])
        return decode(*gptq_codes(weight, grid, columns, rows))

    alone = torch.stack([rounded(expert) for expert in range(3)])
    assert share_of_equal_rows(rounded(...), alone) > 0.9


def test_smoothing_rescales_the_hessian(layer):
    weight, inputs = layer
    smoothing = 2.0 ** torch.randint(-3, 4, (WIDTH,))
    with patch.object(feedback_module, "_QUIET", 0.0):
        rescaled, _ = both_roundings(weight, inputs, INT8_ROWS, smoothing)
        assert torch.equal(rescaled, both_roundings(weight, inputs / smoothing, INT8_ROWS)[0])


def test_dead_channels_keep_their_weights(layer):
    weight, inputs = layer
    inputs[:, ::3] = 0
    values, nearest = both_roundings(weight, inputs, INT8_ROWS)
    assert torch.equal(values[:, ::3], nearest[:, ::3]) and not torch.equal(values, nearest)


@pytest.mark.parametrize("size", [0.0, 1e30])
def test_useless_hessians_give_nearest_rounding(layer, size):
    weight, inputs = layer
    assert torch.equal(*both_roundings(weight, inputs * size, INT8_ROWS))


@pytest.mark.parametrize("tokens", [1, 5])
def test_a_singular_hessian_moves_no_weight_far(layer, tokens):
    weight, inputs = layer
    inputs = inputs[:tokens]
    values, nearest = both_roundings(weight, inputs, INT8_ROWS)
    assert (inputs @ (values - weight).T).norm() < (inputs @ (nearest - weight).T).norm()
    assert (values - weight).norm() < 3 * (nearest - weight).norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_the_hessian_leaves_out_padding(layer, dtype):
    inputs = layer[1].to(dtype).view(6, 100, WIDTH)
    inputs[4:, 50:] = 1e3
    padding = torch.arange(100) >= torch.tensor([80, 3, 1])[:, None]
    hessian = Hessian(WIDTH, inputs.device)
    hessian.observe(inputs[:3].flatten(0, 1), None)
    hessian.observe(inputs[3:].flatten(0, 1), padding)
    real = torch.cat([inputs[:3].flatten(0, 1), inputs[3:][~padding]]).double()
    assert relative_error(hessian.result(), real.T @ real) < 1e-6


def test_a_huge_first_token_does_not_spoil_the_rest(layer):
    weight, inputs = layer
    inputs[0] = torch.randn(WIDTH) * 1e5
    hessian, fmt = Hessian(WIDTH, inputs.device), WeightFormat("int4", "group", 32)
    hessian.observe(inputs, None)
    nearest, scale, _ = quantize(weight, fmt)
    feedback = ColumnFeedback.of(hessian.result())
    better, *_ = gptq_codes(weight, Grid(fmt, scale), feedback)
    errors = [(inputs[1:] @ (decode(c, scale) - weight).T).norm() for c in (better, nearest)]
    assert errors[0] < 0.6 * errors[1]


@pytest.mark.parametrize(
    ("family", "request_"),
    [("llama", "hf:w8"), ("falcon-7b", "npz"), ("gptj", "tensorrt-llm:int8")],
)
def test_a_model_comes_closer_to_float(tiny, data, tmp_path, family, request_):
    tokens, errors = models.some_tokens(), {}
    for rounding in ("nearest", "gptq"):
        flags = ("--export", request_, "--rounding", rounding, "--samples", 40)
        distquant("quantize", tiny(family), "--out", tmp_path / rounding, *data, *flags)
        logits = simulated_logits(stored_result(tmp_path / rounding), tokens)
        errors[rounding] = relative_error(logits, models.load(tiny(family))(tokens).logits)
    assert errors["gptq"] < errors["nearest"]


@pytest.fixture(scope="module")
def command(tiny, data):
    recipes = ("--export", "hf:int8", "--export", "hf:fp8")
    return lambda out, *more: ("quantize", tiny(), "--out", out, *data, *recipes, *more)


@pytest.fixture(scope="module")
def finished(command, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gptq")
    with patch.object(Hessian, "result", autospec=True, side_effect=Hessian.result) as made:
        distquant(*command(folder, *GPTQ))
    assert made.call_count == 3 * 4  # one for each block and site, whatever the recipes
    return folder


@pytest.fixture(scope="module")
def calibrated(command, tmp_path_factory):
    folder = tmp_path_factory.mktemp("nearest")
    distquant(*command(folder))
    shutil.rmtree(folder / "exports")
    return folder


def test_no_hessian_is_stored(finished, calibrated):
    assert digests(finished / "calibration") == digests(calibrated / "calibration")
    assert len(digests(finished / "results")) == len(digests(calibrated / "results"))


def test_a_later_export_makes_its_own_pass(finished, calibrated, tmp_path):
    run = shutil.copytree(calibrated, tmp_path / "run")
    written = {path: path.stat().st_mtime_ns for path in run.glob("calibration/block-*")}
    assert "GPTQ needs another pass" in distquant("export", run, "--to", "hf:int8", *GPTQ).err
    assert digests(run / "exports/hf-int8") == digests(finished / "exports/hf-int8")
    assert written == {path: path.stat().st_mtime_ns for path in written}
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
    min(run.glob("results/*/block-0001.*")).write_bytes(b"")
    assert "GPTQ needs another pass" in distquant(*command(run, *GPTQ)).err
    assert digests(run / "results") == digests(finished / "results")


def test_imported_maxima_are_refused(tiny, calibrated, tmp_path):
    flags = ("--recipe", "int8", "--act-scales", calibrated / "calibration/act_scales.pt")
    assert "GPTQ needs text" in refusal("quantize", tiny(), "--out", tmp_path, *flags, *GPTQ)


def test_a_target_that_rounds_by_itself_refuses_gptq(tiny, data, tmp_path):
    flags = ("--export", "tensorrt-llm:w8", "--rounding", "gptq")
    model = tiny(intermediate_size=128, head_dim=32)
    assert "GPTQ would be lost" in refusal("quantize", model, "--out", tmp_path, *data, *flags)
