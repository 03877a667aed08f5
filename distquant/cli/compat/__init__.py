"""`distquant compat nvidia|amd|meta|tenstorrent`: the flags of the scripts that distquant replaces.

A script's flags become one plain command, whose files are then put where the script left its own.
Most of distquant imports torch, so this package imports it only once there is work to do.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass

from distquant.cli.compat import amd, llama, nvidia
from distquant.cli.compat.common import AddArgument
from distquant.config.usage import describe_with_examples


@dataclass(frozen=True, kw_only=True)
class _Script:
    """A vendor's script that a `compat` command stands in for."""

    summary: str
    examples: dict[str, str]  # Each purpose maps to the arguments that follow `distquant`.
    add_flags: Callable[[AddArgument], None]
    run: Callable[[argparse.Namespace], str]  # This returns the summary to print.


_SCRIPTS = {
    "nvidia": _Script(
        summary="Write a checkpoint for TensorRT-LLM, with the flags of NVIDIA's quantize.py.",
        examples={
            "Quantize to FP8 for two GPUs": (
                "compat nvidia --model_dir Qwen/Qwen3-8B --qformat fp8 --tp_size 2 --output_dir out"
            )
        },
        add_flags=nvidia.nvidia_flags,
        run=nvidia.run_nvidia,
    ),
    "amd": _Script(
        summary="Write INT8 files for Ryzen AI 1.1, with the flags of AMD's save_weights.py.",
        examples={"Quantize llama-2-wts-hf/7B_chat for the NPU": "compat amd --model_name 7B_chat"},
        add_flags=amd.amd_flags,
        run=amd.run_amd,
    ),
    "meta": _Script(
        summary="Write bf16 shards, with the flags of Meta's convert_hf_weights_to_llama.py.",
        examples={
            "Convert a Llama into Meta's two shards": (
                "compat meta --model-path llama-13b --model-size 13B --output-dir shards"
            )
        },
        add_flags=llama.meta_flags,
        run=llama.run_meta,
    ),
    "tenstorrent": _Script(
        summary="Repack Meta's shards, with the arguments of Tenstorrent's repack_weights.py.",
        examples={"Repack shards into files of 5 layers": "compat tenstorrent shards chunks 5"},
        add_flags=llama.tenstorrent_flags,
        run=llama.run_tenstorrent,
    ),
}


def main(argv: list[str]) -> int:
    """Run the arguments that follow `distquant compat`, and print the summary."""
    flags = _build_parser().parse_args(argv)
    print(flags.run_script(flags))
    return 0


def _build_parser() -> argparse.ArgumentParser:
    """Return the parser of `distquant compat`, which has a subcommand for each script."""
    all_examples = {}
    for script in _SCRIPTS.values():
        all_examples.update(script.examples)
    parser = argparse.ArgumentParser(
        "distquant compat",
        description=describe_with_examples("Take the flags of a vendor's script.", all_examples),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )

    subparsers = parser.add_subparsers(required=True, metavar="|".join(_SCRIPTS))
    for name, script in _SCRIPTS.items():
        subparser = subparsers.add_parser(
            name,
            help=script.summary,
            description=describe_with_examples(script.summary, script.examples),
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        subparser.set_defaults(run_script=script.run)
        script.add_flags(subparser.add_argument)
        subparser.add_argument(
            "--overwrite",
            action="store_true",
            help="replace what distquant made here with other settings",
        )
    return parser
