"""`distquant verify` for a third-party checkpoint that ModelOpt wrote.

Such a folder has no checksums and no run to compare with. So this checks what a server takes on
trust: that the tensors are what the labels say.
"""

from pathlib import Path

import torch

from distquant.base.files import read_json
from distquant.errors import UserError
from distquant.model.formats.checkpoint import ALL_ROWS, open_checkpoint
from distquant.model.formats.hub import locate
from distquant.model.formats.quantized import coded_read
from distquant.model.opening import open_source
from distquant.model.source import check_finite
from distquant.quant.third_party import read_third_party
from distquant.quant.third_party.fusion import unequal_global_scale


def is_modelopt_checkpoint(folder: Path) -> bool:
    """Return whether the folder's hf_quant_config.json names ModelOpt as its producer."""
    file = folder / "hf_quant_config.json"
    if not file.is_file():
        return False
    producer = read_json(file).get("producer") or {}
    return producer.get("name") == "modelopt"


def verify_modelopt_checkpoint(folder: Path) -> str:
    """Check a checkpoint that ModelOpt wrote, and return a summary for the user.

    Refuse it if a tensor disagrees with its labels, if a value is not finite, or if layers that
    servers fuse have different global scales.
    """
    source = open_source(locate(str(folder)), to_quantize=False)
    for name, stored in open_checkpoint(folder).items():
        if "scale" in name:
            check_finite(stored.read(ALL_ROWS).to(torch.float32), name)

    formats = read_third_party(
        source
    ).formats  # This refuses tensors that don't match their labels.
    module = unequal_global_scale(source)
    if module:
        raise UserError(
            f"{folder}: {module} has another global scale than the layers that servers fuse it "
            "with, and a server would run them all under one. Export it again."
        )
    for name in source.checkpoint:
        check_finite(source.read(name), name)

    count = sum(coded_read(stored) is not None for stored in source.checkpoint.values())
    return (
        f"{folder}: ModelOpt's {formats}. Its {count} quantized matrices match their labels, and "
        "every value is finite. To score it, run `distquant eval` with --reference."
    )
