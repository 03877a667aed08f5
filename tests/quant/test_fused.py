"""Each Triton kernel against its reference, on SmolLM2's own weights and activations.

With no GPU they run in Triton's interpreter. That is chosen when Triton is first imported, so the
computing is done in a process of its own.
"""

import json
import multiprocessing
import os
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache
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
from distquant.quant.rounding import absmax, decode, global_scale_for, scales_of
from distquant.quant.scales import GLOBAL_ROOM, group_costs
from distquant.quant.stretch import Grid
from tools.real_blocks import real_blocks

pytestmark = [pytest.mark.kernels, pytest.mark.slow]
DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
SEARCHED = {
    "w4": formats.W4.weight,
    "nvfp4": formats.NVFP4.weight,
    "mxfp4": formats.MXFP4.weight,
    "w3": formats.W3.weight,
    "w2": formats.W2.weight,
    "int4 with zero points": WeightFormat("int4", "group", 32, True, whole_zero_points=True),
    "int4 in groups of 128": WeightFormat("int4", "group", 128),
    "int4 in groups of 24": WeightFormat("int4", "group", 24),
}
GIVEN = {
    "fp8": formats.FP8.weight,
    "int8": formats.INT8_ROWS,
    "int8 by tensor": formats.INT8_NPU.weight,
    "fp8 in blocks": formats.FP8_BLOCK_POWERS.weight,
    "asymmetric int4": WeightFormat("int4", "group", 32, asymmetric=True),
}
FORMATS = SEARCHED | GIVEN
WIDTH = 384  # every size of group divides it


@pytest.fixture(scope="module")
def compute():
    """`compute(function, *args)` calls it where the kernels can run."""
    interpreter = {} if DEVICE.type == "cuda" else {"TRITON_INTERPRET": "1"}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with patch.dict(os.environ, interpreter):
            pool.submit(torch.set_grad_enabled, False).result()
        yield lambda *call: pool.submit(*call).result()


@cache
def real_layer():
    """The third block's `down_proj`, whose first tokens are huge: its weight, 512 tokens of its
    inputs, and the loss's gradients at its output."""
    real = real_blocks(3)
    model = AutoModelForCausalLM.from_pretrained(real.model, dtype=torch.float32)
    texts = [json.loads(line)["text"] for line in real.calibration.read_text().splitlines()[:4]]
    tokens = torch.tensor(AutoTokenizer.from_pretrained(real.model)(texts).input_ids)[:, :128]
    layer, seen = model.model.layers[2].mlp.down_proj, []
    layer.register_forward_hook(lambda _, args, output: seen.extend([args[0], output]))
    with torch.enable_grad():
        (gradients,) = torch.autograd.grad(model(tokens, labels=tokens).loss, seen[1])
    tensors = (layer.weight, seen[0].flatten(0, 1), gradients.flatten(0, 1))
    return [tensor.detach().to(DEVICE) for tensor in tensors]


def both_ways(function, *args):
    """The reference's result and the kernels', on the host. The second must launch a kernel."""
    from distquant.quant.fused import launch

    results = []
    for on in (False, True):
        fused.switch(DEVICE, on)
        with patch.object(launch, "launch", wraps=launch.launch) as launched:
            results.append([t if t is None else t.cpu() for t in function(*args)])
        assert launched.called == on
    return results


def share_of_equal(first, second):
    return (first == second).float().mean()


def grid_for(weight, fmt, signed=False):
    if not fmt.searched:
        return Grid(fmt, *scales_of(weight, fmt))
    global_scale = (
        global_scale_for(absmax(weight, (-2, -1)), GLOBAL_ROOM) if fmt.has_global_scale else None
    )
    return Grid(fmt, global_scale=global_scale, signed=signed)


def test_these_formats_have_every_number():
    assert {fmt.number for fmt in FORMATS.values()} == NUMBERS.keys()


