"""A Hugging Face folder in NVIDIA ModelOpt's layout, for TensorRT-LLM's PyTorch backend, vLLM and
SGLang. It differs from `hf` only in names, packing and labels."""

from functools import partial
from pathlib import Path

from distquant.base.files import write_json
from distquant.config import LayoutOptions
from distquant.errors import UserError
from distquant.model.source import Source
from distquant.quant.formats import W4
from distquant.quant.plan import Plan
from distquant.store.result import Result
from distquant.writers import BlockReader, Files, Writer
from distquant.writers.common import check_scheme
from distquant.writers.consumers import support_of
from distquant.writers.hf.folder import check_loadable, folder_files
from distquant.writers.hf.reader import block_reader, contents
from distquant.writers.modelopt.labels import ALGORITHMS, config_labels, own_labels
from distquant.writers.modelopt.servers import SERVERS
from distquant.writers.modelopt.tensors import MODELOPT


def resolve(plan: Plan, source: Source, layout: LayoutOptions) -> Plan:
    check_scheme("modelopt", plan, ALGORITHMS, "The hf target takes the other recipes.")
    check_loadable("modelopt", plan, source.arch)
    if plan.kv_cache == "int8":
        raise UserError("ModelOpt's loaders have no INT8 KV cache. Use --kv-cache fp8.")
    for index, linear in source.arch.linears():
        if (fmt := plan.layer(index, linear)).scheme != W4:
            continue
        if fmt.weight and fmt.weight.group_size not in (64, 128):
            raise UserError("TensorRT-LLM runs `w4` only with --group-size 64 or 128. Use one.")
        if linear.shape[-2] % 2:
            raise UserError(
                f"ModelOpt packs INT4 rows in pairs, and {linear.module} has {linear.shape[-2]}. "
                "Spare it with --keep-float."
            )
    return plan


def files(result: Result, layout: LayoutOptions) -> Files:
    labels = own_labels(result)
    written = folder_files(result, MODELOPT, config_labels(labels))
    return written | {"hf_quant_config.json": partial(write_json, content=labels)}


def next_steps(result: Result, layout: LayoutOptions, folder: Path) -> list[str]:
    return support_of("modelopt", result.plan, result.source).lines(folder)


def read_back(folder: Path, shapes: Result, layout: LayoutOptions) -> BlockReader:
    return block_reader(MODELOPT, folder, shapes)


WRITER = Writer(
    resolve=resolve,
    files=files,
    next_steps=next_steps,
    contents=contents,
    read_back=read_back,
    takes_any_model=True,
    servers=SERVERS,
    tolerance=2**-21,  # A global scale is stored as its reciprocal.
)
