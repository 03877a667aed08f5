"""The checks and files that all Hugging Face folders share: `hf`, `modelopt` and `ryzen-ai`."""

from functools import partial
from typing import Any

from distquant.base.files import write_json
from distquant.base.paths import SOURCE_CARD
from distquant.errors import UserError
from distquant.model.architecture import Architecture
from distquant.quant.plan import Plan
from distquant.store.result import Result
from distquant.writers import Files
from distquant.writers.hf.config import model_config
from distquant.writers.hf.weights import Dialect, weight_files
from distquant.writers.servers import EXPERTS_APART_IN_VLLM, UNCHECKED_FAMILY
from distquant.writers.side_files import copy_card, side_file_writers

# For some families, this is why vLLM takes no matrix for each expert. It follows the name "vLLM".
_ONLY_STACKED = "takes them only stacked, which distquant doesn't write in this recipe"
_WHY_NOT_IN_VLLM = {
    "gpt_oss": "takes them only with gate and up fused, in layouts of its own",
    "inkling_mm_model": _ONLY_STACKED,
    "inkling_text": _ONLY_STACKED,
    "minimax_m3_vl_text": "has no code for this class",
    "mistral3": "finds no class for the Mistral 4 inside this checkpoint",
    "muse_spark": "takes them only in ModelOpt's NVFP4, which has not been checked",
    "zaya": _ONLY_STACKED,
}


def check_loadable(target: str, plan: Plan, arch: Architecture) -> None:
    """Refuse a plan that no loader takes from a Hugging Face folder, whatever its labels."""
    if arch.family.transposed and (plan.attention.weight or plan.kv_cache):
        remedies = "hf:float with no --kv-cache"
        if not arch.family.added:  # The tensorrt-llm target takes no traced family.
            remedies += ", or --export tensorrt-llm"
        raise UserError(
            f"A quantized `{arch.model_type}` can't be exported as {target}: transformers misreads "
            f"quantized Conv1D layers. Use {remedies}."
        )
    if plan.kv_cache and not any(layout.attention for layout in arch.layouts):
        raise UserError(
            f"`{arch.model_type}` caches something other than each block's own keys and "
            "values, so it has no place for their scales. Leave out --kv-cache."
        )
    _check_experts_loadable(plan, arch)


def _check_experts_loadable(plan: Plan, arch: Architecture) -> None:
    """Refuse to quantize experts that loaders take only as one stacked tensor.

    We write a quantized matrix for each expert. Such a loader would find no stack, and transformers
    would then initialize the experts at random.
    """
    if arch.model_type in EXPERTS_APART_IN_VLLM:
        return
    for index, linear in arch.linears():
        form = arch.block(index).form
        if form is None or form.loads_apart:
            continue
        if linear.experts and plan.layer(index, linear).weight:
            remedies = f"--keep-float {form.module}, or a sweep to score the recipe"
            if arch.model_type == "gpt_oss":
                remedies = f"hf with --recipe mxfp4-weights alone, {remedies}"
            in_vllm = _WHY_NOT_IN_VLLM.get(arch.model_type, UNCHECKED_FAMILY)
            raise UserError(
                f"No loader is known to take the experts of `{arch.model_type}` in {plan.name}: "
                f"transformers has them only stacked and in float, and vLLM {in_vllm}. "
                f"Use {remedies}."
            )


def folder_files(result: Result, dialect: Dialect, labels: dict[str, Any] | None) -> Files:
    """List a folder's files: config.json with `labels`, the source's side files and the shards."""
    files: Files = {"config.json": partial(write_json, content=model_config(result, labels))}
    if result.source.card:
        files[SOURCE_CARD] = partial(copy_card, result.source)
    return files | side_file_writers(result.source) | weight_files(result, dialect)
