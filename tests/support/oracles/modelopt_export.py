"""Quantize and export with NVIDIA ModelOpt, in its own environment. Takes a JSON file of jobs."""

import copy
import json
import sys
from dataclasses import replace
from pathlib import Path

import modelopt.torch.quantization as mtq
import torch
from modelopt.torch.export import export_hf_checkpoint, unified_export_hf
from modelopt.torch.export.trtllm import model_config_export
from modelopt.torch.quantization.qtensor import NVFP4QTensor
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

RECIPES = {
    "fp8": mtq.FP8_DEFAULT_CFG,
    "fp8-dynamic": mtq.FP8_PER_CHANNEL_PER_TOKEN_CFG,
    "int8-static": mtq.INT8_DEFAULT_CFG,
    "w4": mtq.INT4_AWQ_CFG,
    "w8": mtq.INT8_WEIGHT_ONLY_CFG,
    "fp8-block": mtq.FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG,
    "nvfp4": mtq.NVFP4_DEFAULT_CFG,
    "nvfp4-weights": mtq.W4A16_NVFP4_CFG,
    "int8-smoothed": mtq.INT8_SMOOTHQUANT_CFG
    | {"algorithm": {"method": "smoothquant", "alpha": 0.5}},
}
FP8_ATTENTION = [
    {"quantizer_name": f"*self_attn*{kind}_quantizer", "cfg": {"num_bits": (4, 3), "axis": None}}
    for kind in ("weight", "input")
]
RECIPES["mix"] = RECIPES["nvfp4"] | {"quant_cfg": RECIPES["nvfp4"]["quant_cfg"] + FP8_ATTENTION}
write_config = model_config_export.convert_to_tensorrt_llm_config


def config_of_any_family(model, *args, **kwargs):
    """Write the config as a Llama's where the family's own would need TensorRT-LLM installed.

    The tensors don't depend on this step.
    """
    if model.layers[0].decoder_type in ("gptj", "falcon", "gemma2", "gemma3", "phi3", "bloom"):
        model = copy.copy(model)
        model.layers = [replace(layer, decoder_type="llama") for layer in model.layers]
    return write_config(model, *args, **kwargs)


def linear(weight):
    layer = torch.nn.Linear(*weight.shape[::-1], bias=False)
    layer.weight.copy_(weight)
    return layer


class MixtralSparseMoeBlock(torch.nn.Module):
    """Mixtral's experts with a module each, as in transformers 4. The exporter needs this form."""

    def __init__(self, fused):
        super().__init__()
        self.top_k = fused.gate.top_k
        self.gate = linear(fused.gate.weight)
        self.experts = torch.nn.ModuleList()
        for gate_up, down in zip(fused.experts.gate_up_proj, fused.experts.down_proj, strict=True):
            gate, up = gate_up.chunk(2)
            layers = {"w1": linear(gate), "w3": linear(up), "w2": linear(down)}
            self.experts.append(torch.nn.ModuleDict(layers))

    def forward(self, hidden):
        best, picks = self.gate(hidden).topk(self.top_k)
        output = torch.zeros_like(hidden)
        for number, expert in enumerate(self.experts):
            sequence, token, slot = torch.where(picks == number)
            rows = hidden[sequence, token]
            if len(rows):
                inner = torch.nn.functional.silu(expert.w1(rows)) * expert.w3(rows)
                share = best.softmax(-1)[sequence, token, slot, None]
                output[sequence, token] += share * expert.w2(inner)
        return output


def load(folder):
    model = AutoModelForCausalLM.from_pretrained(folder)
    if model.config.model_type == "mixtral":
        for layer in model.model.layers:
            layer.mlp = MixtralSparseMoeBlock(layer.mlp)
    return model


def run(job, rows):
    """Calibrate one model on the token `rows`, and export it as the job says."""

    def calibrate(model):
        for row in rows:
            model(torch.tensor([row]), use_cache=False)

    recipe = copy.deepcopy(RECIPES[job["recipe"]])
    if job["kv_cache"]:
        recipe["quant_cfg"] += mtq.FP8_KV_CFG["quant_cfg"]
    model = mtq.quantize(load(job["model"]), recipe, calibrate)
    if job["target"] == "hf":
        if "windows" in job:
            # Save ModelOpt's own simulation, once fused layers share their scales as on disk.
            unified_export_hf.requantize_resmooth_fused_llm_layers(model)
            torch.save(model(torch.tensor(job["windows"])).logits, f"{job['out']}.logits")
        export_hf_checkpoint(model, export_dir=job["out"])
    else:
        model_config_export.export_tensorrt_llm_checkpoint(
            model,
            export_dir=job["out"],
            inference_tensor_parallel=job["tp"],
            inference_pipeline_parallel=job["pp"],
        )


def decode_nvfp4(folder):
    """Dequantize any tool's NVFP4 folder with ModelOpt's own tensor class, and save the result."""
    stored = load_file(f"{folder}/model.safetensors")
    decoded = {}
    for name in stored:
        if f"{name}_scale_2" not in stored:
            continue
        shape = torch.Size((len(stored[name]), 2 * stored[name].shape[1]))
        decoded[name] = NVFP4QTensor(shape, torch.float32, stored[name]).dequantize(
            scale=stored[f"{name}_scale"],
            double_scale=stored[f"{name}_scale_2"],
            block_sizes={-1: 16},
        )
    torch.save(decoded, f"{folder}.decoded")


model_config_export.convert_to_tensorrt_llm_config = config_of_any_family
request = json.loads(Path(sys.argv[1]).read_text())
with torch.no_grad():
    for job in request["jobs"]:
        run(job, request["rows"])
    for folder in request.get("decode", ()):
        decode_nvfp4(folder)