def one_stretch(fmt):
    weight, inputs, _ = real_layer()
    columns = fmt.group_size if fmt.searched else 64
    weight = weight[:, :WIDTH].clone()
    weight[0] = 0
    weight[1] *= 1e-4  # its scales are subnormal, in float16 and in E4M3
    weight[2] = weight[2].abs()
    grid = grid_for(weight, fmt, signed=True)
    hessian = inputs[:, :columns].T @ inputs[:, :columns]
    feedback = ColumnFeedback.of(hessian, None, columns)
    if grid.scale is not None:  # those of the first columns
        grid = replace(grid, scale=grid.scale[:, : max(1, columns // (fmt.group_size or WIDTH))])
    if grid.zero_point is not None:
        grid = replace(grid, zero_point=grid.zero_point[:, : grid.scale.shape[1]])
    codes, scale, zero_point = gptq_codes(weight[:, :columns], grid, feedback)
    # Two zero points that clip nothing give the same values, so either may be chosen.
    return decode(codes, scale, zero_point), scale.expand(len(codes), -1)


@pytest.mark.parametrize("name", FORMATS)
def test_one_stretch_gives_the_references_values_and_scales(compute, name):
    wanted, found = compute(both_ways, one_stretch, FORMATS[name])
    equal_rows = (torch.cat(wanted, 1) == torch.cat(found, 1)).all(1)
    assert equal_rows.float().mean() > 0.98 and equal_rows[:3].all()


def whole_matrix(fmt, experts):
    """With feedback both ways. Returns the cost of its errors."""
    weight, inputs, gradients = real_layer()
    weight, inputs, gradients = weight[:100, :WIDTH], inputs[:, :WIDTH], gradients[:, :100]
    hessian = Hessian(WIDTH, DEVICE)
    hessian.observe(inputs, None)
    hessian, fisher = hessian.result(), gradients.T @ gradients
    if experts:
        weight = torch.stack([weight, -3 * weight.flip(0)])
    columns = ColumnFeedback.of(hessian, None, fmt.group_size if fmt.searched else None)
    rows = RowFeedback.of(fisher, weight.square().mean(-1).view(-1, 100)[0])
    errors = decode(*gptq_codes(weight, grid_for(weight, fmt, True), columns, rows)) - weight
    damped = [
        each + each.diagonal().median() * torch.eye(len(each), device=DEVICE)
        for each in (fisher, hessian)
    ]
    return [(damped[0] @ errors @ damped[1] * errors).sum((-2, -1))]


@pytest.mark.parametrize(
    ("name", "experts"), [("w4", False), ("nvfp4", True), ("w3", False), ("fp8 in blocks", True)]
)
def test_a_whole_matrix_has_the_references_error(compute, name, experts):
    (wanted,), (found,) = compute(both_ways, whole_matrix, FORMATS[name], experts)
    torch.testing.assert_close(found, wanted, rtol=0.05, atol=0)


def nearest_groups(fmt, dtype, experts):
    weight, inputs, _ = real_layer()
    weight, inputs = weight[:150, :WIDTH].to(dtype, copy=True), inputs[:256, :WIDTH]
    weight[0] = 0
    weight[1] *= 1e-4
    if experts:
        weight = torch.stack([weight, -3 * weight.flip(1)]).mT.contiguous().mT
        inputs = torch.stack([inputs, inputs.flip(1)])
    costs = None if dtype == torch.float16 else group_costs(inputs.square().mean(-2), inputs, fmt)
    rounded = searched_weight(weight, fmt, costs, grid_for(weight, fmt).global_scale)
    assert rounded.kind == (fmt.number if fmt.codes.bits == 4 else "codes")
    return rounded.stored, rounded.scale, rounded.floats()


@pytest.mark.parametrize(
    ("dtype", "experts"), [(torch.bfloat16, False), (torch.float32, True), (torch.float16, False)]
)
@pytest.mark.parametrize("name", SEARCHED)
def test_groups_get_the_references_scales_and_bytes(compute, name, dtype, experts):
    wanted, found = compute(both_ways, nearest_groups, SEARCHED[name], dtype, experts)
    for first, second in zip(wanted, found, strict=True):
        assert (first.shape, first.dtype) == (second.shape, second.dtype)
        assert share_of_equal(first, second) > 0.995


def site_statistics(dtype, experts, spoiled=False):
    inputs = real_layer()[1][:, :1000].to(dtype, copy=True)
    (batch,) = make_batches([[0] * length for length in (128, 128, 100, 1)])
    inputs[-1] = 6e4  # padding
    if spoiled:
        inputs[5, 7] = torch.nan
    positions = Positions.of(batch, DEVICE)
    if not experts:
        observer = SiteObserver([batch, batch], 1000, inputs)
        for size in (1, 0.5):
            observer.observe(size * inputs.view(4, 128, -1), positions)
        seen = observer.result()
    else:
        tokens = torch.arange(512, device=DEVICE).view(-1, 2).T.contiguous()
        numbers = torch.tensor([2, 0], device=DEVICE)
        routed = Routed([2, 0], [256, 200], numbers, tokens, (tokens < 400) | (tokens % 2 == 0))
        observer = ExpertObserver([batch], 3, 1000, inputs)
        observer.observe(inputs[tokens], routed, positions)
        seen = observer.result(numbers[:0], inputs[:0])
    return seen.absmax, seen.first_absmax, seen.tokens, seen.mean_square


@pytest.mark.parametrize("experts", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float16])
def test_statistics_are_the_references(compute, dtype, experts):
    wanted, found = compute(both_ways, site_statistics, dtype, experts)
    assert all(map(torch.equal, wanted[:3], found[:3]))
    torch.testing.assert_close(found[3], wanted[3], rtol=1e-5, atol=0)


def test_statistics_do_not_hide_nan(compute):
    for peaks, *_ in compute(both_ways, site_statistics, torch.float32, False, True):
        assert (~peaks.isfinite()).nonzero().tolist() == [[7]]


def correlations(experts):
    inputs = real_layer()[1][:500, :700].bfloat16()
    hessian = Hessian(700, DEVICE, 3 if experts else 0)
    if experts:
        hessian.observe(inputs.view(2, 250, -1), None, torch.tensor([2, 0], device=DEVICE))
        hessian.observe(inputs[None], None, slice(1, 2))
    else:
        for part in inputs.split(300):
            hessian.observe(part, None)
    total = hessian.result()
    sizes = total.diagonal(0, -2, -1).sqrt()
    return total / sizes[..., None] / sizes[..., None, :], sizes


@pytest.mark.parametrize("experts", [False, True])
def test_hessians_on_tensor_cores_lose_next_to_nothing(compute, experts):
    """The least damping that GPTQ adds to these correlations is 0.1."""
    wanted, found = compute(both_ways, correlations, experts)
    assert (found[0] - wanted[0]).abs().max() < 0.004
    assert relative_error(found[1], wanted[1]) < 0.002


def verdict(fault):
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
    assert compute(verdict, fault) == (problem, not fault)


def scored_job(out, kernels):
    """Quantize the first block as users do. Returns the KL, the size of each matrix's errors, and
    the kernels that were launched."""
    from distquant.quant.fused import launch

    real = real_blocks(1)
    device = ("--device", DEVICE.type, "--workers", 1)
    text = ("--data", real.calibration, "--samples", 8, "--dtype", "float32")
    with (
        patch.object(launch, "launch", wraps=launch.launch) as launched,
        patch.object(fused, "enabled_on", fused.enabled_on if kernels else lambda _: False),
    ):
        method = ("--recipe", "w4", "--rounding", "best", "--smooth", "none")
        distquant("quantize", real.model, "--out", out, *text, *method, *device)
    scores = distquant("eval", out, "--data", real.held_out, "--samples", 8, *device, "--json").out
    result = stored_result(out)
    exact = result.source.block(0)
    weights = result.block(0).weights.items()
    errors = [float((weight.floats() - exact[f"{role}.weight"]).norm()) for role, weight in weights]
    launches = Counter(call.args[0].__name__ for call in launched.mock_calls)
    return json.loads(scores)["kl"], errors, launches


def test_a_job_through_the_kernels_is_as_good_as_the_references(compute, tmp_path):
    wanted_kl, wanted_errors, _ = compute(scored_job, tmp_path / "reference", False)
    kl, errors, launches = compute(scored_job, tmp_path / "kernels", True)
    assert launches.keys() == {"_round_stretch", "_add_products", "_add_statistics"}
    assert errors == pytest.approx(wanted_errors, rel=0.03)
    # One tie that tips changes all later codes. The KL of a lone block then moves with a standard
    # deviation of 5%, between two runs of the reference too. The benchmark compares more blocks.
    assert kl < 1.25 * wanted_kl
