"""AMD's save_weights.py."""

from __future__ import annotations

import argparse
import logging
import os
from pathlib import Path

from distquant import commands
from distquant.cli.compat.common import DEFAULT, Add, check_replaceable, plain, publish, typed
from distquant.cli.output import printed
from distquant.errors import UserError

log = logging.getLogger(__name__)

_AMD_MODES = {"dyn": ("--smooth", "none"), "smooth": ("--smooth", "norms", "--alpha", "0.5")}
_AMD_SCALES = "ext/smoothquant/act_scales/llama2-7b-gateproj.pt"


def amd_flags(add: Add) -> None:
    add("--model_name", default="7B_chat", help=f"a folder in llama-2-wts-hf ({DEFAULT})")
    add("--quant_mode", default="smooth", type=str.lower, choices=_AMD_MODES, help=DEFAULT)
    add("--action", default="save", type=str.lower, choices=("save", "read"), help=DEFAULT)
    add("--data", help=f"text to calibrate on, in place of $PYTORCH_AIE_PATH/{_AMD_SCALES}")


def amd(flags: argparse.Namespace) -> str:
    """AMD's save_weights.py: INT8 npz files and a pickled model for Ryzen AI 1.0 and 1.1."""
    from distquant.cli import summary
    from distquant.pipeline import job
    from distquant.writers import npz

    name, mode = flags.model_name, flags.quant_mode
    if Path(name).name != name:
        raise UserError(f"--model_name {name} is a path. Name a folder in llama-2-wts-hf.")
    model, weights = Path("llama-2-wts-hf", name), Path(f"weights_{name}")
    if flags.action == "read":
        return commands.run(plain("inspect", weights, overwrite=False), printed)
    if not model.is_dir():  # or it would be taken for a hub id
        raise UserError(f"There is no {model}. Run this beside it, or check --model_name.")
    runs = {each: Path(f"{weights}-{each}-run") for each in _AMD_MODES}
    config = plain(
        *("quantize", model, "--out", runs[mode], "--export", "npz", "--pth"),
        *("--dtype", "float32", *_AMD_MODES[mode], *_amd_statistics(flags)),
        overwrite=flags.overwrite,
    )
    places = {npz.WEIGHTS: weights, npz.PICKLE: Path(f"quantized_llama2_{name}.pth")}
    check_replaceable(list(places.values()), list(runs.values()))
    report = job.quantize(config)
    for own, place in places.items():
        publish(report.written[0].folder / own, place.resolve())
    where = " and ".join(map(str, places.values()))
    return f"{summary.describe_job(report)}\nUnder the script's names: {where}"


def _amd_statistics(flags: argparse.Namespace) -> tuple[str, ...]:
    if flags.quant_mode != "smooth":
        if flags.data:
            raise UserError("--quant_mode dyn calibrates nothing. Leave out --data, or use smooth.")
        return ()
    if flags.data:
        return ("--data", typed(flags.data))
    root = os.environ.get("PYTORCH_AIE_PATH")
    scales = Path(root, _AMD_SCALES) if root else None
    if scales and scales.is_file():
        return ("--act-scales", typed(scales))
    log.info("There is no %s, so this calibrates.", scales or "$PYTORCH_AIE_PATH")
    return ()
