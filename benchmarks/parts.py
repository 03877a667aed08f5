"""Measure how fast a worker computes, reads, writes and passes on one of a model's blocks.

python benchmarks/parts.py MODEL SCRATCH_FOLDER
"""

import sys
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from distquant.base.files import checksum
from distquant.base.tensorfile import save_tensors
from distquant.cluster.session import private_ray
from distquant.engine.devices import CPU, Copier
from distquant.engine.hidden import StatesMessage
from distquant.model.formats.hub import locate
from distquant.model.opening import open_source
from distquant.model.runner import Runner
from distquant.model.states import States

SEQUENCES = 4
TOKENS = 2048  # All the sequences together hold this many.
ROUNDS = 3
HOPS = 20


def print_rate(name: str, amount: float, unit: str, work: Callable[[], object]) -> None:
    """Print a table row with the best rate at which `work` handles `amount` bytes or operations."""
    times = []
    for _ in range(ROUNDS):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    print(f"| {name} | {amount / min(times) / 1e9:.2f} {unit}/s |")


class Relay:
    """A Ray actor that unpacks hidden states and packs them again, as a worker does."""

    def step(self, message: StatesMessage) -> StatesMessage:
        return StatesMessage.pack(message.open(Copier(CPU)))


def print_transfer_rate(states: States) -> None:
    """Print the rate at which hidden states go back and forth between two Ray workers."""
    with private_ray(2, 0):
        import ray

        relays = [ray.remote(Relay).remote() for _ in range(2)]

        def send_around() -> None:
            message = ray.put(StatesMessage.pack(states))
            for hop in range(HOPS):
                message = relays[hop % 2].step.remote(message)
            ray.get(message)

        sent_bytes = HOPS * states["hidden"].nbytes
        print_rate("Hidden states, worker to worker", sent_bytes, "GB", send_around)


def main(model: str, scratch: Path) -> None:
    torch.set_grad_enabled(False)
    source = open_source(locate(model))
    tensors = replace(source, copy_into="host").block(0)
    block_bytes = sum(tensor.nbytes for tensor in tensors.values())
    runner = Runner(source, CPU)
    block = runner.block(0, tensors, source.dtype)
    hidden = torch.randn(SEQUENCES, TOKENS // SEQUENCES, source.arch.hidden_size)
    states = {"hidden": hidden.to(source.dtype)}

    def compute() -> None:
        runner.run(block, 0, states, source.dtype)

    def read() -> None:
        replace(source, copy_into="host").block(1)

    def write() -> None:
        file = scratch / "block.safetensors"
        save_tensors(file, tensors)
        checksum(file)

    # A bfloat16 weight has two bytes, and takes two operations for each token.
    print_rate("Compute, bfloat16", block_bytes * TOKENS, "GFLOP", compute)
    print_rate("Reading weights", block_bytes, "GB", read)
    print_rate("Writing and checksumming", block_bytes, "GB", write)
    print_transfer_rate(states)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
