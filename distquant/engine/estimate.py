"""What a job will need, worked out from shapes alone."""

from dataclasses import dataclass
from math import ceil

from distquant.config import DataOptions
from distquant.engine.memory import hidden_bytes
from distquant.model.source import Source, shapes_of
from distquant.quant.batches import BATCH_TOKENS, SAMPLED_FIRST_TOKENS, SAMPLED_ROWS, Batch
from distquant.quant.plan import Plan, WeightFormat, recipe_plan

# Python, torch and transformers, before any tensor; and CUDA's context on a GPU.
PROCESS_BYTES = 500 * 10**6
CUDA_BYTES = 700 * 10**6


@dataclass(frozen=True)
class Workload:
    """The size of a calibration. Zero where none is needed."""

    tokens: int = 0
    batch_tokens: int = 0

    @classmethod
    def of(cls, batches: list[Batch]) -> "Workload":
        sizes = [batch.tokens.size for batch in batches]
        return cls(sum(sizes), max(sizes, default=0))

    @classmethod
    def at_most(cls, options: DataOptions, max_positions: int) -> "Workload":
        length = min(options.seq_len, max_positions)
        rows = min(options.samples, options.batch_size or max(1, BATCH_TOKENS // length))
        return cls(options.samples * length, rows * length)


@dataclass(frozen=True)
class Needs:
    """In bytes. Memory is for one worker, and leaves out the hidden states, which can spill."""

    on_cpu: int  # host memory, when that is where it computes
    gpu: int
    beside_gpu: int  # host memory, when it computes on a GPU
    hidden: int
    statistics: int


def needs_of(source: Source, plans: list[Plan], work: Workload) -> Needs:
    arch, size = source.arch, source.dtype.itemsize
    values = [tensor.numel() for tensor in shapes_of(source).block(0).values()]
    block, largest, table = sum(values), max(values), arch.vocab * arch.width
    # The feed-forward's three activations, the observer's float32 copy, and the residual's.
    running = work.batch_tokens * (arch.ffn_width * (3 * size + 4) + 6 * arch.width * size)
    # Smoothing makes a float32 block, and its check runs another if the original isn't one.
    smoothing = any(plan.smooth != "none" for plan in plans) * block * (4 if size == 4 else 8)
    finishing = smoothing + block + 8 * largest
    widths = [arch.input_width(site.consumers[0]) for site in arch.family.sites]
    if any(plan.rounding == "gptq" for plan in plans):  # the Hessians, and factorizing one
        running += 4 * sum(width**2 for width in widths)
        finishing += 4 * sum(width**2 for width in widths) + 12 * max(widths) ** 2
    busy = max(block * size + max(running, finishing), table * size if work.tokens else 0)
    ahead = block * size  # the next block, read meanwhile
    statistics = arch.blocks * sum(widths) * (SAMPLED_ROWS + SAMPLED_FIRST_TOKENS + 6) * size
    return Needs(
        on_cpu=PROCESS_BYTES + busy + ahead,
        gpu=CUDA_BYTES + busy,
        beside_gpu=PROCESS_BYTES + max(block, table) * size + ahead + block,
        hidden=hidden_bytes(source, work.tokens),
        statistics=statistics if work.tokens else 0,
    )


def variants_that_fit(source: Source, work: Workload, memory: int) -> int:
    """How many quantized models can be scored at once: each has a block and hidden states."""
    block = sum(tensor.nbytes for tensor in shapes_of(source).block(0).values())
    each = block + hidden_bytes(source, work.tokens + 2 * work.batch_tokens)
    fixed = needs_of(source, [recipe_plan("int8")], work).on_cpu + each
    # Half, since workers may share a machine.
    return max(1, (memory // 2 - fixed) // each)


def result_bytes(source: Source, plan: Plan) -> int:
    """Stored blocks hold a byte a code, and no float weight that is still the source's."""
    total, block = 0, shapes_of(source).block(0)
    for index in range(source.arch.blocks):
        for role in source.arch.family.roles:
            if plan.layer(index, role).weight and not plan.rounded_by_target:
                total += block[f"{role}.weight"].numel()
            elif plan.smooth != "none":
                total += block[f"{role}.weight"].nbytes
    return total


def export_bytes(source: Source, plan: Plan) -> int:
    def saved(values: int, fmt: WeightFormat | None) -> float:
        if fmt is None:
            return 0
        scales = 2 / fmt.group_size if fmt.group_size else 0
        return values * (size - (0.5 if fmt.number == "int4" else 1) - scales)

    size, arch, block = source.dtype.itemsize, source.arch, shapes_of(source).block(0)
    savings = [saved(arch.vocab * arch.width, plan.embedding)]
    if not source.tied:
        savings.append(saved(arch.vocab * arch.width, plan.head.weight))
    if not plan.rounded_by_target:
        savings += [
            saved(block[f"{role}.weight"].numel(), plan.layer(index, role).weight)
            for index in range(arch.blocks)
            for role in arch.family.roles
        ]
    return ceil(source.float_bytes - sum(savings))
