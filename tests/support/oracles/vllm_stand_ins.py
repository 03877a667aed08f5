"""Plain arithmetic for what vLLM has no kernel for on a CPU with AVX2.

Labels, parameters and loading stay vLLM's. To add a format, register a kernel in `add_stand_ins`.
"""

from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch
from torch.nn.functional import gelu, linear, silu
from vllm.config import get_current_vllm_config
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.kernels.linear.scaled_mm import BlockScaledMMLinearKernel as blocks
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fusion import fused_act_quant
from vllm.model_executor.layers.quantization import fp8, modelopt
from vllm.model_executor.layers.quantization import mxfp4 as gpt_oss_experts
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w4a4_mxfp4 as mxfp4_experts,
)
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w4a4_nvfp4 as nvfp4_experts,
)
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w8a8_fp8 as fp8_experts,
)
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w8a8_int8 as int8_experts,
)
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_wna16 as packed_experts,
)
from vllm.model_executor.layers.quantization.compressed_tensors.schemes import (
    compressed_tensors_w4a4_nvfp4 as nvfp4_layers,
)
from vllm.model_executor.layers.quantization.utils import nvfp4_emulation_utils as nvfp4
from vllm.model_executor.layers.quantization.utils.mxfp4_utils import dequantize_mxfp4_e8m0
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
    if labels.strategy == "group":  # as a token is, but for each group
        groups = values.unflatten(-1, (-1, labels.group_size))
        by_token = SimpleNamespace(strategy="token", type=labels.type, dynamic=True)
        return round_input(groups, by_token, None).flatten(-2)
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


class BlockKernel(blocks.Fp8BlockScaledMMLinearKernel):
    """vLLM rounds the inputs."""

    is_supported = classmethod(lambda cls, *_: (True, None))

    def apply_block_scaled_mm(self, A, B, As, Bs):
        USED.add("weights")
        return linear(scaled(A, As), scaled(B, Bs.repeat_interleave(128, 0)[: len(B)]))


class Nvfp4WeightsKernel(kernels.EmulationNvFp4LinearKernel):
    def apply_weights(self, layer, x, bias=None):
        USED.add("weights")
        parts = layer.weight.data, layer.weight_scale.data, layer.weight_global_scale
        return linear(x, nvfp4.dequantize_to_dtype(*parts, x.dtype, swizzle=False), bias)


def nvfp4_kernel(use_a16):
    """With rounded inputs, all the arithmetic is vLLM's own emulation."""
    kind = Nvfp4WeightsKernel if use_a16 else kernels.EmulationNvFp4LinearKernel
    return kind(kernels.NvFp4LinearLayerConfig())


def mxfp4_rounding():
    """vLLM's choice goes by the GPU. Here `mxfp4` runs as on Blackwell, by the rule of its CUDA
    kernel, and `mxfp4-weights` as on earlier GPUs."""

    def rounded(values):
        groups = values.unflatten(-1, (-1, 32))
        mantissa, exponent = groups.abs().amax(-1, keepdim=True).frexp()
        scale = (exponent + (mantissa >= 0.875) - 3).float().exp2()
        return (nvfp4.cast_to_fp4(groups / scale) * scale).flatten(-2)

    schemes = get_current_vllm_config().quant_config.target_scheme_map.values()
    inputs = (scheme["input_activations"] for scheme in schemes)
    return rounded if any(own and own.group_size == 32 for own in inputs) else lambda x: x


