"""Each Triton kernel against its reference, on SmolLM2's own weights and activations.

With no GPU they run in Triton's interpreter. That is chosen when Triton is first imported, so the
computing is done in a process of its own.
"""

import json
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache, partial
from unittest.mock import patch

import pytest
import torch
from helpers import distquant, relative_error, stored_result
from transformers import AutoModelForCausalLM, AutoTokenizer

from distquant.model.experts import Routed
from distquant.quant import formats, fused, stretch
from distquant.quant.batches import make_batches
from distquant.quant.feedback import ColumnFeedback, RowFeedback
from distquant.quant.formats import WeightFormat
from distquant.quant.fused import self_test
from distquant.quant.gptq import gptq_codes
from distquant.quant.hessian import Hessian
from distquant.quant.numbers import NUMBERS
from distquant.quant.observers import ExpertObserver, Positions, SiteObserver
from distquant.quant.rounder import searched_weight
from distquant.quant.rounding import absmax, decode, global_scale_for, unclipped_scales
from distquant.quant.scales import GLOBAL_ROOM, SuperScales, group_costs, super_scales_for
from distquant.quant.stretch import Grid
from tools.real_blocks import real_blocks

pytestmark = [pytest.mark.kernels, pytest.mark.slow]
DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
# These formats' scales are searched for as they are rounded.
SEARCHED = {
    "w4": formats.W4.weight,
    "nvfp4": formats.NVFP4.weight,
    "mxfp4": formats.MXFP4.weight,
    "w3": formats.W3.weight,
    "w2": formats.W2.weight,
    "w5": formats.W5.weight,
    "w6 with zero points": formats.W6.with_zero_points().weight,
    "w4a8": formats.W4A8.weight,
    "int4 with zero points": WeightFormat("int4", "group", 32, True, whole_zero_points=True),
    "int4 in groups of 128": WeightFormat("int4", "group", 128),
    "int4 in groups of 24": WeightFormat("int4", "group", 24),
    **{
        name: formats.GGML_TYPES[name]
        for name in ("q5_1", "iq4_nl", "iq4_xs", "q4_k", "q3_k", "q2_k")
    },
}
# These formats' scales are computed beforehand.
GIVEN = {
    "fp8": formats.FP8.weight,
    "int8": formats.INT8_ROWS,
    "int8 by tensor": formats.INT8_NPU.weight,
    "fp8 in blocks": formats.FP8_BLOCK_POWERS.weight,
    "mxfp8": formats.MXFP8.weight,
    "asymmetric int4": WeightFormat("int4", "group", 32, asymmetric=True),
}
FORMATS = SEARCHED | GIVEN
WIDTH = 384  # Every group size above divides this.


def width_for(fmt):
    return 512 if fmt.scale_bits else WIDTH


@pytest.fixture(scope="module")
def compute():
    """`compute(function, *args)` calls a function in a process where the kernels can run."""
    interpreter = {} if DEVICE.type == "cuda" else {"TRITON_INTERPRET": "1"}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with patch.dict(os.environ, interpreter):
            pool.submit(torch.set_grad_enabled, False).result()
        yield lambda *call: pool.submit(*call).result()


@cache
def real_layer():
    """Return a layer's weight, 512 tokens of its inputs, and the loss's gradients at its output.

    The layer is the `down_proj` of SmolLM2's third block, whose first tokens are huge.
    """
    smol = real_blocks(3)
    model = AutoModelForCausalLM.from_pretrained(smol.model, dtype=torch.float32)
    texts = [json.loads(line)["text"] for line in smol.calibration.read_text().splitlines()[:4]]
    tokens = torch.tensor(AutoTokenizer.from_pretrained(smol.model)(texts).input_ids)[:, :128]

    layer = model.model.layers[2].mlp.down_proj
    seen = {}
    layer.register_forward_hook(lambda _, args, output: seen.update(input=args[0], output=output))
    with torch.enable_grad():
        (gradients,) = torch.autograd.grad(model(tokens, labels=tokens).loss, seen["output"])
    tensors = (layer.weight, seen["input"].flatten(0, 1), gradients.flatten(0, 1))
    return [tensor.detach().to(DEVICE) for tensor in tensors]


