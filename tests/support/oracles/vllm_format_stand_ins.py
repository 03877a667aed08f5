"""Stand-ins for vLLM's GPU kernels for zero points, 2 to 6 bits, W4A8 and MXFP8.

Labels, parameters and loading stay vLLM's. So does as much arithmetic as runs on a CPU: the
unpacking of dense integers, the rounding of inputs, and W4A8's second rounding of its scales.
"""

from functools import partial, partialmethod

import torch
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32
from torch.nn.functional import linear
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w4a8_fp8 as w4a8_experts,
)
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w8a8_mxfp8 as mxfp8_experts,
)
from vllm.model_executor.layers.quantization.compressed_tensors.schemes import (
    compressed_tensors_wNa16 as packed_layers,
)
from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8
from vllm.model_executor.layers.quantization.utils import mxfp8_utils, quant_utils
from vllm.platforms import PlatformEnum
from vllm_stand_ins import (
    EXPERT_MATRICES,
    USED,
    ExpertsKernel,
    PackedKernel,
    dequantize,
    packed_experts,
    run_experts,
    unpack,
    unrounded,
)


class PosingAsCuda(torch.Tensor):
    """A tensor that passes the assertion in a function of vLLM's that needs no GPU."""

    is_cuda = True


def is_plain_w4_or_w8(bits, symmetric):
    return symmetric and bits in (4, 8)


def recorded_product(inputs, transposed_weight):
    USED.add("weights")
    return inputs @ transposed_weight


def unpack_in_torch(scheme, *args, init=packed_layers.CompressedTensorsWNA16.__init__, **kwargs):
    """Set up a packed layer for vLLM's batch-invariant mode, which unpacks it with no kernel."""
    init(scheme, *args, **kwargs)
    scheme.use_batch_invariant = not is_plain_w4_or_w8(scheme.num_bits, scheme.symmetric)


def fp8_by_token():
    return QuantFP8(static=False, group_shape=quant_utils.GroupShape.PER_TOKEN).forward_native


def round_tokens(to_fp8, values):
    codes, scales = to_fp8(values)
    return codes.float() * scales


def decode_w4a8(packed, scale, to_fp8):
    """Return float weights, with their scales rounded to FP8 as vLLM does for CUTLASS's kernel."""
    assert (scale > 0).all()
    posing = scale.contiguous().as_subclass(PosingAsCuda)
    group_scales, row_scales = quant_utils.convert_bf16_scales_to_fp8(to_fp8, posing)
    rounded = (group_scales.float() * row_scales).as_subclass(torch.Tensor)
    return dequantize(unpack(packed, 4), rounded)


class W4a8Kernel(PackedKernel):
    """A kernel for dense layers in `w4a8`."""

    @classmethod
    def can_implement(cls, config):
        return config.act_type == torch.float8_e4m3fn, "it takes only FP8 inputs"

    def process_weights_after_loading(self, layer):
        self.to_fp8 = fp8_by_token()
        self.weight = decode_w4a8(layer.weight_packed.data, layer.weight_scale.data, self.to_fp8)

    def apply_weights(self, layer, x, bias=None):
        USED.add("weights")
        return linear(round_tokens(self.to_fp8, x), self.weight, bias)


def as_mxfp8(values):
    """Round inputs by vLLM's own reference for Blackwell's kernel."""
    if not values.numel():
        return values
    codes, exponents = mxfp8_utils._mxfp8_e4m3_quantize_torch(values.contiguous())
    return mxfp8_utils.dequant_mxfp8_to_bf16(codes, exponents).float()


class Mxfp8Kernel(kernels.EmulationMxfp8LinearKernel):
    """vLLM's own emulation, which leaves the inputs in float, with those rounded too."""

    def apply_weights(self, layer, x, bias=None):
        USED.add("weights")
        return super().apply_weights(layer, as_mxfp8(x), bias)


def decode_packed_experts(method, layer, decode_plain):
    """Decode integer experts of any width, with any zero points, by compressed-tensors' code."""
    bits = method.num_bits
    if is_plain_w4_or_w8(bits, method.symmetric):
        decode_plain(method, layer)
        return

    method.decoded = []
    for matrix in EXPERT_MATRICES:
        packed = getattr(layer, f"{matrix}_weight_packed").data
        scale = getattr(layer, f"{matrix}_weight_scale").data
        shape = (*scale.shape[:2], scale.shape[2] * method.group_size)
        weights = dequantize(unpack_from_int32(packed, bits, shape), scale)
        if not method.symmetric:
            packed_points = getattr(layer, f"{matrix}_weight_zero_point").data
            zero_points = unpack_from_int32(packed_points, bits, scale.shape, packed_dim=0)
            weights -= (zero_points * scale).repeat_interleave(method.group_size, -1)
        method.decoded.append((weights, unrounded))


def decode_w4a8_experts(method, layer):
    to_fp8 = fp8_by_token()
    method.decoded = []
    for matrix in EXPERT_MATRICES:
        packed = getattr(layer, f"{matrix}_weight_packed").data
        scale = getattr(layer, f"{matrix}_weight_scale").data
        method.decoded.append((decode_w4a8(packed, scale, to_fp8), partial(round_tokens, to_fp8)))


def decode_mxfp8_experts(method, layer):
    method.decoded = []
    for matrix in EXPERT_MATRICES:
        codes = getattr(layer, f"{matrix}_weight").data
        exponents = getattr(layer, f"{matrix}_weight_scale").data
        weights = mxfp8_utils.dequant_mxfp8_to_bf16(codes, exponents).float()
        method.decoded.append((weights, as_mxfp8))


def add_format_stand_ins():
    """Patch vLLM for these formats. This comes after `add_stand_ins`."""
    packed_layers.CompressedTensorsWNA16.__init__ = unpack_in_torch
    packed_layers.matmul_batch_invariant = recorded_product
    labels = compressed_tensors.CompressedTensorsConfig
    labels._is_fp8_w4a8_sm90 = staticmethod(labels._is_fp8_w4a8)  # The CPU poses as a Hopper.
    kernels._POSSIBLE_KERNELS[PlatformEnum.CPU].insert(0, W4a8Kernel)
    kernels.register_linear_kernel(Mxfp8Kernel, PlatformEnum.CPU, "mxfp8")

    packed_method = packed_experts.CompressedTensorsWNA16MoEMethod
    packed_method.process_weights_after_loading = partialmethod(
        decode_packed_experts, decode_plain=packed_method.process_weights_after_loading
    )
    w4a8_experts.select_w4a8_moe_backend = lambda **_: (None, ExpertsKernel)
    mxfp8_experts.select_mxfp8_moe_backend = lambda **_: (None, ExpertsKernel)
    for method, decode in (
        (w4a8_experts.CompressedTensorsW4A8Fp8MoEMethod, decode_w4a8_experts),
        (mxfp8_experts.CompressedTensorsW8A8Mxfp8MoEMethod, decode_mxfp8_experts),
    ):
        method.process_weights_after_loading = decode
        method.apply = run_experts
        method.get_fused_moe_quant_config = lambda *_: None
