"""The `ryzen-ai` target: the folder that Ryzen AI 1.8's `model_generate` takes.

It is a Hugging Face folder in the layout of AMD's Quark, with unsigned 4-bit weights and zero
points. AMD turns it into ONNX with onnxruntime-genai's model builder.
"""

import shlex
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
from distquant.writers import BlockReader, CodeReader, Files, Writer
from distquant.writers.common import check_scheme, refuse_kv_cache
from distquant.writers.hf.folder import folder_files
from distquant.writers.hf.reader import contents, open_folder
from distquant.writers.hf.weights import Dialect

_GROUP_SIZES = (32, 64, 128)
# The head gets the smallest groups, since its errors go straight into the logits.
_HEAD_GROUP_SIZE = 32

# These are the families on AMD's list that we write, with the kinds of rope that its builder knows.
_LLAMA_ROPES = ("default", "llama3", "linear")
_FAMILY_ROPES = {
    "llama": _LLAMA_ROPES,
    "mistral": _LLAMA_ROPES,
    "qwen2": _LLAMA_ROPES,
    "qwen3": _LLAMA_ROPES,
    "phi3": ("default", "longrope"),
}

# An int32 word holds the codes of eight outputs, in this order from its lowest bits.
_WORD_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]
_CODES_IN_A_WORD = len(_WORD_ORDER)
# This signed code is stored as an unsigned zero.
_LOWEST_CODE = -8
# A matrix is repacked this many columns at a time, since a head is too large to unpack whole.
_CHUNK_COLUMNS = 256


def resolve(plan: Plan, source: Source, layout: LayoutOptions) -> Plan:
    """Give every layer and the head INT4 with zero points, or refuse what AMD's flow can't take."""
    problem = _model_problem(source)
    if problem:
        raise UserError(f"{problem}. Use the hf target, or npz for Ryzen AI 1.0 and 1.1.")
    check_scheme("ryzen-ai", plan, [W4], "For INT8 and Ryzen AI 1.0 or 1.1, export to npz.")
    refuse_kv_cache("ryzen-ai", plan)
    if plan.float_layers:
        raise UserError("AMD's flow takes every linear layer in 4 bits. Leave out --keep-float.")

    assert plan.attention.weight is not None
    group_size = plan.attention.weight.group_size
    if group_size not in _GROUP_SIZES:
        raise UserError(f"Ryzen AI has no groups of {group_size}. Use --group-size 32, 64 or 128.")

    layer = _int4_with_zero_points(group_size)
    head = _int4_with_zero_points(_HEAD_GROUP_SIZE)
    return replace(plan, attention=layer, feed_forward=layer, head=head, stored_head=True)


def _int4_with_zero_points(group_size: int | None) -> LayerFormat:
    weight = WeightFormat("int4", "group", group_size, asymmetric=True, whole_zero_points=True)
    return LayerFormat(weight)


def _model_problem(source: Source) -> str | None:
    """Say why AMD's flow would refuse this model or build a different one, or return None."""
    family = source.config_json["model_type"]
    if family not in _FAMILY_ROPES:
        families = ", ".join(_FAMILY_ROPES)
        return f"Of the families that AMD lists, ryzen-ai takes {families}. This is `{family}`"

    config = source.config
    rope_type = config.rope_parameters["rope_type"]
    if rope_type not in _FAMILY_ROPES[family]:
        return f"AMD's model builder would misread the rope scaling `{rope_type}` of this family"

    layer_types = getattr(config, "layer_types", None) or ()
    has_full_attention = family == "llama" or "full_attention" in layer_types
    if has_full_attention and getattr(config, "sliding_window", None):
        return "AMD's model builder would apply the config's `sliding_window` to every layer"
    return None


def files(result: Result, layout: LayoutOptions) -> Files:
    """List the export's files, whose config.json carries Quark's labels."""
    head_module = result.arch.family.outer["head"]
    labels: dict[str, Any] = {
        "quant_method": "quark",
        "quant_mode": "eager_mode",
        "global_quant_config": _layer_labels(result.plan.attention),
        "layer_quant_config": {head_module: _layer_labels(result.plan.head)},
        "layer_type_quant_config": {},
        "kv_cache_quant_config": {},
        "exclude": [],
        "algo_config": None,
        "softmax_quant_spec": None,
        "export": {
            "weight_format": "real_quantized",
            "pack_method": "reorder",
            "kv_cache_group": [],
            "min_kv_scale": 0.0,
            "weight_merge_groups": None,
        },
    }
    return folder_files(result, _QUARK, labels)


