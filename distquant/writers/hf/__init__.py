"""A Hugging Face folder with compressed-tensors labels, for transformers, vLLM and SGLang.

For FP8 and INT8 it also holds `hf_quant_config.json`, which TensorRT-LLM prefers to those labels.
"""

import shutil
from functools import partial
from pathlib import Path

from distquant.base.files import write_json
from distquant.config import LayoutOptions
from distquant.errors import UserError
from distquant.model.architecture import Architecture
from distquant.model.source import Source
from distquant.quant.plan import Plan
from distquant.store.result import Result
from distquant.writers import Files
from distquant.writers.common import check_scheme
from distquant.writers.hf.config import model_config
from distquant.writers.hf.gpt_oss import has_mxfp4_stacks, with_only_experts
from distquant.writers.hf.labels import SCHEMES, tensorrt_labels
from distquant.writers.hf.reader import contents as contents
from distquant.writers.hf.reader import read_back as read_back
from distquant.writers.hf.servers import EXPERTS_APART_IN_VLLM, describe_servers
from distquant.writers.hf.servers import consumers as consumers
from distquant.writers.hf.weights import weight_files
from distquant.writers.side_files import copied_companions

LAYOUT: tuple[str, ...] = ()
MIXES = SIGNED_SCALES = True
SOURCE_CARD = "SOURCE_README.md"


def resolve(plan: Plan, source: Source, layout: LayoutOptions) -> Plan:
    check_scheme("hf", plan, SCHEMES)
    if source.arch.family.transposed and (plan.attention.weight or plan.kv_cache):
        raise UserError(
            "A quantized GPT-2 can't be exported as hf: transformers misreads quantized Conv1D "
            "layers. Use --recipe float with no --kv-cache, or --export tensorrt-llm."
        )
    if plan.kv_cache and not any(layout.attention for layout in source.arch.layouts):
        raise UserError(
            f"`{source.arch.model_type}` caches something other than each block's own keys and "
            "values, so it has no place for their scales. Leave out --kv-cache."
        )
    if has_mxfp4_stacks(plan, source.arch):
        return with_only_experts(plan, source.arch)
    _check_experts(plan, source.arch)
    return plan


def _check_experts(plan: Plan, arch: Architecture) -> None:
    """Quantized experts are a matrix each. A loader that wants them stacked finds none, and
    transformers then draws them at random."""
    for index, linear in arch.linears():
        form = arch.block(index).form
        readable = form and (form.loads_apart or arch.model_type in EXPERTS_APART_IN_VLLM)
        if form and linear.experts and plan.layer(index, linear).weight and not readable:
            own = "--recipe mxfp4-weights alone, " * (arch.model_type == "gpt_oss")
            raise UserError(
                f"No loader is known to take the experts of `{arch.model_type}` in {plan.name}: "
                f"transformers has them only stacked and in float. Use {own}--keep-float "
                f"{form.module}, or a sweep to score the recipe."
            )


def files(result: Result, layout: LayoutOptions) -> Files:
    written: Files = {"config.json": partial(write_json, content=model_config(result))}
    if labels := tensorrt_labels(result):
        written["hf_quant_config.json"] = partial(write_json, content=labels)
    if card := result.source.card:
        written[SOURCE_CARD] = partial(shutil.copyfile, card)
    return written | copied_companions(result.source) | weight_files(result)


def next_steps(result: Result, layout: LayoutOptions, folder: Path) -> list[str]:
    return describe_servers(result, folder)
