"""The flags of `save_weights.py`, from AMD's Ryzen AI 1.0 and 1.1."""

from __future__ import annotations

import argparse
import logging
import os
from pathlib import Path

from distquant import commands
from distquant.cli.compat.common import (
    AddArgument,
    announce_command,
    check_replaceable,
    path_argument,
    publish,
)
from distquant.cli.output import render_outcome
from distquant.errors import UserError

log = logging.getLogger(__name__)

_MODELS_FOLDER = "llama-2-wts-hf"
# This maps each `--quant_mode` to the plain command's smoothing options.
_MODES = {"dyn": ("--smooth", "none"), "smooth": ("--smooth", "norms", "--alpha", "0.5")}
# AMD's installation has SmoothQuant's published statistics here, below $PYTORCH_AIE_PATH.
_ACT_SCALES = "ext/smoothquant/act_scales/llama2-7b-gateproj.pt"


def amd_flags(add: AddArgument) -> None:
    """Add the flags of AMD's script to a parser."""
    add(
        "--model_name",
        default="7B_chat",
        help=f"the model's folder in {_MODELS_FOLDER} (default: %(default)s)",
    )
    add(
        "--quant_mode",
        default="smooth",
        type=str.lower,
        choices=_MODES,
        help="whether to apply SmoothQuant first (default: %(default)s)",
    )
    add(
        "--action",
        default="save",
        type=str.lower,
        choices=("save", "read"),
        help="write the files, or list those that were written (default: %(default)s)",
    )
    add("--data", help=f"text to calibrate on, in place of $PYTORCH_AIE_PATH/{_ACT_SCALES}")


def run_amd(flags: argparse.Namespace) -> str:
    """Write INT8 npz files and a pickled model, as AMD's save_weights.py does for Ryzen AI 1.1."""
    from distquant.cli import summary
    from distquant.pipeline import job
    from distquant.writers import npz

    name = flags.model_name
    if Path(name).name != name:
        raise UserError(f"--model_name {name} is a path. Name a folder in {_MODELS_FOLDER}.")
    weights_folder = Path(f"weights_{name}")
    if flags.action == "read":
        return commands.run(
            announce_command(["inspect", weights_folder], overwrite=False), render_outcome
        )

    model = Path(_MODELS_FOLDER, name)
    if not model.is_dir():  # The plain command would take it for a hub id.
        raise UserError(f"There is no {model}. Run this beside it, or check --model_name.")
    runs = {mode: Path(f"{weights_folder}-{mode}-run") for mode in _MODES}
    words = ["quantize", model, "--out", runs[flags.quant_mode], "--export", "npz", "--pth"]
    words += ["--dtype", "float32", *_MODES[flags.quant_mode], *_calibration_options(flags)]
    config = announce_command(words, flags.overwrite)

    # Both modes write to the same places, so either mode's files may be replaced.
    places = {npz.WEIGHTS: weights_folder, npz.PICKLE: Path(f"quantized_llama2_{name}.pth")}
    check_replaceable(list(places.values()), list(runs.values()))
    report = job.quantize(config)
    export_folder = report.written[0].folder
    for exported_name, place in places.items():
        publish(export_folder / exported_name, place.resolve())

    place_names = " and ".join(map(str, places.values()))
    return f"{summary.describe_job(report)}\nUnder the script's names: {place_names}"


def _calibration_options(flags: argparse.Namespace) -> list[str]:
    """Return the plain command's options that say where the smoothing statistics come from."""
    if flags.quant_mode != "smooth":
        if flags.data:
            raise UserError("--quant_mode dyn calibrates nothing. Leave out --data, or use smooth.")
        return []
    if flags.data:
        return ["--data", path_argument(flags.data)]

    installation = os.environ.get("PYTORCH_AIE_PATH")
    act_scales = Path(installation, _ACT_SCALES) if installation else None
    if act_scales and act_scales.is_file():
        return ["--act-scales", path_argument(act_scales)]
    log.info("There is no %s, so this calibrates.", act_scales or "$PYTORCH_AIE_PATH")
    return []
