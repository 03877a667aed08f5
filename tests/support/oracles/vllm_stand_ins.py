"""Plain arithmetic for what vLLM has no kernel for on a CPU with AVX2.

Labels, parameters and loading stay vLLM's. To add a format, register a kernel in `add_stand_ins`.
"""

from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch
from torch.nn.functional import conv1d, gelu, linear, pad, silu, softplus
from vllm.config import get_current_vllm_config
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.kernels.linear.scaled_mm import BlockScaledMMLinearKernel as blocks
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fusion import fused_act_quant
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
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

# This names the stand-ins that have computed anything in this process.
USED = set()
ACTIVATIONS = {"silu": silu, "gelu_tanh": partial(gelu, approximate="tanh")}
# vLLM joins each expert's gate and up projections as `w13`, and calls its down projection `w2`.
EXPERT_MATRICES = ("w13", "w2")
FP8_LARGEST = 448
INT8_LARGEST = 127
TILE = 128


def unpack(packed, bits):
    """Unpack int32 words of unsigned codes into signed codes, as floats."""
    shifts = torch.arange(0, 32, bits, dtype=torch.int32)
    unsigned = (packed[..., None] >> shifts) & (2**bits - 1)
    return unsigned.flatten(-2).float() - 2 ** (bits - 1)


def dequantize(codes, scale):
    """Multiply codes, [..., in], by the scales of their groups, [..., groups]."""
    group_size = codes.shape[-1] // scale.shape[-1]
    return codes.float() * scale.float().repeat_interleave(group_size, -1)


def as_fp8(values, scale):
    codes = (values / scale).clamp(-FP8_LARGEST, FP8_LARGEST).to(torch.float8_e4m3fn)
    return codes.float() * scale


def unrounded(values):
    return values


def round_input(values, labels, static):
    """Round a layer's input as its labels say. `static` holds the calibrated scales, if any."""
    if labels is None:
        return values
    if labels.strategy == "group":  # Each group is rounded as a whole token would be.
        groups = values.unflatten(-1, (-1, labels.group_size))
        by_token = SimpleNamespace(strategy="token", type=labels.type, dynamic=True)
        return round_input(groups, by_token, None).flatten(-2)

    is_fp8 = labels.type == "float"
    if labels.dynamic:
        peak = values.abs().amax(-1, keepdim=True).clamp(min=1e-12)
        scale = peak / (FP8_LARGEST if is_fp8 else INT8_LARGEST)
    else:
        scale = static.max()
    return as_fp8(values, scale) if is_fp8 else (values / scale).round() * scale


class PackedKernel(kernels.MPLinearKernel):
    """A kernel for dense layers in `w8` and `w4`."""

    @classmethod
    def get_min_capability(cls):
        return -1

    @classmethod
    def can_implement(cls, config):
        return True, None

    def process_weights_after_loading(self, layer):
        packed, scale, _ = self._get_weight_params(layer)
        codes = unpack(packed.data, self.config.weight_type.size_bits)
        self.weight = dequantize(codes, scale.data)

    def apply_weights(self, layer, x, bias=None):
        USED.add("weights")
        return linear(x, self.weight, bias)


class BlockKernel(blocks.Fp8BlockScaledMMLinearKernel):
    """A kernel for dense layers in block FP8. vLLM itself has quantized the inputs."""

    is_supported = classmethod(lambda cls, *_: (True, None))

    def apply_block_scaled_mm(self, A, B, As, Bs):
        USED.add("weights")
        row_scales = Bs.repeat_interleave(TILE, 0)[: len(B)]
        return linear(dequantize(A, As), dequantize(B, row_scales))


class Nvfp4WeightsKernel(kernels.EmulationNvFp4LinearKernel):
    def apply_weights(self, layer, x, bias=None):
        USED.add("weights")
        parts = layer.weight.data, layer.weight_scale.data, layer.weight_global_scale
        return linear(x, nvfp4.dequantize_to_dtype(*parts, x.dtype, swizzle=False), bias)


def nvfp4_kernel(use_a16):
    """Return a kernel for dense NVFP4. With quantized inputs, it is vLLM's own emulation."""
    kind = Nvfp4WeightsKernel if use_a16 else kernels.EmulationNvFp4LinearKernel
    return kind(kernels.NvFp4LinearLayerConfig())