def both_ways(function, *args):
    """Return the tensors that a function gives by the reference, and then through the kernels."""
    from distquant.quant.fused import launch

    results = []
    for use_kernels in (False, True):
        fused.switch(DEVICE, use_kernels)
        with patch.object(launch, "launch", wraps=launch.launch) as launched:
            tensors = function(*args)
        assert launched.called == use_kernels
        results.append([tensor.cpu() for tensor in tensors])
    return results


def grid_for(weight, fmt, signed=False):
    """Return the grid on which a job would round this matrix, or this stack of experts."""
    if not fmt.searched:
        return Grid(fmt, *unclipped_scales(weight, fmt))
    global_scale = None
    if fmt.has_global_scale:
        global_scale = global_scale_for(absmax(weight, (-2, -1)), GLOBAL_ROOM)
    super_scales = super_scales_for(weight, fmt)
    return Grid(fmt, global_scale=global_scale, signed=signed, super_scales=super_scales)


def test_these_formats_have_every_number():
    assert {fmt.number for fmt in FORMATS.values()} == NUMBERS.keys()


def round_one_stretch(fmt):
    """Round the real layer's first stretch of columns by GPTQ, and return its values and scales.

    The first three rows are made into edge cases.
    """
    weight, inputs, _ = real_layer()
    weight = weight[:, : width_for(fmt)].clone()
    weight[0] = 0
    weight[1] *= 1e-4  # This row's scales are subnormal, in float16 and in E4M3.
    weight[2] = weight[2].abs()

    columns = fmt.group_size if fmt.searched else 64
    groups = max(1, columns // (fmt.group_size or WIDTH))
    grid = grid_for(weight, fmt, signed=True)
    if grid.scale is not None:
        grid = replace(grid, scale=grid.scale[:, :groups])
    if grid.zero_point is not None:
        grid = replace(grid, zero_point=grid.zero_point[:, :groups])
    if grid.super_scales is not None:
        units = [unit[:, :1] for unit in grid.super_scales if unit is not None]
        grid = replace(grid, super_scales=SuperScales(*units))

    hessian = inputs[:, :columns].T @ inputs[:, :columns]
    feedback = ColumnFeedback.of(hessian, None, columns)
    codes, scale, zero_point = gptq_codes(weight[:, :columns], grid, feedback)
    # Two zero points that clip nothing give the same values, so the codes are not compared.
    return decode(codes, scale, zero_point), scale.expand(len(codes), -1)


@pytest.mark.parametrize("name", FORMATS)
def test_one_stretch_gives_the_references_values_and_scales(compute, name):
    by_reference, by_kernels = compute(both_ways, round_one_stretch, FORMATS[name])
    equal_rows = (torch.cat(by_reference, 1) == torch.cat(by_kernels, 1)).all(1)
    assert equal_rows.float().mean() > 0.98
    assert equal_rows[:3].all()


def damped(hessian):
    return hessian + hessian.diagonal().median() * torch.eye(len(hessian), device=DEVICE)


def cost_of_whole_matrix(fmt, has_experts):
    """Round 100 rows with feedback between columns and rows, and return the errors' cost."""
    height = 100
    weight, inputs, gradients = real_layer()
    weight = weight[:height, :WIDTH]
    if has_experts:
        weight = torch.stack([weight, -3 * weight.flip(0)])
    hessian = Hessian(WIDTH, DEVICE)
    hessian.observe(inputs[:, :WIDTH], None)
    input_hessian = hessian.result()
    gradient_hessian = gradients[:, :height].T @ gradients[:, :height]

    columns = ColumnFeedback.of(input_hessian, None, fmt.group_size if fmt.searched else None)
    row_power = weight.square().mean(-1).view(-1, height)[0]
    rows = RowFeedback.of(gradient_hessian, row_power)
    grid = grid_for(weight, fmt, signed=True)
    errors = decode(*gptq_codes(weight, grid, columns, rows)) - weight
    return [(damped(gradient_hessian) @ errors @ damped(input_hessian) * errors).sum((-2, -1))]


@pytest.mark.parametrize(
    ("name", "has_experts"),
    [("w4", False), ("nvfp4", True), ("w3", False), ("fp8 in blocks", True)],
)
def test_a_whole_matrix_has_the_references_error(compute, name, has_experts):
    by_reference, by_kernels = compute(both_ways, cost_of_whole_matrix, FORMATS[name], has_experts)
    torch.testing.assert_close(by_kernels, by_reference, rtol=0.05, atol=0)


def round_groups_to_nearest(fmt, dtype, has_experts):
    """Round 150 rows with searched scales, and return the stored bytes, scales and values."""
    weight, inputs, _ = real_layer()
    weight = weight[:150, : width_for(fmt)].to(dtype, copy=True)
    weight[0] = 0
    weight[1] *= 1e-4
    inputs = inputs[:256, : width_for(fmt)]
    if has_experts:
        # Some models store their experts transposed, so these rows are not contiguous.
        weight = torch.stack([weight, -3 * weight.flip(1)]).mT.contiguous().mT
        inputs = torch.stack([inputs, inputs.flip(1)])

    # The float16 cases also stand for a job with no calibration.
    costs = None if dtype == torch.float16 else group_costs(inputs.square().mean(-2), inputs, fmt)
    rounded = searched_weight(weight, fmt, costs, grid_for(weight, fmt).global_scale)
    if fmt.ggml_type:
        return rounded.stored, rounded.floats()
    assert rounded.kind == (fmt.number if fmt.codes.bits == 4 else "codes")
    return rounded.stored, rounded.scale, rounded.floats()


@pytest.mark.parametrize(
    ("dtype", "has_experts"),
    [(torch.bfloat16, False), (torch.float32, True), (torch.float16, False)],
)
@pytest.mark.parametrize("name", SEARCHED)
def test_groups_get_the_references_scales_and_bytes(compute, name, dtype, has_experts):
    results = compute(both_ways, round_groups_to_nearest, SEARCHED[name], dtype, has_experts)
    for by_reference, by_kernels in zip(*results, strict=True):
        assert by_kernels.shape == by_reference.shape
        assert by_kernels.dtype == by_reference.dtype
        assert (by_kernels == by_reference).float().mean() > 0.995


def site_statistics(dtype, has_experts, has_nan=False):
    """Observe a padded micro-batch of the real layer's inputs, and return four statistics."""
    channels = 1000
    _, inputs, _ = real_layer()
    inputs = inputs[:, :channels].to(dtype, copy=True)
    (batch,) = make_batches([[0] * length for length in (128, 128, 100, 1)])
    inputs[-1] = 6e4  # This token is padding, and must not count.
    if has_nan:
        inputs[5, 7] = torch.nan
    positions = Positions.of(batch, DEVICE)

    if has_experts:
        # Expert 2 gets every even token, expert 0 the odd ones below 400, and expert 1 none.
        tokens = torch.arange(512, device=DEVICE).view(-1, 2).T.contiguous()
        is_real = (tokens < 400) | (tokens % 2 == 0)
        experts = torch.tensor([2, 0], device=DEVICE)
        routed = Routed([2, 0], [256, 200], experts, tokens, is_real)
        observer = ExpertObserver([batch], 3, channels, inputs)
        observer.observe(inputs[tokens], routed, positions)
        statistics = observer.result(starved=experts[:0], stand_ins=inputs[:0])
    else:
        observer = SiteObserver([batch, batch], channels, inputs)
        for size in (1, 0.5):
            observer.observe(size * inputs.view(4, 128, -1), positions)
        statistics = observer.result()
    return statistics.absmax, statistics.first_absmax, statistics.tokens, statistics.mean_square


@pytest.mark.parametrize("has_experts", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float16])
def test_statistics_are_the_references(compute, dtype, has_experts):
    by_reference, by_kernels = compute(both_ways, site_statistics, dtype, has_experts)
    *expected_exactly, expected_mean_square = by_reference
    *peaks_and_counts, mean_square = by_kernels
    torch.testing.assert_close(peaks_and_counts, expected_exactly, rtol=0, atol=0)
    torch.testing.assert_close(mean_square, expected_mean_square, rtol=1e-5, atol=0)


