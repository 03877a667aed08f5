"""Each kernel, as a job launches it, compiles and fits on each kind of GPU.

Triton's compiler and NVIDIA's assembler both work without a GPU.
"""

import re
import subprocess
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from distquant.quant import formats
from distquant.quant.formats import WeightFormat
from distquant.quant.fused import launch
from distquant.quant.fused.groups import round_groups
from distquant.quant.fused.hessian import add_products
from distquant.quant.fused.statistics import add_statistics
from distquant.quant.fused.stretch import round_stretch
from distquant.quant.scales import super_scales_for
from distquant.quant.stretch import Grid

SHARED_MEMORY = 99 * 1024  # A program gets at most this many bytes on an A10 or an L4.
SEARCHED = {
    "w4": formats.W4.weight,
    "nvfp4": formats.NVFP4.weight,
    "mxfp4": formats.MXFP4.weight,
    "w3": formats.W3.weight,
    "groups of 128": WeightFormat("int4", "group", 128),
    "q2_k": formats.GGML_TYPES["q2_k"],
    "iq4_xs": formats.GGML_TYPES["iq4_xs"],
}


def launch_stretch(fmt):
    columns = fmt.group_size if fmt.searched else 64
    weights = torch.empty(columns, 64, 64)
    if fmt.searched:
        global_scale = torch.ones(64) if fmt.has_global_scale else None
        super_scales = super_scales_for(torch.ones(4096, 256), fmt)
        grid = Grid(fmt, global_scale=global_scale, signed=True, super_scales=super_scales)
    else:
        zero_point = torch.empty_like(weights) if fmt.asymmetric else None
        grid = Grid(fmt, torch.empty_like(weights), zero_point)
    round_stretch(weights, torch.empty(64, columns, columns), grid)


def launch_groups(fmt):
    costs = torch.empty(256 // fmt.group_size, fmt.group_size, fmt.group_size).mT
    global_scale = torch.ones(1) if fmt.has_global_scale else None
    weight = torch.ones(64, 256)
    round_groups(weight, fmt, costs, global_scale, super_scales_for(weight, fmt))


def launch_statistics(experts):
    inputs = torch.empty(2, 64, 256).bfloat16()
    token_kinds = torch.empty(2, 64, 2, dtype=torch.bool)
    peaks = torch.empty(2, 256)
    add_statistics(inputs, token_kinds, experts, peaks, peaks, peaks.double())


def launch_hessian(experts):
    add_products(torch.empty(2, 256, 256), torch.empty(2, 64, 256), torch.empty(2, 64, 1), experts)


ASYMMETRIC_INT8 = WeightFormat("int8", "channel", asymmetric=True)
LAUNCHES = {
    **{f"stretch, {name}": partial(launch_stretch, fmt) for name, fmt in SEARCHED.items()},
    "stretch, 8 bits": partial(launch_stretch, formats.FP8.weight),
    "stretch, given zero points": partial(launch_stretch, ASYMMETRIC_INT8),
    **{f"groups, {name}": partial(launch_groups, fmt) for name, fmt in SEARCHED.items()},
    "statistics": partial(launch_statistics, None),
    "statistics of experts": partial(launch_statistics, torch.arange(2)),
    "hessian": partial(launch_hessian, ...),
    "hessian of experts": partial(launch_hessian, torch.arange(2)),
}


def compile_launch(name, capability):
    """Intercept one of `LAUNCHES`, and compile its kernel for a GPU of this compute capability."""
    with patch.object(launch, "launch") as launched:
        LAUNCHES[name]()
    kernel, grid, *args = launched.call_args.args
    driver = SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    with patch.object(triton.runtime.driver, "_active", driver):
        return kernel.warmup(*args, grid=grid, **launched.call_args.kwargs)


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90, 100])
@pytest.mark.parametrize("name", LAUNCHES)
def test_it_compiles_and_fits(name, capability, tmp_path):
    kernel = compile_launch(name, capability)
    (tmp_path / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    dump = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", tmp_path / "kernel.cubin"]
    usage = subprocess.check_output(dump, text=True)
    assert f".target sm_{capability}" in kernel.asm["ptx"]
    assert "STACK:0 " in usage, "registers spill"
    assert kernel.metadata.shared <= SHARED_MEMORY
    assert not re.search(r"\b(atom|red)\.(global|shared)", kernel.asm["ptx"]), "it uses atomics"
    if name.startswith("hessian"):
        # The products must run on tensor cores.
        assert re.search(r"mma\S*(f32\.bf16\.bf16|kind::f16)", kernel.asm["ptx"])