def _layer_labels(layer: LayerFormat) -> dict[str, Any]:
    """Return the labels of Quark's scheme `uint4_wo_N`, where N is the layer's group size."""
    assert layer.weight is not None
    return {
        "weight": {
            "dtype": "uint4",
            "qscheme": "per_group",
            "group_size": layer.weight.group_size,
            "ch_axis": -1,
            "symmetric": False,
            "is_dynamic": False,
            "is_scale_quant": False,
            "round_method": "half_even",
            "scale_type": "float",
            "mx_element_dtype": None,
            "observer_cls": "PerGroupMinMaxObserver",
            "scale_format": None,
            "scale_calculation_mode": None,
        },
        "input_tensors": None,
        "output_tensors": None,
        "bias": None,
        "target_device": None,
    }


def next_steps(result: Result, layout: LayoutOptions, folder: Path) -> list[str]:
    """Return the summary's lines, with the AMD command that builds the NPU's model."""
    output = f"{folder.name.lstrip('-')}-npu"
    command = ["model_generate", "--npu", "--basic", "--input", str(folder), "--output", output]
    return [
        "Copy this folder to a Windows PC with Ryzen AI 1.8. For 1.0 and 1.1, export to npz.",
        f"Next: {shlex.join(command)}",
        "For a model in AMD's list, --full_fusion in place of --basic is faster. To use the GPU "
        "too, give --hybrid in place of --npu and --basic.",
    ]


def read_back(folder: Path, shapes: Result, layout: LayoutOptions) -> BlockReader:
    """Open the export in `folder`, to read its blocks as floats."""
    return open_folder(_QUARK, folder, shapes).floats


def read_codes(folder: Path, shapes: Result) -> CodeReader:
    """Open the export in `folder`, to read its blocks as codes and scales."""
    return open_folder(_QUARK, folder, shapes).codes


def _pack(weight: Weight, layer: LayerFormat, linear: Linear, source: Source) -> Tensors:
    """Convert an [out, in] matrix to Quark's tensors, which are all transposed.

    `weight` is [in, out / 8], `weight_scale` [groups, out], `weight_zero_point` [groups, out / 8].
    """
    assert weight.stored_scale is not None and weight.zero_point is not None
    word_chunks = []
    for columns in weight.stored.split(_CHUNK_COLUMNS, dim=1):
        codes = replace(weight, stored=columns).values
        word_chunks.append(_codes_to_words(codes))
    return {
        "weight": torch.cat(word_chunks),
        "weight_scale": weight.stored_scale.half().T,
        "weight_zero_point": _codes_to_words(weight.zero_point.to(torch.int8)),
    }


def _unpack(tensors: Tensors, weight_format: WeightFormat) -> Weight:
    """Convert one module's tensors from Quark's layout back to an [out, in] INT4 matrix."""
    scale = tensors["weight_scale"].T
    outputs = len(scale)
    zero_point = _words_to_codes(tensors["weight_zero_point"], outputs).float()

    column_chunks = []
    for words in tensors["weight"].split(_CHUNK_COLUMNS):
        column_chunks.append(pack_int4(_words_to_codes(words, outputs)))
    return Weight(torch.cat(column_chunks, dim=1), scale, zero_point=zero_point, kind="int4")


def _codes_to_words(codes: Tensor) -> Tensor:
    """Pack signed 4-bit codes, [out, n], into int32 words, [n, out / 8], as unsigned codes."""
    padding = -len(codes) % _CODES_IN_A_WORD
    padded = pad(codes.T, (0, padding), value=_LOWEST_CODE)
    by_word = padded.unflatten(1, (-1, _CODES_IN_A_WORD))
    return pack_words(by_word[..., _WORD_ORDER].flatten(1), 4)


def _words_to_codes(words: Tensor, outputs: int) -> Tensor:
    """Unpack int32 words, [n, out / 8], into signed 4-bit codes, [out, n]."""
    padded = unpack_words(words, 4, _CODES_IN_A_WORD * words.shape[1])
    by_word = padded.unflatten(1, (-1, _CODES_IN_A_WORD))
    positions = [_WORD_ORDER.index(output) for output in range(_CODES_IN_A_WORD)]
    return by_word[..., positions].flatten(1)[:, :outputs].T


_QUARK = Dialect(_pack, _unpack)

WRITER = Writer(
    resolve=resolve,
    files=files,
    next_steps=next_steps,
    contents=contents,
    read_back=read_back,
    read_codes=read_codes,
)
