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


def describe_the_node(bench: Bench) -> bool:
    """Record where the figures come from. Return whether they will be those of the kernels."""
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
    """Time on a GPU is scarce, so a part that fails doesn't stop the others."""
    try:
        PARTS[name](bench)
    except Exception:
        bench.record(f"{name} failed", error=traceback.format_exc())
        return False
    return True


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu")
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu"), help="for the results")
    parser.add_argument("--model", help="a whole model for `kl`, in place of the packed blocks")
    options = parser.parse_args()
    if unknown := set(options.parts) - PARTS.keys():
        parser.error(f"no such part: {min(unknown)}")
    is_rehearsal = os.environ.get("TRITON_INTERPRET") == "1"
    if not (is_rehearsal or torch.cuda.is_available()):
        parser.error("torch finds no GPU. To rehearse on the CPU, set TRITON_INTERPRET=1")
    device = devices.CPU if is_rehearsal else torch.device("cuda", 0)
    sizes = REHEARSAL if is_rehearsal else FULL
    options.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as work, devices.without_torchs_triton():
        bench = Bench(device, sizes, Path(work), options.out, options.model)
        has_kernels = describe_the_node(bench)
        succeeded = [run_part(name, bench) for name in options.parts or PARTS]
    return 0 if has_kernels and all(succeeded) else 1


if __name__ == "__main__":
    sys.exit(main())
