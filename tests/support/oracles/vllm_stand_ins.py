"""Plain arithmetic for what vLLM has no kernel for on a CPU with AVX2.

Labels, parameters and loading stay vLLM's. To add a format, register a kernel in `add_stand_ins`.
"""

from contextlib import suppress
from functools import partial
from unittest.mock import MagicMock

import torch
from torch.nn.functional import gelu, linear, silu
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fusion import fused_act_quant
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w8a8_fp8 as fp8_experts,
)
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w8a8_int8 as int8_experts,
)
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_wna16 as packed_experts,
)
from vllm.model_executor.models import kimi_k25
from vllm.platforms import PlatformEnum
from vllm.platforms.cpu import CpuPlatform
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend
from vllm.v1.attention.backends.mla.cpu_mla import CPUMLAImpl
from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner

# The stand-ins that have computed anything in this process.
USED = set()
ACTIVATIONS = {"silu": silu, "gelu_tanh": partial(gelu, approximate="tanh")}


def unpack(packed, bits):
    shifts = torch.arange(0, 32, bits, dtype=torch.int32)
    return ((packed[..., None] >> shifts) & (2**bits - 1)).flatten(-2).float() - 2 ** (bits - 1)


def scaled(codes, scale):
    return codes.float() * scale.float().repeat_interleave(codes.shape[-1] // scale.shape[-1], -1)


def as_fp8(values, scale):
    return (values / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale


def round_input(values, labels, static):
    if labels is None:
        return values
    top = 448 if labels.type == "float" else 127
    peak = values.abs().amax(-1, keepdim=True).clamp(min=1e-12)
    scale = peak / top if labels.dynamic else static.max()
    return as_fp8(values, scale) if top == 448 else (values / scale).round() * scale


class PackedKernel(kernels.MPLinearKernel):
    @classmethod
    def get_min_capability(cls):
        return -1

    @classmethod
    def can_implement(cls, config):
        return True, None

    def process_weights_after_loading(self, layer):
        packed, scale, _ = self._get_weight_params(layer)
        self.weight = scaled(unpack(packed.data, self.config.weight_type.size_bits), scale.data)

    def apply_weights(self, layer, x, bias=None):
        USED.add("weights")
        return linear(x, self.weight, bias)


class ExpertsKernel:
    """All that vLLM asks of the class before it loads the weights."""

    is_monolithic = staticmethod(lambda: False)


def decode_experts(method, layer):
    method.decoded = []
    for name in ("w13", "w2"):
        scale = getattr(layer, f"{name}_weight_scale").data
        if (packed := getattr(layer, f"{name}_weight_packed", None)) is None:
            codes = getattr(layer, f"{name}_weight").data
        else:
            codes = unpack(packed.data, method.num_bits)
        if scale.dim() < 3:  # one for each matrix
            scale = scale.reshape(len(scale), -1)
            scale = scale.repeat_interleave(codes.shape[1] // scale.shape[1], 1)[..., None]
        method.decoded.append((scaled(codes, scale), getattr(layer, f"{name}_input_scale", None)))


def run_experts(method, layer, x, topk_weights, topk_ids, *_, **__):
    USED.add("experts")
    (first, first_scale), (second, second_scale) = method.decoded
    total, activation = torch.zeros_like(x), ACTIVATIONS[layer.activation.value]
    for expert in range(len(first)):
        rows, slots = (topk_ids == expert).nonzero(as_tuple=True)
        shares = topk_weights[rows, slots, None]
        before, after = (shares, 1) if layer.apply_router_weight_on_input else (1, shares)
        inputs = round_input(x[rows] * before, method.input_quant, first_scale)
        gate, up = linear(inputs, first[expert]).chunk(2, -1)
        inner = round_input(activation(gate) * up, method.input_quant, second_scale)
        total.index_add_(0, rows, linear(inner, second[expert]) * after)
    return total


def round_cache(layer, query, key, value, *args, **kwargs):
    USED.add("cache")
    key, value = as_fp8(key, layer._k_scale_float), as_fp8(value, layer._v_scale_float)
    return type(layer).forward(layer, query, key, value, *args, **kwargs)


def load_with_float_cache(runner, *args, load=StandaloneCPUModelRunner.load_model, **kwargs):
    """K and V are rounded with the scales that vLLM loaded, and then cached as floats."""
    load(runner, *args, **kwargs)
    runner.cache_config.cache_dtype, runner.kv_cache_dtype = "auto", runner.dtype
    for layer in runner.model.modules():
        if hasattr(layer, "_k_scale_float") and layer.kv_cache_dtype == "fp8":
            layer.kv_cache_dtype = layer.impl.kv_cache_dtype = "auto"
            layer.kv_cache_torch_dtype = runner.dtype
            layer.forward = round_cache.__get__(layer)  # some callers skip hooks


def allow_building_anything():
    """Lift the CPU's refusals of sparse attention and of experts with no gate. Nothing can run."""
    choose, check = CpuPlatform.get_attn_backend_cls, FusedMoEConfig.__post_init__

    def dense_backend(backend, attn_selector_config, **kwargs):
        return choose(backend, attn_selector_config._replace(use_sparse=False), **kwargs)

    def unchecked(config):
        with suppress(NotImplementedError):
            check(config)

    CPUMLAImpl.is_sparse = True
    CpuPlatform.get_attn_backend_cls = staticmethod(dense_backend)
    FusedMoEConfig.__post_init__ = unchecked


def add_stand_ins():
    kimi_k25.cached_get_image_processor = MagicMock()  # a test model has none, and gets no image
    fused_act_quant._FUSED_ACT_QUANT.clear()  # or static FP8 calls an op that only CUDA has

    kernels._POSSIBLE_KERNELS[PlatformEnum.CPU].clear()  # those for packed weights need AVX-512
    kernels.register_linear_kernel(PackedKernel, PlatformEnum.CPU, "mp")

    StandaloneCPUModelRunner.load_model = load_with_float_cache
    CPUAttentionBackend.supports_kv_cache_dtype = classmethod(lambda cls, dtype: True)

    fp8_experts.select_fp8_moe_backend = lambda **_: (None, ExpertsKernel)
    int8_experts.select_int8_moe_backend = lambda **_: (None, ExpertsKernel)
    # As on CUDA, since no other backend takes a scale for each row.
    marlin = packed_experts.WNA16MoEBackend.MARLIN
    packed_experts.select_wna16_moe_backend = lambda **_: (marlin, ExpertsKernel)
    for method in (
        fp8_experts.CompressedTensorsW8A8Fp8MoEMethod,
        int8_experts.CompressedTensorsW8A8Int8MoEMethod,
        packed_experts.CompressedTensorsWNA16MoEMethod,
    ):
        method.process_weights_after_loading, method.apply = decode_experts, run_experts
        method.get_fused_moe_quant_config = lambda *_: None
