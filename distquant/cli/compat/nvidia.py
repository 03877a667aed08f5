"""The flags of TensorRT-LLM's `quantize.py`, in its early and in its later releases."""

from __future__ import annotations

import argparse
from dataclasses import replace
from pathlib import Path

from distquant.cli.compat.common import (
    AddArgument,
    announce_command,
    check_replaceable,
    open_config_only,
    path_argument,
    publish,
)
from distquant.errors import UserError

_RECIPES_BY_QFORMAT = {
    "fp8": "fp8",
    "fp8_pc_pt": "fp8-dynamic",
    "int8_sq": "int8-static",
    "int8_wo": "w8",
    "int4_awq": "w4",
    "nvfp4": "nvfp4",
    "full_prec": "float",
}
# This maps the formats that distquant lacks to the nearest ones that it has.
_NEAREST_QFORMATS = {"int4_wo": "int4_awq", "w4a8_awq": "int4_awq or nvfp4"}

_BUDGET_REMEDY = (
    "Use `distquant quantize --export modelopt --recipe nvfp4 --promote-to fp8 --max-size SIZE`"
)
# This maps the later script's flags that have no equivalent here to what the user can do instead.
_REFUSED_FLAGS = {
    "nemo_ckpt_path": (
        "NeMo checkpoints aren't read. Convert it to a Hugging Face folder, and pass --model_dir"
    ),
    "medusa_model_dir": "Medusa heads aren't written. Quantize the base model alone",
    "autoq_format": _BUDGET_REMEDY,
    "auto_quantize_bits": _BUDGET_REMEDY,
    "quantize_lm_head": "The head stays in float. Leave it out",
    "quant_medusa_head": "Medusa heads aren't written. Leave it out",
}
_FLAGS_WITHOUT_VALUES = ("quantize_lm_head", "quant_medusa_head")
# These flags only matter beside a refused one, or say where the script keeps a whole model.
_IGNORED_FLAGS = (
    "decoder_type",
    "calib_tp_size",
    "calib_pp_size",
    "device_map",
    "tokenizer_max_seq_length",
    "num_medusa_heads",
    "num_medusa_layers",
    "max_draft_len",
    "medusa_hidden_act",
)


def nvidia_flags(add: AddArgument) -> None:
    """Add the flags of NVIDIA's script to a parser. Refused and ignored ones get no help."""
    add("--model_dir", help="the model, as a folder or a hub id")
    add("--export_path", help="the folder to write (default: exported_model)")
    add("--output_dir", help="the folder to write, with the later script's defaults")
    add(
        "--dtype",
        type=str.lower,
        help="the float type (default: float16, or auto with --output_dir)",
    )
    add(
        "--qformat",
        type=str.lower,
        choices=(*_RECIPES_BY_QFORMAT, *_NEAREST_QFORMATS),
        help="the quantization format (default: fp8, or full_prec with --output_dir)",
    )
    add(
        "--kv_cache_dtype",
        type=str.lower,
        choices=("fp8", "int8"),
        help="quantize the KV cache too",
    )
    add(
        "--awq_block_size",
        default=128,
        type=int,
        help="the group size of int4_awq (default: %(default)s)",
    )
    add(
        "--calib_dataset",
        "--data",
        dest="data",
        default="cnn_dailymail",
        help="the text to calibrate on (default: %(default)s)",
    )
    add(
        "--calib_size",
        default=512,
        type=int,
        help="the number of rows to calibrate on (default: %(default)s)",
    )
    add("--calib_max_seq_length", type=int, help="the most tokens in a row (default: 512)")
    add("--batch_size", type=int, help="the rows in a batch (default: chosen for the model)")
    add("--tp_size", type=int, help="the number of tensor-parallel ranks (default: 1)")
    add("--pp_size", type=int, help="the number of pipeline stages (default: 1)")
    add("--cp_size", type=int, help="the number of context-parallel ranks, which must be 1")
    add(
        "--device",
        type=str.lower,
        choices=("cuda", "cpu"),
        help="where to compute (default: a GPU if there is one)",
    )
    add("--cache_dir", help="the folder for downloads from the hub")
    add("--seed", type=int, help="ignored, since the script doesn't shuffle")
    add(
        "--target",
        type=str.lower,
        choices=("tensorrt-llm", "modelopt"),
        help="the layout to write: modelopt is for TensorRT-LLM 1.3 and later, and for nvfp4",
    )
    add(
        "--rounding",
        type=str.lower,
        choices=("nearest", "gptq", "best"),
        help="how to round the weights (default: best for int4_awq and nvfp4, or else nearest)",
    )
    for name in (*_REFUSED_FLAGS, *_IGNORED_FLAGS):
        action = "store_true" if name in _FLAGS_WITHOUT_VALUES else "store"
        add(f"--{name}", action=action, help=argparse.SUPPRESS)