def test_statistics_do_not_hide_nan(compute):
    with_nan = partial(site_statistics, torch.float32, has_experts=False, has_nan=True)
    for peaks, *_ in compute(both_ways, with_nan):
        assert (~peaks.isfinite()).nonzero().tolist() == [[7]]


def correlations_and_sizes(has_experts):
    """Sum a Hessian over two micro-batches, and return its correlations and its channels' sizes."""
    _, inputs, _ = real_layer()
    inputs = inputs[:500, :700].bfloat16()
    hessian = Hessian(700, DEVICE, experts=3 if has_experts else 0)
    if has_experts:
        hessian.observe(inputs.view(2, 250, -1), None, torch.tensor([2, 0], device=DEVICE))
        hessian.observe(inputs[None], None, slice(1, 2))
    else:
        for batch in inputs.split(300):
            hessian.observe(batch, None)
    total = hessian.result()
    sizes = total.diagonal(0, -2, -1).sqrt()
    return total / sizes[..., None] / sizes[..., None, :], sizes


@pytest.mark.parametrize("has_experts", [False, True])
def test_hessians_on_tensor_cores_lose_next_to_nothing(compute, has_experts):
    by_reference, by_kernels = compute(both_ways, correlations_and_sizes, has_experts)
    expected_correlations, expected_sizes = by_reference
    correlations, sizes = by_kernels
    # For comparison, the least damping that GPTQ adds to these correlations is 0.1.
    assert (correlations - expected_correlations).abs().max() < 0.004
    assert relative_error(sizes, expected_sizes) < 0.002


