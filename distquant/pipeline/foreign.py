"""`distquant verify` for a folder that ModelOpt wrote. It has no checksums and no run, so this
checks what a server takes on trust: that its tensors are what its labels say."""

from pathlib import Path

import torch

from distquant.base.files import read_json
from distquant.errors import UserError
from distquant.model.formats.checkpoint import ALL_ROWS, open_checkpoint
from distquant.model.formats.hub import locate
from distquant.model.formats.quantized import coded_read
from distquant.model.opening import open_source
from distquant.model.source import finite
from distquant.quant.served import served
from distquant.quant.served.fusion import unequal_global_scale


def is_modelopts(folder: Path) -> bool:
    file = folder / "hf_quant_config.json"
    return file.is_file() and (read_json(file).get("producer") or {}).get("name") == "modelopt"


def verify_modelopts(folder: Path) -> str:
    source = open_source(locate(str(folder)), to_quantize=False)
    for name, stored in open_checkpoint(folder).items():
        if "scale" in name:
            finite(stored.read(ALL_ROWS).to(torch.float32), name)
    formats = served(source).formats  # it refuses tensors that don't match their labels
    if module := unequal_global_scale(source):
        raise UserError(
            f"{folder}: {module} has another global scale than the layers that servers fuse it "
            "with, and they would run all under one. Export it again."
        )
    for name in source.checkpoint:
        finite(source.read(name), name)
    count = sum(coded_read(stored) is not None for stored in source.checkpoint.values())
    return (
        f"{folder}: ModelOpt's {formats}. Its {count} quantized matrices match their labels, and "
        "every value is finite. To score it, run `distquant eval` with --reference."
    )
