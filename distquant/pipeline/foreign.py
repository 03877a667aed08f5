"""`distquant verify` for a folder that ModelOpt wrote. It has no checksums and no run, so this
checks what a server takes on trust: that its tensors are what its labels say."""

from fnmatch import fnmatchcase
from pathlib import Path

import torch

from distquant.base.files import read_json
from distquant.errors import UserError
from distquant.model.formats.checkpoint import ALL_ROWS, open_checkpoint
from distquant.model.formats.hub import locate
from distquant.model.opening import open_source
from distquant.model.skeleton import read_config
from distquant.model.source import finite
from distquant.quant.served import WEIGHT_SCALES, modelopt_algorithm, modules_on_disk, served


def is_modelopts(folder: Path) -> bool:
    file = folder / "hf_quant_config.json"
    return file.is_file() and (read_json(file).get("producer") or {}).get("name") == "modelopt"


def verify_modelopts(folder: Path) -> str:
    source = open_source(locate(str(folder)), to_quantize=False)
    formats = served(source).formats  # it refuses an input scale that is missing
    labels, files, count = read_config(folder, str(folder))[1], open_checkpoint(folder), 0
    excluded = labels.get("ignore") or labels.get("exclude_modules") or ()
    for index, linear in source.arch.linears():
        fused = (
            modules_on_disk(source, index, e) for e in source.arch.block(index).fused_with(linear)
        )
        for module, *group in zip(modules_on_disk(source, index, linear), *fused, strict=True):
            spared = any(fnmatchcase(f"{module}.", f"{pattern}.*") for pattern in excluded)
            labelled = bool(modelopt_algorithm(labels, module)) and not spared
            if labelled != any(f"{module}.{kind}" in files for kind in WEIGHT_SCALES):
                states = ("in float", "quantized")
                raise UserError(
                    f"{folder}: {module} is {states[not labelled]}, and its labels say "
                    f"{states[labelled]}. Export it again."
                )
            outer = [files.get(f"{each}.weight_scale_2") for each in group]
            if len({float(scale.read(ALL_ROWS)) for scale in outer if scale}) > 1:
                raise UserError(
                    f"{folder}: {module} has another global scale than the layers that servers "
                    "fuse it with, and they would run all under one. Export it again."
                )
            count += labelled
    for name in (name for name in files if "scale" in name):
        finite(files[name].read(ALL_ROWS).to(torch.float32), name)
    for name in source.checkpoint:
        finite(source.read(name), name)
    return (
        f"{folder}: ModelOpt's {formats}. Its {count} quantized matrices match their labels, and "
        "every value is finite. To score it, run `distquant eval` with --reference."
    )