def self_test_with(fault):
    """Run the self-test with a faulty GPTQ kernel. Return its message, and if kernels are on."""
    from distquant.quant.fused import stretch as kernel

    def without_feedback(weights, feedback, grid):
        return stretch.round_stretch(weights, feedback.tril(), grid)

    def without_compiler(*_):
        raise RuntimeError("Failed to find C compiler.\nMore")

    faults = {"": kernel.round_stretch, "wrong": without_feedback, "broken": without_compiler}
    self_test._first_problem.cache_clear()
    with patch.object(kernel, "round_stretch", faults[fault]):
        problem = self_test.choose_kernels(DEVICE)
    self_test._first_problem.cache_clear()
    return problem, fused.enabled_on(DEVICE)


@pytest.mark.parametrize(
    ("fault", "problem"),
    [
        ("", ""),
        ("wrong", "the kernel for GPTQ in NVFP4 differs from its reference"),
        (
            "broken",
            "the kernel for GPTQ in NVFP4 won't run (RuntimeError: Failed to find C compiler.)",
        ),
    ],
)
def test_the_self_test_keeps_faulty_kernels_off(compute, fault, problem):
    assert compute(self_test_with, fault) == (problem, not fault)


def scored_job(out, use_kernels):
    """Quantize SmolLM2's first block as users do.

    Return the KL, the size of each matrix's errors, and the names of the kernels that ran.
    """
    from distquant.quant.fused import launch

    smol = real_blocks(1)
    device = ("--device", DEVICE.type, "--workers", 1)
    text = ("--data", smol.calibration, "--samples", 8, "--dtype", "float32")
    method = ("--recipe", "w4", "--rounding", "best", "--smooth", "none")
    enabled_on = fused.enabled_on if use_kernels else lambda _: False
    with (
        patch.object(launch, "launch", wraps=launch.launch) as launched,
        patch.object(fused, "enabled_on", enabled_on),
    ):
        distquant("quantize", smol.model, "--out", out, *text, *method, *device)
    kernel_names = {call.args[0].__name__ for call in launched.mock_calls}
    scores = distquant("eval", out, "--data", smol.held_out, "--samples", 8, *device, "--json").out

    result = stored_result(out)
    originals = result.source.block(0)
    errors = []
    for role, weight in result.block(0).weights.items():
        errors.append(float((weight.floats() - originals[f"{role}.weight"]).norm()))
    return json.loads(scores)["kl"], errors, kernel_names


def test_a_job_through_the_kernels_is_as_good_as_the_references(compute, tmp_path):
    reference_kl, reference_errors, _ = compute(scored_job, tmp_path / "reference", False)
    kl, errors, kernel_names = compute(scored_job, tmp_path / "kernels", True)
    assert kernel_names == {"_round_stretch", "_add_products", "_add_statistics"}
    assert errors == pytest.approx(reference_errors, rel=0.03)
    # One tie that tips changes all later codes. The KL of a lone block then moves with a standard
    # deviation of 5%, between two runs of the reference too. The benchmark compares more blocks.
    assert kl < 1.25 * reference_kl