def mxfp4_rounding():
    """Return the function that rounds the inputs of the loaded model's MXFP4 layers.

    vLLM's choice goes by the GPU. Here `mxfp4` runs as on Blackwell, by the rule of its CUDA
    kernel, and `mxfp4-weights` as on earlier GPUs.
    """

    def rounded(values):
        groups = values.unflatten(-1, (-1, 32))
        mantissa, exponent = groups.abs().amax(-1, keepdim=True).frexp()
        scale = (exponent + (mantissa >= 0.875) - 3).float().exp2()
        return (nvfp4.cast_to_fp4(groups / scale) * scale).flatten(-2)

    schemes = get_current_vllm_config().quant_config.target_scheme_map.values()
    input_labels = [scheme["input_activations"] for scheme in schemes]
    has_mxfp4_inputs = any(labels and labels.group_size == 32 for labels in input_labels)
    return rounded if has_mxfp4_inputs else unrounded


class Mxfp4Kernel(kernels.EmulationMxfp4LinearKernel):
    can_implement = classmethod(lambda cls, config: (True, None))

    def __init__(self, config):
        self.config = config
        self.rounded = mxfp4_rounding()

    def apply_weights(self, layer, x, bias=None):
        USED.add("weights")
        weight = dequantize_mxfp4_e8m0(layer.weight, layer.weight_scale, x.dtype)
        return linear(self.rounded(x), weight, bias)


class ExpertsKernel:
    """A placeholder with all that vLLM asks of an experts' kernel before it loads the weights."""

    is_monolithic = staticmethod(lambda: False)