def run_nvidia(flags: argparse.Namespace) -> str:
    """Write a quantized checkpoint for TensorRT-LLM, as NVIDIA's quantize.py does."""
    _check_flags(flags)
    from distquant.cli import summary
    from distquant.pipeline import job

    default_qformat = "full_prec" if _is_later_script(flags) else "fp8"
    recipe = _RECIPES_BY_QFORMAT[flags.qformat or default_qformat]
    target = flags.target or ("modelopt" if recipe == "nvfp4" else "tensorrt-llm")
    folder = Path(flags.output_dir or flags.export_path or "exported_model").resolve()
    run = Path(f"{folder}-run")

    words: list[object] = ["quantize", path_argument(flags.model_dir)]
    words += ["--out", path_argument(summary.path_as_typed(run))]
    words += ["--export", f"{target}:{recipe}", "--dtype", _choose_dtype(flags)]
    words += ["--data", path_argument(flags.data), "--samples", flags.calib_size]
    words += _further_options(flags, recipe, target)
    config = announce_command(words, flags.overwrite)
    _print_differences(flags, target)

    check_replaceable([folder], [run])
    report = job.quantize(config)
    (written,) = report.written
    publish(written.folder, folder)
    return summary.describe_job(replace(report, written=[replace(written, folder=folder)]))


def _check_flags(flags: argparse.Namespace) -> None:
    """Refuse flags that distquant has no equivalent for, that conflict, or that are missing."""
    for name, remedy in _REFUSED_FLAGS.items():
        if getattr(flags, name):
            raise UserError(f"--{name} has no direct equivalent. {remedy}.")
    if flags.qformat in _NEAREST_QFORMATS:
        nearest = _NEAREST_QFORMATS[flags.qformat]
        raise UserError(f"distquant has no {flags.qformat}. Use --qformat {nearest}.")
    if flags.cp_size not in (None, 1):
        raise UserError("No checkpoint here has context-parallel ranks. Leave out --cp_size.")
    if flags.output_dir and flags.export_path:
        raise UserError("--output_dir and --export_path name the same folder. Give one.")
    if not flags.model_dir:
        raise UserError("--model_dir is missing. Pass a folder or a hub id.")


def _is_later_script(flags: argparse.Namespace) -> bool:
    """Return whether the flags are those of the later script, which has other defaults."""
    return flags.output_dir is not None


def _choose_dtype(flags: argparse.Namespace) -> str:
    """Return the type to export in. As in the script, `auto` turns float32 into float16."""
    dtype = flags.dtype or ("auto" if _is_later_script(flags) else "float16")
    if dtype != "auto":
        return dtype
    model_dtype = open_config_only(flags.model_dir, cache_dir=flags.cache_dir).dtype_name
    return "float16" if model_dtype == "float32" else model_dtype


def _further_options(flags: argparse.Namespace, recipe: str, target: str) -> list[object]:
    """Return the plain command's options for those of the optional flags that were given."""
    options = {
        "--kv-cache": flags.kv_cache_dtype,
        "--seq-len": flags.calib_max_seq_length,
        "--batch-size": flags.batch_size,
        "--device": flags.device,
        "--rounding": flags.rounding,
    }
    if recipe == "w4":
        options["--group-size"] = flags.awq_block_size
    if flags.cache_dir is not None:
        options["--cache-dir"] = path_argument(flags.cache_dir)
    if target == "tensorrt-llm":
        options["--tp"] = flags.tp_size
        options["--pp"] = flags.pp_size

    words: list[object] = []
    for option, value in options.items():
        if value is not None:
            words += [option, value]
    return words


def _print_differences(flags: argparse.Namespace, target: str) -> None:
    """Tell the user which layout is written, and which of their flags change nothing."""
    if target == "modelopt":
        print("This writes ModelOpt's Hugging Face layout, for TensorRT-LLM's PyTorch backend.")
        if flags.tp_size or flags.pp_size:
            print("It has no ranks: give --tp_size and --pp_size to trtllm-serve.")
    else:
        print(
            "This writes a tensorrt-llm checkpoint, in place of AMMO's retired JSON and npz layout."
        )
        print("It is for releases 1.0 to 1.2. For 1.3 and later, add --target modelopt.")

    if flags.seed is not None:
        print("--seed changes nothing: as in the script, the first rows are taken, unshuffled.")
    ignored = [f"--{name}" for name in _IGNORED_FLAGS if getattr(flags, name)]
    if ignored:
        print(f"These flags change nothing here: {', '.join(ignored)}.")
