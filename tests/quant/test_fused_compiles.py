"""Each kernel, as a job launches it, goes through Triton's compiler and NVIDIA's assembler for
each kind of GPU. Neither needs one."""

import re
import subprocess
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
from distquant.quant.stretch import Grid

SHARED_MEMORY = 99 * 1024  # the most that a program gets on an A10 or an L4
SEARCHED = {
    "w4": formats.W4.weight,
    "nvfp4": formats.NVFP4.weight,
    "mxfp4": formats.MXFP4.weight,
    "w3": formats.W3.weight,
    "groups of 128": WeightFormat("int4", "group", 128),
}


def stretch(fmt):
    columns = fmt.group_size if fmt.searched else 64
    weights = torch.empty(columns, 64, 64)
    outer = torch.ones(64) if fmt.has_global_scale else None
    grid = Grid(fmt, global_scale=outer, signed=True)
    if not fmt.searched:
        grid = Grid(fmt, weights, weights if fmt.asymmetric else None)
    round_stretch(weights, torch.empty(64, columns, columns), grid)


def groups(fmt):
    costs = torch.empty(256 // fmt.group_size, fmt.group_size, fmt.group_size).mT
    round_groups(torch.empty(64, 256), fmt, costs, torch.ones(1) if fmt.has_global_scale else None)


def statistics(experts):
    inputs, kinds = torch.empty(2, 64, 256).bfloat16(), torch.empty(2, 64, 2, dtype=torch.bool)
    figures = torch.empty(2, 256)
    add_statistics(inputs, kinds, experts, figures, figures, figures.double())


def hessian(experts):
    add_products(torch.empty(2, 256, 256), torch.empty(2, 64, 256), torch.empty(2, 64, 1), experts)


LAUNCHES = {
    **{f"stretch, {name}": (stretch, fmt) for name, fmt in SEARCHED.items()},
    "stretch, 8 bits": (stretch, formats.FP8.weight),
    "stretch, given zero points": (stretch, WeightFormat("int8", "channel", asymmetric=True)),
    **{f"groups, {name}": (groups, fmt) for name, fmt in SEARCHED.items()},
    "statistics": (statistics, None),
    "statistics of experts": (statistics, torch.arange(2)),
    "hessian": (hessian, ...),
    "hessian of experts": (hessian, torch.arange(2)),
}


def compiled(name, capability):
    function, argument = LAUNCHES[name]
    with patch.object(launch, "launch") as launched:
        function(argument)
    (kernel, grid, *args), constants = launched.call_args
    driver = SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    with patch.object(triton.runtime.driver, "_active", driver):
        return kernel.warmup(*args, grid=grid, **constants)


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90, 100])
@pytest.mark.parametrize("name", LAUNCHES)
def test_it_compiles_and_fits(name, capability, tmp_path):
    kernel = compiled(name, capability)
    (tmp_path / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    dump = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", tmp_path / "kernel.cubin"]
    usage = subprocess.check_output(dump, text=True)
    assert f".target sm_{capability}" in kernel.asm["ptx"]
    assert "STACK:0 " in usage, "registers spill"
    assert kernel.metadata.shared <= SHARED_MEMORY
    assert not re.search(r"\b(atom|red)\.(global|shared)", kernel.asm["ptx"])
    if name.startswith("hessian"):
        assert re.search(r"mma\S*(f32\.bf16\.bf16|kind::f16)", kernel.asm["ptx"])