class Mxfp4Kernel(kernels.EmulationMxfp4LinearKernel):
    can_implement = classmethod(lambda cls, config: (True, None))

    def __init__(self, config):
        self.config, self.rounded = config, mxfp4_rounding()

    def apply_weights(self, layer, x, bias=None):
        USED.add("weights")
        weight = dequantize_mxfp4_e8m0(layer.weight, layer.weight_scale, x.dtype)
        return linear(self.rounded(x), weight, bias)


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
        scale = scale.repeat_interleave(codes.shape[1] // scale.shape[1], 1)  # of tiles
        static = getattr(layer, f"{name}_input_scale", None)
        rounded = partial(round_input, labels=method.input_quant, static=static)
        method.decoded.append((scaled(codes, scale), rounded))


def decode_nvfp4_experts(method, layer):
    """As its kernels do, this takes each gate's global scale for `up` too."""
    method.decoded = []
    for name in ("w13", "w2"):
        codes, scale, outer, inputs = (
            getattr(layer, f"{name}_{kind}").data
            for kind in (
                "weight_packed",
                "weight_scale",
                "weight_global_scale",
                "input_global_scale",
            )
        )
        outer = 1 / outer.view(len(outer), -1)[:, 0]
        weights = nvfp4.dequantize_to_dtype(codes, scale, outer, torch.float32, swizzle=False)
        rounded = partial(nvfp4.ref_nvfp4_quant_dequant, global_scale=inputs.min(), block_size=16)
        method.decoded.append((weights, (lambda x: x) if method.use_a16 else rounded))
        if not method.use_a16:
            setattr(layer, f"{name}_input_scale", 1 / inputs)


def decode_modelopt_fp8_experts(method, layer):
    method.input_quant = SimpleNamespace(strategy="tensor", type="float", dynamic=False)
    decode_experts(method, layer)


def decode_deepseek_experts(method, layer):
    method.input_quant = SimpleNamespace(strategy="group", type="float", group_size=128)
    for name in ("w13", "w2"):
        setattr(layer, f"{name}_weight_scale", getattr(layer, f"{name}_weight_scale_inv"))
    decode_experts(method, layer)


def decode_modelopt_nvfp4_experts(method, layer):
    own = SimpleNamespace()
    for name in ("w13", "w2"):
        setattr(own, f"{name}_weight_packed", getattr(layer, f"{name}_weight"))
        setattr(own, f"{name}_weight_scale", getattr(layer, f"{name}_weight_scale"))
        setattr(own, f"{name}_weight_global_scale", 1 / getattr(layer, f"{name}_weight_scale_2"))
        setattr(own, f"{name}_input_global_scale", 1 / getattr(layer, f"{name}_input_scale"))
        if method.use_a16:
            setattr(layer, f"{name}_input_scale", None)
    decode_nvfp4_experts(method, own)


def decode_mxfp4_experts(method, layer):
    parts = (
        [getattr(layer, f"{n}_weight_{k}") for k in ("packed", "scale")] for n in ("w13", "w2")
    )
    weights = (dequantize_mxfp4_e8m0(*own, torch.float32) for own in parts)
    method.decoded = [(each, mxfp4_rounding()) for each in weights]


def decode_gpt_oss_experts(method, layer):
    parts = ([getattr(layer, f"{n}_weight{k}") for k in ("", "_scale")] for n in ("w13", "w2"))
    method.decoded = [dequantize_mxfp4_e8m0(*own, torch.float32) for own in parts]


def run_gpt_oss_experts(method, layer, x, topk_weights, topk_ids, *_, **__):
    USED.add("experts")
    (first, second), total = method.decoded, torch.zeros_like(x)
    for expert in range(len(first)):
        rows, slots = (topk_ids == expert).nonzero(as_tuple=True)
        both = linear(x[rows], first[expert], layer.w13_bias[expert].float())
        gate, up = both[:, ::2].clamp(max=7), both[:, 1::2].clamp(-7, 7)
        inner = (up + 1) * gate * (1.702 * gate).sigmoid()
        output = linear(inner, second[expert], layer.w2_bias[expert].float())
        total.index_add_(0, rows, output * topk_weights[rows, slots, None])
    return total


def run_experts(method, layer, x, topk_weights, topk_ids, *_, **__):
    USED.add("experts")
    (first, round_first), (second, round_second) = method.decoded
    total, activation = torch.zeros_like(x), ACTIVATIONS[layer.activation.value]
    for expert in range(len(first)):
        rows, slots = (topk_ids == expert).nonzero(as_tuple=True)
        shares = topk_weights[rows, slots, None]
        before, after = (shares, 1) if layer.apply_router_weight_on_input else (1, shares)
        inputs = round_first(x[rows] * before)
        gate, up = linear(inputs, first[expert]).chunk(2, -1)
        inner = round_second(activation(gate) * up)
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
        if hasattr(layer, "_k_scale_float") and layer.kv_cache_dtype.startswith("fp8"):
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
    kernels._POSSIBLE_FP8_BLOCK_KERNELS[PlatformEnum.CPU] = [BlockKernel]
    kernels.register_linear_kernel(Mxfp4Kernel, PlatformEnum.CPU, "mxfp4")
    nvfp4_layers.init_nvfp4_linear_kernel = modelopt.init_nvfp4_linear_kernel = nvfp4_kernel
    for labels in (
        modelopt.ModelOptFp8Config,
        modelopt.ModelOptNvFp4Config,
        modelopt.ModelOptMixedPrecisionConfig,
    ):
        labels.get_supported_act_dtypes = classmethod(lambda _: [torch.float32])

    StandaloneCPUModelRunner.load_model = load_with_float_cache
    CPUAttentionBackend.supports_kv_cache_dtype = classmethod(lambda cls, dtype: True)

    for module in (fp8_experts, modelopt, fp8):
        module.select_fp8_moe_backend = lambda **_: (None, ExpertsKernel)
    modelopt.select_nvfp4_moe_backend = lambda **_: (None, ExpertsKernel)
    int8_experts.select_int8_moe_backend = lambda **_: (None, ExpertsKernel)
    # As on CUDA, since no other backend takes a scale for each row.
    marlin = packed_experts.WNA16MoEBackend.MARLIN
    packed_experts.select_wna16_moe_backend = lambda **_: (marlin, ExpertsKernel)
    nvfp4_experts.select_nvfp4_moe_backend = lambda **_: (None, ExpertsKernel)
    mxfp4_experts.MarlinExperts = ExpertsKernel
    emulation = gpt_oss_experts.Mxfp4MoeBackend.EMULATION
    gpt_oss_experts.select_mxfp4_moe_backend = lambda *_: (emulation, ExpertsKernel)
    gpt_oss_experts.Mxfp4Config.get_supported_act_dtypes = classmethod(lambda _: [torch.float32])
    for method, decode, run in (
        (fp8_experts.CompressedTensorsW8A8Fp8MoEMethod, decode_experts, run_experts),
        (int8_experts.CompressedTensorsW8A8Int8MoEMethod, decode_experts, run_experts),
        (packed_experts.CompressedTensorsWNA16MoEMethod, decode_experts, run_experts),
        (nvfp4_experts.CompressedTensorsW4A4Nvfp4MoEMethod, decode_nvfp4_experts, run_experts),
        (mxfp4_experts.CompressedTensorsW4A4Mxfp4MoEMethod, decode_mxfp4_experts, run_experts),
        (modelopt.ModelOptFp8MoEMethod, decode_modelopt_fp8_experts, run_experts),
        (modelopt.ModelOptNvFp4FusedMoE, decode_modelopt_nvfp4_experts, run_experts),
        (fp8.Fp8MoEMethod, decode_deepseek_experts, run_experts),
        (gpt_oss_experts.GptOssMxfp4MoEMethod, decode_gpt_oss_experts, run_gpt_oss_experts),
    ):
        method.process_weights_after_loading, method.apply = decode, run
        method.get_fused_moe_quant_config = lambda *_: None
