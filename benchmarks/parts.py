"""Time a worker's parts on one of a model's blocks: python benchmarks/parts.py MODEL SCRATCH"""

import sys
import time
from dataclasses import replace
from pathlib import Path

import torch

from distquant.base.files import checksum
from distquant.base.tensorfile import save_tensors
from distquant.cluster.session import private_ray
from distquant.engine.devices import Copier
from distquant.engine.hidden import Parcel
from distquant.model.formats.hub import locate
from distquant.model.opening import open_source
from distquant.model.runner import Runner

CPU, TOKENS = torch.device("cpu"), 2048


def report(name: str, amount: float, unit: str, work) -> None:
    seconds = []
    for _ in range(3):
        started = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - started)
    print(f"| {name} | {amount / min(seconds) / 1e9:.2f} {unit}/s |")


class Relay:
    def step(self, parcel: Parcel) -> Parcel:
        return Parcel.of(parcel.open(Copier(CPU)))


torch.set_grad_enabled(False)
source, file = open_source(locate(sys.argv[1])), Path(sys.argv[2], "block.safetensors")
tensors = replace(source, copy_into="host").block(0)
size = sum(tensor.nbytes for tensor in tensors.values())
runner = Runner(source, CPU)
block = runner.block(0, tensors, source.dtype)
hidden = torch.randn(4, TOKENS // 4, source.arch.hidden_size).to(source.dtype)
states = {"hidden": hidden}

report(
    "Compute, bfloat16", size * TOKENS, "GFLOP", lambda: runner.run(block, 0, states, source.dtype)
)
report("Reading weights", size, "GB", lambda: replace(source, copy_into="host").block(1))
report(
    "Writing and checksumming", size, "GB", lambda: (save_tensors(file, tensors), checksum(file))
)
with private_ray(2, 0):
    import ray

    relays = [ray.remote(Relay).remote() for _ in range(2)]

    def hops() -> None:
        parcel = ray.put(Parcel.of(states))
        for hop in range(20):
            parcel = relays[hop % 2].step.remote(parcel)
        ray.get(parcel)

    report("Hidden states, worker to worker", 20 * hidden.nbytes, "GB", hops)
