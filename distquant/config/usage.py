"""What `--help` says of each command besides its options' own help, and the order of it all.

A command's help opens with examples, then lists the options that most people need, then the other
options by group. The flags that belong to one target come last.
"""

from dataclasses import dataclass, fields

from distquant.config.groups import DataOptions, LayoutOptions, NumberOptions, WorkerOptions

COMMON_GROUP = "Common options"
OTHER_GROUP = "Other options"
_GROUP_TITLES = {
    DataOptions: "Data",
    NumberOptions: "Number formats and rounding",
    WorkerOptions: "Workers",
    LayoutOptions: "Options of single targets",
}
GROUP_ORDER = (
    COMMON_GROUP,
    _GROUP_TITLES[DataOptions],
    _GROUP_TITLES[NumberOptions],
    _GROUP_TITLES[WorkerOptions],
    OTHER_GROUP,
    _GROUP_TITLES[LayoutOptions],
)


@dataclass(frozen=True)
class Usage:
    """The opening of one command's help."""

    synopsis: str  # These arguments follow the command's name in the usage line.
    examples: dict[str, str]  # Each purpose maps to what follows `distquant`.
    common: tuple[str, ...]  # The options with these field names come first, in this order.


OVERVIEW_EXAMPLES = {
    "Quantize a model to FP8, for vLLM or SGLang": (
        "quantize Qwen/Qwen3-8B --recipe fp8 --out runs/qwen"
    ),
    "Score it against the float model": "eval runs/qwen",
    "Export it with another recipe, with no second calibration": "export runs/qwen --to hf:int8",
}

USAGES = {
    "quantize": Usage(
        synopsis="MODEL --out RUN",
        examples={
            "Quantize to FP8, for vLLM or SGLang": (
                "quantize Qwen/Qwen3-8B --recipe fp8 --out runs/qwen"
            ),
            "Quantize the weights to 4 bits, calibrating on your own text": (
                "quantize Qwen/Qwen3-8B --recipe w4 --data chats.jsonl --out runs/w4"
            ),
            "See what a job would need on 8 GPUs, without running it": (
                "quantize Qwen/Qwen3-32B --out run --device cuda --workers 8 --dry-run"
            ),
        },
        common=(
            "model",
            "out",
            "recipe",
            "export",
            "data",
            "samples",
            "seq_len",
            "rounding",
            "workers",
            "device",
            "dry_run",
            "config",
        ),
    ),
    "prepare": Usage(
        synopsis="MODEL --out RUN",
        examples={
            "Fetch what the same `quantize` will need": (
                "prepare Qwen/Qwen3-8B --recipe fp8 --out runs/qwen"
            ),
            "Fetch what a sweep will need": "prepare sweep configs/sweep.yaml",
        },
        common=(
            "model",
            "out",
            "recipe",
            "export",
            "data",
            "samples",
            "seq_len",
            "eval",
            "revision",
            "cache_dir",
            "config",
        ),
    ),
    "export": Usage(
        synopsis="RUN --to TARGET[:RECIPE]",
        examples={
            "Add an INT8 export to a run": "export runs/qwen --to hf:int8",
            "Export for TensorRT-LLM, on two GPUs": "export runs/qwen --to tensorrt-llm:fp8 --tp 2",
            "Export the trial of a sweep that has the lowest KL": "export runs/sweep --trial best",
        },
        common=(
            "run",
            "to",
            "recipe",
            "out",
            "trial",
            "rounding",
            "kv_cache",
            "keep_float",
            "workers",
            "overwrite",
            "config",
        ),
    ),
    "eval": Usage(
        synopsis="RUN [FOLDER ...]",
        examples={
            "Score a run on WikiText-2": "eval runs/qwen",
            "Score it on your own text, and fail if it is too far from float": (
                "eval runs/qwen --data held-out.jsonl --max-kl 0.05"
            ),
            "Fail if it keeps under 99% of the float model's accuracy on two tasks": (
                "eval runs/qwen --tasks arc_easy hellaswag --min-recovery 0.99"
            ),
            "Compare two checkpoints from any tool": "eval ours theirs --reference Qwen/Qwen3-8B",
        },
        common=(
            "run",
            "others",
            "reference",
            "recipe",
            "data",
            "samples",
            "text",
            "tasks",
            "max_kl",
            "min_recovery",
            "json",
            "config",
        ),
    ),
    "sweep": Usage(
        synopsis="CONFIG --out RUN",
        examples={
            "Run every trial in a config's grid": "sweep configs/sweep.yaml --out runs/sweep",
            "List the trials, without running them": "sweep configs/sweep.yaml --dry-run",
        },
        common=(
            "config",
            "model",
            "out",
            "recipe",
            "export",
            "data",
            "samples",
            "seq_len",
            "workers",
            "device",
            "dry_run",
        ),
    ),
    "choose": Usage(
        synopsis="MODEL --gpu NAME --out RUN",
        examples={
            "Export the smallest model for an H100 that is within both limits": (
                "choose Qwen/Qwen3-32B --gpu h100 --max-size 45GB --max-kl 0.05 --out runs/h100"
            ),
            "Export the most accurate GGUF file that fits in 5 GB": (
                "choose Qwen/Qwen3-8B --export gguf --max-size 5GB --out runs/laptop"
            ),
        },
        common=(
            "model",
            "out",
            "gpu",
            "max_size",
            "max_kl",
            "export",
            "among",
            "data",
            "eval",
            "json",
            "dry_run",
            "config",
        ),
    ),
    "report": Usage(
        synopsis="RUN [FOLDER ...]",
        examples={
            "Write report.html in a run's folder": "report runs/qwen",
            "Put two sweeps in one report": "report runs/sweep-a runs/sweep-b --out both",
        },
        common=("run", "others", "out", "config"),
    ),
    "convert": Usage(
        synopsis="SOURCE --to FORMAT --out DIR",
        examples={
            "Turn Meta's shards into a Hugging Face folder": (
                "convert Llama3.1-8B --to hf --out llama-hf"
            ),
            "Write a model as two of Meta's shards": (
                "convert llama-hf --to meta --shards 2 --out llama-meta"
            ),
        },
        common=("source", "to", "out", "dtype", "overwrite", "config"),
    ),
    "inspect": Usage(
        synopsis="PATH",
        examples={
            "List an export's tensors": "inspect runs/qwen/exports/hf-fp8",
            "List one file's tensors, for a script to read": "inspect model.safetensors --json",
        },
        common=("path", "json", "config"),
    ),
    "verify": Usage(
        synopsis="PATH",
        examples={
            "Check all the exports of a run": "verify runs/qwen",
            "Check an export that was copied elsewhere": "verify /models/qwen --run runs/qwen",
        },
        common=("path", "run", "model", "config"),
    ),
}


def describe_with_examples(description: str, examples: dict[str, str]) -> str:
    """Return a description followed by its examples, each a comment and a line to type."""
    lines = [description, "", "Examples:"]
    for purpose, arguments in examples.items():
        lines.append(f"  # {purpose}")
        lines.append(f"  distquant {arguments}")
    return "\n".join(lines)


def group_title(kind: type, option_name: str) -> str:
    """Return the heading that lists one of the less common options of the config class `kind`."""
    for group, title in _GROUP_TITLES.items():
        if issubclass(kind, group) and option_name in {spec.name for spec in fields(group)}:
            return title
    return OTHER_GROUP
