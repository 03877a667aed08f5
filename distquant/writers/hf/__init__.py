"""A Hugging Face folder with compressed-tensors labels, for transformers, vLLM and SGLang.

For FP8 and INT8 it also holds `hf_quant_config.json`, which TensorRT-LLM prefers to those labels.
"""

from functools import partial
from pathlib import Path

from distquant.base.files import write_json
from distquant.config import LayoutOptions
from distquant.model.source import Source
from distquant.quant.plan import Plan
from distquant.store.result import Result
from distquant.writers import BlockReader, Files, Writer
from distquant.writers.common import check_scheme
from distquant.writers.consumers import support_of
from distquant.writers.hf.folder import check_loadable, folder_files
from distquant.writers.hf.gpt_oss import has_mxfp4_stacks, with_only_experts
from distquant.writers.hf.labels import SCHEMES, quantization_config, tensorrt_labels
from distquant.writers.hf.reader import block_reader, contents
from distquant.writers.hf.servers import SERVERS
from distquant.writers.hf.tensors import COMPRESSED_TENSORS


def resolve(plan: Plan, source: Source, layout: LayoutOptions) -> Plan:
    check_scheme("hf", plan, SCHEMES)
    if has_mxfp4_stacks(plan, source.arch):
        return with_only_experts(plan, source.arch)
    check_loadable("hf", plan, source.arch)
    return plan


def files(result: Result, layout: LayoutOptions) -> Files:
    written = folder_files(result, COMPRESSED_TENSORS, quantization_config(result))
    if labels := tensorrt_labels(result):
        written["hf_quant_config.json"] = partial(write_json, content=labels)
    return written


def next_steps(result: Result, layout: LayoutOptions, folder: Path) -> list[str]:
    return support_of("hf", result.plan, result.source).lines(folder)


def read_back(folder: Path, shapes: Result, layout: LayoutOptions) -> BlockReader:
    return block_reader(COMPRESSED_TENSORS, folder, shapes)


WRITER = Writer(
    resolve=resolve,
    files=files,
    next_steps=next_steps,
    contents=contents,
    read_back=read_back,
    takes_any_model=True,
    takes_signed_scales=True,
    servers=SERVERS,
)
