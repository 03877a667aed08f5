"""The folder that Ryzen AI 1.8's `model_generate` takes: a Hugging Face folder in Quark's layout,
with unsigned 4-bit weights and zero points. AMD turns it into ONNX with onnxruntime-genai."""

import shlex
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from distquant.config import LayoutOptions
from distquant.errors import UserError
from distquant.model.formats.packing import pack_int4, pack_words, unpack_words
from distquant.model.layout import Linear, Tensors
from distquant.model.source import Source
from distquant.quant.formats import W4, LayerFormat, WeightFormat
from distquant.quant.plan import Plan
from distquant.quant.weight import Weight
from distquant.store.result import Result
from distquant.writers import BlockReader, Files, Writer
from distquant.writers.common import check_scheme, refuse_kv_cache
from distquant.writers.hf.folder import folder_files
from distquant.writers.hf.reader import block_reader, contents
from distquant.writers.hf.weights import Dialect

_GROUP_SIZES = (32, 64, 128)
_HEAD_GROUP_SIZE = 32  # its errors go straight into the logits
# Of the families that AMD lists, those that we write, with the rope scaling that the builder knows.
_FAMILIES: dict[str, tuple[str, ...]] = dict.fromkeys(
    ("llama", "mistral", "qwen2", "qwen3"), ("default", "llama3", "linear")
)
_FAMILIES |= {"phi3": ("default", "longrope")}
_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]  # the outputs that an int32 holds, from its lowest bits
_COLUMNS = 256  # that are packed at once


def resolve(plan: Plan, source: Source, layout: LayoutOptions) -> Plan:
    if problem := next(_misread(source), None):
        raise UserError(f"{problem}. Use the hf target, or npz for Ryzen AI 1.0 and 1.1.")
    check_scheme("ryzen-ai", plan, [W4], "For INT8 and Ryzen AI 1.0 or 1.1, export to npz.")
    refuse_kv_cache("ryzen-ai", plan)
    if plan.float_layers:
        raise UserError("AMD's flow takes every linear layer in 4 bits. Leave out --keep-float.")
    assert plan.attention.weight is not None
    if (size := plan.attention.weight.group_size) not in _GROUP_SIZES:
        raise UserError(f"Ryzen AI has no groups of {size}. Use --group-size 32, 64 or 128.")
    layer, head = (
        LayerFormat(WeightFormat("int4", "group", each, asymmetric=True, whole_zero_points=True))
        for each in (size, _HEAD_GROUP_SIZE)
    )
    return replace(plan, attention=layer, feed_forward=layer, head=head, stored_head=True)


def _misread(source: Source) -> Iterator[str]:
    """Why AMD's flow would refuse this model, or would build another."""
    config = source.config
    if (family := source.config_json["model_type"]) not in _FAMILIES:
        taken = ", ".join(_FAMILIES)
        yield f"Of the families that AMD lists, ryzen-ai takes {taken}. This is `{family}`"
    if (rope := config.rope_parameters["rope_type"]) not in _FAMILIES[family]:
        yield f"AMD's model builder would misread the rope scaling `{rope}` of this family"
    kinds = getattr(config, "layer_types", None) or ()
    if getattr(config, "sliding_window", None) and (family == "llama" or "full_attention" in kinds):
        yield "AMD's model builder would slide the config's `sliding_window` in every layer"


def files(result: Result, layout: LayoutOptions) -> Files:
    labels: dict[str, Any] = {
        "quant_method": "quark",
        "quant_mode": "eager_mode",
        "global_quant_config": _labels(result.plan.attention),
        "layer_quant_config": {result.arch.family.outer["head"]: _labels(result.plan.head)},
        "layer_type_quant_config": {},
        "kv_cache_quant_config": {},
        "exclude": [],
        "algo_config": None,
        "softmax_quant_spec": None,
        "export": {"weight_format": "real_quantized", "pack_method": "reorder"}
        | {"kv_cache_group": [], "min_kv_scale": 0.0, "weight_merge_groups": None},
    }
    return folder_files(result, _QUARK, labels)


def _labels(fmt: LayerFormat) -> dict[str, Any]:
    """Those of Quark's `uint4_wo_N`."""
    assert fmt.weight is not None
    weight = {"dtype": "uint4", "qscheme": "per_group", "group_size": fmt.weight.group_size}
    weight |= {"ch_axis": -1, "symmetric": False, "is_dynamic": False, "is_scale_quant": False}
    weight |= {"round_method": "half_even", "scale_type": "float", "mx_element_dtype": None}
    weight |= {"observer_cls": "PerGroupMinMaxObserver"}
    weight |= {"scale_format": None, "scale_calculation_mode": None}
    others = ("input_tensors", "output_tensors", "bias", "target_device")
    return {"weight": weight} | dict.fromkeys(others)


def next_steps(result: Result, layout: LayoutOptions, folder: Path) -> list[str]:
    places = ["--input", str(folder), "--output", f"{folder.name.lstrip('-')}-npu"]
    return [
        "For Ryzen AI 1.8, on a Windows PC that has it. For 1.0 and 1.1, export to npz.",
        f"Next: {shlex.join(['model_generate', '--npu', '--basic', *places])}",
        "For a model in AMD's list, --full_fusion in place of --basic is faster. --hybrid in place "
        "of both also uses the GPU.",
    ]


def read_back(folder: Path, shapes: Result, layout: LayoutOptions) -> BlockReader:
    return block_reader(_QUARK, folder, shapes)


def _pack(weight: Weight, layer: LayerFormat, linear: Linear, source: Source) -> Tensors:
    """Each tensor is transposed. A head is too large to unpack whole."""
    assert weight.stored_scale is not None and weight.zero_point is not None
    strips = (replace(weight, stored=strip).values for strip in weight.stored.split(_COLUMNS, 1))
    return {
        "weight": torch.cat([_words(codes) for codes in strips]),
        "weight_scale": weight.stored_scale.half().T,
        "weight_zero_point": _words(weight.zero_point.to(torch.int8)),
    }


def _unpack(tensors: Tensors, fmt: WeightFormat) -> Weight:
    scale = tensors["weight_scale"].T
    strips = (_codes(words, len(scale)) for words in tensors["weight"].split(_COLUMNS))
    zero_point = _codes(tensors["weight_zero_point"], len(scale)).float()
    codes = torch.cat([pack_int4(strip) for strip in strips], 1)
    return Weight(codes, scale, zero_point=zero_point, kind="int4")


def _words(codes: Tensor) -> Tensor:
    """[out, n] -> [n, out / 8]. Codes and zero points both become unsigned, by adding 8."""
    eights = pad(codes.T, (0, -len(codes) % 8), value=-8).unflatten(1, (-1, 8))
    return pack_words(eights[..., _ORDER].flatten(1), 4)


def _codes(words: Tensor, outputs: int) -> Tensor:
    eights = unpack_words(words, 4, 8 * words.shape[1]).unflatten(1, (-1, 8))
    return eights[..., [_ORDER.index(n) for n in range(8)]].flatten(1)[:, :outputs].T


_QUARK = Dialect(_pack, _unpack)


WRITER = Writer(
    resolve=resolve,
    files=files,
    next_steps=next_steps,
    contents=contents,
    read_back=read_back,
)
