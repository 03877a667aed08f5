"""The `modelopt` target: a Hugging Face folder in NVIDIA ModelOpt's layout.

TensorRT-LLM's PyTorch backend, vLLM and SGLang load it. It differs from the `hf` target only in
its tensors' names, their packing and its labels.
"""

from functools import partial
from pathlib import Path

from distquant.base.files import write_json
from distquant.config import LayoutOptions
from distquant.errors import UserError
from distquant.model.source import Source
from distquant.quant.formats import W4
from distquant.quant.plan import Plan
from distquant.store.result import Result
from distquant.writers import BlockReader, CodeReader, Files, Writer
from distquant.writers.common import check_scheme
from distquant.writers.consumers import assess_support
from distquant.writers.hf.folder import check_loadable, folder_files
from distquant.writers.hf.reader import contents, open_folder
from distquant.writers.modelopt.labels import hf_quant_config, quantization_config
from distquant.writers.modelopt.schemes import SCHEMES
from distquant.writers.modelopt.servers import SERVERS
from distquant.writers.modelopt.tensors import MODELOPT
from distquant.writers.servers import TENSORRT_W4_GROUP_SIZES


def resolve(plan: Plan, source: Source, layout: LayoutOptions) -> Plan:
    """Return the plan unchanged, or refuse it if ModelOpt's layout can't hold it."""
    check_scheme("modelopt", plan, SCHEMES, "The hf target takes the other recipes.")
    check_loadable("modelopt", plan, source.arch)
    if plan.kv_cache == "int8":
        raise UserError("ModelOpt's loaders have no INT8 KV cache. Use --kv-cache fp8.")
    _check_w4_layers(plan, source)
    return plan


def _check_w4_layers(plan: Plan, source: Source) -> None:
    """Refuse INT4 layers that TensorRT-LLM has no kernel for, or that can't be packed."""
    for index, linear in source.arch.linears():
        layer = plan.layer(index, linear)
        if layer.scheme != W4:
            continue
        assert layer.weight is not None
        if layer.weight.group_size not in TENSORRT_W4_GROUP_SIZES:
            raise UserError("TensorRT-LLM runs `w4` only with --group-size 64 or 128. Use one.")
        rows = linear.shape[-2]
        if rows % 2:
            raise UserError(
                f"ModelOpt packs INT4 rows in pairs, and {linear.module} has {rows}. "
                "Leave it in float with --keep-float."
            )


def files(result: Result, layout: LayoutOptions) -> Files:
    """List the export's files. The labels are both in config.json and in a file of their own."""
    labels = hf_quant_config(result)
    export_files = folder_files(result, MODELOPT, quantization_config(labels))
    export_files["hf_quant_config.json"] = partial(write_json, content=labels)
    return export_files


def next_steps(result: Result, layout: LayoutOptions, folder: Path) -> list[str]:
    """Return each server's command for the export in `folder`, or the reason why it has none."""
    return assess_support("modelopt", result.plan, result.source).lines(folder)


def read_back(folder: Path, shapes: Result, layout: LayoutOptions) -> BlockReader:
    """Open the export in `folder`, to read its blocks as floats."""
    return open_folder(MODELOPT, folder, shapes).floats


def read_codes(folder: Path, shapes: Result) -> CodeReader:
    """Open the export in `folder`, to read its blocks as codes and scales."""
    return open_folder(MODELOPT, folder, shapes).codes


WRITER = Writer(
    resolve=resolve,
    files=files,
    next_steps=next_steps,
    contents=contents,
    read_back=read_back,
    read_codes=read_codes,
    takes_any_model=True,
    servers=SERVERS,
    tolerance=2**-21,  # A global scale is stored as its reciprocal.
)