def decode_experts(method, layer):
    """Set `method.decoded` to each matrix's float weights and the rounding of its inputs.

    This serves FP8, INT8 and packed integer experts. The weights are [experts, out, in].
    """
    method.decoded = []
    for matrix in EXPERT_MATRICES:
        packed = getattr(layer, f"{matrix}_weight_packed", None)
        if packed is None:
            codes = getattr(layer, f"{matrix}_weight").data
        else:
            codes = unpack(packed.data, method.num_bits)

        # A scale may cover a whole matrix or a tile, so it is repeated for each of its rows.
        scale = getattr(layer, f"{matrix}_weight_scale").data
        if scale.dim() < 3:
            scale = scale.reshape(len(scale), -1, 1)
        scale = scale.repeat_interleave(codes.shape[1] // scale.shape[1], 1)

        static = getattr(layer, f"{matrix}_input_scale", None)
        rounding = partial(round_input, labels=method.input_quant, static=static)
        method.decoded.append((dequantize(codes, scale), rounding))


def decode_nvfp4_experts(method, layer):
    """Decode NVFP4 experts. As vLLM's kernels do, this takes the gate's global scale for `up`."""
    method.decoded = []
    for matrix in EXPERT_MATRICES:
        codes = getattr(layer, f"{matrix}_weight_packed").data
        scale = getattr(layer, f"{matrix}_weight_scale").data
        global_scales = getattr(layer, f"{matrix}_weight_global_scale").data
        input_scales = getattr(layer, f"{matrix}_input_global_scale").data
        multipliers = 1 / global_scales.view(len(global_scales), -1)[:, 0]
        weights = nvfp4.dequantize_to_dtype(codes, scale, multipliers, torch.float32, swizzle=False)

        if method.use_a16:
            rounding = unrounded
        else:
            rounding = partial(
                nvfp4.ref_nvfp4_quant_dequant, global_scale=input_scales.min(), block_size=16
            )
            setattr(layer, f"{matrix}_input_scale", 1 / input_scales)
        method.decoded.append((weights, rounding))


def decode_modelopt_fp8_experts(method, layer):
    method.input_quant = SimpleNamespace(strategy="tensor", type="float", dynamic=False)
    decode_experts(method, layer)


def decode_deepseek_experts(method, layer):
    method.input_quant = SimpleNamespace(strategy="group", type="float", group_size=TILE)
    for matrix in EXPERT_MATRICES:
        setattr(layer, f"{matrix}_weight_scale", getattr(layer, f"{matrix}_weight_scale_inv"))
    decode_experts(method, layer)


def decode_modelopt_nvfp4_experts(method, layer):
    """Decode ModelOpt's NVFP4 experts, by first giving them compressed-tensors' names."""
    renamed = {}
    for matrix in EXPERT_MATRICES:
        renamed[f"{matrix}_weight_packed"] = getattr(layer, f"{matrix}_weight")
        renamed[f"{matrix}_weight_scale"] = getattr(layer, f"{matrix}_weight_scale")
        renamed[f"{matrix}_weight_global_scale"] = 1 / getattr(layer, f"{matrix}_weight_scale_2")
        renamed[f"{matrix}_input_global_scale"] = 1 / getattr(layer, f"{matrix}_input_scale")
        if method.use_a16:
            setattr(layer, f"{matrix}_input_scale", None)
    decode_nvfp4_experts(method, SimpleNamespace(**renamed))


def decode_mxfp4_experts(method, layer):
    method.decoded = []
    for matrix in EXPERT_MATRICES:
        codes = getattr(layer, f"{matrix}_weight_packed")
        scale = getattr(layer, f"{matrix}_weight_scale")
        weights = dequantize_mxfp4_e8m0(codes, scale, torch.float32)
        method.decoded.append((weights, mxfp4_rounding()))


def decode_gpt_oss_experts(method, layer):
    method.decoded = [
        dequantize_mxfp4_e8m0(layer.w13_weight, layer.w13_weight_scale, torch.float32),
        dequantize_mxfp4_e8m0(layer.w2_weight, layer.w2_weight_scale, torch.float32),
    ]


def run_gpt_oss_experts(method, layer, x, topk_weights, topk_ids, *_, **__):
    """Run gpt-oss's experts, which have biases, interleaved rows and a clamped SwiGLU."""
    USED.add("experts")
    gate_up_weights, down_weights = method.decoded
    total = torch.zeros_like(x)
    for expert in range(len(gate_up_weights)):
        rows, slots = (topk_ids == expert).nonzero(as_tuple=True)
        gate_up = linear(x[rows], gate_up_weights[expert], layer.w13_bias[expert].float())
        gate = gate_up[:, ::2].clamp(max=7)
        up = gate_up[:, 1::2].clamp(-7, 7)
        inner = (up + 1) * gate * (1.702 * gate).sigmoid()
        output = linear(inner, down_weights[expert], layer.w2_bias[expert].float())
        total.index_add_(0, rows, output * topk_weights[rows, slots, None])
    return total


def run_experts(method, layer, x, topk_weights, topk_ids, *_, **__):
    """Run each token of `x`, [tokens, hidden], through its decoded experts, and sum the outputs."""
    USED.add("experts")
    (gate_up_weights, round_gate_up_input), (down_weights, round_down_input) = method.decoded
    activation = ACTIVATIONS[layer.activation.value]
    total = torch.zeros_like(x)
    for expert in range(len(gate_up_weights)):
        rows, slots = (topk_ids == expert).nonzero(as_tuple=True)
        router_weights = topk_weights[rows, slots, None]
        inputs = x[rows]
        if layer.apply_router_weight_on_input:
            inputs = inputs * router_weights

        gate, up = linear(round_gate_up_input(inputs), gate_up_weights[expert]).chunk(2, -1)
        output = linear(round_down_input(activation(gate) * up), down_weights[expert])
        if not layer.apply_router_weight_on_input:
            output = output * router_weights
        total.index_add_(0, rows, output)
    return total


def scan_mamba(mixer, projected_states, output):
    """Run Mamba 2's convolution and recurrence over one whole prompt, and fill `output`.

    `projected_states` is the output of `in_proj`, [tokens, gate + convolved channels + heads].
    """
    USED.add("mamba")
    widths = [mixer.intermediate_size, mixer.conv_dim, mixer.num_heads]
    _, channels, steps = projected_states.split(widths, -1)
    kernel = mixer.conv1d.weight
    padded = pad(channels.T, (kernel.shape[-1] - 1, 0))
    convolved = silu(conv1d(padded, kernel, mixer.conv1d.bias, groups=len(kernel))).T

    # The paper calls these x, B and C. Each becomes [tokens, heads, channels].
    values, writes, reads = mixer.split_hidden_states_B_C_fn(convolved)
    heads_in_group = mixer.num_heads // mixer.n_groups
    values = values.unflatten(-1, (mixer.num_heads, -1))
    writes = writes.unflatten(-1, (mixer.n_groups, -1)).repeat_interleave(heads_in_group, 1)
    reads = reads.unflatten(-1, (mixer.n_groups, -1)).repeat_interleave(heads_in_group, 1)
    steps = softplus(steps + mixer.dt_bias)[..., None, None]

    state = torch.zeros(mixer.num_heads, mixer.head_dim, mixer.ssm_state_size)
    for token, step in enumerate(steps):
        decay = (step * mixer.A[:, None, None]).exp()
        state = decay * state + step * values[token, :, :, None] * writes[token, :, None]
        from_state = (state * reads[token, :, None]).sum(-1)
        output[token] = (from_state + mixer.D[:, None] * values[token]).flatten()


def round_cache(layer, query, key, value, *args, **kwargs):
    """Run an attention layer with K and V rounded to FP8, by the scales that vLLM loaded."""
    USED.add("cache")
    key = as_fp8(key, layer._k_scale_float)
    value = as_fp8(value, layer._v_scale_float)
    return type(layer).forward(layer, query, key, value, *args, **kwargs)


def load_with_float_cache(runner, *args, load=StandaloneCPUModelRunner.load_model, **kwargs):
    """Load a model, and make any FP8 cache hold floats that `round_cache` has rounded."""
    load(runner, *args, **kwargs)
    runner.cache_config.cache_dtype = "auto"
    runner.kv_cache_dtype = runner.dtype
    for layer in runner.model.modules():
        if hasattr(layer, "_k_scale_float") and layer.kv_cache_dtype.startswith("fp8"):
            layer.kv_cache_dtype = layer.impl.kv_cache_dtype = "auto"
            layer.kv_cache_torch_dtype = runner.dtype
            layer.forward = round_cache.__get__(layer)  # Some callers would skip a hook.


def allow_building_anything():
    """Lift the CPU's refusals of sparse attention and of experts with no gate. Nothing can run."""
    choose = CpuPlatform.get_attn_backend_cls
    check = FusedMoEConfig.__post_init__

    def dense_backend(backend, attn_selector_config, **kwargs):
        return choose(backend, attn_selector_config._replace(use_sparse=False), **kwargs)

    def unchecked(config):
        with suppress(NotImplementedError):
            check(config)

    CPUMLAImpl.is_sparse = True
    CpuPlatform.get_attn_backend_cls = staticmethod(dense_backend)
    FusedMoEConfig.__post_init__ = unchecked


def add_stand_ins():
    """Patch vLLM so that it runs every scheme of ours on a CPU."""
    kimi_k25.cached_get_image_processor = MagicMock()  # A test model has none, and gets no image.
    fused_act_quant._FUSED_ACT_QUANT.clear()  # Static FP8 would call an op that only CUDA has.
    StandaloneCPUModelRunner.load_model = load_with_float_cache
    CPUAttentionBackend.supports_kv_cache_dtype = classmethod(lambda cls, dtype: True)
    MambaMixer2.conv_ssm_forward = scan_mamba
    add_dense_stand_ins()
    add_expert_stand_ins()


def add_dense_stand_ins():
    kernels._POSSIBLE_KERNELS[PlatformEnum.CPU].clear()  # Those for packed weights need AVX-512.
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


def add_expert_stand_ins():
    for module in (fp8_experts, modelopt, fp8):
        module.select_fp8_moe_backend = lambda **_: (None, ExpertsKernel)
    modelopt.select_nvfp4_moe_backend = lambda **_: (None, ExpertsKernel)
    int8_experts.select_int8_moe_backend = lambda **_: (None, ExpertsKernel)
    # Marlin is chosen as on CUDA, since no other backend takes a scale for each row.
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
        method.process_weights_after_loading = decode
        method.apply = run
        method.get_fused_moe_quant_config = lambda *_: None
