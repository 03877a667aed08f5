"""TensorRT-LLM's quantize.py, with the flags of its early and of its later releases."""

from __future__ import annotations

import argparse
from dataclasses import replace
from pathlib import Path

from distquant.cli.compat.common import (
    DEFAULT,
    Add,
    check_replaceable,
    open_outline,
    plain,
    publish,
    typed,
)
from distquant.errors import UserError

_QFORMATS = {"fp8": "fp8", "fp8_pc_pt": "fp8-dynamic", "int8_sq": "int8-static", "int8_wo": "w8"}
_QFORMATS |= {"int4_awq": "w4", "nvfp4": "nvfp4", "full_prec": "float"}
_NEAREST = {"int4_wo": "int4_awq", "w4a8_awq": "int4_awq or nvfp4"}  # to formats that we lack
_NEMO = "NeMo checkpoints aren't read. Convert it to a Hugging Face folder, and pass --model_dir"
_BUDGET = (
    "Use `distquant quantize --export modelopt --recipe nvfp4 --promote-to fp8 --max-size SIZE`"
)
# The later script's flags that have no equivalent here, and what to do instead.
_REFUSED = {
    "nemo_ckpt_path": _NEMO,
    "medusa_model_dir": "Medusa heads aren't written. Quantize the base model alone",
    "autoq_format": _BUDGET,
    "auto_quantize_bits": _BUDGET,
    "quantize_lm_head": "The head stays in float. Leave it out",
    "quant_medusa_head": "Medusa heads aren't written. Leave it out",
}
_SWITCHES = ("quantize_lm_head", "quant_medusa_head")
# These only go with those, or say where the script keeps a whole model.
_IDLE = (
    *("decoder_type", "calib_tp_size", "calib_pp_size", "device_map", "tokenizer_max_seq_length"),
    *("num_medusa_heads", "num_medusa_layers", "max_draft_len", "medusa_hidden_act"),
)


def nvidia_flags(add: Add) -> None:
    add("--model_dir", help="a folder or a hub id")
    add("--export_path", help="default: exported_model")
    add("--output_dir", help="the same, and then the later script's defaults hold")
    add("--dtype", type=str.lower, help="default: float16; with --output_dir, auto")
    formats = (*_QFORMATS, *_NEAREST)
    add("--qformat", type=str.lower, choices=formats, help="default: fp8; or full_prec, likewise")
    add("--kv_cache_dtype", type=str.lower, choices=("fp8", "int8"), help="default: float")
    add("--awq_block_size", default=128, type=int, help=DEFAULT)
    add("--calib_dataset", "--data", dest="data", default="cnn_dailymail", help=DEFAULT)
    add("--calib_size", default=512, type=int, help=DEFAULT)
    add("--calib_max_seq_length", type=int, help="default: 512")
    add("--batch_size", type=int, help="default: from the model")
    for name in ("tp", "pp", "cp"):
        add(f"--{name}_size", type=int, help="default: 1")
    add("--device", type=str.lower, choices=("cuda", "cpu"), help="default: a GPU if there is one")
    add("--cache_dir", help="where hub downloads go")
    add("--seed", type=int, help="has no effect: the script doesn't shuffle")
    about = "not in the script: modelopt is for TensorRT-LLM 1.3 and later, and for nvfp4"
    add("--target", type=str.lower, choices=("tensorrt-llm", "modelopt"), help=about)
    for name in (*_REFUSED, *_IDLE):
        add(
            f"--{name}",
            action="store_true" if name in _SWITCHES else "store",
            help=argparse.SUPPRESS,
        )


def nvidia(flags: argparse.Namespace) -> str:
    """NVIDIA's quantize.py: a checkpoint for TensorRT-LLM."""
    _check_flags(flags)
    from distquant.cli import summary
    from distquant.pipeline import job

    later = flags.output_dir is not None
    recipe = _QFORMATS[flags.qformat or ("full_prec" if later else "fp8")]
    target = flags.target or ("modelopt" if recipe == "nvfp4" else "tensorrt-llm")
    folder = Path(flags.output_dir or flags.export_path or "exported_model").resolve()
    run, dtype = Path(f"{folder}-run"), flags.dtype or ("auto" if later else "float16")
    if dtype == "auto":  # the script's own rule
        dtype = open_outline(flags.model_dir, cache_dir=flags.cache_dir).dtype_name
        dtype = dtype.replace("float32", "float16")
    given = {"--kv-cache": flags.kv_cache_dtype, "--seq-len": flags.calib_max_seq_length}
    given |= {"--batch-size": flags.batch_size, "--device": flags.device}
    given |= {"--group-size": flags.awq_block_size if recipe == "w4" else None}
    given |= {"--cache-dir": flags.cache_dir and typed(flags.cache_dir)}
    given |= {"--tp": flags.tp_size, "--pp": flags.pp_size} if target == "tensorrt-llm" else {}
    config = plain(
        *("quantize", typed(flags.model_dir), "--out", typed(summary.shown(run))),
        *("--export", f"{target}:{recipe}", "--dtype", dtype),
        *("--data", typed(flags.data), "--samples", flags.calib_size),
        *(word for pair in given.items() if pair[1] is not None for word in pair),
        overwrite=flags.overwrite,
    )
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
    if idle := [f"--{name}" for name in _IDLE if getattr(flags, name)]:
        print(f"These change nothing here: {', '.join(idle)}.")
    check_replaceable([folder], [run])
    report = job.quantize(config)
    (written,) = report.written
    publish(written.folder, folder)
    return summary.describe_job(replace(report, written=[replace(written, folder=folder)]))


def _check_flags(flags: argparse.Namespace) -> None:
    for name, remedy in _REFUSED.items():
        if getattr(flags, name):
            raise UserError(f"--{name} has no direct equivalent. {remedy}.")
    if flags.qformat in _NEAREST:
        raise UserError(
            f"distquant has no {flags.qformat}. Use --qformat {_NEAREST[flags.qformat]}."
        )
    if flags.cp_size not in (None, 1):
        raise UserError("No checkpoint here has context-parallel ranks. Leave out --cp_size.")
    if flags.output_dir and flags.export_path:
        raise UserError("--output_dir and --export_path name the same folder. Give one.")
    if not flags.model_dir:
        raise UserError("--model_dir is missing. Pass a folder or a hub id.")
