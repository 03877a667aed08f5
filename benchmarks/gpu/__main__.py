"""Run the benchmark on a GPU, or rehearse it on a CPU in Triton's interpreter."""

import argparse
import os
import platform
import sys
import tempfile
import traceback
from importlib.metadata import version
from pathlib import Path

import torch

from benchmarks.gpu import jobs, kernels
from benchmarks.gpu.bench import FULL, REHEARSAL, Bench
from distquant.engine import devices
from distquant.quant.fused.self_test import choose_kernels

# The figures that matter most come first, in case the run is cut off.
_IN_ORDER = (jobs.rounding, jobs.ring, jobs.kl, kernels.kernels, jobs.profile)
PARTS = {part.__name__: part for part in _IN_ORDER}


def record_node(bench: Bench) -> bool:
    """Record the node's device and versions, and return whether the fused kernels work on it."""
    with torch.no_grad(), devices.exact_arithmetic():
        problem = choose_kernels(bench.device)
    bench.record(
        "the node",
        device=devices.describe(bench.device)[0],
        rehearsal=bench.sizes is REHEARSAL,
        shape=bench.sizes.shape,
        python=platform.python_version(),
        **{name: version(name) for name in ("torch", "triton", "transformers")},
        kernels=problem or "pass their self-test",
    )
    return not problem


def run_part(name: str, bench: Bench) -> bool:
    """Run one part, and return whether it succeeded.

    Time on a GPU is scarce, so a failure is recorded and doesn't stop the other parts.
    """
    try:
        PARTS[name](bench)
    except Exception:
        bench.record(f"{name} failed", error=traceback.format_exc())
        return False
    return True


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu"), help="the results' folder")
    parser.add_argument("--model", help="a whole model for `kl`, in place of the packed blocks")
    options = parser.parse_args()
    for name in options.parts:
        if name not in PARTS:
            parser.error(f"no such part: {name}")

    is_rehearsal = os.environ.get("TRITON_INTERPRET") == "1"
    if not (is_rehearsal or torch.cuda.is_available()):
        parser.error("torch finds no GPU. To rehearse on the CPU, set TRITON_INTERPRET=1")
    device = devices.CPU if is_rehearsal else torch.device("cuda", 0)
    sizes = REHEARSAL if is_rehearsal else FULL

    options.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as work, devices.without_triton_in_torch():
        bench = Bench(device, sizes, Path(work), options.out, options.model)
        has_kernels = record_node(bench)
        succeeded = [run_part(name, bench) for name in options.parts or PARTS]
    return 0 if has_kernels and all(succeeded) else 1


if __name__ == "__main__":
    sys.exit(main())
